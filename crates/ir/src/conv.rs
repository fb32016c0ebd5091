//! Sliding windows, and the convolution over them with its definition in simpler operations.

use crate::index::{Affine, unflatten};
use crate::{DType, Dim, Expr, Op};

/// How a window moves along one spatial axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Slide {
    pub taps: Dim,
    pub stride: i64,
    pub dilation: i64,
    pub before: Dim,
    pub after: Dim,
}

impl Slide {
    /// The taps of a window that moves along all these axes.
    pub fn all_taps(slides: &[Self]) -> Dim {
        slides.iter().fold(Dim::ONE, |taps, slide| taps * slide.taps)
    }

    /// Neighbouring taps that move one step at a time, with no padding.
    pub fn plain(taps: Dim) -> Self {
        Self { taps, stride: 1, dilation: 1, before: Dim::ZERO, after: Dim::ZERO }
    }

    /// The distance from the first tap to the last, inclusive.
    pub fn span(self) -> Dim {
        (self.taps - 1) * self.dilation + 1
    }

    /// The length that `count` windows cover, padding included.
    pub fn reach(self, count: Dim) -> Dim {
        (count - 1) * self.stride + self.span()
    }

    /// How many whole windows fit along an axis of `size` and its padding.
    pub fn count(self, size: Dim) -> Dim {
        (size + self.before + self.after - self.span()).div_floor(self.stride) + 1
    }

    /// With `total` padding shared between the ends. An odd cell goes to the end if `upper`, else to the start.
    pub fn padded_by(self, total: Dim, upper: bool) -> Self {
        let before = if upper { total.div_floor(2) } else { total.div_ceil(2) };
        Self { before, after: total - before, ..self }
    }
}

impl Expr<'_> {
    /// The view in which `axis` counts windows and a new last axis counts their taps.
    pub fn sliding(self, axis: usize, count: Dim, stride: i64, taps: Dim, dilation: i64) -> Self {
        let (mut shape, rank) = (self.shape(), self.rank());
        let mut map: Vec<Affine> = (0..rank).map(|axis| Affine::along(axis, rank + 1)).collect();
        (shape[axis], map[axis]) = (count, Affine::fixed(0, rank + 1).plus(axis, stride).plus(rank, dilation));
        shape.push(taps);
        self.reindex(&shape, map)
    }

    /// A view for each place on the last `axes` axes, which have constant sizes, in row-major order.
    pub fn taps(self, axes: usize) -> Vec<Self> {
        let kernel = self.shape().split_off(self.rank() - axes);
        let pick = |x: Self, &place: &Dim| x.slice(x.rank() - 1, place, 1).squeeze(x.rank() - 1);
        let tap = |tap: i64| unflatten(tap.into(), &kernel, Dim::div_floor).iter().rfold(self, pick);
        (0..self.builder.sizes().fix(Dim::product(&kernel))).map(tap).collect()
    }

    /// The view `[batch, .., channels]` of `[batch, channels, ..]`.
    pub fn channels_last(self) -> Self {
        self.transpose(&[0].into_iter().chain(2..self.rank()).chain([1]).collect::<Vec<_>>())
    }

    /// The view `[batch, channels, ..]` of `[batch, .., channels]`.
    pub fn channels_first(self) -> Self {
        self.transpose(&[0, self.rank() - 1].into_iter().chain(1..self.rank() - 1).collect::<Vec<_>>())
    }
}

/// The convolution of `[batch, sizes.., channels]` with the weights `[filters, taps.., channels / groups]`, as
/// `[batch, windows.., filters]`. The padding is zeros and never negative. Floats are summed in at least float32.
/// With no spatial axes it is a matrix product. Bytes of either signedness, by int8 weights, give int32.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Conv {
    pub slides: Vec<Slide>,
    pub groups: Dim,
}

impl Conv {
    /// The product of rows with the transpose of the weights.
    pub const PRODUCT: Self = Self { slides: Vec::new(), groups: Dim::ONE };

    /// Adds the operation. The operands' shapes must fit it and each other.
    pub fn apply<'g>(self, x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
        let counts = self.slides.iter().zip(1..).map(|(slide, axis)| slide.count(x.dim(axis)));
        let shape: Vec<Dim> = [x.dim(0)].into_iter().chain(counts).chain([weights.dim(0)]).collect();
        let dtype = if weights.dtype() == DType::I8 { DType::I32 } else { x.dtype() };
        x.builder.add(Op::Conv(self), &[x, weights], dtype, &shape)
    }

    /// The view `[batch, windows.., channels, taps..]` of the padded input.
    pub fn windows<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.windows_from(x, 1)
    }

    /// The same for an input whose spatial axes start at `first`.
    pub fn windows_from<'g>(&self, x: Expr<'g>, first: usize) -> Expr<'g> {
        let axes = || self.slides.iter().zip(first..);
        let padded = axes().fold(x, |padded, (slide, axis)| padded.pad(axis, slide.before, slide.after, 0.0));
        axes().fold(padded, |windows, (slide, axis)| {
            windows.sliding(axis, slide.count(x.dim(axis)), slide.stride, slide.taps, slide.dilation)
        })
    }

    /// The same as `[batch, windows.., taps.., channels]`, which is the order of a filter's weights.
    pub fn windows_by_tap<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let rank = self.slides.len();
        self.windows(x).transpose(&Vec::from_iter((0..=rank).chain(rank + 2..2 * rank + 2).chain([rank + 1])))
    }

    pub(crate) fn decompose<'g>(&self, x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
        if weights.dtype() == DType::I8 {
            return self.decompose(x.cast(DType::I32), weights.cast(DType::I32));
        }
        let (rank, groups) = (self.slides.len(), self.groups);
        let windows = self.windows_by_tap(x);
        let (pixels, filters) = (&windows.shape()[..=rank], weights.dim(0).div_floor(groups));
        let (rows, taps) = (Dim::product(pixels), Dim::product(&weights.shape()[1..=rank]));
        let depth = weights.dim(rank + 1);
        let windows = windows.reshape(&[rows, taps, groups, depth]).transpose(&[2, 0, 1, 3]);
        let weights = weights.reshape(&[groups, filters, taps * depth]).transposed();
        let products = windows.reshape(&[groups, rows, taps * depth]).matmul(weights);
        products.swap_axes(0, 1).reshape(&[pixels, &[groups * filters]].concat())
    }
}
