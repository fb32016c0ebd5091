//! Rewrites of matrix products: fewer, larger ones, with weights laid out as the kernels read them.

use rustc_hash::FxHashMap;
use sardonyx_ir::{Binary, Dim, Expr, Graph, Node, Op, Result, Sizes, Value};

use crate::fold::constant_bytes;
use crate::{Folder, VECTOR_BYTES};

/// Whether a product is better spelled out as sums: tiles take no integers, and would be empty but for one column.
/// Spelled out, a half type's sum would be rounded before its bias is added.
pub(crate) fn is_for_sums(node: &Node) -> bool {
    node.op == Op::MatMul && (!node.dtype.is_float() || node.columns() == Dim::ONE && !node.dtype.is_half())
}

/// Up to this many rows, a product is a stream of weights, which the smallest tiles read fastest.
pub const FEW_ROWS: usize = 16;
const LARGE_WEIGHT_BYTES: usize = 4 << 20;

/// Whether a product has few rows, and weights large enough to be worth a plan of their own for those.
pub fn is_stream_of_weights(sizes: &Sizes, rows: Dim, weight_bytes: usize) -> bool {
    weight_bytes >= LARGE_WEIGHT_BYTES && sizes.at_most(rows, FEW_ROWS)
}

/// Turns a batch of products by one matrix into a single product with more rows.
pub(crate) fn flatten_batches(graph: &Graph) -> Result<Graph> {
    graph.rewrite(|_, value, new| {
        let node = &graph[value];
        if node.op != Op::MatMul || node.shape.len() == 2 {
            return Ok(None);
        }
        let (a, b, batch) = (new[node.inputs[0].0], new[node.inputs[1].0], node.shape.len() - 2);
        let shared = (0..batch).all(|axis| b.dim(axis) == Dim::ONE || b.repeats_along(axis));
        Ok(shared.then(|| {
            let matrix = (0..batch).fold(b, |b, _| b.slice(0, 0, 1).squeeze(0));
            a.reshape(&[Dim::product(&node.shape[..=batch]), a.dim(batch + 1)]).matmul(matrix).reshape(&node.shape)
        }))
    })
}

/// A product by a constant matrix, and the constant bias that is added to it if nothing else reads it.
struct Sibling {
    weights: Value,
    bias: Option<Value>,
    result: Value,
}

/// Joins products of one input by several constant matrices, with their biases, into one product. Each becomes a slice.
pub(crate) fn merge_siblings(graph: &Graph, folder: &Folder) -> Result<Graph> {
    let (constant, readers) = (constant_bytes(graph), graph.readers());
    let sole_reader = |value: Value| match readers[value.0][..] {
        [reader] if !graph.outputs.contains(&value) => Some(reader),
        _ => None,
    };
    let biased = |product: Value| {
        let mut last = product;
        while sole_reader(last).is_some_and(|reader| graph.is_reshape(reader)) {
            last = sole_reader(last)?;
        }
        let sum = sole_reader(last).filter(|&sum| graph[sum].op == Op::Binary(Binary::Add))?;
        let other = *graph[sum].inputs.iter().find(|&&input| input != last)?;
        let bias = crate::Strided::of(graph, other);
        let (along_row, across_rows) = bias.strides.split_last()?;
        let columns = graph[product].columns();
        let whole_row =
            graph[sum].columns() == columns && graph[bias.base].count() == columns && *along_row == Dim::ONE;
        let is_bias = whole_row && across_rows.iter().all(|&stride| stride == Dim::ZERO);
        (is_bias && constant[bias.base.0].is_some()).then_some((bias.base, sum))
    };

    let mut families: FxHashMap<Value, Vec<Sibling>> = FxHashMap::default();
    for value in graph.values().filter(|&value| graph[value].op == Op::MatMul && graph[value].shape.len() == 2) {
        let (input, weights) = (graph[value].inputs[0], graph[value].inputs[1]);
        // Sixteen-byte columns keep every slice aligned.
        let aligned = graph[weights].columns().as_constant().is_some_and(|columns| columns % 8 == 0);
        if aligned && is_stored_constant(graph, weights) {
            let (bias, result) = biased(value).map_or((None, value), |(bias, sum)| (Some(bias), sum));
            families.entry(input).or_default().push(Sibling { weights, bias, result });
        }
    }
    families.retain(|_, siblings| siblings.len() > 1);
    let family_of: FxHashMap<Value, Value> =
        families.iter().flat_map(|(&input, siblings)| siblings.iter().map(move |one| (one.result, input))).collect();

    graph.rewrite(|builder, value, new| {
        let Some(input) = family_of.get(&value) else { return Ok(None) };
        let (siblings, dtype) = (&families[input], graph[value].dtype);
        let columns = |one: &Sibling| graph[one.weights].columns();
        // A later sibling's constants have no new form yet.
        let weights: Vec<Expr> = siblings.iter().map(|one| builder.import(graph, one.weights).transposed()).collect();
        let mut merged = new[input.0].matmul(builder.concat(&weights, 0).transposed());
        if siblings.iter().any(|one| one.bias.is_some()) {
            let bias = |one: &Sibling| match one.bias {
                Some(bias) => builder.import(graph, bias).reshape(&[columns(one)]),
                None => builder.full(dtype, &[columns(one)], -0.0),
            };
            let biases = builder.concat(&siblings.iter().map(bias).collect::<Vec<_>>(), 0);
            merged = merged + builder.constant(folder.evaluate(&builder.graph(&[biases]))?);
        }
        let start =
            siblings.iter().take_while(|one| one.result != value).fold(Dim::ZERO, |sum, one| sum + columns(one));
        let own = siblings.iter().find(|one| one.result == value).map_or(Dim::ZERO, columns);
        Ok(Some(merged.slice(1, start, own).reshape(&graph[value].shape)))
    })
}

