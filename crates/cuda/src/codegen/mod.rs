//! Writes CUDA C++ for a group of fused nodes.
//!
//! [`Writer`] holds a kernel's parameters and wraps its body. A `Block` turns "this value at this position" into
//! straight-line code, and a schedule decides which positions a thread takes: elementwise, transposing, in patches, by rows, or
//! as the epilogue of a tuned kernel.

mod block;
mod elementwise;
mod epilogue;
mod evaluate;
mod formulas;
mod indices;
mod parts;
mod patch;
mod quantize;
mod reader;
mod row_layout;
mod rows;
mod scalars;
mod shortcuts;
mod side_by_side;
mod transposing;
mod writer;

pub(crate) use elementwise::elementwise;
pub(crate) use formulas::{combiner, computed_type, function, literal, stored_type};
pub(crate) use rows::rows;
pub(crate) use side_by_side::Shared;
pub(crate) use writer::{Geometry, Writer, origins};
