"""Turns ONNX Runtime's provider lists into a choice of device and its settings."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _native
from ._errors import InvalidArgument
from ._options import check_known

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions = Sequence[Mapping[str, Any]]

_ONLY_IN_ONNX_RUNTIME = tuple(
    f"{name}ExecutionProvider"
    for name in (
        *("Azure", "CANN", "CoreML", "Dml", "Dnnl", "MIGraphX", "Nnapi", "NvTensorRTRTX"),
        *("OpenVINO", "QNN", "ROCM", "Tensorrt", "VitisAI", "WebGpu", "Xnnpack"),
    )
)
_CUDA_OPTIONS = ("device_id", "use_tf32", "gpu_mem_limit", "user_compute_stream")
_CUDA_OPTIONS_WITHOUT_EFFECT = (
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "has_user_compute_stream",
    "prefer_nhwc",
    "sdpa_kernel",
    "tunable_op_enable",
    "tunable_op_max_tuning_duration_ms",
    "tunable_op_tuning_enable",
    "use_ep_level_unified_stream",
)
_KNOWN_OPTIONS = {CUDA: _CUDA_OPTIONS + _CUDA_OPTIONS_WITHOUT_EFFECT, CPU: ("arena_extend_strategy", "use_arena")}


@dataclass(frozen=True)
class Choice:
    """The device to ask for, and the CUDA options that have an effect."""

    device: Literal["auto", "cpu", "cuda", "cuda_or_cpu"]
    cuda: dict[str, int] = field(default_factory=dict)


def choose(providers: Providers | None, provider_options: ProviderOptions | None) -> Choice:
    """The first provider that Sardonyx has decides. Only a list that also names the CPU may fall back to it."""
    pairs = _pair_up(providers or [], provider_options)
    if not pairs:
        return Choice("auto")
    ours: dict[str, Mapping[str, Any]] = {}
    for name, options in pairs:
        check_known("provider", name, (CUDA, CPU, *_ONLY_IN_ONNX_RUNTIME))
        if name in _KNOWN_OPTIONS:
            for key in options:
                check_known(f"{name} option", key, _KNOWN_OPTIONS[name])
            ours.setdefault(name, options)
    foreign = ", ".join(name for name, _ in pairs if name not in ours)
    if not ours:
        raise InvalidArgument(f"Sardonyx has no {foreign}; name {CUDA} or {CPU}")
    if foreign:
        warnings.warn(f"Sardonyx has no {foreign}; going on with {', '.join(ours)}", RuntimeWarning, stacklevel=4)
    if next(iter(ours)) == CPU:
        return Choice("cpu")
    cuda = {key: _number(key, value) for key, value in ours[CUDA].items() if key in _CUDA_OPTIONS}
    return Choice("cuda_or_cpu" if CPU in ours else "cuda", cuda)


def _pair_up(providers: Providers, provider_options: ProviderOptions | None) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        raise InvalidArgument(f"providers must be a list, such as [{providers!r}]")
    if provider_options and (isinstance(provider_options, Mapping) or len(provider_options) != len(providers)):
        raise InvalidArgument("provider_options must be a list with one dict for each of the providers")
    pairs = []
    for provider, extra in zip(providers, provider_options or [{}] * len(providers), strict=True):
        match provider, extra:
            case str(name), Mapping():
                pairs.append((name, extra))
            case [str(name), Mapping() as options], Mapping():
                pairs.append((name, {**options, **extra}))
            case _:
                raise InvalidArgument(f"a provider is a name with a dict of options, but got {provider!r}, {extra!r}")
    return pairs


def _number(key: str, value: Any) -> int:
    """ONNX Runtime takes every option as a number or as its text."""
    text = str(value)
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    limit = {"use_tf32": 1, "device_id": 2**31 - 1}.get(key, 2**64 - 1)
    if not text.isdecimal() or int(text) > limit:
        raise InvalidArgument(f"the option {key} must be a whole number from 0 to {limit}, but is {value!r}")
    return int(text)


def get_all_providers() -> list[str]:
    """The providers that Sardonyx has, whether or not this machine can use them."""
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """The providers that work on this machine, best first. A GPU that is present but unusable gets a warning."""
    usable, warning = _native.probe_gpu()
    if warning:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return [CUDA, CPU] if usable else [CPU]


def get_device() -> str:
    """`GPU` if there is one that Sardonyx can use, else `CPU`."""
    return "GPU" if CUDA in get_available_providers() else "CPU"
