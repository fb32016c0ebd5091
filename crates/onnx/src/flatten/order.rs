//! Puts nodes in an order that can be run, staying as close to the file's as it can.

use rustc_hash::{FxHashMap, FxHashSet};
use sardonyx_ir::{Result, bail};

use super::origin;
use crate::proto::{GraphProto, NodeProto};

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Unseen,
    Waiting,
    Placed,
}

pub(super) fn sort(nodes: &[NodeProto]) -> Result<Vec<&NodeProto>> {
    let outputs = nodes.iter().enumerate().flat_map(|(i, node)| node.output.iter().map(move |name| (&name[..], i)));
    let makers: FxHashMap<&str, usize> = outputs.filter(|(name, _)| !name.is_empty()).collect();
    let (mut marks, mut sorted) = (vec![Mark::Unseen; nodes.len()], Vec::with_capacity(nodes.len()));
    // Each node is visited twice: to ask for its operands, and to be placed once they are.
    let mut pending: Vec<(usize, bool)> = (0..nodes.len()).rev().map(|i| (i, false)).collect();
    while let Some((i, ready)) = pending.pop() {
        match marks[i] {
            Mark::Placed => {}
            Mark::Waiting if ready => {
                marks[i] = Mark::Placed;
                sorted.push(&nodes[i]);
            }
            Mark::Waiting => bail!(Model, "the graph has a cycle: {} depends on itself", origin(&nodes[i])),
            Mark::Unseen => {
                marks[i] = Mark::Waiting;
                pending.push((i, true));
                pending.extend(reads(&nodes[i]).iter().rev().filter_map(|name| Some((*makers.get(name)?, false))));
            }
        }
    }
    Ok(sorted)
}

/// The names that a node reads, itself or from inside its subgraphs.
fn reads(node: &NodeProto) -> Vec<&str> {
    let subgraphs = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
    node.input.iter().map(String::as_str).chain(subgraphs.flat_map(captures)).collect()
}

fn captures(graph: &GraphProto) -> Vec<&str> {
    let own: FxHashSet<&str> = (graph.input.iter().map(|input| &input.name))
        .chain(graph.initializer.iter().map(|tensor| &tensor.name))
        .chain(graph.sparse_initializer.iter().map(|tensor| &tensor.values.name))
        .chain(graph.node.iter().flat_map(|node| &node.output))
        .map(String::as_str)
        .collect();
    let read = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| &output.name[..]));
    read.filter(|name| !own.contains(name)).collect()
}
