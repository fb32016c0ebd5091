"""`IOBinding`: inputs and outputs that are named once and used by many runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _arrays
from ._arrays import ElementType, Storage
from ._errors import InvalidArgument
from ._native import DeviceTensor
from ._value import Contents, OrtValue, to_host

if TYPE_CHECKING:
    from ._session import InferenceSession


class IOBinding:
    """Where a session's inputs lie and where its outputs go, so that tensors can stay on the GPU.

    Each run reads the bound buffers anew. An output may be bound to an input's buffer, as for a key-value cache.
    """

    __slots__ = ("_host_buffers", "_native")

    def __init__(self, session: "InferenceSession") -> None:
        self._native = session._native.binding()
        self._host_buffers: dict[str, np.ndarray] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Binds an input to anything that `InferenceSession.run` takes."""
        self._native.bind_input(name, arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds an input to contiguous memory, which must stay alive while it is bound."""
        self._native.bind_input(name, _arrays.at_address(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an input to an `OrtValue`, or to a tensor that supports DLPack."""
        self._native.bind_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Binds an output to contiguous memory. Without `buffer_ptr`, each run allocates it anew on that device."""
        if buffer_ptr is None:
            self._native.bind_output(name, device_id if _arrays.is_cuda(device_type) else None)
            self._host_buffers.pop(name, None)
        elif element_type is None or shape is None:
            raise InvalidArgument(f"output {name!r}: a buffer_ptr needs its element_type and shape")
        else:
            self._bind_buffer(name, _arrays.at_address(device_type, device_id, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Binds an output to the memory of an `OrtValue`, or of a tensor that supports DLPack."""
        self._bind_buffer(name, ortvalue._tensor() if isinstance(ortvalue, OrtValue) else _arrays.from_dlpack(ortvalue))

    def _bind_buffer(self, name: str, buffer: Storage) -> None:
        if isinstance(buffer, DeviceTensor):
            self._native.bind_output(name, buffer)
            self._host_buffers.pop(name, None)
        elif not buffer.flags.writeable:
            raise InvalidArgument(f"output {name!r} cannot be bound to a read-only array")
        else:
            self._native.bind_output(name, None)
            self._host_buffers[name] = buffer

    def _fill_host_buffers(self) -> None:
        results = self._native.outputs()
        for name, buffer in self._host_buffers.items():
            result = results[name]
            if not isinstance(result, np.ndarray) or (result.dtype, result.shape) != (buffer.dtype, buffer.shape):
                raise InvalidArgument(f"output {name!r} is {OrtValue(result)}, but is bound to {OrtValue(buffer)}")
            np.copyto(buffer, result)

    def _outputs(self) -> list[Contents]:
        return [self._host_buffers.get(name, result) for name, result in self._native.outputs().items()]

    def synchronize_inputs(self) -> None:
        """Waits for all work on the session's GPU, such as another library's kernels that fill the inputs."""
        self._native.synchronize_device()

    def synchronize_outputs(self) -> None:
        """Has nothing to do: a run has written its outputs when it returns."""

    def get_outputs(self) -> list[OrtValue]:
        """The last run's outputs where they lie, in the order in which they were bound."""
        return [OrtValue(contents) for contents in self._outputs()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the last run's outputs as NumPy arrays, in the order in which they were bound."""
        return [to_host(contents) for contents in self._outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbinds every input."""
        self._native.clear_inputs()

    def clear_binding_outputs(self) -> None:
        """Unbinds every output."""
        self._native.clear_outputs()
        self._host_buffers.clear()
