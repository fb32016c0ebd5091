//! Matrix products: finds how the operands lie in memory, and chooses a kernel.

mod library;

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{Dim, Graph, Value};

use crate::lower::Lowering;

/// An operand as matrices in memory. Distances are in elements.
struct Operand {
    view: Strided,
    row_major: bool,
    leading: Dim,
    batch_stride: Dim,
}

impl Operand {
    /// The operand where it lies, if its views leave it a batch of matrices, and else in memory of its own.
    fn of(graph: &Graph, value: Value) -> Self {
        let shape = &graph[value].shape;
        Self::within(graph, shape, Strided::of(graph, value)).unwrap_or_else(|| {
            let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
            Self { view: Strided::dense(graph, value), row_major: true, leading: columns, batch_stride: rows * columns }
        })
    }

    fn within(graph: &Graph, shape: &[Dim], view: Strided) -> Option<Self> {
        let batch = shape.len() - 2;
        let lies = |along: usize, across: usize| {
            let leading = if shape[across] == Dim::ONE { shape[along] } else { view.strides[across] };
            let is_dense = shape[along] == Dim::ONE || view.strides[along] == Dim::ONE;
            (is_dense && graph.sizes.at_most(shape[along], leading)).then_some(leading)
        };
        let by_rows = lies(batch + 1, batch).map(|leading| (true, leading));
        let (row_major, leading) = by_rows.or_else(|| lies(batch, batch + 1).map(|leading| (false, leading)))?;
        let axes: Vec<usize> = (0..batch).filter(|&axis| shape[axis] != Dim::ONE).collect();
        let batch_stride = axes.last().map_or(Dim::ZERO, |&axis| view.strides[axis]);
        let is_even = axes.windows(2).all(|pair| view.strides[pair[0]] == view.strides[pair[1]] * shape[pair[1]]);
        (is_even && graph.sizes.at_most(0, batch_stride)).then_some(Self { view, row_major, leading, batch_stride })
    }
}

/// `batch` products of `[m, k]` by `[k, n]`.
struct Product {
    value: Value,
    batch: Dim,
    m: Dim,
    n: Dim,
    k: Dim,
    a: Operand,
    b: Operand,
}

impl Product {
    fn of(graph: &Graph, value: Value) -> Self {
        let node = &graph[value];
        let (batch, matrix) = node.shape.split_at(node.shape.len() - 2);
        let [a, b] = [0, 1].map(|number| Operand::of(graph, node.inputs[number]));
        Self { value, batch: Dim::product(batch), m: matrix[0], n: matrix[1], k: graph[node.inputs[0]].columns(), a, b }
    }

    fn flops(&self) -> Dim {
        self.batch * self.m * self.n * self.k * 2
    }
}

pub(super) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let Product { a, b, .. } = Product::of(graph, value);
    Opaque { reads: vec![a.view.base, b.view.base], takes_epilogue: true }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    library::lower(lowering, group, &Product::of(lowering.graph, anchor));
}
