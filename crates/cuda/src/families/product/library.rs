//! Products through cuBLASLt, with as much of the epilogue as it can do.

use sardonyx_compiler::{Group, Strided};
use sardonyx_ir::{Binary, DType, Dim, Graph, Op, Value};

use super::{Operand, Product, VECTOR_BYTES};
use crate::codegen::{Geometry, Writer, origins, stored_type};
use crate::lower::Lowering;
use crate::program::{Blas, Launch, Matrix, Pointer, Work};

/// The kernel that runs any other epilogue has these threads, and each finishes this many runs of columns.
const THREADS: usize = 256;
const RUNS: usize = 4;

/// With fewer results than this, a second kernel costs little.
const LARGE: i64 = 1 << 20;

/// `relu(alpha * product + beta * c + bias)`.
pub(super) struct Epilogue {
    alpha: f64,
    c: Option<(f64, Strided)>,
    bias: Option<Strided>,
    relu: bool,
}

impl Epilogue {
    const NONE: Self = Self { alpha: 1.0, c: None, bias: None, relu: false };

    /// The group's whole epilogue in cuBLASLt's terms, if it has that form.
    pub fn of(graph: &Graph, group: &Group, product: &Product) -> Option<Self> {
        let [stored] = group.stores[..] else { return None };
        let mut epilogue = Self::NONE;
        let mut sum = stored;
        if let Some((operand, bound)) = with_scalar(graph, Binary::Max, stored) {
            (epilogue.relu, sum) = ((bound == 0.0).then_some(true)?, operand);
        }
        let (mut pending, mut has_product) = (vec![sum], false);
        while let Some(term) = pending.pop() {
            let is_computed = |value: Value| group.members.contains(&graph.storage(value));
            if is_computed(term) && graph[graph.storage(term)].op == Op::Binary(Binary::Add) {
                pending.extend(&graph[graph.storage(term)].inputs);
                continue;
            }
            let scaled = with_scalar(graph, Binary::Mul, term).filter(|_| is_computed(term));
            let (term, factor) = scaled.unwrap_or((term, 1.0));
            let view = Strided::of(graph, term);
            let is_bias = view.is_one_row();
            // cuBLASLt leaves out a term whose factor is 0, and its NaNs with it.
            if factor == 0.0 {
                return None;
            } else if graph.storage(term) == product.value && !has_product {
                (epilogue.alpha, has_product) = (factor, true);
            } else if group.members.contains(&view.base) {
                return None;
            } else if is_bias && graph[term].columns() == product.n && factor == 1.0 && epilogue.bias.is_none() {
                epilogue.bias = Some(view).filter(|view| view.offset == Dim::ZERO).map(Some)?;
            } else if view.base == graph.storage(term) && epilogue.c.is_none() {
                epilogue.c = Some((factor, view));
            } else {
                return None;
            }
        }
        let is_plain = epilogue.bias.is_none() && !epilogue.relu;
        let has_extras = product.batch == Dim::ONE && graph[stored].dtype != DType::F64 && !product.widens(graph);
        // Its kernels for small or unaligned products round to a half type before they add anything.
        let rounds_once = || {
            let Product { m, n, ref a, ref b, .. } = *product;
            let distances = [n, a.view.offset, a.leading, b.view.offset, b.leading];
            !product.dtype.is_half()
                || epilogue.bias.is_none() && epilogue.c.is_none()
                || graph.sizes.at_most(LARGE, m * n) && product.are_aligned(graph, &distances)
        };
        let is_plain = is_plain && (epilogue.c.is_none() || !product.widens(graph));
        (has_product && (is_plain || has_extras) && rounds_once()).then_some(epilogue)
    }
}

/// The other operand and the number, if `value` is `op` of something and a number.
fn with_scalar(graph: &Graph, op: Binary, value: Value) -> Option<(Value, f64)> {
    let node = Some(&graph[graph.storage(value)]).filter(|node| node.op == Op::Binary(op))?;
    (0..2).find_map(|side| Some((node.inputs[side], graph.scalar(node.inputs[1 - side])?)))
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, product: &Product) {
    if let Some(epilogue) = Epilogue::of(lowering.graph, group, product) {
        let result = lowering.pointer(group.stores[0]);
        return launch(lowering, group, product, epilogue, result, product.widens(lowering.graph));
    }
    let (graph, summed) = (lowering.graph, product.dtype.widened());
    let count = graph[product.value].count();
    let sums = lowering.scratch(count * summed.bytes(1));
    let alone = Group { members: vec![product.value], ..group.clone() };
    launch(lowering, &alone, product, Epilogue::NONE, sums, summed != product.dtype);

    let mut writer = Writer::new(lowering, group);
    writer.include("product.cuh");
    let width = VECTOR_BYTES / summed.bytes(1);
    let lanes = if product.n.mod_floor(width) == Dim::ZERO { width } else { 1 };
    let body = format!(
        "finish_sums<{lanes}, {RUNS}, Index>({}, {}, {}, {});",
        writer.memory(&stored_type(summed), sums),
        writer.long(count),
        writer.long(product.n),
        writer.epilogue(product.value, lanes),
    );
    writer.launch("finish", Geometry::new(count.div_ceil(THREADS * RUNS * lanes), THREADS as u32), &body);
}

fn launch(lowering: &mut Lowering, group: &Group, product: &Product, epilogue: Epilogue, d: Pointer, widens: bool) {
    let Product { dtype, batch, m, n, k, .. } = *product;
    let [a, b] = [&product.a, &product.b].map(|&Operand { ref view, row_major, leading, batch_stride }| Matrix {
        pointer: lowering.start(view),
        row_major,
        leading,
        batch_stride,
    });
    let Epilogue { alpha, c, bias, relu } = epilogue;
    let c = c.map(|(beta, view)| (beta, lowering.start(&view)));
    let bias = bias.map(|view| lowering.start(&view));
    let tf32 = lowering.target.use_tf32 && dtype == DType::F32;
    let work = Work::Blas(Box::new(Blas { dtype, widens, tf32, batch, m, n, k, a, b, c, d, alpha, bias, relu }));
    let launch =
        Launch { work, origins: origins(lowering.graph, group), flops: product.flops(), operands: Some(dtype) };
    lowering.program.launches.push(launch);
}
