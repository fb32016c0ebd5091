"""Element types as NumPy and ONNX name them, and the conversion of whatever callers pass as an input."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._errors import InvalidArgument
from ._native import DeviceTensor

ElementType = DTypeLike | int
Storage = np.ndarray | DeviceTensor
DLPACK_CPU = 1


def to_dtype(element_type: ElementType) -> np.dtype:
    """Takes a NumPy type, or a number from `onnx.TensorProto`."""
    return _native.numpy_dtype(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def to_shape(shape: Sequence[int]) -> list[int]:
    sizes = [operator.index(size) for size in shape]
    if any(size < 0 for size in sizes):
        raise InvalidArgument(f"the shape {sizes} has a negative size")
    return sizes


def is_cuda(device_type: str) -> bool:
    if device_type.lower() not in ("cpu", "cuda", "gpu"):
        raise InvalidArgument(f"the device type must be 'cpu' or 'cuda', but is {device_type!r}")
    return device_type.lower() != "cpu"


def at_address(device_type: str, device_id: int, element_type: ElementType, shape: Sequence[int], at: int) -> Storage:
    """A view of the caller's memory, which the caller keeps alive."""
    dtype, sizes = to_dtype(element_type), to_shape(shape)
    length = math.prod(sizes) * dtype.itemsize
    if at < 0 or (at == 0 and length > 0):
        raise InvalidArgument(f"the buffer of a tensor of shape {sizes} cannot be at address {at}")
    if is_cuda(device_type):
        return DeviceTensor.at_address(at, dtype, sizes, device_id)
    if length == 0:
        return np.empty(sizes, dtype)
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(at)), dtype).reshape(sizes)


def from_dlpack(source: Any) -> Storage:
    """Shares the memory of a PyTorch, CuPy or other tensor, once the work queued for it has finished."""
    if not hasattr(source, "__dlpack_device__"):
        raise InvalidArgument(f"expected a tensor that supports DLPack, but got {type(source).__name__}")
    if source.__dlpack_device__()[0] == DLPACK_CPU:
        return np.from_dlpack(source)
    return DeviceTensor.from_dlpack(source)


def from_numbers(numbers: Any, dtype: np.dtype) -> np.ndarray:
    """Gives Python numbers, or nested lists of them, the model's type, unless that would change their kind."""
    natural = np.asarray(numbers)
    integers = "int" in dtype.name
    allowed = "b" if dtype.kind == "b" else "biu" if integers else "biufV"
    if natural.size and natural.dtype.kind not in allowed:
        raise TypeError(f"it holds {natural.dtype.name} values")
    array = natural.astype(dtype)
    if integers and not np.array_equal(array.astype(natural.dtype), natural):
        raise OverflowError("it holds values that are out of range")
    return array
