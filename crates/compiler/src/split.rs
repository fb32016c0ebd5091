//! Cuts nodes that are too wide for one kernel to do well into two or more levels.

use sardonyx_ir::{Binary, Builder, Dim, Expr, Graph, Op, Result};

use crate::pattern::before_reshapes;

/// A row longer than this is shared between blocks, unless there are rows enough to fill the GPU.
const LONG_ROW: i64 = 32 * 1024;
const ENOUGH_ROWS: i64 = 512;

/// How many elements one block reduces in the first level.
const PIECE: i64 = 8 * 1024;

/// The lengths of rows that can serve as the pieces.
const ROW_LENGTHS: std::ops::RangeInclusive<i64> = 128..=PIECE;

/// A kernel tests every part of a join for every element.
const MOST_PARTS: usize = 12;

pub(crate) fn split_wide_nodes(graph: &Graph) -> Result<Graph> {
    let sizes = &graph.sizes;
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let inputs: Vec<Expr> = node.inputs.iter().map(|input| new[input.0]).collect();
        Ok(match node.op {
            // Row by row, the first level can share a kernel with the norm or the activation that makes the rows.
            Op::Reduce(op @ (Binary::Min | Binary::Max)) if node.count() == Dim::ONE && has_few_rows(inputs[0]) => {
                let rows = before_reshapes(inputs[0]);
                let extremes = rows.reduce(op, &[rows.rank() - 1]);
                Some(extremes.reshape(&[extremes.count()]).reduce(op, &[0]).reshape(&node.shape))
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
