//! Runs ONNX models on NVIDIA GPUs as a few fused kernels, or on the CPU where there is no GPU.
//!
//! ```
//! use sardonyx::{Options, Session, Tensor};
//!
//! # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
//! let session = Session::open("examples/digits/model.onnx", &Options::default())?;
//! // A picture of 9 by 7 pixels with an upright stroke in the middle.
//! let stroke = (0..63).map(|at| f32::from(at % 7 == 3 && (7..56).contains(&at))).collect();
//! let outputs = session.run([("pixels", Tensor::new(&[1, 9, 7], stroke)?)])?;
//! assert_eq!(*outputs[0].values::<i64>()?, [1]);
//! # Ok::<(), sardonyx::Error>(())
//! ```
//!
//! A [`Binding`] keeps tensors on the GPU, and has outputs written into the caller's buffers.
#![warn(missing_docs)]

#[cfg(feature = "command")]
#[doc(hidden)]
pub mod command;
mod engine;
#[cfg(feature = "generate")]
mod generate;
mod options;
mod profile;
mod session;
#[doc(hidden)]
pub mod unpacked;

pub use engine::{Data, Destination, Supplier, Value};
#[cfg(feature = "generate")]
pub use generate::{Generation, Generator, Sampling, Timing, Token};
pub use half::{bf16, f16};
pub use options::{Device, Options};
pub use profile::Profile;
pub use sardonyx_cuda::driver::add_pip_folders;
pub use sardonyx_cuda::{DeviceTensor, Gpu, GpuOptions, LaunchProfile};
pub use sardonyx_ir::{DType, Element, Error, Result, Tensor};
pub use sardonyx_onnx::{Item, Metadata, Port, Size};
pub use session::{Binding, Session};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;

#[cfg(all(doctest, feature = "generate"))]
#[doc = include_str!("../../../docs/generation.md")]
struct GenerationManual;
