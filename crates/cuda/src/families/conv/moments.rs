//! The statistics of channels over their pixels, and norms by them, through `kernels/moments.cuh`.

use sardonyx_compiler::{Group, MOMENT_VECTORS, Opaque, SLAB_BLOCKS, VECTOR_BYTES, slab};
use sardonyx_ir::{DType, Graph, Value};

use crate::codegen::{Geometry, Writer, literal, stored_type};
use crate::lower::Lowering;

const THREADS: u32 = 256;

/// Left to itself, the assembler saves registers by keeping only two loads in flight.
const RESIDENT_BLOCKS: u32 = 3;

/// A slab is shared between more blocks as long as each keeps this many bytes, until the GPU has this many for each
/// multiprocessor and each has at most this many bytes.
const LEAST_BLOCK_BYTES: usize = 8 << 10;
const ENOUGH_BLOCKS: usize = 2;
const MOST_BLOCK_BYTES: usize = 48 << 10;

/// Up to this much shared memory, one block loads while another on its multiprocessor stores.
const MOST_SHARED_BYTES: usize = 112 << 10;

pub(in crate::families) fn opaque(graph: &Graph, value: Value) -> Opaque {
    Opaque { reads: vec![graph[value].inputs[0]], takes_epilogue: true, ..Opaque::default() }
}

pub(in crate::families) fn standardize(lowering: &mut Lowering, group: &Group, anchor: Value, together: usize) {
    let mut writer = Writer::new(lowering, group);
    let (graph, node, target) = (writer.graph, &writer.graph[anchor], writer.lowering.target);
    let (input, channels) = (&graph[node.inputs[0]], graph.sizes.fix(node.columns()) as usize);
    let lanes = VECTOR_BYTES / input.dtype.bytes(1);
    let width = slab(input.dtype, channels, together).expect("the compiler has found a slab");
    let [batch, pixels] = [0, 1].map(|axis| graph.sizes.usual(node.shape[axis]).unwrap_or(1) as usize);
    let is_enough = |&blocks: &usize| {
        let bytes = input.dtype.bytes(pixels * width) / blocks;
        let fills = batch * channels / width * blocks >= ENOUGH_BLOCKS * target.multiprocessors as usize;
        !target.is_hopper() || bytes < 2 * LEAST_BLOCK_BYTES || fills && bytes <= MOST_BLOCK_BYTES
    };
    let blocks = (0..SLAB_BLOCKS.ilog2()).map(|power| 1 << power).find(is_enough).unwrap_or(SLAB_BLOCKS);
    let threads = THREADS as usize;
    let (down, room) = (threads / (width / lanes), (target.shared_bytes as usize).min(MOST_SHARED_BYTES));
    let sums_bytes = 4 * width * (3 * down + 7);
    let held = pixels.div_ceil(down * blocks).min((room - sums_bytes) / (threads * VECTOR_BYTES));
    let shared_bytes = held * threads * VECTOR_BYTES + sums_bytes;
    writer.include(if blocks > 1 { "moments_hopper.cuh" } else { "moments.cuh" });
    let body = format!(
        "const auto epilogue = {};\n\
         using Norm = Standardize<{}, {channels}, {together}, {width}, {threads}, {held}, {}>;\n\
         static_assert(sizeof(Norm::Shared) == {shared_bytes});\n\
         Norm::run({}, {}, {}, epilogue);",
        writer.epilogue(anchor, lanes),
        stored_type(input.dtype),
        if blocks > 1 { format!("SlabCluster<{blocks}>") } else { "SlabBlock".into() },
        writer.pointer(node.inputs[0]),
        writer.int(node.shape[1]),
        literal(DType::F32, graph.scalar(node.inputs[1]).expect("epsilon is a constant")),
    );
    let geometry = Geometry::new(node.shape[0] * (channels / width * blocks), THREADS);
    let resident_blocks = RESIDENT_BLOCKS.min(target.shared_bytes / shared_bytes as u32);
    writer.launch(
        "standardize",
        Geometry { cluster: blocks as u32, shared_bytes: shared_bytes as u32, resident_blocks, ..geometry },
        &body,
    );
}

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
