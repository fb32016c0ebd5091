//! Normalizations. Their statistics are taken in at least float32, and the variance from the centred values.

use sardonyx_ir::{Binary, DType, Dim, Expr, Result, ensure};

use super::activation::swish;
use super::axes::{merge, move_axis, regroup};
use super::elementwise::plus;
use super::quantize::dequantize;
use super::reduce::sum_of_squares;
use super::window::combine_taps;
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "BatchNormalization", Many(batch_norm)),
    ("", "GroupNormalization", One(group_norm)),
    ("", "InstanceNormalization", One(instance_norm)),
    ("", "LRN", One(local_response_norm)),
    ("", "LayerNormalization", Many(layer_norm)),
    ("", "LpNormalization", One(lp_norm)),
    ("", "MeanVarianceNormalization", One(mean_variance_norm)),
    ("", "RMSNormalization", Many(rms_norm)),
    ("", "SimplifiedLayerNormalization", Many(rms_norm)),
    (MICROSOFT, "EmbedLayerNormalization", Many(|node| embed_layer_norm(node, false))),
    (MICROSOFT, "GroupNorm", One(|node| fused_group_norm(node, node.float_input(0)?.widen()))),
    (MICROSOFT, "QEmbedLayerNormalization", Many(|node| embed_layer_norm(node, true))),
    (MICROSOFT, "SkipGroupNorm", Many(skip_group_norm)),
    (MICROSOFT, "SkipLayerNormalization", Many(|node| skip_norm(node, true))),
    (MICROSOFT, "SkipSimplifiedLayerNormalization", Many(|node| skip_norm(node, false))),
];

/// A value brought to unit variance, with the statistics that did it.
pub(super) struct Normalized<'g> {
    pub value: Expr<'g>,
    mean: Expr<'g>,
    inverse_deviation: Expr<'g>,
}

/// Without `centre` the mean is taken to be 0, which gives the root-mean-square norm.
pub(super) fn normalize<'g>(x: Expr<'g>, axes: &[usize], epsilon: f64, centre: bool) -> Normalized<'g> {
    let x = x.widen();
    let mean = centre.then(|| x.mean(axes));
    let centred = mean.map_or(x, |mean| x - mean);
    let inverse_deviation = ((centred * centred).mean(axes) + epsilon).sqrt().reciprocal();
    let mean = mean.unwrap_or_else(|| x.builder.full(x.dtype(), &inverse_deviation.shape(), 0.0));
    Normalized { value: centred * inverse_deviation, mean, inverse_deviation }
}

/// `x * scale + bias` in the type and shape of `x`.
fn affine<'g>(x: Expr<'g>, scale: Expr<'g>, bias: Option<Expr<'g>>) -> Expr<'g> {
    let fit = |parameter: Expr<'g>| parameter.cast(x.dtype()).broadcast_to(&x.shape());
    plus(x * fit(scale), bias.map(fit))
}

fn epsilon(node: &Node, default: f32) -> Result<f64> {
    node.attribute("epsilon", default.into())
}

/// Normalizes the first input over `axis` and the axes after it. Also returns the type of the statistics.
fn normalize_trailing<'g>(node: &Node<'g>, centre: bool) -> Result<(Normalized<'g>, DType)> {
    let (x, stash) = (node.float_input(0)?, node.attribute("stash_type", DType::F32)?);
    let axes = Vec::from_iter(node.axis_of(x, -1)?..x.rank());
    Ok((normalize(if stash == DType::F64 { x.cast(stash) } else { x }, &axes, epsilon(node, 1e-5)?, centre), stash))
}

fn layer_norm<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let ([x, scale], (norm, stash)) = (node.inputs()?, normalize_trailing(node, true)?);
    let y = affine(norm.value, scale, node.optional(2)).cast(x.dtype());
    Ok(vec![y, norm.mean.cast(stash), norm.inverse_deviation.cast(stash)])
}

fn rms_norm<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (scale, (norm, stash)) = (node.float_input(1)?, normalize_trailing(node, false)?);
    Ok(vec![affine(norm.value, scale, None).cast(scale.dtype()), norm.inverse_deviation.cast(stash)])
}

