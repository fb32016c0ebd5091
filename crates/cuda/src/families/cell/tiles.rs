//! Recurrent layers whose steps are matrix products, through `kernels/cell_tiles.cuh`.

use sardonyx_compiler::{Group, PANEL_BYTES};
use sardonyx_ir::{Cell, DType, Dim};

use super::Layers;
use crate::codegen::{Geometry, Writer};
use crate::lower::Lowering;
use crate::program::{Pointer, Target, TensorMap};

/// A batch that varies gets the tile that suits the first of these not below it, or else the last.
const BATCH_CLASSES: [i64; 6] = [16, 32, 64, 128, 256, 1024];

/// The kernel counts sequences in 32 bits.
const MOST_BATCH: i64 = 1 << 28;

const START_THREADS: u32 = 512;
const WARPS: usize = 8;
const MOST_STAGES: usize = 8;

/// More weights than this don't stay in the cache.
const CACHED_BYTES: usize = 24 << 20;

/// The rows of a warpgroup.
const GROUP_ROWS: usize = 64;

/// Shared memory for barriers and the like.
const SPARE_BYTES: usize = 2048;

#[derive(Debug, Clone, Copy)]
pub(super) struct Tile {
    rows: usize,
    units: usize,
    columns: usize,
    has_warpgroups: bool,
}

/// The C++ type and value that multiply a tile, and the launch that they need.
struct Steps {
    kind: String,
    value: String,
    threads: usize,
    shared_bytes: usize,
}

impl Tile {
    /// The tile whose steps should be shortest, if the kernel can take these layers.
    pub fn choose(all: &Layers, target: Target) -> Option<Self> {
        let sizes = &all.graph.sizes;
        if all.dtype != DType::F32 || !sizes.less(all.batch, MOST_BATCH) {
            return None;
        }
        let batch = sizes.constant_or_class(all.batch, &BATCH_CLASSES) as usize;
        // The copy engine is slow to fill rows past the end.
        let has_warpgroups = target.is_hopper() && all.use_tf32 && 2 * batch > GROUP_ROWS;
        let of = |rows, units| Self { rows, units, columns: units * all.products, has_warpgroups };
        let tiles = [16, 32, 64, 128].into_iter().flat_map(|rows| [4, 8, 16, 32, 64].map(|units| of(rows, units)));
        tiles.filter(|tile| tile.is_possible(all)).min_by_key(|tile| tile.nanoseconds(all, batch, target))
    }

    fn is_possible(self, all: &Layers) -> bool {
        let fits = if self.has_warpgroups { self.rows >= GROUP_ROWS && self.units >= 8 } else { self.columns <= 128 };
        fits && self.columns.is_multiple_of(16) && (all.use_tf32 || self.rows * self.columns <= 64 * 128)
    }

    /// A rough time for one step, which only ranks the tiles.
    fn nanoseconds(self, all: &Layers, batch: usize, target: Target) -> usize {
        let tiles = all.layers * batch.div_ceil(self.rows) * all.hidden.div_ceil(self.units);
        let (rim, area) = (self.rows + self.columns, self.rows * self.columns);
        let panel = 2 * rim + area / if all.use_tf32 { 32 } else { 8 };
        tiles.div_ceil(target.multiprocessors as usize) * (2000 + area / 4 + all.panels() * panel)
    }

    pub fn launch(self, lowering: &mut Lowering, group: &Group, all: &Layers) {
        let (bands, blocks) = (all.batch.div_ceil(self.rows) * all.layers, lowering.target.multiprocessors as usize);
        let hidden = lowering.scratch(all.batch * all.dtype.bytes(2 * all.layers * all.pitch()));
        let counters = lowering.scratch((bands + 1) * 8);
        let declare = |writer: &mut Writer| {
            writer.include("cell_tiles.cuh");
            (
                all.declaration(writer),
                format!("layers, {}, {}", writer.memory("f32", hidden), writer.memory("u64", counters)),
            )
        };
        let mut writer = Writer::new(lowering, group);
        let (layers, members) = declare(&mut writer);
        let body = format!("{layers}start_tiles({members}, {});", writer.long(bands));
        writer.launch("cell_start", Geometry::new(blocks.into(), START_THREADS), &body);

        let mut writer = Writer::new(lowering, group);
        let (layers, members) = declare(&mut writer);
        let Steps { kind, value, threads, shared_bytes } = if self.has_warpgroups {
            self.by_warpgroups(&mut writer, all, hidden)
        } else {
            self.by_warps(&mut writer, all)
        };
        let body = format!(
            "{layers}TiledCell<Layers, {kind}, {}> cell{{{members}, {value}}};\n{}",
            all.layers * all.weight_bytes() > CACHED_BYTES,
            all.run(&mut writer)
        );
        let geometry = Geometry::new(blocks.into(), threads as u32);
        writer.launch(
            "cell_tiles",
            Geometry { shared_bytes: shared_bytes as u32, resident_blocks: 1, ..geometry },
            &body,
        );
    }

