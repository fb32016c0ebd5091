"""Products and convolutions of 8-bit operands, against onnxruntime."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from harness import CPU, F32, Backend, assert_close, model, normal, spell, take_counters

U8, I8 = np.dtype(np.uint8), np.dtype(np.int8)


def byte_values(random: np.random.Generator, dtype: np.dtype, *shape: int) -> np.ndarray:
    return np.asarray(random.integers(0, 256, shape, U8)).view(dtype)


def reference(made: onnx.ModelProto, x: np.ndarray) -> np.ndarray:
    """Unoptimized, since onnxruntime's own int8 kernels saturate on some processors."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return np.asarray(onnxruntime.InferenceSession(made.SerializeToString(), options, [CPU]).run(None, {"x": x})[0])


@pytest.mark.grid
@pytest.mark.parametrize("w_type", [U8, I8], ids=str)
@pytest.mark.parametrize("x_type", [U8, I8], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 32), (37, 40, 2100), (5, 3, 2), (130, 96, 384)])
def test_matmul_integer_is_exact(
    backend: Backend, random: np.random.Generator, m: int, n: int, k: int, x_type: np.dtype, w_type: np.dtype
) -> None:
    x, w = byte_values(random, x_type, 2, m, k), byte_values(random, w_type, k, n)
    x_zero, w_zero = byte_values(random, x_type), byte_values(random, w_type, n)
    signature = f"({spell(x_type)}[2, m, {k}] x) => (int32[2, m, {n}] y)"
    made = model(signature, "y = MatMulInteger(x, w, a, b)", w=w, a=x_zero, b=w_zero)
    assert_close(
        backend.open(made).run(None, {"x": x})[0], (x.astype(np.int32) - x_zero) @ (w.astype(np.int32) - w_zero)
    )


def test_sums_beyond_float32_are_exact(backend: Backend) -> None:
    x, w = np.full((3, 4099), 255, U8), np.full((4099, 8), 127, I8)
    made = model("(uint8[3, 4099] x) => (int32[3, 8] y)", "y = MatMulInteger(x, w)", w=w)
    assert_close(backend.open(made).run(None, {"x": x})[0], np.full((3, 8), 4099 * 255 * 127, np.int32))


@pytest.mark.grid
@pytest.mark.parametrize("zero", [0, 77])
@pytest.mark.parametrize(("w_shape", "group"), [((24, 32, 3, 3), 1), ((8, 3, 7, 7), 1), ((6, 5, 1, 2), 2)], ids=str)
def test_conv_integer_is_exact(
    backend: Backend, random: np.random.Generator, w_shape: tuple[int, ...], group: int, zero: int
) -> None:
    x, w = byte_values(random, U8, 2, w_shape[1] * group, 11, 9), byte_values(random, U8, *w_shape)
    node = f"y = ConvInteger<pads = [1, 2, 0, 1], strides = [2, 1], group = {group}>(x, w, a, b)"
    made = model("(uint8[n, ?, ?, ?] x) => (int32[n, ?, ?, ?] y)", node, w=w, a=U8.type(zero), b=U8.type(128 + zero))
    assert_close(backend.open(made).run(None, {"x": x})[0], reference(made, x))


def paired(random: np.random.Generator, operator: str, w_shape: tuple[int, ...], zero: np.generic) -> onnx.ModelProto:
    """An operator between QuantizeLinear and DequantizeLinear pairs, with a scale for each filter."""
    tensor, axis = f"float[{', '.join('?' * len(w_shape))}]", int(operator == "MatMul")
    return model(
        f"({tensor} x) => ({tensor} y)",
        "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)",
        f"v = DequantizeLinear<axis = {axis}>(w, scales, zeros) r = {operator}(d, v) y = Relu(r)",
        opset=21,
        w=byte_values(random, I8, *w_shape),
        s=F32.type(1 / 32),
        z=zero,
        scales=random.uniform(0.001, 0.002, w_shape[axis]).astype(F32),
        zeros=np.zeros(w_shape[axis], I8),
    )


PAIRED = {
    "MatMul": ((9, 64), (64, 80)),
    "Gemm<transB = 1>": ((9, 64), (80, 64)),
    "Conv<pads = [1, 1, 1, 1]>": ((2, 16, 6, 5), (80, 16, 3, 3)),
}


@pytest.mark.grid
@pytest.mark.parametrize("zero", [U8.type(120), I8.type(-128), I8.type(0)], ids=str)
@pytest.mark.parametrize("operator", PAIRED)
def test_quantize_pairs(backend: Backend, random: np.random.Generator, operator: str, zero: np.generic) -> None:
    x_shape, w_shape = PAIRED[operator]
    made, x = paired(random, operator, w_shape, zero), normal(random, F32, *x_shape)
    session = backend.open(made)
    assert_close(session.run(None, {"x": x})[0], reference(made, x), atol=2e-5)


@pytest.mark.on("emulator")
def test_paired_weights_are_never_widened(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(paired(random, "MatMul", (64, 80), U8.type(120)))
    take_counters()
    session.run(None, {"x": normal(random, F32, 9, 64)})
    assert take_counters("kernel_launches", "library_calls") == {"kernel_launches": 2}


@pytest.mark.on("cpu")
def test_the_published_quantized_minilm(backend: Backend, random: np.random.Generator) -> None:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    ids = random.integers(1000, 20000, (2, 24))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    sessions = backend.open(path), onnxruntime.InferenceSession(path, providers=[CPU])
    got, want = (session.run(None, feeds)[0].mean(axis=1) for session in sessions)
    assert np.all((got * want).sum(axis=1) > 0.99 * np.linalg.norm(got, axis=1) * np.linalg.norm(want, axis=1))
