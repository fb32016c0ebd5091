//! Products and convolutions of quantized operands, summed exactly in int32.

use sardonyx_ir::{DType, Dim, Expr, Result};

use super::conv::{add_bias, convolve};
use super::elementwise::plus;
use super::matmul::gemm_operand;
use super::quantize::{quantize_dynamically, requantize};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "ConvInteger", One(|node| integer_conv(node, node.input(0)?, 1, [2, 3]))),
    ("", "MatMulInteger", One(matmul_integer)),
    ("", "QLinearConv", One(|node| quantized_conv(node, node.input(0)?))),
    ("", "QLinearMatMul", One(quantized_matmul)),
    (MICROSOFT, "DynamicQuantizeMatMul", One(dynamic_matmul)),
    (MICROSOFT, "MatMulIntegerToFloat", One(matmul_to_float)),
    (MICROSOFT, "QGemm", One(quantized_gemm)),
    (MICROSOFT, "QLinearConv", One(quantized_conv_in_either_layout)),
];

/// `x - zero` as int32.
fn centred<'g>(x: Expr<'g>, zero: Option<Expr<'g>>) -> Expr<'g> {
    let wide = x.cast(DType::I32);
    zero.map_or(wide, |zero| wide - zero.cast(DType::I32).broadcast_to(&x.shape()))
}

/// A scale or zero point of a product's right operand, which is one number or has one for each column.
fn per_column(values: Expr) -> Expr {
    if values.count() == Dim::ONE { values.reshape(&[]) } else { values }
}

/// A scale or zero point of a product's left operand, which is one number or has one for each row.
fn per_row(values: Expr) -> Expr {
    let values = per_column(values);
    if values.rank() == 1 { values.unsqueeze(1) } else { values }
}

/// The int32 product of two operands less their zero points.
pub(super) fn product<'g>(a: Expr<'g>, a_zero: Option<Expr<'g>>, b: Expr<'g>, b_zero: Option<Expr<'g>>) -> Expr<'g> {
    centred(a, a_zero.map(per_row)).matmul(centred(b, b_zero.map(per_column)))
}

/// The float32 value of an int32 product whose operands have these scales.
pub(super) fn rescaled<'g>(sums: Expr<'g>, a_scale: Expr<'g>, b_scale: Expr<'g>) -> Expr<'g> {
    sums.cast(DType::F32) * (per_row(a_scale).widen() * per_column(b_scale).widen())
}

fn matmul_integer<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    node.inputs().map(|[a, b]| product(a, node.optional(2), b, node.optional(3)))
}

fn quantized_matmul<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [a, a_scale, a_zero, b, b_scale, b_zero] = node.inputs()?;
    requantize(node, rescaled(product(a, Some(a_zero), b, Some(b_zero)), a_scale, b_scale), 6, node.input(7)?.dtype())
}

fn matmul_to_float<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [a, b, a_scale, b_scale] = node.inputs()?;
    let y = rescaled(product(a, node.optional(4), b, node.optional(5)), a_scale, b_scale);
    Ok(plus(y, node.optional(6)).cast(a_scale.dtype()))
}

fn dynamic_matmul<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let ([x, b, b_scale], [a, a_scale, a_zero]) = (node.inputs()?, quantize_dynamically(node.float_input(0)?)?);
    let y = rescaled(product(a, Some(a_zero), b, node.optional(3)), a_scale, b_scale);
    Ok(plus(y, node.optional(4)).cast(x.dtype()))
}

fn quantized_gemm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [a, a_scale, a_zero, b, b_scale] = node.inputs()?;
    let (a, b) = (gemm_operand(node, "A", a, "transA")?, gemm_operand(node, "B", b, "transB")?);
    let sums = plus(product(a, Some(a_zero), b, node.optional(5)), node.optional(6));
    let y = rescaled(sums, a_scale * node.attribute("alpha", 1.0)?, b_scale);
    node.optional(8).map_or(Ok(y), |zero| requantize(node, y, 7, zero.dtype()))
}

/// A parameter of a convolution's weights, which is one number or has one for each position on `axis` of `x`.
fn per_filter<'g>(node: &Node<'g>, values: Expr<'g>, x: Expr<'g>, axis: usize) -> Result<Expr<'g>> {
    if values.count() == Dim::ONE { node.single(values) } else { node.along("a parameter of W", values, x, axis) }
}

/// The int32 convolution of `x`, given the numbers of the inputs that hold the weights and the two zero points.
fn integer_conv<'g>(node: &Node<'g>, x: Expr<'g>, w: usize, [x_zero, w_zero]: [usize; 2]) -> Result<Expr<'g>> {
    let weight = node.with_axes("W", node.input(w)?, 3)?;
    let x_zero = node.optional(x_zero).map(|zero| node.single(zero)).transpose()?;
    let w_zero = node.optional(w_zero).map(|zero| per_filter(node, zero, weight, 0)).transpose()?;
    convolve(node, centred(x, x_zero), centred(weight, w_zero))
}

fn quantized_conv<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let sums = add_bias(node, integer_conv(node, x, 3, [2, 5])?, 8)?;
    let y = rescaled(sums, node.single(node.input(1)?)?, per_filter(node, node.input(4)?, sums, 1)?);
    requantize(node, y, 6, node.input(7)?.dtype())
}

fn quantized_conv_in_either_layout<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.with_axes("x", node.input(0)?, 3)?;
    if node.attribute("channels_last", false)? {
        Ok(quantized_conv(node, x.channels_first())?.channels_last())
    } else {
        quantized_conv(node, x)
    }
}
