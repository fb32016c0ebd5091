//! The Python exception for each kind of error.

use pyo3::exceptions::{PyMemoryError, PyOSError};
use pyo3::prelude::*;

pyo3::import_exception!(sardonyx._errors, Error);
pyo3::import_exception!(sardonyx._errors, Cancelled);
pyo3::import_exception!(sardonyx._errors, DeviceError);
pyo3::import_exception!(sardonyx._errors, InvalidArgument);
pyo3::import_exception!(sardonyx._errors, InvalidModel);
pyo3::import_exception!(sardonyx._errors, Unsupported);

/// Lets `?` carry an error of ours into Python: `result.raise()?`.
pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for sardonyx::Result<T> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| {
            let message = error.to_string();
            match error {
                sardonyx::Error::Io(_) => PyOSError::new_err(message),
                sardonyx::Error::Model(_) => InvalidModel::new_err(message),
                sardonyx::Error::Unsupported(_) => Unsupported::new_err(message),
                sardonyx::Error::Input(_) => InvalidArgument::new_err(message),
                sardonyx::Error::Device(_) => DeviceError::new_err(message),
                sardonyx::Error::Memory(_) => PyMemoryError::new_err(message),
                sardonyx::Error::Cancelled(_) => Cancelled::new_err(message),
                _ => Error::new_err(message),
            }
        })
    }
}
