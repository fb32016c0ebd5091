//! Reductions, running totals, softmax and rankings along axes.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, ensure};

use super::Table;
use super::arguments::{flip, positions, without};
use super::elementwise::as_float;
use super::shape::as_matrix;
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "ArgMax", One(|node| arg_extreme(node, Binary::Max))),
    ("", "ArgMin", One(|node| arg_extreme(node, Binary::Min))),
    ("", "CumProd", One(|node| cumulative(node, Binary::Mul))),
    ("", "CumSum", One(|node| cumulative(node, Binary::Add))),
    ("", "Hardmax", One(|node| rowwise(node, hardmax))),
    ("", "LogSoftmax", One(|node| rowwise(node, |x, axis| log_softmax(x.widen(), axis).cast(x.dtype())))),
    ("", "ReduceL1", One(|node| reduce(node, |x, axes| x.widen().abs().sum(axes)))),
    ("", "ReduceL2", One(|node| reduce(node, |x, axes| sum_of_squares(as_float(x), axes).sqrt()))),
    ("", "ReduceLogSum", One(|node| reduce(node, |x, axes| as_float(x).sum(axes).log()))),
    ("", "ReduceLogSumExp", One(|node| reduce(node, |x, axes| log_sum_exp(as_float(x), axes)))),
    ("", "ReduceMax", One(|node| reduce(node, |x, axes| x.reduce(Binary::Max, axes)))),
    ("", "ReduceMean", One(|node| reduce(node, mean))),
    ("", "ReduceMin", One(|node| reduce(node, |x, axes| x.reduce(Binary::Min, axes)))),
    ("", "ReduceProd", One(|node| reduce(node, |x, axes| x.widen().reduce(Binary::Mul, axes)))),
    ("", "ReduceSum", One(|node| reduce(node, |x, axes| x.widen().sum(axes)))),
    ("", "ReduceSumSquare", One(|node| reduce(node, |x, axes| sum_of_squares(x.widen(), axes)))),
    ("", "Softmax", One(|node| rowwise(node, Expr::softmax))),
    ("", "TopK", Many(top_k)),
];

fn reduce<'g>(node: &Node<'g>, function: fn(Expr<'g>, &[usize]) -> Expr<'g>) -> Result<Expr<'g>> {
    let (x, none_means_none) = (node.input(0)?, node.attribute("noop_with_empty_axes", false)?);
    let mut axes = node.listed_axes(1, x.rank())?.unwrap_or_default();
    if axes.is_empty() && !none_means_none {
        axes = (0..x.rank()).collect();
    }
    keep_or_drop(node, function(x, &axes).cast(x.dtype()), &axes)
}

fn keep_or_drop<'g>(node: &Node, reduced: Expr<'g>, axes: &[usize]) -> Result<Expr<'g>> {
    Ok(if node.attribute("keepdims", true)? { reduced } else { without(reduced, axes) })
}

/// Narrow integers are summed as int64, where their mean can't overflow.
fn mean<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    if x.dtype().is_integer() && x.dtype().bits() < 64 { x.cast(DType::I64) } else { x }.mean(axes)
}

pub(super) fn sum_of_squares<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    (x * x).sum(axes)
}

fn log_sum_exp<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    let greatest = x.reduce(Binary::Max, axes);
    let shift = greatest.abs().less(f64::INFINITY).select(greatest, 0.0);
    (x - shift).exp().sum(axes).log() + shift
}

fn rowwise<'g>(node: &Node<'g>, function: fn(Expr<'g>, usize) -> Expr<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    Ok(over_rows(x, node.axis_of(x, if node.opset < 13 { 1 } else { -1 })?, node.opset, function))
}

/// Applies `function` along `axis`. Before opset 13 a row is everything from `axis` on.
pub(super) fn over_rows<'g>(
    x: Expr<'g>,
    axis: usize,
    opset: i64,
    function: fn(Expr<'g>, usize) -> Expr<'g>,
) -> Expr<'g> {
    let is_one_axis = opset >= 13 || axis == x.rank() - 1;
    if is_one_axis { function(x, axis) } else { function(as_matrix(x, axis), 1).reshape(&x.shape()) }
}

pub(super) fn log_softmax(x: Expr, axis: usize) -> Expr {
    let shifted = x - x.reduce(Binary::Max, &[axis]);
    shifted - shifted.exp().sum(&[axis]).log()
}

fn hardmax(x: Expr, axis: usize) -> Expr {
    positions(x, axis).equal(position_of(x, Binary::Max, axis, false)).cast(x.dtype())
}

/// Where `x` is the extreme `best`. A NaN counts as the extreme, as in NumPy.
pub(super) fn reaches<'g>(x: Expr<'g>, best: Expr<'g>) -> Expr<'g> {
    if x.dtype().is_float() { x.equal(best) | x.is_nan() } else { x.equal(best) }
}

/// The first or last position of the `Min` or `Max` along `axis`, which stays with size 1.
pub(super) fn position_of(x: Expr, extreme: Binary, axis: usize, last: bool) -> Expr {
    let pick = if last { Binary::Max } else { Binary::Min };
    reaches(x, x.reduce(extreme, &[axis])).select(positions(x, axis), pick.identity()).reduce(pick, &[axis])
}

fn arg_extreme<'g>(node: &Node<'g>, extreme: Binary) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let axis = node.axis_of(x, 0)?;
    ensure!(x.dim(axis) != Dim::ZERO, Input, "axis {axis} is empty");
    keep_or_drop(node, position_of(x, extreme, axis, node.attribute("select_last_index", false)?), &[axis])
}

fn cumulative<'g>(node: &Node<'g>, op: Binary) -> Result<Expr<'g>> {
    let (mut x, reverse) = (node.input(0)?, node.attribute("reverse", false)?);
    let axis = node.axis(node.int(node.input(1)?)?, x.rank())?;
    let orient = |x: Expr<'g>| if reverse { flip(x, axis) } else { x };
    x = orient(x);
    if node.attribute("exclusive", false)? {
        x = x.pad(axis, 1, 0, op.identity()).slice(axis, 0, x.dim(axis));
    }
    Ok(orient(x.scan(op, axis)))
}

fn top_k<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    node.ignore(&["sorted"]);
    let x = node.input(0)?;
    let (axis, largest) = (node.axis_of(x, -1)?, node.attribute("largest", true)?);
    let k = if node.opset < 10 { node.required_attribute::<i64>("k")?.into() } else { node.dim(node.input(1)?)? };
    let fits = node.sizes.at_most(0, k) && node.sizes.at_most(k, x.dim(axis));
    ensure!(fits, Input, "k is {}, but axis {axis} has size {}", node.sizes.hint(k), node.sizes.hint(x.dim(axis)));
    let order = if k == Dim::ONE && largest {
        position_of(x, Binary::Max, axis, false)
    } else {
        x.argsort(axis, largest).slice(axis, 0, k)
    };
    Ok(vec![x.gather_elements(axis, order), order])
}
