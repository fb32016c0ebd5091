//! Linear attention through `kernels/recurrence.cuh`, or for many tokens `kernels/recurrence_chunks.cuh`.

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{DType, Dim, Graph, Op, Recurrence, RecurrenceOperands, Value};

use crate::codegen::{Geometry, Writer, literal, stored_type};
use crate::lower::Lowering;
use crate::program::Target;

/// The columns of the state that a block takes.
const SLAB: usize = 16;

/// From this many tokens on, chunks are faster.
const MANY_TOKENS: i64 = 16;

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
    let dtype = graph[value].dtype;
    // Chunks round the state to the others' type, and so need that to be the state's own.
    let is_half = dtype.is_half() && [query, key, state].iter().all(|&operand| graph[operand].dtype == dtype);
    let is_chunked = is_half
        && matches!((rows, columns % SLAB, decays), (64 | 128, 0, 1))
        && graph.sizes.at_most(MANY_TOKENS, tokens);
    let form = match is_chunked {
        true => Form::by_chunks(dtype, rows, columns, lowering.target),
        false => Form::by_tokens([rows, columns, decays], tokens == Dim::ONE, graph.is_given(state)),
    };

    let mut writer = Writer::new(lowering, group);
    writer.include(form.header);
    let mut body = String::new();
    let [keys, values] = form.lanes;
    for (name, operand, lanes) in
        [("query", query, keys), ("key", key, keys), ("value", value, values), ("decay", decay, 1), ("rate", rate, 1)]
    {
        body += &format!("const auto {name} = {};\n", writer.reader(operand, lanes));
    }
    body += &format!(
        "using Kernel = {}, {}, {}>;\nstatic_assert(Kernel::shared_bytes <= {});\n\
         Kernel{{u32({}), u32({})}}.run(query, key, value, decay, rate, {}, {}, {}, {});",
        form.template,
        op.corrects,
        op.normalizes,
        form.shared_bytes,
        writer.int(tokens),
        writer.int(heads),
        writer.pointer(state),
        writer.memory(&stored_type(graph[state].dtype), present),
        writer.memory(&stored_type(dtype), output),
        literal(DType::F32, op.scale().into()),
    );
    let geometry = Geometry::new(batch * heads * columns.div_ceil(SLAB), 32 * form.warps as u32);
    writer.launch(
        form.header.trim_end_matches(".cuh"),
        Geometry { shared_bytes: form.shared_bytes as u32, resident_blocks: 1, ..geometry },
        &body,
    );
}

/// What sets the two kernels apart.
struct Form {
    header: &'static str,
    /// Its name and first arguments.
    template: String,
    /// How many elements it reads at once of a query or key, and of a value.
    lanes: [usize; 2],
    warps: usize,
    shared_bytes: usize,
}

impl Form {
    fn by_tokens([rows, columns, decays]: [usize; 3], is_single: bool, is_early: bool) -> Self {
        let (height, lanes) = (rows.next_multiple_of(64), super::lanes(rows, 4));
        let chunk = if is_single { 1 } else { (2048 / height).min(16) };
        let floats = 2 * height + if decays > 1 { height } else { 4 } + SLAB + SLAB * 18 + 4;
        let template = format!("Recurrence<{rows}, {columns}, {decays}, {lanes}, {chunk}, {is_early}");
        Self { header: "recurrence.cuh", template, lanes: [lanes, 1], warps: 9, shared_bytes: 2 * chunk * 4 * floats }
    }

    fn by_chunks(dtype: DType, rows: usize, columns: usize, target: Target) -> Self {
        let chunk_bytes = 64 * (rows + 32) + 64 * (24 + 16 + 2);
        let helpers = (target.shared_bytes as usize / (2 * chunk_bytes)).min(7);
        let template = format!("ChunkedRecurrence<{}, {rows}, {columns}, {helpers}", stored_type(dtype));
        Self {
            header: "recurrence_chunks.cuh",
            template,
            lanes: [8, 8],
            warps: 1 + helpers,
            shared_bytes: 2 * helpers * chunk_bytes,
        }
    }
}
