//! ONNX Runtime's operators on quantized tensors: each dequantizes, computes in float32 and quantizes again.

use sardonyx_ir::{Binary, Expr, Result};

use super::activation::leaky_relu;
use super::axes::move_axis;
use super::pool::average_pool;
use super::quantize::{dequantize, requantize};
use super::reduce::over_rows;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    (MICROSOFT, "QLinearAdd", One(|node| binary(node, Binary::Add))),
    (MICROSOFT, "QLinearAveragePool", One(|node| pool(node, &|x| average_pool(node, x)))),
    (MICROSOFT, "QLinearConcat", One(concat)),
    (MICROSOFT, "QLinearGlobalAveragePool", One(|node| pool(node, &|x| Ok(x.mean(&Vec::from_iter(2..x.rank())))))),
    (MICROSOFT, "QLinearLeakyRelu", One(|node| unary(node, &|x| Ok(leaky_relu(x, node.attribute("alpha", 0.01)?))))),
    (MICROSOFT, "QLinearMul", One(|node| binary(node, Binary::Mul))),
    (MICROSOFT, "QLinearSigmoid", One(|node| unary(node, &|x| Ok(x.sigmoid())))),
    (MICROSOFT, "QLinearSoftmax", One(softmax)),
    (MICROSOFT, "QLinearWhere", One(select)),
];

type Function<'a, 'g> = &'a dyn Fn(Expr<'g>) -> Result<Expr<'g>>;

/// The value of the input with this number, whose scale and zero point follow it.
fn operand<'g>(node: &Node<'g>, input: usize) -> Result<Expr<'g>> {
    let zero = node.optional(input + 2).map(|zero| node.single(zero)).transpose()?;
    Ok(dequantize(node.input(input)?, node.single(node.input(input + 1)?)?, zero))
}

fn unary<'g>(node: &Node<'g>, function: Function<'_, 'g>) -> Result<Expr<'g>> {
    requantize(node, function(operand(node, 0)?)?, 3, node.input(0)?.dtype())
}

fn binary<'g>(node: &Node<'g>, op: Binary) -> Result<Expr<'g>> {
    requantize(node, operand(node, 0)?.binary(op, operand(node, 3)?), 6, node.input(0)?.dtype())
}

fn pool<'g>(node: &Node<'g>, function: Function<'_, 'g>) -> Result<Expr<'g>> {
    let last = node.with_axes("X", node.input(0)?, 3)?.rank() - 1;
    let channels = if node.attribute("channels_last", false)? { last } else { 1 };
    unary(node, &|x| Ok(move_axis(function(move_axis(x, channels, 1))?, 1, channels)))
}

fn softmax<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    unary(node, &|x| Ok(over_rows(x, node.axis_of(x, -1)?, node.required_attribute("opset")?, Expr::softmax)))
}

fn select<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    requantize(node, node.input(0)?.select(operand(node, 1)?, operand(node, 4)?), 7, node.input(1)?.dtype())
}

fn concat<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let first = node.input(2)?;
    let part = |input: usize| requantize(node, operand(node, input)?, 0, first.dtype());
    let parts = (2..node.variadic()?.len()).step_by(3).map(part).collect::<Result<Vec<_>>>()?;
    Ok(node.builder.concat(&parts, node.axis(node.required_attribute("axis")?, first.rank())?))
}
