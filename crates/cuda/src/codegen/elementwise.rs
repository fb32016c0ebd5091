//! The schedule of a kernel with no reduction: each thread computes a few runs of neighbouring elements.

use rustc_hash::FxHashMap;
use sardonyx_compiler::VECTOR_BYTES;
use sardonyx_ir::{Dim, Value};

use super::block::Block;
use super::evaluate::{Element, Position};
use super::parts::{joined_axis, parts};
use super::patch::Patch;
use super::transposing::{crossed_axes, transposing};
use super::writer::indented;
use super::{Geometry, Writer};

const THREADS: usize = 256;

/// From this many elements on, a thread takes several runs, to keep enough loads in flight for the memory's full speed.
const LARGE: i64 = 1 << 22;

/// Kernels with more members than this have work enough between their loads.
const SHORT: usize = 24;

const WAIT: &str = "wait_for_inputs();\n";

/// A kernel over `count` elements, or with `tiles` over `count` short rows of each stored value.
pub(crate) fn elementwise(mut writer: Writer, count: Dim, tiles: bool) {
    if let Some(axis) = joined_axis(&writer) {
        return parts(writer, axis);
    }
    if !tiles && let Some(runs) = crossed_axes(&mut writer) {
        return transposing(writer, runs);
    }
    if !tiles && let Some(patch) = Patch::choose(&mut writer) {
        return patch.write(writer);
    }
    let (graph, group) = (writer.graph, writer.group);
    let per_byte = group.stores.iter().map(|&stored| (8 / graph[stored].dtype.bits()).max(1)).max().unwrap_or(1);
    let lanes = if tiles { 1 } else { writer.lanes().max(per_byte) };
    let numbers = group.members.iter().filter(|&&member| graph[member].op.is_elementwise() && graph[member].count() == Dim::ONE);
    let is_random = numbers.count() > 8;
    let is_large = !tiles && (group.members.len() <= SHORT || is_random) && graph.sizes.usually_reaches(count, LARGE);
    let runs = if is_large { (VECTOR_BYTES / lanes).clamp(2, 4) } else { 1 };
    let runs = if is_large { crate::families::scan::knob("SX_RUNS", runs) } else { runs };
    let (block_span, run_span) = (THREADS * runs * lanes, THREADS * lanes);
    let last_run = (runs - 1) * run_span;

    let mut block = Block::new(&mut writer, if tiles { VECTOR_BYTES } else { lanes });
    let first = Dim::index(0, (count - last_run).div_floor(lanes)) * lanes;
    let mut results: Vec<(Value, Dim, Vec<Element>)> = Vec::new();
    for (run, &stored) in (0..runs).flat_map(|run| group.stores.iter().map(move |stored| (run, stored))) {
        let length = if tiles { graph.sizes.fix(graph[stored].columns()) as usize } else { lanes };
        let start = if tiles { first * length } else { first + run * run_span };
        let element = |lane: usize| {
            let position = match tiles {
                true => block.in_row(stored, first, lane.into(), length.into()),
                false => Position::flat(start + lane),
            };
            block.evaluate(stored, &position, &Vec::new())
        };
        results.push((stored, start, (0..length).map(element).collect()));
    }
    for (stored, start, elements) in &results {
        block.store(*stored, *start, elements, &Vec::new());
    }
    // A tensor is quantized as soon as its range is known, when the part that was written last is still in the cache.
    let is_fresh = block.loaded().any(|(value, _)| block.writer.lowering.sought.contains_key(&value));
    let number = if is_fresh { "gridDim.x - 1 - blockIdx.x" } else { "blockIdx.x" };
    let mut overlaps = Overlaps::default();
    note_overlaps(&block, &mut overlaps);
    let (end, _) = block.index(count);
    let whole = block.finish_with(WAIT);

    let mut body = format!(
        "release_dependents();\nconst Index i0 = Index({number}) * {} + threadIdx.x;\n\
         if (i0 * {lanes} + {} <= {end}) {{\n{}}}",
        THREADS * runs,
        last_run + lanes,
        indented(&whole)
    );
    if count.mod_floor(if runs == 1 { lanes } else { block_span }) != Dim::ZERO {
        let mut block = Block::new(&mut writer, per_byte);
        let first = Dim::index(1, count.div_ceil(per_byte)) * per_byte;
        let mut results = Vec::new();
        for &stored in &group.stores {
            let element = |lane: usize| {
                let inside = if lane == 0 { Vec::new() } else { vec![count - 1 - first - lane] };
                block.evaluate(stored, &Position::flat(first + lane), &inside)
            };
            results.push((stored, (0..per_byte).map(element).collect::<Vec<_>>()));
        }
        results.iter().for_each(|(stored, elements)| block.store(*stored, first, elements, &Vec::new()));
        note_overlaps(&block, &mut overlaps);
        body += &format!(
            " else {{\n  {WAIT}  #pragma unroll 1\n  for (Index k = 0; k < {}; k += {per_byte}) {{\n    \
             const Index i1 = (i0 * {lanes} + k / {lanes} * {run_span} + k % {lanes}) / {per_byte};\n    \
             if (i1 * {per_byte} >= {end}) break;\n{}  }}\n}}",
            runs * lanes,
            indented(&indented(&block.finish_with("")))
        );
    }
    for ((stored, loaded), _) in overlaps.into_iter().filter(|&(_, is_safe)| is_safe) {
        writer.lowering.allow_in_place(stored, loaded);
    }
    writer.launch_beside("map", Geometry::new(count.div_ceil(block_span), THREADS as u32), &body);
}

/// For each stored and each loaded value, whether a thread loads only elements that it stores itself afterwards.
type Overlaps = FxHashMap<(Value, Value), bool>;

fn note_overlaps(block: &Block, overlaps: &mut Overlaps) {
    let graph = block.writer.graph;
    for (loaded, position) in block.loaded() {
        for &stored in &block.writer.group.stores {
            let same_width = graph[stored].dtype.bits() == graph[loaded].dtype.bits().max(8);
            *overlaps.entry((stored, loaded)).or_insert(true) &=
                same_width && block.stored.contains(&(stored, position));
        }
    }
}
