//! Convolutions, plain and transposed.

use sardonyx_ir::{Conv, Dim, Expr, Result, Slide, ensure};

use super::arguments::{flip, merge, plus, regroup};
use super::named_activation::Activation;
use super::slice::resize_ends;
use super::window::{AutoPad, Windows, overlap_add, per_axis, slides};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "Col2Im", One(col_to_im)),
    ("", "Conv", One(conv)),
    ("", "ConvTranspose", One(conv_transpose)),
    (MICROSOFT, "FusedConv", One(fused_conv)),
    (MICROSOFT, "NhwcConv", One(channels_last_conv)),
];

/// The kernel's shape and the number of groups, once `x` and `weight` are found to have the same spatial axes.
pub(super) fn kernel_and_groups<'g>(node: &Node<'g>, x: Expr<'g>, weight: Expr<'g>) -> Result<(Vec<Dim>, Dim)> {
    let rank = node.with_axes("X", x, 3)?.rank();
    ensure!(
        weight.rank() == rank,
        Input,
        "X is {} but W is {}; their ranks must match",
        node.show(&x.shape()),
        node.show(&weight.shape())
    );
    let kernel = weight.shape().split_off(2);
    let stated = node.attribute::<Vec<i64>>("kernel_shape", Vec::new())?;
    let agrees = stated.is_empty() || stated == node.fixed(&kernel);
    ensure!(agrees, Input, "kernel_shape is {stated:?}, but W is {}", node.show(&weight.shape()));
    Ok((kernel, node.positive("group", Some(1))?.into()))
}

fn check_channels(node: &Node, x: Expr, weight: Expr, expected: Dim) -> Result<()> {
    let (given, needed) = (node.sizes.hint(x.dim(1)), node.sizes.hint(expected));
    ensure!(
        node.sizes.equal(x.dim(1), expected),
        Input,
        "X has {given} channels, but W of shape {} needs {needed}",
        node.show(&weight.shape())
    );
    Ok(())
}

/// The convolution of `x` with `weight` under the node's attributes.
pub(super) fn convolve<'g>(node: &Node<'g>, x: Expr<'g>, weight: Expr<'g>) -> Result<Expr<'g>> {
    let (kernel, groups) = kernel_and_groups(node, x, weight)?;
    let slides = Windows::new(node, &x.shape()[2..], &kernel, false)?.slides;
    check_channels(node, x, weight, weight.dim(1) * groups)?;
    node.divided("the number of filters", weight.dim(0), groups)?;
    Ok(Conv { slides, groups }.apply(x.channels_last(), weight.channels_last()).channels_first())
}

/// `y` plus the optional input with this number, which has an element for each channel.
pub(super) fn add_bias<'g>(node: &Node<'g>, y: Expr<'g>, input: usize) -> Result<Expr<'g>> {
    Ok(plus(y, node.optional(input).map(|bias| node.along("B", bias, y, 1)).transpose()?))
}

fn conv<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    add_bias(node, convolve(node, node.float_input(0)?, node.input(1)?)?, 2)
}

fn channels_last_conv<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, weight) = (node.with_axes("X", node.float_input(0)?, 3)?, node.with_axes("W", node.input(1)?, 3)?);
    Ok(add_bias(node, convolve(node, x.channels_first(), weight.channels_first())?, 2)?.channels_last())
}

fn fused_conv<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (y, parameters) =
        (plus(conv(node)?, node.optional(3)), node.attribute::<Vec<f64>>("activation_params", Vec::new())?);
    let Some(name) = node.optional_attribute("activation")? else { return Ok(y) };
    Ok(Activation::named(name, &mut parameters.into_iter())?.apply(y))
}

fn conv_transpose<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, weight) = (node.float_input(0)?, node.input(1)?);
    let (kernel, groups) = kernel_and_groups(node, x, weight)?;
    check_channels(node, x, weight, weight.dim(0))?;
    let (depth, rank, input) =
        (node.divided("the number of channels", x.dim(1), groups)?, kernel.len(), x.shape().split_off(2));
    let ((mut slides, mode), extras) = (slides(node, &kernel)?, per_axis(node, "output_padding", rank, 0)?);
    let stated = node.attribute::<Vec<i64>>("output_shape", Vec::new())?;
    let stated: Vec<Dim> = stated[stated.len().saturating_sub(rank)..].iter().map(|&size| size.into()).collect();
    ensure!(stated.is_empty() || stated.len() == rank, Input, "output_shape must have {rank} sizes");
    node.check_counts(&stated)?;
    for (i, slide) in slides.iter_mut().enumerate() {
        let same = matches!(mode, AutoPad::Same { .. }).then(|| input[i] * slide.stride);
        if let Some(output) = stated.get(i).copied().or(same) {
            let total = slide.reach(input[i]) + extras[i] - output;
            *slide = slide.padded_by(node.sizes.max(total, 0), mode == AutoPad::Same { upper: true });
            slide.after = total - slide.before;
        }
        slide.after = slide.after - extras[i];
    }
    add_bias(node, by_phases(x, regroup(weight, 0..1, &[groups, depth]), &slides), 2)
}

