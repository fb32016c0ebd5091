//! What can go wrong between us and NVIDIA's libraries.

/// The result of a call into those libraries.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The machine has no NVIDIA driver or shows no GPU, which is normal where none was asked for.
    #[error("{0}")]
    NoGpu(String),
    /// There is a GPU, but a piece is missing or too old. The text says which, and what to do.
    #[error("{0}")]
    Unusable(String),
    #[error("{call} ran out of memory")]
    OutOfMemory { call: &'static str },
    #[error("NVRTC could not compile the kernel {kernel}:\n{log}")]
    Compile { kernel: String, log: String },
    #[error("{call} failed: {reason}")]
    Call { call: &'static str, reason: String },
}
