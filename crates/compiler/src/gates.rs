//! Computes the two halves of a gated product apart, so that the gate becomes the epilogue of the second. That spares a
//! kernel which reads both back from memory.

use std::iter::successors;

use sardonyx_ir::{Binary, Dim, Graph, Op, Result, Value};

use crate::Strided;

/// With fewer rows, a second product costs more to start than that kernel does to run.
const MANY_ROWS: i64 = 512;

/// How many steps of an activation are followed.
const MOST_STEPS: usize = 32;

pub(crate) fn split_halves(graph: &Graph) -> Result<Graph> {
    let readers = graph.readers();
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        let Op::Reindex(map) = &node.op else { return Ok(None) };
        let Some(steps) = gated_product(graph, &readers, node.inputs[0]) else { return Ok(None) };
        let (product, whole, count) = (&graph[steps[0]], new[node.inputs[0].0], node.columns());
        let is_half = |start: &Dim| count * 2 == product.columns() && [Dim::ZERO, count].contains(start);
        let Some(start) = map.last().map(|axis| axis.offset).filter(is_half) else { return Ok(None) };
        let half = |x: Value| new[x.0].slice(graph[x].shape.len() - 1, start, count);
        let is_slice =
            half(node.inputs[0]).value == builder.add(node.op.clone(), &[whole], node.dtype, &node.shape).value;
        if !is_slice || std::env::var("SX_NOGATE").is_ok() || graph.sizes.at_most(product.shape[0], MANY_ROWS) {
            return Ok(None);
        }
        let sums = new[product.inputs[0].0].matmul(half(product.inputs[1]));
        Ok(Some(steps.windows(2).fold(sums, |so_far, pair| {
            match graph[pair[1]].inputs.iter().find(|&&input| input != pair[0]) {
                Some(&bias) => so_far + half(bias),
                None => so_far.reshape(&half(pair[1]).shape()),
            }
        })))
    })
}

/// The product and the steps after it that give `whole`, if they serve only its two views, which then meet again.
fn gated_product(graph: &Graph, readers: &[Vec<Value>], whole: Value) -> Option<Vec<Value>> {
    let [first, second] = readers[whole.0][..] else { return None };
    let mut steps: Vec<Value> = successors(Some(whole), |&step| source(graph, step)).take(MOST_STEPS).collect();
    let is_private = steps[1..].iter().all(|step| readers[step.0].len() == 1)
        && !steps.iter().any(|step| graph.outputs.contains(step));
    steps.reverse();
    (is_private && graph[steps[0]].op == Op::MatMul && graph[steps[0]].shape.len() == 2).then_some(())?;
    let [after_first, after_second] = [first, second].map(|half| activations(graph, readers, half));
    let are_views = graph[first].op.is_view() && graph[second].op.is_view();
    (are_views && after_first.iter().any(|step| after_second.contains(step))).then_some(steps)
}

/// The value with the same rows that `value` reshapes, or adds a bias to.
fn source(graph: &Graph, value: Value) -> Option<Value> {
    let node = &graph[value];
    let is_bias = |term: Value| Strided::of(graph, term).repeats(&node.shape);
    match (&node.op, &node.inputs[..]) {
        (Op::Binary(Binary::Add), &[a, b]) if a != b => {
            [(a, b), (b, a)].into_iter().find(|pair| is_bias(pair.1)).map(|pair| pair.0)
        }
        (_, &[x]) if graph.is_reshape(value) && graph[x].columns() == node.columns() => Some(x),
        _ => None,
    }
}

/// The first values that follow from `start` element by element.
fn activations(graph: &Graph, readers: &[Vec<Value>], start: Value) -> Vec<Value> {
    let (mut found, mut next) = (vec![start], 0);
    while next < found.len().min(MOST_STEPS) {
        let follows = |reader: &&Value| graph[**reader].op.is_elementwise() || graph.is_reshape(**reader);
        let steps: Vec<Value> = readers[found[next].0]
            .iter()
            .filter(follows)
            .filter(|step| !found.contains(step))
            .take(MOST_STEPS)
            .copied()
            .collect();
        found.extend(steps);
        next += 1;
    }
    found
}
