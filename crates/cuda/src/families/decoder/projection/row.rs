//! Projections of one row, through `kernels/projection_row.cuh`.

use sardonyx_ir::DType;

use super::Problem;
use crate::codegen::{Geometry, Writer, literal};

/// How many loads of 16 bytes a thread should have in flight.
const LOADS: usize = 8;
const WARPS: usize = 8;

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

pub(super) fn launch(mut writer: Writer, problem: &Problem) {
    let (&Problem { op, k, .. }, multiprocessors) = (problem, writer.lowering.target.multiprocessors as usize);
    let steps = (k * problem.bits).div_ceil(32 * 128);
    let Layout { along, across, pairs } = Layout::choose(problem.matrix_rows().div_ceil(2), steps, multiprocessors);
    let rows = 2 * pairs * across;
    let is_staged = op.norm.is_some() || problem.bits < 16;
    let shared_bytes = rows * (8 * along + 4) * 4 + 256 + if is_staged { 2 * k } else { 0 };
    let body = format!(
        "{}const auto factors = {};\n\
         using Kernel = RowProjection<Matrix, {along}, {across}, {pairs}, {}, {}, {}>;\n\
         static_assert(sizeof(Kernel::Shared) <= {shared_bytes});\n\
         Kernel{{}}.run({}, {}, factors, {}, epilogue);",
        problem.prelude(&mut writer, "projection_row.cuh", 1),
        problem.operands.factors.map_or("[](Index, Index) { return 0; }".into(), |factors| writer.reader(factors, 8)),
        op.is_gated,
        op.norm.map_or(0, |norm| norm.length),
        op.norm.is_some_and(|norm| norm.is_centred),
        problem.arguments(&mut writer),
        problem.n,
        literal(DType::F32, op.norm.map_or(0.0, |norm| f32::from_bits(norm.epsilon_bits).into())),
    );
    let geometry = Geometry::new(problem.matrix_rows().div_ceil(rows).into(), (32 * along * across) as u32);
    writer.launch("projection", Geometry { shared_bytes: shared_bytes as u32, resident_blocks: 1, ..geometry }, &body);
}
