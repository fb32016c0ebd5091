//! The drawing of a token, through `kernels/choice.cuh`.

use sardonyx_compiler::{Group, Opaque};
use sardonyx_ir::{Dim, Graph, Value};

use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;

/// How many runs a vocabulary is cut into. A run's length is a multiple of four.
const RUNS: usize = 1024;
const WARPS: usize = 8;

pub(in crate::families) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let inputs = &graph[value].inputs;
    Opaque { reads: vec![inputs[2]], computes: inputs[..2].to_vec(), takes_epilogue: false }
}

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    let graph = lowering.graph;
    let [logits, noise, limits] = [0, 1, 2].map(|number| graph[anchor].inputs[number]);
    let count = graph.sizes.fix(graph[logits].count()) as usize;
    let run = count.div_ceil(RUNS).next_multiple_of(4);
    let bytes = RUNS * (8 * run + 20);
    let scratch = lowering.scratch(bytes.into());
    let declare = |writer: &mut Writer| {
        writer.include("choice.cuh");
        format!(
            "auto& summary = *static_cast<Summary<{RUNS}, {run}>*>({});\nstatic_assert(sizeof(summary) == {bytes});\n",
            writer.memory("void", scratch)
        )
    };

    let mut writer = Writer::new(lowering, group);
    let body = format!(
        "{}const auto logits = {};\nconst auto noise = {};\nsummary.fill<{}>(logits, noise, {}, {count});",
        declare(&mut writer),
        writer.reader(logits, 1),
        writer.reader(noise, 1),
        needs_no_kernel(graph, group, noise),
        writer.pointer(limits),
    );
    writer.launch("summary", Geometry::new((RUNS / WARPS).into(), 32 * WARPS as u32), &body);

    let mut writer = Writer::new(lowering, group);
    let body = format!(
        "{}__shared__ Choice<{run}>::Shared shared;\nChoice<{run}>{{summary, shared}}.run({}, {});",
        declare(&mut writer),
        writer.pointer(limits),
        writer.pointer(anchor),
    );
    writer.launch("choice", Geometry::new(Dim::ONE, RUNS as u32), &body);
}

/// Whether `group` computes `value` from memory that no kernel writes.
fn needs_no_kernel(graph: &Graph, group: &Group, value: Value) -> bool {
    let mut found: Vec<Value> = Vec::new();
    for &member in &group.members {
        if graph[member].inputs.iter().all(|input| found.contains(input) || graph.is_given(*input)) {
            found.push(member);
        }
    }
    found.contains(&value)
}
