"""One or more operators of each family, at a realistic size. Each row's first size grows with the factor."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Input:
    """Normal floats, or integers in `0..below`. A size of `N` is the one that grows."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    below: int | None = None


@dataclass(frozen=True)
class Row:
    """`nodes` is in ONNX's text syntax. It reads the inputs as a, b, c and so on, and its results are y and z."""

    name: str
    size: int
    nodes: str
    inputs: list[Input]
    constants: dict[str, object] = field(default_factory=dict)
    outputs: str = "y"
    opset: int = 20
    looks_up: bool = False
    """Whether it reads as much from a constant table as it writes."""
    is_checked: bool = True
    """Whether ONNX Runtime on the CPU gives the same results."""


N = -1


def floats(*shape: int) -> Input:
    return Input(shape)


def halves(*shape: int) -> Input:
    return Input(shape, "float16")


def doubles(*shape: int) -> Input:
    return Input(shape, "float64")


def octets(*shape: int) -> Input:
    return Input(shape, "uint8", 256)


def indices(below: int, *shape: int) -> Input:
    return Input(shape, "int64", below)


def weights(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return (np.random.default_rng(0).standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(dtype)


MATRIX, MAPS, TOKENS = floats(N, 1024), floats(N, 64, 56, 56), halves(N, 512, 768)
HALF_MAPS, ODD_MATRIX, ODD_MAPS = halves(N, 64, 56, 56), floats(N, 1001), floats(N, 21, 65, 65)
CHANNELS = {"s": np.ones(64, np.float32), "t": np.zeros(64, np.float32)}
FEATURES = {"s": np.ones(768, np.float16), "t": np.zeros(768, np.float16)}
LATENTS = {"s": np.ones(320, np.float32), "t": np.zeros(320, np.float32)}
WINDOW = "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]"
BOXES = np.sort(np.random.default_rng(0).uniform(0, 55, (500, 2, 2)), axis=1).reshape(500, 4).astype(np.float32)
LIMITS = {"k": [100], "t": np.float32(0.5)}
STEP = "{ next = Add(state, item) out = Tanh(next) }"
GREEDY_STEP = (
    "{ item = Gather(e, token) p = MatMul(state, r) sum = Add(p, item) next = Tanh(sum) logits = MatMul(next, w)"
    " chosen = ArgMax<axis=1, keepdims=0>(logits) out = Identity(chosen) best = ReduceMax<keepdims=0>(chosen)"
    " again = Greater(best, end) }"
)
BYTE_SCALES = {"s": np.float32(0.05), "t": np.float32(4), "u": np.uint8(128), "o": np.int8(0)}


def recurrent(name: str, gates: int, attributes: str = "") -> Row:
    matrices: dict[str, object] = {"w": weights(gates * 256, 256)[None], "r": weights(gates * 256, 256)[None]}
    return Row(name.lower(), 100, f"y = {name}<hidden_size=256{attributes}>(a, w, r)", [floats(N, 4, 256)], matrices)


def resize(name: str, size: int, attributes: str, scale: float, source: Input = MAPS) -> Row:
    scales = np.array([1, 1, scale, scale], np.float32)
    return Row(f"resize/{name}", size, f"y = Resize<{attributes}>(a, , s)", [source], {"s": scales}, opset=18)


def scatter(name: str, size: int, reduction: str, *shape: int) -> Row:
    inputs = [indices(shape[0], N, *shape[1:]), floats(N, *shape[1:])]
    return Row(name, size, f'y = ScatterElements<reduction="{reduction}">(w, a, b)', inputs, {"w": weights(*shape)})


def regions(name: str, ratio: int) -> Row:
    nodes = f"y = RoiAlign<output_height=7, output_width=7, sampling_ratio={ratio}>(a, r, i)"
    return Row(name, 64, nodes, [floats(1, N, 56, 56)], {"r": BOXES, "i": [0] * 500})


def signed_bytes(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-60, 60, shape, np.int8)


COPY = Row("copy", 4096, "y = Identity(a)", [MATRIX])

MEMORY_BOUND = [
    Row("add", 4096, "y = Add(a, b)", [MATRIX, MATRIX]),
    Row("add/channel", 20, "y = Add(a, b)", [MAPS, floats(64, 1, 1)]),
    Row("add/odd", 48, "y = Add(a, b)", [ODD_MAPS, floats(21, 1, 1)]),
    Row("add/float64", 2048, "y = Add(a, b)", [doubles(N, 1024)] * 2),
    Row("where", 4096, "y = Where(a, b, c)", [Input((N, 1024), "bool", 2), MATRIX, MATRIX]),
    Row("gelu", 20, "y = Gelu(a)", [TOKENS]),
    Row("cast", 4096, "y = Cast<to=10>(a)", [MATRIX]),
    Row("quantize", 4096, "y = QuantizeLinear(a, s)", [MATRIX], {"s": np.float32(0.05)}),
    Row("rotary", 8, "y = RotaryEmbedding(a, b, c)", [halves(N, 16, 512, 128)] + [halves(N, 512, 64)] * 2, opset=23),
    Row("transpose/matrix", 4096, "y = Transpose(a)", [MATRIX]),
    Row("transpose/heads", 20, "y = Transpose<perm=[0, 2, 1, 3]>(a)", [halves(N, 512, 12, 64)]),
    Row("transpose/to-last", 20, "y = Transpose<perm=[0, 2, 3, 1]>(a)", [MAPS]),
    Row("transpose/image", 28, "y = Transpose<perm=[0, 3, 1, 2]>(a)", [floats(N, 224, 224, 3)]),
    Row("transpose/odd", 4099, "y = Transpose(a)", [ODD_MATRIX]),
    Row("transpose/small-maps", 40, "y = Transpose<perm=[0, 2, 3, 1]>(a)", [floats(N, 2048, 7, 7)]),
    Row("transpose/half", 40, "y = Transpose<perm=[0, 2, 3, 1]>(a)", [HALF_MAPS]),
    Row("transpose/bytes", 112, "y = Transpose<perm=[0, 2, 3, 1]>(a)", [octets(N, 3, 224, 224)]),
    Row("transpose/half-odd", 8191, "y = Transpose(a)", [halves(N, 1001)]),
    Row("transpose/pixels", 2048, "y = Transpose<perm=[1, 0, 2]>(a)", [halves(N, 1024, 3)]),
    Row("depth-to-space", 20, "y = DepthToSpace<blocksize=2>(a)", [MAPS]),
    Row("slice", 8192, "y = Slice(a, s, e, x)", [MATRIX], {"s": [3], "e": [1003], "x": [1]}),
    Row("flip", 4096, "y = Slice(a, s, e, x, s)", [MATRIX], {"s": [-1], "e": [-2000], "x": [1]}),
    Row("concat/channels", 10, "y = Concat<axis=1>(a, b)", [MAPS, MAPS]),
    Row("concat/last", 4096, "y = Concat<axis=1>(a, b)", [MATRIX, floats(N, 3)]),
    Row("concat/odd", 48, "y = Concat<axis=1>(a, b, a)", [halves(N, 21, 65, 65), halves(N, 3, 65, 65)]),
    Row("concat/bytes", 96, "y = Concat<axis=1>(a, b)", [octets(N, 21, 65, 65), octets(N, 19, 65, 65)]),
    Row("split", 4096, "y, z = Split<axis=1, num_outputs=2>(a)", [MATRIX], outputs="yz"),
    Row("pad/reflect", 20, 'y = Pad<mode="reflect">(a, p)', [MAPS], {"p": [0, 0, 1, 1] * 2}),
    Row("pad/zeros", 40, "y = Pad(a, p)", [HALF_MAPS], {"p": [0, 0, 1, 1] * 2}),
    Row("tile", 1024, "y = Tile(a, r)", [MATRIX], {"r": [2, 2]}),
    Row("trilu", 16, "y = Trilu(a)", [floats(N, 512, 512)]),
    Row("gather/rows", 5000, "y = Gather(w, a)", [indices(30000, N)], {"w": weights(30000, 768)}, looks_up=True),
    Row("gather/columns", 4096, "y = Gather<axis=1>(a, b)", [MATRIX, indices(1024, 1024)]),
    Row("gather/odd", 20000, "y = Gather(w, a)", [indices(90001, N)], {"w": weights(90001, 201)}, looks_up=True),
    Row("gather-elements", 4096, "y = GatherElements<axis=1>(a, b)", [MATRIX, indices(1024, N, 1024)]),
    Row("gather-nd", 16384, "y = GatherND(w, a)", [indices(128, N, 2)], {"w": weights(128, 128, 256)}, looks_up=True),
    Row("scatter/rows", 4096, "y = ScatterND(a, b, c)", [MATRIX, indices(4096, 8, 1), floats(8, 1024)]),
    Row("one-hot", 4096, "y = OneHot(a, d, v)", [indices(1000, N)], {"d": 1000, "v": np.array([0, 1], np.float32)}),
    Row("sum/last", 4096, "y = ReduceSum(a, x)", [MATRIX], {"x": [1]}),
    Row("sum/first", 4096, "y = ReduceSum(a, x)", [MATRIX], {"x": [0]}),
    Row("sum/middle", 20, "y = ReduceSum(a, x)", [MAPS], {"x": [1]}),
    Row("sum/short", 1 << 20, "y = ReduceSum(a, x)", [floats(N, 4)], {"x": [1]}),
    Row("sum/odd", 4099, "y = ReduceSum(a, x)", [ODD_MATRIX], {"x": [1]}),
    Row("sum/odd-middle", 48, "y = ReduceSum(a, x)", [ODD_MAPS], {"x": [1]}),
    Row("sum/narrow", 1 << 20, "y = ReduceSum(a, x)", [floats(N, 4)], {"x": [0]}),
    Row("sum/long-middle", 30, "y = ReduceSum(a, x)", [floats(N, 50_000, 3)], {"x": [1]}),
    Row("sum/small-maps", 80, "y = ReduceSum(a, x)", [halves(N, 2048, 7, 7)], {"x": [2, 3]}),
    Row("sum/float64", 2048, "y = ReduceSum(a, x)", [doubles(N, 1024)], {"x": [1]}),
    Row("mean/tokens", 20, "y = ReduceMean(a, x)", [TOKENS], {"x": [1]}),
    Row("max/all", 4096, "y = ReduceMax(a)", [MATRIX]),
    Row("mean/around", 20, "y = ReduceMean(a, x)", [MAPS], {"x": [0, 2, 3]}),
    Row("argmax", 32, "y = ArgMax<axis=1>(a)", [floats(N, 128256)]),
    Row("argmax/channels", 48, "y = ArgMax<axis=1>(a)", [ODD_MAPS]),
    Row("cumsum/last", 4096, "y = CumSum(a, x)", [MATRIX], {"x": 1}),
    Row("cumsum/first", 4096, "y = CumSum(a, x)", [MATRIX], {"x": 0}),
    Row("cumsum/middle", 20, "y = CumSum(a, x)", [MAPS], {"x": 1}),
    Row("cumsum/half", 20, "y = CumSum(a, x)", [TOKENS], {"x": 1}),
    Row("cumsum/odd", 4099, "y = CumSum(a, x)", [ODD_MATRIX], {"x": 1}),
    Row("cumsum/backward", 4096, "y = CumSum<reverse=1, exclusive=1>(a, x)", [MATRIX], {"x": 1}),
    Row("cumsum/long", 1 << 22, "y = CumSum(a, x)", [floats(N)], {"x": 0}),
    Row("softmax/last", 4096, "y = Softmax(a)", [MATRIX]),
    Row("softmax/channels", 20, "y = Softmax<axis=1>(a)", [MAPS]),
    Row("softmax/odd", 4099, "y = Softmax(a)", [ODD_MATRIX]),
    Row("softmax/odd-middle", 48, "y = Softmax<axis=1>(a)", [ODD_MAPS]),
    Row("softmax/short", 200_000, "y = Softmax(a)", [floats(N, 21)]),
    Row("softmax/long", 32, "y = LogSoftmax(a)", [floats(N, 128256)]),
    Row("l2-norm/channels", 20, "y = LpNormalization<axis=1>(a)", [MAPS]),
    Row("layer-norm", 20, "y = LayerNormalization(a, s, t)", [TOKENS], {**FEATURES}),
    Row("batch-norm", 20, "y = BatchNormalization(a, s, t, t, s)", [MAPS], {**CHANNELS}),
    Row("instance-norm", 20, "y = InstanceNormalization(a, s, t)", [MAPS], {**CHANNELS}),
    Row("group-norm", 20, "y = GroupNormalization<num_groups=8>(a, s, t)", [MAPS], {**CHANNELS}, opset=21),
    Row(
        "group-norm/last",
        6,
        "y = com.microsoft.GroupNorm<groups=32, activation=1>(a, s, t)",
        [halves(N, 64, 64, 320)],
        {**LATENTS},
        is_checked=False,
    ),
    Row("max-pool", 20, f"y = MaxPool<{WINDOW}>(a)", [MAPS]),
    Row("average-pool", 20, f"y = AveragePool<{WINDOW}>(a)", [MAPS]),
    Row("global-pool", 20, "y = GlobalAveragePool(a)", [MAPS]),
    resize("nearest", 5, 'mode="nearest"', 2),
    resize("nearest-odd", 20, 'mode="nearest"', 1.7, ODD_MAPS),
    resize("linear", 5, 'mode="linear"', 2),
    resize("linear-odd", 20, 'mode="linear"', 1.7, ODD_MAPS),
    resize("linear-half", 10, 'mode="linear", coordinate_transformation_mode="align_corners"', 2, HALF_MAPS),
    resize("linear-down", 20, 'mode="linear"', 0.5),
]

OTHERS = [
    resize("cubic", 5, 'mode="cubic"', 2),
    resize("antialias", 4, 'mode="linear", antialias=1', 0.3, floats(N, 3, 720, 720)),
    Row("pow", 4096, "y = Pow(a, b)", [MATRIX, indices(4, N, 1024)]),
    Row("scatter", 1024, "y = ScatterElements<axis=1>(a, b, c)", [MATRIX, indices(1024, N, 1), floats(N, 1)]),
    Row("scatter/many", 1024, "y = ScatterElements<axis=1>(a, b, a)", [MATRIX, indices(1024, N, 1024)]),
    Row("scatter-add", 1024, 'y = ScatterElements<axis=1, reduction="add">(a, b, a)', [MATRIX, indices(1024, N, 1024)]),
    Row("scatter/first", 1024, "y = ScatterElements(a, b, a)", [MATRIX, indices(1024, N, 1024)]),
    scatter("scatter-add/first", 20_000, "add", 5000, 64),
    scatter("scatter-add/bins", 100_000, "add", 256),
    scatter("scatter-max", 100_000, "max", 50_000),
    Row(
        "scatter-nd",
        4096,
        'y = ScatterND<reduction="add">(w, a, b)',
        [indices(8192, N, 1), floats(N, 256)],
        {"w": weights(8192, 256)},
        is_checked=False,  # ONNX Runtime's threads lose updates to a row that is named twice.
    ),
    Row("top-k/vocabulary", 8, "y, z = TopK(a, k)", [floats(N, 128256)], {"k": [50]}, "yz"),
    Row("top-k/rows", 1024, "y, z = TopK(a, k)", [MATRIX], {"k": [5]}, "yz"),
    Row("top-k/experts", 4096, "y, z = TopK(a, k)", [floats(N, 64)], {"k": [8]}, "yz"),
    Row("top-k/boxes", 100_000, "y, z = TopK(a, k)", [floats(1, N)], {"k": [1000]}, "yz"),
    Row("top-k/all", 256, "y, z = TopK(a, k)", [MATRIX], {"k": [1024]}, "yz"),
    Row("nonzero", 1024, "y = NonZero(a)", [Input((N, 1024), "bool", 2)]),
    Row("compress", 4096, "y = Compress<axis=0>(a, b)", [MATRIX, Input((N,), "bool", 2)]),
    Row("unique", 100_000, "y = Unique(a)", [indices(5000, N)]),
    Row("suppression", 1000, "y = NonMaxSuppression(a, b, k, t)", [floats(1, N, 4), floats(1, 1, N)], {**LIMITS}),
    Row(
        "suppression/classes",
        2000,
        "y = NonMaxSuppression(a, b, k, t, s)",
        [floats(1, N, 4), floats(1, 80, N)],
        {**LIMITS, "s": np.float32(2)},
    ),
    Row("grid-sample", 10, "y = GridSample(a, b)", [MAPS, floats(N, 56, 56, 2)]),
    Row("affine-grid", 16, "s = Shape(b) y = AffineGrid(a, s)", [floats(N, 2, 3), floats(N, 1, 256, 256)]),
    Row(
        "deform-conv",
        2,
        "y = DeformConv<pads=[1, 1, 1, 1]>(a, w, b)",
        [MAPS, floats(N, 18, 56, 56)],
        {"w": weights(64, 64, 3, 3)},
        opset=22,
    ),
    Row("col2im", 2, "y = Col2Im(a, s, k)", [floats(N, 64 * 9, 54 * 54)], {"s": [56, 56], "k": [3, 3]}),
    Row("max-pool/large", 20, "y = MaxPool<kernel_shape=[13, 13], pads=[6, 6, 6, 6]>(a)", [floats(N, 512, 20, 20)]),
    Row("max-pool/indices", 20, f"y, z = MaxPool<{WINDOW}>(a)", [MAPS], outputs="yz"),
    Row("determinant", 1000, "y = Det(a)", [floats(N, 8, 8)]),
    Row("cross-entropy", 128, "y = SoftmaxCrossEntropyLoss(a, b)", [floats(N, 32000), indices(32000, N)]),
    Row(
        "n-grams",
        64,
        'y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=0, ngram_counts=[0, 100],'
        f" ngram_indexes={list(range(150))}, pool_int64s={list(range(100)) * 2}>(a)",
        [indices(100, N, 512)],
    ),
    regions("roi-align", 2),
    regions("roi-align/adaptive", 0),
    Row("lrn", 20, "y = LRN<size=5>(a)", [MAPS]),
    Row("random", 4096, "y = RandomNormalLike(a)", [MATRIX], is_checked=False),
    Row("random/choice", 8, "y = Multinomial(a)", [floats(N, 32000)], is_checked=False),
    Row("dft", 256, "y = DFT(a)", [floats(N, 1024, 2)]),
    Row("stft", 1, "y = STFT(a, h, w)", [floats(N, 480_000, 1)], {"h": 160, "w": np.hanning(400).astype(np.float32)}),
    Row("matmul", 2, "y = MatMul(a, w)", [TOKENS], {"w": weights(768, 3072, dtype=np.float16)}),
    Row("matmul/float64", 1024, "y = MatMul(a, w)", [doubles(N, 1024)], {"w": weights(1024, 1024, dtype=np.float64)}),
    Row("matmul/small", 10_000, "y = MatMul(a, b)", [floats(N, 4, 4)] * 2),
    Row(
        "matmul/integer",
        1024,
        "y = MatMulInteger(a, w)",
        [Input((N, 768), "int8", 100)],
        {"w": signed_bytes(768, 3072)},
    ),
    Row("einsum", 24, 'y = Einsum<equation="bqd,bkd->bqk">(a, b)', [halves(N, 512, 64)] * 2),
    Row("einsum/bias", 12, 'y = Einsum<equation="bhwc,hkc->bhwk">(a, b)', [floats(N, 64, 64, 64), floats(64, 64, 64)]),
    Row("einsum/dots", 4096, 'y = Einsum<equation="ij,ij->i">(a, b)', [MATRIX, MATRIX]),
    Row("attention", 2, "y = Attention(a, b, c)", [halves(N, 12, 512, 64)] * 3, opset=23),
    Row("conv", 8, "y = Conv<pads=[1, 1, 1, 1]>(a, w)", [HALF_MAPS], {"w": weights(64, 64, 3, 3, dtype=np.float16)}),
    Row("conv/depthwise", 8, "y = Conv<group=64, pads=[1, 1, 1, 1]>(a, w)", [MAPS], {"w": weights(64, 1, 3, 3)}),
    Row("conv/1d", 4000, "y = Conv<dilations=[3]>(a, w)", [floats(1, 256, N)], {"w": weights(256, 256, 7)}),
    Row("conv/3d", 1, "y = Conv(a, w)", [halves(N, 32, 16, 56, 56)], {"w": weights(32, 32, 3, 3, 3, dtype=np.float16)}),
    Row(
        "conv/integer",
        2,
        "y = QLinearConv(a, s, u, w, s, o, t, u)",
        [octets(N, 64, 56, 56)],
        {**BYTE_SCALES, "w": signed_bytes(64, 64, 3, 3)},
    ),
    Row("conv-transpose", 4, "y = ConvTranspose<strides=[2, 2]>(a, w)", [MAPS], {"w": weights(64, 32, 4, 4)}),
    recurrent("LSTM", 4),
    recurrent("GRU", 3, ", linear_before_reset=1"),
    recurrent("RNN", 1),
    Row(
        "scan",
        50,
        f"y, z = Scan<num_scan_inputs=1, body=step (state, item) => (next, out) {STEP}>(a, b)",
        [floats(8, 256), floats(N, 8, 256)],
        outputs="yz",
    ),
    Row(
        "loop",
        50,
        "n = Shape<end=1>(b) m = Squeeze(n) y = Loop<body=step (int64 i, bool go, float[8, 256] state) => (again, next)"
        " { again = Identity(go) item = Gather(b, i) sum = Add(state, item) next = Tanh(sum) }>(m, , a)",
        [floats(8, 256), floats(N, 8, 256)],
    ),
    Row(
        "loop/greedy",
        50,
        "n = Size(b) last, y, z = Loop<body=step (int64 i, bool go, int64[8] token, float[8, 256] state)"
        f" => (again, chosen, next, out) {GREEDY_STEP}>(n, yes, k, a)",
        [floats(8, 256), floats(N)],
        {
            "yes": True,
            "k": [1] * 8,
            "end": -1,
            "e": weights(4000, 256),
            "r": weights(256, 256),
            "w": weights(256, 4000),
        },
        outputs="yz",
    ),
    Row(
        "sequence",
        256,
        "parts = SplitToSequence<axis=1>(a) y = ConcatFromSequence<axis=0>(parts)",
        [floats(N, 16, 1024)],
    ),
]
