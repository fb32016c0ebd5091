//! Rotary position embedding, in the standard domain and in com.microsoft.

use sardonyx_ir::{DType, Dim, Expr, Result, ensure};

use super::attention::{by_head, join_heads};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table =
    &[("", "RotaryEmbedding", One(rotary_embedding)), (MICROSOFT, "RotaryEmbedding", One(microsoft_rotary_embedding))];

fn rotary_embedding<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let [x, cos, sin] = node.inputs()?;
    let heads = by_head(node, "X", x, node.optional_attribute("num_heads")?)?;
    let angles = match node.optional(3) {
        Some(positions) => look_up([cos, sin], positions)?,
        None => [cos, sin],
    };
    let width = given(node, "rotary_embedding_dim")?;
    rotate_like(node, x, heads, angles, width.map_or(heads.dim(3), Dim::from))
}

fn microsoft_rotary_embedding<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    ensure!(node.attribute("scale", 1.0)? == 1.0, Unsupported, "a scale other than 1 is not supported");
    node.ignore(&["is_packed_batching"]);
    let [x, mut positions, cos, sin] = node.inputs()?;
    ensure!(x.rank() >= 3 && cos.rank() == 2, Input, "the input must have 3 or 4 axes, and cos_cache 2");
    let count =
        given(node, "num_heads")?.or_else(|| node.sizes.fix(x.dim(2)).checked_div(2 * node.sizes.fix(cos.dim(1))));
    let heads = by_head(node, "the input", x, count)?;
    if positions.rank() < 2 {
        positions = (node.single(positions)?.cast(DType::I64) + node.builder.iota(heads.dim(2))).unsqueeze(0);
    }
    let width = given(node, "rotary_embedding_dim")?.map_or(cos.dim(1) * 2, Dim::from);
    rotate_like(node, x, heads, look_up([cos, sin], positions)?, width)
}

/// An attribute for which 0 stands for none.
fn given(node: &Node, name: &str) -> Result<Option<i64>> {
    Ok(node.optional_attribute(name)?.filter(|&value| value != 0))
}

/// Rotates the first `width` columns of `heads`, which is `x` by head, and gives the result the shape of `x`.
fn rotate_like<'g>(
    node: &Node<'g>,
    x: Expr<'g>,
    heads: Expr<'g>,
    angles: [Expr<'g>; 2],
    width: Dim,
) -> Result<Expr<'g>> {
    let rotated = rotate(node, heads, angles, width, node.attribute("interleaved", false)?)?;
    Ok(if x.rank() == 3 { join_heads(rotated.swap_axes(1, 2)) } else { rotated })
}

/// The cosines and sines of `positions`, from tables with a row for each position.
pub(super) fn look_up<'g>(tables: [Expr<'g>; 2], positions: Expr<'g>) -> Result<[Expr<'g>; 2]> {
    ensure!(tables.iter().all(|table| table.rank() == 2), Input, "cos_cache and sin_cache must have 2 axes");
    Ok(tables.map(|table| table.take(0, positions)))
}

/// Turns pairs among the first `width` columns of `[batch, heads, length, size]`. The cosines and sines are
/// `[batch, length, width / 2]`. A pair is two neighbours if `interleaved`, and else lies `width / 2` apart.
pub(super) fn rotate<'g>(
    node: &Node<'g>,
    x: Expr<'g>,
    angles: [Expr<'g>; 2],
    width: Dim,
    interleaved: bool,
) -> Result<Expr<'g>> {
    let (sizes, pairs) = (node.sizes, width.div_floor(2));
    let (rotated, size) = (sizes.hint(width), sizes.hint(x.dim(3)));
    let fits = sizes.divisible(width, 2) && sizes.at_most(0, width) && sizes.at_most(width, x.dim(3));
    ensure!(fits, Input, "{rotated} of a head's {size} columns can't be rotated in pairs");
    let suits = |table: &Expr| table.rank() == 3 && sizes.at_most(pairs, table.dim(2));
    ensure!(angles.iter().all(suits), Input, "each position needs {} cosines and sines", rotated / 2);

    let (axis, two) = (3 + usize::from(interleaved), Dim::from(2));
    let mut paired = [&x.shape()[..3], &[pairs]].concat();
    paired.insert(axis, two);
    let [cos, sin] = angles.map(|table| table.slice(2, 0, pairs).unsqueeze(1).unsqueeze(axis).broadcast_to(&paired));
    let own = x.slice(3, 0, width).reshape(&paired);
    let (straight, crossed) = (own.widen() * cos.widen(), own.slice_by(axis, 1, 2, -1).widen() * sin.widen());
    let turned = straight + node.builder.coordinate(&paired, axis).less(1.0).select(-crossed, crossed);
    let turned = turned.cast(x.dtype()).reshape(&[&paired[..3], &[width]].concat());
    Ok(node.builder.concat(&[turned, x.slice(3, width, x.dim(3) - width)], 3))
}
