"""Reductions, scans, gathers, scatters and sorts at the shapes where threads divide the work differently."""

from typing import Any

import numpy as np
import pytest

from harness import F16, F32, Backend, assert_close, assert_rounds_to, inspect, model, normal, oracle, spell

Shape = tuple[int, ...]


def run(backend: Backend, nodes: str, x: np.ndarray, varies: bool = False, outputs: str = "y", **weights: Any) -> Any:
    sizes = ", ".join(f"n{axis}" if varies else str(size) for axis, size in enumerate(x.shape))
    built = model(f"({spell(x.dtype)}[{sizes}] x) => ({outputs})", nodes, **weights)
    return backend.open(built).run(None, {"x": x})


def softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = np.exp(x.astype(np.float64))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


@pytest.mark.parametrize(
    ("shape", "axis", "varies"),
    [
        ((2, 3, 5, 7), 1, False),
        ((2, 21, 9, 5), 1, False),
        ((2, 21, 9, 5), 1, True),
        ((6, 6, 6), 1, False),
        ((700, 37), 0, False),
        ((2, 1500, 3), 1, False),
        ((3, 21, 17_001), 1, False),
        ((50_001, 21), 1, False),
        ((1100, 1001), 1, False),
        ((3, 25_088), 1, False),
        ((2, 50_257), 1, False),
    ],
)
def test_softmax(backend: Backend, random: np.random.Generator, shape: Shape, axis: int, varies: bool) -> None:
    x = normal(random, F32, *shape)
    (y,) = run(backend, f"y = Softmax<axis={axis}>(x)", x, varies)
    assert_close(y, softmax(x, axis).astype(F32), rtol=5e-6)


@pytest.mark.parametrize("shape", [(2, 24, 5, 7), (2, 6, 6, 1), (1, 96, 3, 3)])
def test_a_norm_over_channels_gives_its_statistics(backend: Backend, random: np.random.Generator, shape: Shape) -> None:
    nodes = """m = ReduceMean(x, axes) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, axes) d = Sqrt(v) n = Div(c, d)
        y = Mul(n, w)"""
    x, w = normal(random, F32, *shape), normal(random, F32, shape[1], 1, 1)
    exact = x.astype(np.float64)
    mean, deviation = exact.mean(1, keepdims=True), exact.std(1, keepdims=True)
    got = run(backend, nodes, x, outputs="y, m, c, d", axes=[1], w=w)
    for value, want in zip(got, [(exact - mean) / deviation * w, mean, exact - mean, deviation], strict=True):
        assert_rounds_to(value, want, F32, magnitude=4)


def test_reductions_over_different_axes_of_a_cube(backend: Backend, random: np.random.Generator) -> None:
    nodes = """a = ReduceMax(x, first) b = ReduceMax(x, second) c = ReduceMax(x, third) t = Transpose<perm=[0, 2, 1]>(c)
        p = Sub(x, a) q = Sub(p, b) r = Sub(q, c) y = Sub(r, t)"""
    x = random.integers(0, 1000, (5, 5, 5)).astype(F32)
    a, b, c = (x.max(axis, keepdims=True) for axis in range(3))
    (y,) = run(backend, nodes, x, first=[0], second=[1], third=[2])
    assert_close(y, x - a - b - c - c.transpose(0, 2, 1))


@pytest.mark.parametrize(("shape", "varies"), [((1500, 37), False), ((1500, 37), True), ((300_001, 3), False)])
def test_a_sum_over_a_long_first_axis(
    backend: Backend, random: np.random.Generator, shape: Shape, varies: bool
) -> None:
    x = random.integers(-9, 9, shape).astype(F32)
    assert_close(run(backend, "y = ReduceSum(x, axes)", x, varies, axes=[0])[0], x.sum(0, keepdims=True))


