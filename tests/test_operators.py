"""Operators and attributes that ONNX's node tests leave out, against ONNX Runtime, at several sizes in one session.

A case gives the inputs, the nodes and the constants. Sizes are formulas of `n`, which changes from run to run.
"""

import re
from typing import Any

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_close, model, normal, oracle, spell

RANDOM = np.random.default_rng(0)
SIZES = (3, 8, 5, 1)


def w(*shape: int) -> np.ndarray:
    return normal(RANDOM, F32, *shape, scale=0.5)


def codes(dtype: type, *shape: int) -> np.ndarray:
    return RANDOM.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, shape).astype(dtype)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def floats(*values: float) -> np.ndarray:
    return np.array(values, F32)


def case(inputs: str, *nodes: str, opset: int = 22, atol: float = 2e-5, **weights: Any) -> Any:
    """The outputs are the values whose names start with `y`."""
    name = re.sub(r"\W+", "-", nodes[-1].split(" = ", 1)[1].replace("com.microsoft.", "")).strip("-")[:70]
    return pytest.param(inputs, nodes, opset, atol, weights, id=name)


S, U, I8 = np.float32(0.05), np.uint8(100), np.int8(-3)
QUANTIZED: dict[str, Any] = {"s": S, "z": U, "t": np.float32(0.11), "u": np.uint8(90)}
MS = "com.microsoft."

