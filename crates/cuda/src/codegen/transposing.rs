//! The schedule of an elementwise kernel that reads along one axis and writes along another. Each thread takes a small
//! patch of the two, so that its loads and its stores are both vectors, and a warp takes a patch of patches.

use std::ops::Range;

use sardonyx_ir::{Dim, Op, Term, index};

use super::block::{Block, Stage};
use super::evaluate::{Element, Position};
use super::formulas::computed_type;
use super::writer::indented;
use super::{Geometry, Writer};

/// A block is a square of this many threads each way.
const SIDE: usize = 16;

/// The most elements of a thread's patch.
const MOST_PATCH: usize = 32;

/// Where odd sizes leave a patch fewer elements than this, a thread of a large kernel takes several.
const LEAST_PATCH: usize = 8;

/// The side of a square in shared memory, for sizes that allow hardly any vectors.
const TILE: usize = 64;

/// Below this many elements the cache hides a poor order.
const LARGE: i64 = 1 << 16;

/// A last axis up to this long, such as a pixel's colours, may stay last while the axes before it are exchanged.
const MOST_UNIT: i64 = 4;

/// Two runs of the stored values' axes, each of which can be taken as one axis: that along which the kernel's bulk lies
/// in memory, and the last, both apart from a short axis that stays last. `None` if these are the same.
pub(super) fn crossed_axes(writer: &mut Writer) -> Option<[Range<usize>; 2]> {
    let (shape, sizes) = (writer.stored_shape()?, &writer.graph.sizes);
    let last = shape.len().checked_sub(1)?;
    let mut probe = Block::new(writer, 1);
    let axes: Vec<Dim> = shape.iter().map(|&size| Dim::index(probe.fresh(), size)).collect();
    probe.evaluate_run(&[Position::at(axes.clone(), shape)]);
    let part = |position: Dim, axis: usize| {
        let has_axis = |term: &Term| term.atoms.iter().any(|&atom| Dim::from(atom) == axes[axis]);
        Dim::sum(position.terms().into_iter().filter(has_axis))
    };
    let has_unit = last > 1 && shape[last].as_constant().is_some_and(|size| (2..=MOST_UNIT).contains(&size));
    let is_across = |position: Dim| {
        let terms = position.terms();
        let steps_by = |axis: usize, step: Dim| (axes[axis] * step).terms().first().is_some_and(|t| terms.contains(t));
        let (last, unit) =
            if has_unit && steps_by(last, Dim::ONE) { (last - 1, shape[last]) } else { (last, Dim::ONE) };
        let axis = (0..last).find(|&axis| steps_by(axis, unit))?;
        (part(position, last) != Dim::ZERO && !steps_by(last, unit)).then_some((position, axis, last))
    };
    let (position, axis, last) = probe.loaded().find_map(|(_, position)| is_across(position))?;
    let continues = |&outer: &usize| {
        let inner = outer + 1;
        shape[outer] != Dim::ONE
            && part(position, outer) * axes[inner] == part(position, inner) * shape[inner] * axes[outer]
    };
    let run =
        |least: usize, inner: usize| (least..inner).rev().take_while(continues).last().unwrap_or(inner)..inner + 1;
    let runs = [run(0, axis), run(axis + 1, last)];
    let is_roomy = |run: &Range<usize>| sizes.at_most(SIDE, Dim::product(&shape[run.clone()]));
    let is_large = Dim::product(shape).as_constant().map_or_else(|| writer.is_bulky(), |count| count >= LARGE);
    (is_large && runs.iter().all(is_roomy)).then_some(runs)
}

pub(super) fn transposing(mut writer: Writer, runs: [Range<usize>; 2]) {
    let (graph, stores) = (writer.graph, &writer.group.stores);
    let shape = &graph[stores[0]].shape;
    let [height, width] = runs.clone().map(|run| Dim::product(&shape[run]));
    let run = |size: Dim, most: usize| {
        [16, 8, 4, 2].into_iter().find(|&run| run <= most && writer.is_multiple(size, run)).unwrap_or(1)
    };
    let unit = graph.sizes.fix(Dim::product(&shape[runs[1].end..])) as usize;
    let lanes = writer.lanes() >> unit.ilog2();
    let wide = run(width, lanes.min(8));
    let deep = run(height, lanes.min(MOST_PATCH / (wide << unit.ilog2())));
    let only_moves =
        writer.group.members.iter().all(|&member| graph[member].op.is_view() || graph[member].op == Op::Cast);
    let fills_tiles = [height, width].iter().all(|size| size.as_constant() >= Some(TILE as i64));
    if (wide == 1 || wide * deep == 2) && only_moves && fills_tiles && stores.len() == 1 && unit == 1 {
        return through_tile(writer, runs);
    }
    let (down, across) = (height.div_floor(deep), width.div_floor(wide));
    let size = wide * deep * unit;
    let wanted = if size < LEAST_PATCH && writer.is_bulky() { LEAST_PATCH / size } else { 1 };
    let patches = down.div_ceil(SIDE).as_constant().map_or(wanted.min(4), |most| wanted.min(most as usize));

    let mut block = Block::new(&mut writer, wide.max(deep));
    let (starts, definitions) = block.spaced("i1", patches, SIDE, down);
    let mut results = Vec::new();
    for row in starts.into_iter().flat_map(|start| (0..deep).map(move |row| start * deep + row)) {
        let position =
            |lane: usize| position(&block, &runs, [row, Dim::index(2, across) * wide + lane / unit], lane % unit);
        let positions: Vec<Position> = (0..wide * unit).map(position).collect();
        results.extend(block.evaluate_run(&positions));
    }
    results.iter().for_each(|(stored, start, elements)| block.store(*stored, *start, elements, &Vec::new()));
    let blocks = [down.div_ceil(SIDE * patches), across.div_ceil(SIDE)];
    let ([rows, columns], places) = ([down, across].map(|size| block.index(size).0), place_block(&mut block, blocks));
    let body = format!(
        "release_dependents();\n{places}const Index t = threadIdx.x, i1 = down * {} + t / 64 * 4 + t / 8 % 4;\n\
         const Index i2 = across * {SIDE} + t / 32 % 2 * 8 + t % 8;\nif (i1 < {rows} && i2 < {columns}) {{\n{}}}",
        SIDE * patches,
        indented(&(definitions + &block.finish_with("wait_for_inputs();\n")))
    );
    let geometry = Geometry::new(Dim::product(&others(shape, &runs)) * blocks[0] * blocks[1], (SIDE * SIDE) as u32);
    writer.launch("transpose", geometry, &body);
}

