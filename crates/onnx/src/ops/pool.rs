//! Pooling over sliding windows and over whole images.

use sardonyx_ir::{Binary, Dim, Expr, Result};

use super::axes::{flat, regroup};
use super::ranking::reaches;
use super::window::{Windows, combine_taps, kernel_shape, slides};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "AveragePool", One(|node| node.float_input(0).and_then(|x| Ok(average_pool(node, x)?.cast(x.dtype()))))),
    ("", "GlobalAveragePool", One(|node| image(node).map(|(x, axes)| x.mean(&axes)))),
    ("", "GlobalLpPool", One(global_lp_pool)),
    ("", "GlobalMaxPool", One(|node| image(node).map(|(x, axes)| x.reduce(Binary::Max, &axes)))),
    ("", "LpPool", One(lp_pool)),
    ("", "MaxPool", Many(max_pool)),
    ("", "MaxUnpool", One(max_unpool)),
    (MICROSOFT, "NhwcMaxPool", One(channels_last_max_pool)),
];

/// The first input and its spatial axes.
fn image<'g>(node: &Node<'g>) -> Result<(Expr<'g>, Vec<usize>)> {
    let x = node.with_axes("X", node.input(0)?, 3)?;
    Ok((x, (2..x.rank()).collect()))
}

fn windows<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<(Windows, usize)> {
    let rank = node.with_axes("X", x, 3)?.rank() - 2;
    Ok((Windows::new(node, &x.shape()[2..], &kernel_shape(node, rank)?, node.attribute("ceil_mode", false)?)?, rank))
}

/// The averages, in at least float32.
pub(super) fn average_pool<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    let ((windows, rank), padding_counts) = (windows(node, x)?, node.attribute("count_include_pad", false)?);
    let total = windows.pool(Binary::Add, x, &Expr::widen);
    let is_unpadded = windows.slides.iter().all(|slide| (slide.before, slide.after) == (Dim::ZERO, Dim::ZERO));
    if (padding_counts || is_unpadded) && !windows.overhangs {
        return Ok(total / Dim::product(&kernel_shape(node, rank)?));
    }
    Ok(total / windows.taps_inside(total, &x.shape()[2..], padding_counts))
}

fn lp_pool<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, p) = (node.float_input(0)?, node.positive("p", Some(2))? as f64);
    Ok(root(windows(node, x)?.0.pool(Binary::Add, x, &|tap| tap.widen().abs().pow(p)), p).cast(x.dtype()))
}

fn root(x: Expr, p: f64) -> Expr {
    if p == 2.0 { x.sqrt() } else { x.pow(1.0 / p) }
}

fn global_lp_pool<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let ((x, axes), p) = (image(node)?, node.positive("p", Some(2))? as f64);
    Ok(root(x.widen().abs().pow(p).sum(&axes), p).cast(x.dtype()))
}

fn max_pool<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, column_major) = (node.input(0)?, node.attribute("storage_order", false)?);
    let (windows, rank) = windows(node, x)?;
    let y = windows.pool(Binary::Max, x, &|tap| tap);
    if !node.wants(1) {
        return Ok(vec![y]);
    }
    let (values, count, numbers) = (windows.over(x, f64::NEG_INFINITY), x.count(), node.builder.iota(x.count()));
    let best = regroup(y, y.rank()..y.rank(), &vec![Dim::ONE; rank]).broadcast_to(&values.shape());
    let operands = [values, best, windows.over(numbers.reshape(&x.shape()), f64::INFINITY)];
    let first =
        combine_taps(Binary::Min, &operands, rank, &|taps| reaches(taps[0], taps[1]).select(taps[2], f64::INFINITY));
    let first = first.min(count - 1);
    if !column_major {
        return Ok(vec![y, first]);
    }
    let reversal: Vec<usize> = (0..2).chain((2..x.rank()).rev()).collect();
    let renumbered = numbers.reshape(&x.transpose(&reversal).shape()).transpose(&reversal);
    Ok(vec![y, flat(renumbered).take(0, first)])
}

fn channels_last_max_pool<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.with_axes("x", node.input(0)?, 3)?.channels_first();
    let (windows, _) = windows(node, x)?;
    Ok(windows.pool(Binary::Max, x, &|tap| tap).channels_last())
}

fn max_unpool<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, axes) = image(node)?;
    let (mut shape, indices) = (x.shape(), node.shaped("I", node.input(1)?, &x.shape())?);
    for (slide, size) in slides(node, &kernel_shape(node, axes.len())?)?.0.iter().zip(&mut shape[2..]) {
        *size = slide.reach(*size) - slide.before - slide.after;
    }
    node.check_counts(&shape)?;
    let zeros = node.builder.full(x.dtype(), &shape, 0.0);
    let y = flat(zeros).scatter_elements(0, flat(indices), flat(x), None).reshape(&shape);
    let Some(stated) = node.optional_shaped("output_shape", 2, &[x.rank().into()])? else { return Ok(y) };
    Ok(node.counts(stated)?.iter().enumerate().fold(y, |y, (axis, &size)| y.pad(axis, 0, size - y.dim(axis), 0.0)))
}
