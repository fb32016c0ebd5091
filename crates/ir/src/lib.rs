//! The vocabulary that every other Sardonyx crate shares: data types, host tensors, symbolic sizes and the graph.

mod attention;
mod builder;
mod cache;
mod cell;
mod coded;
mod conv;
mod dim;
mod dtype;
mod error;
mod expr;
mod graph;
pub mod index;
mod op;
mod projection;
mod recurrence;
mod size_values;
mod sizes;
mod tensor;
mod verify;
mod views;

pub use attention::{Attention, AttentionOperands, NanGuard};
pub use builder::Builder;
pub use cache::{Step, StepOperands, StepResult};
pub use cell::{Cell, CellFormula};
pub use coded::Coding;
pub use conv::{Conv, Slide};
pub use dim::{Atom, Dim, Term};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use expr::{Expr, Operand};
pub use graph::{Graph, Node, Origin, Value};
pub use op::{Binary, COMPACT_BLOCK_WORDS, Op, Unary};
pub use projection::{Projection, ProjectionOperands, RunNorm, Weights};
pub use recurrence::{Recurrence, RecurrenceOperands};
pub use sizes::{Guard, Sizes};
pub use tensor::{Constant, Tensor};
