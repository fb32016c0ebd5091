//! Projections of one row through `kernels/projection_row.cuh`.

use sardonyx_compiler::{Group, Opaque, Strided};
use sardonyx_ir::{DType, Graph, Projection, ProjectionOperands, Value, Weights};

use crate::codegen::{Geometry, Writer, literal, stored_type};
use crate::lower::Lowering;

/// How many loads of 16 bytes a thread should have in flight.
const LOADS: usize = 8;
const WARPS: usize = 8;

pub(in crate::families) fn opaque(graph: &Graph, value: Value, op: Projection) -> Opaque {
    let ProjectionOperands { input, factors, .. } = op.operands(&graph[value].inputs);
    Opaque { reads: vec![input], computes: factors.into_iter().collect(), takes_epilogue: true }
}

/// The C++ type of a matrix.
fn matrix_type(graph: &Graph, dtype: DType, matrix: Weights<Value>) -> String {
    let (values, sizes) = (&graph[matrix.values], &graph.sizes);
    let k = sizes.fix(values.columns());
    let block = matrix.blocks.map_or(k, |[scales, _]| k / sizes.fix(graph[scales].columns()));
    let zero = matrix.blocks.map_or(0.0, |[_, zeros]| graph.scalar(zeros).unwrap_or(-1.0));
    format!("Weights<{}, {k}, {}, {block}, {zero}>", stored_type(dtype), values.dtype.bits())
}

/// A C++ matrix. Its parts are dense views of constants.
fn matrix(writer: &mut Writer, matrix: Weights<Value>) -> String {
    let graph = writer.graph;
    let zeros = matrix.blocks.map(|[_, zeros]| zeros).filter(|&zeros| graph.scalar(zeros).is_none());
    let parts = [Some(matrix.values), matrix.blocks.map(|[scales, _]| scales), zeros];
    let pointer = |part: Option<Value>| part.map_or("nullptr".into(), |part| writer.operand(&Strided::of(graph, part)));
    format!("{{{}}}", parts.map(pointer).join(", "))
}

/// How a block's warps divide its work, as `RowProjection` names it.
#[derive(Clone, Copy)]
struct Layout {
    along: usize,
    across: usize,
    pairs: usize,
}

impl Layout {
    /// For `pairs` pairs of rows, each of which a warp would read in `steps` loads.
    fn choose(pairs: usize, steps: usize, multiprocessors: usize) -> Self {
        // A matrix that is too small to give every multiprocessor a block is cut finer.
        let with_loads = |loads: usize| {
            let per_lane = |along: usize| steps.div_ceil(along);
            let fitting = (1..=2 * WARPS).filter(|&along| 2 * per_lane(along) <= loads);
            let waste = |&along: &usize| (per_lane(along) * along * 8 / steps, along > WARPS, along);
            let along = fitting.min_by_key(waste).unwrap_or(2 * WARPS);
            Self { along, across: (WARPS / along).max(1), pairs: (loads / 2 / per_lane(along)).max(1) }
        };
        let mut choices = [LOADS, LOADS / 2].into_iter().map(with_loads);
        let fills = |layout: &Self| pairs.div_ceil(layout.across * layout.pairs) * 8 >= multiprocessors * 7;
        choices.find(fills).unwrap_or_else(|| with_loads(2))
    }
}

pub(in crate::families) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value, op: Projection) {
    let (graph, multiprocessors) = (lowering.graph, lowering.target.multiprocessors as usize);
    let (node, ProjectionOperands { input, factors, matrices }) = (&graph[anchor], op.operands(&graph[anchor].inputs));
    let [n, k] = [anchor, input].map(|value| graph.sizes.fix(graph[value].columns()) as usize);
    let row_bytes = graph[matrices[0].values].dtype.bytes(k);
    let Layout { along, across, pairs } =
        Layout::choose((n * matrices.len()).div_ceil(2), row_bytes.div_ceil(32 * 16), multiprocessors);
    let rows = 2 * pairs * across;
    let is_staged = op.norm.is_some() || matrices[0].blocks.is_some();
    let shared_bytes = rows * (8 * along + 4) * 4 + 256 + if is_staged { 2 * k } else { 0 };

    let mut writer = Writer::new(lowering, group);
    writer.include("projection_row.cuh");
    writer.flops = (2 * n * k * matrices.len()).into();
    let body = format!(
        "const auto epilogue = {};\nconst auto factors = {};\n\
         using Kernel = RowProjection<{}, {along}, {across}, {pairs}, {}, {}>;\n\
         static_assert(sizeof(Kernel::Shared) <= {shared_bytes});\n\
         Kernel{{}}.run({}, {}, {}, {n}, factors, {}, epilogue);",
        writer.epilogue(anchor, 1),
        factors.map_or("[](Index, Index) { return 0; }".into(), |factors| writer.reader(factors, 8)),
        matrix_type(graph, node.dtype, matrices[0]),
        op.is_gated,
        op.norm.map_or(0, |norm| norm.length),
        writer.pointer(input),
        matrix(&mut writer, matrices[0]),
        matrix(&mut writer, matrices[matrices.len() - 1]),
        literal(DType::F32, op.norm.map_or(0.0, |norm| f32::from_bits(norm.epsilon_bits).into())),
    );
    let geometry = Geometry::new((n * matrices.len()).div_ceil(rows).into(), (32 * along * across) as u32);
    writer.launch("projection", Geometry { shared_bytes: shared_bytes as u32, resident_blocks: 1, ..geometry }, &body);
}
