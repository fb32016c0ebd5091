//! Attention and MultiHeadAttention of the com.microsoft domain, which ONNX Runtime's optimizer writes.

use sardonyx_ir::{Attention, AttentionOperands, DType, Dim, Expr, NanGuard, Result, bail, ensure};

use super::attention::{after_past, as_bias, by_head, default_scale, join_heads, per_batch};
use super::axes::{at, flat};
use super::integer_product::{product, rescaled};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::Many;

pub(super) const OPERATORS: Table = &[
    (MICROSOFT, "Attention", Many(projected_attention)),
    (MICROSOFT, "MultiHeadAttention", Many(multi_head_attention)),
    (MICROSOFT, "QAttention", Many(quantized_attention)),
];

fn projected_attention<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    attend_to_projection(node, node.input(0)?.matmul(node.input(1)?), [3, 4, 5])
}

fn quantized_attention<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let [x, weights, bias, x_scale, scale] = node.inputs()?;
    let projected = rescaled(product(x, node.optional(6), weights, node.optional(7)), x_scale, scale);
    attend_to_projection(node, projected.cast(bias.dtype()), [5, 8, 9])
}

/// `projected` is the first input times the second. The numbers are those of the other inputs.
fn attend_to_projection<'g>(
    node: &Node<'g>,
    projected: Expr<'g>,
    [mask, past, bias]: [usize; 3],
) -> Result<Vec<Expr<'g>>> {
    node.only("do_rotary", 0)?;
    node.only("past_present_share_buffer", 0)?;
    node.ignore(&["rotary_embedding_dim"]);
    let [x, weights] = node.inputs()?;
    ensure!(x.rank() == 3 && weights.rank() == 2, Input, "the input must have 3 axes, and the weights 2");
    let total = node.sizes.fix(weights.dim(1));
    let widths = node.attribute("qkv_hidden_sizes", vec![total / 3; 3])?;
    let fits = widths.len() == 3 && widths.iter().all(|width| (1..total).contains(width));
    ensure!(
        fits && widths.iter().sum::<i64>() == total,
        Input,
        "the weights' {total} columns don't split as {widths:?}"
    );

    let packed = node.optional(2).into_iter().fold(projected, |packed, bias| packed + bias);
    let heads = Some(node.positive("num_heads", None)?);
    let part = |name, i: usize| by_head(node, name, packed.slice(2, widths[..i].iter().sum::<i64>(), widths[i]), heads);
    let (query, new) = (part("Q", 0)?, [part("K", 1)?, part("V", 2)?]);
    let past = node.optional(past);
    let is_pair = |past: Expr| past.rank() == 5 && node.sizes.equal(past.dim(0), 2);
    ensure!(past.is_none_or(is_pair), Input, "past must be [2, batch, heads, length, size]");
    let [key, value] = after_past(new, [0, 1].map(|i| past.map(|past| at(past, 0, i))))?;
    let mut outputs = vec![attend(node, [query, key, value], key.dim(2) - query.dim(2), mask, bias)?];
    outputs.extend(node.wants(1).then(|| node.builder.concat(&[key.unsqueeze(0), value.unsqueeze(0)], 0)));
    Ok(outputs)
}

