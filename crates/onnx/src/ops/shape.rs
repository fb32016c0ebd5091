//! Operators that report a shape, or give the same elements another one.

use sardonyx_ir::{DType, Dim, Expr, Result, Tensor, bail, ensure};

use super::Table;
use super::axes::without;
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "DepthToSpace", One(depth_to_space)),
    ("", "Expand", One(expand)),
    ("", "Flatten", One(flatten)),
    ("", "Reshape", One(reshape)),
    ("", "Shape", One(shape)),
    ("", "Size", One(|node| Ok(node.builder.integer(DType::I64, node.input(0)?.count())))),
    ("", "SpaceToDepth", One(space_to_depth)),
    ("", "Squeeze", One(squeeze)),
    ("", "Tile", One(tile)),
    ("", "Transpose", One(transpose)),
    ("", "Unsqueeze", One(unsqueeze)),
];

fn shape<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let shape = node.input(0)?.shape();
    let rank = shape.len() as i64;
    let clamp = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let (start, end) = (clamp(node.attribute("start", 0)?), clamp(node.attribute("end", rank)?));
    Ok(node.builder.vector(&shape[start..end.max(start)]))
}

fn reshape<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, zero_is_a_size) = (node.input(0)?, node.attribute("allowzero", false)?);
    let asked = node.dims(node.input(1)?)?;
    let refusal = || format!("{} can't be reshaped to {}", node.show(&x.shape()), node.show(&asked));
    let (mut shape, mut inferred) = (asked.clone(), None);
    for (axis, size) in shape.iter_mut().enumerate() {
        if node.sizes.less(*size, 0) {
            ensure!(node.sizes.equal(*size, -1) && inferred.replace(axis).is_none(), Input, "{}", refusal());
            *size = Dim::ONE;
        } else if !zero_is_a_size && node.sizes.equal(*size, 0) {
            ensure!(axis < x.rank(), Input, "{}", refusal());
            *size = x.dim(axis);
        }
    }
    if let Some(axis) = inferred {
        let known = Dim::product(&shape);
        ensure!(node.sizes.less(0, known) && node.sizes.divisible(x.count(), known), Input, "{}", refusal());
        shape[axis] = x.count().div_floor(known);
    }
    Ok(x.reshape(&shape))
}

fn flatten<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, axis) = (node.input(0)?, node.attribute("axis", 1)?);
    Ok(as_matrix(x, if axis == x.rank() as i64 { x.rank() } else { node.axis(axis, x.rank())? }))
}

/// `x` with the axes before `axis` as rows and the others as columns.
pub(super) fn as_matrix(x: Expr, axis: usize) -> Expr {
    let shape = x.shape();
    x.reshape(&[Dim::product(&shape[..axis]), Dim::product(&shape[axis..])])
}

fn squeeze<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let is_single = |axis: &usize| x.dim(*axis) == Dim::ONE;
    let axes = node.listed_axes(1, x.rank())?.unwrap_or_else(|| (0..x.rank()).filter(is_single).collect());
    ensure!(axes.iter().all(is_single), Input, "the axes {axes:?} of {} must have size 1", node.show(&x.shape()));
    Ok(without(x, &axes))
}

fn unsqueeze<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let Some(axes) = node.attribute_or_input("axes", 1)? else { bail!(Model, "the axes are missing") };
    let rank = x.rank() + axes.len();
    ensure!(rank <= Tensor::MAX_RANK, Input, "the result has {rank} axes, but the limit is {}", Tensor::MAX_RANK);
    let (mut axes, mut shape) = (node.axes(&node.fixed(&axes), rank)?, x.shape());
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, Dim::ONE));
    Ok(x.reshape(&shape))
}

fn transpose<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let order: Vec<i64> = node.attribute("perm", (0..x.rank() as i64).rev().collect())?;
    ensure!(order.len() == x.rank(), Input, "perm is {order:?}, but the input has {} axes", x.rank());
    Ok(x.transpose(&node.axes(&order, x.rank())?))
}

fn expand<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [x, shape] = node.inputs()?;
    Ok(x.broadcast_to(&node.builder.broadcast_shapes(&[x.shape(), node.counts(shape)?])))
}

fn tile<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [x, repeats] = node.inputs()?;
    let repeats = node.counts(node.shaped("repeats", repeats, &[x.rank().into()])?)?;
    let pairs = || repeats.iter().copied().zip(x.shape());
    let spaced: Vec<Dim> = pairs().flat_map(|(_, size)| [Dim::ONE, size]).collect();
    let spread: Vec<Dim> = pairs().flat_map(|(times, size)| [times, size]).collect();
    Ok(x.reshape(&spaced).broadcast_to(&spread).reshape(&pairs().map(|(times, size)| times * size).collect::<Vec<_>>()))
}

/// `x` with `axis` made `times` longer: whole copies if `new_axis` is `axis`, runs of each element if it is the next.
pub(crate) fn repeat(x: Expr, axis: usize, times: Dim, new_axis: usize) -> Expr {
    let (mut spread, mut shape) = (x.shape(), x.shape());
    spread.insert(new_axis, times);
    shape[axis] = shape[axis] * times;
    x.unsqueeze(new_axis).broadcast_to(&spread).reshape(&shape)
}

/// The block size, and whether the position in a block is the slowest part of the depth.
fn blocks(node: &Node) -> Result<(Dim, bool)> {
    Ok((node.positive("blocksize", None)?.into(), node.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, (block, block_first)) = (node.input(0)?, blocks(node)?);
    let [batch, depth, height, width] = node.sizes_of("the input", x)?;
    let channels = node.divided("the depth", depth, block * block)?;
    let spread = if block_first {
        x.reshape(&[batch, block, block, channels, height, width]).transpose(&[0, 3, 4, 1, 5, 2])
    } else {
        x.reshape(&[batch, channels, block, block, height, width]).transpose(&[0, 1, 4, 2, 5, 3])
    };
    Ok(spread.reshape(&[batch, channels, height * block, width * block]))
}

fn space_to_depth<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (x, (block, block_first)) = (node.input(0)?, blocks(node)?);
    let [batch, channels, height, width] = node.sizes_of("the input", x)?;
    let (height, width) = (node.divided("the height", height, block)?, node.divided("the width", width, block)?);
    let order = if block_first { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    let spread = x.reshape(&[batch, channels, height, block, width, block]).transpose(&order);
    Ok(spread.reshape(&[batch, channels * block * block, height, width]))
}
