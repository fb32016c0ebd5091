"""Runs ONNX models on NVIDIA GPUs as a few fused kernels, behind ONNX Runtime's Python interface.

import sardonyx as ort

session = ort.InferenceSession("model.onnx")
outputs = session.run(None, {"input": array})
"""

import importlib
from typing import TYPE_CHECKING

from . import _libraries
from ._errors import Cancelled, DeviceError, Error, InvalidArgument, InvalidModel, Unsupported
from ._generator import Generation, Generator, Token
from ._native import __version__
from ._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ._patch import patch_onnxruntime
from ._providers import get_all_providers, get_available_providers, get_device

if TYPE_CHECKING:
    from ._binding import IOBinding
    from ._session import InferenceSession, ModelMetadata, NodeArg
    from ._value import OrtValue
else:

    def __getattr__(name: str) -> object:
        """What needs NumPy is imported at its first use, since that takes as long as the whole `sardonyx` command."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module("._session", __name__), name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Cancelled",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "Generation",
    "Generator",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidModel",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "Token",
    "Unsupported",
    "__version__",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "patch_onnxruntime",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

_libraries.register()
