//! Constant folding: computes once, on the CPU, what no input affects.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use sardonyx_ir::{DType, Dim, Expr, Graph, Node, Op, Result, Tensor, Value};

/// A result may outgrow the constants that it is made from up to this many bytes.
const FREE_BYTES: i64 = 256;

/// The most elements of a step on the way to a folded result, beyond what its constants hold.
const FREE_WORK: i64 = 1 << 22;

type Recipe = Vec<(Op, Vec<Value>, DType, Vec<Dim>)>;

/// Folds constants and remembers the results, so that all plans of a session share one copy of each derived weight.
#[derive(Default)]
pub struct Folder(Mutex<Results>);

#[derive(Default)]
struct Results {
    known: FxHashMap<Recipe, Tensor>,
    /// Their bytes now, and when the unused ones were last dropped.
    bytes: usize,
    swept_bytes: usize,
}

impl Results {
    /// Results that no plan holds may take this much, beside as much again as those in use.
    const SPARE_BYTES: usize = 1 << 20;

    fn bytes(recipe: &Recipe, result: &Tensor) -> usize {
        size_of_val(&recipe[..]) + result.bytes().len()
    }

    fn remember(&mut self, recipe: Recipe, result: Tensor) -> Tensor {
        if self.bytes > 2 * self.swept_bytes + Self::SPARE_BYTES {
            self.known.retain(|_, result| !result.is_unique());
            self.swept_bytes = self.known.iter().map(|(recipe, result)| Self::bytes(recipe, result)).sum();
            self.bytes = self.swept_bytes;
        }
        self.bytes += Self::bytes(&recipe, &result);
        self.known.entry(recipe).or_insert(result).clone()
    }
}

/// For each value that no input affects and that is affordable to compute, the bytes of the constants that it is made
/// from. A broadcast that is too large by itself, such as a weight's scale, may still be an operand of one that is not.
pub(crate) fn constant_bytes(graph: &Graph) -> Vec<Option<i64>> {
    let is_affordable = |node: &Node, bytes: i64| {
        node.count().as_constant().is_some_and(|count| count <= bytes.saturating_mul(4).max(FREE_WORK))
    };
    let mut sources: Vec<Option<i64>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let from_inputs = node.inputs.iter().try_fold(0i64, |sum, input| Some(sum.saturating_add(sources[input.0]?)));
        let involved = || node.inputs.iter().map(|&input| &graph[input]).chain([node]);
        sources.push(match &node.op {
            _ if node.count().as_constant().is_none() => None,
            Op::Input(_) | Op::Sizes(_) | Op::Compact { .. } => None,
            Op::Constant(tensor) => Some(tensor.bytes().len() as i64),
            Op::Reindex(map) if map.iter().any(|axis| axis.offset.as_constant().is_none()) => None,
            op if op.is_view() => from_inputs.map(|bytes| bytes.min(graph.sizes.hint(node.bytes()))),
            _ => from_inputs.filter(|&bytes| involved().all(|node| is_affordable(node, bytes))),
        });
    }
    graph.nodes.iter().zip(sources).map(|(node, bytes)| bytes.filter(|&bytes| is_affordable(node, bytes))).collect()
}

/// Whether no input affects `x`, and [`Folder::settle`] can afford it.
pub(crate) fn is_constant(x: Expr) -> bool {
    let graph = x.builder.graph(&[x]);
    constant_bytes(&graph)[graph.outputs[0].0].is_some()
}

/// Whether `value` is a constant as it stands, or a view of one with no more elements.
pub(crate) fn is_stored_constant(graph: &Graph, value: Value) -> bool {
    let base = &graph[crate::Strided::of(graph, value).base];
    let counts = graph[value].count().as_constant().zip(base.count().as_constant());
    matches!(base.op, Op::Constant(_)) && counts.is_some_and(|(view, stored)| view <= stored)
}

impl Folder {
    /// The graph with constant nodes replaced by their results. A view stays a view, and a node whose result would be
    /// larger than its constants, such as a dequantized weight, is left to run.
    pub fn fold(&self, graph: &Graph) -> Result<Graph> {
        let sources = constant_bytes(graph);
        let shrinks = |node: &Node, sources: i64| graph.sizes.hint(node.bytes()) <= sources.max(FREE_BYTES);
        let mut needed = vec![false; graph.nodes.len()];
        let mut folded = needed.clone();
        graph.outputs.iter().for_each(|output| needed[output.0] = true);
        for value in graph.values().rev() {
            let node = &graph[value];
            let computes = !node.op.is_view() && !node.inputs.is_empty();
            if needed[value.0] && computes && sources[value.0].is_some_and(|sources| shrinks(node, sources)) {
                folded[value.0] = true;
            } else if needed[value.0] {
                node.inputs.iter().for_each(|input| needed[input.0] = true);
            }
        }
        graph.rewrite(|builder, value, _| {
            let result = || self.evaluate(&Graph::extract(&graph.nodes, &[value], graph.sizes.clone()));
            Ok(folded[value.0].then(result).transpose()?.map(|tensor| builder.constant(tensor)))
        })
    }

    /// `x`, which no input affects, as a row-major constant.
    pub(crate) fn settle<'g>(&self, x: Expr<'g>) -> Result<Expr<'g>> {
        Ok(x.builder.constant(self.evaluate(&x.builder.graph(&[x]))?))
    }

    /// The one output of a graph that no input affects.
    pub(crate) fn evaluate(&self, graph: &Graph) -> Result<Tensor> {
        let step = |node: &Node| (node.op.clone(), node.inputs.clone(), node.dtype, node.shape.clone());
        let recipe: Recipe = graph.nodes.iter().map(step).collect();
        // Held throughout, so that plans that are compiled at the same time work each weight out once.
        let mut results = self.0.lock();
        if let Some(known) = results.known.get(&recipe) {
            return Ok(known.clone());
        }
        let result = sardonyx_cpu::Plan::new(graph)?.run(&graph.sizes.hints(), &[])?.remove(0);
        Ok(results.remember(recipe, result))
    }
}

#[cfg(test)]
mod tests {
    use sardonyx_ir::Builder;

    use super::*;

    #[test]
    fn only_results_in_use_are_kept_for_good() {
        let folder = Folder::default();
        let fold = |addend: i32| {
            let builder = Builder::new(Default::default());
            folder.evaluate(&builder.graph(&[builder.iota(1024).cast(DType::F32) + f64::from(addend)])).unwrap()
        };
        let held = fold(1);
        (2..2000).for_each(|addend| drop(fold(addend)));
        assert!(folder.0.lock().known.len() < 300);
        assert_eq!(fold(1).bytes().as_ptr(), held.bytes().as_ptr());
    }
}
