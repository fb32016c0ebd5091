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

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, step: Step) {
    let (graph, target) = (lowering.graph, lowering.target);
    let (node, sizes) = (&graph[anchor], &graph.sizes);
    let StepOperands { query, new, past, places, tables } = StepOperands::of(&node.inputs);
    let (&[batch, heads, _, size], &[_, key_heads, past_rows, _]) =
        (&graph[query].shape[..], &graph[past[0]].shape[..])
    else {
        unreachable!("the operands of a step have four axes")
    };
    let cache_bytes = graph[new[0]].bytes() * step.capacity;
    let kinds = [
        (StepResult::Attended, graph[query].bytes()),
        (StepResult::Keys, cache_bytes),
        (StepResult::Values, cache_bytes),
    ];
    let kinds = kinds.map(|(result, bytes)| (Op::Step(step.giving(result)), bytes));
    let Some([(_, output), keys, values]) = super::results(lowering, anchor, kinds) else { return };
    for (past, (present, _)) in past.into_iter().zip([keys, values]) {
        if let Some(present) = present.filter(|_| step.capacity == past_rows && !super::is_read_by(graph, group, past))
        {
            lowering.allow_in_place(present, past);
        }
    }

    let (size, sharing) = (sizes.fix(size) as usize, (sizes.fix(heads) / sizes.fix(key_heads)) as usize);
    let (table_rows, pairs) =
        tables.map_or((Dim::ONE, 0), |[cos, _]| (graph[cos].shape[0], sizes.fix(graph[cos].shape[1])));
    let teams = batch * key_heads * sharing.div_ceil(TEAM);
    let Layout { blocks, warps, tiles } = Layout::choose(sizes, teams, size, step.capacity, target);
    let is_clustered = blocks > 1 && target.is_hopper();
    let is_early = past.iter().chain(tables.iter().flatten()).all(|&given| graph.is_given(given));
    let width = size.next_multiple_of(64);
    let partial_bytes = sharing.min(TEAM).next_multiple_of(blocks) * warps * (width + 4) * 4;
    let scratch = (blocks > 1 && !is_clustered).then(|| lowering.scratch(teams * blocks * partial_bytes));
    let shared_bytes = 10 * (2 * width + 64) + if scratch.is_none() { partial_bytes + 16 } else { 0 };
    let (scale, cap) =
        if step.cap() > 0.0 { (step.scale() / step.cap(), step.cap() * LOG2_E) } else { (step.scale() * LOG2_E, 0.0) };
    let element = stored_type(node.dtype);
    let declare = |writer: &mut Writer| {
        writer.include(if is_clustered { "step_hopper.cuh" } else { "step.cuh" });
        format!(
            "using Kernel = Step<{element}, {size}, {sharing}, {pairs}, {}, {blocks}, {warps}, {tiles}, {is_early}>;\n\
             static_assert(sizeof(Kernel::Shared) <= {shared_bytes} && sizeof(Kernel::Partials) == {partial_bytes});\n\
             const Kernel kernel{{{}, {}, {}, {}, {}, {}, {}}};\n",
            step.interleaved,
            sizes.fix(key_heads),
            writer.int(step.capacity),
            writer.int(past_rows),
            writer.int(table_rows),
            step.window.unwrap_or(i64::MAX).min(i32::MAX.into()),
            literal(DType::F32, scale),
            literal(DType::F32, cap),
        )
    };

    let geometry = Geometry::new(teams * blocks, 32 * warps as u32);
    let mut writer = Writer::new(lowering, group);
    let mut body = declare(&mut writer);
    for (name, operand) in [("query", query), ("key", new[0]), ("value", new[1])] {
        body += &format!("const auto {name} = {};\n", writer.reader(operand, 8));
    }
    body += &format!(
        "kernel.run(query, key, value, {{{}}}, {{{}}}, {{{}}}, {}, {}, {});",
        past.map(|past| writer.pointer(past)).join(", "),
        [keys, values].map(|(_, present)| writer.memory(&element, present)).join(", "),
        tables.map_or("nullptr, nullptr".into(), |tables| tables.map(|table| writer.pointer(table)).join(", ")),
        writer.pointer(places),
        match scratch {
            None if is_clustered => format!("ThroughCluster<Kernel>{{{}}}", writer.memory(&element, output)),
            None => format!("WithinBlock<Kernel>{{{}}}", writer.memory(&element, output)),
            Some(scratch) => through_memory(&mut writer, scratch),
        },
        writer.fault(format!(
            "{}: the new token lies outside the cache or the rotary tables; they may be full",
            node.origin
        )),
    );
    let cluster = if is_clustered { blocks as u32 } else { 1 };
    writer.launch(
        "step",
        Geometry {
            shared_bytes: shared_bytes as u32,
            cluster,
            resident_blocks: if blocks == 1 && size <= 64 { 16 / warps as u32 } else { 1 },
            ..geometry
        },
        &body,
    );
    if let Some(scratch) = scratch {
        let mut writer = Writer::new(lowering, group);
        let body = declare(&mut writer)
            + &format!("{}.merge(kernel, {});", through_memory(&mut writer, scratch), writer.memory(&element, output));
        writer.launch("step_merge", geometry, &body);
    }
}

fn through_memory(writer: &mut Writer, scratch: Pointer) -> String {
    format!("ThroughMemory<Kernel>{{static_cast<Kernel::Partials*>({})}}", writer.memory("void", scratch))
}
