"""Ways to hand an operator a view of a three-dimensional input `x`, each with its meaning in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest


@dataclass(frozen=True)
class View:
    """`nodes` compute `v` from `x`."""

    nodes: str
    of: Callable[[np.ndarray], np.ndarray]


def _constant(name: str, *values: int) -> str:
    return f"{name} = Constant<value_ints = {list(values)}>()\n"


VIEWS = {
    "whole": View("v = Identity(x)", lambda x: x),
    "transposed": View("v = Transpose<perm = [2, 0, 1]>(x)", lambda x: x.transpose(2, 0, 1)),
    "sliced": View(
        _constant("starts", -1, 1)
        + _constant("ends", -(2**62), 2**62)
        + _constant("axes", 1, 2)
        + _constant("steps", -1, 2)
        + "v = Slice(x, starts, ends, axes, steps)",
        lambda x: x[:, ::-1, 1::2],
    ),
    "broadcast": View(
        _constant("start", 0)
        + _constant("end", 1)
        + _constant("times", 3, 1, 1)
        + "first = Slice(x, start, end, start)\nv = Expand(first, times)",
        lambda x: np.broadcast_to(x[:1], (3, *x.shape[1:])),
    ),
}

each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
