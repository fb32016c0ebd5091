//! The coordinates of a mask's true elements (`kernels/compact.cuh`).

use sardonyx_compiler::Group;
use sardonyx_ir::{COMPACT_BLOCK_WORDS, Dim, Value};

use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, shape: &[Dim]) {
    let mut writer = Writer::new(lowering, group);
    let (graph, node) = (writer.graph, &writer.graph[anchor]);
    let blocks = graph[node.inputs[1]].count();
    let position = if graph.sizes.less(blocks * COMPACT_BLOCK_WORDS * 32, 1i64 << 32) { "u32" } else { "u64" };
    let [words, ends, coordinates] = [node.inputs[0], node.inputs[1], anchor].map(|value| writer.pointer(value));
    let count = writer.long(node.columns());
    let shape: Vec<_> = shape.iter().map(|&size| format!("{position}({})", writer.long(size))).collect();
    let body = format!(
        "const {position} shape[] = {{{}}};\nwrite_coordinates<{COMPACT_BLOCK_WORDS}>({words}, {ends}, {coordinates}, {count}, shape);",
        shape.join(", ")
    );
    writer.include("compact.cuh");
    writer.launch("compact", Geometry::new(blocks, COMPACT_BLOCK_WORDS as u32), &body);
}
