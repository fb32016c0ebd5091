//! Convolutions, plain and transposed.

use sardonyx_ir::{Conv, Dim, Expr, Result, Slide, ensure};

use super::axes::{flip, merge, regroup};
use super::elementwise::plus;
use super::named_activation::Activation;
use super::slice::resize_ends;
use super::window::{AutoPad, Windows, overlap_add, per_axis, slides, spread};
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

/// The graph of a transposed convolution may double in size with each spatial axis.
const MOST_AXES: usize = 8;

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
    ensure!(
        kernel.len() <= MOST_AXES,
        Unsupported,
        "X has {} spatial axes, but at most {MOST_AXES} can run",
        kernel.len()
    );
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
    add_bias(node, by_phases(x, regroup(weight, 0..1, &[groups, depth]), slides), 2)
}

/// The transposed convolution with the weights `[groups, channels, filters, taps..]`, as plain ones that have a filter
/// for each position within a stride: the tap `turn * stride + phase` of pixel `i` lands on `(i + turn) * stride + phase`.
/// No weights of 0 fill the gaps, since those would spread an infinite input.
fn by_phases<'g>(mut x: Expr<'g>, weight: Expr<'g>, mut slides: Vec<Slide>) -> Expr<'g> {
    let (rank, sizes) = (slides.len(), x.builder.sizes());
    let (mut plain, mut skipped) = (Vec::new(), Vec::new());
    for (slide, axis) in slides.iter_mut().zip(2..) {
        if slide.stride > 1 && slide.dilation > 1 {
            x = spread(x, axis, std::mem::replace(&mut slide.stride, 1));
        }
        // Strides that lie wholly in the padding are left out, for as long as one is left.
        let turns = slide.taps.div_ceil(slide.stride);
        let (margin, is_uneven) = ((turns - 1) * slide.dilation, !sizes.divisible(slide.taps, slide.stride));
        let skip = |padding: Dim, most: Dim| sizes.max(sizes.min(padding.div_floor(slide.stride), most), 0);
        let before = skip(slide.before, margin - i64::from(is_uneven));
        let after = skip(slide.after, sizes.min(margin, x.dim(axis) + margin - before - 1));
        plain.push(Slide { taps: turns, stride: 1, before: margin - before, after: margin - after, ..*slide });
        skipped.push(before * slide.stride);
    }
    let y = convolve_phases(x.channels_last(), weight, &slides, plain);
    let pairs = (1..=rank).flat_map(|axis| [axis, rank + 1 + axis]);
    let y = y.transpose(&[0].into_iter().chain(pairs).chain([rank + 1, 2 * rank + 2]).collect::<Vec<_>>());
    let y = (1..=rank + 1).fold(y, |y, axis| merge(y, axis..axis + 2)).channels_first();
    slides.iter().zip(skipped).zip(2..).fold(y, |y, ((slide, skipped), axis)| {
        let (start, end) = (slide.before - skipped, slide.reach(x.dim(axis)) - slide.after - skipped);
        resize_ends(y, axis, -start, end - y.dim(axis), x.builder.scalar(x.dtype(), 0.0))
    })
}

/// `[batch, windows.., groups, phases.., filters]`. The last of the weights' axes of taps, for which there are `slides`,
/// are yet to be cut into turns and phases. Later phases that have one turn fewer get a convolution of their own.
fn convolve_phases<'g>(x: Expr<'g>, weight: Expr<'g>, slides: &[Slide], plain: Vec<Slide>) -> Expr<'g> {
    let (rank, sizes) = (plain.len(), x.builder.sizes());
    let Some((&Slide { taps, stride, .. }, later)) = slides.split_first() else {
        let order: Vec<usize> = [0].into_iter().chain(3 + rank..3 + 2 * rank).chain(2..3 + rank).chain([1]).collect();
        let weight = weight.transpose(&order);
        let y = Conv { slides: plain, groups: weight.dim(0) }.apply(x, merge(weight, 0..rank + 2));
        return regroup(y, rank + 1..rank + 2, &weight.shape()[..rank + 2]);
    };
    let done = rank - slides.len();
    let run = |first: Dim, phases: Dim, slide: Slide| {
        let (axis, mut plain) = (3 + done, plain.clone());
        plain[done] = slide;
        let turns = weight.slice(axis, first, taps - first).sliding(axis, slide.taps, stride, phases, 1);
        convolve_phases(x, flip(turns, axis), later, plain)
    };
    let (slide, axis) = (plain[done], rank + 2 + done);
    let early = taps - (slide.taps - 1) * stride;
    let (y, late) = (run(Dim::ZERO, early, slide), Dim::from(stride) - early);
    if sizes.equal(late, 0) || sizes.equal(slide.taps, 1) {
        return y.pad(axis, 0, late, 0.0);
    }
    x.builder.concat(&[y, run(early, late, Slide { taps: slide.taps - 1, before: slide.before - 1, ..slide })], axis)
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
        image.len() == block.len() && (1..=MOST_AXES).contains(&image.len()),
        Input,
        "the image {} and the block {} must have the same 1 to {MOST_AXES} axes",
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
