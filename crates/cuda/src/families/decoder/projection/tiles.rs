//! Projections of many rows by quantized weights, through `kernels/projection_tiles.cuh`.

use super::Problem;
use crate::codegen::{Geometry, Writer};
use crate::program::Target;

const WARPS: usize = 8;

/// As `TileProjection` names them.
#[derive(Clone, Copy)]
struct Tile {
    wide: usize,
    tokens: usize,
}

impl Tile {
    /// The tile that should finish first.
    fn choose(problem: &Problem, rows: usize, target: Target) -> Self {
        let tiles = [1, 2, 4, 8].into_iter().flat_map(|wide| [8, 16, 32, 64].map(|tokens| Self { wide, tokens }));
        let fitting = tiles.filter(|tile| tile.stages(problem, target) >= 4);
        let smallest = Self { wide: WARPS, tokens: 8 };
        fitting.min_by_key(|tile| tile.cycles(problem, rows, target)).unwrap_or(smallest)
    }

    fn deep(self) -> usize {
        WARPS / self.wide
    }

    /// A rough model: a step takes as long as its loads or its arithmetic.
    fn cycles(self, problem: &Problem, rows: usize, target: Target) -> usize {
        let blocks = rows.div_ceil(self.tokens) * problem.matrix_rows().div_ceil(16 * self.wide);
        let computing = 7 * self.tokens + 200;
        let step = (self.stage_bytes(problem) / 40).max(computing);
        blocks.div_ceil(target.multiprocessors as usize) * (problem.k.div_ceil(64 * self.deep()) * step + 500)
    }

    fn stage_bytes(self, problem: &Problem) -> usize {
        let (rows, chunks) = (16 * self.wide, self.deep() * problem.bits / 2);
        let words = self.deep() * if problem.block == 16 { 2 } else { 1 };
        let scales = 4 * rows * (words + if problem.zero.is_none() { words } else { 1 });
        (self.deep() * self.tokens * 128 + 16 * chunks * (rows + (8 / chunks).max(1)) + scales).next_multiple_of(1024)
    }

    /// Where there is room, two blocks share a multiprocessor: one's loads then hide behind the other's work.
    fn stages(self, problem: &Problem, target: Target) -> usize {
        let room = (target.shared_bytes as usize).min(111 << 10);
        (room / self.stage_bytes(problem)).min(8)
    }
}

pub(super) fn launch(mut writer: Writer, problem: &Problem) {
    let (target, rows) = (writer.lowering.target, problem.usual_rows(writer.graph));
    let tile @ Tile { wide, tokens } = Tile::choose(problem, rows, target);
    let (deep, is_gated) = (tile.deep(), problem.op.is_gated);
    let stages = tile.stages(problem, target).min(problem.k.div_ceil(64 * deep) + 1);
    let shared_bytes = (stages * tile.stage_bytes(problem)).max(WARPS * tokens * 64);
    let body = format!(
        "{}using Kernel = TileProjection<Matrix, {wide}, {deep}, {tokens}, {stages}, {is_gated}>;\n\
         static_assert(sizeof(Kernel::Shared) <= {shared_bytes});\n\
         Kernel{{{}, {}}}.run({}, epilogue);",
        problem.prelude(&mut writer, "projection_tiles.cuh", if is_gated { 1 } else { 2 }),
        writer.int(problem.m),
        problem.n,
        problem.arguments(&mut writer),
    );
    let blocks = problem.m.div_ceil(tokens) * problem.matrix_rows().div_ceil(16 * wide);
    let geometry =
        Geometry { shared_bytes: shared_bytes as u32, resident_blocks: 2, ..Geometry::new(blocks, 32 * WARPS as u32) };
    writer.launch("projection_tiles", geometry, &body);
}
