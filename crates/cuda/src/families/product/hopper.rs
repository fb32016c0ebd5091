//! Products of any size on Hopper, through `kernels/product_hopper.cuh`, whose parameters a [`Tile`] holds.

use sardonyx_ir::{DType, Dim};

use super::{DEEP_PANELS, Operand, PANEL_BYTES, Product, ROW_CLASSES, Workload};
use crate::codegen::{Geometry, Writer};
use crate::program::{Target, TensorMap};

/// Room for the barriers.
const BARRIER_BYTES: usize = 512;
const MOST_STAGES: usize = 16;

/// How many clusters of more than four blocks surely run at once.
const MOST_LARGE_CLUSTERS: usize = 14;

/// Weights of this size don't stay in the cache.
const STREAMED_BYTES: usize = 16 << 20;

/// As `HopperProduct` names and explains them.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tile {
    group_rows: usize,
    groups: usize,
    take_turns: bool,
    columns: usize,
    tall: usize,
    splits: usize,
}

impl Tile {
    /// The tile that should finish first, if the number of columns allows any.
    pub fn choose(work: Workload, target: Target) -> Option<Self> {
        let mut tiles = Vec::new();
        for (group_rows, groups, take_turns) in [(64, 1, false), (64, 2, false), (128, 2, true), (64, 2, true)] {
            for columns in (16..=256).step_by(16) {
                let tile = |splits| Self { group_rows, groups, take_turns, columns, tall: 1, splits };
                tiles.extend((1..=if work.is_exact { 8 } else { 4 }).map(tile));
            }
        }
        tiles.retain(|tile| tile.is_possible(work, target));
        let tiles =
            tiles.into_iter().map(|tile| Self { tall: if tile.streams_in_pairs(work) { 2 } else { 1 }, ..tile });
        let tile = tiles.min_by_key(|tile| tile.nanoseconds(work, target) as u64)?;
        let is_long = work.tiles(tile.rows(), tile.columns) >= 2 * target.multiprocessors as usize && work.m > 1024;
        let shares = is_long && !work.is_exact && tile.columns == 128;
        Some(Self { tall: if shares { 2 } else { tile.tall }, ..tile })
    }

    /// Whether two blocks should share each load of weights that come from memory. That also saves power, and so time.
    fn streams_in_pairs(self, work: Workload) -> bool {
        let down = work.m.div_ceil(self.rows());
        let halves = self.splits == 1 && self.rows() == 128 && self.width(work).is_multiple_of(64);
        halves && !work.is_exact && work.weight_bytes() >= STREAMED_BYTES && down.is_multiple_of(2)
    }

    /// Whether the tile moves so little that it beats cuBLASLt once the GPU runs into its power limit.
    pub fn is_frugal(self) -> bool {
        self.tall > 1 && self.columns == 256
    }

    fn is_possible(self, work: Workload, target: Target) -> bool {
        let most_columns = match self {
            _ if work.is_exact => 128,
            Self { groups: 2, take_turns: false, .. } => 256,
            // More leaves the epilogue few registers to load ahead with, which only a long k hides.
            Self { group_rows: 128, .. } if work.panels < 12 => 128,
            _ => 192,
        };
        let is_persistent = self.is_persistent(work, target);
        let can_split = (self.columns / 8).is_multiple_of(self.splits)
            && work.panels >= 3 * self.splits
            && self.rows() * self.columns <= 128 * if work.is_exact { 64 } else { 128 }
            && self.waves(work, target) == 1
            && (self.splits <= 4 || work.tiles(self.rows(), self.columns) <= MOST_LARGE_CLUSTERS);
        work.has_bands(4)
            && work.allows(self.columns)
            && (!work.is_gated || self.splits == 1 && self.columns.is_multiple_of(32))
            && self.columns <= most_columns
            && (self.splits == 1 || can_split)
            && (!self.take_turns || is_persistent && !work.is_exact)
            && (!is_persistent || self.groups == 2 && (self.columns.is_multiple_of(32) || work.n <= 16))
    }

    fn waves(self, work: Workload, target: Target) -> usize {
        (work.tiles(self.rows(), self.columns) * self.splits).div_ceil(target.multiprocessors_for(self.splits))
    }

    /// The time, less what every kernel takes. The figures are fitted to chains of products on an H100.
    fn nanoseconds(self, work: Workload, target: Target) -> f64 {
        let (rim, area) = ((self.rows() + self.columns / self.tall) as f64, (self.rows() * self.columns) as f64);
        let blocks = (work.tiles(self.rows(), self.columns) * self.splits) as f64;
        let busy = (blocks / f64::from(target.multiprocessors)).min(1.0);
        let step = if work.is_exact {
            (190.0 + area / 24.0).max(area / 17.0).max(self.rows() as f64 * 2.4)
        } else {
            // Blocks contend for the cache.
            (rim * 1.05).max(area / 44.0).max(150.0) + rim * busy * 0.5
        };
        // The copy engine gathers one window at a time.
        let step = if work.is_gathered { step.max(self.rows() as f64 * 3.0) } else { step };
        let (waves, steps) = (self.waves(work, target) as f64, work.panels.div_ceil(self.splits) as f64);
        let results = (self.rows() * self.width(work)) as f64;
        let finishing = match self {
            Self { take_turns: true, .. } => results / 7.0,
            Self { groups: 2, .. } => waves * results / 10.0,
            _ => waves * results / 7.0,
        };
        let gathering = if self.splits > 1 { 700.0 + area / 12.0 } else { 0.0 };
        // So narrow a tile of weights from memory draws enough power to slow the kernels around it.
        let drain = if self.tall > 1 && self.columns <= 64 { 1.03 } else { 1.0 };
        // On an idle multiprocessor, the next kernel starts early.
        waves * steps * step * drain + finishing + gathering + busy * 600.0
    }

