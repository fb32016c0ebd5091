//! Linear attention through `kernels/recurrence.cuh`.

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{DType, Dim, Graph, Op, Recurrence, RecurrenceOperands, Value};

use crate::codegen::{Geometry, Writer, literal, stored_type};
use crate::lower::Lowering;

/// The columns of the state that a block takes.
const SLAB: usize = 16;
const THREADS: u32 = 9 * 32;

pub(in crate::families) fn opaque(graph: &Graph, value: Value) -> Opaque {
    if !super::is_first_result(graph, value) {
        return Opaque::default();
    }
    let RecurrenceOperands { query, key, value, decay, rate, state } = RecurrenceOperands::of(&graph[value].inputs);
    let mut reads = vec![state];
    // Every block of a head would compute these anew, which only pays where it saves a launch for one token.
    if graph[value].shape[1] != Dim::ONE {
        reads.extend([query, key, value].map(|operand| Strided::of(graph, operand).base));
    }
    Opaque { reads, computes: vec![query, key, value, decay, rate], takes_epilogue: false }
}

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, op: Recurrence) {
    let graph = lowering.graph;
    let RecurrenceOperands { query, key, value, decay, rate, state } = RecurrenceOperands::of(&graph[anchor].inputs);
    let kinds = [(false, value), (true, state)]
        .map(|(is_state, like)| (Op::Recurrence(op.giving(is_state)), graph[like].bytes()));
    let Some([(_, output), (last, present)]) = super::results(lowering, anchor, kinds) else { return };
    if let Some(last) = last.filter(|_| !super::is_read_by(graph, group, state)) {
        lowering.allow_in_place(last, state);
    }
    let [batch, tokens, heads] = [0, 1, 2].map(|axis| graph[value].shape[axis]);
    let [rows, columns, decays] = [key, value, decay].map(|x| graph.sizes.fix(graph[x].columns()) as usize);
    let (height, lanes) = (rows.next_multiple_of(64), super::lanes(rows, 4));
    let chunk = if tokens == Dim::ONE { 1 } else { (2048 / height).min(16) };
    let shared_bytes = 2 * chunk * 4 * (2 * height + if decays > 1 { height } else { 4 } + SLAB + SLAB * 18 + 4);

    let mut writer = Writer::new(lowering, group);
    writer.include("recurrence.cuh");
    let mut body = String::new();
    let operands =
        [("query", query, lanes), ("key", key, lanes), ("value", value, 1), ("decay", decay, 1), ("rate", rate, 1)];
    for (name, operand, lanes) in operands {
        body += &format!("const auto {name} = {};\n", writer.reader(operand, lanes));
    }
    body += &format!(
        "using Kernel = Recurrence<{rows}, {columns}, {decays}, {lanes}, {chunk}, {}, {}>;\n\
         static_assert(2 * sizeof(Kernel::Staged) <= {shared_bytes});\n\
         Kernel{{u32({}), u32({})}}.run<{}>(query, key, value, decay, rate, {}, {}, {}, {});",
        op.corrects,
        op.normalizes,
        writer.int(tokens),
        writer.int(heads),
        super::is_given(graph, state),
        writer.pointer(state),
        writer.memory(&stored_type(graph[state].dtype), present),
        writer.memory(&stored_type(graph[value].dtype), output),
        literal(DType::F32, op.scale().into()),
    );
    let geometry = Geometry::new(batch * heads * columns.div_ceil(SLAB), THREADS);
    writer.launch("recurrence", Geometry { shared_bytes: shared_bytes as u32, resident_blocks: 1, ..geometry }, &body);
}