fn skip_norm<'g>(node: &Node<'g>, centre: bool) -> Result<Vec<Expr<'g>>> {
    let ([_, skip, scale], x) = (node.inputs()?, node.with_axes("the input", node.float_input(0)?, 1)?);
    let (shift, bias) = if centre { (node.optional(3), node.optional(4)) } else { (None, node.optional(3)) };
    let sum = plus(x.widen() + skip.widen().broadcast_to(&x.shape()), bias);
    // A sum that is passed on is rounded first, as in ONNX Runtime's kernel, so that only its narrow form is stored.
    let sum = if node.wants(3) { sum.cast(x.dtype()) } else { sum };
    let norm = normalize(sum.widen(), &[x.rank() - 1], epsilon(node, 1e-12)?, centre);
    let y = affine(norm.value, scale, shift).cast(x.dtype());
    Ok(vec![y, norm.mean.cast(DType::F32), norm.inverse_deviation.cast(DType::F32), sum.cast(x.dtype())])
}

/// When quantized, the tables, the scale and the bias have their scales 6 inputs later and their zero points 11 later.
fn embed_layer_norm<'g>(node: &Node<'g>, is_quantized: bool) -> Result<Vec<Expr<'g>>> {
    node.ignore(&["mask_index_type"]);
    let (words, dtype) = (node.input(0)?, node.float_input(if is_quantized { 8 } else { 2 })?.dtype());
    let ([batch, length], [_, hidden]) =
        (node.sizes_of("input_ids", words)?, node.sizes_of("word_embedding", node.input(2)?)?);
    let value = |input: usize, stored: Expr<'g>| -> Result<Expr<'g>> {
        let parameter = |distance: usize| node.single(node.input(input + distance)?);
        Ok(if is_quantized { dequantize(stored, parameter(6)?, Some(parameter(11)?)) } else { stored.widen() })
    };
    let embed = |input: usize, ids: Expr<'g>| -> Result<Expr<'g>> {
        node.sizes_of::<2>("an embedding", node.input(input)?)?;
        Ok(value(input, node.input(input)?.take(0, ids))?.broadcast_to(&[batch, length, hidden]))
    };
    let places = node.optional(8).filter(|_| !is_quantized).unwrap_or_else(|| node.builder.iota(length));
    let mut sum = embed(2, words)? + embed(3, places)?;
    if let Some(segments) = node.optional(1) {
        sum = sum + embed(4, segments)?;
    }
    let (scale, bias) = (value(5, node.input(5)?)?, value(6, node.input(6)?)?);
    let y = affine(normalize(sum, &[2], epsilon(node, 1e-12)?, true).value, scale, Some(bias));
    let mask = node.optional_shaped("mask", 7, &[batch, length])?;
    let unmasked = mask.map(|mask| mask.equal(1.0).cast(DType::I32).sum(&[1]).squeeze(1));
    let unmasked = unmasked.unwrap_or_else(|| node.builder.full(DType::I32, &[batch], 0.0));
    Ok(vec![y.cast(dtype), unmasked, sum.cast(dtype)])
}

/// `x` normalized within each of `groups` runs of channels, which are its second axis.
fn normalize_groups<'g>(node: &Node<'g>, x: Expr<'g>, groups: Dim) -> Result<Expr<'g>> {
    let grouped = regroup(x, 1..2, &[groups, node.divided("the number of channels", x.dim(1), groups)?]);
    Ok(normalize(grouped, &Vec::from_iter(2..grouped.rank()), epsilon(node, 1e-5)?, true).value)
}

/// Applies the second and third inputs as a scale and a bias for each position on the second axis.
fn channel_affine<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let [_, scale, bias] = node.inputs()?;
    Ok(affine(x, node.along("the scale", scale, x, 1)?, Some(node.along("the bias", bias, x, 1)?)))
}

fn instance_norm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.with_axes("the input", node.float_input(0)?, 2)?;
    let norm = normalize(x, &Vec::from_iter(2..x.rank()), epsilon(node, 1e-5)?, true);
    Ok(channel_affine(node, norm.value)?.cast(x.dtype()))
}

/// Before opset 21 the scale and bias have one element for each group.
fn group_norm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    node.ignore(&["stash_type"]);
    let x = node.with_axes("X", node.float_input(0)?, 2)?;
    let grouped = normalize_groups(node, x, node.positive("num_groups", None)?.into())?;
    let y = channel_affine(node, if node.opset < 21 { grouped } else { merge(grouped, 1..3) })?;
    Ok(y.reshape(&x.shape()).cast(x.dtype()))
}

fn channel_axis(node: &Node, x: Expr) -> Result<usize> {
    node.sizes_of::<4>("X", x)?;
    Ok(if node.attribute("channels_last", true)? { 3 } else { 1 })
}