def test_a_sum_over_a_long_middle_axis(backend: Backend, random: np.random.Generator) -> None:
    x = random.integers(-9, 9, (2, 3, 5001, 3)).astype(F32)
    assert_close(run(backend, "y = ReduceSum(x, axes)", x, axes=[2])[0], x.sum(2, keepdims=True))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "varies"),
    [
        ((3, 7, 5), 1, np.float32, False),
        ((3, 50, 33), 1, np.int32, False),
        ((3, 50, 33), 1, np.float64, True),
        ((2, 3000, 3), 1, np.int64, False),
        ((4500, 40), 0, np.float32, False),
        ((70_001, 17), 0, np.int32, False),
        ((3, 20_001), 1, np.float64, True),
        ((3, 20_004), 1, np.float32, False),
        ((9, 203), 1, np.float32, False),
        ((300_000,), 0, np.int32, False),
    ],
)
def test_running_sums(
    backend: Backend, random: np.random.Generator, shape: Shape, axis: int, dtype: Any, varies: bool
) -> None:
    x = random.integers(-9, 9, shape).astype(dtype)
    y, z = run(backend, "y = CumSum(x, axis) z = CumSum<reverse=1, exclusive=1>(x, axis)", x, varies, "y, z", axis=axis)
    assert_close(y, x.cumsum(axis, dtype))
    assert_close(z, x.sum(axis, dtype, keepdims=True) - y)


@pytest.mark.parametrize("axis", [0, 1])
def test_running_sums_of_halves_are_kept_in_float32(backend: Backend, axis: int) -> None:
    x = np.ones((9000, 8) if axis == 0 else (8, 9000), F16)
    assert_close(run(backend, "y = CumSum(x, axis)", x, axis=axis)[0], x.cumsum(axis, F32).astype(F16))


@pytest.mark.parametrize(
    ("shape", "dtype", "mode", "scale"),
    [
        ((2, 19, 100, 101), F32, "linear", 1.7),
        ((5, 2, 170, 170), F16, "linear", 2),
        ((1, 3, 300, 301), F32, "nearest", 2.25),
    ],
)
def test_a_large_resize(
    backend: Backend, random: np.random.Generator, shape: Shape, dtype: np.dtype, mode: str, scale: float
) -> None:
    x, nodes = normal(random, dtype, *shape), f'y = Resize<mode="{mode}">(x, , scales)'
    scales = np.array([1, 1, scale, scale], F32)
    reference = model(f"(float{list(shape)} x) => (y)", nodes, scales=scales)
    (want,) = oracle(reference).run(None, {"x": x.astype(F32)})
    (y,) = run(backend, nodes, x, scales=scales)
    # ONNX Runtime works its positions out in float32.
    assert_close(y, want.astype(dtype), rtol=1e-3 if dtype == F16 else 0, atol=1e-4)


@pytest.mark.parametrize("varies", [False, True])
def test_a_large_gather_along_two_axes(backend: Backend, random: np.random.Generator, varies: bool) -> None:
    x, chosen = normal(random, F16, 1031, 9, 9), random.integers(-9, 9, 33)
    nodes = "rows = Gather<axis=1>(x, chosen) y = Gather<axis=2>(rows, chosen)"
    assert_close(run(backend, nodes, x, varies, chosen=chosen)[0], x[:, chosen][:, :, chosen])


