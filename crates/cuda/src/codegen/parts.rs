//! The schedule of a kernel that stores a join of many parts. Each part has blocks of its own, so that no thread has to
//! find out which part its elements are in.

use sardonyx_compiler::VECTOR_BYTES;
use sardonyx_ir::{Dim, Value};

use super::block::Block;
use super::evaluate::Position;
use super::writer::indented;
use super::{Geometry, Writer};

const THREADS: usize = 256;

pub(super) fn parts(mut writer: Writer, join: Value, axis: usize) {
    let graph = writer.graph;
    let run = |value: Value| Dim::product(&graph[value].shape[axis..]);
    let lanes = VECTOR_BYTES / graph[join].dtype.bytes(1);
    let (mut branches, mut blocks, mut offset) = (Vec::new(), Dim::ZERO, Dim::ZERO);
    for &part in &graph[join].inputs {
        let vectors = graph[part].count().div_floor(lanes);
        let (first, later_blocks) = (Dim::index(0, vectors) * lanes, blocks + vectors.div_ceil(THREADS));
        let mut block = Block::new(&mut writer, lanes);
        let element = |lane: usize| block.evaluate(part, &Position::flat(first + lane), &Vec::new());
        let elements: Vec<_> = (0..lanes).map(element).collect();
        let skipped = block.divide(first, run(part)) * (run(join) - run(part)) + offset;
        block.store(join, first + skipped, &elements, &Vec::new());
        let [start, end, count] = [blocks, later_blocks, vectors].map(|size| block.index(size).0);
        branches.push(format!(
            "if (blockIdx.x < {end}) {{\n  const Index i0 = (blockIdx.x - ({start})) * {THREADS} + threadIdx.x;\n  \
             if (i0 < {count}) {{\n{}  }}\n}}",
            indented(&indented(&block.finish_with("wait_for_inputs();\n")))
        ));
        (blocks, offset) = (later_blocks, offset + run(part));
    }
    let body = format!("release_dependents();\n{}", branches.join(" else "));
    writer.launch("parts", Geometry::new(blocks, THREADS as u32), &body);
}
