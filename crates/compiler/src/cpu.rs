//! The rewrites that suit the CPU, whose matrix library reads float32 rows.

use sardonyx_ir::{Constant, Conv, Dim, Expr, Graph, Op, Result};

use crate::Folder;
use crate::convolution::channels_last;

/// The graph as the CPU should run it: channels last around convolutions, and weights converted and laid out once.
pub fn optimize_for_cpu(graph: &Graph, folder: &Folder) -> Result<Graph> {
    let _collecting = graph.sizes.formulas.collect();
    let graph = folder.fold(graph)?;
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Conv(_) | Op::MatMul)) {
        return Ok(graph);
    }
    let graph = crate::products::flatten_batches(&channels_last::carry(&graph, false)?)?;
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let (&[x, weights], true) = (&node.operands(new)[..], node.dtype.is_float()) else { return Ok(None) };
        let is_stored = || crate::fold::is_stored_constant(&graph, node.inputs[1]);
        let widened = |weights: Expr| folder.evaluate(&builder.graph(&[weights.widen()]));
        let held_wide = |weights: Expr| -> Result<Expr> {
            Ok(builder.add(Op::Constant(Constant(widened(weights)?)), &[], node.dtype, &weights.shape()))
        };
        Ok(match &node.op {
            Op::Conv(conv) if is_stored() => {
                let last = x.rank() - 1;
                let filters_last = weights.transpose(&Vec::from_iter((1..=last).chain([0])));
                Some(if weights.dim(0) == conv.groups && weights.dim(last) == Dim::ONE && has_few_taps(conv) {
                    depthwise(conv, x.widen(), builder.constant(widened(filters_last)?)).cast(node.dtype)
                } else {
                    let order = Vec::from_iter([last].into_iter().chain(0..last));
                    conv.clone().apply(x, held_wide(filters_last)?.transpose(&order))
                })
            }
            Op::MatMul if node.dtype.is_half() && is_stored() => Some(x.matmul(held_wide(weights)?)),
            _ => None,
        })
    })
}

fn has_few_taps(conv: &Conv) -> bool {
    conv.slides.iter().fold(Dim::ONE, |taps, slide| taps * slide.taps).as_constant().is_some_and(|taps| taps <= 64)
}

/// A convolution of each channel by itself with `[taps.., 1, channels]`, as a sum of shifted images.
fn depthwise<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let (rank, images) = (conv.slides.len(), conv.windows(x).taps(conv.slides.len()));
    let factors = weights.squeeze(rank).transpose(&Vec::from_iter([rank].into_iter().chain(0..rank))).taps(rank);
    images.into_iter().zip(factors).map(|(image, factor)| image * factor).reduce(|sum, term| sum + term).unwrap_or(x)
}
