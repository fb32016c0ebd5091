"""`OrtValue`: a tensor on the host or on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import _arrays, _native
from ._arrays import ElementType, Storage
from ._errors import InvalidArgument
from ._native import DeviceTensor

Contents = Storage | list["Contents"] | None


class OrtValue:
    """A tensor on the host or a GPU. As a model's output it can also be a sequence, or an absent optional value."""

    __slots__ = ("_contents",)

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        """Copies an array to a GPU. On the CPU, the value shares the memory of a contiguous array."""
        if not isinstance(numpy_obj, np.ndarray | np.generic):
            raise InvalidArgument(f"expected a NumPy array, but got {type(numpy_obj).__name__}")
        array = np.asarray(numpy_obj, order="C")
        _native.onnx_type(array.dtype)  # Refuses the types that no model takes.
        return cls(DeviceTensor.upload(array, device_id) if _arrays.is_cuda(device_type) else array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> "OrtValue":
        """Reads an array's bits as another type of the same width, such as uint16 as bfloat16."""
        dtype = _arrays.to_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"{data.dtype.name} cannot be read as {dtype.name}: their widths differ")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: ElementType, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        """Allocates a tensor whose values are unspecified."""
        dtype, sizes = _arrays.to_dtype(element_type), _arrays.to_shape(shape)
        if _arrays.is_cuda(device_type):
            return cls(DeviceTensor.empty(dtype, sizes, device_id))
        return cls.ortvalue_from_numpy(np.zeros(sizes, dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        """Shares the memory of a PyTorch, CuPy or NumPy tensor. One on a GPU must be contiguous."""
        return cls(_arrays.from_dlpack(data))

    def _tensor(self) -> Storage:
        if not isinstance(self._contents, Storage):
            raise InvalidArgument(
                f"this OrtValue holds {'a sequence' if self.has_value() else 'nothing'}, not a tensor"
            )
        return self._contents

    def numpy(self) -> np.ndarray:
        """A copy of a GPU tensor, or a view of a host tensor."""
        tensor = self._tensor()
        return tensor.download() if isinstance(tensor, DeviceTensor) else tensor.view()

    def update_inplace(self, data: "np.ndarray | OrtValue") -> None:
        """Overwrites the values with others of the same type and shape. The address stays."""
        tensor, array = self._tensor(), data.numpy() if isinstance(data, OrtValue) else np.asarray(data)
        if (array.dtype, array.shape) != (tensor.dtype, tensor.shape):
            raise InvalidArgument(
                f"the OrtValue is {tensor.dtype.name}{self.shape()}, but the new values are "
                f"{array.dtype.name}{list(array.shape)}"
            )
        if isinstance(tensor, DeviceTensor):
            tensor.write(array)
        else:
            np.copyto(tensor, array)

    def data_ptr(self) -> int:
        """The address of the first element, on the value's device."""
        tensor = self._tensor()
        return tensor.address if isinstance(tensor, DeviceTensor) else tensor.ctypes.data

    def device_name(self) -> str:
        """`cuda` or `cpu`."""
        return "cuda" if isinstance(self._contents, DeviceTensor) else "cpu"

    def shape(self) -> list[int]:
        """The size of each dimension."""
        return list(self._tensor().shape)

    def data_type(self) -> str:
        """The type as ONNX spells it, such as `tensor(float)`."""
        return f"tensor({_native.onnx_type(self._tensor().dtype)[1]})"

    def element_type(self) -> int:
        """The element type as a number from `onnx.TensorProto`."""
        return _native.onnx_type(self._tensor().dtype)[0]

    def tensor_size_in_bytes(self) -> int:
        """The bytes that the elements take on their device."""
        return self._tensor().nbytes

    def has_value(self) -> bool:
        """False for an absent optional value."""
        return self._contents is not None

    def is_tensor(self) -> bool:
        """False for a sequence and for an absent optional value."""
        return isinstance(self._contents, Storage)

    def is_tensor_sequence(self) -> bool:
        """Whether this is a sequence of tensors."""
        return isinstance(self._contents, list)

    def is_sparse_tensor(self) -> bool:
        """Always false."""
        return False

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False and isinstance(self._contents, DeviceTensor):
            raise ValueError("a tensor on a GPU cannot become a NumPy array without a copy")
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **request: Any) -> Any:
        return self._tensor().__dlpack__(**request)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    def __repr__(self) -> str:
        if not isinstance(self._contents, Storage):
            return f"OrtValue({self._contents!r})"
        return f"OrtValue({self._contents.dtype.name}{self.shape()} on {self.device_name()})"


def to_host(contents: Contents) -> Any:
    """A copy on the host of whatever a run returned."""
    if isinstance(contents, list):
        return [to_host(item) for item in contents]
    if isinstance(contents, DeviceTensor):
        return contents.download()
    return None if contents is None else contents.copy()


def to_contents(given: Any, dtype: np.dtype, is_sequence: bool) -> Contents:
    """Called by the extension module for an input that is no NumPy array."""
    if isinstance(given, OrtValue):
        return given._contents
    if given is None or isinstance(given, Storage):
        return given
    if is_sequence:
        return [to_contents(item, dtype, False) for item in given]
    if isinstance(given, np.generic):
        return np.asarray(given)
    if hasattr(given, "__dlpack_device__"):
        return _arrays.from_dlpack(given)
    return np.asarray(given) if hasattr(given, "__array__") else _arrays.from_numbers(given, dtype)