# One case a line.
# ruff: noqa: E501
# fmt: off
CASES = [
    case("float x[n,7]", "y = Slice(x, a, b, c, d)", a=ints(-2, 6), b=ints(2**63 - 1, -(2**63)), c=ints(0, 1), d=ints(1, -3)),
    case("float x[n,4]", "y = Slice(x, a, b)", a=ints(2), b=ints(6)),
    case("float x[2,3*n+2]", "y, y1, y2 = Split<axis=1, num_outputs=3>(x)"),
    case("float x[0,0], float v[n,2]", "y = Concat<axis=1>(x, v)"),
    case("float x[n,3,8], float v[n,1,8]", "m = Neg(x)", "y = Concat<axis=1>(x, v, m, v, x, m, v)"),
    case("float x[2,n,16]", "m = Abs(x)", "y = Concat<axis=1>(" + "x, m, " * 20 + "x)"),
    case("float x[n,2]", "y = Tile(x, r)", r=ints(2, 3)),
    case("float x[n+3,4]", 'y = Pad<mode="reflect">(x, p)', p=ints(2, -1, 1, 2)),
    case("float x[n+1,4]", 'y = Pad<mode="wrap">(x, p)', p=ints(2, 1, 1, 3)),
    case("float x[n+1,4]", "y = Pad(x, p, s)", p=ints(-1, 2, 3, -2), s=S),
    case("float x[n,5]", "y = CumSum<exclusive=1, reverse=1>(x, a)", a=np.int64(0)),
    case("float x[n,5,3]", "y = ReduceLogSumExp<keepdims=0>(x, a)", a=ints(0, 2)),
    case("int32 x[n,5]", "y = ReduceMean<axes=[1]>(x)", opset=13),
    case("int64 x[4,n+2]", "y, y1 = TopK<largest=0>(x, k)", k=ints(3)),
    case("int64 x[4,n+2]", "y, y1 = TopK(x, k)", k=ints(1)),
    case("int32 x[2*n,3]", "y = ArgMin<axis=0, select_last_index=1>(x)"),
    case("int64 x[9*n,3]", "v = Div(x, k)", "y, y1, y2, y3 = Unique<axis=0, sorted=0>(v)", k=ints(2)),
    case("int64 x[4*n]", "y, y1, y2, y3 = Unique(x)"),
    case("float x[2,n,3], bool c[n]", "y = Compress<axis=1>(x, c)"),
    case("float x[n,4,5,2], int64 i[n,3,2]", "y = GatherND<batch_dims=1>(x, i)"),
    case("float x[4,5,2], int64 i[n,2], float v[n,2]", 'y = ScatterND<reduction="add">(x, i, v)'),
    case("float x[n+1,5], int64 i[n,3], float v[n,3]", 'y = ScatterElements<axis=1, reduction="max">(x, i, v)'),
    case("float x[n+1,5], int64 i[n,7]", "y = GatherElements<axis=1>(x, i)"),
    case("float x[n,3,4], float v[n,4,5], float r[5,2]", 'y = Einsum<equation="bij,bjk,kl->lbi">(x, v, r)'),
    case("float x[n,1,3,3], float v[1,2,3]", 'y = Einsum<equation="...ii,...i->...">(x, v)'),
    case("float x[n,3], float v[4,3]", 'y = Einsum<equation="ca,ba">(x, v)'),
    case("float x[n,6,6]", "y = Det(x)", atol=1e-4),
    case("float x[1,2,n+4,9]", "y, y1 = MaxPool<kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1], ceil_mode=1, storage_order=1>(x)"),
    case("float x[1,2,n+6,9]", "y = MaxPool<kernel_shape=[7,7], pads=[3,3,3,3]>(x)"),
    case("float x[2,2,n+4]", 'y = AveragePool<kernel_shape=[4], strides=[3], auto_pad="SAME_LOWER">(x)'),
    case("float x[1,2,n+6,9]", "y = AveragePool<kernel_shape=[5,4], strides=[2,3], pads=[2,1,1,2], ceil_mode=1>(x)"),
    case("float x[1,2,n+6,9]", "y = LpPool<kernel_shape=[5,4], pads=[2,1,1,2], p=3>(x)"),
    case("float x[1,4,n,3]", "y = ConvTranspose<group=2, strides=[3,2], dilations=[2,1], pads=[1,0,0,1], output_padding=[2,1]>(x, k, b)", k=w(4, 3, 3, 2), b=w(6)),
    case("float x[1,7,n,2]", "y = LRN<size=5, alpha=0.5>(x)"),
    case("float x[2,3,n,4]", 'y = Resize<mode="nearest">(x, "", s)', s=floats(1, 1, 2, 3)),
    case("float x[1,2,n+1,10]", 'y = Resize<mode="linear">(x, "", s)', s=floats(1, 1, 1.7, 0.7)),
    case("float x[1,2,n+1,6]", 'y = Resize<mode="cubic", exclude_outside=1>(x, "", "", s)', s=ints(1, 2, 7, 4)),
    case("float x[1,1,n+3,60]", 'y = Resize<mode="linear", antialias=1>(x, "", "", s)', s=ints(1, 1, 2, 3)),
    case("float x[1,2,n,3]", 'y = Upsample<mode="linear">(x, s)', s=floats(1, 1, 2, 2), opset=9),
    case("float x[2,3,n+1,5], float g[2,4,n,2]", 'y = GridSample<padding_mode="reflection">(x, g)'),
    case("float x[2,3,n+1,5], float g[2,4,n,2]", 'y = GridSample<mode="cubic", align_corners=1>(x, g)'),
    case("float x[2,3,n+6,9]", "y = RoiAlign<output_height=2, output_width=3>(x, r, i)", r=floats(0, 1, 7.5, 6, 2, 2, 3, 4, -3, 1, 12, 3).reshape(3, 4), i=ints(1, 0, 1), opset=16),
    case("float x[2,3,n+6,9]", "y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, r)", r=floats(1, 0, 2, 15, 12, 0, 4, 4, 5, 9, 1, -5, 3, 40, 7).reshape(3, 5), opset=16),
    case("float x[2,4,n+2,4], float o[2,16,n+1,3]", "y = DeformConv<group=2, offset_group=2>(x, k, o, b)", k=w(6, 2, 2, 2), b=w(6)),
    case("float x[2,9*n,4], float v[2,3,9*n]", "y = NonMaxSuppression(x, v, m, t, s)", m=ints(6), t=floats(0.2), s=floats(-0.5)),
    case("float x[1,40*n+100,1]", "y = STFT(x, s, k)", s=np.int64(17), k=w(128), atol=2e-4),
    case("float x[n,2,3]", 'y, y1, y2 = LSTM<hidden_size=4, direction="bidirectional", clip=2.0>(x, k, r, b, "", h, c, p)', k=w(2, 16, 3), r=w(2, 16, 4), b=w(2, 32), h=w(2, 2, 4), c=w(2, 2, 4), p=w(2, 12)),
    case("float x[n+3,3,3]", 'y, y1, y2 = LSTM<hidden_size=4, direction="bidirectional">(x, k, r, b, l)', k=w(2, 16, 3), r=w(2, 16, 4), b=w(2, 32), l=np.array([4, 1, 3], np.int32)),
    case("float x[2,n,3]", "y, y1 = LSTM<hidden_size=300, input_forget=1>(x, k, r)", k=w(1, 1200, 3), r=w(1, 1200, 300) / 9),
    case("float x[n,2,3]", 'y, y1 = LSTM<hidden_size=256, direction="bidirectional">(x, k, r)', k=w(2, 1024, 3), r=w(2, 1024, 256) / 9),
    case("float x[n,2,3]", "y, y1 = GRU<hidden_size=131, linear_before_reset=1>(x, k, r)", k=w(1, 393, 3), r=w(1, 393, 131) / 9),
    case("float x[3,19*n+4,3]", 'y, y1, y2 = LSTM<hidden_size=128, direction="bidirectional">(x, k, r)', k=w(2, 512, 3), r=w(2, 512, 128) / 6),
    case("float x[2,67*n,3]", "y, y1 = GRU<hidden_size=36>(x, k, r)", k=w(1, 108, 3), r=w(1, 108, 36) / 3),
    case("float x[3,5*n,3]", 'y, y1 = LSTM<hidden_size=600, direction="bidirectional">(x, k, r)', k=w(2, 2400, 3), r=w(2, 2400, 600) / 15),
    case("float x[n,1,3]", "y, y1 = RNN<hidden_size=2201>(x, k, r)", k=w(1, 2201, 3), r=w(1, 2201, 2201) / 30),
    case("float x[n,2,3]", "y, y1 = RNN<hidden_size=520>(x, k, r)", k=w(1, 520, 3), r=w(1, 520, 520) / 15),
    case("float x[n+3,2,3]", 'y, y1 = GRU<hidden_size=5, direction="reverse", linear_before_reset=1>(x, k, r, b, l)', k=w(1, 15, 3), r=w(1, 15, 5), b=w(1, 30), l=np.array([2, 4], np.int32)),
    case("float x[n,2,3]", 'y, y1 = GRU<hidden_size=5, direction="bidirectional">(x, k, r, b)', k=w(2, 15, 3), r=w(2, 15, 5), b=w(2, 30)),
    case("float x[n+3,2,3]", "y, y1 = GRU<hidden_size=5>(x, k, r, b, l, h)", k=w(1, 15, 3), r=w(1, 15, 5), b=w(1, 30), l=np.array([2, 4], np.int32), h=w(1, 2, 5)),
    case("float x[n,2,3]", 'y, y1 = RNN<hidden_size=5, direction="bidirectional", activations=["Relu", "Softsign"]>(x, k, r, b)', k=w(2, 5, 3), r=w(2, 5, 5), b=w(2, 10)),
    case("float x[n,1,6]", f'y, y1 = {MS}DynamicQuantizeLSTM<hidden_size=4>(x, k, r, b, "", "", "", "", s, z, t, v)', k=codes(np.int8, 1, 6, 16), r=codes(np.int8, 1, 4, 16), b=w(1, 32), s=floats(0.01), z=np.array([0], np.int8), t=abs(w(1, 16)) / 50, v=np.zeros((1, 16), np.int8), atol=0.02),
    case("uint8 x[n,9]", "y = MatMulInteger(x, k, z, v)", k=codes(np.uint8, 9, 4), z=U, v=codes(np.uint8, 4)),
    case("uint8 x[1,4,n+2,5]", "y = QLinearConv<group=2, pads=[1,1,0,0]>(x, s, z, k, t, v, o, z, b)", s=S, z=U, k=codes(np.int8, 6, 2, 3, 3), t=abs(w(6)) / 20, v=np.zeros(6, np.int8), o=np.float32(0.7), b=np.int32(codes(np.int8, 6))),
    case("float x[n,9]", f"y = {MS}DynamicQuantizeMatMul(x, k, s, z, b)", k=codes(np.int8, 9, 4), s=S, z=I8, b=w(4)),
    case("float x[2,n,9]", f"y = {MS}MatMulBnb4<K=9, N=7, block_size=16, quant_type=0>(x, k, s)", k=np.arange(3, 227, 7, dtype=np.uint8), s=w(4)),
    case("float x[n,64]", f"y = {MS}MatMulBnb4<K=64, N=8, block_size=64, quant_type=1>(x, k, s)", k=np.arange(256).astype(np.uint8), s=w(8)),
    case("uint8 x[2,n,9]", f"y = {MS}MatMulIntegerToFloat(x, k, s, t, z)", k=codes(np.int8, 9, 4), s=S, t=abs(w(4)), z=U, atol=1e-3),
    case("uint8 x[n,9]", f"y = {MS}QGemm<transB=1, alpha=0.5>(x, s, z, k, s, v, b)", k=codes(np.int8, 4, 9), s=S, z=U, v=I8, b=np.array([1, -200, 3, 4000], np.int32)),
    case("uint8 x[n,3], uint8 v[3]", f"y = {MS}QLinearAdd(x, s, z, v, t, u, t, z)", **QUANTIZED),
    case("uint8 x[n,3], uint8 v[n,2]", f"y = {MS}QLinearConcat<axis=1>(t, u, x, s, z, v, t, u)", **QUANTIZED),
    case("uint8 x[2,n+2,5,3]", f"y = {MS}NhwcMaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>(x)"),
    case("uint8 x[2,n+2,5,4]", f"y = {MS}QLinearConv<channels_last=1, pads=[1,1,1,1]>(x, s, z, k, r, v, t, u)", k=codes(np.int8, 6, 4, 3, 3), r=np.float32(0.002), v=np.int8(0), **QUANTIZED),
    case("uint8 x[2,n,3,4]", f"y = {MS}QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, u)", **QUANTIZED),
    case("uint8 x[n,9]", f"y = {MS}QLinearLeakyRelu<alpha=0.3>(x, s, z, t, u)", **QUANTIZED),
    case("uint8 x[n,9]", f"y = {MS}QLinearSoftmax<opset=13>(x, s, z, t, u)", s=S, z=U, t=np.float32(1 / 256), u=np.uint8(0)),
    case("uint8 x[n,3], uint8 v[3]", "c = Greater(x, v)", f"y = {MS}QLinearWhere(c, x, s, z, v, t, u, t, z)", **QUANTIZED),
    case("float x[2,n,8], float v[2,n,8]", f'y, "", "", y1 = {MS}SkipLayerNormalization(x, v, g, b, c)', g=w(8), b=w(8), c=w(8)),
    case("float x[2,n,8], float v[1,n,8]", f"y = {MS}SkipSimplifiedLayerNormalization(x, v, g, c)", g=w(8), c=w(8)),
    case("int32 x[2,n], int32 v[2,n]", f"y, y1 = {MS}EmbedLayerNormalization(x, v, k, p, t, g, b)", k=w(4, 8), p=w(9, 8), t=w(4, 8), g=w(8), b=w(8)),
    case("int32 x[2,n], int32 v[2,n]", f'y, y1 = {MS}QEmbedLayerNormalization(x, v, k, p, e, g, b, "", s, t, s, t, s, z, u, u, z, z)', k=codes(np.uint8, 4, 8), p=codes(np.uint8, 9, 8), e=codes(np.uint8, 4, 8), g=codes(np.uint8, 8), b=codes(np.uint8, 8), **QUANTIZED),
    case("uint8 x[2,n,8]", f"y = {MS}QAttention<num_heads=2>(x, k, b, s, t, m, z, v)", k=codes(np.int8, 8, 24), b=w(24), s=S, t=np.float32(0.002), m=np.array([1, 1], np.int32), z=U, v=I8),
    case("uint8 x[2,n,8]", f'y = {MS}QAttention<num_heads=2, unidirectional=1>(x, k, b, s, t, "", z)', k=codes(np.int8, 8, 24), b=w(24), s=S, t=abs(w(24)) / 200, z=U),
    case("float x[n,8]", f"y = {MS}BiasGelu(x, b)", f"y1 = {MS}QuickGelu(x)", f"y2 = {MS}Gelu(x)", f"y3 = {MS}FastGelu(x, b)", b=w(8)),
    case("float x[4,2,n], float v[2,5,4]", f"y = {MS}FusedMatMul<alpha=0.3, transA=1, transBatchA=1, transB=1>(x, v)"),
    case("float x[n,4]", f'y = {MS}FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(x, k, b)', k=w(4, 3), b=w(3)),
    case("float x[1,2,n+2,4]", f'y = {MS}FusedConv<activation="Clip", activation_params=[0.0, 0.5]>(x, k, b)', k=w(3, 2, 3, 3), b=w(3)),
    case("int32 x[2,3*n]", 'y = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=1, ngram_counts=[0,2], ngram_indexes=[2,0,3,1], pool_int64s=[1,3,0,1,2,2], weights=[0.5,1.5,2.0,3.0]>(x)'),
]

