"""Tensors of more than 2^31 elements, on a real GPU. Each test needs up to 15 GB there and on the host."""

import numpy as np
import pytest

from harness import F16, F32, Backend, assert_close, assert_rounds_to, model, normal

pytestmark = [pytest.mark.on("gpu"), pytest.mark.xdist_group("huge")]

COLUMNS = 32771
ROWS = 2**31 // COLUMNS + 9
PERIOD = 7


def repeated(rows: np.ndarray) -> np.ndarray:
    """Rows that repeat with a period keep the reference small, and 2^31 and 2^32 are no multiples of it."""
    return rows[np.arange(ROWS) % PERIOD]


def assert_periodic(y: np.ndarray) -> np.ndarray:
    """Checks that every row repeats the one a period before it, and returns the first period."""
    assert len(y) == ROWS
    bits = y.view(f"u{y.itemsize}")
    assert np.array_equal(bits[PERIOD:], bits[:-PERIOD])
    return y[:PERIOD]


def test_activations(backend: Backend, random: np.random.Generator) -> None:
    rows = normal(random, F16, PERIOD, COLUMNS)
    chain = model("(float16[m, n] x) => (float16[m, n] y)", "a = Relu(x)", "y = Softsign(a)")
    (y,) = backend.open(chain).run(None, {"x": repeated(rows)})
    positive = np.maximum(rows.astype(np.float64), 0)
    assert_rounds_to(assert_periodic(y), positive / (1 + positive), F16)


def test_activation_of_a_view(backend: Backend, random: np.random.Generator) -> None:
    rows = normal(random, F16, PERIOD, COLUMNS)
    turned = model("(float16[m, n] x) => (float16[n, m] y)", "t = Transpose(x)", "y = Relu(t)")
    (y,) = backend.open(turned).run(None, {"x": repeated(rows)})
    assert_close(assert_periodic(y.T), np.maximum(rows, 0))


def test_quantize_and_dequantize_per_axis(backend: Backend, random: np.random.Generator) -> None:
    rows, scale = normal(random, F16, PERIOD, COLUMNS), (2.0 ** random.integers(-6, -2, COLUMNS)).astype(F16)
    nodes = ["q = QuantizeLinear(x, scale, zero)", "y = DequantizeLinear(q, scale, zero)"]
    signature = f"(float16[m, {COLUMNS}] x) => (int8[m, {COLUMNS}] q, float16[m, {COLUMNS}] y)"
    session = backend.open(model(signature, *nodes, scale=scale, zero=np.zeros(COLUMNS, np.int8)))
    q, y = session.run(None, {"x": repeated(rows)})
    levels = np.clip(np.rint(rows / scale), -128, 127)
    assert_close(assert_periodic(q), levels.astype(np.int8))
    assert_close(assert_periodic(y), levels * scale)


def test_dynamic_quantize_finds_a_range_at_the_far_end(backend: Backend) -> None:
    x = np.zeros((ROWS, COLUMNS), F32)
    x[-1, -2:] = -10, 500
    signature = "(float[m, n] x) => (uint8[m, n] y, float scale, uint8 zero)"
    y, scale, zero = backend.open(model(signature, "y, scale, zero = DynamicQuantizeLinear(x)")).run(None, {"x": x})
    assert (scale, zero, y[-1, -2], y[-1, -1]) == (2, 5, 0, 255)
    assert np.count_nonzero(y != 5) == 2


def test_nonzero(backend: Backend, random: np.random.Generator) -> None:
    x = np.zeros((ROWS, COLUMNS), bool)
    places = np.unique([*random.integers(0, x.size, 1000), 2**31 - 1, 2**31, x.size - 1])
    x.flat[places] = True
    (y,) = backend.open(model("(bool[m, n] x) => (int64[2, k] y)", "y = NonZero(x)")).run(None, {"x": x})
    assert_close(y, np.array(np.unravel_index(places, x.shape)))


def test_gemm(backend: Backend, random: np.random.Generator) -> None:
    rows, b = normal(random, F16, PERIOD, 16), normal(random, F16, 16, COLUMNS)
    product = model(f"(float16[m, 16] a) => (float16[m, {COLUMNS}] y)", "y = Gemm(a, b)", b=b)
    (y,) = backend.open(product).run(None, {"a": repeated(rows)})
    assert_rounds_to(assert_periodic(y), rows.astype(np.float64) @ b.astype(np.float64), F16, magnitude=16)


def test_causal_conv(backend: Backend, random: np.random.Generator) -> None:
    rows, w = normal(random, F16, PERIOD, 1, COLUMNS), normal(random, F16, 1, 1, 4)
    signature = "(float16[m, 1, n] x) => (float16[m, 1, n] y, float16[m, 1, 3] present)"
    conv = model(signature, "y, present = com.microsoft.CausalConvWithState(x, w)", w=w)
    y, present = backend.open(conv).run(None, {"x": repeated(rows)})
    exact = [np.convolve(row[0].astype(np.float64), w[0, 0, ::-1].astype(np.float64))[None, :COLUMNS] for row in rows]
    assert_rounds_to(assert_periodic(y), np.array(exact), F16, magnitude=8)
    assert_close(assert_periodic(present), rows[..., -3:])
