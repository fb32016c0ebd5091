//! What the GPU does for one graph, as plain data: buffers and launches whose sizes are symbolic.
//!
//! Lowering writes a [`Program`] and needs no GPU. The runtime evaluates its [`Dim`]s for each run's sizes.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use sardonyx_ir::{Constant, DType, Dim, Formulas, Origin};

/// What lowering knows of the GPU, and the options that change its choices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    /// The compute capability, such as 80 or 90.
    pub capability: u32,
    pub multiprocessors: u32,
    /// The most shared memory that one block may ask for, in bytes.
    pub shared_bytes: u32,
    /// Whether float32 products may round their operands to TF32.
    pub use_tf32: bool,
}

impl Target {
    /// An H100: what plans are described for when there is no GPU.
    pub const H100: Self = Self { capability: 90, multiprocessors: 132, shared_bytes: 227 * 1024, use_tf32: false };

    /// Whether `wgmma` and the tensor copy engine of sm_90a are there.
    pub fn is_hopper(self) -> bool {
        self.capability == 90
    }

    /// How many multiprocessors clusters of this many can use. A cluster lies within one group of them, and larger ones
    /// leave some of each group idle.
    pub(crate) fn multiprocessors_for(self, cluster: usize) -> usize {
        self.multiprocessors as usize * if cluster > 2 { 10 } else { 11 } / 11
    }
}

/// The buffers and launches of one segment.
#[derive(Debug, Default)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    /// In order. Each may read what any earlier one wrote.
    pub launches: Vec<Launch>,
    pub in_place: InPlace,
    /// The message for each [`Argument::Fault`].
    pub faults: Vec<String>,
    /// Keeps its sizes valid.
    pub formulas: Formulas,
}

impl Program {
    /// The launches that are our own kernels, in order.
    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.launches.iter().filter_map(|launch| launch.work.as_kernel())
    }
}

/// Which outputs may start at the address of an input, each known by its number. If an output overlaps an input in any
/// other way, the runtime has it written elsewhere and copies it over at the end.
#[derive(Debug, Default)]
pub struct InPlace {
    /// The step at which each output is first written.
    pub first_writes: FxHashMap<usize, usize>,
    /// The step at which each input is last read.
    pub last_reads: FxHashMap<usize, usize>,
    /// The pairs `(output, input)` for which each thread overwrites only what it has read, if those steps are the same.
    pub in_step: FxHashSet<(usize, usize)>,
}

impl InPlace {
    /// Whether nothing of the input is needed once the output is written.
    pub fn allows(&self, output: usize, input: usize) -> bool {
        let steps = self.last_reads.get(&input).zip(self.first_writes.get(&output));
        steps
            .is_some_and(|(read, written)| read < written || read == written && self.in_step.contains(&(output, input)))
    }
}

/// A buffer's number in [`Program::buffers`].
pub type BufferId = usize;

/// Device memory. Kernels count on every buffer starting at a multiple of 16 bytes, and stay inside its size.
#[derive(Debug, Clone)]
pub struct Buffer {
    pub role: Role,
    pub bytes: Dim,
}

/// Where a buffer's memory comes from.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Role {
    /// The graph's input with this number. Inputs that nothing reads have no buffer.
    Input(usize),
    /// The graph's output with this number. Each has exactly one buffer, which may be empty.
    Output(usize),
    /// Uploaded once and shared by every plan of the session that names an equal constant.
    Weight(Constant),
    /// Part of the run's arena, from the first launch that names it to the last. It starts as garbage.
    Scratch,
}

/// An address: a buffer and a distance from its start, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pointer {
    pub buffer: BufferId,
    pub offset: Dim,
}

/// One step of a program.
#[derive(Debug, Clone)]
pub struct Launch {
    pub work: Work,
    /// The model's nodes that this computes, for `inspect` and `profile`.
    pub origins: Vec<Origin>,
    /// The arithmetic of the matrix products in it, for `profile`.
    pub flops: Dim,
    /// The type of those products' operands, which sets how fast the GPU could do them.
    pub operands: Option<DType>,
}

