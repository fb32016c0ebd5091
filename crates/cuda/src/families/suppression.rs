//! Greedy non-maximum suppression (`kernels/suppression.cuh`), with a block for each class of each image.

use sardonyx_compiler::Group;
use sardonyx_ir::Value;

use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;

/// A warp for each of a warp's worth of candidates.
const THREADS: u32 = 32 * 32;

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    let mut writer = Writer::new(lowering, group);
    let node = &writer.graph[anchor];
    let pointers: Vec<String> = node.inputs.iter().chain([&anchor]).map(|&value| writer.pointer(value)).collect();
    let [classes, count] = [1, 2].map(|axis| writer.long(node.shape[axis]));
    let body = format!("keep_boxes({}, {classes}, {count});", pointers.join(", "));
    writer.include("suppression.cuh");
    writer.launch("suppress", Geometry::new(node.shape[0] * node.shape[1], THREADS), &body);
}
