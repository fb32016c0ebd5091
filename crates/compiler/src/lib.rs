//! Rewrites a graph into a faster one with the same meaning, and groups its nodes into fused kernels.

mod attention;
mod caches;
mod convolution;
mod costs;
mod cpu;
mod fold;
mod fuse;
mod layout;
pub mod pattern;
mod products;
mod projections;
mod recurrences;
mod route;
mod split;

pub use attention::unfused_attention;
pub use convolution::moments::MOMENT_VECTORS;
pub use convolution::{is_direct, is_stem};
pub use cpu::optimize_for_cpu;
pub use fold::Folder;
pub use fuse::{Domain, Group, Opaque, fuse};
pub use layout::Strided;
pub use products::{FEW_ROWS, is_stream_of_weights};
use sardonyx_ir::{Graph, Op, Result};
pub use split::stacked_axis;

/// The widest access of one thread, and the run of bytes that tensor cores read.
pub const VECTOR_BYTES: usize = 16;

/// The graph as a GPU should run it, ready for [`fuse`]. Hopper has kernels that other GPUs lack.
pub fn optimize(graph: &Graph, folder: &Folder, is_hopper: bool) -> Result<Graph> {
    let graph = attention::recognize(&caches::decompose_unsuited(&folder.fold(graph)?)?)?;
    let graph = convolution::prepare(products::flatten_batches(&graph)?, folder)?;
    let graph = graph.decompose(|node| node.op == Op::Softmax || products::is_for_sums(node))?;
    let graph = products::merge_siblings(&graph, folder)?;
    let graph = recurrences::absorb_norms(&graph)?;
    let graph = projections::recognize(&products::pack_weights(&graph, folder)?, folder, is_hopper)?;
    folder.fold(&split::split_wide_nodes(&graph, is_hopper)?)
}
