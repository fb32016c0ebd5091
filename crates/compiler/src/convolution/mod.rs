//! Brings each convolution into a form that a kernel does well, with its weights laid out as that kernel reads them.

pub(crate) mod channels_last;
mod layout;
pub(crate) mod moments;
pub(crate) mod norms;
mod planes;
pub(crate) mod quantized;

use sardonyx_ir::{Conv, DType, Dim, Expr, Graph, Op, Result, Slide};

use crate::{Folder, PANEL_BYTES, VECTOR_BYTES};

/// Packed weights are followed by zeros up to a multiple of this many filters, so that whole bands of them can be read.
const FILTER_BAND: usize = 32;

/// Up to this many channels or filters leave most of a tensor core's step empty.
const NARROW: usize = 4;

/// Sums of at most this many terms are not worth a tensor core if their channels are narrow or would need padding.
const SHORT_SUM: usize = 32;

/// A stem's patch and filters fit in shared memory within these bounds.
const MOST_STEM_TAPS: i64 = 11;
const MOST_STEM_STRIDE: i64 = 4;

/// Groups run on tensor cores if they have this many channels and filters, which is the narrowest tile.
const WIDE_GROUP: usize = 16;

/// A sum over this many taps is long.
const MANY_TAPS: i64 = 9;

/// The kernels count pixels, taps and channels in 32 bits.
const MOST_SIZE: i64 = 1 << 28;
const MOST_RESULTS: i64 = 1 << 31;

/// A size that varies is tuned for the second number of the first pair whose first is not below it, or else of the last.
type Classes = &'static [(i64, i64)];
const BATCH_CLASSES: Classes = &[(2, 2), (4, 4), (16, 16), (i64::MAX, 64)];

/// For one to three spatial axes. All layers change class together and seldom, so that a new image size or audio length
/// compiles nothing. The small images are the latents of diffusion models, whose deepest layers have only a few pixels.
const LENGTH_CLASSES: [Classes; 3] = [
    &[(4096, 256), (i64::MAX, 32768)],
    &[(44, 32), (88, 64), (160, 128), (384, 224), (i64::MAX, 640)],
    &[(80, 48), (i64::MAX, 128)],
];

/// Whether a convolution with these weights is computed term by term, and not on tensor cores.
pub fn is_direct(conv: &Conv, dtype: DType, weights: &[Dim]) -> bool {
    let at_most = |size: Dim, most: usize| size.as_constant().is_some_and(|size| size <= most as i64);
    let (depth, terms) = (weights[weights.len() - 1], Dim::product(&weights[1..]));
    let needs_padding = (depth * dtype.bytes(1)).mod_floor(VECTOR_BYTES) != Dim::ZERO;
    let is_short = (at_most(depth, NARROW) || needs_padding) && at_most(terms, SHORT_SUM);
    let is_thin = at_most(depth, NARROW) && at_most(weights[0], NARROW);
    let is_wide = |size: Dim| size.as_constant().is_some_and(|size| size >= WIDE_GROUP as i64);
    let has_wide_groups = is_wide(depth) && is_wide(weights[0].div_floor(conv.groups));
    dtype.is_float()
        && !is_stem(conv, dtype, weights)
        && (is_short || is_thin || conv.groups != Dim::ONE && !has_wide_groups)
}

/// Whether a convolution is one of an image with few channels, which tensor cores take from patches of it as it lies.
pub fn is_stem(conv: &Conv, dtype: DType, weights: &[Dim]) -> bool {
    let sizes: Option<Vec<i64>> = weights.iter().map(|size| size.as_constant()).collect();
    let Some(&[_, height, width, depth]) = sizes.as_deref() else { return false };
    let overlaps = |(slide, taps): (&Slide, i64)| {
        slide.dilation == 1 && slide.stride < taps.min(MOST_STEM_STRIDE + 1) && taps <= MOST_STEM_TAPS
    };
    // Float32 takes tensor cores four times as long, or more.
    let is_worthwhile = dtype != DType::F32 || height * width * depth > SHORT_SUM as i64;
    conv.groups == Dim::ONE
        && depth <= NARROW as i64
        && conv.slides.iter().zip([height, width]).all(overlaps)
        && is_worthwhile
}

