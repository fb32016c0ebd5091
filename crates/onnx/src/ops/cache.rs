//! Operators on a decoder's key-value cache, which is filled to a length that a tensor holds.

use sardonyx_ir::{Attention, AttentionOperands, DType, Dim, Expr, NanGuard, Result, Step, StepOperands, bail, ensure};

use super::attention::{as_bias, by_head, join_heads, per_batch, spans};
use super::attention_microsoft::scale;
use super::axes::{flat, positions};
use super::normalize::normalize;
use super::rotary::{look_up, rotate};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table =
    &[("", "TensorScatter", One(tensor_scatter)), (MICROSOFT, "GroupQueryAttention", Many(group_query_attention))];

fn tensor_scatter<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [cache, update] = node.inputs()?;
    let (axis, shape) = (node.axis_of(cache, -2)?, cache.shape());
    ensure!(axis != 0, Model, "the axis can't be the batch's");
    ensure!(update.dtype() == cache.dtype(), Model, "it mixes {} with {}", cache.dtype(), update.dtype());
    let (rows, capacity) = (node.with_axes("the update", update, cache.rank())?.dim(axis), shape[axis]);
    let update = node.shaped("the update", update, &[&shape[..axis], &[rows], &shape[axis + 1..]].concat())?;
    ensure!(node.sizes.at_most(rows, capacity), Input, "the update is longer than the cache");
    let starts = match node.optional(2) {
        Some(starts) => per_batch(node, "write_indices", starts, shape[0])?,
        None => node.builder.full(DType::I64, &[shape[0], Dim::ONE, Dim::ONE, Dim::ONE], 0.0),
    };
    let [cache, update] = [cache, update]
        .map(|x| x.reshape(&[shape[0], Dim::product(&shape[1..axis]), x.dim(axis), Dim::product(&shape[axis + 1..])]));
    Ok(if node.choice("mode", &[("linear", false), ("circular", true)])? {
        let places = (starts + positions(update, 2)) % capacity;
        cache.scatter_elements(2, places.broadcast_to(&update.shape()), update, None)
    } else {
        cache.append(update, flat(starts), capacity)
    }
    .reshape(&shape))
}

fn group_query_attention<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    refuse_other_caches(node)?;
    let [mut query, mut key, value] = new_tokens(node)?;
    Attention::check([&query.node(), &key.node(), &value.node()], node.sizes)?;
    let (batch, queries) = (query.dim(0), query.dim(2));
    let value = node.shaped("the value, by head,", value, &[batch, key.dim(1), queries, key.dim(3)])?;
    let past = [earlier(node, "past_key", 3, value)?, earlier(node, "past_value", 4, value)?];
    ensure!(node.sizes.equal(past[0].dim(2), past[1].dim(2)), Input, "past_key and past_value differ in length");
    let total = node.dim(node.input(6)?)?;
    let (total_now, new_now) = (node.sizes.hint(total), node.sizes.hint(queries));
    let holds_new = node.sizes.at_most(queries, total);
    ensure!(holds_new, Input, "total_sequence_length is {total_now}, but there are {new_now} new tokens");
    let capacity = node.sizes.max(past[0].dim(2), total);

    let last = per_batch(node, "seqlens_k", node.input(5)?, batch)?;
    // A first prompt may be padded on the right, and so be longer than what it adds to the cache.
    let before = last.less(0.0).select(last, (last - (queries - 1)).max(0.0));
    let starts = match queries {
        Dim::ONE if node.input(5)?.dtype() == DType::I32 => flat(node.input(5)?),
        _ => flat(before).max(-1.0).min(f64::from(i32::MAX)).cast(DType::I32),
    };
    let places = before + positions(query, 2);
    let interleaved = node.attribute("rotary_interleaved", false)?;
    let tables = node.attribute("do_rotary", false)?.then(|| rotary_tables(node, query)).transpose()?;
    let mut tables_left = tables;
    let is_plain = [10, 11].iter().all(|&input| node.optional(input).is_none());
    let is_smooth = node.attribute::<i64>("smooth_softmax", 0)? == 1;
    let is_step = queries == Dim::ONE && is_plain && !is_smooth && !query.node().is_empty();
    if let Some(tables) = tables_left.take_if(|_| !is_step || node.optional(9).is_some()) {
        let angles = look_up(tables, rotary_places(node, places, total)?)?;
        query = rotate(node, query, angles, tables[0].dim(1) * 2, interleaved)?;
        key = rotate(node, key, angles, tables[0].dim(1) * 2, interleaved)?;
    }

    let window = Some(node.attribute::<i64>("local_window_size", -1)?).filter(|&window| window >= 0);
    let (scale, cap) = (scale(node, query)?, node.attribute("softcap", 0.0)?);
    let causal = (node.attribute("causal", true)? && queries != Dim::ONE).then_some(Dim::ZERO);
    if is_step {
        let operands = StepOperands { query, new: [key, value], past, places: starts, tables: tables_left };
        let [attended, key, value] = Step::new(scale, cap, capacity, window, interleaved).apply(operands);
        return Ok(vec![join_heads(attended), key, value]);
    }

    let (key, value) = (past[0].append(key, starts, capacity), past[1].append(value, starts, capacity));
    let bias = bias(node, query.dtype(), places, capacity, window);
    let operands =
        AttentionOperands { bias, spans: Some(spans(last + 1.0, before)), ..AttentionOperands::new(query, key, value) };
    let attention = Attention::new(scale, causal, NanGuard::Masked);
    let sink = node.optional_shaped("head_sink", 11, &[query.dim(1)])?.map(|sink| sink.unsqueeze(1).unsqueeze(1));
    let sink = sink.or_else(|| is_smooth.then(|| node.builder.scalar(query.dtype(), 0.0)));
    if cap <= 0.0 && sink.is_none() {
        return Ok(vec![join_heads(attention.apply(operands)), key, value]);
    }
    // A sink is one more score, which takes weight from the others and has no value.
    let scores = attention.mask(attention.scores(operands).soft_cap(cap), operands);
    let sink = sink.map(|sink| sink.cast(scores.dtype()).broadcast_to(&[batch, query.dim(1), queries, Dim::ONE]));
    let weights = attention.weights(node.builder.concat(&[scores].into_iter().chain(sink).collect::<Vec<_>>(), 3));
    Ok(vec![join_heads(Attention::weigh(weights.slice(3, 0, capacity), operands)), key, value])
}

