//! Tensors in GPU memory, as `OrtValue` holds them.
#![allow(unsafe_code, reason = "callers hand over addresses and streams")]

use std::collections::BTreeMap;
use std::sync::Arc;

use numpy::{PyArrayDescr, PyUntypedArray};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sardonyx::{Gpu, GpuOptions};

use crate::errors::Raise;
use crate::{arrays, dlpack};

/// The GPU for tensors that belong to no session.
pub fn shared_gpu(py: Python<'_>, ordinal: usize) -> PyResult<Gpu> {
    static OPEN: Mutex<BTreeMap<usize, Gpu>> = Mutex::new(BTreeMap::new());
    let open = || {
        let mut open = OPEN.lock();
        if let Some(gpu) = open.get(&ordinal) {
            return Ok(gpu.clone());
        }
        let gpu = Gpu::open(GpuOptions { ordinal, ..GpuOptions::default() })?;
        open.insert(ordinal, gpu.clone());
        Ok(gpu)
    };
    py.detach(open).raise()
}

/// Makes every run on `gpu` start after the work that is then queued on the caller's stream.
pub fn follow_stream(gpu: &Gpu, stream: usize) -> PyResult<()> {
    // SAFETY: as in ONNX Runtime, whoever passes `user_compute_stream` keeps it alive for the session's life.
    unsafe { gpu.follow_stream(stream) }.raise()
}

#[pyclass(frozen, module = "sardonyx._native")]
pub struct DeviceTensor(pub sardonyx::DeviceTensor);

#[pymethods]
impl DeviceTensor {
    #[staticmethod]
    fn upload(array: &Bound<PyUntypedArray>, device_id: usize) -> PyResult<Self> {
        let (gpu, tensor) = (shared_gpu(array.py(), device_id)?, arrays::to_tensor(array)?);
        array.py().detach(|| sardonyx::DeviceTensor::upload(&gpu, &tensor)).map(Self).raise()
    }

    #[staticmethod]
    fn empty(dtype: &Bound<PyArrayDescr>, shape: Vec<usize>, device_id: usize) -> PyResult<Self> {
        let gpu = shared_gpu(dtype.py(), device_id)?;
        sardonyx::DeviceTensor::uninit(&gpu, arrays::dtype(dtype)?, &shape).map(Self).raise()
    }

    #[staticmethod]
    fn at_address(address: u64, dtype: &Bound<PyArrayDescr>, shape: Vec<usize>, device_id: usize) -> PyResult<Self> {
        let (gpu, dtype) = (shared_gpu(dtype.py(), device_id)?, arrays::dtype(dtype)?);
        // SAFETY: as in ONNX Runtime, whoever binds an address keeps its memory alive while it is bound.
        unsafe { sardonyx::DeviceTensor::from_raw(&gpu, address, dtype, &shape, Arc::new(())) }.map(Self).raise()
    }

    #[staticmethod]
    fn from_dlpack(source: &Bound<PyAny>) -> PyResult<Self> {
        dlpack::import(source).map(Self)
    }

    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        arrays::descriptor(py, self.0.dtype())
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape())
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.bytes()
    }

    fn download<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        arrays::to_array(py, py.detach(|| self.0.download()).raise()?)
    }

    fn write(&self, array: &Bound<PyUntypedArray>) -> PyResult<()> {
        let tensor = arrays::to_tensor(array)?;
        array.py().detach(|| self.0.write(&tensor)).raise()
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let request = dlpark::python::ExportRequest::parse(stream, max_version, dl_device, copy)?;
        dlpark::python::export_dlpack(self, py, request)
    }

    fn __dlpack_device__(&self) -> (u32, usize) {
        (dlpark::ffi::DLDeviceType::CUDA.0, self.0.ordinal())
    }
}
