//! The CUDA driver, NVRTC and cuBLASLt, each loaded when first needed, behind thin wrappers that own their handles.
//!
//! Calls that queue work or create something expect their [`Context`] to be [entered](Context::enter).
#![allow(unsafe_code, reason = "the whole crate talks to C libraries")]

mod amendments;
mod api;
mod arguments;
mod batch;
mod blas;
mod cache;
mod context;
mod error;
mod graph;
mod kernel;
mod library;
mod memory;
mod module;
mod nvrtc;
mod stream;
mod tensor_map;

pub use amendments::Amendments;
pub use arguments::Arguments;
pub use batch::{batches, compile};
pub use blas::{Element, Matrix, PreparedProduct, Product, ProductAddresses, WORKSPACE_BYTES};
pub use cache::{Compiler, Cubin, KernelCache};
pub use context::{Context, Entered, Properties, device_count, driver_version};
pub use error::{Error, Result};
pub use graph::{Capture, Graph, Node};
pub use kernel::{Geometry, Kernel};
pub use library::{Library, add_pip_folders, prefer_library_folder};
pub use memory::{DeviceMemory, PinnedMemory, PinnedPages};
pub use module::Module;
pub use nvrtc::{Compiled, Headers, Source};
pub use stream::{Event, Stream};
pub use tensor_map::{TensorMap, Tiling, Window};
