//! Linear attention, and the gates and the norm that surround it in hybrid decoders.

use sardonyx_ir::{DType, Dim, Expr, Recurrence, RecurrenceOperands, Result, ensure};

use super::activation::{softplus, swish};
use super::attention_microsoft::scale;
use super::axes::{at, merge, regroup};
use super::normalize::normalize;
use super::quantize::per_block;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "LinearAttention", Many(linear_attention)),
    (MICROSOFT, "GatedRMSNorm", One(gated_rms_norm)),
    (MICROSOFT, "LinearAttention", Many(linear_attention)),
    (MICROSOFT, "LinearAttentionGate", Many(gates)),
];

/// Whether each rule decays, and whether it corrects.
const RULES: &[(&str, (bool, bool))] =
    &[("gated_delta", (true, true)), ("linear", (false, false)), ("gated", (true, false)), ("delta", (false, true))];

const LARGEST_STATE_WINDOW: i64 = 8;

/// A GPU keeps a column of the state in one warp's registers.
const LARGEST_KEY: i64 = 512;

fn linear_attention<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    node.ignore(&["chunk_size"]);
    let ((decays, corrects), window) = (node.choice("update_rule", RULES)?, node.attribute("state_window", 0)?);
    let windows = 0..=LARGEST_STATE_WINDOW;
    ensure!(windows.contains(&window), Model, "state_window is {window}, but must be in {windows:?}");
    let operands = operands(node, decays, corrects, window)?;
    let recurrence = Recurrence::new(scale(node, operands.query)? as f32, corrects);
    let (tokens, zeros) =
        (operands.query.dim(1), node.builder.full(operands.state.dtype(), &operands.state.shape(), 0.0));
    let [output, last] = run(recurrence, operands);
    if window == 0 {
        return Ok(vec![merge(output, 2..4), last]);
    }
    // Slot `j` follows token `tokens - window + j`. Only an empty sequence puts the past itself in a slot: the last.
    let slot = |back: i64| {
        let state = match back {
            0 => last,
            _ if node.sizes.less(back, tokens) => {
                run(recurrence, each_token(operands, |x| x.slice(1, 0, tokens - back)))[1]
            }
            _ => zeros,
        };
        state.unsqueeze(0)
    };
    Ok(vec![merge(output, 2..4), node.builder.concat(&(0..window).rev().map(slot).collect::<Vec<_>>(), 0)])
}

type Operands<'g> = RecurrenceOperands<Expr<'g>>;

fn each_token<'g>(operands: Operands<'g>, change: impl Fn(Expr<'g>) -> Expr<'g>) -> Operands<'g> {
    let Operands { query, key, value, decay, rate, state } = operands;
    let [query, key, value, decay, rate] = [query, key, value, decay, rate].map(change);
    Operands { query, key, value, decay, rate, state }
}

