"""The quantization operators in every type and granularity, against NumPy. Results must match exactly."""

import ml_dtypes
import numpy as np
import pytest

from harness import F32, Backend, assert_close, assert_rounds_to, each_float, model, normal, spell
from views import VIEWS, View, each_view

INTEGERS = [np.dtype(t) for t in (ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8, np.int16, np.uint16)]
GRANULARITIES = {"tensor": "", "axis": "<axis = 1>", "block": "<axis = -1, block_size = 4>"}
SHAPE = (3, 5, 39)

each_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)
each_layout = pytest.mark.parametrize("layout", ["whole", "transposed", "sliced"])


def parameter_shape(granularity: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return {"tensor": (), "axis": shape[1:2], "block": (*shape[:2], -(-shape[2] // 4))}[granularity]


def spread(parameter: np.ndarray, granularity: str, shape: tuple[int, ...]) -> np.ndarray:
    """A scale or zero point in float64, laid out to broadcast against the data."""
    wide = parameter.astype(np.float64)
    if granularity == "block":
        return wide.repeat(4, axis=-1)[..., : shape[2]]
    return wide[:, None] if granularity == "axis" else wide


def integers(random: np.random.Generator, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(random.integers(int(limits.min), int(limits.max), shape, endpoint=True)).astype(dtype)


@pytest.mark.grid
@each_float
@each_layout
@each_granularity
@pytest.mark.parametrize("integer", INTEGERS, ids=str)
def test_quantize(
    backend: Backend, random: np.random.Generator, integer: np.dtype, granularity: str, layout: str, dtype: np.dtype
) -> None:
    view, limits = VIEWS[layout], ml_dtypes.iinfo(integer)
    x = normal(random, dtype, *SHAPE, scale=int(limits.max) / 16)
    x.flat[::7] = np.asarray(random.integers(-40, 40, x.size)[::7] / 16).astype(dtype)
    x.flat[1:12:2] = np.array([np.inf, -np.inf, 6e4, -6e4, 0, -0.0]).astype(dtype)
    shape = view.of(x).shape
    # The precision of a half type's division is open to reading, and powers of two divide exactly in any.
    mantissas = random.uniform(1, 2, parameter_shape(granularity, shape)) if dtype == F32 else 1
    scale = np.asarray(mantissas * 2.0 ** random.integers(-4, -1, parameter_shape(granularity, shape))).astype(dtype)
    zero = integers(random, integer, scale.shape)
    signature = f"({spell(dtype)}[a, b, c] x) => ({spell(integer)}[?, ?, ?] y)"
    node = f"y = QuantizeLinear{GRANULARITIES[granularity]}(v, scale, zero)"
    (y,) = backend.open(model(signature, view.nodes, node, scale=scale, zero=zero)).run(None, {"x": x})
    quotient = view.of(x).astype(F32) / spread(scale, granularity, shape).astype(F32)
    with np.errstate(over="ignore"):
        quotient = quotient.astype(dtype).astype(np.float64)
    exact = np.clip(np.rint(quotient) + spread(zero, granularity, shape), int(limits.min), int(limits.max))
    assert_close(y, exact.astype(np.int32).astype(integer))


@pytest.mark.grid
@each_float
@each_layout
@each_granularity
@pytest.mark.parametrize("integer", [*INTEGERS, np.dtype(np.int32)], ids=str)
def test_dequantize(
    backend: Backend, random: np.random.Generator, integer: np.dtype, granularity: str, layout: str, dtype: np.dtype
) -> None:
    view = VIEWS[layout]
    x = integers(random, integer, SHAPE)
    shape = view.of(x).shape
    size = 2.0**-16 if integer == np.int32 else 0.125
    scale = np.asarray(random.uniform(0.5, 1, parameter_shape(granularity, shape)) * size).astype(dtype)
    zero = np.zeros(scale.shape, integer) if integer == np.int32 else integers(random, integer, scale.shape)
    signature = f"({spell(integer)}[a, b, c] x) => ({spell(dtype)}[?, ?, ?] y)"
    node = f"y = DequantizeLinear{GRANULARITIES[granularity]}(v, scale, zero)"
    (y,) = backend.open(model(signature, view.nodes, node, scale=scale, zero=zero)).run(None, {"x": x})
    exact = (view.of(x).astype(np.float64) - spread(zero, granularity, shape)) * spread(scale, granularity, shape)
    assert_rounds_to(y, exact, dtype, magnitude=0)


@pytest.mark.parametrize("zero", [np.uint8(131), np.int8(-7), np.uint16(40001)], ids=str)
def test_quantize_beside_every_tie(backend: Backend, random: np.random.Generator, zero: np.integer) -> None:
    scale, limits = F32.type(random.uniform(0.01, 0.1)), np.iinfo(zero.dtype)
    ties = (np.arange(limits.min - 2, limits.max + 2, dtype=F32) - zero + 0.5) * scale
    x = np.append((ties.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(F32), F32.type(np.nan))
    signature = f"(float[n] x) => ({spell(zero.dtype)}[n] y)"
    (y,) = backend.open(model(signature, "y = QuantizeLinear(x, s, z)", s=scale, z=zero)).run(None, {"x": x})
    assert_close(y, np.fmin(np.fmax(np.rint(x / scale) + zero, limits.min), limits.max).astype(zero.dtype))


@each_view
def test_dynamic_quantize(backend: Backend, random: np.random.Generator, view: View) -> None:
    signature = "(float[a, b, c] x) => (uint8[?, ?, ?] y, float scale, uint8 zero)"
    session = backend.open(model(signature, view.nodes, "y, scale, zero = DynamicQuantizeLinear(v)"))
    for shape, shift in [((3, 5, 7), 0), ((2, 33, 1031), 1), ((3, 5, 7), 9), ((3, 5, 7), -9)]:
        x = normal(random, F32, *shape) + np.float32(shift)
        seen = view.of(x)
        low, high = np.minimum(seen.min(), 0), np.maximum(seen.max(), 0)
        scale = (high - low) / np.float32(255)
        zero = np.clip(np.rint(-low / scale), 0, 255)
        expected = [np.clip(np.rint(seen / scale) + zero, 0, 255).astype(np.uint8), scale, zero.astype(np.uint8)]
        for got, want in zip(session.run(None, {"x": x}), expected, strict=True):
            assert_close(got, np.asarray(want))