fn refuse_other_caches(node: &Node) -> Result<()> {
    node.only("sliding_window_cache", 0)?;
    node.only("qk_output", 0)?;
    node.choice("k_quant_type", &[("NONE", ())])?;
    node.choice("v_quant_type", &[("NONE", ())])?;
    node.ignore(&["kv_cache_bit_width"]);
    ensure!(node.optional(16).is_none(), Unsupported, "the input query_seqlens is not supported");
    Ok(())
}

/// The query, key and value by head, normalized if the node has weights for that.
fn new_tokens<'g>(node: &Node<'g>) -> Result<[Expr<'g>; 3]> {
    let (heads, key_heads) = (node.positive("num_heads", None)?, node.positive("kv_num_heads", None)?);
    let [query, key, value] = match (node.float_input(0)?, node.optional(1), node.optional(2)) {
        (query, Some(key), Some(value)) => [
            by_head(node, "the query", query, Some(heads))?,
            by_head(node, "the key", key, Some(key_heads))?,
            by_head(node, "the value", value, Some(key_heads))?,
        ],
        (packed, None, None) => {
            let all = by_head(node, "the packed query", packed, Some(heads + 2 * key_heads))?;
            [all.slice(1, 0, heads), all.slice(1, heads, key_heads), all.slice(1, heads + key_heads, key_heads)]
        }
        _ => bail!(Model, "the key and the value must be given together"),
    };
    let shared_epsilon = node.attribute("qk_norm_epsilon", 1e-6)?;
    let normalized = |x: Expr<'g>, name: &str, input: usize| -> Result<Expr<'g>> {
        let epsilon = node.attribute(&format!("{name}_epsilon"), shared_epsilon)?;
        let weights = node.optional_shaped(&format!("{name}_weight"), input, &[x.dim(3)])?;
        Ok(weights.map_or(x, |weights| (normalize(x, &[3], epsilon, false).value * weights.widen()).cast(x.dtype())))
    };
    Ok([normalized(query, "q_norm", 14)?, normalized(key, "k_norm", 15)?, value])
}

/// The cache that `new` goes into, which is empty if the node has none.
fn earlier<'g>(node: &Node<'g>, name: &str, input: usize, new: Expr<'g>) -> Result<Expr<'g>> {
    let Some(cache) = node.optional(input) else { return Ok(new.slice(2, 0, 0)) };
    ensure!(cache.dtype() == new.dtype(), Model, "{name} holds {}, but the query {}", cache.dtype(), new.dtype());
    node.shaped(name, cache, &[new.dim(0), new.dim(1), node.sizes_of::<4>(name, cache)?[2], new.dim(3)])
}

fn rotary_tables<'g>(node: &Node<'g>, query: Expr<'g>) -> Result<[Expr<'g>; 2]> {
    let cos = node.input(7)?;
    let shape = node.sizes_of::<2>("cos_cache", cos)?;
    let fits = !cos.node().is_empty() && node.sizes.at_most(shape[1] * 2, query.dim(3));
    ensure!(fits, Input, "cos_cache is {}, which does not suit heads of {}", node.show(&shape), query.dim(3));
    Ok([cos, node.shaped("sin_cache", node.input(8)?, &shape)?])
}

/// The rows of the rotary tables, `[batch, tokens]`. A first prompt counts on from its first position.
fn rotary_places<'g>(node: &Node<'g>, places: Expr<'g>, total: Dim) -> Result<Expr<'g>> {
    let (batch, tokens) = (places.dim(0), places.dim(2));
    Ok(match node.optional(9) {
        None => places.reshape(&[batch, tokens]),
        Some(_) if node.sizes.equal(total, tokens) => {
            (flat(node.index_input(9)?).slice(0, 0, 1) + node.builder.iota(tokens)).unsqueeze(0)
        }
        Some(given) => node.shaped("position_ids", given, &[batch, tokens])?,
    })
}

/// The node's own bias, and minus infinity for the keys that the window hides.
fn bias<'g>(node: &Node<'g>, dtype: DType, places: Expr<'g>, keys: Dim, window: Option<i64>) -> Option<Expr<'g>> {
    let own = node.optional(10).filter(|bias| bias.rank() > 0).map(|bias| {
        let (last, given) = (bias.rank() - 1, node.sizes.min(bias.node().columns(), keys));
        as_bias(bias, dtype).slice(last, 0, given).pad(last, 0, keys - given, 0.0)
    });
    let Some(window) = window else { return own };
    let seen = (places - node.builder.iota(keys)).less(Dim::from(window));
    Some(seen.select(own.unwrap_or_else(|| node.builder.scalar(dtype, 0.0)), f64::NEG_INFINITY))
}
