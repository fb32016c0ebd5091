//! Products of one row with a matrix, through `kernels/gemv.cuh`.

use sardonyx_ir::{Dim, Graph};

use super::{Product, VECTOR_BYTES};
use crate::codegen::{Geometry, Writer};

/// The most loads that a thread keeps in flight.
const LOADS: usize = 8;

/// What a size that varies is tuned for.
const USUAL_SIZE: usize = 2048;

pub(super) fn suits(product: &Product) -> bool {
    product.m == Dim::ONE && product.a.row_major
}

pub(super) fn launch(mut writer: Writer, product: &Product) {
    let Product { n, k, ref a, ref b, .. } = *product;
    let width = width(writer.graph, product);
    let [columns, depth] = [n, k].map(|size| size.as_constant().map_or(USUAL_SIZE, |size| size as usize));
    let multiprocessors = writer.lowering.target.multiprocessors as usize;
    let (function, threads, lanes, loads, block_columns) = if b.row_major {
        let lanes = (columns / (width * multiprocessors)).next_power_of_two().clamp(4, 16);
        ("gemv_columns", 512, lanes, LOADS, lanes * width)
    } else {
        // A thread loads its whole share of a row at once, before the kernel's inputs are ready.
        let vectors = depth.div_ceil(width);
        let lanes = vectors.div_ceil(LOADS / 2).next_power_of_two().clamp(4, 256);
        ("gemv_rows", 256, lanes, vectors.div_ceil(lanes).min(LOADS), 256 / lanes)
    };
    let body = format!(
        "{}{function}<{}, {width}, {threads}, {lanes}, {loads}>({}, {}, {}, {}, {}, epilogue);",
        product.prelude(&mut writer, "gemv.cuh", 1),
        product.element(),
        writer.operand(&a.view),
        writer.operand(&b.view),
        writer.long(b.leading),
        writer.int(n),
        writer.int(k),
    );
    let geometry = Geometry { resident_blocks: 1, ..Geometry::new(n.div_ceil(block_columns), threads as u32) };
    writer.launch("gemv", geometry, &body);
}

/// How many elements one load can take.
fn width(graph: &Graph, product: &Product) -> usize {
    let Product { n, k, ref a, ref b, .. } = *product;
    let distances = if b.row_major { [n, Dim::ZERO] } else { [k, a.view.offset] };
    let aligned = product.are_aligned(graph, &distances) && product.are_aligned(graph, &[b.view.offset, b.leading]);
    if aligned { VECTOR_BYTES / product.element_bytes() } else { 1 }
}
