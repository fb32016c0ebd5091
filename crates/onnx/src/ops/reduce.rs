//! Reductions, running totals and softmax along axes.

use sardonyx_ir::{Binary, DType, Expr, Op, Result, Scan};

use super::Table;
use super::axes::{positions, without};
use super::elementwise::as_float;
use super::ranking::position_of;
use super::shape::as_matrix;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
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
];

fn reduce<'g>(node: &Node<'g>, function: fn(Expr<'g>, &[usize]) -> Expr<'g>) -> Result<Expr<'g>> {
    let (x, none_means_none) = (node.input(0)?, node.attribute("noop_with_empty_axes", false)?);
    let mut axes = node.listed_axes(1, x.rank())?.unwrap_or_default();
    if axes.is_empty() && !none_means_none {
        axes = (0..x.rank()).collect();
    }
    keep_or_drop(node, function(x, &axes).cast(x.dtype()), &axes)
}

pub(super) fn keep_or_drop<'g>(node: &Node, reduced: Expr<'g>, axes: &[usize]) -> Result<Expr<'g>> {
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

fn cumulative<'g>(node: &Node<'g>, op: Binary) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let axis = node.axis(node.int(node.input(1)?)?, x.rank())?;
    let (is_backward, is_exclusive) = (node.attribute("reverse", false)?, node.attribute("exclusive", false)?);
    Ok(node.builder.add(Op::Scan(Scan { op, axis, is_backward, is_exclusive }), &[x], x.dtype(), &x.shape()))
}