/// The graph with channels last around its convolutions. Those that no kernel covers are spelled out.
pub(crate) fn prepare(graph: Graph, folder: &Folder, is_hopper: bool) -> Result<Graph> {
    if !graph.nodes.iter().any(|node| matches!(node.op, Op::Conv(_)) || channels_last::shows_channels_first(node)) {
        return Ok(graph);
    }
    tune_sizes(&graph);
    let graph = channels_last::carry(&planes::spell_out(graph)?, Some(channels_last::Gpu { is_hopper }))?;
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let Op::Conv(conv) = &node.op else { return Ok(None) };
        let ((conv, x), weights) = (with_padding_of(conv, new[node.inputs[0].0]), new[node.inputs[1].0]);
        let conv = &conv;
        if !has_kernel(conv, x, weights, &node.shape) {
            return Ok(builder.decompose(&Op::Conv(conv.clone()), &[x, weights]));
        }
        let kernel =
            |(conv, x, weights): (Conv, _, _)| pack(&conv, weights, folder).map(|weights| conv.apply(x, weights));
        let result = match is_direct(conv, x.dtype(), &weights.shape()) {
            true => kernel((conv.clone(), x, weights))?,
            false if conv.groups == Dim::ONE => kernel(for_tensor_cores(conv, x, weights))?,
            false => {
                let (last, filters) = (x.rank() - 1, weights.dim(0).div_floor(conv.groups));
                let wider = kernel(with_whole_groups(conv, x, weights, is_hopper))?;
                in_groups(wider, last, conv.groups, |group| group.slice(last + 1, 0, filters))
            }
        };
        Ok(Some(result.reshape(&node.shape)))
    })
}

/// Settles which batch and image size the graph's kernels are tuned for.
fn tune_sizes(graph: &Graph) {
    let tune = |size: Dim, classes: Classes| {
        let ((_, largest), bounded) = (classes[classes.len() - 1], &classes[..classes.len() - 1]);
        let class = |symbol| bounded.iter().find(|class| graph.sizes.at_most(symbol, class.0));
        graph.sizes.tune(size, |symbol| class(symbol).map_or(largest, |class| class.1));
    };
    for node in graph.nodes.iter().filter(|node| matches!(node.op, Op::Conv(_))) {
        let rank = node.shape.len() - 2;
        let Some(&classes) = LENGTH_CLASSES.get(rank.wrapping_sub(1)) else { continue };
        node.shape[1..=rank].iter().for_each(|&length| tune(length, classes));
        tune(node.shape[0], BATCH_CLASSES);
    }
}

/// The convolution that adds by itself the zeros around `x`, and what is left of `x`.
fn with_padding_of<'g>(conv: &Conv, mut x: Expr<'g>) -> (Conv, Expr<'g>) {
    let mut conv = conv.clone();
    while let Op::Concat { axis } = x.node().op
        && let Some(slide) = conv.slides.get_mut(axis.wrapping_sub(1))
    {
        let is_margin = |part: &Expr| part.as_scalar() == Some(0.0);
        let parts = x.operands();
        let inner: Vec<usize> = (0..parts.len()).filter(|&part| !is_margin(&parts[part])).collect();
        let [inner] = inner[..] else { break };
        let length = |parts: &[Expr]| parts.iter().fold(Dim::ZERO, |length, part| length + part.dim(axis));
        (slide.before, slide.after) =
            (slide.before + length(&parts[..inner]), slide.after + length(&parts[inner + 1..]));
        x = parts[inner];
    }
    (conv, x)
}

fn has_kernel(conv: &Conv, x: Expr, weights: Expr, result: &[Dim]) -> bool {
    let pixels = |shape: &[Dim]| Dim::product(&shape[..shape.len() - 1]);
    let reaches = conv.slides.iter().flat_map(|slide| [slide.before, slide.after, slide.stride.into(), slide.span()]);
    let mut counts = reaches.chain([pixels(&x.shape()), pixels(result), weights.count()]);
    matches!(x.dtype(), DType::F16 | DType::BF16 | DType::F32 | DType::U8 | DType::I8)
        && conv.slides.len() <= 3
        && weights.count().as_constant().is_some()
        && x.builder.sizes().less(Dim::product(result), MOST_RESULTS)
        && counts.all(|count| x.builder.sizes().less(count, MOST_SIZE))
}

/// The convolution with zeros that bring each group's filters to whole tiles, and its channels to whole vectors.
/// Hopper's kernel needs whole panels, which repay a few more zeros if the sum is long.
fn with_whole_groups<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>, is_hopper: bool) -> (Conv, Expr<'g>, Expr<'g>) {
    let (last, sizes) = (x.rank() - 1, x.builder.sizes());
    let [depth, filters] =
        [weights.dim(last), weights.dim(0).div_floor(conv.groups)].map(|size| sizes.fix(size) as usize);
    let up_to = |bytes: usize| depth.next_multiple_of(bytes / x.dtype().bytes(1)) - depth;
    let is_long = Dim::product(&weights.shape()[1..last]).as_constant().is_some_and(|taps| taps >= MANY_TAPS);
    let takes_panels = is_hopper && is_long && 2 * up_to(PANEL_BYTES) <= depth;
    let channels = up_to(if takes_panels { PANEL_BYTES } else { VECTOR_BYTES });
    let x = in_groups(x, last, conv.groups, |group| group.pad(last + 1, 0, channels, 0.0));
    let surplus = filters.next_multiple_of(WIDE_GROUP) - filters;
    let weights = in_groups(weights.pad(last, 0, channels, 0.0), 0, conv.groups, |group| group.pad(1, 0, surplus, 0.0));
    (conv.clone(), x, weights)
}

