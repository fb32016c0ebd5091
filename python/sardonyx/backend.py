"""Sardonyx as an `onnx.backend`, for ONNX's test runner. Needs the `onnx` package."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from ._errors import InvalidArgument
from ._providers import CPU, CUDA, get_available_providers
from ._session import InferenceSession

Model = onnx.ModelProto | str | bytes | os.PathLike[str]


class SardonyxBackendRep(BackendRep):
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        """Takes the inputs by name, in the model's order, or as a single array."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else inputs
            names = [port.name for port in self.session.get_inputs()]
            if len(values) > len(names):
                raise InvalidArgument(f"got {len(values)} inputs, but the model takes {names}")
            inputs = dict(zip(names, values, strict=False))
        outputs = namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class SardonyxBackend(Backend):
    """Devices are `CPU`, `CUDA` and `CUDA:N`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU" or (device.partition(":")[0] == "CUDA" and CUDA in get_available_providers())

    @classmethod
    def prepare(cls, model: Model, device: str = "CPU", **kwargs: Any) -> SardonyxBackendRep:
        kind, _, index = device.partition(":")
        if kind not in ("CPU", "CUDA"):
            raise InvalidArgument(f"the device must be CPU, CUDA or CUDA:N, but is {device!r}")
        provider = (CUDA, {"device_id": index or 0}) if kind == "CUDA" else (CPU, {})
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return SardonyxBackendRep(InferenceSession(source, providers=[provider]))

    @classmethod
    def run_node(cls, node: onnx.NodeProto, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        raise NotImplementedError("put the node in a model, and use run_model")


is_compatible = SardonyxBackend.is_compatible
prepare = SardonyxBackend.prepare
run = run_model = SardonyxBackend.run_model
supports_device = SardonyxBackend.supports_device
