//! The drawing of a token, through `kernels/choice.cuh`.

use sardonyx_compiler::Group;
use sardonyx_ir::{CHOICE_RUNS, Dim, Value};

use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    let mut writer = Writer::new(lowering, group);
    let (graph, inputs) = (writer.graph, &writer.graph[anchor].inputs);
    let pointers: Vec<_> = inputs.iter().chain([&anchor]).map(|&value| writer.pointer(value)).collect();
    let body = format!(
        "using Kernel = Choice<{CHOICE_RUNS}, {}>;\n__shared__ Kernel::Shared shared;\nKernel{{{}, shared}}.run({});",
        graph.sizes.fix(graph[inputs[0]].columns()),
        pointers[..2].join(", "),
        pointers[2..].join(", "),
    );
    writer.include("choice.cuh");
    writer.launch("choice", Geometry::new(Dim::ONE, CHOICE_RUNS as u32), &body);
}
