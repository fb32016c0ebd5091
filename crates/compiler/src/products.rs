//! Rewrites of matrix products: batches become rows, and weights are laid out as the kernels read them.

use sardonyx_ir::{Dim, Graph, Node, Op, Result, Sizes, Value};

use crate::fold::is_stored_constant;
use crate::{Folder, VECTOR_BYTES};

/// Whether a product is better spelled out as sums: tiles take no integers, and would be empty but for one column.
/// Spelled out, a half type's sum would be rounded before its bias is added.
pub(crate) fn is_for_sums(graph: &Graph, node: &Node) -> bool {
    node.op == Op::MatMul
        && (!node.dtype.is_float() || node.columns() == Dim::ONE && !node.dtype.is_half() || is_tiny_batch(graph, node))
}

/// The most rows, columns and terms of products that are too small for a block each.
const TINY_SIDE: i64 = 16;

fn is_tiny_batch(graph: &Graph, node: &Node) -> bool {
    let (a, rank) = (&graph[node.inputs[0]], node.shape.len());
    let is_tiny = |size: Dim| size.as_constant().is_some_and(|size| size <= TINY_SIDE);
    rank > 2 && a.dtype == node.dtype && [node.shape[rank - 2], node.columns(), a.columns()].into_iter().all(is_tiny)
}

/// Up to this many rows, a product is a stream of weights, which the smallest tiles read fastest.
pub const FEW_ROWS: usize = 16;
const LARGE_WEIGHT_BYTES: usize = 4 << 20;

/// Whether a product has few rows, and weights large enough to be worth a plan of their own for those.
pub fn is_stream_of_weights(sizes: &Sizes, rows: Dim, weight_bytes: usize) -> bool {
    weight_bytes >= LARGE_WEIGHT_BYTES && sizes.at_most(rows, FEW_ROWS)
}

/// Turns a batch of products by one matrix into a single product with more rows.
pub(crate) fn flatten_batches(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|_, value, new| {
        let node = &graph[value];
        if node.op != Op::MatMul || node.shape.len() == 2 {
            return Ok(None);
        }
        let (a, b, batch) = (new[node.inputs[0].0], new[node.inputs[1].0], node.shape.len() - 2);
        let shared = (0..batch).all(|axis| b.dim(axis) == Dim::ONE || b.repeats_along(axis));
        Ok(shared.then(|| {
            let matrix = (0..batch).fold(b, |b, _| b.slice(0, 0, 1).squeeze(0));
            a.reshape(&[Dim::product(&node.shape[..=batch]), a.dim(batch + 1)]).matmul(matrix).reshape(&node.shape)
        }))
    })
}

/// Stores each constant right-hand matrix as `[n, k]`, so that both operands run along the summed axis. Zeros fill
/// that axis up to whole vectors, which the tiled kernels need.
pub(crate) fn pack_weights(graph: &Graph, folder: &Folder) -> Result<Graph> {
    let graph = &folder.fold(graph)?;
    let readers = graph.readers();
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        // Its other readers get the packed form too, so that a tied embedding is stored once.
        let multiplies = |&reader: &Value| graph[reader].op == Op::MatMul && graph[reader].inputs[1] == value;
        // That holds in a plan without the product too, which only looks up rows of the transpose.
        let is_table = |reader: &Value| {
            let looks_up = |&user: &Value| graph[user].op == Op::Gather { axis: 0 } && graph[user].inputs[0] == *reader;
            readers[reader.0].iter().any(looks_up)
                && crate::Strided::of(graph, *reader).strides == [Dim::ONE, node.shape[1]]
        };
        if let (Op::Constant(tensor), 2) = (&node.op, node.shape.len())
            && readers[value.0].iter().any(|reader| multiplies(reader) || is_table(reader))
        {
            return Ok(Some(folder.settle(builder.constant(tensor.0.clone()).transposed())?.transposed()));
        }
        if node.op != Op::MatMul || node.shape.len() != 2 || !is_stored_constant(graph, node.inputs[1]) {
            return Ok(None);
        }
        let (mut input, mut weights) = (new[node.inputs[0].0], new[node.inputs[1].0].transposed());
        if input.dim(0) != Dim::ONE {
            let spare = (-input.dim(1)).mod_floor(VECTOR_BYTES / node.dtype.bytes(1));
            [input, weights] = [input, weights].map(|operand| operand.pad(1, 0, spare, 0.0));
        }
        if matches!(weights.before_reshapes().node().op, Op::Constant(_)) {
            return Ok(None);
        }
        Ok(Some(input.matmul(folder.settle(weights)?.transposed())))
    })
}
