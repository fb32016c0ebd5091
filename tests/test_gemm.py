"""Gemm in every float type, with each attribute and each broadcast of C, against float64 NumPy."""

from typing import Any

import numpy as np
import onnx
import pytest

from harness import F16, F32, Backend, assert_close, assert_rounds_to, each_float, model, normal, spell

SIZES = [(1, 67, 136), (37, 1, 50), (5, 7, 3), (33, 40, 72), (130, 72, 65), (0, 4, 3), (3, 4, 0)]


def gemm(
    dtype: np.dtype, attributes: str, feeds: dict[str, np.ndarray], weights: dict[str, Any], fixed: bool = False
) -> onnx.ModelProto:
    """A small product only reaches cuBLASLt if its sizes are `fixed`."""
    t = spell(dtype)
    sizes = {name: list(x.shape) if fixed else [f"{name}{axis}" for axis in range(x.ndim)] for name, x in feeds.items()}
    inputs = ", ".join(f"{t}{shape or ''} {name}" for name, shape in sizes.items())
    node = f"y = Gemm{attributes}({', '.join(sorted(feeds | weights))})"
    return model(f"({inputs}) => ({t}[?, ?] y)".replace("'", ""), node, **weights)


@pytest.mark.grid
@each_float
@pytest.mark.parametrize("fixed", [False, True], ids=["free", "fixed"])
@pytest.mark.parametrize("constant", [False, True], ids=["fed", "constant"])
@pytest.mark.parametrize(("flip_a", "flip_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_transposes_and_sizes(
    backend: Backend,
    random: np.random.Generator,
    m: int,
    n: int,
    k: int,
    flip_a: int,
    flip_b: int,
    constant: bool,
    fixed: bool,
    dtype: np.dtype,
) -> None:
    a, b, c = normal(random, dtype, m, k), normal(random, dtype, k, n), normal(random, dtype, n)
    first, rest = {"a": a.T if flip_a else a}, {"b": b.T if flip_b else b, "c": c}
    feeds, weights = (first, rest) if constant else (first | rest, {})
    session = backend.open(gemm(dtype, f"<transA = {flip_a}, transB = {flip_b}>", feeds, weights, fixed))
    exact = a.astype(np.float64) @ b.astype(np.float64) + c.astype(np.float64)
    assert_rounds_to(session.run(None, feeds)[0], exact, dtype, magnitude=k + 1)


def test_one_half_column_is_rounded_after_its_bias(backend: Backend) -> None:
    feeds = {"a": np.tile(np.array([2048, 1], np.float16), (5, 1))}
    weights = {"b": np.ones((2, 1), np.float16), "c": np.array([-2048], np.float16)}
    session = backend.open(gemm(np.dtype(np.float16), "", feeds, weights, fixed=False))
    assert session.run(None, feeds)[0].tolist() == [[1]] * 5


@pytest.mark.grid
@each_float
@pytest.mark.parametrize("m", [1, 9])
@pytest.mark.parametrize("c_shape", ["", "1", "n", "1n", "m1", "11", "mn"])
def test_alpha_beta_and_broadcasts_of_c(
    backend: Backend, random: np.random.Generator, c_shape: str, m: int, dtype: np.dtype
) -> None:
    n, k = 9, 24
    c = normal(random, dtype, *({"m": m, "n": n, "1": 1}[size] for size in c_shape))
    feeds = {"a": normal(random, dtype, m, k), "b": normal(random, dtype, k, n), "c": c}
    a, b, c = (x.astype(np.float64) for x in feeds.values())
    (y,) = backend.open(gemm(dtype, "<alpha = 0.3, beta = -1.7>", feeds, {}, fixed=True)).run(None, feeds)
    assert_rounds_to(y, 0.3 * a @ b - 1.7 * c, dtype, magnitude=k)


@pytest.mark.parametrize("dtype", [F32, F16], ids=spell)
@pytest.mark.parametrize("orders", [("012", "021"), ("021", "012")], ids="-".join)
def test_batches_of_varying_sizes(
    backend: Backend, random: np.random.Generator, orders: tuple[str, str], dtype: np.dtype
) -> None:
    """The last is too large for the kernel of small products."""
    t, (first, second) = spell(dtype), ([int(axis) for axis in order] for order in orders)
    nodes = [
        f"p = Transpose<perm = {first}>(a)",
        f"q = Transpose<perm = {second}>(b)",
        "r = MatMul(p, q)",
        "y = Neg(r)",
    ]
    session = backend.open(model(f"({t}[n, ?, ?] a, {t}[n, ?, ?] b) => ({t}[n, ?, ?] y)", *nodes))
    for batch, m, n, k in (2, 17, 33, 128), (3, 16, 5, 261), (2, 2, 16, 3), (4100, 3, 2, 5):
        a, b = normal(random, dtype, batch, m, k), normal(random, dtype, batch, k, n)
        (y,) = session.run(None, {"a": a.transpose(first), "b": b.transpose(second)})
        assert_rounds_to(y, -(a.astype(np.float64) @ b.astype(np.float64)), dtype, magnitude=k)


def test_many_rows_of_an_odd_vocabulary(backend: Backend, random: np.random.Generator) -> None:
    """Small whole numbers, whose sums are exact."""
    a, b = (random.integers(-2, 3, shape).astype(F16) for shape in ((129, 264), (264, 2051)))
    (y,) = backend.open(gemm(F16, "", {"a": a}, {"b": b})).run(None, {"a": a})
    assert_close(y, (a.astype(F32) @ b.astype(F32)).astype(F16))


@pytest.mark.parametrize("joined", [False, True], ids=["two-matrices", "one-matrix"])
def test_gated_products(backend: Backend, random: np.random.Generator, joined: bool) -> None:
    w, c = normal(random, F32, 24, 64), normal(random, F32, 64)
    if joined:
        nodes = ["p = MatMul(x, w)", "s = Add(c, p)", "a, b = Split<axis = -1, num_outputs = 2>(s)"]
        weights: dict[str, Any] = {"w": w, "c": c}
    else:
        nodes = ["p = MatMul(x, w)", "a = Add(p, c)", "q = MatMul(x, v)", "b = Add(q, d)"]
        weights = {"w": w[:, :32], "v": w[:, 32:], "c": c[:32], "d": c[32:]}
    gated = model("(float[2, n, 24] x) => (float[2, n, 32] y)", *nodes, "g = Tanh(b)", "y = Mul(a, g)", **weights)
    session = backend.open(gated)
    for rows in (5, 300):
        x = normal(random, F32, 2, rows, 24, scale=0.2)
        a, b = np.split(x.astype(np.float64) @ w + c, 2, -1)
        assert_rounds_to(session.run(None, {"x": x})[0], a * np.tanh(b), F32, magnitude=24)


@each_float
def test_c_is_unread_when_beta_is_zero(backend: Backend, random: np.random.Generator, dtype: np.dtype) -> None:
    feeds = {"a": normal(random, dtype, 4, 8), "b": normal(random, dtype, 8, 6), "c": np.full(6, np.nan, dtype)}
    (y,) = backend.open(gemm(dtype, "<beta = 0.0>", feeds, {}, fixed=True)).run(None, feeds)
    assert_rounds_to(y, feeds["a"].astype(np.float64) @ feeds["b"].astype(np.float64), dtype, magnitude=8)


@each_float
def test_sliced_operand_and_fused_activation(backend: Backend, random: np.random.Generator, dtype: np.dtype) -> None:
    t, w, c = spell(dtype), normal(random, dtype, 24, 16), normal(random, dtype, 24)
    nodes = ["a = Slice(x, starts, ends)", "sums = Gemm<transB = 1>(a, w, c)", "y = Relu(sums)"]
    bounds: dict[str, Any] = {"starts": np.array([1, 3]), "ends": np.array([999, 19])}
    session = backend.open(model(f"({t}[m, 21] x) => ({t}[?, 24] y)", *nodes, w=w, c=c, **bounds))
    for rows in (2, 8, 71):
        x = normal(random, dtype, rows, 21)
        exact = np.maximum(x[1:, 3:19].astype(np.float64) @ w.astype(np.float64).T + c.astype(np.float64), 0)
        assert_rounds_to(session.run(None, {"x": x})[0], exact, dtype, magnitude=16)


@pytest.mark.parametrize("m", [1, 64, 1024])
def test_float32_keeps_its_precision_by_default(backend: Backend, random: np.random.Generator, m: int) -> None:
    """TF32 keeps 10 bits of a mantissa, so a product with the identity shows it."""
    feeds = {"a": normal(random, F32, m, 128)}
    (y,) = backend.open(gemm(F32, "", feeds, {"b": np.eye(128, dtype=F32)})).run(None, feeds)
    assert_close(y, feeds["a"], rtol=1e-6)


@pytest.mark.parametrize("dtype", [F32, F16], ids=spell)
@pytest.mark.parametrize(("m", "n", "k"), [(5, 7, 3), (64, 64, 64), (600, 40, 24), (4096, 4096, 4096)])
def test_nan_passes_through_a_fused_relu(backend: Backend, dtype: np.dtype, m: int, n: int, k: int) -> None:
    """The sizes reach our own kernels and cuBLASLt's epilogue."""
    if k > 64 and backend.name != "gpu":
        pytest.skip("only a GPU is quick enough")
    t, a = spell(dtype), np.zeros((m, k), dtype)
    a[1:3, 0] = np.nan, -3
    nodes = ["sums = Gemm(a, w, c)", "y = Relu(sums)"]
    network = model(f"({t}[{m}, {k}] a) => ({t}[{m}, {n}] y)", *nodes, w=np.ones((k, n), dtype), c=np.ones(n, dtype))
    (y,) = backend.open(network).run(None, {"a": a})
    assert_close(y, np.maximum(a[:, :1] + np.ones(n, dtype), 0))
