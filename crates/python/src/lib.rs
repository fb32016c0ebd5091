//! The extension module `sardonyx._native`. The package in python/sardonyx gives it ONNX Runtime's interface.

mod arrays;
mod device;
mod dlpack;
mod errors;
mod generator;
mod session;
mod values;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use numpy::PyArrayDescr;
    use pyo3::prelude::*;
    use sardonyx::{DType, Options};

    use crate::arrays;
    #[pymodule_export]
    use crate::device::DeviceTensor;
    use crate::errors::{InvalidArgument, Raise};
    #[pymodule_export]
    use crate::generator::{Generation, Generator};
    #[pymodule_export]
    use crate::session::{Binding, Session};

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const DRIVER_SETTING: (&str, &str) = sardonyx::command::DRIVER_SETTING;

    /// This library also exports the plugin's entry points, for installs that have no separate plugin.
    #[pyfunction]
    fn plugin_name() -> &'static std::ffi::CStr {
        sardonyx_ort_plugin::NAME
    }

    #[pyfunction]
    fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| sardonyx::command::main(arguments))
    }

    #[pyfunction]
    fn add_pip_folders(nvidia: PathBuf) {
        sardonyx::add_pip_folders(&nvidia);
    }

    /// Whether the first GPU can be used, and why not if there is one.
    #[pyfunction]
    fn probe_gpu(py: Python<'_>) -> PyResult<(bool, Option<String>)> {
        py.detach(|| Options::default().choose_gpu()).map(|(gpu, warning)| (gpu.is_some(), warning)).raise()
    }

    #[pyfunction]
    fn numpy_dtype(py: Python<'_>, onnx_type: i32) -> PyResult<Bound<'_, PyArrayDescr>> {
        let lacking = || InvalidArgument::new_err(format!("Sardonyx has no tensors of ONNX type {onnx_type}"));
        arrays::descriptor(py, DType::from_onnx_code(onnx_type).ok_or_else(lacking)?)
    }

    /// The number and the name that ONNX gives a NumPy type.
    #[pyfunction]
    fn onnx_type(dtype: &Bound<PyArrayDescr>) -> PyResult<(i32, String)> {
        arrays::dtype(dtype).map(|dtype| (dtype.onnx_code(), crate::values::onnx_name(dtype)))
    }
}
