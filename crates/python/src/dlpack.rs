//! GPU tensors to and from other libraries, through DLPack.
#![allow(unsafe_code, reason = "DLPack is a C interface")]

use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::{DlpackExporter, ExportRequest};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use sardonyx::{DType, Gpu};

use crate::device::{DeviceTensor, shared_gpu};
use crate::errors::{InvalidArgument, Raise};

/// CUDA's handle for the default stream, which is also DLPack's number for it.
const DEFAULT_STREAM: usize = 1;

fn dlpack_type(dtype: DType) -> Option<DLDataType> {
    let code = match dtype {
        DType::Bool => DLDataTypeCode::BOOL,
        DType::BF16 => DLDataTypeCode::BFLOAT,
        DType::F16 | DType::F32 | DType::F64 => DLDataTypeCode::FLOAT,
        _ if !dtype.is_integer() || dtype.bits() < 8 => return None,
        _ if dtype.is_signed() => DLDataTypeCode::INT,
        _ => DLDataTypeCode::UINT,
    };
    Some(DLDataType::scalar(code, dtype.bits() as u8))
}

/// Shares a producer's memory, and waits for the work that it has queued on its current stream.
pub fn import(source: &Bound<PyAny>) -> PyResult<sardonyx::DeviceTensor> {
    let py = source.py();
    let capsule = source.call_method("__dlpack__", (), Some(&[("stream", DEFAULT_STREAM)].into_py_dict(py)?))?;
    let managed = dlpark::python::from_dlpack(capsule.as_borrowed(), None, None)?;
    let refuse = |reason: String| InvalidArgument::new_err(format!("the DLPack tensor {reason}"));
    let tensor = managed.validate().map_err(|error| refuse(format!("is invalid: {error}")))?;
    if ![DLDeviceType::CUDA, DLDeviceType::CUDAMANAGED].contains(&tensor.device().device_type) {
        return Err(refuse("is on neither the CPU nor a CUDA device".to_owned()));
    }
    if !tensor.is_compact().is_ok_and(|compact| compact) {
        return Err(refuse("is not contiguous; call .contiguous() or cupy.ascontiguousarray on it".to_owned()));
    }
    let given = tensor.dtype();
    let dtype = DType::ALL.iter().find(|&&dtype| dlpack_type(dtype).is_some_and(|known| known.matches(given)));
    let dtype = *dtype.ok_or_else(|| refuse(format!("has a type that Sardonyx lacks: {given:?}")))?;
    let shape: Vec<_> = tensor.shape().iter().map(|&size| size as usize).collect();
    let address = tensor.data_ptr() as u64 + tensor.byte_offset();
    let gpu = shared_gpu(py, tensor.device().device_id as usize)?;
    // SAFETY: the default stream is always valid.
    py.detach(|| unsafe { gpu.wait_for_stream(DEFAULT_STREAM) }).raise()?;
    // SAFETY: the producer keeps the memory of this shape and type alive until its deleter runs.
    unsafe { sardonyx::DeviceTensor::from_raw(&gpu, address, dtype, &shape, Arc::new(managed.into_deleter())) }.raise()
}

/// A tensor that another library uses.
struct Lent {
    _tensor: sardonyx::DeviceTensor,
    gpu: Gpu,
}

impl Drop for Lent {
    /// The borrower may still have kernels queued, and our next run could otherwise reuse the memory under them.
    fn drop(&mut self) {
        // A GPU that has failed tells the next run.
        let _ = self.gpu.synchronize();
    }
}

impl DeviceTensor {
    fn export<M: ManagedTensorBase>(&self, py: Python<'_>) -> PyResult<Managed<M>> {
        let dtype = self.0.dtype();
        let exported = dlpack_type(dtype).ok_or_else(|| PyBufferError::new_err(format!("{dtype} is not exported")))?;
        let mut header = Dynamic::compact(self.0.shape())
            .initialize_as::<M>(Box::new(Lent { _tensor: self.0.clone(), gpu: shared_gpu(py, self.0.ordinal())? }))
            .map_err(|error| PyBufferError::new_err(error.to_string()))?;
        header.set_data(self.0.address() as *mut _).set_dtype(exported).set_device(self.device());
        // SAFETY: the header describes the tensor that it owns a share of.
        Ok(unsafe { header.finish() })
    }
}

impl DlpackExporter for DeviceTensor {
    fn device(&self) -> DLDevice {
        DLDevice::cuda(self.0.ordinal() as i32)
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    /// Every run and copy has finished when it returns, so the values are ready for any stream.
    fn prepare_export(&self, _: Python<'_>, _: &ExportRequest<'_>) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, py: Python<'_>) -> PyResult<Managed<DLManagedTensor>> {
        self.export(py)
    }

    fn export_versioned(&self, py: Python<'_>) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export(py)
    }
}
