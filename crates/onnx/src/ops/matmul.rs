//! Matrix products of floats.

use sardonyx_ir::{Expr, Result};

use super::activation::tanh_gelu;
use super::axes::move_axis;
use super::elementwise::{as_float, plus};
use super::named_activation::Activation;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "Gemm", One(gemm)),
    ("", "MatMul", One(|node| node.inputs().map(|[a, b]| a.matmul(b)))),
    (MICROSOFT, "FusedGemm", One(fused_gemm)),
    (MICROSOFT, "FusedMatMul", One(fused_matmul)),
    (MICROSOFT, "GemmFastGelu", One(gemm_fast_gelu)),
    (MICROSOFT, "TransposeMatMul", One(fused_matmul)),
];

/// `x * factor`. A half type is not cast, which would round a product's sums before they are scaled.
fn scaled(x: Expr, factor: f64) -> Expr {
    match x.dtype() {
        dtype if dtype.is_half() => x * x.builder.factor(dtype, factor as f32),
        dtype if dtype.is_float() || x.builder.scalar(dtype, factor).as_scalar() == Some(factor) => x * factor,
        _ => as_float(x) * factor,
    }
}

/// The matrix `x`, transposed if the attribute `flag` says so.
pub(super) fn gemm_operand<'g>(node: &Node<'g>, name: &str, x: Expr<'g>, flag: &str) -> Result<Expr<'g>> {
    node.sizes_of::<2>(name, x)?;
    Ok(if node.attribute(flag, false)? { x.transposed() } else { x })
}

fn gemm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [a, b] = node.inputs()?;
    let product = gemm_operand(node, "A", a, "transA")?.matmul(gemm_operand(node, "B", b, "transB")?);
    let (y, beta) = (scaled(product, node.attribute("alpha", 1.0)?), node.attribute("beta", 1.0)?);
    let bias = node.optional(2).filter(|_| beta != 0.0).map(|c| scaled(c, beta).broadcast_to(&y.shape()));
    let y = if bias.is_some_and(|bias| bias.dtype() != y.dtype()) { as_float(y) } else { y };
    Ok(plus(y, bias).cast(a.dtype()))
}

fn fused_gemm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let parameters = [node.optional_attribute("activation_alpha")?, node.optional_attribute("activation_beta")?];
    Ok(Activation::named(node.required_attribute("activation")?, &mut parameters.into_iter().flatten())?
        .apply(gemm(node)?))
}

fn fused_matmul<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let arrange = |x: Expr<'g>, batch_flag: &str, flag: &str| -> Result<Expr<'g>> {
        let x = if node.attribute(batch_flag, false)? && x.rank() > 2 { move_axis(x, 0, x.rank() - 2) } else { x };
        Ok(if node.attribute(flag, false)? && x.rank() > 1 { x.transposed() } else { x })
    };
    let [a, b] = node.inputs()?;
    let product = arrange(a, "transBatchA", "transA")?.matmul(arrange(b, "transBatchB", "transB")?);
    Ok(scaled(product, node.attribute("alpha", 1.0)?).cast(a.dtype()))
}

fn gemm_fast_gelu<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [x, weight] = node.inputs()?;
    Ok(tanh_gelu(plus(x.matmul(weight), node.optional(2)).widen()).cast(x.dtype()))
}
