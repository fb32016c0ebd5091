//! The depthwise causal convolution that carries its last inputs from one run to the next.

use sardonyx_ir::{Binary, Dim, Expr, Result, ensure};

use super::activation::swish;
use super::axes::at;
use super::elementwise::plus;
use super::window::combine_taps;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::Many;

pub(super) const OPERATORS: Table =
    &[("", "CausalConvWithState", Many(causal_conv)), (MICROSOFT, "CausalConvWithState", Many(causal_conv))];

/// Attributes that are supported only at their defaults.
const FIXED_ATTRIBUTES: &[(&str, i64)] = &[
    ("ndim", 1),
    ("input_channel_offset", 0),
    ("input_channels", 0),
    ("state_channels_last", -1),
    ("state_length", 0),
    ("state_update_capacity", 0),
];

const LARGEST_STATE_WINDOW: i64 = 8;

fn causal_conv<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    FIXED_ATTRIBUTES.iter().try_for_each(|&(name, value)| node.only(name, value))?;
    let has_activation = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let (dilation, window) = (node.positive("dilation", Some(1))?, node.attribute("state_window", 0)?);
    ensure!(
        (0..=LARGEST_STATE_WINDOW).contains(&window),
        Model,
        "state_window is {window}, but must be from 0 to {LARGEST_STATE_WINDOW}"
    );
    let (x, weight) = (node.with_axes("the input", node.float_input(0)?, 3)?, node.input(1)?);

    // The sequence axis, and the shape that lays one value for each channel against the input.
    let (time, channel_shape) = if node.attribute("channels_last", false)? {
        (1, x.shape().split_off(2))
    } else {
        (2, vec![node.sizes_of::<3>("the input", x)?[1], Dim::ONE])
    };
    let (channels, length) = (Dim::product(&channel_shape), x.dim(time));
    let [_, _, taps] = node.sizes_of("the weight", weight)?;
    ensure!(taps != Dim::ZERO, Input, "the weight has no taps");
    let weight = node.shaped("the weight", weight, &[channels, Dim::ONE, taps])?;
    ensure!(weight.dtype() == x.dtype(), Model, "it mixes {} with {}", x.dtype(), weight.dtype());
    let bias = node.optional_shaped("the bias", 2, &[channels])?.map(|bias| bias.reshape(&channel_shape));

    let (mut state_shape, kept) = (x.shape(), (taps - 1) * dilation);
    state_shape[time] = kept;
    let past = if window == 0 {
        node.optional_shaped("past_state", 3, &state_shape)?
    } else {
        let slots = node.optional_shaped("past_state", 3, &[&[window.into()], &state_shape[..]].concat())?;
        slots.map(|slots| at(slots, 0, window - 1))
    };
    let zeros = node.builder.full(x.dtype(), &state_shape, 0.0);
    let history = node.builder.concat(&[past.unwrap_or(zeros), x], time);

    // Decoders transpose to and from this operator. Computing in the order that the input lies in saves both.
    let is_transposed = time == 2 && length != Dim::ONE && x.node().op.is_view() && !x.transposed().node().op.is_view();
    let in_order = |x: Expr<'g>, channels: usize| if is_transposed { x.swap_axes(channels, channels + 1) } else { x };
    let (windows, weight) =
        (history.sliding(time, length, 1, taps, dilation), weight.reshape(&[&channel_shape[..], &[taps]].concat()));
    let operands = [in_order(windows, 1), in_order(weight, 0)];
    let sum = combine_taps(Binary::Add, &operands, 1, &|pair| pair[0].widen() * pair[1].widen());
    let sum = plus(sum, bias.map(|bias| in_order(bias, 0)));
    let y = in_order(if has_activation { swish(sum, 1.0) } else { sum }.cast(x.dtype()), 1);

    let state_after = |count: Dim| history.slice(time, count, kept);
    if window == 0 {
        return Ok(vec![y, state_after(length)]);
    }
    // Slot `j` follows position `length - window + j`. Only an empty sequence puts the past itself in a slot: the last.
    let slot = |back: i64| {
        if back == 0 || node.sizes.less(back, length) { state_after(length - back) } else { zeros }.unsqueeze(0)
    };
    Ok(vec![y, node.builder.concat(&(0..window).rev().map(slot).collect::<Vec<_>>(), 0)])
}
