//! Spells out the operations on caches that their kernels can't take.

use sardonyx_ir::{Dim, Graph, Node, Op, Result, StepOperands};

/// The kernels count the new tokens' elements and the cache's rows in 32 bits.
const MOST_COUNT: i64 = 1 << 30;

/// A warp holds its keys and values in registers.
const MOST_HEAD_SIZE: i64 = 256;

pub(crate) fn decompose_unsuited(graph: &Graph) -> Result<Graph> {
    let mut graph = graph.clone();
    // A step is spelled out with appends.
    for _ in 0..2 {
        if graph.nodes.iter().any(|node| !suits(&graph, node)) {
            graph = graph.decompose(|node| !suits(&graph, node))?;
        }
    }
    Ok(graph)
}

fn suits(graph: &Graph, node: &Node) -> bool {
    let sizes = &graph.sizes;
    let is_countable = |count: Dim| sizes.less(count, MOST_COUNT);
    match node.op {
        Op::Append { .. } => node.dtype.bits() >= 8 && is_countable(graph[node.inputs[1]].count()),
        Op::Step(step) => {
            let StepOperands { query, tables, .. } = StepOperands::of(&node.inputs);
            let is_vectors = |row: &Node| row.dtype == node.dtype && sizes.fix(row.columns()) % 8 == 0;
            node.dtype.is_half()
                && [query].iter().chain(tables.iter().flatten()).all(|&rows| is_vectors(&graph[rows]))
                && sizes.at_most(node.columns(), MOST_HEAD_SIZE)
                && step.window != Some(0)
                && is_countable(graph[query].count())
                && is_countable(step.capacity)
                && tables.is_none_or(|[cos, _]| is_countable(graph[cos].count()))
        }
        _ => true,
    }
}
