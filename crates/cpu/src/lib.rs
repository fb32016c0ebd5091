//! Runs Sardonyx graphs on the CPU: the reference for other back ends, the constant folder, and the default without a
//! GPU.
//!
//! A view is a set of strides. A chain of elementwise operations is computed a block at a time, when its end is stored
//! or reduced.

mod arithmetic;
mod array;
mod block;
mod buffer;
#[allow(unsafe_code)]
mod bytes;
mod cell;
#[allow(unsafe_code)]
mod gemm;
mod matmul;
mod memory;
mod movement;
mod plan;
mod projection;
mod recurrence;
mod rows;
mod source;
mod suppression;
#[allow(unsafe_code)]
mod threads;
mod vectorized;

pub use bytes::{PANEL, QUAD};
pub use plan::Plan;
pub use threads::with_threads;
