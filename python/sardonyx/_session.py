"""`InferenceSession`: a loaded model, and the ways to run it."""

import copy
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _native, _providers
from ._binding import IOBinding
from ._options import EXTERNAL_DATA_FOLDER, RunOptions, SessionOptions
from ._providers import CPU, CUDA, ProviderOptions, Providers
from ._value import OrtValue


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Each size in `shape` is a number, a name, or None where the model gives neither."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A loaded ONNX model. Any number of threads may run it at once.

    Without `providers`, the GPU is used if there is one, and `get_providers` tells which was chosen. A list that names
    only `CUDAExecutionProvider` fails if CUDA cannot be had. One that also names the CPU falls back with a warning.

    A session pickles as its model (the path, or the bytes) and its options.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        disabled_optimizers: Sequence[str] | None = None,
        enable_fallback: bool = True,
        read_config_from_model: bool = False,
    ) -> None:
        if isinstance(path_or_bytes, str | os.PathLike):
            self._model: Path | bytes = Path(path_or_bytes).absolute()
        elif isinstance(path_or_bytes, bytes | bytearray | memoryview):
            self._model = bytes(path_or_bytes)
        else:
            raise TypeError(f"the model must be a path or bytes, but is {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be a sardonyx.SessionOptions, but is {type(sess_options)}")
        self._options = copy.deepcopy(sess_options) or SessionOptions()
        if self._options.optimized_model_filepath:
            warnings.warn("optimized_model_filepath has no effect: no file is written", RuntimeWarning, stacklevel=2)
        self._load(providers, provider_options)

    def _load(self, providers: Providers | None, provider_options: ProviderOptions | None) -> None:
        choice = _providers.choose(providers, provider_options)
        self._native = _native.Session(
            self._model,
            device=choice.device,
            sizes=self._options._sizes,
            external_data=self._options._entries.get(EXTERNAL_DATA_FOLDER),
            profile=bool(self._options.enable_profiling),
            cpu_threads=max(self._options.intra_op_num_threads, 0),
            **choice.cuda,
        )
        self._choice, self._request = choice, copy.deepcopy((providers, provider_options))
        self._profiling_start_ns = time.time_ns() if self._options.enable_profiling else 0
        if self._native.warning:
            warnings.warn(self._native.warning, RuntimeWarning, stacklevel=3)

    @property
    def _model_path(self) -> str | None:
        """Private in ONNX Runtime too, but Optimum reads it."""
        return str(self._model) if isinstance(self._model, Path) else None

    def __reduce__(self) -> tuple[Any, ...]:
        if "user_compute_stream" in self._choice.cuda:
            raise TypeError("a session with a user_compute_stream cannot be pickled: a stream belongs to one process")
        return InferenceSession, (self._model, self._options, *self._request)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Computes the named outputs, or all if none is named, as NumPy arrays that nothing else refers to.

        An input is a NumPy array in any layout, a list or number, an `OrtValue`, or a tensor that supports DLPack.
        """
        return self._native.run(output_names, input_feed, run_options, False)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Like `run`, but returns `OrtValue`s. They stay on the GPU if any input is there."""
        return [OrtValue(x) for x in self._native.run(output_names, input_dict_ort_values, run_options, True)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Runs on a new thread, then calls `callback(outputs, user_data, error)` there. `error` is "" on success."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, error = self.run(output_names, feed, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure)
            callback(outputs, user_data, error)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """A new, empty binding for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Computes the bound outputs from the bound inputs, and waits for them."""
        self._native.run_bound(iobinding._native, run_options)
        if iobinding._host_buffers:
            iobinding._fill_host_buffers()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that have no default."""
        return [NodeArg(*port) for port in self._native.inputs(False)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default in the model."""
        return [NodeArg(*port) for port in self._native.inputs(True)]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which `run` returns them."""
        return [NodeArg(*port) for port in self._native.outputs()]

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says about itself."""
        return ModelMetadata(**self._native.metadata())

    def get_session_options(self) -> SessionOptions:
        """A copy of the options that the session was made with."""
        return copy.deepcopy(self._options)

    def get_providers(self) -> list[str]:
        """The provider that runs the model, alone: a model never runs partly on the other."""
        return [CPU] if self._native.device_id is None else [CUDA]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options in effect, as text."""
        if self._native.device_id is None:
            return {CPU: {}}
        return {CUDA: {key: str(value) for key, value in ({"device_id": 0, "use_tf32": 0} | self._choice.cuda).items()}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Loads the model again for other providers. Earlier bindings no longer apply."""
        self._load(providers, provider_options)

    def disable_fallback(self) -> None:
        """Has no effect: a failed run is never tried again on another device."""

    def enable_fallback(self) -> None:
        """Has no effect: a failed run is never tried again on another device."""

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, in nanoseconds since the epoch, or 0 if it is off."""
        return self._profiling_start_ns

    def end_profiling(self) -> str:
        """Stops profiling and writes a trace that Perfetto opens. Returns its path, or "" if profiling was off."""
        trace = self._native.end_profiling()
        if trace is None:
            return ""
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self._profiling_start_ns // 10**9))
        path = Path(f"{self._options.profile_file_prefix}_{stamp}_{self._profiling_start_ns % 10**9:09}.json")
        path.write_text(trace, encoding="utf-8")
        return str(path)
