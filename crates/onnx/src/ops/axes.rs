//! Views that operators share: ways to add, drop, merge and move axes.

use std::ops::Range;

use sardonyx_ir::{Dim, Expr};

/// A vector shaped to run along `axis` of `rank` axes.
pub(super) fn on_axis(vector: Expr, axis: usize, rank: usize) -> Expr {
    let mut shape = vec![Dim::ONE; rank];
    shape[axis] = vector.count();
    vector.reshape(&shape)
}

/// The int64 positions on `axis` of `x`, shaped to broadcast against it.
pub(super) fn positions(x: Expr, axis: usize) -> Expr {
    on_axis(x.builder.iota(x.dim(axis)), axis, x.rank())
}

/// `x` with the axes in `range` replaced by axes of these `sizes`.
pub(super) fn regroup<'g>(x: Expr<'g>, range: Range<usize>, sizes: &[Dim]) -> Expr<'g> {
    let mut shape = x.shape();
    shape.splice(range, sizes.iter().copied());
    x.reshape(&shape)
}

/// `x` with the axes in `range` merged into one.
pub(super) fn merge(x: Expr, range: Range<usize>) -> Expr {
    regroup(x, range.clone(), &[Dim::product(&x.shape()[range])])
}

/// `x` as a vector.
pub(super) fn flat(x: Expr) -> Expr {
    x.reshape(&[x.count()])
}

/// The part of `x` at one position of `axis`, without that axis.
pub(crate) fn at(x: Expr, axis: usize, position: impl Into<Dim>) -> Expr {
    x.slice(axis, position, 1).squeeze(axis)
}

/// `x` with `axis` reversed.
pub(crate) fn flip(x: Expr, axis: usize) -> Expr {
    x.slice_by(axis, x.dim(axis) - 1, x.dim(axis), -1)
}

/// `x` with its axis `from` moved to `to`.
pub(crate) fn move_axis(x: Expr, from: usize, to: usize) -> Expr {
    let mut order: Vec<usize> = (0..x.rank()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    x.transpose(&order)
}

/// `x` without the `axes`, whose size is 1.
pub(super) fn without<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    x.reshape(&(0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| x.dim(axis)).collect::<Vec<_>>())
}
