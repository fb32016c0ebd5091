//! Writes to a cache through `kernels/append.cuh`.

use sardonyx_compiler::{Group, Opaque};
use sardonyx_ir::{Dim, Graph, Value};

use crate::codegen::{Geometry, Writer, stored_type};
use crate::lower::Lowering;

const THREADS: u32 = 256;

pub(in crate::families) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let inputs = &graph[value].inputs;
    Opaque { reads: vec![inputs[0], inputs[2]], computes: vec![inputs[1]], takes_epilogue: false }
}

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    let graph = lowering.graph;
    let (node, [past, new, starts]) = (&graph[anchor], [0, 1, 2].map(|number| graph[anchor].inputs[number]));
    let (capacity, past_rows, shape) = (node.shape[2], graph[past].shape[2], &graph[new].shape);
    let lanes = super::lanes(graph.sizes.fix(shape[3]) as usize, 16 / node.dtype.bytes(1));
    if capacity == past_rows && !super::is_read_by(graph, group, past) {
        lowering.allow_in_place(anchor, past);
    }
    // The extra blocks are for copying a cache that is not updated in place.
    let blocks = graph[new].count().div_ceil(lanes * THREADS as usize)
        + Dim::from(2 * i64::from(lowering.target.multiprocessors));
    let mut writer = Writer::new(lowering, group);
    writer.include("append.cuh");
    let body = format!(
        "const auto rows = {};\n\
         append_rows<{lanes}, {}>({}, {}, {}, rows, {}, {}, {}, blockIdx.x, gridDim.x, {});",
        writer.reader(new, lanes),
        stored_type(node.dtype),
        writer.pointer(anchor),
        writer.pointer(past),
        writer.pointer(starts),
        shape.iter().map(|&size| writer.int(size)).collect::<Vec<_>>().join(", "),
        writer.long(capacity),
        writer.long(past_rows),
        writer.fault(format!("{}: the new rows lie outside the cache; it may be full", node.origin)),
    );
    writer.launch_beside("append", Geometry::new(blocks, THREADS), &body);
}