    fn rows(self) -> usize {
        if self.take_turns { self.group_rows } else { self.group_rows * self.groups }
    }

    /// The columns of the result.
    fn width(self, work: Workload) -> usize {
        self.columns >> usize::from(work.is_gated)
    }

    /// Whether each block goes on to further tiles, loading for the next while it finishes one.
    fn is_persistent(self, work: Workload, target: Target) -> bool {
        self.splits == 1 && work.tiles(self.rows(), self.columns) > target.multiprocessors as usize
    }

    /// A deep product runs into the power limit, where it pays to idle the clusters that would save no round.
    fn persistent_clusters(self, tiles: Dim, work: Workload, target: Target) -> usize {
        let most = target.multiprocessors as usize / self.tall;
        match tiles.as_constant().map(|tiles| tiles as usize) {
            Some(tiles) if work.panels >= DEEP_PANELS => tiles.div_ceil(tiles.div_ceil(most)),
            _ => most,
        }
    }

    fn threads(self, work: Workload) -> usize {
        let moves_registers = self.groups > 1 && self.group_rows * self.columns / 128 > 96;
        128 * self.groups + if work.is_exact || moves_registers { 128 } else { 32 }
    }

    /// The number of stages, and the shared memory with them.
    fn memory(self, work: Workload, target: Target) -> (usize, usize) {
        let stage = (self.rows() + self.columns * if work.is_exact { 2 } else { 1 }) * PANEL_BYTES;
        let rest = BARRIER_BYTES + if self.splits > 1 { self.rows() * self.columns * 4 } else { 0 };
        let needed = if self.is_persistent(work, target) {
            MOST_STAGES
        } else {
            work.panels.div_ceil(self.splits).clamp(2, MOST_STAGES)
        };
        let stages = needed.min((target.shared_bytes as usize - rest) / stage);
        (stages, stages * stage + rest)
    }

    /// How many neighbouring columns the epilogue gets.
    fn lanes(self, writer: &Writer, product: &Product, work: Workload) -> usize {
        let lanes = product.most_lanes(writer);
        let fits = work.has_bands(lanes) && self.width(work).is_multiple_of(4 * lanes * self.tall);
        if fits && self.splits == 1 { lanes } else { 4 }
    }

    pub fn launch(self, mut writer: Writer, product: &Product, work: Workload) {
        let Self { group_rows, groups, take_turns, columns, tall, splits } = self;
        let (&Product { m, n, k, ref a, ref b, .. }, target) = (product, writer.lowering.target);
        let lanes = self.lanes(&writer, product, work);
        let (stages, shared_bytes) = self.memory(work, target);
        let is_passing = work.weight_bytes() >= STREAMED_BYTES / 2 && work.m <= ROW_CLASSES[0] as usize;
        writer.include_wgmma(columns);
        let prelude = product.prelude(&mut writer, "product_hopper.cuh", lanes);

        // Each axis after k has a size, a stride in rows and a tile's length.
        let mut map = |operand: &Operand, axes: &[(Dim, usize, usize)]| TensorMap {
            pointer: writer.lowering.start(&operand.view),
            dtype: product.dtype,
            tf32: product.dtype == DType::F32 && !work.is_exact,
            sizes: [k].into_iter().chain(axes.iter().map(|axis| axis.0)).collect(),
            strides: axes.iter().map(|axis| operand.leading * (axis.1 * product.element_bytes())).collect(),
            tile: [PANEL_BYTES / product.element_bytes()]
                .into_iter()
                .chain(axes.iter().map(|axis| axis.2))
                .map(|length| length as u32)
                .collect(),
            swizzle_bytes: PANEL_BYTES as u32,
            windows: Vec::new(),
        };
        let (whole, band) = (|size: usize, stride| (size.into(), stride, size), 4 * lanes);
        let a = map(a, &[(m, 1, self.rows())]);
        let bands = (n.div_ceil(band), band, self.width(work) / tall / band);
        let matrices = [b, product.gated.as_ref().unwrap_or(b)]
            .map(|b| map(b, &[whole(2, 1), whole(4, lanes), whole(lanes / 2, 2), bands]));
        let (a, k) = match &product.windows {
            Some(windows) => {
                (windows.tensor_map(writer.graph, a), (work.panels * PANEL_BYTES / product.element_bytes()).into())
            }
            None => (a, k),
        };
        let (a, [b, other]) = (writer.tensor_map(a), matrices.map(|map| writer.tensor_map(map)));
        let tiles = product.tiles(&mut writer, &a);

        let body = format!(
            "{prelude}{tiles}using Product = HopperProduct<{}, {}, {group_rows}, {groups}, {take_turns}, {columns}, {stages}, \
             {lanes}, {tall}, {splits}, {}, {is_passing}>;\n\
             static_assert(sizeof(Product::Shared) <= {shared_bytes} && Product::threads == {});\n\
             Product{{{}, {}, {}}}.run(a, {b}, {other}, epilogue);",
            product.element(),
            work.is_exact,
            work.is_gated,
            self.threads(work),
            writer.int(m),
            writer.int(n),
            writer.int(k),
        );
        let tiles = m.div_ceil(self.rows() * tall) * n.div_ceil(self.width(work));
        let clusters =
            if self.is_persistent(work, target) { self.persistent_clusters(tiles, work, target).into() } else { tiles };
        let geometry = Geometry {
            shared_bytes: shared_bytes as u32,
            cluster: (tall * splits) as u32,
            resident_blocks: 1,
            ..Geometry::new(clusters * (tall * splits), self.threads(work) as u32)
        };
        writer.launch("product_hopper", geometry, &body);
    }
}
