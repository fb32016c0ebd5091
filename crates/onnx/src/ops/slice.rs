//! Cutting, joining and padding along axes.

use sardonyx_ir::{Dim, Expr, Result, Tensor, bail, ensure};

use super::Table;
use super::axes::{on_axis, positions};
use super::elementwise::floor_remainder;
use crate::node::Node;
use crate::node::Operator::{Many, One};

pub(super) const OPERATORS: Table = &[
    ("", "CenterCropPad", One(center_crop_pad)),
    ("", "Concat", One(concat)),
    ("", "Pad", One(pad)),
    ("", "ReverseSequence", One(reverse_sequence)),
    ("", "Slice", One(slice)),
    ("", "Split", Many(split)),
    ("", "Trilu", One(trilu)),
];

/// No axis is longer than this, so a position or step beyond it needs no comparison with a size.
const LONGEST: i64 = Tensor::MAX_ELEMENTS as i64;

fn concat<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let parts = node.variadic()?;
    let (rank, dtype) = (parts[0].rank(), parts[0].dtype());
    let axis = node.axis(node.required_attribute("axis")?, rank)?;
    // PyTorch and ONNX Runtime let a part that adds nothing have any other sizes.
    let adds_nothing = |part: &Expr| part.rank() == rank && part.dtype() == dtype && part.dim(axis) == Dim::ZERO;
    let others: Vec<Expr> = parts.iter().copied().filter(|part| !adds_nothing(part)).collect();
    Ok(node.builder.concat(if others.first().is_some_and(|part| part.rank() == rank) { &others } else { &parts }, axis))
}

fn slice<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let (Some(starts), Some(ends)) = (node.attribute_or_input("starts", 1)?, node.attribute_or_input("ends", 2)?)
    else {
        bail!(Model, "the starts or the ends are missing")
    };
    let count = starts.len();
    let axes =
        node.listed_axes(3, x.rank())?.map_or_else(|| node.axes(&Vec::from_iter(0..count as i64), x.rank()), Ok)?;
    let steps = node.optional(4).map_or_else(|| Ok(vec![1; count]), |steps| node.ints(steps))?;
    let lengths = [count, ends.len(), axes.len(), steps.len()];
    ensure!(lengths == [count; 4], Input, "starts, ends, axes and steps differ in length: {lengths:?}");
    ensure!(!steps.contains(&0), Input, "a step is 0");
    Ok((0..count).fold(x, |x, i| slice_axis(x, axes[i], starts[i], ends[i], steps[i].clamp(-LONGEST, LONGEST))))
}

fn slice_axis(x: Expr, axis: usize, start: Dim, end: Dim, step: i64) -> Expr {
    let (sizes, size) = (x.builder.sizes(), x.dim(axis));
    let clamp = |position: Dim, least: Dim, most: Dim| match position.as_constant() {
        Some(LONGEST..) => most,
        Some(position) if position < -LONGEST => sizes.min(least, most),
        _ => sizes.min(sizes.max(if sizes.less(position, 0) { position + size } else { position }, least), most),
    };
    let (start, distance) = if step > 0 {
        let start = clamp(start, Dim::ZERO, size);
        (start, clamp(end, Dim::ZERO, size) - start)
    } else {
        let start = clamp(start, Dim::ZERO, size - 1);
        (start, start - clamp(end, -Dim::ONE, size - 1))
    };
    x.slice_by(axis, start, sizes.max(distance, 0).div_ceil(step.abs()), step)
}

fn split<'g>(node: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, count) = (node.input(0)?, node.output_count());
    let axis = node.axis_of(x, 0)?;
    let size = x.dim(axis);
    let asked = node.attribute("num_outputs", count as i64)?;
    ensure!(count > 0 && asked == count as i64, Model, "num_outputs is {asked}, but the node has {count} outputs");
    let lengths = match node.attribute_or_input("split", 1)? {
        Some(lengths) if !lengths.is_empty() => lengths,
        _ if node.opset < 18 => vec![node.divided("the size to split", size, count)?; count],
        _ => {
            let end = |part: usize| node.sizes.min(size.div_ceil(count) * part, size);
            (0..count).map(|part| end(part + 1) - end(part)).collect()
        }
    };
    node.check_counts(&lengths)?;
    let fits =
        lengths.len() == count && node.sizes.equal(lengths.iter().fold(Dim::ZERO, |sum, &part| sum + part), size);
    ensure!(
        fits,
        Input,
        "a size of {} can't be split into {count} parts of {}",
        node.sizes.hint(size),
        node.show(&lengths)
    );
    let mut end = Dim::ZERO;
    let part = |&length: &Dim| {
        end = end + length;
        x.slice(axis, end - length, length)
    };
    Ok(lengths.iter().map(part).collect())
}

/// Which element of an axis stands in for a position outside it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Border {
    /// A reflection that does not repeat the outermost element.
    Reflect,
    /// A reflection that does.
    Mirror,
    Edge,
    Wrap,
}

