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

/// Kernels with more members than this have work enough between their loads. They take several runs only to share the
/// work on single numbers, such as a random seed, if there are more of those than the next.
const SHORT: usize = 24;
const FEW_NUMBERS: usize = 8;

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
    let is_number = |&&member: &&Value| graph[member].op.is_elementwise() && graph[member].count() == Dim::ONE;
    let gains = group.members.len() <= SHORT || group.members.iter().filter(is_number).count() > FEW_NUMBERS;
    let is_large = !tiles && gains && graph.sizes.usually_reaches(count, LARGE);
    let runs = if is_large { (VECTOR_BYTES / lanes).clamp(2, 4) } else { 1 };
    let (map, mut overlaps) = (Map { count, tiles, lanes, runs, per_byte }, Overlaps::default());
    let (mut body, block_span) = (map.whole(&mut writer, &mut overlaps), THREADS * runs * lanes);
    if count.mod_floor(if runs == 1 { lanes } else { block_span }) != Dim::ZERO {
        body += &map.rest(&mut writer, &mut overlaps);
    }
    for ((stored, loaded), _) in overlaps.into_iter().filter(|&(_, is_safe)| is_safe) {
        writer.lowering.allow_in_place(stored, loaded);
    }
    writer.launch_beside("map", Geometry::new(count.div_ceil(block_span), THREADS as u32), &body);
}

#[derive(Clone, Copy)]
struct Map {
    count: Dim,
    tiles: bool,
    /// A thread takes `runs` of `lanes` neighbours each.
    lanes: usize,
    runs: usize,
    /// The most elements that a stored byte holds.
    per_byte: usize,
}

impl Map {
    /// The code of the threads whose runs are all there.
    fn whole(self, writer: &mut Writer, overlaps: &mut Overlaps) -> String {
        let (Self { count, tiles, lanes, runs, .. }, graph, group) = (self, writer.graph, writer.group);
        let run_span = THREADS * lanes;
        let last_run = (runs - 1) * run_span;
        let mut block = Block::new(writer, if tiles { VECTOR_BYTES } else { lanes });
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
        note_overlaps(&block, overlaps);
        let (end, _) = block.index(count);
        format!(
            "release_dependents();\nconst Index i0 = Index({number}) * {} + threadIdx.x;\n\
             if (i0 * {lanes} + {} <= {end}) {{\n{}}}",
            THREADS * runs,
            last_run + lanes,
            indented(&block.finish_with(WAIT))
        )
    }

    /// The `else` branch of the other threads, which go byte by byte or element by element.
    fn rest(self, writer: &mut Writer, overlaps: &mut Overlaps) -> String {
        let (Self { count, lanes, runs, per_byte, .. }, group) = (self, writer.group);
        let mut block = Block::new(writer, per_byte);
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
        note_overlaps(&block, overlaps);
        let ((end, _), run_span) = (block.index(count), THREADS * lanes);
        format!(
            " else {{\n  {WAIT}  #pragma unroll 1\n  for (Index k = 0; k < {}; k += {per_byte}) {{\n    \
             const Index i1 = (i0 * {lanes} + k / {lanes} * {run_span} + k % {lanes}) / {per_byte};\n    \
             if (i1 * {per_byte} >= {end}) break;\n{}  }}\n}}",
            runs * lanes,
            indented(&indented(&block.finish_with("")))
        )
    }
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
