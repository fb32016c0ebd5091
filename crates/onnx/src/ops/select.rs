//! Operators whose result's size depends on the data. Each ends a segment to read one count.

use sardonyx_ir::{Binary, DType, Dim, Expr, Op, Result, Unary};

use super::Table;
use super::axes::{at, flat, merge, move_axis, positions};
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table =
    &[("", "Compress", One(compress)), ("", "NonZero", One(non_zero)), ("", "Unique", Many(unique))];

/// The coordinates `[rank, count]` of the true elements of `mask`, and those values that are needed afterwards.
pub(super) fn find_true<'g, const N: usize>(
    node: &Node<'g>,
    mask: Expr<'g>,
    mut kept: [Expr<'g>; N],
) -> Result<(Expr<'g>, [Expr<'g>; N])> {
    let mut values = [&mask.count_true()[..], &kept].concat();
    node.settle(&mut values)?;
    kept.copy_from_slice(&values[3..]);
    Ok((node.builder.compact(values[0], values[1], &mask.shape(), node.dim(values[2])?), kept))
}

fn non_zero<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    node.coordinates(x, || {
        // Indexing by a mask's negation goes with indexing by the mask, whose count then needs no read of its own.
        let is_negation = x.dtype() == DType::Bool && x.node().op == Op::Unary(Unary::Not);
        let opposite = if is_negation { x.operand(0) } else { node.builder.scalar(DType::F32, 0.0) };
        let (found, [opposite]) = find_true(node, x.cast(DType::Bool), [opposite])?;
        if opposite.dtype() == DType::Bool {
            let ([words, ends, _], rest) = (opposite.count_true(), node.sizes.max(x.count() - found.dim(1), 0));
            node.coordinates(opposite, || Ok(node.builder.compact(words, ends, &x.shape(), rest)))?;
        }
        Ok(found)
    })
}

/// The first input and the axis to work on. Without the attribute `axis`, the input is flattened.
fn input_and_axis<'g>(node: &Node<'g>) -> Result<(Expr<'g>, usize)> {
    let x = node.input(0)?;
    node.optional_attribute("axis")?.map_or(Ok((flat(x), 0)), |axis| Ok((x, node.axis(axis, x.rank())?)))
}

fn compress<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let ((x, axis), condition) = (input_and_axis(node)?, node.input(1)?);
    let [length] = node.sizes_of("the condition", condition)?;
    let (chosen, [x]) =
        find_true(node, condition.cast(DType::Bool).slice(0, 0, node.sizes.min(length, x.dim(axis))), [x])?;
    Ok(x.take(axis, flat(chosen)))
}

/// The rows of a matrix, sorted.
struct Ranking<'g> {
    /// The positions that put each row in order.
    order: Expr<'g>,
    /// In that order, whether an element differs from the one before.
    is_new: Expr<'g>,
    /// For each element, how many distinct lesser ones its row has.
    ranks: Expr<'g>,
}

fn rank(rows: Expr) -> Ranking {
    let order = rows.argsort(1, false);
    let sorted = rows.gather_elements(1, order);
    let before = sorted.pad(1, 1, 0, 0.0).slice(1, 0, rows.dim(1));
    let is_new = !(sorted.equal(before) | sorted.is_nan() & before.is_nan()) | positions(rows, 1).equal(0.0);
    let ranks = order.scatter_elements(1, order, is_new.cast(DType::I64).scan(Binary::Add, 1) - 1.0, None);
    Ranking { order, is_new, ranks }
}

/// Ranks the columns of a matrix as words, by joining the ranks of neighbouring rows until one row is left.
fn rank_columns(rows: Expr) -> Ranking {
    let (sizes, columns) = (rows.builder.sizes(), rows.dim(1));
    let mut ranking = rank(rows.pad(0, 0, i64::from(rows.dim(0) == Dim::ZERO), 0.0));
    while sizes.less(1, ranking.ranks.dim(0)) {
        let pairs = ranking.ranks.transposed().split_padded(2.into(), 0.0);
        ranking = rank((at(pairs, 2, 0) * columns + at(pairs, 2, 1)).transposed());
    }
    ranking
}

fn unique<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let ((x, axis), sorted) = (input_and_axis(node)?, node.attribute("sorted", true)?);
    let Ranking { order, is_new, ranks } = rank_columns(merge(move_axis(x, axis, x.rank() - 1), 0..x.rank() - 1));
    let (starts, [x, order, mut inverse]) = find_true(node, flat(is_new), [x, flat(order), flat(ranks)])?;
    let starts = flat(starts);
    let mut firsts = order.take(0, starts);
    let mut counts = starts.pad(0, 0, 1, x.dim(axis)).slice(0, 1, starts.dim(0)) - starts;
    if !sorted {
        let by_appearance = firsts.argsort(0, false);
        (firsts, counts) = (firsts.take(0, by_appearance), counts.take(0, by_appearance));
        inverse = by_appearance.argsort(0, false).take(0, inverse);
    }
    Ok(vec![x.take(axis, firsts), firsts, inverse, counts])
}