REFUSED = [
    ("float x[2,3]", "y = Softmax<axis=2>(x)", "axis 2 is out of range"),
    ("float x[2,3]", "y = Transpose<perm=[0,0]>(x)", "axis 0 twice"),
    ("float x[2,3]", "y = Gemm(x, x)", "inner sizes must match"),
    ("float x[2,3]", "y, y1 = Split<axis=1, num_outputs=3>(x)", "num_outputs is 3"),
    ("float x[1,1,3]", "y = MaxPool<kernel_shape=[4]>(x)", "larger than the padded input"),
    ("float x[2,3]", 'y = Einsum<equation="ii->i">(x)', "second size"),
    ("float x[2,3]", "y = ArgMax<keepdims=2>(x)", "must be 0 or 1"),
    ("float x[1,1,1]", "s = Constant<value_ints=[1,8193,8193]>() r = Expand(x, s) t = Constant<value_ints=[1,8193,1]>() k = Expand(x, t) y = RNN(x, k, r)", "the limit is 8192"),
    ("float x[2,3]", "y = Relu<slope=2>(x)", "slope"),
    ("float x[1,9], int64 i[9,2]", "y = GatherND(x, i)", "out of range"),
    ("float x[2,3]", "v = Cast<to=17>(x) y = Add(v, v)", "not defined on float8_e4m3fn"),
]
# fmt: on