/// The transposed convolution with the weights `[groups, channels, filters, taps..]`, as a plain one that has a filter
/// for each position within a stride: the tap `turn * stride + phase` of pixel `i` lands on `(i + turn) * stride + phase`.
fn by_phases<'g>(x: Expr<'g>, mut weight: Expr<'g>, slides: &[Slide]) -> Expr<'g> {
    let (rank, sizes, groups, filters) = (slides.len(), x.builder.sizes(), weight.dim(0), weight.dim(2));
    let (mut plain, mut skipped) = (Vec::new(), Vec::new());
    for (slide, axis) in slides.iter().zip(3..) {
        let dilation = if slide.stride == 1 { slide.dilation } else { 1 };
        let spread = weight.unsqueeze(axis + 1).pad(axis + 1, 0, slide.dilation / dilation - 1, 0.0);
        let span = (slide.taps - 1) * (slide.dilation / dilation) + 1;
        let turns = span.div_ceil(slide.stride);
        let whole = merge(spread, axis..axis + 2).slice(axis, 0, span).pad(axis, 0, turns * slide.stride - span, 0.0);
        weight = flip(whole.sliding(axis, turns, slide.stride, slide.stride.into(), 1), axis);

        // Strides that lie wholly in the padding are left out, for as long as one is left.
        let margin = (turns - 1) * dilation;
        let skip = |padding: Dim, most: Dim| sizes.max(sizes.min(padding.div_floor(slide.stride), most), 0);
        let before = skip(slide.before, margin);
        let after = skip(slide.after, sizes.min(margin, x.dim(axis - 1) + margin - before - 1));
        plain.push(Slide { dilation, before: margin - before, after: margin - after, ..Slide::plain(turns) });
        skipped.push(before * slide.stride);
    }
    let phases = weight.shape().split_off(3 + rank);
    let order: Vec<usize> = [0].into_iter().chain(3 + rank..3 + 2 * rank).chain(2..3 + rank).chain([1]).collect();
    let y = Conv { slides: plain, groups }.apply(x.channels_last(), merge(weight.transpose(&order), 0..rank + 2));

    let y = regroup(y, rank + 1..rank + 2, &[&[groups], &phases[..], &[filters]].concat());
    let pairs = (1..=rank).flat_map(|axis| [axis, rank + 1 + axis]);
    let y = y.transpose(&[0].into_iter().chain(pairs).chain([rank + 1, 2 * rank + 2]).collect::<Vec<_>>());
    let y = (1..=rank + 1).fold(y, |y, axis| merge(y, axis..axis + 2)).channels_first();
    slides.iter().zip(skipped).zip(2..).fold(y, |y, ((slide, skipped), axis)| {
        let (start, end) = (slide.before - skipped, slide.reach(x.dim(axis)) - slide.after - skipped);
        resize_ends(y, axis, -start, end - y.dim(axis), x.builder.scalar(x.dtype(), 0.0))
    })
}

/// The elements `[batch, channels, taps.., windows..]` as the view `[batch, channels, windows.., taps..]`.
fn windows_first<'g>(columns: Expr<'g>, batch: Dim, channels: Dim, kernel: &[Dim], counts: &[Dim]) -> Expr<'g> {
    let rank = kernel.len();
    let order: Vec<usize> = (0..2).chain(2 + rank..2 + 2 * rank).chain(2..2 + rank).collect();
    columns.reshape(&[&[batch, channels], kernel, counts].concat()).transpose(&order)
}

fn col_to_im<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [x, image, block] = node.inputs()?;
    let ([batch, rows, _], image, block) = (node.sizes_of("the input", x)?, node.counts(image)?, node.counts(block)?);
    ensure!(
        image.len() == block.len() && (1..=8).contains(&image.len()),
        Input,
        "the image {} and the block {} must have the same 1 to 8 axes",
        node.show(&image),
        node.show(&block)
    );
    let Windows { mut slides, counts, .. } = Windows::new(node, &image, &block, false)?;
    let channels = node.divided("the input's second size", rows, Dim::product(&block))?;
    let x = node.shaped("the input", x, &[batch, rows, Dim::product(&counts)])?;
    for (i, slide) in slides.iter_mut().enumerate() {
        slide.after = slide.reach(counts[i]) - slide.before - image[i];
    }
    Ok(overlap_add(windows_first(x, batch, channels, &block, &counts), &slides).cast(x.dtype()))
}
