//! The standard Attention operator, and the steps that it shares with its relatives in other domains.

use sardonyx_ir::{Attention, AttentionOperands, DType, Dim, Expr, NanGuard, Result, bail, ensure};

use super::Table;
use crate::node::Node;
use crate::node::Operator::Many;

pub(super) const OPERATORS: Table = &[("", "Attention", Many(attention))];

fn attention<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let [query, key, value] = node.inputs()?;
    let query_heads = node.optional_attribute("q_num_heads")?;
    let key_heads = node.optional_attribute("kv_num_heads")?;
    let packed = query.rank() == 3;
    let query = by_head(node, "Q", query, query_heads)?;
    let new = [by_head(node, "K", key, key_heads)?, by_head(node, "V", value, key_heads)?];
    let [key, value] = after_past(new, [node.optional(4), node.optional(5)])?;
    Attention::check([&query.node(), &key.node(), &value.node()], node.sizes)?;
    let (queries, keys) = (query.dim(2), key.dim(2));
    let past = keys - new[0].dim(2);

    let lengths = node.optional(6).map(|lengths| per_batch(node, "nonpad_kv_seqlen", lengths, query.dim(0)));
    let lengths = lengths.transpose()?;
    ensure!(lengths.is_none() || node.optional(4).is_none(), Model, "nonpad_kv_seqlen can't be used with past_key");
    let is_causal = node.attribute("is_causal", false)?;
    let (before, after) = (window(node, "left_window_size")?, window(node, "right_window_size")?);
    let first_place = lengths.map_or_else(|| node.builder.integer(DType::I64, past), |lengths| lengths - queries);
    let ahead = node.builder.iota(keys) - (node.builder.iota(queries).unsqueeze(1) + first_place);
    let conditions = [before.map(|before| ahead.at_least(-before)), after.map(|after| ahead.at_most(after))];
    let mask = node.optional(3).map(|mask| mask_as_bias(node, mask, query.dtype(), keys)).transpose()?;
    let bias = conditions.into_iter().flatten().fold(mask, |bias, seen| {
        Some(seen.select(bias.unwrap_or_else(|| node.builder.scalar(query.dtype(), 0.0)), f64::NEG_INFINITY))
    });

    let scale = node.attribute("scale", default_scale(node, query))?;
    let attention = Attention::new(scale, is_causal.then_some(past), NanGuard::Masked);
    let operands = AttentionOperands {
        bias,
        spans: lengths.map(|ends| spans(ends, first_place)),
        ..AttentionOperands::new(query, key, value)
    };
    let cap = node.attribute("softcap", 0.0)?;
    let precision = node.attribute("softmax_precision", DType::F32)?;
    ensure!(precision.is_float(), Model, "softmax_precision is {precision}, but must be a float type");
    let mode = node.attribute::<i64>("qk_matmul_output_mode", 0)?;
    ensure!((0..4).contains(&mode), Model, "qk_matmul_output_mode is {mode}, but must be from 0 to 3");

    let finish = |result: Expr<'g>| if packed { join_heads(result) } else { result.swap_axes(1, 2) };
    if cap <= 0.0 && precision != DType::F64 && !node.wants(3) {
        return Ok(vec![finish(attention.apply(operands)), key, value]);
    }
    let scores = attention.scores(operands);
    let capped = scores.soft_cap(cap);
    let masked = attention.mask(capped, operands);
    let weights = attention.weights(if precision == DType::F64 { masked.cast(precision) } else { masked });
    let shown = [scores, capped, masked, weights][mode as usize].cast(query.dtype());
    Ok(vec![finish(Attention::weigh(weights, operands)), key, value, shown])
}

fn window(node: &Node, name: &str) -> Result<Option<Dim>> {
    let size = node.attribute::<i64>(name, -1)?;
    ensure!(size >= -1, Model, "{name} is {size}, but must be at least -1");
    Ok((size >= 0).then(|| size.into()))
}