@pytest.mark.parametrize("shape", [(70, 37), (3, 64), (2, 1000), (3, 2049), (1, 40_001), (5, 30_011)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_a_whole_sort_is_stable(backend: Backend, random: np.random.Generator, shape: Shape, dtype: Any) -> None:
    x = random.integers(-500, 500, shape).astype(dtype)
    _, order = run(backend, "y, z = TopK<largest=0>(x, k)", x, outputs="y, z", k=[shape[1]])
    assert_close(order, x.argsort(1, kind="stable"))


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(("k", "kinds", "dtype"), [(9, 1, F32), (300, 7, np.int8), (1025, 5000, F16), (40, 10**6, F32)])
def test_the_leaders_of_a_row_are_stable(
    backend: Backend, random: np.random.Generator, k: int, kinds: int, dtype: Any, largest: int
) -> None:
    x = (random.integers(kinds, size=(3, 2501)) - kinds // 2).astype(dtype)
    _, order = run(backend, f"y, z = TopK<largest={largest}>(x, k)", x, k == 300, "y, z", k=[k])
    assert_close(order, np.argsort(-x if largest else x, kind="stable")[:, :k])


@pytest.mark.parametrize("limit", [0, 45, 1000])
def test_suppression_among_many_boxes(backend: Backend, random: np.random.Generator, limit: int) -> None:
    settings: dict[str, Any] = {"most": [limit], "overlap": np.float32(0.3), "least": np.float32(-1)}
    nodes = "y = NonMaxSuppression(boxes, scores, most, overlap, least)"
    built = model("(float[2, n, 4] boxes, float[2, 3, n] scores) => (y)", nodes, **settings)
    feeds = {"boxes": normal(random, F32, 2, 333, 4), "scores": normal(random, F32, 2, 3, 333)}
    (want,) = oracle(built).run(None, feeds)
    assert_close(backend.open(built).run(None, feeds)[0], want)


@pytest.mark.parametrize(("size", "count"), [(1, 40), (5, 300), (1000, 1001), (3000, 700)])
@pytest.mark.parametrize(("reduction", "dtype"), [("none", np.float16), ("add", np.float32), ("max", np.int64)])
def test_scatters_with_collisions(
    backend: Backend, random: np.random.Generator, size: int, count: int, reduction: str, dtype: Any
) -> None:
    x, updates = (random.integers(-99, 99, (6, length)).astype(dtype) for length in (size, count))
    places, want = random.integers(-size, size, (6, count)), x.copy()
    combine: Any = {"none": lambda _, b: b, "add": np.add, "max": np.maximum}[reduction]
    for (row, _), place, update in zip(np.ndindex(6, count), places.flat, updates.flat, strict=True):
        want[row, place] = combine(want[row, place], update)
    nodes = f'y = ScatterElements<axis=1, reduction="{reduction}">(x, places, updates)'
    assert_close(run(backend, nodes, x, places=places, updates=updates)[0], want)


@pytest.mark.parametrize(("reduction", "combine"), [("add", np.add), ("max", np.maximum), ("min", np.minimum)])
def test_many_updates_of_any_magnitude(
    backend: Backend, random: np.random.Generator, reduction: str, combine: np.ufunc
) -> None:
    """Each element's updates have their own scale, from the subnormal ones up."""
    scales, places = 2.0 ** np.arange(-140, 120), random.integers(260, size=3000)
    x, updates = scales.astype(F32), (random.uniform(1, 9, 3000) * (-scales[places])).astype(F32)
    places[:6], updates[:6] = [0, 1, 2, 2, 3, 4], [np.inf, -np.inf, np.inf, -np.inf, np.nan, -np.nan]
    want = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        combine.at(want, places, updates)
    nodes = f'y = ScatterElements<reduction="{reduction}">(x, places, updates)'
    assert_close(run(backend, nodes, x, places=places, updates=updates)[0], want.astype(F32), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((1031, 1027), [1, 0]),
        ((7, 67, 13, 11), [0, 2, 3, 1]),
        ((40, 1002, 33), [0, 2, 1]),
        ((9, 40, 14, 14), [0, 2, 3, 1]),
        ((9, 7, 7, 160), [0, 3, 1, 2]),
        ((18, 5, 6, 7, 20), [3, 4, 0, 1, 2]),
        ((2, 120, 132, 3), [0, 2, 1, 3]),
        ((701, 803, 2), [1, 0, 2]),
        ((2, 20, 700, 3), [0, 2, 1, 3]),
        ((131, 150, 5), [1, 0, 2]),
    ],
)
def test_a_large_odd_transpose(backend: Backend, random: np.random.Generator, shape: Shape, order: list[int]) -> None:
    x = normal(random, F32, *shape)
    assert_close(run(backend, f"y = Transpose<perm={order}>(x)", x)[0], x.transpose(order))


@pytest.mark.parametrize(("ratio", "channels", "mode"), [(2, 30, "avg"), (0, 30, "avg"), (0, 8, "max")])
def test_many_aligned_regions(
    backend: Backend, random: np.random.Generator, ratio: int, channels: int, mode: str
) -> None:
    x = normal(random, F32, 2, channels, 20, 23)
    regions = np.sort(random.uniform(-3, 26, (200, 2, 2)), 1).reshape(200, 4)
    nodes = f'y = RoiAlign<output_height=7, output_width=6, sampling_ratio={ratio}, mode="{mode}">(x, regions, images)'
    built = model(
        f"(float{list(x.shape)} x) => (y)", nodes, opset=20, regions=regions.astype(F32), images=np.arange(200) % 2
    )
    (want,) = oracle(built).run(None, {"x": x})
    assert_close(backend.open(built).run(None, {"x": x})[0], want, atol=2e-5)


@pytest.mark.parametrize("count", [20, 700])
@pytest.mark.parametrize(("reduction", "dtype"), [("none", np.uint8), ("add", np.float16), ("add", np.float64)])
def test_scatters_of_whole_rows(
    backend: Backend, random: np.random.Generator, count: int, reduction: str, dtype: Any
) -> None:
    x, updates = (random.integers(9, size=(length, 48)).astype(dtype) for length in (15, count))
    places, want = random.integers(15, size=(count, 1)), x.copy()
    for (place,), update in zip(places, updates, strict=True):
        want[place] = update if reduction == "none" else want[place] + update
    nodes = f'y = ScatterND<reduction="{reduction}">(x, places, updates)'
    assert_close(run(backend, nodes, x, places=places, updates=updates)[0], want)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8])
