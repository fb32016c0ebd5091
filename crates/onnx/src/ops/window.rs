//! Sliding windows: the geometry and the views that convolutions and pools share.

use std::ops::Range;

use sardonyx_ir::index::Affine;
use sardonyx_ir::{Binary, Dim, Expr, Result, Slide, ensure};

use super::axes::{merge, regroup, without};
use super::elementwise::fold;
use crate::node::Node;

/// The most taps that become terms of one elementwise formula. More are a reduction.
const MOST_UNROLLED_TAPS: i64 = 32;

/// A pool with more taps than this goes over one axis at a time.
const MOST_JOINT_TAPS: i64 = 16;

/// The attribute `auto_pad`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AutoPad {
    Explicit,
    Valid,
    Same { upper: bool },
}

/// An attribute with `count` values from `least` up, all of which are `least` by default.
pub(super) fn per_axis(node: &Node, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let values = node.optional_attribute::<Vec<i64>>(name)?.filter(|values| !values.is_empty());
    let values = values.unwrap_or_else(|| vec![least; count]);
    let valid = values.len() == count && values.iter().all(|value| (least..1 << 31).contains(value));
    ensure!(valid, Input, "the attribute {name:?} is {values:?}, but must be {count} numbers from {least} to 2^31");
    Ok(values)
}

/// The attribute `kernel_shape`, for `rank` spatial axes.
pub(super) fn kernel_shape(node: &Node, rank: usize) -> Result<Vec<Dim>> {
    node.required_attribute::<Vec<i64>>("kernel_shape")?;
    Ok(per_axis(node, "kernel_shape", rank, 1)?.into_iter().map(Dim::from).collect())
}

/// The slides that a node's attributes give a kernel. Automatic padding is not yet worked out.
pub(super) fn slides(node: &Node, kernel: &[Dim]) -> Result<(Vec<Slide>, AutoPad)> {
    use AutoPad::{Explicit, Same, Valid};
    let rank = kernel.len();
    ensure!(!kernel.contains(&Dim::ZERO), Input, "the kernel {} is empty", node.show(kernel));
    let (strides, dilations) = (per_axis(node, "strides", rank, 1)?, per_axis(node, "dilations", rank, 1)?);
    let modes = [
        ("NOTSET", Explicit),
        ("", Explicit),
        ("VALID", Valid),
        ("SAME_UPPER", Same { upper: true }),
        ("SAME_LOWER", Same { upper: false }),
    ];
    let (mode, pads) = (node.choice("auto_pad", &modes)?, per_axis(node, "pads", 2 * rank, 0)?);
    let pad = |i: usize| if mode == Explicit { pads[i].into() } else { Dim::ZERO };
    let slide = |i: usize| Slide {
        taps: kernel[i],
        stride: strides[i],
        dilation: dilations[i],
        before: pad(i),
        after: pad(rank + i),
    };
    Ok(((0..rank).map(slide).collect(), mode))
}

/// The windows over the spatial axes of a `[batch, channels, ..]` tensor.
pub(super) struct Windows {
    pub slides: Vec<Slide>,
    /// How many windows there are along each axis.
    pub counts: Vec<Dim>,
    /// Whether the last window may hang over the end of the padding.
    pub overhangs: bool,
}

impl Windows {
    pub fn new(node: &Node, input: &[Dim], kernel: &[Dim], ceil_mode: bool) -> Result<Self> {
        let ((mut slides, mode), sizes) = (slides(node, kernel)?, node.sizes);
        let overhangs = ceil_mode && mode == AutoPad::Explicit;
        let mut counts = Vec::new();
        for (slide, &size) in slides.iter_mut().zip(input) {
            if let AutoPad::Same { upper } = mode {
                counts.push(size.div_ceil(slide.stride));
                *slide = slide.padded_by(sizes.max(slide.reach(size.div_ceil(slide.stride)) - size, 0), upper);
                continue;
            }
            let room = size + slide.before + slide.after - slide.span();
            let mut last = if overhangs { room.div_ceil(slide.stride) } else { room.div_floor(slide.stride) };
            ensure!(
                sizes.at_most(0, last),
                Input,
                "the kernel {} is larger than the padded input {}",
                node.show(kernel),
                node.show(input)
            );
            if overhangs && sizes.at_most(size + slide.before, last * slide.stride) {
                last = last - 1;
            }
            counts.push(last + 1);
        }
        Ok(Self { slides, counts, overhangs })
    }

