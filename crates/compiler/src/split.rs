//! Cuts nodes that are too wide for one kernel to do well into two or more levels.

use sardonyx_ir::{Binary, Builder, Dim, Expr, Graph, Op, Result, Value};

use crate::costs::is_resized;
use crate::{Strided, VECTOR_BYTES};

/// A row longer than this is shared between blocks, unless there are rows enough to fill the GPU.
const LONG_ROW: i64 = 32 * 1024;
const ENOUGH_ROWS: i64 = 512;

/// A cluster holds a row of a fixed length up to this in its registers.
const CLUSTER_ROW: i64 = 128 * 1024;

/// How many elements one block reduces in the first level.
const PIECE: i64 = 8 * 1024;

/// A reduction over a leading axis gives a block 32 results, so it needs more of them, or is cut into layers this deep.
const ENOUGH_RESULTS: i64 = 8 * 1024;
const LAYER: i64 = 256;

/// Layers are interleaved until about this many elements lie side by side.
const WOVEN_WIDTH: i64 = 64;

/// A kernel tests every part of a join for every element.
const MOST_PARTS: usize = 12;

/// How many parts a join may have if each gets blocks of its own, and the bits that they then write at a stretch.
const STACKED_PARTS: std::ops::RangeInclusive<usize> = 5..=32;
const SECTOR_BITS: usize = 256;

/// The fastest tiles take whole bands of columns. From this many rows, columns and terms, they save more than a copy costs.
const BAND: i64 = 32;
const LARGE_PRODUCT: [i64; 3] = [128, 2048, 256];

pub(crate) fn split_wide_nodes(graph: &Graph, has_clusters: bool) -> Result<Graph> {
    let sizes = &graph.sizes;
    let is_long = |columns: Dim| {
        sizes.less(if has_clusters && columns.as_constant().is_some() { CLUSTER_ROW } else { LONG_ROW }, columns)
    };
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let inputs = node.operands(new);
        Ok(match node.op {
            Op::Reduce(op) if is_deep_and_narrow(graph, value) => {
                Some(reduce_in_layers(op, inputs[0].widen()).reshape(&node.shape).cast(node.dtype))
            }
            Op::Reduce(op) if is_long(inputs[0].node().columns()) && sizes.less(node.count(), ENOUGH_ROWS) => {
                let rank = node.shape.len();
                let pieces = inputs[0].widen().split_padded(Dim::from(PIECE), op.identity()).reduce(op, &[rank]);
                Some(pieces.squeeze(rank).reduce(op, &[rank - 1]).cast(node.dtype))
            }
            Op::MatMul if has_odd_rows(graph, value) => {
                let banded = node.columns().div_floor(BAND) * BAND;
                let columns = |start: Dim, end: Dim| inputs[0].matmul(inputs[1].slice(1, start, end - start));
                Some(builder.concat(&[columns(Dim::ZERO, banded), columns(banded, node.columns())], 1))
            }
            Op::Concat { axis } => {
                let most = if fills_sectors(graph, value, axis) { *STACKED_PARTS.end() } else { MOST_PARTS };
                Some(join_in_levels(builder, &inputs, axis, most))
            }
            _ => None,
        })
    })
}

/// Whether a product is large, and only the length of its result's rows, such as a vocabulary's, is not whole vectors.
fn has_odd_rows(graph: &Graph, product: Value) -> bool {
    let (node, [rows, columns, terms]) = (&graph[product], LARGE_PRODUCT);
    let (depth, lanes) = (graph[node.inputs[0]].columns(), (VECTOR_BYTES / node.dtype.bytes(1)) as i64);
    let (&[m, n], Some(k)) = (&node.shape[..], depth.as_constant()) else { return false };
    n.as_constant().is_some_and(|n| n > columns && n % lanes != 0)
        && (k > terms && k % lanes == 0 && Strided::of(graph, node.inputs[1]).strides == [Dim::ONE, depth])
        && graph.sizes.less(rows, m)
}

/// Whether a reduction runs across memory, and has too few results for its length to fill the GPU.
fn is_deep_and_narrow(graph: &Graph, reduction: Value) -> bool {
    let (input, results, sizes) = (graph[reduction].inputs[0], graph[reduction].count(), &graph.sizes);
    let strides = Strided::of(graph, input).strides;
    strides.split_last().is_some_and(|(along, across)| *along != Dim::ONE && across.contains(&Dim::ONE))
        && sizes.less(4 * LAYER, graph[input].columns())
        && sizes.less(results, ENOUGH_RESULTS)
}

/// Reduces rows that run across memory. Where there are few, each is cut into interleaved layers, so that neighbouring
/// threads still read neighbouring elements.
fn reduce_in_layers(op: Binary, rows: Expr) -> Expr {
    let (last, mut shape) = (rows.rank() - 1, rows.shape());
    if rows.builder.sizes().at_most(shape[last], 4 * LAYER) {
        return rows.reduce(op, &[last]);
    }
    let neighbours = shape[..last].last().map_or(Some(1), |size| size.as_constant());
    let woven = neighbours.map_or(1, |count| 1 << (WOVEN_WIDTH / count).max(1).ilog2());
    let (length, pieces) = (shape[last], shape[last].div_ceil(LAYER * woven));
    shape.splice(last.., [pieces, LAYER.into(), woven.into()]);
    let layers = rows.pad(last, 0, pieces * LAYER * woven - length, op.identity()).reshape(&shape);
    // The results lie as [pieces, outer axes.., woven, neighbours], as the elements do.
    let outer = last.saturating_sub(1);
    let order: Vec<usize> = [last].into_iter().chain(0..outer).chain([last + 2]).chain(outer..last).collect();
    let partial = layers.transpose(&[&order[..], &[last + 1]].concat()).reduce(op, &[last + 2]).squeeze(last + 2);
    let back: Vec<usize> = (1..=outer).chain(outer + 2..last + 2).chain([0, outer + 1]).collect();
    reduce_in_layers(op, partial.transpose(&back).reshape(&[&shape[..last], &[pieces * woven]].concat()))
}

fn fills_sectors(graph: &Graph, join: Value, axis: usize) -> bool {
    let bits = graph[join].dtype.bits();
    let rest = |part: Value| (Dim::product(&graph[part].shape[axis..]) * bits).mod_floor(SECTOR_BITS);
    bits >= 8 && graph[join].inputs.iter().all(|&part| rest(part) == Dim::ZERO)
}

/// The axis of `value` if it is a join that is best stored part by part.
pub fn stacked_axis(graph: &Graph, value: Value) -> Option<usize> {
    let Op::Concat { axis } = graph[value].op else { return None };
    let parts = &graph[value].inputs;
    // In any other schedule a thread goes through the steps of every part.
    let has_resizes =
        parts.len() <= *STACKED_PARTS.end() && parts.iter().filter(|&&x| is_resized(graph, x)).count() > 1;
    ((STACKED_PARTS.contains(&parts.len()) || has_resizes) && fills_sectors(graph, value, axis)).then_some(axis)
}

fn join_in_levels<'g>(builder: &'g Builder, parts: &[Expr<'g>], axis: usize, most: usize) -> Expr<'g> {
    if parts.len() <= most {
        return builder.concat(parts, axis);
    }
    let joined: Vec<Expr> = parts.chunks(most).map(|chunk| builder.concat(chunk, axis)).collect();
    join_in_levels(builder, &joined, axis, most)
}
