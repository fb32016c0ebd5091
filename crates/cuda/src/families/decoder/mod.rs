//! The kernels of language models' steps: projections, caches, recurrences and the choice of a token.

pub(super) mod append;
pub(super) mod choice;
pub(super) mod projection;
pub(super) mod recurrence;
pub(super) mod step;

use sardonyx_compiler::Group;
use sardonyx_ir::{Dim, Graph, Node, Op, Value};

use crate::lower::Lowering;
use crate::program::Pointer;

/// Whether two nodes are results of one kernel.
fn are_siblings(a: &Node, b: &Node) -> bool {
    a.inputs == b.inputs
        && match (&a.op, &b.op) {
            (Op::Step(a), Op::Step(b)) => a.giving(b.result) == *b,
            (Op::Recurrence(a), Op::Recurrence(b)) => a.giving(b.is_state) == *b,
            _ => false,
        }
}

/// The first of a kernel's results reads its operands and launches it for all of them.
fn is_first_result(graph: &Graph, value: Value) -> bool {
    let last_input = graph[value].inputs.iter().max().map_or(0, |input| input.0);
    !graph.nodes[last_input..value.0].iter().any(|node| are_siblings(node, &graph[value]))
}

/// The node and the memory of each result of the anchor's kernel, given their operations and sizes, unless they are
/// computed already. A result that nothing needs goes to scratch memory.
fn results<const N: usize>(
    lowering: &mut Lowering,
    anchor: Value,
    kinds: [(Op, Dim); N],
) -> Option<[(Option<Value>, Pointer); N]> {
    let graph = lowering.graph;
    let place = |(op, bytes): (Op, Dim)| {
        let found = graph
            .values()
            .skip(anchor.0)
            .find(|&value| graph[value].op == op && are_siblings(&graph[value], &graph[anchor]));
        (found, found.map(|value| lowering.pointer(value)).unwrap_or_else(|| lowering.scratch(bytes)))
    };
    is_first_result(graph, anchor).then(|| kinds.map(place))
}

/// The most neighbours, up to `most`, that a row of `size` elements divides into.
fn lanes(size: usize, most: usize) -> usize {
    most.min(1 << size.trailing_zeros())
}

/// Whether the anchor of `group` reads the memory of `state` through a second operand, or through generated code.
fn is_read_by(graph: &Graph, group: &Group, state: Value) -> bool {
    let computing = group.members.iter().filter(|&&member| !graph.is_reshape(member));
    let reads = computing.flat_map(|&member| &graph[member].inputs);
    reads.filter(|&&input| graph.storage(input) == graph.storage(state)).count() > 1
}
