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
const WARP: usize = 32;

/// The most elements of a thread's patch.
const MOST_PATCH: usize = 32;

/// Where odd sizes leave a patch fewer elements than this, a thread of a large kernel takes several.
const LEAST_PATCH: usize = 8;

/// Sizes that allow hardly any vectors go through a tile in shared memory, if both reach the first number. It holds
/// at most so many bytes.
const LEAST_TILED: i64 = 64;
const TILE_BYTES: usize = 32 << 10;

/// Below this many elements the cache hides a poor order.
const LARGE: i64 = 1 << 16;

/// A last axis up to this long, such as a pixel's colours, may stay last while the axes before it are exchanged.
const MOST_UNIT: i64 = 7;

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
    let fills_tiles = [height, width].iter().all(|size| size.as_constant() >= Some(LEAST_TILED));
    let is_ragged = if unit == 1 { wide == 1 || wide * deep == 2 } else { !unit.is_power_of_two() };
    let fits_tile = WARP * WARP * unit * graph[stores[0]].dtype.widened().bytes(1) <= TILE_BYTES;
    if is_ragged && only_moves && fills_tiles && fits_tile && stores.len() == 1 {
        return through_tile(writer, runs, unit);
    }
    let (down, across) = (height.div_floor(deep), width.div_floor(wide));
    let size = wide * deep * unit;
    let wanted = if size < LEAST_PATCH && writer.is_bulky() { LEAST_PATCH / size } else { 1 };
    let patches = down.div_ceil(SIDE).as_constant().map_or(wanted.min(4), |most| wanted.min(most as usize));

    let mut block = Block::new(&mut writer, wide.max(deep));
    let (starts, definitions) = block.spaced("i1", patches, SIDE, down);
    let mut results = Vec::new();
    for row in starts.into_iter().flat_map(|start| (0..deep).map(move |row| start * deep + row)) {
        let position = |lane: usize| {
            position(&block, &runs, [row, Dim::index(2, across) * wide + lane / unit], (lane % unit).into())
        };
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

/// A block reads a tile along one axis into shared memory, and writes it along the other. A place past the end of
/// either repeats the last one. The tile is wide rather than high, since a sector that two blocks write is costly.
fn through_tile(mut writer: Writer, runs: [Range<usize>; 2], unit: usize) {
    let stored = writer.group.stores[0];
    let node = &writer.graph[stored];
    let [height, width] = runs.clone().map(|run| Dim::product(&node.shape[run]));
    let area = 1 << (TILE_BYTES / (unit * node.dtype.widened().bytes(1).max(4))).ilog2();
    let (high, warps) = (WARP, SIDE * SIDE / WARP);
    // A narrow tensor would leave most of a wide tile repeating its last place.
    let wide = (area / high).min((writer.graph.sizes.fix(width) as usize).next_power_of_two());
    let mut block = Block::new(&mut writer, 1);
    let places = [
        (format!("top * {unit} + near"), high * unit, WARP, height * unit),
        ("left + far".into(), wide, warps, width),
        ("top + far".into(), high, warps, height),
        (format!("left * {unit} + near"), wide * unit, WARP, width * unit),
    ];
    let [read, columns, rows, written] =
        places.map(|(first, span, step, extent)| block.spaced(&first, span / step, step, extent));
    let split = |place: Dim| (place.div_floor(unit), place.mod_floor(unit));
    for (turn, &column) in columns.0.iter().enumerate() {
        for (part, (row, last)) in read.0.iter().copied().map(split).enumerate() {
            let element = block.evaluate(stored, &position(&block, &runs, [row, column], last), &Vec::new());
            let line = format!("tile[far + {}][near + {}] = {};", turn * warps, part * WARP, element.text);
            block.line(Stage::Arithmetic, line);
        }
    }
    block.line(Stage::Arithmetic, "__syncthreads();".into());
    for &row in &rows.0 {
        for &place in &written.0 {
            let (column, last) = split(place);
            let [near, far] = [(place, format!("left * {unit}")), (row, "top".into())]
                .map(|(place, start)| format!("({} - {start})", block.index(place).0));
            let element = format!("tile[{near} / {unit}][{far} * {unit} + {near} % {unit}]");
            block.store(
                stored,
                position(&block, &runs, [row, column], last).flat,
                &[Element::exact(element)],
                &Vec::new(),
            );
        }
    }
    let blocks = [height.div_ceil(high), width.div_ceil(wide)];
    let places = place_block(&mut block, blocks);
    let body = format!(
        "__shared__ {} tile[{wide}][{}];\nrelease_dependents();\n{places}const Index near = threadIdx.x % {WARP}, \
         far = threadIdx.x / {WARP}, top = down * {high}, left = across * {wide};\n{}{}",
        computed_type(node.dtype),
        (high + 1) * unit,
        [read.1, columns.1, rows.1, written.1].concat(),
        block.finish_with("wait_for_inputs();\n")
    );
    let count = Dim::product(&others(&node.shape, &runs)) * blocks[0] * blocks[1];
    writer.launch("transpose", Geometry::new(count, (SIDE * SIDE) as u32), &body);
}

/// The code that defines index 0, and the block's place `down` and `across` among so many.
fn place_block(block: &mut Block, blocks: [Dim; 2]) -> String {
    let [tall, broad] = blocks.map(|count| block.index(count).0);
    format!(
        "const Index across = blockIdx.x % ({broad}), strip = blockIdx.x / ({broad});\n\
         const Index down = strip % ({tall}), i0 = strip / ({tall});\n"
    )
}

/// The shape with 1 for the axes of the runs, and for any after them.
fn others(shape: &[Dim], runs: &[Range<usize>; 2]) -> Vec<Dim> {
    let size = |(axis, &size)| if runs[0].contains(&axis) || axis >= runs[1].start { Dim::ONE } else { size };
    shape.iter().enumerate().map(size).collect()
}

/// The position of the stored values that has these places along the runs, and `last` on an axis after them. Index 0
/// ranges over the other axes.
fn position(block: &Block, runs: &[Range<usize>; 2], places: [Dim; 2], last: Dim) -> Position {
    let shape = &block.writer.graph[block.writer.group.stores[0]].shape;
    let others = others(shape, runs);
    let mut at = index::unflatten(Dim::index(0, Dim::product(&others)), &others, Dim::div_floor);
    for (run, place) in runs.iter().zip(places) {
        at.splice(run.clone(), index::unflatten(place, &shape[run.clone()], |a, b| block.divide(a, b)));
    }
    at[runs[1].end..].fill(last);
    Position::at(at, shape)
}
