//! The ways to rearrange a value's elements: views, joins, gathers and scatters.

use crate::index::Affine;
use crate::{Binary, Builder, DType, Dim, Error, Expr, Op, Operand};

impl Builder {
    /// The shape that NumPy's broadcasting gives.
    pub fn broadcast_shapes(&self, shapes: &[Vec<Dim>]) -> Vec<Dim> {
        let mut result = vec![Dim::ONE; shapes.iter().map(Vec::len).max().unwrap_or(0)];
        for (from_last, &size) in shapes.iter().flat_map(|shape| shape.iter().rev().enumerate()) {
            let axis = result.len() - 1 - from_last;
            if size != Dim::ONE && result[axis] != Dim::ONE && !self.sizes().equal(result[axis], size) {
                let shapes: Vec<_> =
                    shapes.iter().map(|shape| format!("{:?}", self.sizes().hint_shape(shape))).collect();
                self.fail(Error::Input(format!("the shapes {} can't be broadcast together", shapes.join(" and "))));
            } else if result[axis] == Dim::ONE || size != Dim::ONE && size.as_constant().is_some() {
                result[axis] = size;
            }
        }
        result
    }

    /// Joins one or more `parts` along `axis`, which the first must have.
    pub fn concat<'g>(&'g self, parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
        let mut shape = parts[0].shape();
        shape[axis] =
            parts.iter().filter_map(|part| part.node().shape.get(axis).copied()).fold(Dim::ZERO, |a, b| a + b);
        self.add(Op::Concat { axis }, parts, parts[0].dtype(), &shape)
    }
}

impl<'g> Expr<'g> {
    /// The same elements in the same order, with this shape.
    pub fn reshape(self, shape: &[Dim]) -> Self {
        self.builder.add(Op::Reshape, &[self], self.dtype(), shape)
    }

    /// The view of `shape` that finds its coordinate on each axis of this value with `map`.
    pub fn reindex(self, shape: &[Dim], map: Vec<Affine>) -> Self {
        self.builder.add(Op::Reindex(map), &[self], self.dtype(), shape)
    }

    /// The value that this one is made from by views alone.
    pub fn before_views(self) -> Self {
        self.views().last().map_or(self, |first| first.operand(0))
    }

    /// The earliest value with the same elements in the same order.
    pub fn before_reshapes(mut self) -> Self {
        while self.node().op.is_view() && self.node().reshapes(&self.operand(0).node()) {
            self = self.operand(0);
        }
        self
    }

    /// The coordinates in [`Self::before_views`] of the element at `coordinates`.
    pub fn coordinates_before_views(self, coordinates: &[Dim]) -> Vec<Dim> {
        let inward = |at: Vec<Dim>, view: &Self| view.node().coordinates_in(&view.operand(0).node(), &at);
        self.views().iter().fold(coordinates.to_vec(), inward)
    }

    /// This value through the views that `other` is made by. It must have the shape of their source.
    pub fn viewed_as(self, other: Self) -> Self {
        let view = |x: Self, view: &Self| x.builder.add(view.node().op.clone(), &[x], x.dtype(), &view.shape());
        other.views().iter().rfold(self, view)
    }

    /// The views that this value is made by, last to first.
    fn views(self) -> Vec<Self> {
        let steps = std::iter::successors(Some(self), |step| step.node().op.is_view().then(|| step.operand(0)));
        steps.filter(|step| step.node().op.is_view()).collect()
    }

    /// Whether this is a broadcast along `axis`.
    pub fn repeats_along(self, axis: usize) -> bool {
        matches!(&self.node().op, Op::Reindex(map) if map.iter().all(|source| source.steps[axis] == 0))
    }

    /// This value with `shape`, to which its own must broadcast.
    pub fn broadcast_to(self, shape: &[Dim]) -> Self {
        let (own, sizes, rank) = (self.shape(), self.builder.sizes(), shape.len());
        if own == shape {
            return self;
        }
        let fits = |(&from, &to): (&Dim, &Dim)| from == Dim::ONE || sizes.equal(from, to);
        if own.len() > rank || !own.iter().rev().zip(shape.iter().rev()).all(fits) {
            let (from, to) = (sizes.hint_shape(&own), sizes.hint_shape(shape));
            self.builder.fail(Error::Input(format!("the shape {from:?} can't be broadcast to {to:?}")));
            return self.builder.full(self.dtype(), shape, 0.0);
        }
        let source = |i: usize| Affine::fixed(0, rank).plus(rank - own.len() + i, i64::from(own[i] != Dim::ONE));
        self.reindex(shape, (0..own.len()).map(source).collect())
    }

