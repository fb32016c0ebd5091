"""Products and convolutions of 8-bit operands, against onnxruntime."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from harness import F32, Backend, assert_close, model, normal, oracle, spell, take_counters

U8, I8 = np.dtype(np.uint8), np.dtype(np.int8)


def byte_values(random: np.random.Generator, dtype: np.dtype, *shape: int) -> np.ndarray:
    return np.asarray(random.integers(0, 256, shape, U8)).view(dtype)


def reference(made: onnx.ModelProto, x: np.ndarray) -> np.ndarray:
    """Unoptimized, since onnxruntime's own int8 kernels saturate on some processors."""
    return np.asarray(oracle(made, optimized=False).run(None, {"x": x})[0])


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


def test_products_of_one_input(backend: Backend, random: np.random.Generator) -> None:
    weights = {name: byte_values(random, I8, 48, columns) for name, columns in (("u", 32), ("v", 7), ("w", 16))}
    nodes = (f"y{name} = MatMulInteger(x, {name}, zero)" for name in weights)
    signature = "(uint8[m, 48] x) => (int32[m, ?] yu, int32[m, ?] yv, int32[m, ?] yw)"
    x = byte_values(random, U8, 21, 48)
    results = backend.open(model(signature, *nodes, opset=21, zero=U8.type(9), **weights)).run(None, {"x": x})
    for got, w in zip(results, weights.values(), strict=True):
        assert_close(got, (x.astype(np.int32) - 9) @ w)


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


@pytest.mark.parametrize("k", [5, 256, 777])
def test_batches_of_bytes_are_exact(backend: Backend, random: np.random.Generator, k: int) -> None:
    x, w = byte_values(random, U8, 2, 3, 7, k), byte_values(random, I8, 2, 3, k, 9)
    x[0], w[0] = 255, 127
    signature = "(uint8[a, b, m, k] x, int8[a, b, k, n] w) => (int32[a, b, m, n] y)"
    session = backend.open(model(signature, "y = MatMulInteger(x, w, u, v)", u=U8.type(0), v=I8.type(-128)))
    assert_close(session.run(None, {"x": x, "w": w})[0], x.astype(np.int32) @ (w.astype(np.int32) + 128))


def test_pairs_around_attention(backend: Backend, random: np.random.Generator) -> None:
    def pair(source: str, result: str, scale: str = "s") -> str:
        return f"{result}8 = QuantizeLinear({source}, {scale}, z) {result} = DequantizeLinear({result}8, {scale}, z)"

    made = model(
        "(float[2, n, 16] x) => (float[2, n, 16] y)",
        f"{pair('x', 'q')} t = Transpose<perm = [0, 2, 1]>(q) {pair('t', 'k')} a = MatMul(q, k)",
        f"{pair('a', 'p', 'coarse')} y = MatMul(p, q)",
        s=F32.type(1 / 32),
        coarse=F32.type(1 / 4),
        z=I8.type(-7),
    )
    x = normal(random, F32, 2, 21, 16)
    assert_close(backend.open(made).run(None, {"x": x})[0], reference(made, x))


def dynamic_layers(random: np.random.Generator, activation: str) -> onnx.ModelProto:
    """Two convolutions as `quantize_dynamic` writes them."""

    def layer(x: str, y: str) -> str:
        sums = f"{y}q, {y}s, {y}z = DynamicQuantizeLinear({x}) {y}i = ConvInteger<pads = [1, 1, 1, 1]>({y}q, w, {y}z)"
        return f"{sums} {y}f = Cast<to = 1>({y}i) {y}m = Mul({y}s, scale) {y} = Mul({y}f, {y}m)"

    signature, w = "(float[n, 16, h, v] x) => (float[n, 16, h, v] y)", byte_values(random, I8, 16, 16, 3, 3)
    return model(signature, layer("x", "c"), f"r = {activation}(c)", layer("r", "y"), w=w, scale=F32.type(0.01))


@pytest.mark.parametrize(("activation", "launches"), [("Relu", 7), ("Neg", 8)])
def test_a_range_is_found_by_the_kernel_before(
    backend: Backend, random: np.random.Generator, activation: str, launches: int
) -> None:
    made = dynamic_layers(random, activation)
    session = backend.open(made)
    # Each run is narrower than the last, so that a range left over from it would show.
    for scale in 9, 3, 1, 0:
        x = normal(random, F32, 2, 16, 13, 9, scale=scale)
        assert_close(session.run(None, {"x": x})[0], reference(made, x))
    if backend.name == "emulator":
        take_counters()
        backend.open(made).run(None, {"x": x})
        assert take_counters("kernel_launches") == {"kernel_launches": launches}


def quantizable(random: np.random.Generator) -> onnx.ModelProto:
    """With an operator for each that onnxruntime's quantizer emits."""
    shapes = {
        "w1": (16, 3, 7, 7),
        "w2": (16, 16, 3, 3),
        "w3": (16, 1, 3, 3),
        "b": (16,),
        "w4": (16, 32),
        "w5": (16, 16),
    }
    return model(
        "(float[n, 3, 20, 20] x) => (float[n, 16] y)",
        "c1 = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, w1, b) r = Relu(c1) p = MaxPool<kernel_shape = [2, 2]>(r)",
        "c2 = Conv<pads = [1, 1, 1, 1]>(p, w2, b) s = Add(c2, p) l = LeakyRelu(s)",
        "c3 = Conv<group = 16, pads = [1, 1, 1, 1]>(l, w3) g = Sigmoid(c3) m = Mul(l, g) j = Concat<axis = 1>(m, l)",
        "a = AveragePool<kernel_shape = [3, 3]>(j) t = GlobalAveragePool(a) f = Flatten(t)",
        "h = Gemm<transB = 1>(f, w4, b) u = Softmax(h) y = MatMul(u, w5)",
        opset=21,
        **{name: normal(random, F32, *shape, scale=np.prod(shape[1:]) ** -0.5) for name, shape in shapes.items()},
    )


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_what_the_quantizer_writes(backend: Backend, random: np.random.Generator, tmp_path: Path, form: str) -> None:
    source, path, x = tmp_path / "float.onnx", tmp_path / "bytes.onnx", normal(random, F32, 4, 3, 20, 20)
    onnx.save(quantizable(random), source)
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        calibration = SimpleNamespace(get_next=partial(next, iter([{"x": x}]), None))
        types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, path, calibration, quantization.QuantFormat[form], **types)
    want = reference(onnx.load(path), x)
    # A value beside a tie may round the other way, which moves the result by a few of its 255 steps.
    assert_close(backend.open(path).run(None, {"x": x})[0], want, atol=float(np.ptp(want)) / 100)


@pytest.mark.parametrize(
    ("operator", "shape", "filters"), [("MatMul", (3, 3001), (3001, 8)), ("Conv", (1, 301, 4, 4), (8, 301, 3, 3))]
)
def test_sums_past_the_digits_of_float32_are_exact(
    backend: Backend, random: np.random.Generator, operator: str, shape: tuple[int, ...], filters: tuple[int, ...]
) -> None:
    x, w = random.integers(200, 256, shape, U8), random.integers(100, 128, filters, I8)
    made = model(f"(uint8{list(shape)} x) => (int32[] y)", f"y = {operator}Integer(x, w)", opset=21, w=w)
    want = reference(made, x)
    assert want.min() > 2**25
    assert_close(backend.open(made).run(None, {"x": x})[0], want)