/// What a launch runs.
#[derive(Debug, Clone)]
pub enum Work {
    Kernel(Kernel),
    Blas(Box<Blas>),
}

impl Work {
    pub(crate) fn as_kernel(&self) -> Option<&Kernel> {
        if let Self::Kernel(kernel) = self { Some(kernel) } else { None }
    }
}

/// Every kernel waits for its inputs itself, so one that follows another kernel may be launched as its dependent.
#[derive(Debug, Clone)]
pub struct Kernel {
    /// The name of the `extern "C"` function.
    pub name: String,
    /// The whole program, which includes files of [`crate::HEADERS`]. Equal sources are compiled once.
    pub source: Arc<str>,
    /// Each is at least 1. Only the first may pass 65,535.
    pub grid: [Dim; 3],
    pub threads: u32,
    /// Dynamic shared memory, which may pass the 48 KiB that need no opt-in.
    pub shared_bytes: u32,
    /// The blocks of a cluster, along the grid's first axis; 1 for none.
    pub cluster: u32,
    /// Whether all blocks must run at once, since they wait for each other.
    pub is_cooperative: bool,
    pub arguments: Vec<Argument>,
}

/// What a kernel gets for one of its parameters.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Argument {
    Pointer(Pointer),
    I32(Dim),
    I64(Dim),
    /// The address of a uint32 that is 0 when a run starts. A kernel that stores `i + 1` there makes the run fail with
    /// `faults[i]`.
    Fault,
    /// A `CUtensorMap`, by value.
    TensorMap(Box<TensorMap>),
}

/// A tiled tensor for Hopper's copy engine, innermost axis first. Reads outside it give zeros.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TensorMap {
    pub pointer: Pointer,
    pub dtype: DType,
    /// Whether float32 elements are described as TF32, which the engine rounds them to.
    pub tf32: bool,
    pub sizes: Vec<Dim>,
    /// In bytes, for each axis but the innermost.
    pub strides: Vec<Dim>,
    pub tile: Vec<u32>,
    /// 0, 32, 64 or 128.
    pub swizzle_bytes: u32,
    /// If not empty, the axes are channels, these spatial ones and the batch, and a tile is `[channels, windows]`.
    pub windows: Vec<WindowBox>,
}

/// Where the windows of a [`TensorMap`] start along one axis: `stride` apart, from `first` to `last` past its last pixel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WindowBox {
    pub first: Dim,
    pub last: Dim,
    pub stride: i64,
}

/// `d = relu(alpha * a * b + beta * c + bias)` through cuBLASLt, for `batch` products of `[m, k]` by `[k, n]`.
#[derive(Debug, Clone)]
pub struct Blas {
    /// Of every operand and of the result.
    pub dtype: DType,
    /// Whether the result of a half type is float32 instead, which rules out `c` and `bias`.
    pub widens: bool,
    pub tf32: bool,
    pub batch: Dim,
    pub m: Dim,
    pub n: Dim,
    pub k: Dim,
    pub a: Matrix,
    pub b: Matrix,
    /// `beta`, and a matrix laid out as `d`.
    pub c: Option<(f64, Pointer)>,
    /// Dense and row-major: `[batch, m, n]`.
    pub d: Pointer,
    pub alpha: f64,
    /// One element for each of the `n` columns.
    pub bias: Option<Pointer>,
    pub relu: bool,
}

/// An operand of [`Blas`]. Distances are in elements.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub pointer: Pointer,
    /// Whether the elements of a row are neighbours in memory; otherwise those of a column are.
    pub row_major: bool,
    /// From one row to the next if `row_major`, else from one column to the next.
    pub leading: Dim,
    /// 0 if every product of the batch uses the same matrix.
    pub batch_stride: Dim,
}
