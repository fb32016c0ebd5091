//! Means and variances over the pixels of a value whose channels are last, as in global pools and group norms.
//!
//! One pass finds each channel's [`Op::Moments`] over pieces of its pixels. Both statistics follow from those, since
//! `Σ (x - m)² = Σ (x - mean)² + count (mean - m)²` within a piece.

use rustc_hash::FxHashSet;
use sardonyx_ir::{Binary, DType, Dim, Expr, Graph, Op, Value};

use super::MOST_SIZE;
use super::layout::Layout;
use crate::VECTOR_BYTES;

/// How many vectors of neighbouring channels one block takes.
pub const MOMENT_VECTORS: usize = 8;

/// Pixels are cut into pieces for about this many blocks, each with at least this many vectors.
const BLOCKS: i64 = 1024;
const LEAST_VECTORS: i64 = 2048;

/// A plain sum within these bounds is left to one generated kernel.
const FEW_PIXELS: i64 = 256;
const FEW_VARYING_PIXELS: i64 = 64;
const FEW_ELEMENTS: i64 = 1 << 21;

/// The sum of each row of `x`, or of its squared differences from `centre`, which is the same along a row.
#[derive(Clone, Copy)]
pub(super) struct Sum {
    pub x: Value,
    centre: Option<Value>,
}

impl Sum {
    pub fn of(graph: &Graph, value: Value) -> Option<Self> {
        let operands = |value: Value, op: Op| (graph[value].op == op).then(|| &graph[value].inputs[..]);
        let rows = operands(value, Op::Reduce(Binary::Add))?[0];
        let centred = || {
            let square =
                operands(graph.storage(rows), Op::Binary(Binary::Mul)).filter(|factors| factors[0] == factors[1])?;
            let &[x, centre] = operands(square[0], Op::Binary(Binary::Sub))? else { return None };
            let along_row =
                &crate::Strided::of(graph, centre).strides[row_start(&graph[x].shape, graph[rows].columns())?..];
            along_row.iter().all(|&stride| stride == Dim::ZERO).then_some(Self { x, centre: Some(centre) })
        };
        Some(centred().unwrap_or(Self { x: rows, centre: None }))
    }

    /// The values whose variance the graph takes.
    pub fn normalized(graph: &Graph) -> FxHashSet<Value> {
        let sums = graph.values().filter_map(|value| Self::of(graph, value));
        sums.filter(|sum| sum.centre.is_some()).map(|sum| graph.storage(sum.x)).collect()
    }

    /// The sums of rows of `columns`, given `x` as it is `stored`, if the pixels lie together before some channels.
    pub fn by_moments<'g>(
        self,
        stored: Expr<'g>,
        layout: &Layout,
        columns: Dim,
        is_normalized: bool,
        new: &[Expr<'g>],
    ) -> Option<Expr<'g>> {
        let (sizes, shape, cut) = (stored.builder.sizes(), stored.shape(), row_start(&layout.shape, columns)?);
        let Images { x, pixels, group, .. } = Images::of(stored, layout, cut)?;
        let counts = x.shape();
        let (batch, length, depth) = (sizes.usual(counts[0])?, sizes.usual(counts[1])?, counts[2].as_constant()?);
        let few = if counts[1].as_constant().is_some() { FEW_PIXELS } else { FEW_VARYING_PIXELS };
        let is_small = length <= few && batch.saturating_mul(length * depth) <= FEW_ELEMENTS;
        // A pool's windows would have to be stored.
        let is_windows = x.before_reshapes().node().op.is_view() || group != Dim::ONE;
        if (is_small || is_windows) && !is_normalized || !are_countable(x) {
            return None;
        }

        let vectors = x.dtype().bytes(depth as usize).div_ceil(VECTOR_BYTES);
        let (slabs, across) = (vectors.div_ceil(MOMENT_VECTORS) as i64, vectors.min(MOMENT_VECTORS) as i64);
        let pieces = Dim::from((BLOCKS / (batch * slabs)).min(length * across / LEAST_VECTORS).max(1));
        let moments = x.builder.add(Op::Moments, &[x], DType::F32, &[3.into(), counts[0], counts[2], pieces]);

        // Each plane has the layout's axes, with the pixels gone, and then the pieces.
        let mut reduced = shape.clone();
        pixels.iter().for_each(|&place| reduced[place] = Dim::ONE);
        let order = [super::layout::inverse(&layout.order), vec![shape.len()]].concat();
        let [count, sum, squares] = [0, 1, 2].map(|plane| {
            let plane = moments.slice(0, plane, 1).reshape(&[&reduced[..], &[pieces]].concat()).transpose(&order);
            plane.reshape(&[Dim::product(&plane.shape()[..cut]), Dim::product(&plane.shape()[cut..])])
        });
        let Some(centre) = self.centre.map(|centre| new[centre.0]) else { return Some(sum.sum(&[1])) };
        let centre = (row_start(&centre.shape(), columns)?..centre.rank()).fold(centre, |x, axis| x.slice(axis, 0, 1));
        let offset = sum / count.max(1.0) - centre.reshape(&[sum.dim(0), Dim::ONE]);
        Some((squares + count * offset * offset).sum(&[1]))
    }
}

/// A value whose summed pixels lie together before some channels.
pub(super) struct Images<'g> {
    /// As `[batch, pixels, channels]`, in the type that it was widened from.
    pub x: Expr<'g>,
    /// The places of the pixels' axes in the layout.
    pixels: Vec<usize>,
    /// How many channels are summed together, and whether they are neighbours.
    pub group: Dim,
    pub is_grouped: bool,
}

impl<'g> Images<'g> {
    /// For a float32 value as it is `stored`, if the axes of the layout's shape from `cut` on are summed.
    pub fn of(stored: Expr<'g>, layout: &Layout, cut: usize) -> Option<Self> {
        let shape = stored.shape();
        let wide: Vec<usize> = (0..shape.len()).filter(|&place| shape[place] != Dim::ONE).collect();
        let is_summed = |place: &usize| layout.order[*place] >= cut;
        let (images, rest) = wide.split_at(wide.iter().position(is_summed)?);
        let (pixels, channels) = rest.split_at(rest.iter().position(|place| !is_summed(place))?);
        let count = |places: &[usize]| places.iter().fold(Dim::ONE, |n, &place| n * shape[place]);
        (stored.dtype() == DType::F32).then(|| Self {
            x: before_widening(stored).reshape(&[images, pixels, channels].map(count)),
            pixels: pixels.to_vec(),
            group: count(&Vec::from_iter(channels.iter().copied().filter(is_summed))),
            is_grouped: channels.iter().map(is_summed).is_sorted(),
        })
    }
}

/// Whether the kernels can count the rows and the pixels of `[batch, pixels, channels]` in 32 bits.
pub(super) fn are_countable(x: Expr) -> bool {
    [x.dim(0) * x.dim(2), x.dim(1)].iter().all(|&count| x.builder.sizes().less(count, MOST_SIZE))
}

/// The first of the last axes that make a row of `columns`.
pub(super) fn row_start(shape: &[Dim], columns: Dim) -> Option<usize> {
    (0..shape.len()).find(|&cut| Dim::product(&shape[cut..]) == columns)
}

/// The same elements in the half type that they were cast from, if any.
fn before_widening(x: Expr) -> Expr {
    let source = x.before_reshapes();
    if source.node().op == Op::Cast && source.operand(0).dtype().is_half() { source.operand(0) } else { x }
}
