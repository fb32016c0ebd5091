//! Parts a bias into what is the same for every query, which is cheap, and tiles of the rest.

use sardonyx_ir::{Attention, Binary, Dim, Expr, Op};

use super::masks::uniform;
use super::spelling::lowest;

/// The bias for each key and the tiled one, which add up to `bias`. It has the shape of the scores.
pub(super) fn split(bias: Expr<'_>) -> (Option<Expr<'_>>, Option<Expr<'_>>) {
    if matches!(&bias.before_views().node().op, Op::Constant(tensor) if uniform(tensor) == Some(0.0)) {
        return (None, None);
    }
    let narrow = unrepeated(bias);
    if narrow.dim(2) == Dim::ONE {
        return (Some(narrow), None);
    }
    match terms(narrow) {
        Some([per_key, rest]) => (Some(unrepeated(per_key)), Some(Attention::tile_bias(unrepeated(rest)))),
        None => (None, Some(Attention::tile_bias(narrow))),
    }
}

/// A padding mask, and the bias that it is laid over. Together they would take a copy of that for each batch entry.
fn terms(bias: Expr<'_>) -> Option<[Expr<'_>; 2]> {
    match (&bias.node().op, &bias.operands()[..]) {
        (Op::Binary(Binary::Add), &[a, b]) => [[a, b], [b, a]].into_iter().find(|pair| repeats(pair[0], 2)),
        (Op::Select, &[seen, rest, fill]) if repeats(seen, 2) && fill.as_scalar()? <= lowest(bias.dtype()) => {
            is_moderate(rest).then(|| [seen.select(bias.builder.scalar(bias.dtype(), 0.0), fill), rest])
        }
        _ => None,
    }
}

/// Whether `x` is looked up in a small constant of which a mask swallows every element.
fn is_moderate(x: Expr) -> bool {
    let source = x.before_views();
    match &source.node().op {
        Op::Gather { .. } | Op::Cast if source.dtype().is_float() => is_moderate(source.operand(0)),
        Op::Constant(table) => table.count() <= 1 << 20 && table.floats().iter().all(|value| value.abs() < 1e4),
        _ => false,
    }
}

/// `x` with one batch entry, head or query where they are all the same.
fn unrepeated(x: Expr<'_>) -> Expr<'_> {
    (0..3).filter(|&axis| repeats(x, axis)).fold(x, |x, axis| x.slice(axis, 0, 1))
}

fn repeats(x: Expr, axis: usize) -> bool {
    let anywhere: Vec<Dim> = (0..).zip(x.shape()).map(|(id, size)| Dim::index(id, size)).collect();
    let mut first = anywhere.clone();
    first[axis] = Dim::ZERO;
    x.coordinates_before_views(&anywhere) == x.coordinates_before_views(&first)
}
