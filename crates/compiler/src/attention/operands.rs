//! Takes the work that the fused kernels do for free off their operands: scaling, and repeating key heads.

use sardonyx_ir::{Attention, AttentionOperands, DType, Dim, Expr};

use super::biases;
use crate::pattern::{any, scalar};

/// The longest key and value that the kernels hold in registers.
const MOST_COLUMNS: i64 = 256;

/// Why the fused kernels can't take this query and value, if they can't.
pub(super) fn refusal(query: Expr, value: Expr) -> Option<String> {
    let (sizes, dtype) = (query.builder.sizes(), query.dtype());
    if dtype != DType::F32 && !dtype.is_half() {
        return Some(format!("there is no fused kernel for {dtype}"));
    }
    if [query, value].iter().any(|x| sizes.less(MOST_COLUMNS, x.node().columns())) {
        return Some(format!("a head has more than {MOST_COLUMNS} elements"));
    }
    let many_rows = |x: &Expr| !sizes.less(Dim::product(&x.shape()[..x.rank() - 1]), 1 << 30);
    [query, value].iter().any(many_rows).then(|| "an operand has 2^30 rows or more".into())
}

/// The attention of these operands, rebuilt with rows that are whole multiples of 16 bytes.
pub(super) fn prepare<'g>(attention: Attention, operands: AttentionOperands<Expr<'g>>) -> Expr<'g> {
    let AttentionOperands { query, key, value, bias, spans, .. } = operands;
    let ((query, query_factor), (key, key_factor)) = (unscaled(query), unscaled(key));
    let attention = Attention::new(attention.scale() * query_factor * key_factor, attention.causal, attention.guard);
    let heads = key.dim(1).as_constant().unwrap_or(1);
    let shared = |&group: &i64| heads % group == 0 && repeats_heads(key, group) && repeats_heads(value, group);
    let [key, value] = match (2..=heads.min(256)).rev().find(shared) {
        Some(group) => [key, value].map(|x| x.slice_by(1, 0, heads / group, group)),
        None => [key, value],
    };
    let padded = |x: Expr<'g>| {
        let (columns, chunk) = (x.builder.sizes().fix(x.dim(3)), 16 / x.dtype().bytes(1) as i64);
        x.pad(3, 0, (-columns).rem_euclid(chunk), 0.0)
    };
    let shape = [query.dim(0), query.dim(1), query.dim(2), key.dim(2)];
    let (bias, tiled_bias) = bias.map_or((None, None), |bias| biases::split(bias.broadcast_to(&shape)));
    let [query, key, value] = [query, key, value].map(padded);
    attention.apply(AttentionOperands { query, key, value, bias, tiled_bias, spans }).slice(3, 0, operands.value.dim(3))
}

/// `x` as another value times a positive number.
fn unscaled(x: Expr<'_>) -> (Expr<'_>, f64) {
    let node = x.node();
    if node.op.is_view() {
        let (source, factor) = unscaled(x.operand(0));
        return (x.builder.add(node.op.clone(), &[source], node.dtype, &node.shape), factor);
    }
    let scaled = (any("x") * scalar("factor")) | (any("x") / scalar("divisor"));
    let found = scaled.find(x).and_then(|found| {
        let factor = found.number("factor").or(found.number("divisor").map(f64::recip))?;
        (1e-9..1e9).contains(&factor).then(|| (found["x"], factor))
    });
    found.unwrap_or((x, 1.0))
}

/// Whether `x` is a view in which each `group` neighbouring heads are the same memory.
fn repeats_heads(x: Expr, group: i64) -> bool {
    let [batch, row, column] = [0, 2, 3].map(|axis| Dim::index(axis as u32, x.dim(axis)));
    let first = Dim::index(1, x.dim(1).div_floor(group)) * group;
    let position = |head: Dim| x.coordinates_before_views(&[batch, head, row, column]);
    position(first) == position(first + Dim::index(4, group.into()))
}
