//! Spells FlexAttention out as its three stages, with the model's own subgraphs between them.

use sardonyx_ir::{DType, Expr, Result, bail, ensure};

use super::{Flattener, Site, Slots};
use crate::code::{Call, Slot};
use crate::node::Node;
use crate::node::Operator::One;
use crate::ops::shape::repeat;

impl<'m> Flattener<'m> {
    pub(super) fn flex_attention(&mut self, site: &Site<'m, '_>) -> Result<Slots> {
        let [query, key, value] = site.inputs[..] else { bail!(Model, "it must have three inputs") };
        let mut attributes = Vec::new();
        for (name, proto) in site.attributes.iter().filter(|(name, _)| !["score_mod", "prob_mod"].contains(name)) {
            attributes.push((name.to_string(), self.decoder.attribute(proto)?));
        }
        let scores = self.call(site, Call { attributes, ..One(scores).into() }, &[query, key]);
        let modified = self.modify(site, "score_mod", scores)?;
        let chances = self.call(site, One(|node| Ok(modified_input(node)?.softmax(3))).into(), &[modified, scores]);
        let modified = self.modify(site, "prob_mod", chances)?;
        Ok(vec![self.call(site, One(weigh_values).into(), &[modified, chances, value])])
    }

    /// The result of the subgraph `name` on `input`, or `input` itself if there is no such subgraph.
    fn modify(&mut self, site: &Site<'m, '_>, name: &str, input: Option<Slot>) -> Result<Option<Slot>> {
        if site.attributes.iter().all(|attribute| attribute.0 != name) {
            return Ok(input);
        }
        let results = self.graph(site.subgraph(name)?, site.scope.inner()?, &[input])?;
        ensure!(results.len() == 1, Model, "{name} has {} outputs, not 1", results.len());
        Ok(results[0])
    }
}

/// Keys or values with a head for each of those of `like`.
fn shared_heads<'g>(node: &Node<'g>, name: &str, x: Expr<'g>, like: Expr<'g>) -> Result<Expr<'g>> {
    let [_, heads, ..] = node.sizes_of::<4>(name, x)?;
    Ok(repeat(x, 1, node.divided("the number of query heads", like.dim(1), heads)?, 2).cast(like.dtype()))
}

fn scores<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let query = node.float_input(0)?.widen();
    let [.., size] = node.sizes_of::<4>("Q", query)?;
    let scale = node.attribute("scale", (node.sizes.fix(size) as f64).sqrt().recip())?;
    let products = query.matmul(shared_heads(node, "K", node.input(1)?, query)?.transposed());
    Ok((products * scale).cast(node.attribute::<DType>("softmax_precision", query.dtype())?))
}

/// The first input, which is a subgraph's result and must have the shape of the second, its argument.
fn modified_input<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    node.shaped("the subgraph's result", node.input(0)?, &node.input(1)?.shape())
}

fn weigh_values<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let (chances, value) = (modified_input(node)?.widen(), node.input(2)?);
    Ok(chances.matmul(shared_heads(node, "V", value, chances)?).cast(value.dtype()))
}
