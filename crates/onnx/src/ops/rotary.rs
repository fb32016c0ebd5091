//! Rotary position embedding, in the standard domain and in com.microsoft.

use sardonyx_ir::{DType, Dim, Expr, Result, ensure};

use super::attention::{by_head, join_heads};
use super::{MICROSOFT, Table};
use crate::node::Node;
use crate::node::Operator::One;

pub(super) const OPERATORS: Table = &[
    ("", "RotaryEmbedding", One(rotary_embedding)),
    (MICROSOFT, "MRotaryEmbedding", One(multimodal_rotary_embedding)),
    (MICROSOFT, "RotaryEmbedding", One(microsoft_rotary_embedding)),
];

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
    let ([x, mut positions, cos, sin], (heads, width)) = (node.inputs()?, microsoft_heads(node)?);
    if positions.rank() < 2 {
        positions = (node.single(positions)?.cast(DType::I64) + node.builder.iota(heads.dim(2))).unsqueeze(0);
    }
    rotate_like(node, x, heads, look_up([cos, sin], positions)?, width)
}

/// A token has a position in time, height and width, and each pair of columns turns by one of them.
fn multimodal_rotary_embedding<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let ([x, _, cos, sin], (heads, width)) = (node.inputs()?, microsoft_heads(node)?);
    let (batch, tokens, pairs) = (heads.dim(0), heads.dim(2), node.sizes.fix(width) / 2);
    let positions = node.shaped("position_ids", node.index_input(1)?, &[3.into(), batch, tokens])?;
    let sections: Vec<i64> = node.required_attribute("mrope_section")?;
    let fills =
        sections.len() == 3 && sections.iter().map(|&size| i128::from(size.max(0))).sum::<i128>() == pairs.into();
    let fills = fills && sections.iter().all(|&size| size >= 0);
    ensure!(fills, Model, "mrope_section is {sections:?}, but must be 3 counts that add up to {pairs}");
    let (pair, takes_turns) = (node.builder.iota(pairs), node.attribute("mrope_layout", false)?);
    let uses = |axis: usize| match takes_turns {
        true => (pair % 3.0).equal(axis as f64) & pair.less(3.0 * sections[axis] as f64),
        false => pair.at_least(sections[..axis].iter().sum::<i64>() as f64),
    };
    let on = |axis: usize| positions.slice(0, axis, 1).reshape(&[batch * tokens, Dim::ONE]);
    let places = uses(2).select(on(2), uses(1).select(on(1), on(0)));
    let angles = [cos, node.shaped("sin_cache", sin, &cos.shape())?]
        .map(|table| table.slice(1, 0, pairs).gather_elements(0, places).reshape(&[batch, tokens, pairs.into()]));
    rotate_like(node, x, heads, angles, width)
}

/// The input of an operator of com.microsoft by head, and how many columns of a head turn.
fn microsoft_heads<'g>(node: &Node<'g>) -> Result<(Expr<'g>, Dim)> {
    ensure!(node.attribute("scale", 1.0)? == 1.0, Unsupported, "a scale other than 1 is not supported");
    node.ignore(&["is_packed_batching"]);
    let [x, _, cos] = node.inputs()?;
    ensure!(x.rank() >= 3 && cos.rank() == 2, Input, "the input must have 3 or 4 axes, and cos_cache 2");
    let count =
        given(node, "num_heads")?.or_else(|| node.sizes.fix(x.dim(2)).checked_div(2 * node.sizes.fix(cos.dim(1))));
    let width = given(node, "rotary_embedding_dim")?.map_or(cos.dim(1) * 2, Dim::from);
    Ok((by_head(node, "the input", x, count)?, width))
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

/// [`Expr::rotate`] on the first `width` columns, which the cosines and sines must be enough for.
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
    Ok(x.rotate(angles.map(|table| table.slice(2, 0, pairs)), interleaved))
}
