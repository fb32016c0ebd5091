//! The sums or maxima of an image's weighted pixels (`kernels/blend.cuh`).

use sardonyx_compiler::{Group, VECTOR_BYTES};
use sardonyx_ir::{Binary, Dim, Value};

use crate::codegen::{Geometry, Writer, combiner, computed_type, literal};
use crate::lower::Lowering;

const THREADS: usize = 256;

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, op: Binary) {
    let (graph, node) = (lowering.graph, &lowering.graph[anchor]);
    let (image, channels, widest) = (node.inputs[0], node.columns(), VECTOR_BYTES / node.dtype.bytes(1));
    let lanes = if channels.mod_floor(widest) == Dim::ZERO { widest } else { 1 };
    let is_narrow = [image, anchor].iter().all(|&value| graph.sizes.less(graph[value].count(), 1i64 << 31));
    let mut writer = Writer::new(lowering, group);
    let [rows, columns] = [1, 3].map(|first| {
        let [indices, weights] = [first, first + 1].map(|input| writer.pointer(node.inputs[input]));
        let [bins, count] = [1, 2].map(|axis| writer.long(graph[node.inputs[first]].shape[axis]));
        format!("Taps<{}>{{{indices}, {weights}, {bins}, {count}}}", computed_type(node.dtype))
    });
    let sizes = [node.shape[0], graph[image].shape[1], channels].map(|size| writer.long(size)).join(", ");
    let ([image, sums], bits) = ([image, anchor].map(|value| writer.pointer(value)), if is_narrow { 32 } else { 64 });
    let (identity, combine) = (literal(node.dtype, op.identity()), combiner(op));
    let body =
        format!("blend_bins<{lanes}, u{bits}>({image}, {sums}, {rows}, {columns}, {sizes}, {identity}, {combine});");
    writer.include("blend.cuh");
    writer.launch("blend", Geometry::new(node.count().div_ceil(THREADS * lanes), THREADS as u32), &body);
}
