//! Tells the values that are cheap to compute again, and those that are best finished by the kernel that begins them.

use std::iter::successors;

use sardonyx_ir::{Binary, DType, Graph, Node, Op, Unary, Value};

/// How far back a chain of elementwise steps is followed.
const LONGEST_CHAIN: usize = 160;

/// How many sums and casts may lie between a product and the residual that it is added to.
const RESIDUAL_DEPTH: usize = 4;

/// The values that take a few instructions and no memory traffic, and are best recomputed wherever they are read.
pub(crate) fn free_values(graph: &Graph) -> Vec<bool> {
    let mut costs: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let own = match &node.op {
            Op::Constant(tensor) if tensor.count() == 1 => 0,
            Op::Iota | Op::Sizes(_) | Op::Reshape | Op::Reindex(_) => 0,
            op if op.is_elementwise() && !is_costly(op) => 1,
            _ => usize::MAX,
        };
        costs.push(node.inputs.iter().fold(own, |sum: usize, input| sum.saturating_add(costs[input.0])));
    }
    costs.into_iter().map(|cost| cost <= 8).collect()
}

pub(crate) fn is_costly(op: &Op) -> bool {
    match op {
        Op::Unary(op) => {
            !matches!(op, Unary::Neg | Unary::Abs | Unary::Not | Unary::Floor | Unary::Ceil | Unary::Round)
        }
        Op::Binary(op) => matches!(op, Binary::Div | Binary::Rem | Binary::Pow),
        _ => false,
    }
}

/// Whether `value` is a convolution's result first brought down to bytes, which is best done in that one's epilogue.
/// Further steps run faster in a kernel with more threads.
pub(crate) fn is_quantized_sum(graph: &Graph, value: Value) -> bool {
    let source = |value: &Value| {
        let node = &graph[*value];
        let operand = node.inputs.iter().copied().find(|&input| graph.scalar(input).is_none())?;
        let is_bytes = matches!(graph[operand].dtype, DType::U8 | DType::I8);
        ((node.op.is_elementwise() || graph.is_reshape(*value)) && !is_bytes).then_some(operand)
    };
    let mut chain = successors(Some(value), source).take(LONGEST_CHAIN);
    graph[value].op == Op::Cast
        && graph[value].dtype.bits() <= 8
        && chain.any(|value| matches!(graph[value].op, Op::Conv(_)))
}

/// Whether `value` is bytes with a zero point or a scale applied, which would be four times their size in memory.
pub(crate) fn is_dequantized(graph: &Graph, value: Value) -> bool {
    let unscaled = |node: &&Node| match (&node.op, &node.inputs[..]) {
        (Op::Binary(Binary::Sub | Binary::Mul), &[x, by]) => graph.scalar(by).map(|_| &graph[x]),
        _ => None,
    };
    let is_of_bytes = |node: &Node| node.op == Op::Cast && matches!(graph[node.inputs[0]].dtype, DType::U8 | DType::I8);
    successors(Some(&graph[value]), unscaled).take(LONGEST_CHAIN).any(is_of_bytes)
}

/// Whether `value` is a sum of weighted elements that are gathered, as an interpolating resize is.
pub(crate) fn is_resized(graph: &Graph, value: Value) -> bool {
    let step = |op: Binary, value: Value| {
        let node = &graph[graph.storage(value)];
        node.inputs.iter().copied().filter(move |_| node.op == Op::Binary(op))
    };
    let mut factors = step(Binary::Add, value).flat_map(|term| step(Binary::Mul, term));
    factors.any(|factor| matches!(graph[graph.storage(factor)].op, Op::Gather { .. }))
}

/// Whether `value` is a product plus a few other terms.
pub(crate) fn is_residual_sum(graph: &Graph, value: Value) -> bool {
    let mut terms = vec![graph.storage(value)];
    for _ in 0..RESIDUAL_DEPTH {
        let sums = terms.iter().filter(|&&term| matches!(graph[term].op, Op::Cast | Op::Binary(Binary::Add)));
        terms = sums.flat_map(|&sum| &graph[sum].inputs).map(|&term| graph.storage(term)).collect();
        if terms.iter().any(|&term| matches!(graph[term].op, Op::MatMul | Op::Projection(_))) {
            return !matches!(graph[value].op, Op::Cast) || graph[value].dtype.is_half();
        }
    }
    false
}
