//! The rewrites that suit the CPU, which multiplies float32 or bytes.

use sardonyx_cpu::{PANEL, QUAD};
use sardonyx_ir::{
    Constant, Conv, DType, Dim, Expr, Graph, Op, Projection, ProjectionOperands, Result, Slide, Weights,
};

use crate::Folder;
use crate::convolution::channels_last;
use crate::convolution::quantized::{is_exact_in_floats, with_unsigned_input};
use crate::fold::{constant_bytes, is_constant};
use crate::projections::quantized;

/// A depthwise convolution with at most this many taps is a sum of shifted images.
const MOST_TAPS: i64 = 64;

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
        if constant[node.inputs[1].0].is_none() {
            return Ok(None);
        }
        let kernel = &|conv, x, weights| in_bytes(&conv, x, weights, folder);
        let quantized = match &node.op {
            Op::Conv(conv) if conv.groups == Dim::ONE => with_unsigned_input(conv, [x, weights], kernel, folder)?,
            Op::MatMul if x.rank() == 2 => {
                with_unsigned_input(&Conv::PRODUCT, [x, weights.transposed()], kernel, folder)?
            }
            Op::Conv(_) if node.dtype == DType::I32 && is_exact_in_floats(x, weights) => {
                Some(by_float_weights(&node.op, x.cast(DType::F32), weights.cast(DType::F32), folder)?.cast(DType::I32))
            }
            _ => None,
        };
        match quantized {
            None if node.dtype.is_float() => by_float_weights(&node.op, x, weights, folder).map(Some),
            _ => Ok(quantized),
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

/// A convolution of bytes as the product of its windows with weights that lie as the CPU's kernel reads them.
fn in_bytes<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>, folder: &Folder) -> Result<Expr<'g>> {
    let (windows, sizes) = (conv.windows_by_tap(x), x.builder.sizes());
    let pixels = &windows.shape()[..=conv.slides.len()];
    let [filters, terms] = [weights.dim(0), Dim::product(&weights.shape()[1..])].map(|size| Dim::from(sizes.fix(size)));
    let (panels, quads) = (filters.div_ceil(PANEL), terms.div_ceil(QUAD));
    let in_quads = |x: Expr<'g>, rows: Dim| x.reshape(&[rows, terms]).pad(1, 0, quads * QUAD - terms, 0.0);
    let weights = in_quads(weights, filters).pad(0, 0, panels * PANEL - filters, 0.0);
    let packed = folder.settle(weights.reshape(&[panels, PANEL.into(), quads, QUAD.into()]).swap_axes(1, 2))?;
    let sums =
        Conv::PRODUCT.apply(in_quads(windows, Dim::product(pixels)), packed.swap_axes(1, 2).reshape(&weights.shape()));
    Ok(sums.slice(1, 0, filters).reshape(&[pixels, &[filters]].concat()))
}

fn has_few_taps(conv: &Conv) -> bool {
    Slide::all_taps(&conv.slides).as_constant().is_some_and(|taps| taps <= MOST_TAPS)
}

/// A convolution of each channel by itself with `[taps.., 1, channels]`, as a sum of shifted images.
fn depthwise<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let (rank, images) = (conv.slides.len(), conv.windows(x).taps(conv.slides.len()));
    let factors = weights.squeeze(rank).transpose(&Vec::from_iter([rank].into_iter().chain(0..rank))).taps(rank);
    images.into_iter().zip(factors).map(|(image, factor)| image * factor).reduce(|sum, term| sum + term).unwrap_or(x)
}