/// `x` with each head on `axis` repeated until there are `heads`.
fn with_heads(x: Expr<'_>, axis: usize, heads: Dim) -> Expr<'_> {
    per_block(x, axis, heads.div_floor(x.dim(axis)), heads)
}

/// Queries that share a state each get a copy of it.
fn run(recurrence: Recurrence, operands: Operands<'_>) -> [Expr<'_>; 2] {
    let (queries, states) = (operands.query.dim(2), operands.state.dim(1));
    if queries == states {
        return recurrence.apply(operands);
    }
    let copies = each_token(operands, |x| with_heads(x, 2, queries));
    let [output, _] = recurrence.apply(Operands { state: with_heads(operands.state, 1, queries), ..copies });
    [output, recurrence.apply(Operands { query: operands.key, ..operands })[1]]
}

/// The inputs by head. The query has at least as many heads as the others.
fn operands<'g>(node: &Node<'g>, decays: bool, corrects: bool, window: i64) -> Result<Operands<'g>> {
    let (query_heads, heads) = (node.positive("q_num_heads", None)?, node.positive("kv_num_heads", None)?);
    let most_heads = Dim::from(query_heads.max(heads));
    node.divided("the greater number of heads", most_heads, query_heads.min(heads))?;
    let (heads, [batch, tokens, _]) = (Dim::from(heads), node.sizes_of("the query", node.input(0)?)?);
    let floats = |name: &str, input: usize| {
        let x = node.float_input(input)?;
        ensure!(x.dtype().widened() == DType::F32, Unsupported, "{name} holds {}", x.dtype());
        Ok(x)
    };
    let by_token = |name: &str, input: usize| -> Result<Expr<'g>> {
        let x = floats(name, input)?;
        node.shaped(name, x, &[batch, tokens, node.sizes.fix(node.sizes_of::<3>(name, x)?[2]).into()])
    };
    let split = |name: &str, x: Expr<'g>, heads: Dim| -> Result<Expr<'g>> {
        Ok(regroup(x, 2..3, &[heads, node.divided(&format!("the width of {name}"), x.dim(2), heads)?]))
    };
    let query = split("the query", by_token("the query", 0)?, query_heads.into())?;
    let (key, value) = (by_token("the key", 1)?, split("the value", by_token("the value", 2)?, heads)?);
    let size = query.dim(3);
    ensure!(
        node.sizes.at_most(size, LARGEST_KEY),
        Unsupported,
        "keys have {size} elements; the limit is {LARGEST_KEY}"
    );
    let key_heads = node.divided("the width of the key", key.dim(2), size)?;
    node.divided("kv_num_heads", heads, key_heads)?;

    let constant = |value: f64| node.builder.full(DType::F32, &[batch, tokens, heads, Dim::ONE], value);
    let decay = if decays { split("the decay", by_token("the decay", 4)?, heads)? } else { constant(0.0) };
    ensure!([Dim::ONE, size].contains(&decay.dim(3)), Input, "the decay must have one element a head, or a key's");
    let rate = if corrects { by_token("beta", 5)?.unsqueeze(3) } else { constant(1.0) };
    let shape = [batch, heads, size, value.dim(3)];
    let state = match node.optional(3) {
        None => node.builder.full(query.dtype(), &shape, 0.0),
        Some(_) if window == 0 => node.shaped("past_state", floats("past_state", 3)?, &shape)?,
        Some(_) => {
            let slots = [&[window.into()], &shape[..]].concat();
            at(node.shaped("past_state", floats("past_state", 3)?, &slots)?, 0, window - 1)
        }
    };
    let (query, key) = (with_heads(query, 2, most_heads), with_heads(split("the key", key, key_heads)?, 2, heads));
    Ok(Operands { query, key, value, decay, rate: rate.broadcast_to(&[batch, tokens, heads, Dim::ONE]), state })
}

fn gates<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let a = node.with_axes("a", node.float_input(0)?, 1)?;
    let per_head = |name, input| node.along(name, node.input(input)?.widen(), a, a.rank() - 1);
    let decay = per_head("decay_scale", 2)? * softplus(a.widen() + per_head("dt_bias", 1)?);
    let mut outputs = vec![decay.cast(a.dtype())];
    if node.wants(1) {
        outputs.push(node.shaped("b", node.float_input(3)?, &a.shape())?.widen().sigmoid().cast(a.dtype()));
    }
    Ok(outputs)
}

fn gated_rms_norm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let ([_, weights, gate], x) = (node.inputs()?, node.with_axes("X", node.float_input(0)?, 1)?);
    let ([length], last) = (node.sizes_of("the scale", weights)?, x.rank() - 1);
    let runs = [node.divided("the last size of X", x.dim(last), length)?, length];
    let [x_runs, gate] = [x, node.shaped("the gate", gate, &x.shape())?].map(|x| regroup(x, last..last + 1, &runs));
    let is_silu = node.choice("activation", &[("silu", true), ("swish", true), ("sigmoid", false)])?;
    let gate = if is_silu { swish(gate.widen(), 1.0) } else { gate.widen().sigmoid() };
    let norm = normalize(x_runs, &[last + 1], node.attribute("epsilon", 1e-5f32.into())?, false);
    Ok((norm.value * (weights.widen() * gate)).cast(x.dtype()).reshape(&x.shape()))
}
