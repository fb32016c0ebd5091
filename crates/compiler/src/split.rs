//! Cuts nodes that are too wide for one kernel to do well into two or more levels.

use sardonyx_ir::{Binary, Builder, Dim, Expr, Graph, Op, Result, Value};

use crate::Strided;
use crate::pattern::before_reshapes;

/// A row longer than this is shared between blocks, unless there are rows enough to fill the GPU.
const LONG_ROW: i64 = 32 * 1024;
const ENOUGH_ROWS: i64 = 512;

/// How many elements one block reduces in the first level.
const PIECE: i64 = 8 * 1024;

/// A reduction over a leading axis gives a block 32 results, so it needs more of them, or is cut into layers this deep.
const ENOUGH_RESULTS: i64 = 8 * 1024;
const LAYER: i64 = 256;

/// The lengths of rows that can serve as the pieces.
const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 128..=PIECE;

/// A kernel tests every part of a join for every element.
const MOST_PARTS: usize = 12;

pub(crate) fn split_wide_nodes(graph: &Graph) -> Result<Graph> {
    let sizes = &graph.sizes;
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let inputs = node.operands(new);
        Ok(match node.op {
            // Row by row, the first level can share a kernel with the norm or the activation that makes the rows.
            Op::Reduce(op @ (Binary::Min | Binary::Max)) if node.count() == Dim::ONE && has_few_rows(inputs[0]) => {
                let rows = before_reshapes(inputs[0]);
                let extremes = rows.reduce(op, &[rows.rank() - 1]);
                Some(extremes.reshape(&[extremes.count()]).reduce(op, &[0]).reshape(&node.shape))
            }
            Op::Reduce(op) if is_deep_and_narrow(graph, value) => {
                let rank = node.shape.len();
                let order: Vec<usize> = [rank - 1].into_iter().chain(0..rank - 1).chain([rank]).collect();
                let layers = inputs[0].widen().split_padded(Dim::from(LAYER), op.identity()).transpose(&order);
                Some(layers.reduce(op, &[rank]).reduce(op, &[0]).reshape(&node.shape).cast(node.dtype))
            }
            Op::Reduce(op)
                if sizes.less(LONG_ROW, inputs[0].node().columns()) && sizes.less(node.count(), ENOUGH_ROWS) =>
            {
                let rank = node.shape.len();
                let pieces = inputs[0].widen().split_padded(Dim::from(PIECE), op.identity()).reduce(op, &[rank]);
                Some(pieces.squeeze(rank).reduce(op, &[rank - 1]).cast(node.dtype))
            }
            Op::Concat { axis } if inputs.len() > MOST_PARTS => Some(join_in_levels(builder, &inputs, axis)),
            _ => None,
        })
    })
}

/// Whether a reduction runs across memory, and has too few results for its length to fill the GPU.
fn is_deep_and_narrow(graph: &Graph, reduction: Value) -> bool {
    let (input, results, sizes) = (graph[reduction].inputs[0], graph[reduction].count(), &graph.sizes);
    let strides = Strided::of(graph, input).strides;
    strides.split_last().is_some_and(|(along, across)| *along != Dim::ONE && across.contains(&Dim::ONE))
        && sizes.less(4 * LAYER, graph[input].columns())
        && sizes.less(results, ENOUGH_RESULTS)
}

/// Whether `x` was made as rows that each suit a block, and that one block can combine.
fn has_few_rows(x: Expr) -> bool {
    let rows = before_reshapes(x).node();
    let Some(columns) = rows.columns().as_constant().filter(|columns| ROW_LENGTHS.contains(columns)) else {
        return false;
    };
    rows.count() != rows.columns() && x.builder.sizes().at_most(rows.count().div_floor(columns), LONG_ROW)
}

fn join_in_levels<'g>(builder: &'g Builder, parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
    if parts.len() <= MOST_PARTS {
        return builder.concat(parts, axis);
    }
    let joined: Vec<Expr> = parts.chunks(MOST_PARTS).map(|chunk| builder.concat(chunk, axis)).collect();
    join_in_levels(builder, &joined, axis)
}
