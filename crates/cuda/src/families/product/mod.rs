//! Matrix products: finds how the operands lie in memory, and chooses a kernel.

mod gemv;
mod hopper;
mod library;
mod mma;
mod patch;
mod small;
mod windows;

use sardonyx_compiler::{FEW_ROWS, Group, Opaque, PANEL_BYTES, Strided, VECTOR_BYTES, is_stream_of_weights};
use sardonyx_ir::{DType, Dim, Graph, Value};

pub(super) use windows::lower_windows;

use super::conv::Windows;
use crate::codegen::{Writer, stored_type};
use crate::lower::Lowering;
use crate::program::Target;

/// Our kernels count rows, columns and tiles in 32 bits.
const MOST_SIZE: i64 = 1 << 28;
const MOST_ELEMENTS: i64 = 1 << 38;

/// A number of rows that varies gets the kernel that suits the first of these not below it, or else the last. They are
/// few, so that a new length seldom compiles anything.
const ROW_CLASSES: [i64; 4] = [128, 512, 2048, 16384];

/// From this many panels on, a product that fills the GPU several times is all main loop, and cuBLASLt's is the faster.
const DEEP_PANELS: usize = 64;

/// With more rows, cuBLASLt is faster than the kernel for every GPU.
const MOST_MMA_ROWS: usize = 512;

/// An operand as matrices in memory. Distances are in elements.
struct Operand {
    view: Strided,
    row_major: bool,
    leading: Dim,
    batch_stride: Dim,
}

impl Operand {
    /// The operand where it lies, if its views leave it a batch of matrices, and else in memory of its own.
    fn of(graph: &Graph, value: Value) -> Self {
        let shape = &graph[value].shape;
        Self::within(graph, shape, Strided::of(graph, value)).unwrap_or_else(|| {
            let (rows, columns) = (shape[shape.len() - 2], shape[shape.len() - 1]);
            Self { view: Strided::dense(graph, value), row_major: true, leading: columns, batch_stride: rows * columns }
        })
    }

    fn within(graph: &Graph, shape: &[Dim], view: Strided) -> Option<Self> {
        let batch = shape.len() - 2;
        let lies = |along: usize, across: usize| {
            let leading = if shape[across] == Dim::ONE { shape[along] } else { view.strides[across] };
            let is_dense = shape[along] == Dim::ONE || view.strides[along] == Dim::ONE;
            (is_dense && graph.sizes.at_most(shape[along], leading)).then_some(leading)
        };
        let by_rows = lies(batch + 1, batch).map(|leading| (true, leading));
        let (row_major, leading) = by_rows.or_else(|| lies(batch, batch + 1).map(|leading| (false, leading)))?;
        let axes: Vec<usize> = (0..batch).filter(|&axis| shape[axis] != Dim::ONE).collect();
        let batch_stride = axes.last().map_or(Dim::ZERO, |&axis| view.strides[axis]);
        let is_even = axes.windows(2).all(|pair| view.strides[pair[0]] == view.strides[pair[1]] * shape[pair[1]]);
        (is_even && graph.sizes.at_most(0, batch_stride)).then_some(Self { view, row_major, leading, batch_stride })
    }
}

/// `batch` products of `[m, k]` by `[k, n]`.
struct Product {
    value: Value,
    dtype: DType,
    batch: Dim,
    m: Dim,
    n: Dim,
    k: Dim,
    a: Operand,
    b: Operand,
    /// If set, these are the rows of `a`.
    windows: Option<Windows>,
    /// If set, the result is the SiLU of the product by `b`, times the product by this.
    gated: Option<Operand>,
}

impl Product {
    fn of(graph: &Graph, value: Value) -> Self {
        let node = &graph[value];
        let (batch, matrix) = node.shape.split_at(node.shape.len() - 2);
        let [a, b] = [0, 1].map(|number| Operand::of(graph, node.inputs[number]));
        let (m, n, k) = (matrix[0], matrix[1], graph[node.inputs[0]].columns());
        let dtype = graph[node.inputs[0]].dtype;
        Self { value, dtype, batch: Dim::product(batch), m, n, k, a, b, windows: None, gated: None }
    }

