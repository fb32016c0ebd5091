//! Carries a convolution's layout through the nodes after it.
//!
//! A convolution's result has its channels last, and the model sees it through a transpose. Each node that reads such a
//! value is computed with its axes in the same order, and transposed back as a view. At the next convolution the two
//! transposes cancel.

use sardonyx_ir::index::Affine;
use sardonyx_ir::{Binary, Dim, Expr, Graph, Node, Op, Result, Value};

use super::layout::{Layout, inverse};
use super::moments::{Sum, row_start};
use super::norms::Norm;

/// A reduction over more pixels than this is shared between blocks, in pieces of about the second number.
const MANY_PIXELS: i64 = 1024;
const PIECE: i64 = 256;

#[derive(Clone, Copy)]
pub(crate) struct Gpu {
    pub is_hopper: bool,
}

/// On a GPU, sums over pixels become [`Op::Moments`], and whole norms [`Op::Standardize`].
pub(crate) fn carry(graph: &Graph, gpu: Option<Gpu>) -> Result<Graph> {
    let normalized = Sum::normalized(graph);
    let norms = if gpu.is_some() && !normalized.is_empty() { Norm::all(graph)? } else { Default::default() };
    let mut layouts: Vec<Option<Layout>> = Vec::with_capacity(graph.nodes.len());
    // Each value that has a layout, as it lies.
    let mut lying: Vec<Option<Value>> = Vec::with_capacity(graph.nodes.len());
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        layouts.push(layout_of(graph, value, &layouts));
        lying.push(None);
        let arranged = |input: Value, layout: &Layout| match lying[input.0] {
            Some(known) if layouts[input.0].as_ref() == Some(layout) => builder.expr(known),
            _ => layout.arrange(new[input.0]),
        };
        let source = node.inputs.first().and_then(|&input| Some((input, layouts[input.0].as_ref()?)));
        if let (Op::Reduce(op), Some((input, layout))) = (&node.op, source) {
            let columns = graph[input].columns();
            let by_moments = Sum::of(graph, value).filter(|_| gpu.is_some()).and_then(|sum| {
                let (layout, is_normalized) = (layouts[sum.x.0].as_ref()?, normalized.contains(&graph.storage(sum.x)));
                sum.by_moments(arranged(sum.x, layout), layout, columns, is_normalized, new)
            });
            let reduced = by_moments.or_else(|| reduce_pixels_first(*op, arranged(input, layout), layout, columns));
            return Ok(reduced.map(|reduced| reduced.reshape(&node.shape)));
        }
        let Some(layout) = layouts[value.0].as_ref().filter(|layout| !layout.order.is_sorted()) else {
            return Ok(None);
        };
        let computed = |op: Op| {
            let own = |&input: &Value| match op.is_elementwise() {
                true => arranged(input, layout),
                false => new[input.0].transpose(&layout.order),
            };
            let inputs: Vec<Expr> = node.inputs.iter().map(own).collect();
            builder.add(op, &inputs, node.dtype, &layout.stored_shape())
        };
        let at_once = |norm: &Norm| norm.at_once(arranged(norm.x, layout), layout, gpu?.is_hopper);
        let result = match (&node.op, source) {
            _ if let Some(standardized) = norms.get(&value).and_then(at_once) => standardized,
            (Op::Reshape, Some((input, from))) => arranged(input, from).reshape(&layout.stored_shape()),
            (Op::Concat { axis }, _) => computed(Op::Concat { axis: inverse(&layout.order)[*axis] }),
            (Op::Gather { axis }, _) => computed(Op::Gather { axis: inverse(&layout.order)[*axis] }),
            (op, _) if op.is_elementwise() => computed(op.clone()),
            _ => return Ok(None),
        };
        lying[value.0] = Some(result.value);
        Ok(Some(result.transpose(&inverse(&layout.order)).reshape(&node.shape)))
    })
}

/// Whether the node transposes images that have their channels last, which then carry a layout as a convolution's do.
pub(super) fn shows_channels_first(node: &Node) -> bool {
    let Op::Reindex(map) = &node.op else { return false };
    let follows = |(source, axis): (&Affine, usize)| {
        *source == Affine::fixed(0, 4).plus(axis, i64::from(axis > 0 || node.shape[0] != Dim::ONE))
    };
    map.len() == 4 && node.shape.len() == 4 && map.iter().zip([0, 2, 3, 1]).all(follows)
}

