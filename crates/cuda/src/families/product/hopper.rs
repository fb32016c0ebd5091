//! Products of any size on Hopper, through `kernels/product_hopper.cuh`, whose parameters a [`Tile`] holds.

use sardonyx_ir::{DType, Dim};

use super::{Operand, PANEL_BYTES, Product, VECTOR_BYTES, Workload};
use crate::codegen::{Geometry, Writer};
use crate::program::{Target, TensorMap};

/// Room for the barriers.
const BARRIER_BYTES: usize = 512;
const MOST_STAGES: usize = 16;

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
        let multiprocessors = target.multiprocessors as usize;
        let small = Self { group_rows: 64, groups: 1, take_turns: false, columns: 0, tall: 1, splits: 1 };
        let mut tiles = Vec::new();
        if work.tiles(128, 128) >= 2 * multiprocessors {
            let columns = work.n.div_ceil(work.n.div_ceil(128)).next_multiple_of(if work.n > 16 { 32 } else { 16 });
            let large = Self { groups: 2, columns, tall: if columns == 128 { 2 } else { 1 }, ..small };
            tiles.push(if work.is_exact { large } else { Self { group_rows: 128, take_turns: true, ..large } });
        } else {
            for (groups, columns) in
                [1, 2].into_iter().flat_map(|groups| (16..=192).step_by(16).map(move |n| (groups, n)))
            {
                tiles.extend([1, 2, 4].map(|splits| Self { groups, columns, splits, ..small }));
            }
        }
        tiles.retain(|tile| tile.is_possible(work));
        tiles.into_iter().min_by_key(|tile| tile.nanoseconds(work, multiprocessors))
    }

    fn is_possible(self, work: Workload) -> bool {
        work.has_bands(4)
            && (self.columns / 8).is_multiple_of(self.splits)
            && (self.splits == 1 || work.panels >= 3 * self.splits && self.rows() * self.columns <= 64 * 128)
            && (!work.is_exact || self.columns <= 128)
    }

    /// A rough model of a kernel that is too short to hide its loads.
    fn nanoseconds(self, work: Workload, multiprocessors: usize) -> usize {
        let waves = (work.tiles(self.rows(), self.columns) * self.splits).div_ceil(multiprocessors);
        let loading = (self.rows() + self.columns) * 3 / 2;
        let multiplying = self.rows() * self.columns / 56 * if work.is_exact { 4 } else { 1 };
        let finishing = self.rows() * self.columns / 8 + if self.splits > 1 { 500 } else { 0 };
        waves * (work.panels.div_ceil(self.splits) * loading.max(multiplying) + finishing + 500)
    }

    fn rows(self) -> usize {
        if self.take_turns { self.group_rows } else { self.group_rows * self.groups }
    }

    /// Whether each block goes on to further tiles, loading for the next while it finishes one.
    fn is_persistent(self, work: Workload, target: Target) -> bool {
        self.splits == 1 && work.tiles(self.rows(), self.columns) > target.multiprocessors as usize
    }

    fn threads(self, work: Workload) -> usize {
        let moves_registers = self.groups > 1 && self.group_rows * self.columns / 128 > 96;
        128 * self.groups + if work.is_exact || moves_registers { 128 } else { 32 }
    }

    /// The number of stages, and the shared memory with them.
    fn memory(self, work: Workload, target: Target) -> (usize, usize) {
        let stage = (self.rows() + self.columns) * PANEL_BYTES * if work.is_exact { 2 } else { 1 };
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
    fn lanes(self, product: &Product, work: Workload) -> usize {
        let lanes = VECTOR_BYTES / product.element_bytes().max(2);
        let fits = work.has_bands(lanes) && self.columns.is_multiple_of(4 * lanes * self.tall);
        if fits && self.splits == 1 { lanes } else { 4 }
    }

    pub fn launch(self, mut writer: Writer, product: &Product, work: Workload) {
        let Self { group_rows, groups, take_turns, columns, tall, splits } = self;
        let (&Product { m, n, k, ref a, ref b, .. }, target) = (product, writer.lowering.target);
        let lanes = self.lanes(product, work);
        let (stages, shared_bytes) = self.memory(work, target);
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
        let bands = (n.div_ceil(band), band, columns / tall / band);
        let b = map(b, &[whole(2, 1), whole(4, lanes), whole(lanes / 2, 2), bands]);
        let (a, k) = match &product.windows {
            Some(windows) => {
                (windows.tensor_map(writer.graph, a), (work.panels * PANEL_BYTES / product.element_bytes()).into())
            }
            None => (a, k),
        };
        let (a, b) = (writer.tensor_map(a), writer.tensor_map(b));
        let tiles = product.tiles(&mut writer, &a);

        let body = format!(
            "{prelude}{tiles}using Product = HopperProduct<{}, {}, {group_rows}, {groups}, {take_turns}, {columns}, {stages}, \
             {lanes}, {tall}, {splits}>;\n\
             static_assert(sizeof(Product::Shared) <= {shared_bytes} && Product::threads == {});\n\
             Product{{{}, {}, {}}}.run(a, {b}, epilogue);",
            product.element(),
            work.is_exact,
            self.threads(work),
            writer.int(m),
            writer.int(n),
            writer.int(k),
        );
        let tiles = m.div_ceil(self.rows() * tall) * n.div_ceil(columns);
        let clusters =
            if self.is_persistent(work, target) { (target.multiprocessors as usize / tall).into() } else { tiles };
        let geometry = Geometry {
            shared_bytes: shared_bytes as u32,
            cluster: (tall * splits) as u32,
            resident_blocks: 1,
            ..Geometry::new(clusters * (tall * splits), self.threads(work) as u32)
        };
        writer.launch("product_hopper", geometry, &body);
    }
}
