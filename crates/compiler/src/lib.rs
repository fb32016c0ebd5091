//! Rewrites a graph into a faster one with the same meaning, and groups its nodes into fused kernels.

mod attention;
mod caches;
mod convolution;
mod costs;
mod cpu;
mod fold;
mod fuse;
mod group;
pub mod pattern;
mod products;
mod projections;
mod recurrences;
mod route;
mod siblings;
mod split;
mod strided;

pub use attention::unfused_attention;
pub use convolution::moments::MOMENT_VECTORS;
pub use convolution::norms::{SLAB_BLOCKS, slab};
pub use convolution::{is_direct, is_stem};
pub use cpu::optimize_for_cpu;
pub use fold::Folder;
pub use fuse::fuse;
pub use group::{Domain, Group, Opaque, Within};
pub use products::{FEW_ROWS, is_stream_of_weights};
use sardonyx_ir::{Graph, Op, Result};
pub use split::stacked_axis;
pub use strided::Strided;

/// The widest access of one thread, and the run of bytes that tensor cores read.
pub const VECTOR_BYTES: usize = 16;

/// The tiled kernels go through the terms of a sum in panels of this width.
pub const PANEL_BYTES: usize = 128;

/// The graph as a GPU should run it, ready for [`fuse`]. Hopper has kernels that other GPUs lack.
pub fn optimize(graph: &Graph, folder: &Folder, is_hopper: bool) -> Result<Graph> {
    let mut graph = folder.fold(graph)?;
    graph = caches::decompose_unsuited(&graph)?;
    graph = attention::recognize(&graph)?;
    graph = products::flatten_batches(&graph)?;
    graph = convolution::quantized::recognize(&graph, folder)?;
    graph = siblings::merge(&graph, folder)?;
    graph = convolution::prepare(graph, folder, is_hopper)?;
    graph = graph.decompose(|node| node.op == Op::Softmax || products::is_for_sums(&graph, node))?;
    graph = recurrences::absorb_norms(&graph)?;
    graph = products::pack_weights(&graph, folder)?;
    graph = projections::recognize(&graph, folder, is_hopper)?;
    graph = split::split_wide_nodes(&graph, is_hopper)?;
    folder.fold(&graph)
}
