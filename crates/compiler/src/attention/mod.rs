//! Turns attention, however it is spelled, into one operation whose operands suit the fused kernels.

mod biases;
mod masks;
mod operands;
mod spelling;

use sardonyx_ir::{Expr, Graph, Op, Result};

/// The graph in which every [`Op::Attention`] suits the fused kernels, and every spelled-out one that can be is one.
pub(crate) fn recognize(graph: &Graph) -> Result<Graph> {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Softmax | Op::Attention(_))) {
        return Ok(graph.clone());
    }
    let spelling = spelling::Spelling::new();
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let inputs = node.operands(new);
        Ok(match node.op {
            Op::Attention(attention) => match operands::refusal(inputs[0], inputs[2]) {
                None => Some(operands::prepare(attention, attention.operands(&inputs))),
                Some(_) => builder.decompose(&node.op, &inputs),
            },
            Op::MatMul => {
                let fused = spelling.fuse(inputs[0], inputs[1]).ok().map(|result| result.reshape(&node.shape));
                fused.or_else(|| mirrored(&spelling, inputs[0], inputs[1]))
            }
            _ => masks::simplify(builder, node, &inputs),
        })
    })
}

/// The product of values with their channels first and transposed weights, which is how image networks attend.
fn mirrored<'g>(spelling: &spelling::Spelling, value: Expr<'g>, weights: Expr<'g>) -> Option<Expr<'g>> {
    let (weights, value) = follows_softmax(weights, 2).then(|| (weights.transposed(), value.transposed()))?;
    let shape = [&weights.shape()[..weights.rank() - 1], &[value.node().columns()]].concat();
    Some(spelling.fuse(weights, value).ok()?.reshape(&shape).transposed())
}

/// For each softmax that weighs the rows of a matrix but is not run as fused attention, where it is and why not.
pub fn unfused_attention(graph: &Graph, folder: &crate::Folder) -> Result<Vec<String>> {
    let (graph, spelling) = (folder.fold(graph)?, spelling::Spelling::new());
    let mut reasons = Vec::new();
    graph.rewrite(|_, value, new| {
        let node = &graph[value];
        let operand = |number: usize| new[node.inputs[number].0];
        let reason = match node.op {
            Op::Attention(_) => operands::refusal(operand(0), operand(2)),
            Op::MatMul if follows_softmax(operand(0), 6) => {
                spelling.fuse(operand(0), operand(1)).err().map(|mismatch| mismatch.to_string())
            }
            _ => None,
        };
        reasons.extend(reason.map(|reason| format!("{}: {reason}", node.origin)));
        Ok(None)
    })?;
    Ok(reasons)
}

/// Whether a softmax is at most `steps` views and elementwise operations before `x`.
fn follows_softmax(x: Expr, steps: usize) -> bool {
    let op = &x.node().op;
    let passes = steps > 0 && (op.is_view() || op.is_elementwise());
    *op == Op::Softmax || passes && x.operands().into_iter().any(|operand| follows_softmax(operand, steps - 1))
}
