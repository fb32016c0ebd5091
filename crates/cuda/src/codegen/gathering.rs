//! The schedule of a kernel whose gathered indices don't vary along some axis, such as a resized image's
//! channels. Each thread takes several places on that axis, and so works its indices and weights out only once.

use sardonyx_ir::{Dim, Op, index};

use super::block::Block;
use super::evaluate::Position;
use super::writer::indented;
use super::{Geometry, Writer};

const THREADS: usize = 256;

/// How many places a thread takes, at least and at most.
const LEAST_DEPTH: i64 = 3;
const MOST_DEPTH: i64 = 8;

/// A bound on the kernel's gathers times the places that a thread takes, which keeps its source short.
const MOST_UNROLLED: i64 = 160;

/// A thread stores this many bits at a time. Wider runs would spread each of a warp's loads over more cache lines.
const STORED_BITS: usize = 32;

/// The innermost axis of the stored values that suits this schedule, and how many places on it a thread takes. There is
/// none if the last axis is one, since a thread's vector then shares its indices already.
pub(super) fn shared_axis(writer: &mut Writer) -> Option<(usize, i64)> {
    let (graph, group) = (writer.graph, writer.group);
    let has_gathers = group.members.iter().any(|&member| matches!(graph[member].op, Op::Gather { .. }));
    let shape = writer.stored_shape().filter(|_| has_gathers && writer.is_bulky())?;
    let mut probe = Block::new(writer, 1);
    let at: Vec<Dim> = shape.iter().map(|&size| Dim::index(probe.fresh(), size)).collect();
    probe.evaluate_run(&[Position::at(at.clone(), shape)]);
    let knob = std::env::var("SX_DEPTH").map_or(MOST_DEPTH, |x| x.parse().unwrap());
    let most = MOST_UNROLLED.checked_div(probe.checked.len() as i64)?.clamp(LEAST_DEPTH, knob);
    let mut is_free = |&axis: &usize| {
        let (mut moved, known) = (at.clone(), probe.checked.len());
        moved[axis] = Dim::index(probe.fresh(), shape[axis]);
        probe.evaluate_run(&[Position::at(moved, shape)]);
        probe.checked.len() == known
    };
    let mut axes = (0..shape.len()).rev().filter(|&axis| shape[axis] != Dim::ONE);
    axes.next().filter(|last| !is_free(last))?;
    let axis = axes.filter(is_free).find(|&axis| graph.sizes.at_most(LEAST_DEPTH, shape[axis]))?;
    let even = |size: i64| (size as u64).div_ceil((size as u64).div_ceil(most as u64)) as i64;
    Some((axis, shape[axis].as_constant().map_or(LEAST_DEPTH, even)))
}

pub(super) fn gathering(mut writer: Writer, axis: usize, depth: i64) {
    let (graph, stores) = (writer.graph, &writer.group.stores);
    let shape = &graph[stores[0]].shape;
    let (size, [outer, inner]) = (shape[axis], [&shape[..axis], &shape[axis + 1..]].map(Dim::product));
    let knob = std::env::var("SX_BITS").map_or(STORED_BITS, |x| x.parse().unwrap());
    let mut lanes = (knob / graph[stores[0]].dtype.bits()).max(1);
    while !writer.is_multiple(inner, lanes) {
        lanes /= 2;
    }
    let (vectors, groups) = (inner.div_floor(lanes), size.div_ceil(depth));

    let mut block = Block::new(&mut writer, lanes);
    let mut results = Vec::new();
    for place in 0..depth {
        let position = |lane: usize| {
            let divide = |a, b| block.divide(a, b);
            let before = index::unflatten(Dim::index(0, outer), &shape[..axis], divide);
            let after = index::unflatten(Dim::index(2, vectors) * lanes + lane, &shape[axis + 1..], divide);
            Position::at([before, vec![Dim::index(1, size) + place], after].concat(), shape)
        };
        let positions: Vec<Position> = (0..lanes).map(position).collect();
        results.extend(block.evaluate_run(&positions));
    }
    results.iter().for_each(|(stored, start, elements)| block.store(*stored, *start, elements, &Vec::new()));
    let [images, last, per_image, per_group] = [outer, size - depth, groups, vectors].map(|size| block.index(size).0);
    // The last group overlaps the one before it, and stores some of the same results again.
    let body = format!(
        "release_dependents();\nconst Index t = Index(blockIdx.x) * {THREADS} + threadIdx.x, group = t / ({per_group});\n\
         const Index i0 = group / ({per_image}), i1 = op::min<Index>(group % ({per_image}) * {depth}, {last});\n\
         const Index i2 = t % ({per_group});\nif (i0 < {images}) {{\n{}}}",
        indented(&block.finish_with("wait_for_inputs();\n"))
    );
    writer.launch("patch", Geometry::new((outer * groups * vectors).div_ceil(THREADS), THREADS as u32), &body);
}
