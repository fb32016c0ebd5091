//! Activation functions. NaN passes through every one of them.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use sardonyx_ir::{Expr, Result};

use super::elementwise::{as_float, plus};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "Celu", One(|node| with_alpha(node, 1.0, |x, alpha| x.greater(0.0).select(x, (x / alpha).expm1() * alpha)))),
    ("", "Clip", One(clip)),
    ("", "Elu", One(|node| with_alpha(node, 1.0, elu))),
    (
        "",
        "Gelu",
        One(|node| formula(node, node.choice("approximate", &[("none", gelu as Formula), ("tanh", tanh_gelu)])?)),
    ),
    ("", "HardSigmoid", One(hard_sigmoid_node)),
    ("", "HardSwish", One(|node| formula(node, |x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5)))),
    ("", "LeakyRelu", One(|node| with_alpha(node, 0.01, leaky_relu))),
    ("", "Mish", One(|node| formula(node, |x| x * softplus(x).tanh()))),
    (
        "",
        "PRelu",
        One(|node| node.inputs().map(|[x, slope]| x.less(0.0).select(x * slope.broadcast_to(&x.shape()), x))),
    ),
    ("", "Relu", One(|node| Ok(node.input(0)?.max(0.0)))),
    ("", "Selu", One(selu)),
    ("", "Shrink", One(shrink)),
    ("", "Sigmoid", One(|node| Ok(node.input(0)?.sigmoid()))),
    ("", "Softplus", One(|node| formula(node, softplus))),
    ("", "Softsign", One(|node| formula(node, softsign))),
    ("", "SwiGLU", One(swiglu)),
    ("", "Swish", One(|node| with_alpha(node, 1.0, swish))),
    ("", "Tanh", One(|node| Ok(node.input(0)?.tanh()))),
    ("", "ThresholdedRelu", One(|node| with_alpha(node, 1.0, thresholded_relu))),
    (MICROSOFT, "BiasGelu", One(|node| biased(node, Some(node.input(1)?), gelu))),
    (MICROSOFT, "BiasSplitGelu", One(bias_split_gelu)),
    (MICROSOFT, "FastGelu", One(|node| biased(node, node.optional(1), tanh_gelu))),
    (MICROSOFT, "Gelu", One(|node| formula(node, gelu))),
    (MICROSOFT, "QuickGelu", One(|node| with_alpha(node, 1.702, swish))),
];

type Formula = for<'g> fn(Expr<'g>) -> Expr<'g>;

/// A formula of the first input, computed in at least float32.
fn formula<'g>(node: &Node<'g>, function: Formula) -> Result<Expr<'g>> {
    biased(node, None, function)
}

fn biased<'g>(node: &Node<'g>, bias: Option<Expr<'g>>, function: Formula) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    Ok(function(plus(x.widen(), bias)).cast(x.dtype()))
}

fn with_alpha<'g>(node: &Node<'g>, default: f32, function: fn(Expr<'g>, f64) -> Expr<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    Ok(function(x.widen(), node.attribute("alpha", default.into())?).cast(x.dtype()))
}

pub(super) fn elu(x: Expr, alpha: f64) -> Expr {
    x.less(0.0).select(x.expm1() * alpha, x)
}

pub(super) fn leaky_relu(x: Expr, alpha: f64) -> Expr {
    x.less(0.0).select(x * alpha, x)
}

pub(super) fn thresholded_relu(x: Expr, alpha: f64) -> Expr {
    (!x.at_most(alpha)).select(x, 0.0)
}

pub(super) fn hard_sigmoid(x: Expr, alpha: f64, beta: f64) -> Expr {
    (x * alpha + beta).max(0.0).min(1.0)
}

pub(super) fn softplus(x: Expr) -> Expr {
    x.max(0.0) + (-x.abs()).exp().log1p()
}

pub(super) fn softsign(x: Expr) -> Expr {
    x / (x.abs() + 1.0)
}

pub(super) fn swish(x: Expr, alpha: f64) -> Expr {
    x * (x * alpha).sigmoid()
}

pub(super) fn gelu(x: Expr) -> Expr {
    x * 0.5 * ((x * FRAC_1_SQRT_2).erf() + 1.0)
}

/// `(1 + tanh(u)) / 2` is `sigmoid(2 u)`, which is quicker and keeps its digits for negative `u`.
pub(super) fn tanh_gelu(x: Expr) -> Expr {
    let slope = (8.0 / PI).sqrt();
    x * (x * (x * x * (0.044715 * slope) + slope)).sigmoid()
}

fn hard_sigmoid_node<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    Ok(hard_sigmoid(x.widen(), node.attribute("alpha", 0.2f32.into())?, node.attribute("beta", 0.5)?).cast(x.dtype()))
}

fn selu<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    let alpha = node.attribute("alpha", 1.673_263_192_176_818_8)?;
    Ok((elu(x.widen(), alpha) * node.attribute("gamma", 1.050_701_022_148_132_3)?).cast(x.dtype()))
}

fn shrink<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, bias, limit) = (node.input(0)?, node.attribute("bias", 0.0)?, node.attribute("lambd", 0.5)?);
    let wide = as_float(x);
    Ok(wide.less(-limit).select(wide + bias, (!wide.at_most(limit)).select(wide - bias, 0.0)).cast(x.dtype()))
}

fn clip<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    if node.opset < 11 {
        return Ok(x
            .max(node.attribute::<f64>("min", f32::MIN.into())?)
            .min(node.attribute::<f64>("max", f32::MAX.into())?));
    }
    let bound = |input: usize| node.optional(input).map(|bound| node.single(bound)).transpose();
    let raised = bound(1)?.map_or(x, |least| x.max(least));
    Ok(bound(2)?.map_or(raised, |most| raised.min(most)))
}

fn swiglu<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (gate, value) = (node.float_input(0)?, node.input(1)?);
    let value = node.shaped("B", value, &gate.shape())?;
    Ok((swish(gate.widen(), node.attribute("alpha", 1.0)?) * value.widen()).cast(gate.dtype()))
}

fn bias_split_gelu<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.with_axes("X", node.float_input(0)?, 1)?;
    let (last, sum) = (x.rank() - 1, plus(x.widen(), Some(node.input(1)?)));
    let half = node.divided("the last size", x.dim(last), 2)?;
    Ok((sum.slice(last, 0, half) * gelu(sum.slice(last, half, half))).cast(x.dtype()))
}