fn fused_group_norm<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let channels = channel_axis(node, x)?;
    let grouped = normalize_groups(node, move_axis(x, channels, 1), node.positive("groups", None)?.into())?;
    let y = channel_affine(node, merge(grouped, 1..3))?;
    let y = if node.required_attribute("activation")? { swish(y, 1.0) } else { y };
    Ok(move_axis(y, 1, channels).cast(node.input(0)?.dtype()))
}

fn skip_group_norm<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, mut skip) = (node.float_input(0)?, node.input(3)?);
    let channels = channel_axis(node, x)?;
    if skip.rank() == 2 {
        skip = move_axis(skip.unsqueeze(2).unsqueeze(2), 1, channels);
    }
    let bias = node.optional(4).map(|bias| node.along("the bias", bias, x, channels)).transpose()?;
    let sum = plus(x.widen() + skip.widen().broadcast_to(&x.shape()), bias);
    Ok(vec![fused_group_norm(node, sum)?, sum.cast(x.dtype())])
}

fn batch_norm<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let ([_, scale, bias, mean, variance], input) = (node.inputs()?, node.with_axes("X", node.float_input(0)?, 1)?);
    let x = if input.rank() == 1 { input.unsqueeze(1) } else { input }.widen();
    let (epsilon, momentum) = (epsilon(node, 1e-5)?, node.attribute::<f64>("momentum", 0.9f32.into())?);
    let is_per_channel = node.attribute("spatial", true)?;
    let parameter = |name: &str, values: Expr<'g>| match values.cast(x.dtype()) {
        values if is_per_channel => node.along(name, values, x, 1),
        values => node.shaped(name, values, &x.shape()[1..]),
    };
    let (scale, bias) = (parameter("the scale", scale)?, parameter("the bias", bias)?);
    let (old_mean, old_variance) = (parameter("the mean", mean)?, parameter("the variance", variance)?);
    let apply = |mean: Expr<'g>, variance: Expr<'g>| {
        ((x - mean) * (scale / (variance + epsilon).sqrt()) + bias).reshape(&input.shape()).cast(input.dtype())
    };
    if !node.attribute("training_mode", false)? {
        ensure!((1..5).all(|output| !node.wants(output)), Unsupported, "outputs for training need training_mode");
        return Ok(vec![apply(old_mean, old_variance)]);
    }
    let axes: Vec<usize> = (0..x.rank()).filter(|&axis| axis != 1).collect();
    let new_mean = x.mean(&axes);
    let new_variance = (x - new_mean).pow(2.0).mean(&axes);
    let blend = |old: Expr<'g>, new: Expr<'g>| {
        (old * momentum + new * (1.0 - momentum)).reshape(&mean.shape()).cast(mean.dtype())
    };
    Ok(vec![apply(new_mean, new_variance), blend(old_mean, new_mean), blend(old_variance, new_variance)])
}

fn lp_norm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    let (wide, axis, p) = (x.widen(), [node.axis_of(x, -1)?], node.attribute("p", 2i64)?);
    ensure!(p == 1 || p == 2, Model, "p is {p}, but must be 1 or 2");
    let norm = if p == 1 { wide.abs().sum(&axis) } else { sum_of_squares(wide, &axis).sqrt() };
    Ok((!norm.equal(0.0)).select(wide / norm, 0.0).cast(x.dtype()))
}

fn mean_variance_norm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.float_input(0)?;
    let axes = node.axes(&node.attribute("axes", vec![0, 2, 3])?, x.rank())?;
    let centred = x.widen() - x.widen().mean(&axes);
    Ok((centred / ((centred * centred).mean(&axes).sqrt() + 1e-9)).cast(x.dtype()))
}

fn local_response_norm<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, size) = (node.with_axes("X", node.float_input(0)?, 2)?, node.positive("size", None)?);
    let (alpha, beta): (f64, f64) = (node.attribute("alpha", 1e-4f32.into())?, node.attribute("beta", 0.75)?);
    let neighbours = x.pad(1, (size - 1) / 2, size / 2, 0.0).sliding(1, x.dim(1), 1, size.into(), 1);
    let squares = combine_taps(Binary::Add, &[neighbours], 1, &|taps| taps[0].widen().pow(2.0));
    let base = squares * (alpha / size as f64) + node.attribute("bias", 1.0)?;
    // This takes half the instructions of a power and a division.
    Ok((x.widen() * (base.log() * -beta).exp()).cast(x.dtype()))
}