/// The layout of images `[batch, channels, height, width]` that a reshape makes of transposed tokens.
fn of_tokens(graph: &Graph, images: &Node) -> Option<Layout> {
    let tokens = &graph[images.inputs[0]];
    let Op::Reindex(map) = &tokens.op else { return None };
    let splits_pixels = (tokens.shape.len(), images.shape.len()) == (3, 4) && tokens.shape[..2] == images.shape[..2];
    let layout = Layout::plain(&graph[tokens.inputs[0]].shape).viewed(map, &tokens.shape)?;
    (splits_pixels && layout.order == [0, 2, 1]).then(|| layout.reshaped(&images.shape))?
}

/// The layout that `value` inherits from a convolution, if any.
fn layout_of(graph: &Graph, value: Value, layouts: &[Option<Layout>]) -> Option<Layout> {
    let node = &graph[value];
    let inherited = node.inputs.iter().find_map(|input| Some((&graph[*input].shape, layouts[input.0].as_ref()?)));
    // A layout that cuts an axis up can only be kept by nodes that ignore the axes.
    let whole =
        || inherited.map(|(shape, layout)| if layout.shape == *shape { layout.clone() } else { Layout::plain(shape) });
    match &node.op {
        Op::Conv(_) => Some(Layout::plain(&node.shape)),
        Op::Reindex(map) if inherited.is_none() && shows_channels_first(node) => {
            Layout::plain(&graph[node.inputs[0]].shape).viewed(map, &node.shape)
        }
        Op::Reindex(map) => whole()?.viewed(map, &node.shape),
        Op::Reshape if inherited.is_none() => of_tokens(graph, node),
        Op::Reshape => inherited.map(|(_, layout)| layout.reshaped(&node.shape).unwrap_or(Layout::plain(&node.shape))),
        Op::Concat { .. } | Op::Gather { .. } => Some(Layout { shape: node.shape.clone(), ..whole()? }),
        op if op.is_elementwise() => inherited.map(|(_, layout)| layout.clone()),
        _ => None,
    }
}

/// Reduces rows of `columns` whose elements lie far apart: first for each channel, where neighbouring threads read
/// neighbouring elements, and then over what is left. `None` if one step does as well.
fn reduce_pixels_first<'g>(op: Binary, stored: Expr<'g>, layout: &Layout, columns: Dim) -> Option<Expr<'g>> {
    let (shape, sizes) = (&layout.shape, stored.builder.sizes());
    let cut = row_start(shape, columns)?;
    let Some(channels) = layout.order.iter().rposition(|&axis| axis < cut && shape[axis] != Dim::ONE) else {
        return Some(stored.reduce(op, &layout.order));
    };
    let (pixels, others): (Vec<usize>, Vec<usize>) =
        (0..shape.len()).partition(|&place| place < channels && layout.order[place] >= cut);
    let count = pixels.iter().fold(Dim::ONE, |count, &place| count * stored.dim(place));
    let usual = sizes.usual(count)?;
    let is_long = usual > MANY_PIXELS;
    if count == Dim::ONE || count == columns && !is_long {
        return None;
    }
    let rank = others.len();
    let outer: Vec<Dim> = others.iter().map(|&place| stored.dim(place)).collect();
    let rows = stored.widen().transpose(&[&others[..], &pixels[..]].concat()).reshape(&[&outer[..], &[count]].concat());
    let pieces = if is_long { cut_up(rows, usual / PIECE, op.identity()) } else { rows.unsqueeze(rank) };
    let pieces = pieces.transpose(&[rank].into_iter().chain(0..rank).chain([rank + 1]).collect::<Vec<_>>());

    let mut order: Vec<usize> = (1..=rank).collect();
    order.sort_by_key(|&axis| layout.order[others[axis - 1]]);
    let partial = pieces.reduce(op, &[rank + 1]).transpose(&[&order[..], &[0, rank + 1]].concat());
    Some(partial.reduce(op, &Vec::from_iter(cut..rank + 2)).cast(stored.dtype()))
}

/// The last axis cut into a number of `pieces`, and filled up. If its size varies, the pieces and the filling are kept
/// longer than 1, since that size would get a plan of its own.
fn cut_up(rows: Expr, pieces: i64, fill: f64) -> Expr {
    let (last, mut shape) = (rows.rank() - 1, rows.shape());
    let count = shape[last];
    let length = if count.as_constant().is_some() { count.div_ceil(pieces) } else { count.div_floor(pieces) + 2 };
    shape.splice(last.., [pieces.into(), length]);
    rows.pad(last, 0, length * pieces - count, fill).reshape(&shape)
}