    /// The view `[batch, channels, windows.., taps..]` of `x` padded with `fill`.
    pub fn over<'g>(&self, x: Expr<'g>, fill: f64) -> Expr<'g> {
        self.view(x, 0..self.slides.len(), [fill; 2])
    }

    /// The same for some of the spatial axes, with one fill for the padding and one for the taps beyond it.
    fn view<'g>(&self, x: Expr<'g>, axes: Range<usize>, [padding, beyond]: [f64; 2]) -> Expr<'g> {
        let pad = |x: Expr<'g>, i: usize| {
            let Slide { before, after, stride, .. } = self.slides[i];
            let padded = x.pad(i + 2, before, after, padding);
            if self.overhangs { padded.pad(i + 2, 0, stride - 1, beyond) } else { padded }
        };
        let slide = |x: Expr<'g>, i: usize| {
            let Slide { stride, taps, dilation, .. } = self.slides[i];
            x.sliding(i + 2, self.counts[i], stride, taps, dilation)
        };
        axes.clone().fold(axes.fold(x, pad), slide)
    }

    /// Combines `term` of each window's taps, which must leave the identity of `op` as it is.
    pub fn pool<'g>(&self, op: Binary, x: Expr<'g>, term: &dyn Fn(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
        let (rank, taps) = (self.slides.len(), Slide::all_taps(&self.slides));
        let step = if x.builder.sizes().at_most(taps, MOST_JOINT_TAPS) { rank } else { 1 };
        (0..rank).step_by(step).fold(x, |x, first| {
            let view = self.view(x, first..first + step, [op.identity(); 2]);
            combine_taps(op, &[view], step, &|taps| if first == 0 { term(taps[0]) } else { taps[0] })
        })
    }

    /// For each window over `image`, how many of its taps lie inside that, or inside its padding too, in the type of `like`.
    pub fn taps_inside<'g>(&self, like: Expr<'g>, image: &[Dim], padding_counts: bool) -> Expr<'g> {
        let along = |i: usize| {
            let mut shape = vec![Dim::ONE; image.len() + 2];
            shape[i + 2] = image[i];
            let taps = self.view(like.builder.full(like.dtype(), &shape, 1.0), i..i + 1, [padding_counts.into(), 0.0]);
            combine_taps(Binary::Add, &[taps], 1, &|taps| taps[0])
        };
        fold(Binary::Mul, &(0..image.len()).map(along).collect::<Vec<_>>())
    }
}

/// Combines `term` of the `operands` over their last `tap_axes` axes, which they have in common and the result lacks.
pub(super) fn combine_taps<'g>(
    op: Binary,
    operands: &[Expr<'g>],
    tap_axes: usize,
    term: &dyn Fn(&[Expr<'g>]) -> Expr<'g>,
) -> Expr<'g> {
    let kernel = operands[0].shape().split_off(operands[0].rank() - tap_axes);
    if !matches!(Dim::product(&kernel).as_constant(), Some(1..=MOST_UNROLLED_TAPS)) {
        let terms = term(operands);
        let axes = Vec::from_iter(terms.rank() - tap_axes..terms.rank());
        return without(terms.reduce(op, &axes), &axes);
    }
    let taps: Vec<Vec<Expr>> = operands.iter().map(|x| x.taps(tap_axes)).collect();
    let term_at = |tap: usize| term(&taps.iter().map(|views| views[tap]).collect::<Vec<_>>());
    fold(op, &(0..taps[0].len()).map(term_at).collect::<Vec<_>>())
}

/// `x` with zeros between its elements along `axis`, which then lie `step` apart.
pub(super) fn spread(x: Expr, axis: usize, step: i64) -> Expr {
    let spaced = merge(x.unsqueeze(axis + 1).pad(axis + 1, 0, step - 1, 0.0), axis..axis + 2);
    spaced.slice(axis, 0, x.builder.sizes().max((x.dim(axis) - 1) * step + 1, 0))
}

/// The opposite of a sliding window: adds each tap of `[batch, channels, windows.., taps..]` to the position that it
/// stands for, and cuts the padding off. Negative padding adds zeros.
pub(super) fn overlap_add<'g>(columns: Expr<'g>, slides: &[Slide]) -> Expr<'g> {
    let fill = columns.builder.scalar(columns.dtype().widened(), 0.0);
    slides.iter().enumerate().rfold(columns, |x, (i, &slide)| {
        let (axis, last, stride) = (i + 2, x.rank() - 1, Dim::from(slide.stride));
        // The tap `turn * stride + phase` of window `w` lands on `(w + turn) * stride + phase`.
        let phases = spread(x, last, slide.dilation).split_padded(stride, 0.0);
        let (turns, count) = (phases.dim(last), x.dim(axis));
        let padded = phases.pad(axis, turns - 1, turns - 1, 0.0);
        let mut shape = x.shape();
        shape.splice(axis..=axis, [count + turns - 1, stride]);
        shape[last + 1] = turns;
        let along = |axis: usize| Affine::along(axis, last + 2);
        let mut map: Vec<Affine> = (0..=last).map(|source| along(source + usize::from(source > axis))).collect();
        map[axis] = Affine::fixed(turns - 1, last + 2).plus(axis, 1).plus(last + 1, -1);
        map.push(along(axis + 1));
        let sums = combine_taps(Binary::Add, &[padded.reindex(&shape, map)], 1, &|taps| taps[0].widen());
        let line = regroup(sums, axis..axis + 2, &[(count + turns - 1) * stride]);
        let surplus = line.dim(axis) - slide.reach(count);
        super::slice::resize_ends(line, axis, -slide.before, -slide.after - surplus, fill)
    })
}
