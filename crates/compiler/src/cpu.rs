//! The rewrites that suit the CPU, whose matrix library reads float32 rows.

use sardonyx_ir::{
    Binary, Constant, Conv, DType, Dim, Expr, Graph, Op, Projection, ProjectionOperands, Result, Weights,
};

use crate::Folder;
use crate::convolution::channels_last;
use crate::convolution::quantized::centred_bytes;
use crate::fold::{constant_bytes, is_constant};
use crate::projections::quantized;

/// A depthwise convolution with at most this many taps is a sum of shifted images.
const MOST_TAPS: i64 = 64;

/// Float32 sums bytes times whole weights exactly for as long as the weights' magnitudes add up to at most this.
const MOST_EXACT_WEIGHT: f64 = ((1 << f32::MANTISSA_DIGITS) / 255) as f64;
const MOST_PIECES: i64 = 64;

/// The graph as the CPU should run it: channels last around convolutions, and weights converted and laid out once.
pub fn optimize_for_cpu(graph: &Graph, folder: &Folder) -> Result<Graph> {
    let _collecting = graph.sizes.formulas.collect();
    let graph = folder.fold(graph)?;
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Conv(_) | Op::MatMul)) {
        return Ok(graph);
    }
    let graph = crate::products::flatten_batches(&channels_last::carry(&graph, None)?)?;
    let constant = constant_bytes(&graph);
    graph.rewrite(|_, value, new| {
        let node = &graph[value];
        let (Op::Conv(_) | Op::MatMul, &[x, weights]) = (&node.op, &node.operands(new)[..]) else { return Ok(None) };
        match node.dtype {
            _ if constant[node.inputs[1].0].is_none() => Ok(None),
            DType::I32 => in_exact_floats(&node.op, x, weights, folder),
            dtype if dtype.is_float() => by_float_weights(&node.op, x, weights, folder).map(Some),
            _ => Ok(None),
        }
    })
}

/// A convolution or product by constant weights. Those quantized in blocks stay as they are; others become float32.
fn by_float_weights<'g>(op: &Op, x: Expr<'g>, weights: Expr<'g>, folder: &Folder) -> Result<Expr<'g>> {
    let held_wide = |weights: Expr<'g>| {
        let wide = folder.evaluate(&x.builder.graph(&[weights.widen()]))?;
        Ok(x.builder.add(Op::Constant(Constant(wide)), &[], x.dtype(), &weights.shape()))
    };
    let last = x.rank() - 1;
    if let Op::Conv(conv) = op {
        let filters_last = weights.transpose(&Vec::from_iter((1..=last).chain([0])));
        return Ok(if weights.dim(0) == conv.groups && weights.dim(last) == Dim::ONE && has_few_taps(conv) {
            depthwise(conv, x.widen(), folder.settle(filters_last.widen())?).cast(x.dtype())
        } else {
            conv.clone()
                .apply(x, held_wide(filters_last)?.transpose(&Vec::from_iter([last].into_iter().chain(0..last))))
        });
    }
    let has_kernel = last == 1 && x.dtype().widened() == DType::F32;
    if let Some((values, scales, zeros)) = has_kernel.then(|| quantized(weights.transposed())).flatten() {
        let zeros = if zeros.as_scalar().is_none() && is_constant(zeros) { folder.settle(zeros)? } else { zeros };
        let matrices = vec![Weights { values, blocks: Some([scales, zeros]) }];
        return Ok(Projection::PLAIN.apply(ProjectionOperands { input: x, factors: None, matrices }));
    }
    let is_ready = !x.dtype().is_half() && matches!(weights.before_views().node().op, Op::Constant(_));
    Ok(x.matmul(if is_ready { weights } else { held_wide(weights)? }))
}

/// A convolution or product of bytes by constant bytes, in as few pieces of the summed axis as keep its sums exact.
fn in_exact_floats<'g>(op: &Op, x: Expr<'g>, weights: Expr<'g>, folder: &Folder) -> Result<Option<Expr<'g>>> {
    let (Some(x), Some(weights)) = (centred_bytes(x), centred_bytes(weights)) else { return Ok(None) };
    let last = x.rank() - 1;
    let (axis, summed, most_pieces) = match op {
        Op::Conv(conv) => (last, Vec::from_iter(1..=last), if conv.groups == Dim::ONE { MOST_PIECES } else { 1 }),
        _ => (last - 1, vec![last - 1], MOST_PIECES),
    };
    let depth = x.builder.sizes().fix(weights.dim(axis));
    for count in (1..=most_pieces.min(depth)).filter(|count| count.count_ones() == 1) {
        let piece = |number: i64| {
            let (start, end) = (number * depth / count, (number + 1) * depth / count);
            if count == 1 {
                (x, weights)
            } else {
                (x.slice(last, start, end - start), weights.slice(axis, start, end - start))
            }
        };
        let pieces: Vec<_> = (0..count).map(piece).collect();
        let magnitudes = x.builder.concat(&Vec::from_iter(pieces.iter().map(|piece| piece.1.abs().sum(&summed))), 0);
        let heaviest = folder.settle(magnitudes.reduce(Binary::Max, &Vec::from_iter(0..=last)))?;
        if heaviest.as_scalar() <= Some(MOST_EXACT_WEIGHT) {
            let sums = |(x, weights)| Ok(by_float_weights(op, x, weights, folder)?.cast(DType::I32));
            return pieces.into_iter().map(sums).reduce(|sum, piece| Ok(sum? + piece?)).transpose();
        }
    }
    Ok(None)
}

fn has_few_taps(conv: &Conv) -> bool {
    let taps = conv.slides.iter().fold(Dim::ONE, |taps, slide| taps * slide.taps);
    taps.as_constant().is_some_and(|taps| taps <= MOST_TAPS)
}

/// A convolution of each channel by itself with `[taps.., 1, channels]`, as a sum of shifted images.
fn depthwise<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let (rank, images) = (conv.slides.len(), conv.windows(x).taps(conv.slides.len()));
    let factors = weights.squeeze(rank).transpose(&Vec::from_iter([rank].into_iter().chain(0..rank))).taps(rank);
    images.into_iter().zip(factors).map(|(image, factor)| image * factor).reduce(|sum, term| sum + term).unwrap_or(x)
}
