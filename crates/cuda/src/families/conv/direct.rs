//! Convolutions without tensor cores, through `kernels/conv_direct.cuh`.

use sardonyx_compiler::Strided;
use sardonyx_ir::{Dim, Value};

use super::{Windows, has_filters_last};
use crate::codegen::{Geometry, Writer, stored_type};

const THREADS: usize = 128;

/// A thread takes several windows only if that leaves this many threads for each multiprocessor.
const BUSY_THREADS: usize = 512;

/// How many windows a thread may take, and the most inputs of a line that it may hold for them.
const RUNS: [usize; 4] = [4, 5, 6, 7];
const MOST_INPUTS: usize = 56;

/// The most taps of a line whose pixels a thread holds at a time.
const MOST_HELD: usize = 8;

pub(super) fn launch(mut writer: Writer, anchor: Value, windows: &Windows, weights: &Strided) {
    let (graph, node) = (writer.graph, &writer.graph[anchor]);
    let shape = &graph[node.inputs[1]].shape;
    let [filters, groups, depth] =
        [shape[0], windows.groups, shape[shape.len() - 1]].map(|size| graph.sizes.fix(size) as usize);
    let is_depthwise = depth == 1 && filters == groups;
    let together = if is_depthwise { filters } else { filters / groups };
    let mut lanes: usize = 1 << together.trailing_zeros().min(2);
    let mut inputs = if is_depthwise { lanes } else { 1 << depth.trailing_zeros().min(2) };
    while !windows.is_aligned(graph, inputs) {
        inputs /= 2;
    }
    if is_depthwise {
        lanes = inputs;
    }
    let threads = windows.usual_count(graph) * (filters / lanes);
    let is_large = threads >= RUNS[0] * BUSY_THREADS * writer.lowering.target.multiprocessors as usize;
    let taps = graph.sizes.fix(windows.slides[windows.slides.len() - 1].taps) as usize;
    let held = taps.div_ceil(taps.div_ceil(MOST_HELD));
    // A long sum keeps a multiprocessor busy with fewer threads.
    let is_large =
        is_large || taps > MOST_HELD && threads >= BUSY_THREADS * writer.lowering.target.multiprocessors as usize;
    let run = if is_large { run(windows, held, inputs) } else { 1 };

    writer.include("conv_direct.cuh");
    writer.flops = node.count() * Dim::product(&shape[1..]) * 2;
    let (line, count) = (windows.counts[windows.counts.len() - 1], windows.count());
    let body = format!(
        "const auto epilogue = {};\n{}\
         using Conv = DirectConv<{}, {filters}, {groups}, {depth}, {}, {lanes}, {inputs}, {run}, {held}, Geometry>;\n\
         Conv{{windows, {}}}.run({}, {}, {}, epilogue);",
        writer.epilogue(anchor, lanes),
        windows.declaration(&mut writer),
        stored_type(node.dtype),
        has_filters_last(weights, shape),
        writer.long(windows.channel_pitch()),
        writer.operand(&windows.view),
        writer.operand(weights),
        writer.int(count.div_floor(line)),
    );
    let threads = count.div_floor(line) * line.div_ceil(run) * (filters / lanes);
    writer.launch("conv_direct", Geometry::new(threads.div_ceil(THREADS), THREADS as u32), &body);
}

/// The number of windows that divides a line with the least waste.
fn run(windows: &Windows, held: usize, inputs: usize) -> usize {
    let (slide, line) = (windows.slides[windows.slides.len() - 1], windows.counts[windows.counts.len() - 1]);
    let pixels = |run: usize| (run - 1) * slide.stride as usize + held;
    let runs = RUNS.into_iter().filter(|&run| slide.dilation == 1 && pixels(run) * inputs.max(2) <= MOST_INPUTS);
    runs.min_by_key(|&run| line.as_constant().map_or(0, |line| (line as usize).next_multiple_of(run))).unwrap_or(1)
}