/// `x` after a `change` of its view in which `axis` counts `groups`, and the next axis their members.
fn in_groups<'g>(x: Expr<'g>, axis: usize, groups: Dim, change: impl Fn(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    let shape = x.shape();
    let with = |sizes: &[Dim]| [&shape[..axis], sizes, &shape[axis + 1..]].concat();
    let changed = change(x.reshape(&with(&[groups, shape[axis].div_floor(groups)])));
    changed.reshape(&with(&[groups * changed.dim(axis + 1)]))
}

fn for_tensor_cores<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> (Conv, Expr<'g>, Expr<'g>) {
    let last = x.rank() - 1;
    if is_stem(conv, x.dtype(), &weights.shape()) {
        return (conv.clone(), x, weights);
    } else if last == 1
        || x.builder.sizes().less(NARROW, weights.dim(last))
        || conv.slides.iter().any(|slide| slide.dilation != 1)
    {
        return (conv.clone(), whole_vectors(x), whole_vectors(weights));
    }
    let (mut slides, x, weights) = taps_to_channels(conv, x, weights);
    let (x, weights) = (whole_vectors(x), whole_vectors(weights));

    // The taps along the last axis are neighbours in memory, and become one tap over more channels.
    let (row, depth) = (last - 1, x.builder.sizes().fix(weights.dim(last)));
    let slide = std::mem::replace(&mut slides[row - 1], Slide::plain(Dim::ONE));
    let line = |x: Expr<'g>| x.reshape(&[&x.shape()[..row], &[x.dim(row) * depth]].concat());
    let windows = line(x).sliding(row, slide.count(x.dim(row)), slide.stride * depth, slide.taps * depth, 1);
    (Conv { slides, groups: Dim::ONE }, windows, line(weights).unsqueeze(row))
}

/// An equal convolution with no padding, in which blocks of neighbouring pixels have become one pixel's channels. A
/// window is always whole blocks: weights of 0 over the rest of one would spread an infinite input.
fn taps_to_channels<'g>(conv: &Conv, x: Expr<'g>, weights: Expr<'g>) -> (Vec<Slide>, Expr<'g>, Expr<'g>) {
    let (mut slides, mut blocks, mut filters) = (Vec::new(), x, weights);
    for (slide, axis) in conv.slides.iter().zip(1..) {
        let (taps, stride) = (x.builder.sizes().fix(slide.taps), slide.stride);
        // The pixels of a block, and the distance between blocks.
        let (block, step) = match taps {
            _ if taps % stride == 0 => (stride, stride),
            _ if taps < stride => (taps, stride),
            _ => (1, 1),
        };
        let over_blocks = Slide { stride: stride / step, ..Slide::plain((taps / block).into()) };
        let count = over_blocks.reach(slide.count(x.dim(axis)));
        blocks = blocks.pad(axis, slide.before, slide.after, 0.0).sliding(axis, count, step, block.into(), 1);
        filters = filters.sliding(axis, over_blocks.taps, step, block.into(), 1);
        slides.push(over_blocks);
    }
    let merged = |blocks: Expr<'g>| {
        let shape = blocks.shape();
        let (pixels, channels) = shape.split_at(x.rank() - 1);
        blocks.reshape(&[pixels, &[Dim::product(channels)]].concat())
    };
    (slides, merged(blocks), merged(filters))
}

/// `x` with channels of zeros that fill its last vector.
fn whole_vectors(x: Expr) -> Expr {
    let last = x.rank() - 1;
    let channels = x.builder.sizes().fix(x.dim(last)) as usize;
    x.pad(last, 0, channels.next_multiple_of(VECTOR_BYTES / x.dtype().bytes(1)) - channels, 0.0)
}

/// Constant weights as a view of a copy: with the filters last for a direct convolution, else first.
fn pack<'g>(conv: &Conv, weights: Expr<'g>, folder: &Folder) -> Result<Expr<'g>> {
    let (builder, rank, filters) = (weights.builder, weights.rank(), weights.dim(0));
    let only_moves = |op: &Op| op.is_view() || matches!(op, Op::Constant(_) | Op::Concat { .. });
    let is_stored = builder.graph(&[weights]).nodes.iter().all(|node| only_moves(&node.op));
    if !is_stored {
        Ok(weights)
    } else if is_direct(conv, weights.dtype(), &weights.shape()) {
        let packed = folder.settle(weights.transpose(&(1..rank).chain([0]).collect::<Vec<_>>()))?;
        Ok(packed.transpose(&[rank - 1].into_iter().chain(0..rank - 1).collect::<Vec<_>>()))
    } else {
        let surplus = filters.div_ceil(FILTER_BAND) * FILTER_BAND - filters;
        Ok(folder.settle(weights.pad(0, 0, surplus, 0.0))?.slice(0, 0, filters))
    }
}
