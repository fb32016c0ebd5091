"""GELU as the operator and as exporters spell it, against float64."""

import math
from typing import Any

import numpy as np
import onnx
import pytest

from harness import F32, Backend, assert_close, inspect, model

DIVIDED = ["z = Div(x, root)", "e = Erf(z)", "s = Add(e, one)"]
MULTIPLIED = ["z = Mul(inverse, x)", "e = Erf(z)", "s = Add(one, e)"]
SPELLINGS = {
    "operator": ["y = Gelu(x)"],
    "half_last": [*DIVIDED, "p = Mul(x, s)", "y = Mul(p, half)"],
    "x_last": [*MULTIPLIED, "p = Mul(half, s)", "y = Mul(x, p)"],
}
each_spelling = pytest.mark.parametrize("nodes", SPELLINGS.values(), ids=SPELLINGS)


def build(nodes: list[str]) -> onnx.ModelProto:
    numbers = {"root": math.sqrt(2), "inverse": math.sqrt(0.5), "one": 1, "half": 0.5}
    weights: dict[str, Any] = {name: np.array(x, F32) for name, x in numbers.items()}
    return model("(float[n] x) => (float[n] y)", *nodes, **weights)


def normal_share(x: np.ndarray) -> np.ndarray:
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()])


@each_spelling
def test_values(backend: Backend, nodes: list[str]) -> None:
    x = np.concatenate([np.linspace(-20, 20, 4001), [1e-20, 3e30, -3e30, np.inf, np.nan]]).astype(F32)
    (y,) = backend.open(build(nodes)).run(None, {"x": x})
    assert_close(y, (x * normal_share(x)).astype(F32), rtol=1e-6, atol=3e-7)


def test_another_value_in_place_of_x_is_not_gelu(backend: Backend) -> None:
    x = np.linspace(-3, 3, 61).astype(F32)
    (y,) = backend.open(build([*DIVIDED, "p = Mul(z, s)", "y = Mul(p, half)"])).run(None, {"x": x})
    assert_close(y, (x / math.sqrt(2) * normal_share(x)).astype(F32), rtol=1e-6, atol=3e-7)


@pytest.mark.on("cpu")
@each_spelling
def test_the_kernel_calls_one_function(nodes: list[str]) -> None:
    assert "op::gelu(" in inspect(build(nodes), "--source", n=64)
