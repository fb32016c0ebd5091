//! One token's attention over a cache, through `kernels/step.cuh`.

use std::f64::consts::LOG2_E;

use sardonyx_compiler::{Group, Opaque};
use sardonyx_ir::{DType, Dim, Graph, Op, Sizes, Step, StepOperands, StepResult, Value};

use crate::codegen::{Geometry, Writer, literal, stored_type};
use crate::lower::Lowering;
use crate::program::{Pointer, Target};

/// How many queries of a key head make a team, whose blocks read the cache once for all of them.
const TEAM: usize = 8;

/// A longer cache gets twice the warps, as do heads so wide that a warp holds half as many keys.
const SHORT_CACHE: i64 = 2048;

/// How a team divides its cache, as `Step` names it.
#[derive(Clone, Copy)]
struct Layout {
    blocks: usize,
    warps: usize,
    tiles: usize,
}

impl Layout {
    /// The more teams there are, the fewer blocks each needs to fill the GPU, and the less there is to merge.
    fn choose(sizes: &Sizes, teams: Dim, size: usize, capacity: Dim, target: Target) -> Self {
        let (multiprocessors, tiles) = (i64::from(target.multiprocessors), if size <= 64 { 2 } else { 1 });
        if sizes.at_most(teams * 4, multiprocessors) {
            Self { blocks: 8, warps: if size <= 64 && sizes.at_most(capacity, SHORT_CACHE) { 4 } else { 8 }, tiles }
        } else if sizes.at_most(teams, multiprocessors) {
            Self { blocks: 2, warps: 8, tiles }
        } else {
            Self { blocks: 1, warps: if sizes.at_most(teams, 2 * multiprocessors) { 8 } else { 4 }, tiles }
        }
    }
}

pub(in crate::families) fn opaque(graph: &Graph, value: Value) -> Opaque {
    if !super::is_first_result(graph, value) {
        return Opaque::default();
    }
    let StepOperands { query, new, past, places, tables } = StepOperands::of(&graph[value].inputs);
    let reads = past.into_iter().chain([places]).chain(tables.into_iter().flatten()).collect();
    Opaque { reads, computes: vec![query, new[0], new[1]], takes_epilogue: false }
}

/// The memory of the output and of the two caches, unless `anchor` is not the result that launches the kernel.
fn results(lowering: &mut Lowering, group: &Group, anchor: Value, step: Step) -> Option<[Pointer; 3]> {
    let graph = lowering.graph;
    let StepOperands { query, new, past, .. } = StepOperands::of(&graph[anchor].inputs);
    let cache_bytes = graph[new[0]].bytes() * step.capacity;
    let kinds = [
        (StepResult::Attended, graph[query].bytes()),
        (StepResult::Keys, cache_bytes),
        (StepResult::Values, cache_bytes),
    ];
    let results =
        super::results(lowering, anchor, kinds.map(|(result, bytes)| (Op::Step(step.giving(result)), bytes)))?;
    for (past, &(present, _)) in past.into_iter().zip(&results[1..]) {
        let may_be_overwritten = step.capacity == graph[past].shape[2] && !super::is_read_by(graph, group, past);
        if let Some(present) = present.filter(|_| may_be_overwritten) {
            lowering.allow_in_place(present, past);
        }
    }
    Some(results.map(|(_, memory)| memory))
}

/// A step as its kernel takes it.
struct Problem {
    step: Step,
    operands: StepOperands<Value>,
    dtype: DType,
    size: usize,
    key_heads: usize,
    /// How many heads share a key head.
    sharing: usize,
    teams: Dim,
    layout: Layout,
    merging: Merging,
}

/// Where a team's partial results meet, as the kernel's header names it.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Merging {
    WithinBlock,
    ThroughCluster,
    /// In a second kernel.
    ThroughMemory,
}

impl Problem {
    fn of(graph: &Graph, anchor: Value, step: Step, target: Target) -> Self {
        let operands = StepOperands::of(&graph[anchor].inputs);
        let (query, cache) = (&graph[operands.query].shape, &graph[operands.past[0]].shape);
        let [heads, size, key_heads] = [query[1], query[3], cache[1]].map(|size| graph.sizes.fix(size) as usize);
        let sharing = heads / key_heads;
        let teams = query[0] * cache[1] * sharing.div_ceil(TEAM);
        let layout = Layout::choose(&graph.sizes, teams, size, step.capacity, target);
        let merging = match layout.blocks {
            1 => Merging::WithinBlock,
            _ if target.is_hopper() => Merging::ThroughCluster,
            _ => Merging::ThroughMemory,
        };
        Self { step, operands, dtype: graph[anchor].dtype, size, key_heads, sharing, teams, layout, merging }
    }

