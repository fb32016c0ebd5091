//! NumPy arrays as tensors and tensors as NumPy arrays, without copies where that is safe.
#![allow(unsafe_code, reason = "NumPy's C interface")]

use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use sardonyx::{DType, Tensor, unpacked};

use crate::errors::{InvalidArgument, Raise};

fn descriptors(py: Python<'_>) -> PyResult<&[(DType, Py<PyArrayDescr>)]> {
    static TABLE: PyOnceLock<Vec<(DType, Py<PyArrayDescr>)>> = PyOnceLock::new();
    let table = TABLE.get_or_try_init(py, || {
        // Teaches NumPy the names of the types that it lacks.
        py.import("ml_dtypes")?;
        DType::ALL
            .iter()
            .map(|&dtype| Ok((dtype, PyArrayDescr::new(py, dtype.name())?.unbind())))
            .collect::<PyResult<_>>()
    })?;
    Ok(table)
}

pub fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    let found = descriptors(py)?.iter().find(|(known, _)| *known == dtype);
    Ok(found.expect("the table holds every type").1.bind(py).clone())
}

/// Our type for one of NumPy's, which must be in this machine's byte order.
pub fn dtype(given: &Bound<PyArrayDescr>) -> PyResult<DType> {
    let table = descriptors(given.py())?;
    let same = table.iter().find(|(_, known)| given.is(known));
    let found = same.or_else(|| table.iter().find(|(_, known)| given.is_equiv_to(known.bind(given.py()))));
    found.map(|(dtype, _)| *dtype).ok_or_else(|| InvalidArgument::new_err(format!("Sardonyx has no {given} tensors")))
}

/// The memory of a contiguous array, which this keeps alive. NumPy refuses to resize an array that is referred to.
struct Borrowed {
    _array: Py<PyUntypedArray>,
    address: usize,
    length: usize,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        if self.length == 0 {
            return &[];
        }
        // SAFETY: the array owns these bytes. As with any NumPy function, callers do not write them during a call.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length) }
    }
}

/// Whether a tensor made from the array is sure to see later writes to it.
pub fn is_borrowed(array: &Bound<PyUntypedArray>) -> bool {
    is_plain(array) && dtype(&array.dtype()).is_ok_and(|dtype| dtype.bits() >= 8 && dtype != DType::Bool)
}

fn is_plain(array: &Bound<PyUntypedArray>) -> bool {
    array.is_c_contiguous() && array.is_aligned() && array.dtype().is_native_byteorder() != Some(false)
}

pub fn to_tensor(array: &Bound<PyUntypedArray>) -> PyResult<Tensor> {
    let given = array.dtype();
    if !is_plain(array) {
        let native = given.call_method1("newbyteorder", ("=",))?;
        let copy = array.call_method1("astype", (native, "C"))?;
        return to_tensor(copy.cast()?);
    }
    // SAFETY: the pointer is that of a live array object.
    let address = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data } as usize;
    let memory = Borrowed { _array: array.clone().unbind(), address, length: array.len() * given.itemsize() };
    unpacked::pack(dtype(&given)?, array.shape(), memory).raise()
}

/// Keeps an output's memory alive for the array that shows it.
#[pyclass(frozen, module = "sardonyx._native")]
struct Memory {
    _tensor: Tensor,
}

/// A writable array that shares its memory with nothing. Keep a run's inputs alive until its outputs are converted.
pub fn to_array(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let (dtype, mut shape) = (tensor.dtype(), tensor.shape().iter().map(|&size| size as npy_intp).collect::<Vec<_>>());
    let aligned = tensor.bytes().as_ptr().addr().is_multiple_of(dtype.bytes(1));
    let own = if dtype.bits() < 8 {
        Tensor::new(tensor.shape(), unpacked::unpack(&tensor)).raise()?
    } else if tensor.is_unique() && aligned {
        tensor
    } else {
        let (bytes, mut words) = (tensor.bytes(), vec![0u64; tensor.bytes().len().div_ceil(8)]);
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Tensor::new(&[words.len()], words).raise()?
    };
    let data = own.bytes().as_ptr().cast_mut();
    let (memory, descriptor) = (Bound::new(py, Memory { _tensor: own })?, descriptor(py, dtype)?);
    // SAFETY: `data` holds the shape's elements, nothing else reads them, and the array's base keeps them alive.
    // Both calls take over the references that they are given.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            shape.len() as i32,
            shape.as_mut_ptr(),
            std::ptr::null_mut(),
            data.cast(),
            npyffi::NPY_ARRAY_WRITEABLE,
            std::ptr::null_mut(),
        );
        let array = Bound::from_owned_ptr_or_err(py, array)?;
        if PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), memory.into_ptr()) != 0 {
            return Err(PyErr::fetch(py));
        }
        Ok(array)
    }
}
