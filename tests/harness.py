"""What every test shares: the back ends and their oracle, the command, a short way to write models, and comparisons."""

import ctypes
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import sardonyx

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "examples" / "digits"
MINILM = "Xenova/all-MiniLM-L6-v2"
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
F32, F16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
COMMAND = [sys.executable, "-m", "sardonyx"]

each_float = pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)


@dataclass(frozen=True)
class Backend:
    """`cpu`, `emulator` or `gpu`. The last two differ only in which CUDA libraries the process loads."""

    name: str

    @property
    def device(self) -> str:
        return "cpu" if self.name == "cpu" else "cuda"

    @property
    def provider(self) -> str:
        return CPU if self.name == "cpu" else CUDA

    def open(self, model: onnx.ModelProto | Path, **options: Any) -> sardonyx.InferenceSession:
        source = model if isinstance(model, Path) else model.SerializeToString()
        return sardonyx.InferenceSession(source, providers=[(self.provider, options if self.name != "cpu" else {})])

    def value(self, array: np.ndarray) -> sardonyx.OrtValue:
        """A copy of the array in this back end's memory."""
        return sardonyx.OrtValue.ortvalue_from_numpy(array.copy(), self.device)


def oracle(model: onnx.ModelProto | Path, optimized: bool = True) -> onnxruntime.InferenceSession:
    """The model in ONNX Runtime on the CPU."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options, [CPU])


def download(repository: str, file: str) -> Path:
    """A file from Hugging Face. The client is imported late, since a host without a network may lack it."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def bind(
    session: sardonyx.InferenceSession, inputs: dict[str, sardonyx.OrtValue], outputs: dict[str, sardonyx.OrtValue]
) -> sardonyx.IOBinding:
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    return binding


def command(*arguments: str | Path, status: int = 0) -> str:
    """The standard output of a `sardonyx` command that succeeds, or the error output of one that fails."""
    child = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert child.returncode == status, child.stderr
    return child.stderr if status else child.stdout


def inspect(model: onnx.ModelProto | Path, *options: str, **sizes: int) -> str:
    """What `sardonyx inspect` prints, given the sizes of named dimensions."""
    if isinstance(model, Path):
        return command("inspect", model, *options, *(f"--dim={name}={size}" for name, size in sizes.items()))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        return inspect(Path(folder, "model.onnx"), *options, **sizes)


def kernels(model: onnx.ModelProto, *options: str, **sizes: int) -> list[str]:
    """The name of each launch that is planned for a GPU."""
    return re.findall(r"^ +\d+  (\w+)", inspect(model, *options, **sizes), re.MULTILINE)


@contextmanager
def interrupted() -> Iterator[None]:
    """Has the effect of Ctrl-C, a moment after it is entered."""
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


COUNTERS = (
    *("calls", "kernel_launches", "library_calls", "graph_launches", "graphs_built"),
    *("patches", "allocations", "copies", "synchronizations", "compilations"),
)


class Counters(ctypes.Structure):
    """As in crates/emulator/src/lib.rs."""

    _fields_ = [(name, ctypes.c_uint64) for name in COUNTERS]


def take_counters(*names: str) -> dict[str, int]:
    """Those of the named counters that this thread has raised in the emulator since it last asked."""
    take = ctypes.CDLL("libcuda.so.1").emulator_take_counters
    take.restype = Counters
    counters = take()
    return {name: getattr(counters, name) for name in names if getattr(counters, name)}


def spell(dtype: Any) -> str:
    """A type as ONNX's text syntax writes it."""
    return onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()


def model(signature: str, *nodes: str, opset: int = 23, **weights: Any) -> onnx.ModelProto:
    """A model in ONNX's text syntax, such as `model("(float[n] x) => (float[n] y)", "y = Add(x, w)", w=array)`."""
    header = f'<ir_version: 11, opset_import: ["": {opset}, "com.microsoft": 1]>'
    body = "\n".join(nodes)
    parsed = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return parsed


def normal(random: np.random.Generator, dtype: np.dtype, *shape: int, scale: float = 1) -> np.ndarray:
    return np.asarray(random.standard_normal(shape) * scale).astype(dtype)


def assert_close(got: np.ndarray, want: np.ndarray, rtol: float = 0, atol: float = 0) -> None:
    """Types and shapes must be the same, integers equal, and NaN in the same places."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if "float" in want.dtype.name:
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)
    elif want.dtype.kind == "V":
        np.testing.assert_array_equal(got.astype(np.int8), want.astype(np.int8))
    else:
        np.testing.assert_array_equal(got, want)


def assert_all(got: Sequence[np.ndarray], *want: np.ndarray, rtol: float = 0, atol: float = 0) -> None:
    for one, expected in zip(got, want, strict=True):
        assert_close(one, expected, rtol, atol)


def assert_rounds_to(got: np.ndarray, exact: np.ndarray, dtype: np.dtype, magnitude: float = 1) -> None:
    """Compares with a float64 result: float32's error on terms of this magnitude, then one rounding to `dtype`."""
    with np.errstate(over="ignore"):
        want = np.asarray(exact).astype(dtype)
    step = float(ml_dtypes.finfo(dtype).eps)
    assert_close(got, want, rtol=step + 1e-6, atol=1e-6 * magnitude)


def assert_near(got: np.ndarray, want: np.ndarray, roundings: float) -> None:
    """The distance, relative to the norm, is within this many of the type's relative rounding steps."""
    assert got.shape == want.shape
    step = {F16: 2.0**-11, BF16: 2.0**-8, F32: 2.0**-21}[got.dtype]
    wide = want.astype(np.float64)
    assert np.linalg.norm(got.astype(np.float64) - wide) <= roundings * step * np.linalg.norm(wide)
