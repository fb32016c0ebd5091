//! Small products whose sizes vary, through `kernels/product_small.cuh`. For each new size cuBLASLt would take longer
//! to choose a kernel than to run it, and milliseconds to load one that it has not used yet.

use sardonyx_ir::{DType, Dim, Graph};

use super::{Operand, Product};
use crate::codegen::{Geometry, Writer};

/// Of a block's square of results, and the elements of k that it takes at a time.
const SIDE: usize = 16;
const DEPTH: usize = 128;

/// The most squares, counted once for each stage of k: some microseconds of work.
const MOST_STAGES: i64 = 4096;

fn squares(product: &Product) -> Dim {
    product.batch * product.m.div_ceil(SIDE) * product.n.div_ceil(SIDE)
}

pub(super) fn suits(graph: &Graph, product: &Product) -> bool {
    let &Product { m, n, k, dtype, .. } = product;
    // The products of quantized attention are to keep up with a fused kernel, which takes tensor cores.
    let most = if product.widens(graph) { MOST_STAGES / 16 } else { MOST_STAGES };
    matches!(dtype, DType::F16 | DType::BF16 | DType::F32)
        && [m, n, k].iter().any(|size| size.as_constant().is_none())
        && graph.sizes.at_most(squares(product) * k.div_ceil(DEPTH), most)
}

pub(super) fn launch(mut writer: Writer, product: &Product) {
    let prelude = product.prelude(&mut writer, "product_small.cuh", 1);
    let mut operand = |operand: &Operand, is_dense: bool, lines: Dim| {
        let (element, data, lines) = (product.element(), writer.operand(&operand.view), writer.int(lines));
        let [leading, batch_stride] = [operand.leading, operand.batch_stride].map(|size| writer.long(size));
        format!("SmallOperand<{element}, {is_dense}>{{{data}, {leading}, {batch_stride}, {lines}}}")
    };
    let a = operand(&product.a, product.a.row_major, product.m);
    let b = operand(&product.b, !product.b.row_major, product.n);
    let body = format!(
        "{prelude}static_assert(small_side == {SIDE} && small_depth == {DEPTH});\n\
         small_product({a}, {b}, {}, epilogue);",
        writer.int(product.k)
    );
    writer.launch("product_small", Geometry::new(squares(product), (SIDE * SIDE) as u32), &body);
}
