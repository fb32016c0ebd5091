//! Sees a chain of views as strides into memory, for kernels that take their operands that way.

use sardonyx_ir::{Atom, Dim, Graph, Term, Value, index};

/// Where a value's elements lie in the memory of another, `base`. Distances are in elements.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Strided {
    pub base: Value,
    pub offset: Dim,
    /// One for each axis of the value; 0 along a broadcast or an axis of size 1.
    pub strides: Vec<Dim>,
}

impl Strided {
    /// `value` in memory of its own, row-major.
    pub fn dense(graph: &Graph, value: Value) -> Self {
        let shape = &graph[value].shape;
        let stride = |(stride, &size): (Dim, &Dim)| if size == Dim::ONE { Dim::ZERO } else { stride };
        let strides = index::strides(shape).into_iter().zip(shape).map(stride).collect();
        Self { base: graph.storage(value), offset: Dim::ZERO, strides }
    }

    /// Whether a value of `shape` that lies this way is a broadcast.
    pub(crate) fn repeats(&self, shape: &[Dim]) -> bool {
        self.strides.iter().zip(shape).any(|(&stride, &size)| stride == Dim::ZERO && size != Dim::ONE)
    }

    /// Whether every row is the same run of neighbouring elements, as a bias is.
    pub fn is_one_row(&self) -> bool {
        matches!(&self.strides[..], [across @ .., Dim::ONE] if across.iter().all(|&stride| stride == Dim::ZERO))
    }

    /// `value` as strides into the earliest source that its views allow.
    pub fn of(graph: &Graph, value: Value) -> Self {
        let axes: Vec<Dim> = (0..).zip(&graph[value].shape).map(|(id, &size)| Dim::index(id, size)).collect();
        let (mut best, mut current, mut coordinates) = (Self::dense(graph, value), value, axes.clone());
        while graph[current].op.is_view() {
            let source = graph[current].inputs[0];
            coordinates = graph[current].coordinates_in(&graph[source], &coordinates);
            current = source;
            let position = index::flatten(&coordinates, &graph[source].shape);
            let strides: Vec<Dim> = (0..axes.len()).map(|axis| coefficient(position, axis)).collect();
            let offset = strides.iter().zip(&axes).fold(position, |rest, (&stride, &axis)| rest - stride * axis);
            if offset.is_uniform() && strides.iter().all(|stride| stride.is_uniform()) {
                best = Self { base: graph.storage(source), offset, strides };
            }
        }
        best
    }
}

/// What the index with number `axis` is multiplied by in `position`.
fn coefficient(position: Dim, axis: usize) -> Dim {
    Dim::sum(position.terms().into_iter().filter_map(|mut term: Term| {
        let at = term.atoms.iter().position(|atom| matches!(atom, Atom::Index { id, .. } if *id as usize == axis))?;
        term.atoms.remove(at);
        Some(term)
    }))
}
