"""NonZero in every type, on views and odd sizes, against NumPy."""

import numpy as np
import pytest

from harness import BF16, F16, F32, Backend, assert_close, model, normal, spell, take_counters
from views import View, each_view

TYPES = [F32, F16, BF16, *map(np.dtype, (bool, np.uint8, np.int32, np.int64))]


@pytest.mark.grid
@each_view
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_indices_are_in_row_major_order(
    backend: Backend, random: np.random.Generator, dtype: np.dtype, view: View
) -> None:
    session = backend.open(model(f"({spell(dtype)}[a, b, c] x) => (int64[3, n] y)", view.nodes, "y = NonZero(v)"))
    for shape, density in [((3, 5, 7), 0.5), ((3, 5, 7), 0), ((3, 5, 7), 1), ((2, 67, 515), 0.1), ((2, 0, 5), 1)]:
        x = (random.integers(1, 100, shape) * (random.random(shape) < density)).astype(dtype)
        assert_close(session.run(None, {"x": x})[0], np.array(np.nonzero(view.of(x).astype(np.float64))))


def test_nan_counts_and_negative_zero_does_not(backend: Backend) -> None:
    session = backend.open(model("(float[n] x) => (int64[1, m] y)", "y = NonZero(x)"))
    (y,) = session.run(None, {"x": np.array([-0.0, np.nan, 0, 1e-45, -np.inf], F32)})
    assert y.tolist() == [[1, 3, 4]]


def test_a_mask_is_searched_once(backend: Backend, random: np.random.Generator) -> None:
    nodes = "m = Greater(x, zero) o = Not(m) a = NonZero(o) b = NonZero(m) c = NonZero(o) d = NonZero(m)"
    signature = "(float[n, 3] x) => (int64[2, ?] y)"
    session = backend.open(model(signature, nodes, "y = Concat<axis = 1>(a, b, c, d)", zero=F32.type(0)))
    once = backend.open(model(signature, nodes.split(" b =")[0], "y = Concat<axis = 1>(a, a)", zero=F32.type(0)))
    for x in normal(random, F32, 7, 3), normal(random, F32, 12, 3), np.ones((5, 3), F32), np.zeros((5, 3), F32):
        want = np.concatenate([np.argwhere(x <= 0), np.argwhere(x > 0)] * 2).T
        assert_close(session.run(None, {"x": x})[0], want)
    if backend.name == "emulator":
        waits = []
        for each in once, once, session:
            take_counters()
            each.run(None, {"x": x})
            waits.append(take_counters("synchronizations"))
        assert waits[1] == waits[2]
