//! What a session can be told, and the choice of its device.

use std::path::PathBuf;

use sardonyx_cuda::{Gpu, GpuOptions};

use crate::Result;

/// Where a session runs. GPUs are numbered as the CUDA driver numbers them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Device {
    /// The first GPU if there is one, else the CPU. A GPU that is present but unusable gets a warning.
    #[default]
    Auto,
    /// The CPU. No CUDA library is loaded.
    Cpu,
    /// This GPU, or an error that names what is missing.
    Cuda(usize),
    /// This GPU, or the CPU with a warning.
    CudaOrCpu(usize),
}

/// The settings of a [`Session`](crate::Session).
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Where the model runs.
    pub device: Device,
    /// Lets float32 matrix products on the GPU round their operands to TF32, which is faster and keeps 10 bits.
    pub use_tf32: bool,
    /// The most GPU memory that the session may take, in bytes.
    pub memory_limit: Option<usize>,
    /// How many threads share a run on the CPU. 0 is one for each processor.
    pub cpu_threads: usize,
    /// Sizes for named dimensions of the model's inputs. Inputs of another size are then refused.
    pub sizes: Vec<(String, usize)>,
    /// The folder of the external data of a model that is given as bytes.
    pub external_data: Option<PathBuf>,
}

impl Options {
    /// The GPU that a session with these options gets, if any, and the warning that goes with getting none.
    pub fn choose_gpu(&self) -> Result<(Option<Gpu>, Option<String>)> {
        let ordinal = match self.device {
            Device::Cpu => return Ok((None, None)),
            Device::Auto if Gpu::absence().is_some() => return Ok((None, None)),
            Device::Auto => 0,
            Device::Cuda(ordinal) | Device::CudaOrCpu(ordinal) => ordinal,
        };
        match Gpu::open(GpuOptions { ordinal, memory_limit: self.memory_limit }) {
            Ok(gpu) => Ok((Some(gpu), None)),
            Err(error) if matches!(self.device, Device::Cuda(_)) => Err(error.at("CUDA cannot be used")),
            Err(error) => Ok((None, Some(format!("running on the CPU, because CUDA cannot be used: {error}")))),
        }
    }
}
