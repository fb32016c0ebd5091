//! The schedule of a kernel that stores a join of many parts, or of long ones that end within a vector. Each part has
//! blocks of its own, so that no thread has to find out which part its elements are in.

use sardonyx_compiler::{VECTOR_BYTES, stacked_axis};
use sardonyx_ir::{Dim, Op, Value};

use super::block::Block;
use super::evaluate::Position;
use super::writer::indented;
use super::{Geometry, Writer};

const THREADS: usize = 256;

/// Where accesses can't be vectors, a thread takes this many elements, a block's width apart.
const SCATTERED: usize = 16;

/// The parts take turns every so many blocks, so that what several of them read is still in the cache.
const ROUND_BLOCKS: usize = 512;

/// The axis of the kernel's one stored value, if that is a join which suits this schedule.
pub(super) fn joined_axis(writer: &Writer) -> Option<usize> {
    let (graph, &[join]) = (writer.graph, &writer.group.stores[..]) else { return None };
    let Op::Concat { axis } = graph[join].op else { return None };
    let is_long = |&part: &Value| Dim::product(&graph[part].shape[axis..]).as_constant() >= Some(THREADS as i64);
    let is_ragged = || graph[join].inputs.iter().all(is_long) && !has_vectors(writer, join, axis) && writer.is_bulky();
    stacked_axis(graph, join).or_else(|| (graph[join].dtype.bits() >= 8 && is_ragged()).then_some(axis))
}

fn has_vectors(writer: &Writer, join: Value, axis: usize) -> bool {
    let (graph, lanes) = (writer.graph, VECTOR_BYTES / writer.graph[join].dtype.bytes(1));
    graph[join].inputs.iter().all(|&part| Dim::product(&graph[part].shape[axis..]).mod_floor(lanes) == Dim::ZERO)
}

pub(super) fn parts(mut writer: Writer, axis: usize) {
    let (graph, join) = (writer.graph, writer.group.stores[0]);
    let run = |value: Value| Dim::product(&graph[value].shape[axis..]);
    let (lanes, turns) =
        if has_vectors(&writer, join, axis) { (VECTOR_BYTES / graph[join].dtype.bytes(1), 1) } else { (1, SCATTERED) };
    let rounds = graph[join].count().div_ceil(ROUND_BLOCKS * THREADS * turns * lanes);
    let (mut branches, mut blocks, mut offset) = (Vec::new(), Dim::ZERO, Dim::ZERO);
    for &part in &graph[join].inputs {
        let vectors = graph[part].count().div_floor(lanes);
        let later_blocks = blocks + vectors.div_ceil(rounds * (THREADS * turns));
        let mut block = Block::new(&mut writer, lanes);
        let (places, definitions) = block.spaced("i0", turns, THREADS, vectors);
        for first in places.into_iter().map(|place| place * lanes) {
            let element = |lane: usize| block.evaluate(part, &Position::flat(first + lane), &Vec::new());
            let elements: Vec<_> = (0..lanes).map(element).collect();
            let skipped = block.divide(first, run(part)) * (run(join) - run(part)) + offset;
            block.store(join, first + skipped, &elements, &Vec::new());
        }
        let [start, end, count] = [blocks, later_blocks, vectors].map(|size| block.index(size).0);
        branches.push(format!(
            "if (blockIdx.x < {end}) {{\n  \
             const Index i0 = (blockIdx.y * ({end} - ({start})) + blockIdx.x - ({start})) * {} + threadIdx.x;\n  \
             if (i0 < {count}) {{\n{}  }}\n}}",
            THREADS * turns,
            indented(&indented(&(definitions + &block.finish_with("wait_for_inputs();\n"))))
        ));
        (blocks, offset) = (later_blocks, offset + run(part));
    }
    let body = format!("release_dependents();\n{}", branches.join(" else "));
    writer.launch(
        "parts",
        Geometry { grid: [blocks, rounds, Dim::ONE], ..Geometry::new(blocks, THREADS as u32) },
        &body,
    );
}