def test_a_large_join_of_odd_parts(backend: Backend, random: np.random.Generator, dtype: Any) -> None:
    x, w = (random.integers(200, size=(7, length, 301)).astype(dtype) for length in (251, 3))
    assert_close(run(backend, "y = Concat<axis=1>(x, w, x)", x, w=w)[0], np.concatenate([x, w, x], 1))


def test_large_kernels_that_reuse_their_loads(backend: Backend, random: np.random.Generator) -> None:
    x = normal(random, F32, 2, 13, 201, 204)
    nodes = "y = Tile(x, times) z = LRN<size=5, alpha=0.5>(x) v = MaxPool<kernel_shape=[5, 5], pads=[2, 2, 2, 2]>(x)"
    built = model(f"(float{list(x.shape)} x) => (y, z, v)", nodes, opset=20, times=[5, 1, 1, 1])
    wanted = oracle(built).run(None, {"x": x})
    for got, want in zip(backend.open(built).run(None, {"x": x}), wanted, strict=True):
        assert_close(got, want, rtol=1e-5)


def test_n_grams_of_a_large_unsorted_pool(backend: Backend, random: np.random.Generator) -> None:
    words, pairs = random.permutation(40)[:33], random.permutation(list(np.ndindex(40, 40)))[:700]
    nodes = f"""y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=2,
        ngram_counts=[0, 33], ngram_indexes={random.permutation(733).tolist()},
        pool_int64s={words.tolist() + pairs.ravel().tolist()}>(x)"""
    built, x = model("(int32[3, 200] x) => (y)", nodes), random.integers(-1, 42, (3, 200), np.int32)
    (want,) = oracle(built).run(None, {"x": x})
    assert_close(backend.open(built).run(None, {"x": x})[0], want)


def test_the_parts_of_a_join_share_a_single_number(backend: Backend, random: np.random.Generator) -> None:
    nodes = "s = Exp(p) a = Mul(x, s) b = Add(x, s) y = Concat<axis=1>(a, b, a)"
    built = model("(float[64, 5] x, float p) => (y)", nodes)
    x, p = normal(random, F32, 64, 5), normal(random, F32)
    want = np.concatenate([x * np.exp(p), x + np.exp(p), x * np.exp(p)], 1)
    assert_close(backend.open(built).run(None, {"x": x, "p": p})[0], want, atol=1e-5)
    assert inspect(built, "--source").count("op::exp(") == 1
