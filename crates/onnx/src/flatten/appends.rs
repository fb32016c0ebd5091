//! Keeps a sequence that a loop only appends to out of the loop's plans.
//!
//! A plan knows the length of each sequence, so every trip would need a larger one. Instead each trip appends to an
//! empty sequence, the elements and shapes of what it added go onto two piles, and those are cut up after the loop.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Dim, Expr, Result, bail, ensure};

use super::order::reads;
use super::scope::domain;
use crate::node::{Item, Node};
use crate::ops::sequence::{of_one_type, sequence};
use crate::proto::{GraphProto, NodeProto};

/// The numbers of those of a Loop's `carried` values, the condition first, that `body` appends to and never reads.
pub(super) fn appended(body: &GraphProto, carried: usize) -> Vec<usize> {
    // A reader is a node, or `None` for an output of the body.
    let mut readers: FxHashMap<&str, Vec<Option<&NodeProto>>> = FxHashMap::default();
    let by_nodes = body.node.iter().flat_map(|node| reads(node).into_iter().map(move |name| (name, Some(node))));
    for (name, reader) in by_nodes.chain(body.output.iter().map(|output| (&output.name[..], None))) {
        readers.entry(name).or_default().push(reader);
    }
    let follow = |number: usize| {
        let (mut name, mut appends) = (&body.input.get(number + 1)?.name, false);
        // Taking each name's readers out ends the walk in a graph with a cycle.
        while let [Some(node)] = readers.remove(&name[..])?[..] {
            let at_the_end = node.input.get(2).is_none_or(String::is_empty);
            match (domain(&node.domain), &node.op_type[..]) {
                ("", "SequenceInsert") if at_the_end && node.input.first() == Some(name) => appends = true,
                ("", "Identity") => {}
                _ => return None,
            }
            name = node.output.first()?;
            if matches!(readers.get(&name[..])?[..], [None]) {
                return (appends && *name == body.output.get(number)?.name).then_some(number);
            }
        }
        None
    };
    (1..carried).filter_map(follow).collect()
}

/// The elements of a sequence's tensors, end to end.
pub(super) fn elements<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let parts: Vec<_> = sequence(node)?.into_iter().map(|x| x.reshape(&[x.count()])).collect();
    ensure!(!parts.is_empty(), Model, "nothing was appended to a sequence");
    Ok(node.builder.concat(&parts, 0))
}

/// For each of a sequence's tensors, its number of axes and then its sizes.
pub(super) fn shapes<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let described = sequence(node)?.into_iter().flat_map(|x| [vec![x.rank().into()], x.shape()].concat());
    Ok(node.builder.vector(&described.collect::<Vec<_>>()))
}

/// The sequence from before the loop, followed by the tensors that the piles of [`elements`] and [`shapes`] describe.
pub(super) fn extend<'g>(node: &Node<'g>) -> Result<Item<Expr<'g>>> {
    let mut tensors = sequence(node)?;
    let (Some(elements), Some(shapes)) = (node.optional(1), node.optional(2)) else { return of_one_type(tensors) };
    let (described, mut start) = (node.dims(shapes)?, Dim::ZERO);
    let mut rest = &described[..];
    while let Some(&rank) = rest.split_off_first() {
        // Only guessed values can disagree.
        let shape = rest.split_off(..node.sizes.fix(rank) as usize);
        let Some(shape) = shape.filter(|shape| node.sizes.at_most(start + Dim::product(shape), elements.dim(0))) else {
            bail!(Input, "the shapes of a sequence don't suit its elements")
        };
        tensors.push(elements.slice(0, start, Dim::product(shape)).reshape(shape));
        start = start + Dim::product(shape);
    }
    of_one_type(tensors)
}
