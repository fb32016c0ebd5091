//! Index arithmetic: from coordinates to row-major positions and back, and through views.

use crate::Dim;

/// The distance in elements between neighbours along each axis of a row-major tensor.
pub fn strides(shape: &[Dim]) -> Vec<Dim> {
    (1..=shape.len()).map(|axis| Dim::product(&shape[axis..])).collect()
}

/// The row-major position of `coordinates`.
pub fn flatten(coordinates: &[Dim], shape: &[Dim]) -> Dim {
    coordinates.iter().zip(shape).fold(Dim::ZERO, |position, (&coordinate, &size)| position * size + coordinate)
}

/// The coordinates of a row-major position that lies inside the shape. `divide` rounds a quotient down.
pub fn unflatten(position: Dim, shape: &[Dim], divide: impl Fn(Dim, Dim) -> Dim) -> Vec<Dim> {
    let mut outer = Dim::ZERO;
    let coordinate = |(&size, stride): (&Dim, Dim)| {
        if size == Dim::ONE {
            return Dim::ZERO;
        }
        let blocks = divide(position, stride);
        blocks - std::mem::replace(&mut outer, blocks) * size
    };
    shape.iter().zip(strides(shape)).map(coordinate).collect()
}

/// One coordinate of a view's source, as `offset + steps · coordinates` of the view.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Affine {
    pub offset: Dim,
    /// One step for each axis of the view. It is 0 along an axis of size 1.
    pub steps: Vec<i64>,
}

impl Affine {
    /// The coordinate that is always `offset`, in a view of `rank` axes.
    pub fn fixed(offset: impl Into<Dim>, rank: usize) -> Self {
        Self { offset: offset.into(), steps: vec![0; rank] }
    }

    /// The coordinate that follows one of the view's `rank` axes.
    pub fn along(axis: usize, rank: usize) -> Self {
        Self::fixed(0, rank).plus(axis, 1)
    }

    /// This coordinate, moving by a further `step` along `axis` of the view.
    pub fn plus(mut self, axis: usize, step: i64) -> Self {
        self.steps[axis] += step;
        self
    }

    /// The source's coordinate for these coordinates of the view.
    pub fn apply(&self, coordinates: &[Dim]) -> Dim {
        self.steps.iter().zip(coordinates).fold(self.offset, |sum, (&step, &coordinate)| sum + coordinate * step)
    }

    /// This coordinate as seen from a further view of `rank` axes, whose map is `outer`.
    pub fn through(&self, outer: &[Self], rank: usize) -> Self {
        let offset = self.apply(&outer.iter().map(|axis| axis.offset).collect::<Vec<_>>());
        let step = |axis: usize| self.steps.iter().zip(outer).map(|(step, outer)| step * outer.steps[axis]).sum();
        Self { offset, steps: (0..rank).map(step).collect() }
    }
}

/// The position of a view's first element in its row-major source, and the view's stride along each of its `rank` axes.
pub fn view_strides(map: &[Affine], source_shape: &[Dim], rank: usize) -> (Dim, Vec<Dim>) {
    let flat = |part: &dyn Fn(&Affine) -> Dim| flatten(&map.iter().map(part).collect::<Vec<_>>(), source_shape);
    (flat(&|axis| axis.offset), (0..rank).map(|i| flat(&|axis| axis.steps[i].into())).collect())
}

/// Whether a view holds all of its source's elements in their row-major order, as a reshape does.
pub fn keeps_order(map: &[Affine], source_shape: &[Dim], shape: &[Dim]) -> bool {
    let (offset, actual) = view_strides(map, source_shape, shape.len());
    let dense = actual.iter().zip(strides(shape)).zip(shape).all(|((&a, b), &size)| size == Dim::ONE || a == b);
    offset == Dim::ZERO && dense && Dim::product(shape) == Dim::product(source_shape)
}

/// Whether a view only changes the order of its source's axes.
pub fn is_transpose(map: &[Affine], source_shape: &[Dim], shape: &[Dim]) -> bool {
    let follows = |source: &Affine, axis: usize| *source == Affine::along(axis, shape.len());
    let is_whole = |axis: usize| map.iter().zip(source_shape).any(|(a, &size)| follows(a, axis) && size == shape[axis]);
    Dim::product(shape) == Dim::product(source_shape)
        && (0..shape.len()).all(|axis| shape[axis] == Dim::ONE || is_whole(axis))
}

/// The coordinates in `to` of the element at `coordinates` in `from`. Axes that the reshape leaves alone keep theirs.
pub fn reshape(coordinates: &[Dim], from: &[Dim], to: &[Dim], divide: impl Fn(Dim, Dim) -> Dim) -> Vec<Dim> {
    let mut result = Vec::with_capacity(to.len());
    let mut start = 0;
    for end in 1..=from.len() {
        let (run, rest) = (&from[start..end], &to[result.len()..]);
        let matching = (0..=rest.len()).find(|&length| Dim::product(&rest[..length]) == Dim::product(run));
        if let Some(length) = if end == from.len() { Some(rest.len()) } else { matching } {
            result.extend(unflatten(flatten(&coordinates[start..end], run), &rest[..length], &divide));
            start = end;
        }
    }
    result.resize(to.len(), Dim::ZERO);
    result
}