    /// The view whose axis `i` is this value's axis `order[i]`. `order` must be a permutation.
    pub fn transpose(self, order: &[usize]) -> Self {
        let mut map = vec![Affine::fixed(0, order.len()); order.len()];
        for (axis, &source) in order.iter().enumerate() {
            map[source].steps[axis] = 1;
        }
        self.reindex(&order.iter().map(|&source| self.dim(source)).collect::<Vec<_>>(), map)
    }

    /// The view with two axes swapped.
    pub fn swap_axes(self, a: usize, b: usize) -> Self {
        let mut order: Vec<usize> = (0..self.rank()).collect();
        order.swap(a, b);
        self.transpose(&order)
    }

    /// The last two axes swapped.
    pub fn transposed(self) -> Self {
        self.swap_axes(self.rank() - 2, self.rank() - 1)
    }

    /// With a new axis of size 1 at `axis`.
    pub fn unsqueeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        shape.insert(axis, Dim::ONE);
        self.reshape(&shape)
    }

    /// Without `axis`, whose size is 1.
    pub fn squeeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        shape.remove(axis);
        self.reshape(&shape)
    }

    /// The `count` elements from `start` along `axis`.
    pub fn slice(self, axis: usize, start: impl Into<Dim>, count: impl Into<Dim>) -> Self {
        self.slice_by(axis, start, count, 1)
    }

    /// The `count` elements from `start` along `axis` that lie `step` apart. The step may be negative or 0.
    pub fn slice_by(self, axis: usize, start: impl Into<Dim>, count: impl Into<Dim>, step: i64) -> Self {
        let (mut shape, rank) = (self.shape(), self.rank());
        let mut map: Vec<Affine> = (0..rank).map(|axis| Affine::along(axis, rank)).collect();
        (shape[axis], map[axis]) = (count.into(), Affine::fixed(start, rank).plus(axis, step));
        self.reindex(&shape, map)
    }

    /// With `before` and `after` elements of `fill`, which has no axes, on the two ends of `axis`.
    pub fn pad(self, axis: usize, before: impl Into<Dim>, after: impl Into<Dim>, fill: impl Operand<'g>) -> Self {
        let fill = fill.like(self);
        let margin = |size: Dim| {
            let mut shape = self.shape();
            shape[axis] = size;
            fill.broadcast_to(&shape)
        };
        self.builder.concat(&[margin(before.into()), self, margin(after.into())], axis)
    }

    pub(crate) fn pad_to(self, axis: usize, size: Dim, fill: f64) -> Self {
        self.pad(axis, 0, size - self.dim(axis), fill)
    }

    /// The last axis cut into pieces of `length`, the last one filled up with `fill`: one more axis.
    pub fn split_padded(self, length: Dim, fill: f64) -> Self {
        let (last, mut shape) = (self.rank() - 1, self.shape());
        let pieces = shape[last].div_ceil(length);
        shape.splice(last.., [pieces, length]);
        self.pad_to(last, pieces * length, fill).reshape(&shape)
    }

    /// For each of `indices`, which have this value's shape off `axis`, the element that it names on `axis`.
    pub fn gather_elements(self, axis: usize, indices: Self) -> Self {
        self.builder.add(Op::Gather { axis }, &[self, indices], self.dtype(), &indices.shape())
    }

    /// The slices along `axis` that `indices` name, as NumPy's `take`: the indices' axes replace `axis`.
    pub fn take(self, axis: usize, indices: Self) -> Self {
        let (mut shape, count) = (self.shape(), indices.count());
        let size = self.builder.sizes().hint(shape[axis]);
        let inside = |index: &Dim| index.as_constant().is_some_and(|index| (-size..size).contains(&index));
        let taken = match indices.as_dims().as_deref() {
            Some([index]) if inside(index) => {
                let start = if index.is_nonnegative() { *index } else { *index + shape[axis] };
                self.slice(axis, start, 1)
            }
            _ => {
                shape[axis] = count;
                self.gather_elements(
                    axis,
                    indices.reshape(&[count]).reindex(&shape, vec![Affine::along(axis, shape.len())]),
                )
            }
        };
        shape.splice(axis..=axis, indices.shape());
        taken.reshape(&shape)
    }

    /// This value with `updates` written to, or combined with, the elements that `indices` name on `axis`.
    pub fn scatter_elements(self, axis: usize, indices: Self, updates: Self, combine: Option<Binary>) -> Self {
        if self.dtype().bits() < 8 && combine.is_none() {
            // Threads can't write parts of a byte.
            let [data, updates] = [self, updates].map(|x| x.cast(DType::I8));
            return data.scatter_elements(axis, indices, updates, None).cast(self.dtype());
        }
        self.builder.add(Op::Scatter { axis, combine }, &[self, indices, updates], self.dtype(), &self.shape())
    }
}
