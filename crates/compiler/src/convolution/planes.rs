//! Depthwise convolutions of images that arrive channels first. As sums of shifted views they fuse with their neighbours
//! and read each plane where it lies, where the convolution's kernel would need a transpose before it and one after.

use sardonyx_ir::index::unflatten;
use sardonyx_ir::{Conv, DType, Dim, Expr, Graph, Node, Op, Result, Value};

use crate::Strided;

/// Each tap is a line of the generated kernel.
const MOST_TAPS: i64 = 49;

/// The graph with those convolutions spelled out.
pub(super) fn spell_out(graph: Graph) -> Result<Graph> {
    if std::env::var("NO_PLANES").is_ok() || !graph.nodes.iter().any(|node| is_short_depthwise(&graph, node)) {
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

/// Whether the node is a convolution of floats with a few taps and a filter for each channel, along lines of windows.
fn is_short_depthwise(graph: &Graph, node: &Node) -> bool {
    let Op::Conv(conv) = &node.op else { return false };
    let (weights, rank) = (&graph[node.inputs[1]].shape, conv.slides.len());
    let has_lines = rank > 0 && graph[node.inputs[0]].shape[rank] != Dim::ONE;
    let is_short = Dim::product(&weights[1..]).as_constant().is_some_and(|taps| (1..=MOST_TAPS).contains(&taps));
    has_lines
        && is_short
        && node.dtype.widened() == DType::F32
        && weights[0] == conv.groups
        && weights[rank + 1] == Dim::ONE
}

fn sum_of_taps<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let (rank, filters) = (conv.slides.len(), weights.dim(0));
    let (planes, kernel) = (x.channels_first(), &weights.shape()[1..=rank]);
    let axes = || conv.slides.iter().zip(2..);
    let padded = axes().fold(planes, |padded, (slide, axis)| padded.pad(axis, slide.before, slide.after, 0.0));
    let taps = x.builder.sizes().fix(Dim::product(kernel));
    let term = |tap: i64| {
        let shifted =
            axes().zip(unflatten(tap.into(), kernel, Dim::div_floor)).fold(padded, |x, ((slide, axis), at)| {
                x.slice_by(axis, at * slide.dilation, slide.count(planes.dim(axis)), slide.stride)
            });
        let factors = weights.reshape(&[filters, taps.into()]).slice(1, tap, 1);
        shifted.widen() * factors.reshape(&[&[Dim::ONE, filters], &vec![Dim::ONE; rank][..]].concat()).widen()
    };
    (1..taps).fold(term(0), |sum, tap| sum + term(tap)).cast(x.dtype()).channels_last()
}
