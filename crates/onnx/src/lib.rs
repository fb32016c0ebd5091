//! Reads ONNX files and traces them into Sardonyx graphs.

mod attribute;
mod code;
mod file;
mod flatten;
pub mod limits;
mod model;
mod node;
mod ops;
mod port;
pub mod proto;
mod tensors;
mod trace;

pub use flatten::{BUILT_IN, OPSETS};
pub use model::{Metadata, Model};
pub use node::Item;
pub use port::{Port, Size};
pub use tensors::read_tensor;
pub use trace::{End, Entry, Evaluate, Layout, ListStep, Next, Probe, Segment, Source};