/// Whether `value` is a constant as it stands, or a view of one with no more elements.
pub(crate) fn is_stored_constant(graph: &Graph, value: Value) -> bool {
    let base = &graph[crate::Strided::of(graph, value).base];
    let counts = graph[value].count().as_constant().zip(base.count().as_constant());
    matches!(base.op, Op::Constant(_)) && counts.is_some_and(|(view, stored)| view <= stored)
}

/// Stores each constant right-hand matrix as `[n, k]`, so that both operands run along the summed axis. Zeros fill
/// that axis up to whole vectors, which the tiled kernels need.
pub(crate) fn pack_weights(graph: &Graph, folder: &Folder) -> Result<Graph> {
    let graph = &folder.fold(graph)?;
    let readers = graph.readers();
    graph.rewrite(|builder, value, new| {
        let node = &graph[value];
        // Its other readers get the packed form too, so that a tied embedding is stored once.
        let multiplies = |&reader: &Value| graph[reader].op == Op::MatMul && graph[reader].inputs[1] == value;
        // That holds in a plan without the product too, which only looks up rows of the transpose.
        let is_table = |reader: &Value| {
            let looks_up = |&user: &Value| graph[user].op == Op::Gather { axis: 0 } && graph[user].inputs[0] == *reader;
            readers[reader.0].iter().any(looks_up)
                && crate::Strided::of(graph, *reader).strides == [Dim::ONE, node.shape[1]]
        };
        if let (Op::Constant(tensor), 2) = (&node.op, node.shape.len())
            && readers[value.0].iter().any(|reader| multiplies(reader) || is_table(reader))
        {
            let packed = builder.graph(&[builder.constant(tensor.0.clone()).transposed()]);
            return Ok(Some(builder.constant(folder.evaluate(&packed)?).transposed()));
        }
        if node.op != Op::MatMul || node.shape.len() != 2 || !is_stored_constant(graph, node.inputs[1]) {
            return Ok(None);
        }
        let (mut input, mut weights) = (new[node.inputs[0].0], new[node.inputs[1].0].transposed());
        if input.dim(0) != Dim::ONE {
            let spare = (-input.dim(1)).mod_floor(VECTOR_BYTES / node.dtype.bytes(1));
            [input, weights] = [input, weights].map(|operand| operand.pad(1, 0, spare, 0.0));
        }
        let packed = builder.graph(&[weights]);
        if matches!(packed[packed.storage(packed.outputs[0])].op, Op::Constant(_)) {
            return Ok(None);
        }
        Ok(Some(input.matmul(builder.constant(folder.evaluate(&packed)?).transposed())))
    })
}
