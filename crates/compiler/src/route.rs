//! How a value's positions relate to those of a kernel that reads it, through the views on the way.

use std::hash::{BuildHasher, BuildHasherDefault, Hash};

use rustc_hash::FxHasher;
use sardonyx_ir::{Dim, Graph, Op, Value, index};

/// The middle axis of a kernel's positions, when they are seen as `[.., columns, inner]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Middle {
    pub columns: Dim,
    pub inner: Dim,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Route {
    /// The value's position is the kernel's, divided by a constant.
    InStep,
    /// The value comes from a reduction over that axis, and is broadcast along it.
    Across(Middle),
    /// The value has that axis last, for a reduction.
    LinedUp(Middle),
    /// Any other chain of views, by its hash.
    Other(u64),
}

impl Route {
    /// The route that goes on by the step that `key` stands for, and says nothing of its positions.
    pub fn astray(self, key: impl Hash) -> Self {
        Self::Other(BuildHasherDefault::<FxHasher>::default().hash_one((self, key)))
    }

    /// The route that goes on to the operand of `value` with this number. `reduced` is that operand's entry of
    /// [`reduced_lengths`].
    pub fn onward(self, graph: &Graph, value: Value, number: usize, reduced: Option<Dim>) -> Self {
        let node = &graph[value];
        let known = match (&node.op, self) {
            (Op::Concat { .. }, _) => None,
            (Op::Gather { .. }, _) => (number == 1).then_some(self),
            (Op::Reduce(_), Self::Across(middle)) => Some(Self::LinedUp(middle)),
            (Op::Reindex(_), _) if graph.is_reshape(value) => Some(self),
            (Op::Reindex(_), _) => self.through(graph, value, reduced),
            _ => Some(self),
        };
        known.unwrap_or_else(|| match node.op {
            // Like views of different values lead on to the same positions.
            Op::Reindex(_) => self.astray((&node.op, &node.shape, &graph[node.inputs[0]].shape)),
            _ => self.astray((value, number)),
        })
    }

    fn through(self, graph: &Graph, view: Value, reduced: Option<Dim>) -> Option<Self> {
        let (runs, source) = (runs(graph, view)?, graph[graph[view].inputs[0]].count());
        let is = |expected: &[(Dim, Dim)]| runs.iter().eq(expected.iter().filter(|(size, _)| *size != Dim::ONE));
        let &(last, _) = runs.last()?;
        match self {
            Self::InStep | Self::Other(_) if is(&[(source, Dim::ONE), (last, Dim::ZERO)]) => Some(self),
            Self::InStep => {
                let (columns, inner) = (reduced?, last);
                is(&[(source.div_floor(inner), inner), (columns, Dim::ZERO), (inner, Dim::ONE)])
                    .then_some(Self::Across(Middle { columns, inner }))
            }
            Self::LinedUp(Middle { columns, inner }) => {
                let plane = columns * inner;
                let is_whole = source == graph[view].count();
                (is_whole && is(&[(source.div_floor(plane), plane), (inner, Dim::ONE), (columns, inner)]))
                    .then_some(Self::InStep)
            }
            _ => None,
        }
    }
}

/// The sizes and strides of a view that starts at its source's first element, with its axes joined where possible.
fn runs(graph: &Graph, view: Value) -> Option<Vec<(Dim, Dim)>> {
    let node = &graph[view];
    let Op::Reindex(map) = &node.op else { return None };
    let (offset, strides) = index::view_strides(map, &graph[node.inputs[0]].shape, node.shape.len());
    let mut runs: Vec<(Dim, Dim)> = Vec::new();
    for (&size, stride) in node.shape.iter().zip(strides).filter(|(size, _)| **size != Dim::ONE) {
        match runs.last_mut() {
            Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
            _ => runs.push((size, stride)),
        }
    }
    (offset == Dim::ZERO).then_some(runs)
}

/// For each value that follows elementwise from a reduction, the length of that one's rows.
pub(crate) fn reduced_lengths(graph: &Graph) -> Vec<Option<Dim>> {
    let mut lengths: Vec<Option<Dim>> = Vec::with_capacity(graph.nodes.len());
    for value in graph.values() {
        let node = &graph[value];
        lengths.push(match node.op {
            Op::Reduce(_) => Some(graph[node.inputs[0]].columns()),
            _ if node.op.is_elementwise() || graph.is_reshape(value) => {
                node.inputs.iter().find_map(|input| lengths[input.0])
            }
            _ => None,
        });
    }
    lengths
}
