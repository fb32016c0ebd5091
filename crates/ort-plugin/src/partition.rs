//! Groups the supported nodes of a graph into as few parts as possible that can each run in one go.

use std::collections::{HashMap, HashSet};

pub struct Node {
    pub supported: bool,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
}

/// The positions of each part's nodes, for nodes in topological order.
///
/// A node's part is the most times that a path to it leaves the supported nodes. So no path leaves a part and returns.
pub fn parts(nodes: &[Node]) -> Vec<Vec<usize>> {
    let mut producers: HashMap<&str, (usize, bool)> = HashMap::new();
    let mut parts: Vec<Vec<usize>> = Vec::new();
    for (position, node) in nodes.iter().enumerate() {
        let sources = node.inputs.iter().filter_map(|name| producers.get(name.as_str()));
        let part =
            sources.map(|&(part, supported)| part + usize::from(supported && !node.supported)).max().unwrap_or(0);
        producers.extend(node.outputs.iter().map(|name| (name.as_str(), (part, node.supported))));
        if node.supported {
            parts.resize(parts.len().max(part + 1), Vec::new());
            parts[part].push(position);
        }
    }
    parts
}

/// Whether the nodes form one part, and that part makes each of the graph's `outputs`.
pub fn is_whole(nodes: &[Node], outputs: &[String]) -> bool {
    let made: HashSet<_> = nodes.iter().flat_map(|node| &node.outputs).collect();
    nodes.iter().all(|node| node.supported) && outputs.iter().all(|name| made.contains(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each node is its inputs, `>` and its output, with `!` in front if it is unsupported.
    fn parts_of(graph: &str) -> Vec<Vec<usize>> {
        let node = |text: &str| {
            let (inputs, output) = text.trim_start_matches('!').split_once('>').unwrap();
            let inputs = inputs.chars().map(String::from).collect();
            Node { supported: !text.starts_with('!'), inputs, outputs: vec![output.into()] }
        };
        parts(&graph.split(' ').map(node).collect::<Vec<_>>())
    }

    #[test]
    fn only_a_path_that_leaves_and_returns_splits() {
        assert_eq!(parts_of("x>a a>b"), [[0, 1]]);
        assert_eq!(parts_of("x>a !x>b ab>c !c>d"), [[0, 2]]);
        assert_eq!(parts_of("x>a !a>b !b>c a>d cd>e"), [vec![0, 3], vec![4]]);
        assert!(parts_of("!x>a").is_empty());
    }
}