/// A mask that is too short hides the keys past its end.
fn mask_as_bias<'g>(node: &Node<'g>, mask: Expr<'g>, dtype: DType, keys: Dim) -> Result<Expr<'g>> {
    let bias = match mask.dtype() {
        DType::Bool => mask.select(node.builder.scalar(dtype, 0.0), f64::NEG_INFINITY),
        _ => as_bias(mask, dtype),
    };
    let Some(last) = bias.rank().checked_sub(1) else { return Ok(bias) };
    let short = node.sizes.less(bias.dim(last), keys);
    Ok(if short { bias.pad(last, 0, keys - bias.dim(last), f64::NEG_INFINITY) } else { bias })
}

/// Numbers to be added to the scores of operands of `dtype`.
pub(super) fn as_bias(numbers: Expr<'_>, dtype: DType) -> Expr<'_> {
    if numbers.dtype() == dtype { numbers } else { numbers.cast(dtype.widened()) }
}

/// An input as `[batch, heads, length, size]`, which it is already, or else `[batch, length, heads * size]`.
pub(super) fn by_head<'g>(node: &Node<'g>, name: &str, x: Expr<'g>, heads: Option<i64>) -> Result<Expr<'g>> {
    match (&x.shape()[..], heads) {
        ([_, _, _, _], _) => Ok(x),
        (&[batch, length, width], Some(heads)) => {
            let size = node.divided(&format!("the last size of {name}"), width, heads)?;
            Ok(x.reshape(&[batch, length, heads.into(), size]).swap_axes(1, 2))
        }
        ([_, _, _], None) => bail!(Model, "{name} has 3 axes, so an attribute must give its number of heads"),
        (shape, _) => bail!(Input, "{name} has {} axes, but must have 3 or 4", shape.len()),
    }
}

/// `[batch, length, heads, size]` as `[batch, length, heads * size]`.
pub(super) fn join_heads(x: Expr<'_>) -> Expr<'_> {
    x.reshape(&[x.dim(0), x.dim(1), x.dim(2) * x.dim(3)])
}

/// The keys and values with the earlier ones, if any, in front.
pub(super) fn after_past<'g>(new: [Expr<'g>; 2], past: [Option<Expr<'g>>; 2]) -> Result<[Expr<'g>; 2]> {
    match past {
        [None, None] => Ok(new),
        [Some(key), Some(value)] => {
            ensure!(key.rank() == 4 && value.rank() == 4, Input, "past_key and past_value must have 4 axes");
            Ok([key.builder.concat(&[key, new[0]], 2), key.builder.concat(&[value, new[1]], 2)])
        }
        _ => bail!(Model, "past_key and past_value must be given together"),
    }
}

/// One integer for each batch entry, as int64 that broadcasts against the scores.
pub(super) fn per_batch<'g>(node: &Node<'g>, name: &str, x: Expr<'g>, batch: Dim) -> Result<Expr<'g>> {
    ensure!(x.dtype().is_integer(), Model, "{name} holds {}, but must hold integers", x.dtype());
    let (count, wanted) = (node.sizes.hint(x.count()), node.sizes.hint(batch));
    ensure!(node.sizes.equal(x.count(), batch), Input, "{name} has {count} elements for a batch of {wanted}");
    Ok(x.cast(DType::I64).reshape(&[batch, Dim::ONE, Dim::ONE, Dim::ONE]))
}

/// [`AttentionOperands::spans`] from two results of [`per_batch`].
pub(super) fn spans<'g>(ends: Expr<'g>, offsets: Expr<'g>) -> Expr<'g> {
    const LIMIT: f64 = (1 << 30) as f64;
    let column = |x: Expr<'g>| x.max(-LIMIT).min(LIMIT).cast(DType::I32).reshape(&[ends.dim(0), Dim::ONE]);
    ends.builder.concat(&[column(ends), column(offsets)], 1)
}

pub(super) fn default_scale(node: &Node, query: Expr) -> f64 {
    (node.sizes.fix(query.dim(3)).max(1) as f64).sqrt().recip()
}
