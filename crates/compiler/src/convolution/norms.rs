//! Group and instance norms of images that are small enough to wait in shared memory for their statistics, which then take
//! one kernel. It goes through an image in *slabs*: all pixels of some whole groups of channels.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Binary, DType, Dim, Expr, Graph, Op, Result, Unary, Value};

use super::layout::Layout;
use super::moments::{Images, are_countable, row_start};
use crate::VECTOR_BYTES;
use crate::pattern::{Pattern, any, scalar};

/// The most blocks that share a slab on Hopper, and the most bytes of it for each.
pub const SLAB_BLOCKS: usize = 8;
const MOST_BLOCK_BYTES: i64 = 96 << 10;

/// The least bytes of a pixel in a slab, unless it has no more, and the most vectors.
const LEAST_SLAB_BYTES: usize = 64;
const MOST_SLAB_VECTORS: usize = 32;

/// The least that the cache reads or writes.
const SECTOR_BYTES: usize = 32;

/// The channels of a slab, which are whole groups and whole vectors, and whole sectors if they can be.
pub fn slab(dtype: DType, channels: usize, group: usize) -> Option<usize> {
    let lanes = VECTOR_BYTES / dtype.bytes(1);
    let suits = |&width: &usize| {
        let is_wide = dtype.bytes(width) >= LEAST_SLAB_BYTES || width == channels;
        is_wide && width.is_multiple_of(group) && channels.is_multiple_of(width)
    };
    let widths = (1..=MOST_SLAB_VECTORS).map(|vectors| vectors * lanes).filter(suits);
    widths.min_by_key(|&width| (!dtype.bytes(width).is_multiple_of(SECTOR_BYTES), width))
}

/// `x` less the mean of each row of `columns`, over the root of the row's variance and `epsilon`.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub x: Value,
    columns: Dim,
    epsilon: f64,
}

impl Norm {
    /// Those of the graph, by their results.
    pub fn all(graph: &Graph) -> Result<FxHashMap<Value, Self>> {
        let mut norms = FxHashMap::default();
        graph.rewrite(|_, value, new| {
            let node = &graph[value];
            if node.op == Op::Binary(Binary::Mul) {
                let operands = node.operands(new);
                let found = |side: usize| {
                    let centred = Some(&graph[node.inputs[side]]).filter(|node| node.op == Op::Binary(Binary::Sub))?;
                    let (columns, epsilon) = spelled(operands[side], operands[1 - side])?;
                    Some((value, Self { x: centred.inputs[0], columns, epsilon }))
                };
                norms.extend(found(0).or_else(|| found(1)));
            }
            Ok(None)
        })?;
        Ok(norms)
    }

    /// The result in the same layout, given `x` as it is `stored`, if one kernel suits it.
    pub fn at_once<'g>(self, stored: Expr<'g>, layout: &Layout, has_clusters: bool) -> Option<Expr<'g>> {
        let Images { x, group, is_grouped, .. } = Images::of(stored, layout, row_start(&layout.shape, self.columns)?)?;
        let (builder, group) = (x.builder, group.as_constant().filter(|_| is_grouped)? as usize);
        let width = slab(x.dtype(), x.dim(2).as_constant()? as usize, group)?;
        let most = MOST_BLOCK_BYTES * if has_clusters { SLAB_BLOCKS as i64 } else { 1 };
        let is_small = builder.sizes().usual(x.dim(1))? <= most / x.dtype().bytes(width) as i64;
        (is_small && are_countable(x)).then(|| {
            let epsilon = builder.full(DType::F32, &[], self.epsilon);
            builder.add(Op::Standardize { group }, &[x, epsilon], DType::F32, &x.shape()).reshape(&stored.shape())
        })
    }
}

/// The length of the rows and the epsilon, if these are the two factors of a norm. Equal nodes are one value, so it is
/// enough to spell the norm again.
fn spelled<'g>(centred: Expr<'g>, factor: Expr<'g>) -> Option<(Dim, f64)> {
    let x = (any("x") - Pattern::Any).find(centred)?["x"];
    let inverse = Pattern::Number(1.0) / (Pattern::Any + scalar("epsilon")).unary(Unary::Sqrt);
    let epsilon = inverse.find(factor.before_views())?.number("epsilon")?;
    let is_summed = |&axis: &usize| factor.repeats_along(axis);
    let axes = Vec::from_iter(x.rank() - (1..x.rank()).rev().take_while(is_summed).count()..x.rank());
    let again = ((centred * centred).mean(&axes) + epsilon).sqrt().reciprocal().broadcast_to(&x.shape());
    let is_same = (x - x.mean(&axes)).value == centred.value && again.value == factor.value;
    is_same.then_some((Dim::product(&x.shape()[*axes.first()?..]), epsilon))
}