fn multi_head_attention<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let shares_buffers = node.optional(8).is_some() || node.optional(9).is_some();
    ensure!(!shares_buffers, Unsupported, "past_sequence_length and cache_indirection are not supported");
    ensure!(!node.wants(3), Unsupported, "the output qk is not supported");
    let heads = Some(node.positive("num_heads", None)?);
    let holds = |x: Expr, parts: i64| x.rank() == 5 && node.sizes.equal(x.dim(3), parts);
    let part = |x: Expr<'g>, i: i64| join_heads(at(x, 3, i));
    let mut operands = match (node.input(0)?, node.optional(1), node.optional(2)) {
        (query, Some(key), Some(value)) => [query, key, value],
        (query, Some(packed), None) if holds(packed, 2) => [query, part(packed, 0), part(packed, 1)],
        (packed, None, None) if holds(packed, 3) => [0, 1, 2].map(|i| part(packed, i)),
        _ => {
            bail!(Input, "without a value, the key or the query must be packed as [batch, length, heads, 2 or 3, size]")
        }
    };
    ensure!(operands[0].rank() == 3, Input, "the query has {} axes, but must have 3", operands[0].rank());
    if let Some(bias) = node.optional(3) {
        // Keys and values that come split by head have had their bias added.
        let mut start = Dim::ZERO;
        for x in operands.iter_mut().take_while(|x| x.rank() == 3) {
            *x = *x + flat(bias).slice(0, start, x.dim(2));
            start = start + x.dim(2);
        }
    }
    let query = by_head(node, "the query", operands[0], heads)?;
    let new = [by_head(node, "the key", operands[1], heads)?, by_head(node, "the value", operands[2], heads)?];
    let [key, value] = after_past(new, [node.optional(6), node.optional(7)])?;
    Ok(vec![attend(node, [query, key, value], key.dim(2) - new[0].dim(2), 4, 5)?, key, value])
}

/// The result for operands split by head, with the mask and the bias at these input numbers.
fn attend<'g>(node: &Node<'g>, operands: [Expr<'g>; 3], past: Dim, mask: usize, bias: usize) -> Result<Expr<'g>> {
    let [query, key, value] = operands;
    let filter = node.attribute("mask_filter_value", -10_000.0)?;
    let seen = node.optional(mask).map(|mask| seen_keys(node, mask, query, key.dim(2), past)).transpose()?;
    let mask = seen.map(|seen| seen.select(node.builder.scalar(query.dtype(), 0.0), filter));
    let bias = node.optional(bias).map(|bias| as_bias(bias, query.dtype()));
    let causal = node.attribute("unidirectional", false)?.then_some(past);
    let attention = Attention::new(scale(node, query)?, causal, NanGuard::Never);
    let bias = bias.into_iter().chain(mask).reduce(|bias, mask| bias + mask.cast(bias.dtype()));
    Ok(join_heads(attention.apply(AttentionOperands { bias, ..AttentionOperands::new(query, key, value) })))
}

/// In this domain a scale of 0 stands for the default.
pub(super) fn scale(node: &Node, query: Expr) -> Result<f64> {
    Ok(node.optional_attribute("scale")?.filter(|&scale| scale != 0.0).unwrap_or_else(|| default_scale(node, query)))
}

/// Whether each query sees each key, by any of the forms that a mask may take.
fn seen_keys<'g>(node: &Node<'g>, mask: Expr<'g>, query: Expr<'g>, keys: Dim, past: Dim) -> Result<Expr<'g>> {
    let (batch, place) = (query.dim(0), node.builder.iota(keys));
    let bound = |start: Dim| per_batch(node, "the mask", mask.slice(0, start, batch), batch);
    let raw = |mask: Expr<'g>| mask.cast(DType::I64).greater(0.0);
    Ok(match mask.shape()[..] {
        [count] if node.sizes.equal(count, batch * 2) => place.less(bound(Dim::ZERO)?) & place.at_least(bound(batch)?),
        [count] if node.sizes.equal(count, batch) || node.sizes.equal(count, batch * 3 + 2) => {
            place.less(bound(Dim::ZERO)?)
        }
        [_, _] => raw(mask).unsqueeze(1).unsqueeze(1),
        [_, _, _] => raw(mask).unsqueeze(1),
        [_, _, _, _] => raw(mask.slice(2, past, query.dim(2)).slice(3, 0, keys)),
        _ => {
            let (shape, batch) = (node.sizes.hint_shape(&mask.shape()), node.sizes.hint(batch));
            bail!(Input, "a mask of shape {shape:?} doesn't suit a batch of {batch}")
        }
    })
}