    fn flops(&self) -> Dim {
        self.batch * self.m * self.n * self.k * if self.gated.is_some() { 4 } else { 2 }
    }

    /// Whether the result of a half type is float32.
    fn widens(&self, graph: &Graph) -> bool {
        graph[self.value].dtype != self.dtype
    }

    fn element(&self) -> String {
        stored_type(self.dtype)
    }

    fn element_bytes(&self) -> usize {
        self.dtype.bytes(1)
    }

    /// Whether each of these numbers of elements is whole vectors.
    fn are_aligned(&self, graph: &Graph, distances: &[Dim]) -> bool {
        distances.iter().all(|&distance| graph.sizes.divisible(distance, VECTOR_BYTES / self.element_bytes()))
    }

    /// How many neighbouring results a thread should finish, so that each of a warp's stores fills whole sectors.
    fn most_lanes(&self, writer: &Writer) -> usize {
        let stored = writer.group.stores.iter().map(|&stored| writer.graph[stored].dtype.bytes(1));
        VECTOR_BYTES / stored.fold(self.element_bytes(), usize::max).clamp(2, 4)
    }

    /// The start of a kernel's body, which defines `epilogue`.
    fn prelude(&self, writer: &mut Writer, header: &'static str, lanes: usize) -> String {
        writer.include(header);
        writer.flops = self.flops();
        let wait = if writer.is_weight(self.b.view.base) { "" } else { "wait_for_inputs();\n" };
        format!("{wait}const auto epilogue = {};\n", writer.epilogue(self.value, lanes))
    }
}

/// The number of rows that a product with `m` rows is tuned for.
fn usual_rows(graph: &Graph, m: Dim) -> usize {
    graph.sizes.constant_or_class(m, &ROW_CLASSES) as usize
}

/// The sizes that a tile is chosen for.
#[derive(Debug, Clone, Copy)]
struct Workload {
    m: usize,
    n: usize,
    /// How many columns of `b` may be read: at least `n`.
    readable: usize,
    /// If set, each run of this many columns has rows of its own, and no tile may span two.
    group: Option<usize>,
    /// The most columns that leave the epilogue the registers that it needs.
    widest: usize,
    panels: usize,
    /// Whether the operands are float32 and may not be rounded to TF32.
    is_exact: bool,
    /// Whether the columns are those of two matrices, which a tile takes in equal parts.
    is_gated: bool,
    /// Whether the rows are windows that must be gathered.
    is_gathered: bool,
}

impl Workload {
    /// Only for a product whose operands the tiled kernels can read.
    fn of(graph: &Graph, product: &Product, target: Target) -> Option<Self> {
        let Product { m, n, k, ref a, ref b, .. } = *product;
        let is_gated = product.gated.is_some();
        let (columns, depth) = ((n.as_constant()? as usize) << usize::from(is_gated), k.as_constant()? as usize);
        let distances = [k, a.view.offset, a.leading, b.view.offset, b.leading];
        (a.row_major && !b.row_major && product.are_aligned(graph, &distances)).then(|| Self {
            m: usual_rows(graph, m),
            n: columns,
            readable: columns,
            group: None,
            widest: usize::MAX,
            panels: product.dtype.bytes(depth).div_ceil(PANEL_BYTES),
            is_exact: product.dtype == DType::F32 && !target.use_tf32,
            is_gated,
            is_gathered: false,
        })
    }

    /// Whether the columns are whole runs of `lanes`, and can be read in bands of four runs.
    fn has_bands(self, lanes: usize) -> bool {
        let lanes = lanes << usize::from(self.is_gated);
        self.n.is_multiple_of(lanes) && self.n.next_multiple_of(4 * lanes) <= self.readable
    }

    fn weight_bytes(self) -> usize {
        self.n * self.panels * PANEL_BYTES
    }

