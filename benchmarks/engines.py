"""Opens each engine at its best, through ONNX Runtime's Python interface, and binds its tensors on the GPU."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from measures import samples
from workloads import Feeds

ORT_MODEL_TYPES = {
    "minilm-f32": "bert",
    "gpt2-f16": "gpt2",
    "t5-small-encoder-f32": "t5",
    "t5-small-decoder-f32": "t5",
    "detr-resnet50-f32": "bert",
    "dinov2-base-f16": "vit",
    "clip-b32-f16": "clip",
    "sd15-unet-f16": "unet",
    "sd15-vae-decoder-f16": "vae",
}


def open_session(engine: str, model: Path, replay_shapes: dict[str, int] | None = None) -> tuple[Any, Any]:
    """Every engine but NAME-default may use TF32, as ONNX Runtime does unless told otherwise."""
    if not engine.startswith("ort"):
        api = importlib.import_module(engine.removesuffix("-default"))
        provider = {} if engine.endswith("-default") else {"use_tf32": 1}
        return api, api.InferenceSession(str(model), providers=[("CUDAExecutionProvider", provider)])
    api = importlib.import_module("onnxruntime")
    api.set_default_logger_severity(4)
    if engine == "ort-cpu":
        return api, api.InferenceSession(str(model), providers=["CPUExecutionProvider"])
    options = api.SessionOptions()
    if engine == "ort-plugin":
        plugin = importlib.import_module("sardonyx.ep")
        api.register_execution_provider_library("sardonyx", plugin.get_library_path())
        gpu = next(device for device in api.get_ep_devices() if device.ep_name == plugin.get_ep_name())
        options.add_provider_for_devices([gpu], {"use_tf32": "1"})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        return api, api.InferenceSession(str(model), options, enable_fallback=False)
    api.preload_dlls()
    for name, size in (replay_shapes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    provider = {"prefer_nhwc": int(engine == "ort-tuned"), "enable_cuda_graph": int(replay_shapes is not None)}
    session = api.InferenceSession(str(model), options, providers=[("CUDAExecutionProvider", provider)])
    if session.get_providers()[0] != "CUDAExecutionProvider":
        raise RuntimeError("this onnxruntime has no working CUDA provider")
    return api, session


def named_sizes(session: Any, feeds: Feeds) -> dict[str, int]:
    pairs = (pair for x in session.get_inputs() for pair in zip(x.shape, feeds[x.name].shape, strict=True))
    return {name: size for name, size in pairs if isinstance(name, str)}


def fused_for_ort(model: Path) -> Path:
    """The model after ONNX Runtime's offline optimizer, if that finds anything in it."""
    kind, fused = ORT_MODEL_TYPES.get(model.parent.name), model.with_stem("fused")
    if kind and not fused.exists():
        from onnxruntime.transformers.optimizer import optimize_model

        fusion = importlib.import_module("fusion_base").Fusion  # The optimizer's own copy of that module.
        add = fusion.add_initializer

        # It labels a group norm's float16 weights as float32 without converting them.
        def converted(self: Any, name: str, data_type: int, dims: list[int], vals: Any, raw: bool = True) -> Any:
            return add(self, name, data_type, dims, np.asarray(vals, tensor_dtype_to_np_dtype(data_type)), raw)

        with mock.patch.object(fusion, "add_initializer", converted):
            optimize_model(str(model), kind, opt_level=0, use_gpu=True).save_model_to_file(str(fused), True)
    return fused if kind else model


def bind(api: Any, session: Any, feeds: Feeds, outputs: list[np.ndarray]) -> tuple[Callable, Callable]:
    """A step over new GPU buffers, and a way to read its outputs. Caches of fixed capacity are updated in place."""
    values = {name: api.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in feeds.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output, like in zip(session.get_outputs(), outputs, strict=True):
        past = values.get(output.name.replace("present.", "past_key_values."))
        in_place = past is not None and tuple(past.shape()) == like.shape
        values[output.name] = past if in_place else api.OrtValue.ortvalue_from_numpy(np.zeros_like(like), "cuda", 0)
        binding.bind_ortvalue_output(output.name, values[output.name])

    def step() -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return step, lambda: samples(session, [values[output.name].numpy() for output in session.get_outputs()])