    /// Of one block.
    fn partial_bytes(&self) -> usize {
        let Layout { blocks, warps, .. } = self.layout;
        self.sharing.min(TEAM).next_multiple_of(blocks) * warps * (self.size.next_multiple_of(64) + 4) * 4
    }

    fn shared_bytes(&self) -> usize {
        let partials = if self.merging == Merging::ThroughMemory { 0 } else { self.partial_bytes() + 16 };
        10 * (2 * self.size.next_multiple_of(64) + 64) + partials
    }

    /// C++ that defines `kernel`.
    fn declare(&self, writer: &mut Writer) -> String {
        let Self { step, size, key_heads, sharing, layout: Layout { blocks, warps, tiles }, .. } = *self;
        let (graph, StepOperands { past, tables, .. }) = (writer.graph, self.operands);
        let (table_rows, pairs) =
            tables.map_or((Dim::ONE, 0), |[cos, _]| (graph[cos].shape[0], graph.sizes.fix(graph[cos].shape[1])));
        let is_early = past.iter().chain(tables.iter().flatten()).all(|&given| graph.is_given(given));
        let (scale, cap) = if step.cap() > 0.0 {
            (step.scale() / step.cap(), step.cap() * LOG2_E)
        } else {
            (step.scale() * LOG2_E, 0.0)
        };
        writer.include(if self.merging == Merging::ThroughCluster { "step_hopper.cuh" } else { "step.cuh" });
        format!(
            "using Kernel = Step<{}, {size}, {sharing}, {pairs}, {}, {blocks}, {warps}, {tiles}, {is_early}>;\n\
             static_assert(sizeof(Kernel::Shared) <= {} && sizeof(Kernel::Partials) == {});\n\
             const Kernel kernel{{{key_heads}, {}, {}, {}, {}, {}, {}}};\n",
            stored_type(self.dtype),
            step.interleaved,
            self.shared_bytes(),
            self.partial_bytes(),
            writer.int(step.capacity),
            writer.int(graph[past[0]].shape[2]),
            writer.int(table_rows),
            step.window.unwrap_or(i64::MAX).min(i32::MAX.into()),
            literal(DType::F32, scale),
            literal(DType::F32, cap),
        )
    }
}

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, step: Step) {
    let Some([output, keys, values]) = results(lowering, group, anchor, step) else { return };
    let problem = Problem::of(lowering.graph, anchor, step, lowering.target);
    let Problem { size, teams, layout: Layout { blocks, warps, .. }, merging, .. } = problem;
    let (StepOperands { query, new, past, places, tables }, element) = (problem.operands, stored_type(problem.dtype));
    let scratch =
        (merging == Merging::ThroughMemory).then(|| lowering.scratch(teams * blocks * problem.partial_bytes()));
    let origin = &lowering.graph[anchor].origin;

    let mut writer = Writer::new(lowering, group);
    let mut body = problem.declare(&mut writer);
    for (name, operand) in [("query", query), ("key", new[0]), ("value", new[1])] {
        body += &format!("const auto {name} = {};\n", writer.reader(operand, 8));
    }
    body += &format!(
        "kernel.run(query, key, value, {{{}}}, {{{}}}, {{{}}}, {}, {}, {});",
        past.map(|past| writer.pointer(past)).join(", "),
        [keys, values].map(|present| writer.memory(&element, present)).join(", "),
        tables.map_or("nullptr, nullptr".into(), |tables| tables.map(|table| writer.pointer(table)).join(", ")),
        writer.pointer(places),
        match scratch {
            None => format!("{merging:?}<Kernel>{{{}}}", writer.memory(&element, output)),
            Some(scratch) => through_memory(&mut writer, scratch),
        },
        writer.fault(format!("{origin}: the new token lies outside the cache or the rotary tables; they may be full")),
    );
    let geometry = Geometry::new(teams * blocks, 32 * warps as u32);
    let attending = Geometry {
        shared_bytes: problem.shared_bytes() as u32,
        cluster: if merging == Merging::ThroughCluster { blocks as u32 } else { 1 },
        resident_blocks: if blocks == 1 && size <= 64 { 16 / warps as u32 } else { 1 },
        ..geometry
    };
    writer.launch("step", attending, &body);

    let Some(scratch) = scratch else { return };
    let mut writer = Writer::new(lowering, group);
    let body = problem.declare(&mut writer)
        + &format!("{}.merge(kernel, {});", through_memory(&mut writer, scratch), writer.memory(&element, output));
    writer.launch("step_merge", geometry, &body);
}

fn through_memory(writer: &mut Writer, scratch: Pointer) -> String {
    format!("ThroughMemory<Kernel>{{static_cast<Kernel::Partials*>({})}}", writer.memory("void", scratch))
}
