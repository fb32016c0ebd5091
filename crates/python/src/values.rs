//! Python objects as a model's inputs, and its outputs and their descriptions as Python objects.

use numpy::PyUntypedArray;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;
use sardonyx::{DType, Data, Item, Port, Size, Value};

use crate::arrays;
use crate::device::DeviceTensor;
use crate::errors::InvalidArgument;

/// The value of an input, and whether it shares the object's memory and so sees later writes to it.
pub fn to_input(given: &Bound<PyAny>, port: &Port) -> PyResult<(Value, bool)> {
    convert(given, port).map_err(|error| {
        let py = given.py();
        let callers = error.is_instance_of::<PyValueError>(py)
            || error.is_instance_of::<PyTypeError>(py)
            || error.is_instance_of::<PyOverflowError>(py);
        if !callers {
            return error;
        }
        let (name, reason) = (&port.name, error.value(py));
        let expected = port.dtype.map_or("a tensor", DType::name);
        let came = given.get_type().name().map_or(String::new(), |name| name.to_string());
        InvalidArgument::new_err(format!("input {name:?} takes {expected}, and this {came} does not do: {reason}"))
    })
}

fn convert(given: &Bound<PyAny>, port: &Port) -> PyResult<(Value, bool)> {
    let given = if given.is_instance_of::<PyUntypedArray>() { given } else { &contents(given, port)? };
    if given.is_none() {
        return Ok((Item::None, true));
    }
    let Ok(items) = given.cast::<PyList>() else {
        return to_data(given).map(|(data, shared)| (Item::Tensor(data), shared));
    };
    let items: PyResult<_> = items.iter().map(|item| Ok(to_data(&item)?.0)).collect();
    Ok((Item::Sequence(items?), false))
}

fn to_data(given: &Bound<PyAny>) -> PyResult<(Data, bool)> {
    if let Ok(tensor) = given.cast::<DeviceTensor>() {
        return Ok((Data::Device(tensor.get().0.clone()), true));
    }
    let array = given.cast::<PyUntypedArray>()?;
    Ok((Data::Host(arrays::to_tensor(array)?), arrays::is_borrowed(array)))
}

/// An array, a device tensor, a list of those or `None`, for any other form that an input may have.
fn contents<'py>(given: &Bound<'py, PyAny>, port: &Port) -> PyResult<Bound<'py, PyAny>> {
    static TO_CONTENTS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let dtype = arrays::descriptor(given.py(), port.dtype.unwrap_or(DType::F32))?;
    TO_CONTENTS.import(given.py(), "sardonyx._value", "to_contents")?.call1((given, dtype, port.sequence))
}

pub fn from_output(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    let from_data = |data| match data {
        Data::Host(tensor) => arrays::to_array(py, tensor),
        Data::Device(tensor) => DeviceTensor(tensor).into_bound_py_any(py),
    };
    match value {
        Item::None => Ok(py.None().into_bound(py)),
        Item::Tensor(data) => from_data(data),
        Item::Sequence(items) => items.into_iter().map(from_data).collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py),
    }
}

/// The name of a type inside ONNX's `tensor(...)`.
pub fn onnx_name(dtype: DType) -> String {
    match dtype {
        DType::F32 => "float".to_owned(),
        DType::F64 => "double".to_owned(),
        _ => dtype.name().replace("_e", "e"),
    }
}

/// The fields of a `NodeArg`.
pub fn describe<'py>(py: Python<'py>, port: &Port) -> PyResult<Bound<'py, PyAny>> {
    let mut spelled = format!("tensor({})", port.dtype.map_or("undefined".to_owned(), onnx_name));
    for (wrapper, applies) in [("seq", port.sequence), ("optional", port.optional)] {
        spelled = if applies { format!("{wrapper}({spelled})") } else { spelled };
    }
    let size = |size: &Size| match size {
        Size::Fixed(size) => size.into_py_any(py),
        Size::Named(name) => name.into_py_any(py),
        Size::Unknown => Ok(py.None()),
    };
    let sizes = port.shape.iter().flatten().filter(|_| !port.sequence);
    (&port.name, spelled, sizes.map(size).collect::<PyResult<Vec<_>>>()?).into_bound_py_any(py)
}