def ports(inputs: str) -> list[tuple[str, str, list[str]]]:
    """The type, name and size formulas of each input."""
    return [(kind, name, sizes.split(",")) for kind, name, sizes in re.findall(r"(\w+) (\w+)\[(.*?)\]", inputs)]


def build(inputs: str, nodes: tuple[str, ...], opset: int, weights: dict[str, Any]) -> onnx.ModelProto:
    declared = [f"{kind}[{','.join('?' * len(sizes))}] {name}" for kind, name, sizes in ports(inputs)]
    built = model(f"({', '.join(declared)}) => (float y)", *nodes, opset=opset, **weights)
    names = [name for node in built.graph.node for name in node.output if name.startswith("y")]
    built.graph.ClearField("output")
    built.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return built


def feed(inputs: str, n: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Floats are normal, uint8s fill their range, and other integers are small enough to be indices."""
    values = {}
    for kind, name, sizes in ports(inputs):
        shape = [eval(size, {"n": n}) for size in sizes]
        most = {"uint8": 256, "bool": 2}.get(kind, 4)
        values[name] = normal(random, F32, *shape) if kind == "float" else random.integers(0, most, shape).astype(kind)
    return values


@pytest.mark.grid
@pytest.mark.parametrize(("inputs", "nodes", "opset", "atol", "weights"), CASES)
def test_agrees_with_onnxruntime(
    backend: Backend,
    random: np.random.Generator,
    inputs: str,
    nodes: tuple[str, ...],
    opset: int,
    atol: float,
    weights: dict[str, Any],
) -> None:
    built = build(inputs, nodes, opset, weights)
    ours, theirs = backend.open(built), oracle(built)
    for n in SIZES:
        values = feed(inputs, n, random)
        for got, want in zip(ours.run(None, values), theirs.run(None, values), strict=True):
            assert_close(got, want, rtol=1e-5, atol=atol)


@pytest.mark.parametrize(("inputs", "node", "message"), REFUSED)
def test_a_refusal_names_its_cause(
    backend: Backend, random: np.random.Generator, inputs: str, node: str, message: str
) -> None:
    with pytest.raises(sardonyx.Error, match=message):
        backend.open(build(inputs, (node,), 22, {})).run(None, feed(inputs, 1, random))


@pytest.mark.grid
@pytest.mark.parametrize("length", [7, 200, 101, 2 * 67, 8192])
def test_fourier_transforms_agree_with_numpy(backend: Backend, random: np.random.Generator, length: int) -> None:
    x = normal(random, F32, 2, length, 2)
    (y,) = backend.open(build("float x[b,n,2]", ("y = DFT(x)",), 22, {})).run(None, {"x": x})
    want = np.fft.fft(x.astype(np.float64) @ [1, 1j])
    assert_close(y, np.stack([want.real, want.imag], -1).astype(F32), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("length", [16, 20, 400])
def test_the_real_bins_of_a_real_signal(backend: Backend, random: np.random.Generator, length: int) -> None:
    x = normal(random, F32, 9, length, 1)
    (y,) = backend.open(build("float x[b,n,1]", ("y = DFT(x)",), 22, {})).run(None, {"x": x})
    real, imaginary = y[:, :: length // 2].T
    assert np.all(imaginary == 0 if length == 16 else (imaginary > 0) & (imaginary < 1e-16 * abs(real)))


@pytest.mark.grid
@pytest.mark.parametrize("shape", [(4, 70_001), (200, 701)], ids=str)
@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("dtype", [F32, np.dtype(np.int32)], ids=str)
def test_top_k_of_long_rows(
    backend: Backend, random: np.random.Generator, dtype: np.dtype, largest: int, shape: tuple[int, int]
) -> None:
    x = random.integers(-3000, 3000, shape).astype(dtype)
    x[1] = 5
    if dtype == F32:
        x[2, ::2], x[3], x[3, [300, -1]] = np.nan, np.nan, np.inf
    node = f"y, y1 = TopK<largest={largest}>(x, k)"
    values, places = backend.open(build(f"{spell(dtype)} x[b,n]", (node,), 22, {"k": ints(40)})).run(None, {"x": x})
    keys = np.nan_to_num(x.astype(np.float64), nan=2e9, posinf=1e9)
    want = np.argsort(-keys if largest else keys, kind="stable")[:, :40]
    assert_close(places, want)
    assert_close(values, np.take_along_axis(x, want, 1))


def test_the_position_of_an_extreme_follows_numpy(backend: Backend) -> None:
    x = np.array([[-0.0, 0, -0.0], [-np.inf] * 3, [np.inf, -np.nan, np.nan], [-2, -1e-45, -3], [1, -1, 1]], F32)
    nodes = [f"y{op}{last} = Arg{op}<axis=1, select_last_index={last}>(x)" for op in ("Max", "Min") for last in (0, 1)]
    got = backend.open(build("float x[b,n]", tuple(nodes), 22, {})).run(None, {"x": x})
    want = [x.argmax(1), 2 - x[:, ::-1].argmax(1), x.argmin(1), 2 - x[:, ::-1].argmin(1)]
    assert_close(np.array(got)[..., 0], np.array(want))


# ONNX Runtime has these only on the GPU, so each is compared with the same formula in standard operators.
NHWC = "c = Transpose<perm=[0,3,1,2]>(x)"
GROUPS = "g = GroupNormalization<num_groups=2>(c, k, b)"
BACK = "y = Transpose<perm=[0,2,3,1]>(a)"
SPELLED_OUT = {
    "BiasAdd(x, b, x)": "a = Add(x, b) y = Add(a, x)",
    "BiasSplitGelu(x, b)": "a = Add(x, b) l, r = Split<axis=-1, num_outputs=2>(a) g = Gelu(r) y = Mul(l, g)",
    "GemmFastGelu(x, m, b)": 'p = MatMul(x, m) a = Add(p, b) y = Gelu<approximate="tanh">(a)',
    "GroupNorm<groups=2, activation=1>(x, k, b)": f"{NHWC} {GROUPS} s = Sigmoid(g) a = Mul(g, s) {BACK}",
    "SkipGroupNorm<groups=2, activation=0>(x, k, b, x, k)": (
        f"d = Add(x, x) e = Add(d, k) c = Transpose<perm=[0,3,1,2]>(e) {GROUPS} a = Identity(g) {BACK}"
    ),
    "NhwcConv<pads=[1,0,1,0]>(x, f, b)": (
        f"{NHWC} t = Transpose<perm=[0,3,1,2]>(f) a = Conv<pads=[1,0,1,0]>(c, t, b) {BACK}"
    ),
}


@pytest.mark.grid
@pytest.mark.parametrize("fused", SPELLED_OUT)
def test_a_fused_operator_agrees_with_its_formula(backend: Backend, random: np.random.Generator, fused: str) -> None:
    inputs, weights = "float x[2,n,3,4]", {"k": w(4), "b": w(4), "m": w(4, 4), "f": w(4, 3, 2, 4)}
    values = feed(inputs, 5, random)
    (got,) = backend.open(build(inputs, (f"y = {MS}{fused}",), 22, weights)).run(None, values)
    formula = build(inputs, (SPELLED_OUT[fused],), 22, weights)
    assert_close(got, oracle(formula).run(None, values)[0], rtol=1e-5, atol=2e-5)
