//! Cuts nodes that are too wide for one kernel to do well into two or more levels.

use sardonyx_ir::{Builder, Dim, Expr, Graph, Op, Result};

/// A row longer than this is shared between blocks, unless there are rows enough to fill the GPU.
const LONG_ROW: i64 = 32 * 1024;
const ENOUGH_ROWS: i64 = 512;

/// How many elements one block reduces in the first level.
const PIECE: i64 = 8 * 1024;

/// A kernel tests every part of a join for every element.
const MOST_PARTS: usize = 12;

pub(crate) fn split_wide_nodes(graph: &Graph) -> Result<Graph> {
    let sizes = &graph.sizes;
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let inputs: Vec<Expr> = node.inputs.iter().map(|input| new[input.0]).collect();
        Ok(match node.op {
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

fn join_in_levels<'g>(builder: &'g Builder, parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
    if parts.len() <= MOST_PARTS {
        return builder.concat(parts, axis);
    }
    let joined: Vec<Expr> = parts.chunks(MOST_PARTS).map(|chunk| builder.concat(chunk, axis)).collect();
    join_in_levels(builder, &joined, axis)
}
