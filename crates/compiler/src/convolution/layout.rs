//! The order in which a value's axes lie in memory, and how views change it.

use std::cmp::Reverse;

use sardonyx_ir::index::{Affine, view_strides};
use sardonyx_ir::{Dim, Expr};

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Layout {
    /// The value's shape, with those axes cut up whose parts are no neighbours in memory.
    pub shape: Vec<Dim>,
    /// The axes of `shape`, outermost first.
    pub order: Vec<usize>,
}

impl Layout {
    /// Row-major.
    pub fn plain(shape: &[Dim]) -> Self {
        Self { shape: shape.to_vec(), order: (0..shape.len()).collect() }
    }

    /// With the axes that are longer than 1 in this order, and the others where they stand.
    fn with_wide_axes(shape: &[Dim], wide: Vec<usize>) -> Self {
        let mut wide = wide.into_iter();
        let place = |(axis, &size): (usize, &Dim)| if size == Dim::ONE { axis } else { wide.next().unwrap_or(axis) };
        Self { shape: shape.to_vec(), order: shape.iter().enumerate().map(place).collect() }
    }

    pub fn stored_shape(&self) -> Vec<Dim> {
        picked(&self.shape, &self.order)
    }

    /// The view of `x` whose row-major order is this layout.
    pub fn arrange<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        x.reshape(&self.shape).transpose(&self.order)
    }

    /// The layout that follows the strides of a view of `shape`, unless it is a broadcast.
    pub fn viewed(&self, map: &[Affine], shape: &[Dim]) -> Option<Self> {
        // Small stand-ins for the sizes that vary order the strides as well as the true ones.
        let sizes: Vec<Dim> =
            self.stored_shape().iter().map(|size| size.as_constant().unwrap_or(1 << 8).into()).collect();
        let (_, strides) = view_strides(&picked(map, &self.order), &sizes, shape.len());
        let strides: Vec<i64> = strides.iter().map(|stride| stride.as_constant()).collect::<Option<_>>()?;
        let mut axes = wide_axes(shape, 0..shape.len());
        axes.sort_by_key(|&axis| Reverse(strides[axis].unsigned_abs()));
        axes.iter().all(|&axis| strides[axis] != 0).then(|| Self::with_wide_axes(shape, axes))
    }

    /// The layout in which a reshape to `shape` has the same memory.
    pub fn reshaped(&self, shape: &[Dim]) -> Option<Self> {
        self.regrouped(shape).or_else(|| self.regrouped(&common_parts(&self.shape, shape)?))
    }

    /// The same memory with exactly the axes of `shape`, unless that merges some that are no neighbours.
    fn regrouped(&self, shape: &[Dim]) -> Option<Self> {
        let (from, to) = (wide_axes(&self.shape, 0..self.shape.len()), wide_axes(shape, 0..shape.len()));
        let count = |shape: &[Dim], axes: &[usize]| Dim::product(&picked(shape, axes));
        let mut runs: Vec<(&[usize], &[usize])> = Vec::new();
        let (mut from, mut to) = (&from[..], &to[..]);
        while !from.is_empty() {
            let mut lengths = (1..=from.len()).flat_map(|a| (1..=to.len()).map(move |b| (a, b)));
            let (a, b) = lengths.find(|&(a, b)| count(&self.shape, &from[..a]) == count(shape, &to[..b]))?;
            runs.push((&from[..a], &to[..b]));
            (from, to) = (&from[a..], &to[b..]);
        }
        let stored = wide_axes(&self.shape, self.order.iter().copied());
        runs.sort_by_key(|(from, _)| stored.iter().position(|axis| *axis == from[0]));
        let (from, to): (Vec<&[usize]>, Vec<&[usize]>) = runs.into_iter().unzip();
        (from.concat() == stored).then(|| Self::with_wide_axes(shape, to.concat()))
    }
}

/// The shape from which both `a` and `b` follow by merging axes.
fn common_parts(a: &[Dim], b: &[Dim]) -> Option<Vec<Dim>> {
    let [mut a, mut b] = [a, b].map(|shape| picked(shape, &wide_axes(shape, 0..shape.len())));
    let mut parts = Vec::new();
    while let (Some(&x), Some(&y)) = (a.last(), b.last()) {
        let divides = |part: Dim| x.mod_floor(part) == Dim::ZERO && y.mod_floor(part) == Dim::ZERO;
        let part = [x, y].into_iter().find(|&part| divides(part))?;
        for (shape, size) in [(&mut a, x), (&mut b, y)] {
            shape.pop();
            shape.extend((size != part).then(|| size.div_floor(part)));
        }
        parts.insert(0, part);
    }
    (a.is_empty() && b.is_empty()).then_some(parts)
}

fn wide_axes(shape: &[Dim], axes: impl Iterator<Item = usize>) -> Vec<usize> {
    axes.filter(|&axis| shape[axis] != Dim::ONE).collect()
}

fn picked<T: Clone>(items: &[T], places: &[usize]) -> Vec<T> {
    places.iter().map(|&place| items[place].clone()).collect()
}

/// Where each axis stands in `order`.
pub(super) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut places: Vec<usize> = (0..order.len()).collect();
    places.sort_by_key(|&place| order[place]);
    places
}
