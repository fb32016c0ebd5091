//! Depthwise convolutions of images that arrive channels first. As sums of shifted views they fuse with their neighbours
//! and read each plane where it lies, where the convolution's kernel would need a transpose before it and one after.

use sardonyx_ir::{Conv, DType, Dim, Expr, Graph, Node, Op, Result, Value};

use crate::Strided;

/// With more, the convolution's kernel repays its transposes.
const MOST_TAPS: i64 = 9;

/// The graph with those convolutions spelled out.
pub(super) fn spell_out(graph: Graph) -> Result<Graph> {
    if !graph.nodes.iter().any(|node| is_short_depthwise(&graph, node)) {
        return Ok(graph);
    }
    // For each value that is computed in the order of the model's inputs, the stride of its neighbours in that order.
    let mut pitches: Vec<Option<Dim>> = Vec::with_capacity(graph.nodes.len());
    graph.rewrite(|_, value, new| {
        let node = &graph[value];
        let runs_along = |input: Value, axis: usize| {
            let view = Strided::of(&graph, input);
            view.strides[axis] == Dim::ZERO || pitches[view.base.0] == Some(view.strides[axis])
        };
        let last = node.shape.len().saturating_sub(1);
        let pitch = match &node.op {
            Op::Input(_) | Op::Constant(_) => Some(Dim::ONE),
            Op::Conv(_) => {
                (is_short_depthwise(&graph, node) && runs_along(node.inputs[0], last - 1)).then(|| node.columns())
            }
            op if last > 0 && (op.is_elementwise() || matches!(op, Op::Concat { .. })) => {
                node.inputs.iter().all(|&input| runs_along(input, last)).then_some(Dim::ONE)
            }
            _ => None,
        };
        pitches.push(pitch);
        let (Op::Conv(conv), Some(_)) = (&node.op, pitch) else { return Ok(None) };
        Ok(Some(sum_of_taps(conv, new[node.inputs[0].0], new[node.inputs[1].0])))
    })
}

/// Whether the node is a convolution of floats with a few taps and a filter for each channel, along unstrided lines.
fn is_short_depthwise(graph: &Graph, node: &Node) -> bool {
    let Op::Conv(conv) = &node.op else { return false };
    let (weights, rank) = (&graph[node.inputs[1]].shape, conv.slides.len());
    let has_lines = rank > 0 && graph[node.inputs[0]].shape[rank] != Dim::ONE && conv.slides[rank - 1].stride == 1;
    let is_short = Dim::product(&weights[1..]).as_constant().is_some_and(|taps| (1..=MOST_TAPS).contains(&taps));
    has_lines
        && is_short
        && node.dtype.widened() == DType::F32
        && weights[0] == conv.groups
        && weights[rank + 1] == Dim::ONE
}

fn sum_of_taps<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let (rank, windows) = (conv.slides.len(), conv.windows_from(x.channels_first(), 2));
    let factors = weights.reshape(&[&[weights.dim(0)], &vec![Dim::ONE; rank][..], &weights.shape()[1..=rank]].concat());
    let terms = windows.taps(rank).into_iter().zip(factors.taps(rank));
    let sum = terms.map(|(plane, factor)| plane.widen() * factor.widen()).reduce(|sum, term| sum + term);
    sum.expect("a short convolution has taps").cast(x.dtype()).channels_last()
}
