"""NVRTC compiles generated and tuned kernels for Ampere and Hopper. Spills are reported as warnings."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from decoders import Decoder
from harness import BF16, DIGITS, F16, F32, inspect, model, normal, spell

F64 = np.dtype(np.float64)

pytestmark = [pytest.mark.on("cpu"), pytest.mark.parametrize("capability", ["80", "90"])]


def compile_kernels(graph: onnx.ModelProto | Path, capability: str, *options: str, **sizes: int) -> None:
    report = inspect(graph, "--compile", "--capability", capability, *options, **sizes)
    assert re.search(r"^kernels compiled: [1-9]", report, re.MULTILINE)
    for spill in re.findall(r"^spills .*", report, re.MULTILINE):
        warnings.warn(f"sm_{capability} {spill}", stacklevel=1)


def test_example(capability: str) -> None:
    compile_kernels(DIGITS / "model.onnx", capability, batch=8)


@pytest.mark.parametrize(("batch", "length", "options"), [(1, 128, []), (1, 128, ["--tf32"]), (64, 256, ["--tf32"])])
def test_minilm(minilm: Path, capability: str, batch: int, length: int, options: list[str]) -> None:
    compile_kernels(minilm / "onnx/model.onnx", capability, *options, batch_size=batch, sequence_length=length)


@pytest.mark.parametrize("rows", [1, 128, 8192])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_transformer_layer(capability: str, dtype: np.dtype, rows: int, random: np.random.Generator) -> None:
    t = spell(dtype)
    layer = model(
        f"({t}[1, n, 256] x) => ({t}[1, n, 256] y)",
        "normed = LayerNormalization(x, gain)",
        "mixed = Attention<q_num_heads = 4, kv_num_heads = 4>(normed, x, x)",
        "wide = MatMul(mixed, up)",
        "gated = Gelu(wide)",
        "narrow = MatMul(gated, down)",
        "y = Add(narrow, x)",
        gain=normal(random, dtype, 256),
        up=normal(random, dtype, 256, 1024),
        down=normal(random, dtype, 1024, 256),
    )
    compile_kernels(layer, capability, n=rows)


@pytest.mark.parametrize(
    "case",
    [
        "activations_keep_nan",
        "causal_conv_dilated_channels_last",
        "conv_same_padding_dilated_grouped",
        "dequantize_blocked_int4_partial_block",
        "dynamic_quantize_all_zero_round_trip",
        "nonzero_changing_counts",
        "quantize_per_axis_on_a_cube",
        "topk_ties_prefer_the_lower_index",
    ],
)
def test_case(capability: str, case: str) -> None:
    folder = Path(__file__).parent / "cases" / "valid" / case
    inputs = [f"--input={path}" for path in folder.glob("test_data_set_0/input_*.pb")]
    compile_kernels(folder / "model.onnx", capability, *inputs)


@pytest.mark.parametrize(("new", "bits"), [(1, None), (1, 4), (300, 4)])
def test_decoder(capability: str, new: int, bits: int | None, random: np.random.Generator) -> None:
    decoder = Decoder(random, layers="ra", bits=bits, heads=8, size=64, inner=8192, context=512)
    compile_kernels(decoder.build(), capability, b=1, new=new, all=512, past=512)


@pytest.mark.parametrize(
    ("dtype", "hidden", "batch"), [(F32, 256, 1), (F32, 256, 64), (F32, 601, 9), (F64, 128, 40), (F64, 300, 2)]
)
def test_recurrent_layer(capability: str, dtype: np.dtype, hidden: int, batch: int) -> None:
    weights = {"w": np.ones((1, 4 * hidden, 8), dtype), "r": np.ones((1, 4 * hidden, hidden), dtype)}
    signature = f"({spell(dtype)}[n, b, 8] x) => ({spell(dtype)}[n, 1, b, {hidden}] y)"
    compile_kernels(model(signature, "y = LSTM(x, w, r)", opset=22, **weights), capability, "--tf32", n=10, b=batch)
