"""Conv and ConvTranspose against onnxruntime. The operands are small integers, so every kernel's sums are exact."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import pytest

from harness import (
    F16,
    F32,
    Backend,
    assert_close,
    each_float,
    kernels,
    model,
    normal,
    oracle,
    spell,
    take_counters,
)


@dataclass(frozen=True)
class Case:
    x: tuple[int, ...]
    w: tuple[int, ...]
    attributes: dict[str, object] = field(default_factory=dict)
    operator: str = "Conv"
    weights_vary: bool = False
    channels_last: bool = False
    """Whether the model takes `x` with its channels last, as a convolution in a network does."""

    def model(self, w: np.ndarray, b: np.ndarray) -> onnx.ModelProto:
        tensor = f"{spell(w.dtype)}[{', '.join('?' * w.ndim)}]"
        inputs = f"{tensor} x" + f", {spell(w.dtype)}{list(w.shape)} w" * self.weights_vary
        weights = {"b": b} if self.weights_vary else {"w": w, "b": b}
        order = [0, w.ndim - 1, *range(1, w.ndim - 1)] if self.channels_last else list(range(w.ndim))
        nodes = f"t = Transpose<perm = {order}>(x) y = {self.operator}(t, w, b)"
        made = model(f"({inputs}) => ({tensor} y)", nodes, opset=22, **weights)
        made.graph.node[1].attribute.extend(onnx.helper.make_attribute(*pair) for pair in self.attributes.items())
        return made

    def check(self, backend: Backend, random: np.random.Generator, dtype: np.dtype, **options: int) -> None:
        filters = self.w[0] if self.operator == "Conv" else self.w[1] * int(str(self.attributes.get("group", 1)))
        x, w, b = (integers(random, *shape) for shape in (self.x, self.w, (filters,)))
        x = np.moveaxis(x, 1, -1).copy() if self.channels_last else x
        feeds = {"x": x} | ({"w": w} if self.weights_vary else {})
        session = backend.open(self.model(w.astype(dtype), b.astype(dtype)), **options)
        [got] = session.run(None, {name: array.astype(dtype) for name, array in feeds.items()})
        [want] = oracle(self.model(w, b)).run(None, feeds)
        assert np.abs(want).max() < 256, "bfloat16 must hold the sums"
        assert_close(got, want.astype(dtype))

        # A few inputs that are not finite, which must reach their own windows and no others.
        x.flat[random.integers(0, x.size, 3)] = np.inf, -np.inf, np.nan
        [got] = session.run(None, {name: array.astype(dtype) for name, array in feeds.items()})
        assert_close(got, oracle(self.model(w, b)).run(None, feeds)[0].astype(dtype))


def integers(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.integers(-1, 2, shape).astype(F32)


def transposed(x: tuple[int, ...], w: tuple[int, ...], **attributes: object) -> Case:
    return Case(x, w, attributes, "ConvTranspose")


CASES = {
    "3x3": Case((2, 16, 9, 7), (32, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
    "lopsided": Case((3, 72, 11, 9), (24, 72, 2, 3), {"pads": [0, 3, 2, 1], "strides": [2, 3], "dilations": [3, 2]}),
    "pointwise": Case((2, 24, 5, 5), (40, 24, 1, 1)),
    "pointwise strided": Case((2, 16, 7, 6), (16, 16, 1, 1), {"strides": [2, 2]}),
    "one pixel": Case((1, 32, 1, 1), (12, 32, 1, 1)),
    "odd channels": Case((1, 13, 6, 6), (7, 13, 3, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
    "stem": Case((2, 3, 21, 18), (16, 3, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
    "unstrided stem": Case((1, 3, 9, 10), (8, 3, 5, 5), {"pads": [2, 1, 0, 2]}),
    "odd stem": Case((1, 3, 15, 12), (7, 3, 7, 5), {"pads": [3, 1, 3, 2], "strides": [2, 2]}),
    "stem of a volume": Case((1, 3, 6, 9, 8), (8, 3, 3, 4, 5), {"pads": [1, 1, 2, 1, 0, 2], "strides": [2, 2, 2]}),
    "long stem": Case((1, 1, 24, 20), (8, 1, 11, 9), {"pads": [1, 0, 2, 3], "strides": [2, 4]}),
    "small stem": Case((2, 3, 11, 12), (16, 3, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "patches": Case((2, 3, 16, 25), (16, 3, 8, 8), {"strides": [8, 8]}),
    "sparse patches": Case((1, 2, 30, 20), (4, 2, 5, 6), {"strides": [9, 7]}),
    "line": Case((2, 80, 70), (32, 80, 3), {"pads": [1, 1], "strides": [2]}),
    "dilated line": Case((1, 32, 90), (1, 32, 7), {"pads": [36, 36], "dilations": [12]}),
    "long stride": Case((1, 16, 100), (16, 16, 4), {"strides": [11]}),
    "volume": Case((2, 8, 5, 6, 7), (16, 8, 2, 3, 4), {"pads": [1, 0, 2, 0, 2, 1], "strides": [1, 2, 3]}),
    "depthwise": Case((2, 12, 9, 8), (12, 1, 5, 5), {"group": 12, "pads": [2, 2, 2, 2], "strides": [2, 2]}),
    "depthwise large": Case((3, 64, 30, 23), (64, 1, 3, 3), {"group": 64, "pads": [1, 1, 1, 1]}),
    "depthwise long": Case((1, 5, 80), (5, 1, 31), {"group": 5, "pads": [30, 0], "dilations": [2]}),
    "multiplier": Case((1, 3, 4, 5, 6), (6, 1, 2, 2, 3), {"group": 3}),
    "groups": Case((2, 16, 7, 7), (32, 4, 3, 3), {"group": 4, "pads": [1, 1, 1, 1]}),
    "wide groups": Case((2, 48, 7, 7), (96, 16, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}),
    "wide pointwise groups": Case((1, 128, 5, 9), (96, 64, 1, 1), {"group": 2}),
    "groups of part of a panel": Case((2, 96, 37), (32, 48, 9), {"group": 2, "pads": [4, 4]}),
    "groups of odd widths": Case((2, 57, 6, 5), (51, 19, 2, 3), {"group": 3, "pads": [1, 1, 0, 1]}),
    "one long filter": Case((2, 1, 300), (1, 1, 61), {"strides": [2], "pads": [3, 0]}),
    "many pixels": Case((1, 8, 45, 40), (40, 8, 2, 2)),
    "patches of few channels": Case((5, 8, 47, 53), (40, 8, 3, 3), {"pads": [1, 2, 0, 1]}),
    "patches of few filters": Case((5, 40, 47, 51), (6, 40, 2, 3), {"strides": [2, 1], "dilations": [2, 3]}),
    "patches of a line": Case((3, 16, 4500), (24, 16, 5), {"pads": [7, 2], "dilations": [3]}),
    "patches of a volume": Case(
        (1, 8, 9, 20, 50), (24, 8, 3, 2, 3), {"pads": [2, 1, 1, 1, 0, 1], "dilations": [2, 1, 1]}
    ),
    "given weights": Case((1, 16, 6, 6), (20, 16, 3, 3), weights_vary=True),
    "given depthwise weights": Case((1, 8, 6, 6), (8, 1, 3, 3), {"group": 8}, weights_vary=True),
    "upsampled line": transposed((2, 16, 9), (16, 8, 16), strides=[8], pads=[4, 4]),
    "upsampled": transposed((1, 16, 4, 5), (16, 8, 2, 2), strides=[2, 2]),
    "doubled": transposed((1, 16, 4, 5), (16, 8, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]),
    "uneven": transposed((2, 6, 4, 5), (6, 5, 3, 4), strides=[2, 3], pads=[1, 0, 4, 5], output_padding=[1, 2]),
    "spread": transposed((1, 8, 5, 4), (8, 3, 3, 2), strides=[1, 2], dilations=[2, 3], pads=[1, 0, 3, 1], group=2),
    "gaps": transposed((1, 4, 2, 3, 2), (4, 2, 1, 2, 3), strides=[3, 2, 1]),
}

LARGE = {
    "3x3": Case((9, 64, 61, 67), (128, 64, 3, 3), {"pads": [1, 1, 1, 1]}),
    "groups": Case((9, 128, 31, 37), (192, 64, 3, 3), {"group": 2}),
    "groups of 56": Case((9, 112, 31, 37), (112, 56, 3, 3), {"group": 2}),
    "narrow groups": Case((9, 64, 61, 67), (64, 8, 3, 3), {"group": 8, "pads": [1, 1, 1, 1]}),
    "long filters": Case((9, 2, 70_001), (4, 2, 29), {"strides": [5]}),
    "thin": Case((9, 24, 61, 67), (72, 24, 1, 1)),
    "deep": Case((1, 256, 7, 7), (256, 256, 3, 3), {"pads": [1, 1, 1, 1]}),
    "stem": Case((4, 3, 200, 210), (64, 3, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
    "small stem": Case((9, 3, 200, 210), (16, 3, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "depthwise": Case((9, 72, 61, 67), (72, 1, 5, 5), {"group": 72, "pads": [2, 2, 2, 2]}),
}

for cases in CASES, LARGE:
    cases |= {f"{name}, last": replace(case, channels_last=True) for name, case in cases.items() if "depthwise" in name}


@pytest.mark.grid
@each_float
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_sums_are_exact(backend: Backend, random: np.random.Generator, case: Case, dtype: np.dtype) -> None:
    case.check(backend, random, dtype)


@pytest.mark.on("gpu")
@pytest.mark.parametrize(("dtype", "use_tf32"), [(F16, 0), (F32, 0), (F32, 1)], ids=str)
@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_large(backend: Backend, random: np.random.Generator, case: Case, dtype: np.dtype, use_tf32: int) -> None:
    case.check(backend, random, dtype, use_tf32=use_tf32)


def network(random: np.random.Generator) -> onnx.ModelProto:
    """A stem, a pool, a residual block, squeeze-and-excite, and a skip connection around an upsampling."""
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 1, 3, 3), "w4": (8, 8, 1, 1), "w5": (8, 16, 3, 3)}
    return model(
        "(float[n, 3, h, w] x) => (float[n, 8] y)",
        "c1 = Conv<pads = [1, 1, 1, 1]>(x, w1) r1 = Relu(c1)",
        "p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r1)",
        "c2 = Conv<pads = [1, 1, 1, 1]>(p, w2) n2 = BatchNormalization(c2, v, v, v, v) s = Add(p, n2)",
        "c3 = Conv<group = 8, pads = [1, 1, 1, 1]>(s, w3) m = GlobalAveragePool(c3)",
        "c4 = Conv(m, w4) g = HardSigmoid(c4) e = Mul(c3, g)",
        'u = Resize<mode = "nearest">(e, , twice) j = Concat<axis = 1>(u, r1)',
        "c5 = Conv(j, w5) t = GlobalMaxPool(c5) y = Flatten(t)",
        opset=22,
        v=random.uniform(1, 2, 8).astype(F32),
        twice=np.array([1, 1, 2, 2], F32),
        **{name: integers(random, *shape) / 4 for name, shape in shapes.items()},
    )


def test_a_network_of_any_image_size(backend: Backend, random: np.random.Generator) -> None:
    made = network(random)
    session = backend.open(made)
    for shape in (2, 3, 12, 10), (3, 3, 16, 14):
        feeds = {"x": integers(random, *shape)}
        assert_close(session.run(None, feeds)[0], oracle(made).run(None, feeds)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.on("emulator")
def test_no_transposes_and_no_compiling_for_a_new_size(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(network(random))
    session.run(None, {"x": integers(random, 3, 3, 12, 10)})
    take_counters()
    session.run(None, {"x": integers(random, 4, 3, 16, 14)})
    # Five convolutions, a pool, the join, two steps for the global mean and one for the maximum.
    assert take_counters("kernel_launches", "compilations") == {"kernel_launches": 10}


FOLLOWERS = {
    "instance norm": "n = InstanceNormalization(c, v, v) s = Sigmoid(n) z = Mul(n, s)",
    "group norm": "z = GroupNormalization<num_groups = 4>(c, v, v)",
    "exported group norm": "k = Shape(c) g = Reshape(c, groups) n = InstanceNormalization(g, u, u) z = Reshape(n, k)",
    "softmax over channels": "z = Softmax<axis = 1>(c)",
    "pixel shuffle": "d = DepthToSpace<blocksize = 2>(c) r = Relu(d) z = Concat<axis = 1>(r, r, r, r)",
    "split and padding": "a, b = Split<axis = 1, num_outputs = 2>(c) j = Concat<axis = 1>(b, a) z = Pad(j, margins)",
    "linear resize": 'z = Resize<mode = "linear">(c, , twice)',
    "average pool": "z = AveragePool<kernel_shape = [2, 3], pads = [1, 1, 0, 1]>(c)",
}


@pytest.mark.grid
@pytest.mark.parametrize("shape", [(2, 2, 6, 5), (1, 2, 70, 61)], ids=str)
@pytest.mark.parametrize("nodes", FOLLOWERS.values(), ids=FOLLOWERS)
def test_layout_is_carried(backend: Backend, random: np.random.Generator, nodes: str, shape: tuple[int, ...]) -> None:
    made = model(
        "(float[n, 2, h, w] x) => (float[?, ?, ?, ?] y)",
        f"c = Conv(x, first) {nodes} y = Conv(z, last)",
        opset=22,
        first=integers(random, 16, 2, 1, 1),
        last=integers(random, 4, 16, 1, 1),
        v=random.uniform(1, 2, 16).astype(F32),
        u=np.ones(4, F32),
        groups=np.array([0, 4, -1]),
        margins=np.array([0, 0, 1, 2, 0, 0, 3, 0]),
        twice=np.array([1, 1, 2, 2], F32),
    )
    feeds = {"x": integers(random, *shape)}
    assert_close(backend.open(made).run(None, feeds)[0], oracle(made).run(None, feeds)[0], rtol=1e-4, atol=1e-4)


def test_tokens_that_become_a_pyramid_of_images(backend: Backend, random: np.random.Generator) -> None:
    made = model(
        "(float[n, h, w, 8] x) => (float[n, 4, ?, ?] y)",
        "flat = Reshape(x, rows) tokens = MatMul(flat, mix) t = Transpose<perm = [0, 2, 1]>(tokens)",
        "sides = Shape<start = 1, end = 3>(x) sizes = Concat<axis = 0>(lead, sides) images = Reshape(t, sizes)",
        'a = Resize<mode = "linear">(images, , twice) less = Neg(images) b = Resize<mode = "linear">(less, , twice)',
        "c = Resize(images, , twice) joined = Concat<axis = 1>(a, c, b) y = Conv(joined, last)",
        opset=22,
        rows=[0, -1, 8],
        lead=[0, 8],
        mix=integers(random, 8, 8),
        last=integers(random, 4, 24, 1, 1),
        twice=np.array([1, 1, 2, 2], F32),
    )
    assert any(name.startswith("parts") for name in kernels(made, n=2, h=5, w=7))
    for shape in (2, 5, 7, 8), (1, 9, 4, 8):
        feeds = {"x": integers(random, *shape)}
        assert_close(backend.open(made).run(None, feeds)[0], oracle(made).run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("side", [7, 41, 170])
@pytest.mark.parametrize(("channels", "groups"), [(3, 3), (70, 7), (72, 72), (120, 12)])
def test_a_norm_far_from_zero(
    backend: Backend, random: np.random.Generator, channels: int, groups: int, side: int
) -> None:
    made = model(
        f"(float[n, h, w, {channels}] x) => (float[n, {channels}, h, w] y)",
        f"c = Transpose<perm = [0, 3, 1, 2]>(x) y = GroupNormalization<num_groups = {groups}>(c, v, v)",
        v=np.ones(channels, F32),
    )
    session = backend.open(made)
    # The last image has fewer pixels than its plan has pieces.
    for height, width in (side, side - 4), (2, 2):
        x = normal(random, F32, 2, channels, height, width) + 1000
        x[0, 0, 0, 0] = 0
        rows = x.astype(np.float64).reshape(2, groups, -1)
        want = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5) + 1
        [got] = session.run(None, {"x": np.moveaxis(x, 1, -1)})
        assert_close(got, want.reshape(x.shape).astype(F32), rtol=1e-4, atol=1e-3)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(("side", "expected"), [(32, ["standardize"]), (512, ["moments", "rows", "map"])])
def test_a_norm_reads_memory_once_if_it_can_and_else_twice(side: int, expected: list[str]) -> None:
    made = model(
        f"(float16[2, {side}, {side}, 320] x) => (float16[?, ?, ?, ?] y)",
        "y = com.microsoft.GroupNorm<groups = 32, activation = 1>(x, v, v)",
        v=np.full(320, 2, F32),
    )
    assert [name.split("_")[0] for name in kernels(made)] == expected


def random_case(random: np.random.Generator) -> Case:
    def draw(least: int, most: int, count: int) -> list[int]:
        return [int(number) for number in random.integers(least, most + 1, count)]

    rank, groups = draw(1, 3, 1)[0], int(random.choice([1, 1, 1, 2, 4]))
    depth, filters = (int(size) for size in random.choice([1, 1, 2, 3, 4, 8, 12, 16], 2))
    taps, strides, pads = draw(1, 7 - rank, rank), draw(1, 3, rank), draw(0, 2, 2 * rank)
    dilations = draw(1, int(random.choice([1, 3])), rank)
    attributes: dict[str, object] = {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}
    batch, is_transposed, weights_vary = draw(1, 2, 1)[0], random.random() < 0.35, random.random() < 0.2
    spans = (np.array(taps) - 1) * dilations + 1
    spare = spans - pads[:rank] - pads[rank:]
    least = 1 + np.maximum(-((spare - 1) // strides), 0) if is_transposed else np.maximum(spare, 1)
    x = (batch, depth * groups, *map(int, least + draw(0, 5, rank)))
    if is_transposed:
        attributes["output_padding"] = [draw(0, stride - 1, 1)[0] for stride in strides]
        return Case(x, (depth * groups, filters, *taps), attributes, "ConvTranspose", weights_vary)
    return Case(x, (filters * groups, depth, *taps), attributes, "Conv", weights_vary)


@pytest.mark.grid
@pytest.mark.parametrize("seed", range(40))
def test_random_geometry(backend: Backend, random: np.random.Generator, seed: int) -> None:
    replace(random_case(random), channels_last=seed % 4 > 1).check(backend, random, F32 if seed % 2 else F16)