/// A block reads a square along one axis into shared memory, and writes it along the other. A place past the end of
/// either repeats the last one.
fn through_tile(mut writer: Writer, runs: [Range<usize>; 2]) {
    let stored = writer.group.stores[0];
    let node = &writer.graph[stored];
    let [height, width] = runs.clone().map(|run| Dim::product(&node.shape[run]));
    let step = SIDE * SIDE / TILE;
    let mut block = Block::new(&mut writer, 1);
    let places = [
        ("top + near", 1, height),
        ("left + far", TILE / step, width),
        ("top + far", TILE / step, height),
        ("left + near", 1, width),
    ];
    let [row, columns, rows, column] = places.map(|(first, count, extent)| block.spaced(first, count, step, extent));
    for (turn, &column) in columns.0.iter().enumerate() {
        let element = block.evaluate(stored, &position(&block, &runs, [row.0[0], column], 0), &Vec::new());
        block.line(Stage::Arithmetic, format!("tile[far + {}][near] = {};", turn * step, element.text));
    }
    block.line(Stage::Arithmetic, "__syncthreads();".into());
    for (turn, &row) in rows.0.iter().enumerate() {
        let element = Element::exact(format!("tile[near][far + {}]", turn * step));
        block.store(stored, position(&block, &runs, [row, column.0[0]], 0).flat, &[element], &Vec::new());
    }
    let blocks = [height, width].map(|size| size.div_ceil(TILE));
    let places = place_block(&mut block, blocks);
    let body = format!(
        "__shared__ {} tile[{TILE}][{TILE} + 1];\nrelease_dependents();\n{places}\
         const Index near = threadIdx.x % {TILE}, far = threadIdx.x / {TILE}, top = down * {TILE}, left = across * {TILE};\n{}{}",
        computed_type(node.dtype),
        [row.1, columns.1, rows.1, column.1].concat(),
        block.finish_with("wait_for_inputs();\n")
    );
    let count = Dim::product(&others(&node.shape, &runs)) * blocks[0] * blocks[1];
    writer.launch("transpose", Geometry::new(count, (SIDE * SIDE) as u32), &body);
}

/// The code that defines index 0, and the block's place `down` and `across` among so many. Blocks go along the shorter
/// side first, so that those which run together cover long stretches of both tensors.
fn place_block(block: &mut Block, blocks: [Dim; 2]) -> String {
    let mut sides = [("across", blocks[1]), ("down", blocks[0])];
    if std::env::var("SX_OLD").is_err()
        && blocks[0].as_constant().is_some_and(|tall| blocks[1].as_constant().is_none_or(|broad| tall < broad))
    {
        sides.reverse();
    }
    let [(fast, first), (slow, second)] = sides.map(|(name, count)| (name, block.index(count).0));
    format!(
        "const Index {fast} = blockIdx.x % ({first}), strip = blockIdx.x / ({first});\n\
         const Index {slow} = strip % ({second}), i0 = strip / ({second});\n"
    )
}

/// The shape with 1 for the axes of the runs, and for any after them.
fn others(shape: &[Dim], runs: &[Range<usize>; 2]) -> Vec<Dim> {
    let size = |(axis, &size)| if runs[0].contains(&axis) || axis >= runs[1].start { Dim::ONE } else { size };
    shape.iter().enumerate().map(size).collect()
}

/// The position of the stored values that has these places along the runs, and `last` on an axis after them. Index 0
/// ranges over the other axes.
fn position(block: &Block, runs: &[Range<usize>; 2], places: [Dim; 2], last: usize) -> Position {
    let shape = &block.writer.graph[block.writer.group.stores[0]].shape;
    let others = others(shape, runs);
    let mut at = index::unflatten(Dim::index(0, Dim::product(&others)), &others, Dim::div_floor);
    for (run, place) in runs.iter().zip(places) {
        at.splice(run.clone(), index::unflatten(place, &shape[run.clone()], |a, b| block.divide(a, b)));
    }
    at[runs[1].end..].fill(last.into());
    Position::at(at, shape)
}
