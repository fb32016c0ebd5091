//! Generates, compiles and launches the CUDA kernels of Sardonyx.

mod codegen;
mod describe;
mod families;
mod lower;
pub mod program;
mod runtime;

pub use describe::describe;
pub use lower::lower;
pub use runtime::{
    DeviceTensor, Executable, Foresee, Gpu, GpuOptions, Input, LaunchProfile, Output, Transfer, distinct_sources,
    in_parallel, join,
};
pub use sardonyx_driver as driver;

macro_rules! headers {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// The name and text of every file that a kernel may include.
pub const HEADERS: &[(&str, &str)] = headers![
    "amend.cuh",
    "append.cuh",
    "blend.cuh",
    "choice.cuh",
    "clear.cuh",
    "decoder.cuh",
    "projection_hopper.cuh",
    "projection_row.cuh",
    "projection_tiles.cuh",
    "ptx_decoder.cuh",
    "recurrence.cuh",
    "recurrence_chunks.cuh",
    "step.cuh",
    "step_hopper.cuh",
    "weights.cuh",
    "attention.cuh",
    "attention_feed_hopper.cuh",
    "attention_floats_hopper.cuh",
    "attention_hopper.cuh",
    "attention_softmax.cuh",
    "cell.cuh",
    "cell_grid.cuh",
    "cell_hopper.cuh",
    "cell_layers.cuh",
    "cell_mma.cuh",
    "cell_tiles.cuh",
    "cell_tiles_hopper.cuh",
    "compact.cuh",
    "extreme.cuh",
    "moments.cuh",
    "moments_hopper.cuh",
    "scan.cuh",
    "scatter.cuh",
    "scatter_tally.cuh",
    "sort.cuh",
    "sort_leaders.cuh",
    "split_floats.cuh",
    "split_floats_hopper.cuh",
    "suppression.cuh",
    "conv_direct.cuh",
    "conv_patch.cuh",
    "convert.cuh",
    "math.cuh",
    "reduce.cuh",
    "reduce_hopper.cuh",
    "gemv.cuh",
    "product.cuh",
    "product_hopper.cuh",
    "product_small.cuh",
    "product_mma.cuh",
    "ptx_hopper.cuh",
    "ptx_wide_hopper.cuh",
    "ptx_mma.cuh",
    "ptx.cuh",
    "types.cuh",
    "windows.cuh",
    "windows_hopper.cuh"
];
