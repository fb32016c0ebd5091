//! The schedule of an elementwise kernel that reads along one axis and writes along another. Each thread takes a small
//! patch of the two, so that its loads and its stores are both vectors, and a warp takes a patch of patches.

use sardonyx_ir::{Dim, index};

use super::block::Block;
use super::evaluate::Position;
use super::writer::indented;
use super::{Geometry, Writer};

/// A block is a square of this many threads each way.
const SIDE: usize = 16;

/// The most elements of a thread's patch.
const MOST_PATCH: usize = 32;

/// Where odd sizes leave a patch fewer elements than this, a thread of a large kernel takes several.
const LEAST_PATCH: usize = 8;

/// Below this many elements the cache hides a poor order.
const LARGE: i64 = 1 << 16;

/// The axis of the stored values along which the kernel's bulk lies in memory, if that is not their last.
pub(super) fn read_axis(writer: &mut Writer) -> Option<usize> {
    let (shape, sizes) = (writer.stored_shape()?, &writer.graph.sizes);
    let last = shape.len().checked_sub(1)?;
    let mut probe = Block::new(writer, 1);
    let axes: Vec<Dim> = shape.iter().map(|&size| Dim::index(probe.fresh(), size)).collect();
    probe.evaluate_run(&[Position::at(axes.clone(), shape)]);
    let is_across = |position: Dim| {
        let terms = position.terms();
        let follows = |axis: &usize| axes[*axis].terms().first().is_some_and(|term| terms.contains(term));
        let strides_along_last = terms.iter().any(|term| term.atoms.iter().any(|&atom| Dim::from(atom) == axes[last]));
        (0..last).find(follows).filter(|_| strides_along_last && !follows(&last))
    };
    let axis = probe.loaded().find_map(|(_, position)| is_across(position))?;
    let is_roomy = |axis: usize| sizes.at_most(SIDE, shape[axis]);
    let is_large = Dim::product(shape).as_constant().map_or_else(|| writer.is_bulky(), |count| count >= LARGE);
    (is_large && is_roomy(axis) && is_roomy(last)).then_some(axis)
}

pub(super) fn transposing(mut writer: Writer, axis: usize) {
    let (graph, stores) = (writer.graph, &writer.group.stores);
    let shape = &graph[stores[0]].shape;
    let last = shape.len() - 1;
    let run = |axis: usize, most: usize| {
        [16, 8, 4, 2].into_iter().find(|&run| run <= most && writer.is_multiple(shape[axis], run)).unwrap_or(1)
    };
    let wide = run(last, writer.lanes().min(8));
    let deep = run(axis, writer.lanes().min(MOST_PATCH / wide));
    let (down, across) = (shape[axis].div_floor(deep), shape[last].div_floor(wide));
    let mut others = shape.clone();
    (others[axis], others[last]) = (Dim::ONE, Dim::ONE);
    let mut at = index::unflatten(Dim::index(0, Dim::product(&others)), &others, Dim::div_floor);

    let wanted = if wide * deep < LEAST_PATCH && writer.is_bulky() { LEAST_PATCH / (wide * deep) } else { 1 };
    let patches = down.div_ceil(SIDE).as_constant().map_or(wanted.min(4), |most| wanted.min(most as usize));

    let mut block = Block::new(&mut writer, wide.max(deep));
    let ids: Vec<u32> = (0..patches).map(|_| block.fresh()).collect();
    let mut results = Vec::new();
    for (id, row) in ids.iter().flat_map(|&id| (0..deep).map(move |row| (id, row))) {
        at[axis] = Dim::index(id, down) * deep + row;
        let position = |lane: usize| {
            at[last] = Dim::index(2, across) * wide + lane;
            Position::at(at.clone(), shape)
        };
        results.extend(block.evaluate_run(&(0..wide).map(position).collect::<Vec<_>>()));
    }
    results.iter().for_each(|(stored, start, elements)| block.store(*stored, *start, elements, &Vec::new()));
    let blocks = [down.div_ceil(SIDE * patches), across.div_ceil(SIDE)];
    let [rows, columns, tall, broad] = [down, across, blocks[0], blocks[1]].map(|size| block.index(size).0);
    // A patch past the end repeats the last one.
    let start = |(patch, id)| format!("  const Index i{id} = op::min<Index>(i1 + {}, {rows} - 1);\n", patch * SIDE);
    let starts: String = ids.iter().enumerate().map(start).collect();
    let body = format!(
        "release_dependents();\nconst Index t = threadIdx.x, strip = blockIdx.x / ({broad}), i0 = strip / ({tall});\n\
         const Index i1 = strip % ({tall}) * {} + t / 64 * 4 + t / 8 % 4;\n\
         const Index i2 = blockIdx.x % ({broad}) * {SIDE} + t / 32 % 2 * 8 + t % 8;\n\
         if (i1 < {rows} && i2 < {columns}) {{\n{starts}{}}}",
        SIDE * patches,
        indented(&block.finish_with("wait_for_inputs();\n"))
    );
    let geometry = Geometry::new(Dim::product(&others) * blocks[0] * blocks[1], (SIDE * SIDE) as u32);
    writer.launch("transpose", geometry, &body);
}
