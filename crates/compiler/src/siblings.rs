//! Joins the products of one input by several constant matrices, such as a layer's query, key and value, into one
//! product. Each becomes a slice of it.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Binary, DType, Dim, Expr, Graph, Op, Result, Value};

use crate::fold::{constant_bytes, is_stored_constant};
use crate::{Folder, Strided};

/// Columns in multiples of this keep every slice aligned.
const ALIGNED_COLUMNS: i64 = 8;

/// Products of bytes are joined only while each is mostly its launch: with at most so many rows, and this many of them.
const MOST_BYTE_ROWS: i64 = 512;
const LEAST_BYTE_PRODUCTS: usize = 3;

/// A product of floats, or a convolution of bytes with no spatial axes, by a constant matrix.
struct Sibling {
    product: Value,
    /// A constant that is added to each row.
    bias: Option<Value>,
    /// The product, or its sum with the bias.
    result: Value,
}

pub(crate) fn merge(graph: &Graph, folder: &Folder) -> Result<Graph> {
    let families = families(graph);
    let places: FxHashMap<Value, (&[Sibling], usize)> = families
        .iter()
        .flat_map(|family| family.iter().enumerate().map(move |(number, one)| (one.result, (&family[..], number))))
        .collect();
    let columns = |one: &Sibling| graph[one.product].columns();
    graph.rewrite(|builder, value, new| {
        let Some(&(family, number)) = places.get(&value) else { return Ok(None) };
        let product = &graph[family[number].product];
        // A later sibling's constants have no new form yet.
        let weights = family.iter().map(|one| builder.import(graph, graph[one.product].inputs[1]));
        let input = new[product.inputs[0].0];
        let mut merged = match &product.op {
            Op::Conv(conv) => conv.clone().apply(input, builder.concat(&weights.collect::<Vec<_>>(), 0)),
            _ => input.matmul(builder.concat(&weights.map(Expr::transposed).collect::<Vec<_>>(), 0).transposed()),
        };
        if family.iter().any(|one| one.bias.is_some()) {
            let bias = |one: &Sibling| match one.bias {
                Some(bias) => builder.import(graph, bias).reshape(&[columns(one)]),
                None => builder.full(product.dtype, &[columns(one)], -0.0),
            };
            merged = merged + folder.settle(builder.concat(&family.iter().map(bias).collect::<Vec<_>>(), 0))?;
        }
        let start = family[..number].iter().fold(Dim::ZERO, |start, one| start + columns(one));
        Ok(Some(merged.slice(1, start, product.columns()).reshape(&graph[value].shape)))
    })
}

/// The sets of products that are worth joining.
fn families(graph: &Graph) -> Vec<Vec<Sibling>> {
    let (constant, readers) = (constant_bytes(graph), graph.readers());
    let mut by_input: FxHashMap<Value, Vec<Sibling>> = FxHashMap::default();
    for product in graph.values().filter(|&value| is_candidate(graph, value)) {
        let biased = bias_of(graph, &readers, product).filter(|(bias, _)| constant[bias.0].is_some());
        let (bias, result) = biased.map_or((None, product), |(bias, sum)| (Some(bias), sum));
        by_input.entry(graph[product].inputs[0]).or_default().push(Sibling { product, bias, result });
    }
    by_input.retain(|&input, family| match graph[input].dtype.is_float() {
        true => family.len() > 1,
        false => family.len() >= LEAST_BYTE_PRODUCTS && graph.sizes.at_most(graph[input].shape[0], MOST_BYTE_ROWS),
    });
    by_input.into_values().collect()
}

fn is_candidate(graph: &Graph, product: Value) -> bool {
    let node = &graph[product];
    let is_aligned = || node.columns().as_constant().is_some_and(|columns| columns % ALIGNED_COLUMNS == 0);
    match (&node.op, node.shape.len()) {
        (Op::MatMul, 2) => node.dtype.is_float() && is_aligned() && is_stored_constant(graph, node.inputs[1]),
        (Op::Conv(_), 2) => node.dtype == DType::I32 && matches!(graph[node.inputs[1]].op, Op::Constant(_)),
        _ => false,
    }
}

/// The vector that is added to each row of a product of floats, and that sum, if nothing else reads the product.
fn bias_of(graph: &Graph, readers: &[Vec<Value>], product: Value) -> Option<(Value, Value)> {
    let sole_reader = |value: Value| match readers[value.0][..] {
        [reader] if !graph.outputs.contains(&value) => Some(reader),
        _ => None,
    };
    let mut last = Some(product).filter(|&product| graph[product].dtype.is_float())?;
    while let Some(reshaped) = sole_reader(last).filter(|&reader| graph.is_reshape(reader)) {
        last = reshaped;
    }
    let sum = sole_reader(last).filter(|&sum| graph[sum].op == Op::Binary(Binary::Add))?;
    let bias = Strided::of(graph, *graph[sum].inputs.iter().find(|&&input| input != last)?);
    let is_whole_row = [graph[sum].columns(), graph[bias.base].count()] == [graph[product].columns(); 2];
    (is_whole_row && bias.is_one_row()).then_some((bias.base, sum))
}
