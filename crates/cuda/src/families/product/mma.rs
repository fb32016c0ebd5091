//! Products with few rows on any GPU's tensor cores, through `kernels/product_mma.cuh`.

use super::{MOST_MMA_ROWS, PANEL_BYTES, Product, Workload};
use crate::codegen::{Geometry, Writer};
use crate::program::Target;

/// A block's share of the result, and how many warps divide its rows, its columns and each step of k.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tile {
    rows: usize,
    columns: usize,
    warps: [usize; 3],
}

/// From the smallest to the largest.
const TILES: [Tile; 8] = [
    Tile { rows: 16, columns: 16, warps: [1, 1, 4] },
    Tile { rows: 16, columns: 32, warps: [1, 1, 4] },
    Tile { rows: 32, columns: 32, warps: [2, 1, 4] },
    Tile { rows: 32, columns: 64, warps: [2, 2, 2] },
    Tile { rows: 64, columns: 64, warps: [2, 2, 2] },
    Tile { rows: 128, columns: 16, warps: [4, 1, 1] },
    Tile { rows: 128, columns: 32, warps: [4, 1, 1] },
    Tile { rows: 128, columns: 64, warps: [4, 2, 1] },
];

impl Tile {
    /// The smallest tile whose blocks all run at once, since smaller ones read more in all but finish sooner.
    pub fn choose(work: Workload, target: Target) -> Self {
        let suits = |tile: &Self| {
            let is_filled = tile.rows <= work.m.next_multiple_of(16) && tile.columns < 2 * work.n.max(9);
            is_filled && work.allows(tile.columns) && (tile.rows < 128 || work.m > MOST_MMA_ROWS)
        };
        let tiles = || TILES.into_iter().filter(suits);
        let fits = |tile: &Self| work.tiles(tile.rows, tile.columns) <= target.multiprocessors as usize;
        tiles().find(fits).or(tiles().next_back()).unwrap_or(TILES[0])
    }

    pub fn launch(self, mut writer: Writer, product: &Product, work: Workload) {
        let Self { rows, columns, warps: [down, across, deep] } = self;
        let Product { m, n, k, ref b, .. } = *product;
        let stage_bytes = (rows + columns) * deep * PANEL_BYTES;
        let room = (writer.lowering.target.shared_bytes as usize).min(100 << 10) / stage_bytes;
        let stages = room.min(work.panels.div_ceil(deep) + 1).min(6);
        let lanes = 1 << work.n.trailing_zeros().min(2);
        let body = format!(
            "{}{}using Product = MmaProduct<{}, {}, {rows}, {columns}, {down}, {across}, {deep}, {stages}, {lanes}>;\n\
             Product{{{}, {}, {}}}.run(a, {{{}, {}}}, epilogue);",
            product.prelude(&mut writer, "product_mma.cuh", lanes),
            product.rows(&mut writer),
            product.element(),
            work.is_exact,
            writer.int(m),
            writer.int(n),
            writer.int(k),
            writer.operand(&b.view),
            writer.long(b.leading),
        );
        let geometry = Geometry {
            shared_bytes: (stages * stage_bytes).max(deep * rows * (columns + 8) * 4) as u32,
            resident_blocks: 1,
            ..Geometry::new(m.div_ceil(rows) * n.div_ceil(columns), (32 * down * across * deep) as u32)
        };
        writer.launch("product_mma", geometry, &body);
    }
}
