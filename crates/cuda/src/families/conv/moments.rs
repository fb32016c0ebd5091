//! The statistics of channels over their pixels, through `kernels/moments.cuh`.

use sardonyx_compiler::{Group, MOMENT_VECTORS, VECTOR_BYTES};
use sardonyx_ir::Value;

use crate::codegen::{Geometry, Writer, stored_type};
use crate::lower::Lowering;

const THREADS: u32 = 256;

/// Left to itself, the assembler saves registers by keeping only two loads in flight.
const RESIDENT_BLOCKS: u32 = 3;

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    let mut writer = Writer::new(lowering, group);
    let (graph, node) = (writer.graph, &writer.graph[anchor]);
    let (input, pieces) = (&graph[node.inputs[0]], node.columns());
    let channels = graph.sizes.fix(input.columns()) as usize;
    let lanes = (VECTOR_BYTES / input.dtype.bytes(1)).min(1 << channels.trailing_zeros());
    let across = (channels / lanes).next_power_of_two().min(MOMENT_VECTORS);
    writer.include("moments.cuh");
    let body = format!(
        "Moments<{}, {channels}, {lanes}, {across}, {THREADS}>::run({}, {}, {}, {}, {});",
        stored_type(input.dtype),
        writer.pointer(node.inputs[0]),
        writer.pointer(anchor),
        writer.int(input.shape[0]),
        writer.int(input.shape[1]),
        writer.int(pieces),
    );
    let blocks = input.shape[0] * pieces * channels.div_ceil(across * lanes);
    writer.launch("moments", Geometry { resident_blocks: RESIDENT_BLOCKS, ..Geometry::new(blocks, THREADS) }, &body);
}
