//! The one error type of Sardonyx.
#![warn(missing_docs)]

use std::fmt::Display;

/// What went wrong, by who can mend it. Each message says where and why.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{0}")]
    Io(String),
    /// The file is not a valid ONNX model.
    #[error("{0}")]
    Model(String),
    /// The model is valid, but needs something that Sardonyx lacks.
    #[error("{0}")]
    Unsupported(String),
    /// The names, types, sizes or values given to a run do not suit the model.
    #[error("{0}")]
    Input(String),
    /// The GPU or one of its libraries is missing or has failed.
    #[error("{0}")]
    Device(String),
    /// There is not enough memory.
    #[error("{0}")]
    Memory(String),
    /// The caller stopped the run.
    #[error("{0}")]
    Cancelled(String),
    /// A fault in Sardonyx itself.
    #[error("internal error: {0}")]
    Internal(String),
}

/// The result of anything in Sardonyx that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Puts the place where the error arose in front of its message.
    pub fn at(mut self, place: impl Display) -> Self {
        let (Self::Io(message)
        | Self::Model(message)
        | Self::Unsupported(message)
        | Self::Input(message)
        | Self::Device(message)
        | Self::Memory(message)
        | Self::Cancelled(message)
        | Self::Internal(message)) = &mut self;
        *message = format!("{place}: {message}");
        self
    }
}

/// Returns early with an [`Error`] of the named kind: `bail!(Input, "axis {axis} is out of range")`.
#[macro_export]
macro_rules! bail {
    ($kind:ident, $($message:tt)*) => { return Err($crate::Error::$kind(format!($($message)*))) };
}

/// Returns early with an [`Error`] of the named kind unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($kind, $($message)*);
        }
    };
}
