"""Activations in every float type, on views and odd sizes, against float64 NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from harness import F32, Backend, assert_rounds_to, each_float, model, normal, spell
from views import View, each_view

SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x: np.where(x < 0, 0.01 * x, x),
    "LeakyRelu<alpha = -1.5>": lambda x: np.where(x < 0, -1.5 * x, x),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Elu<alpha = 0.3>": lambda x: np.where(x < 0, 0.3 * np.expm1(x), x),
    "Selu": lambda x: SELU_GAMMA * np.where(x <= 0, SELU_ALPHA * np.expm1(x), x),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "HardSigmoid<alpha = 0.7, beta = 0.1>": lambda x: np.clip(0.7 * x + 0.1, 0, 1),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Softplus": lambda x: np.logaddexp(x, 0),
}
SHAPES = [(3, 5, 7), (2, 33, 130), (2, 0, 5)]
SPECIAL = [np.nan, 0.0, -0.0, 1e-4, -1e-4, 90, -90, 6e4, -6e4]


def values(random: np.random.Generator, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    x = normal(random, dtype, *shape, scale=3)
    if x.size:
        x.flat[random.choice(x.size, 3 * len(SPECIAL), replace=False)] = np.array(3 * SPECIAL).astype(dtype)
    return x


@pytest.mark.grid
@each_float
@each_view
@pytest.mark.parametrize("operator", ACTIVATIONS)
def test_activation(backend: Backend, random: np.random.Generator, operator: str, view: View, dtype: np.dtype) -> None:
    t = spell(dtype)
    session = backend.open(model(f"({t}[a, b, c] x) => ({t}[?, ?, ?] y)", view.nodes, f"y = {operator}(v)"))
    for shape in SHAPES:
        x = values(random, dtype, shape)
        with np.errstate(all="ignore"):
            exact = ACTIVATIONS[operator](view.of(x).astype(np.float64))
        assert_rounds_to(session.run(None, {"x": x})[0], exact, dtype)


@pytest.mark.grid
@each_float
@each_view
@pytest.mark.parametrize("bounds", ["constants", "inputs", "low only", "high only"])
def test_clip(backend: Backend, random: np.random.Generator, bounds: str, view: View, dtype: np.dtype) -> None:
    t = spell(dtype)
    limits: dict[str, Any] = {"low": np.array(-0.75).astype(dtype), "high": np.array(2.5).astype(dtype)}
    arguments = {"low only": "v, low", "high only": "v, , high"}.get(bounds, "v, low, high")
    fed, fixed = (limits, {}) if bounds == "inputs" else ({}, limits)
    signature = f"({t}[a, b, c] x{''.join(f', {t} {name}' for name in fed)}) => ({t}[?, ?, ?] y)"
    session = backend.open(model(signature, view.nodes, f"y = Clip({arguments})", **fixed))
    for step, shape in enumerate(SHAPES):
        x = values(random, dtype, shape)
        fed = {name: np.asarray(limit + step).astype(dtype) for name, limit in fed.items()}
        low, high = (float((fixed | fed)[name]) if name in arguments else None for name in ("low", "high"))
        exact = np.clip(view.of(x).astype(np.float64), low, high)
        assert_rounds_to(session.run(None, {"x": x} | fed)[0], exact, dtype, magnitude=0)


def test_clip_with_bounds_as_attributes(backend: Backend, random: np.random.Generator) -> None:
    clip = model("(float[a, b, c] x) => (float[a, b, c] y)", "y = Clip<min = -1.0, max = 0.5>(x)", opset=10)
    x = values(random, F32, SHAPES[0])
    assert_rounds_to(backend.open(clip).run(None, {"x": x})[0], np.clip(x, -1, 0.5), F32, magnitude=0)