    fn allows(self, columns: usize) -> bool {
        columns <= self.widest && self.group.is_none_or(|group| group.is_multiple_of(columns))
    }

    fn tiles(self, rows: usize, columns: usize) -> usize {
        self.m.div_ceil(rows) * self.n.div_ceil(columns)
    }
}

enum Choice {
    Gemv,
    Mma(mma::Tile, Workload),
    Hopper(hopper::Tile, Workload),
}

impl Choice {
    /// One of our kernels, unless the product is better left to cuBLASLt.
    fn of(graph: &Graph, group: &Group, product: &Product, target: Target) -> Option<Self> {
        let (&Product { m, n, k, dtype, batch, .. }, sizes) = (product, &graph.sizes);
        let is_countable =
            || [m, n, k].iter().all(|&size| sizes.less(size, MOST_SIZE)) && sizes.less(m * n, MOST_ELEMENTS);
        if batch != Dim::ONE || dtype.widened() != DType::F32 || dtype.bits() < 16 || !is_countable() {
            return None;
        } else if gemv::suits(product) {
            return Some(Self::Gemv);
        }
        let work = Workload::of(graph, product, target)?;
        if work.m <= FEW_ROWS || is_stream_of_weights(sizes, m, work.weight_bytes()) {
            let work = Workload { m: FEW_ROWS, ..work };
            return Some(Self::Mma(mma::Tile::choose(work, target), work));
        }
        let is_deep = work.panels >= DEEP_PANELS && work.tiles(128, 256) >= 3 * target.multiprocessors as usize;
        let tile = target.is_hopper().then(|| hopper::Tile::choose(work, target)).flatten();
        let suits_library = is_deep && !work.is_exact && !tile.is_some_and(hopper::Tile::is_frugal);
        if suits_library && library::Epilogue::of(graph, group, product).is_some() {
            return None;
        }
        match tile {
            Some(tile) => Some(Self::Hopper(tile, work)),
            None => (work.m <= MOST_MMA_ROWS).then(|| Self::Mma(mma::Tile::choose(work, target), work)),
        }
    }
}

/// Adds the kernel for a gated projection by halves on Hopper, whose dense `matrices` have whole bands of rows.
pub(super) fn launch_gated(writer: Writer, value: Value, input: Value, matrices: [Value; 2]) {
    let (graph, target, node) = (writer.graph, writer.lowering.target, &writer.graph[value]);
    let (m, n, k) = (node.shape[0], node.shape[1], graph[input].columns());
    let operand = |view, row_major| Operand { view, row_major, leading: k, batch_stride: Dim::ZERO };
    let [b, other] = matrices.map(|matrix| operand(Strided::of(graph, matrix), false));
    let (a, gated) = (operand(Strided::dense(graph, input), true), Some(other));
    let product = Product { value, dtype: node.dtype, batch: Dim::ONE, m, n, k, a, b, windows: None, gated };
    let work = Workload::of(graph, &product, target).expect("a projection's rows are whole vectors");
    hopper::Tile::choose(work, target).expect("whole bands fit a tile").launch(writer, &product, work);
}

pub(super) fn opaque(graph: &Graph, value: Value) -> Opaque {
    let Product { a, b, .. } = Product::of(graph, value);
    Opaque { reads: vec![a.view.base, b.view.base], takes_epilogue: true, ..Opaque::default() }
}

pub(super) fn lower(lowering: &mut Lowering, group: &Group, anchor: Value) {
    let product = &Product::of(lowering.graph, anchor);
    match Choice::of(lowering.graph, group, product, lowering.target) {
        Some(Choice::Gemv) => gemv::launch(Writer::new(lowering, group), product),
        Some(Choice::Mma(tile, work)) => tile.launch(Writer::new(lowering, group), product, work),
        Some(Choice::Hopper(tile, work)) => tile.launch(Writer::new(lowering, group), product, work),
        None if small::suits(lowering.graph, product) => small::launch(Writer::new(lowering, group), product),
        None => library::lower(lowering, group, product),
    }
}