impl Border {
    /// The positions within an axis of `size` that stand in for any integer `places`.
    pub fn source(self, places: Expr, size: Dim) -> Expr {
        let wrap = |period: Dim| floor_remainder(places, places.builder.integer(places.dtype(), period));
        match self {
            Self::Wrap => wrap(size),
            Self::Mirror => wrap(size * 2).min(-wrap(size * 2) + (size * 2 - 1)),
            Self::Reflect if size != Dim::ONE => wrap(size * 2 - 2).min(-wrap(size * 2 - 2) + (size * 2 - 2)),
            Self::Reflect | Self::Edge => places.max(0.0).min(size - 1),
        }
    }
}

fn pad<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let mut x = node.input(0)?;
    let modes = [
        ("constant", None),
        ("reflect", Some(Border::Reflect)),
        ("edge", Some(Border::Edge)),
        ("wrap", Some(Border::Wrap)),
    ];
    let (border, value) = (node.choice("mode", &modes)?, node.attribute("value", 0.0)?);
    let fill = node.optional(2).filter(|fill| !fill.node().is_empty());
    let fill = fill.map_or_else(|| Ok(node.builder.scalar(x.dtype(), value)), |fill| node.single(fill))?;
    let Some(pads) = node.attribute_or_input("pads", 1)? else { bail!(Model, "the pads are missing") };
    let axes = node.listed_axes(3, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    let moderate = pads.iter().all(|&pad| (-LONGEST..=LONGEST).contains(&node.sizes.hint(pad)));
    ensure!(
        moderate && pads.len() == 2 * axes.len(),
        Input,
        "the pads {} don't suit {} axes",
        node.show(&pads),
        axes.len()
    );
    for (i, &axis) in axes.iter().enumerate() {
        let (before, after) = (pads[i], pads[axes.len() + i]);
        x = match border {
            None => resize_ends(x, axis, before, after, fill),
            Some(border) => {
                let kept = resize_ends(x, axis, node.sizes.min(before, 0), node.sizes.min(after, 0), fill);
                extend(kept, axis, node.sizes.max(before, 0), node.sizes.max(after, 0), border)
            }
        };
    }
    Ok(x)
}

/// `x` with `fill` added to each end of `axis`, or elements cut off where the amount is negative.
pub(super) fn resize_ends<'g>(x: Expr<'g>, axis: usize, before: Dim, after: Dim, fill: Expr<'g>) -> Expr<'g> {
    let (sizes, length) = (x.builder.sizes(), x.dim(axis) + before + after);
    x.pad(axis, sizes.max(before, 0), sizes.max(after, 0), fill).slice(axis, sizes.max(-before, 0), length)
}

fn extend(x: Expr, axis: usize, before: Dim, after: Dim, border: Border) -> Expr {
    if (before, after) == (Dim::ZERO, Dim::ZERO) {
        return x;
    }
    x.take(axis, border.source(x.builder.iota(x.dim(axis) + before + after) - before, x.dim(axis)))
}

fn center_crop_pad<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [x, shape] = node.inputs()?;
    let axes = node.axes(&node.attribute("axes", Vec::from_iter(0..x.rank() as i64))?, x.rank())?;
    let shape = node.counts(node.shaped("shape", shape, &[axes.len().into()])?)?;
    Ok(axes.iter().zip(shape).fold(x, |x, (&axis, size)| {
        let growth = size - x.dim(axis);
        let before = if node.sizes.less(growth, 0) { -(-growth).div_floor(2) } else { growth.div_floor(2) };
        resize_ends(x, axis, before, growth - before, node.builder.scalar(x.dtype(), 0.0))
    }))
}

fn trilu<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.with_axes("the input", node.input(0)?, 2)?;
    let diagonal = positions(x, x.rank() - 1) - positions(x, x.rank() - 2);
    let k = node.optional(1).map_or_else(|| Ok(node.builder.integer(diagonal.dtype(), 0)), |k| node.single(k))?;
    Ok(if node.attribute("upper", true)? { diagonal.at_least(k) } else { diagonal.at_most(k) }.select(x, 0.0))
}

fn reverse_sequence<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    let axes = node.axes(&[node.attribute("batch_axis", 1)?, node.attribute("time_axis", 0)?], x.rank())?;
    let lengths = node.shaped("sequence_lens", node.index_input(1)?, &[x.dim(axes[0])])?;
    Ok(reverse_prefixes(x, axes[1], on_axis(lengths, axes[0], x.rank())))
}

/// `x` with the first `lengths` elements along `axis` reversed. The int64 lengths broadcast against `x`.
fn reverse_prefixes<'g>(x: Expr<'g>, axis: usize, lengths: Expr<'g>) -> Expr<'g> {
    let steps = positions(x, axis);
    x.gather_elements(axis, steps.less(lengths).select(lengths - steps - 1.0, steps).broadcast_to(&x.shape()))
}