    /// The bytes of a tile's sums in shared memory.
    fn sum_bytes(self) -> usize {
        self.rows * (self.columns + 8) * 4
    }

    fn by_warps(self, writer: &mut Writer, all: &Layers) -> Steps {
        let (Self { rows, units, columns, .. }, target) = (self, writer.lowering.target);
        let across = 1 << (columns / 32).max(1).ilog2();
        let down = (rows / 32).clamp(1, WARPS / across);
        let deep = (WARPS / (down * across)).min(4);
        let stage_bytes = (rows + columns) * deep * PANEL_BYTES;
        let room = (target.shared_bytes as usize - SPARE_BYTES) / stage_bytes;
        let stages = room.min(all.panels().div_ceil(deep) + 1).min(MOST_STAGES);
        let product =
            format!("MmaProduct<f32, {}, {rows}, {columns}, {down}, {across}, {deep}, {stages}, 1>", !all.use_tf32);
        Steps {
            kind: format!("MmaSteps<{product}, {rows}, {units}>"),
            value: format!("{{{{int(layers.batch), {columns}, {}}}}}", all.pitch()),
            threads: 32 * down * across * deep,
            shared_bytes: (stages * stage_bytes).max(deep * self.sum_bytes()),
        }
    }

    fn by_warpgroups(self, writer: &mut Writer, all: &Layers, hidden: Pointer) -> Steps {
        let (Self { rows, units, columns, .. }, target, pitch) = (self, writer.lowering.target, all.pitch());
        writer.include_wgmma(columns);
        writer.include("cell_tiles_hopper.cuh");
        let weights = writer.lowering.pointer(all.graph[all.value].inputs[1]);
        let mut map = |pointer, height: Dim, matrices: usize, tile: [usize; 2]| {
            writer.tensor_map(TensorMap {
                pointer,
                dtype: all.dtype,
                tf32: true,
                sizes: vec![pitch.into(), height, matrices.into()],
                strides: vec![(4 * pitch).into(), height * (4 * pitch)],
                tile: [PANEL_BYTES / 4, tile[0], tile[1]].map(|length| length as u32).into(),
                swizzle_bytes: PANEL_BYTES as u32,
                windows: Vec::new(),
            })
        };
        let states = map(hidden, all.batch, 2 * all.layers, [rows, 1]);
        let weights = map(weights, all.hidden.into(), all.layers * all.products, [units, all.products]);
        let (groups, stage_bytes) = (rows / GROUP_ROWS, (rows + columns) * PANEL_BYTES);
        let stages = ((target.shared_bytes as usize - SPARE_BYTES) / stage_bytes).min(2 * MOST_STAGES);
        let product = format!(
            "HopperProduct<f32, false, {GROUP_ROWS}, {groups}, false, {columns}, {stages}, 4, 1, 1, false, false>"
        );
        Steps {
            kind: format!("HopperSteps<{product}, {stages}, {units}>"),
            value: format!("{{{{{rows}, {columns}, {pitch}}}, {states}, {weights}}}"),
            threads: 128 * groups + 32,
            shared_bytes: stages * stage_bytes + SPARE_BYTES / 4,
        }
    }
}

impl Layers<'_> {
    /// The distance between the rows of the weights, and of the tiles' hidden states.
    fn pitch(&self) -> usize {
        self.hidden.next_multiple_of(Cell::ROW_MULTIPLE)
    }

    fn panels(&self) -> usize {
        self.dtype.bytes(self.hidden).div_ceil(PANEL_BYTES)
    }
}
