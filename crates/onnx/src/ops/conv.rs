//! Convolutions, as matrix products over sliding windows.

use sardonyx_ir::{Binary, Dim, Expr, Result, ensure};

use super::arguments::{merge, plus, regroup};
use super::named_activation::Activation;
use super::window::{AutoPad, Windows, combine_taps, overlap_add, per_axis, slides};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "Col2Im", One(col_to_im)),
    ("", "Conv", One(conv)),
    ("", "ConvTranspose", One(conv_transpose)),
    (MICROSOFT, "FusedConv", One(fused_conv)),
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
    apply_filters(node, Windows::new(node, &x.shape()[2..], &kernel, false)?.over(x, 0.0), weight, groups)
}

/// Multiplies `[batch, channels, windows.., taps..]` by a convolution's weights.
pub(super) fn apply_filters<'g>(node: &Node, taps: Expr<'g>, weight: Expr<'g>, groups: Dim) -> Result<Expr<'g>> {
    let (rank, depth) = (weight.rank() - 2, weight.dim(1));
    check_channels(node, taps, weight, depth * groups)?;
    let filters = node.divided("the number of filters", weight.dim(0), groups)?;
    let (batch, counts) = (taps.dim(0), &taps.shape()[2..2 + rank]);
    let y = if depth == Dim::ONE && groups != Dim::ONE {
        let weight = regroup(weight, 0..2, &[&[groups, filters], &vec![Dim::ONE; rank][..]].concat());
        combine_taps(Binary::Add, &[taps.unsqueeze(2), weight], rank, &|pair| pair[0].widen() * pair[1].widen())
            .cast(taps.dtype())
    } else {
        let terms = Dim::product(&weight.shape()[1..]);
        let order: Vec<usize> = (0..2).chain(2 + rank..2 + 2 * rank).chain(2..2 + rank).collect();
        let columns = taps.transpose(&order).reshape(&[batch, groups, terms, Dim::product(counts)]);
        weight.reshape(&[groups, filters, terms]).matmul(columns)
    };
    Ok(y.reshape(&[&[batch, weight.dim(0)], counts].concat()))
}

/// `y` plus the optional input with this number, which has an element for each channel.
pub(super) fn add_bias<'g>(node: &Node<'g>, y: Expr<'g>, input: usize) -> Result<Expr<'g>> {
    Ok(plus(y, node.optional(input).map(|bias| node.along("B", bias, y, 1)).transpose()?))
}

fn conv<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    add_bias(node, convolve(node, node.float_input(0)?, node.input(1)?)?, 2)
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
    let filters = merge(regroup(weight, 0..1, &[groups, depth]), 2..rank + 3).transposed();
    let columns = filters.matmul(x.reshape(&[x.dim(0), groups, depth, Dim::product(&input)]));
    let columns = windows_first(columns, x.dim(0), groups * weight.dim(1), &kernel, &input);
    Ok(add_bias(node, overlap_add(columns, &slides), 2)?.cast(x.dtype()))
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
