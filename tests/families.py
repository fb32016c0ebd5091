"""One small model for each family of kernels. As a program, runs those whose names match its argument, or all."""

import re
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from harness import F16, F32, Backend, model, spell

MS = "com.microsoft."


def ones(dtype: Any, *shape: int) -> np.ndarray:
    return np.ones(shape, dtype)


@dataclass(frozen=True)
class Case:
    """Nodes that make `y`. Values don't matter to a sanitizer unless they are indices, so most are ones."""

    nodes: str
    feeds: dict[str, np.ndarray]
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    tf32: bool = False
    free: bool = False  # Whether the feeds' last sizes may vary.

    def model(self) -> onnx.ModelProto:
        inputs = ", ".join(f"{spell(x.dtype)}{list(x.shape) or ''} {name}" for name, x in self.feeds.items())
        outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d?\b", self.nodes)))
        made = model(f"({inputs}) => ({outputs})", self.nodes, opset=24, **self.weights)
        for port in made.graph.input if self.free else ():
            size = port.type.tensor_type.shape.dim[-1]
            size.dim_param = f"size{size.dim_value}"
        made.opset_import.add(domain="ai.sardonyx", version=1)
        return made


def product(dtype: Any, m: int, n: int, k: int, tf32: bool = False) -> Case:
    weights = {"w": ones(dtype, k, n), "b": ones(dtype, n)}
    return Case("p = Gemm(x, w, b) y = Tanh(p)", {"x": ones(dtype, m, k)}, weights, tf32)


def quantized_product(m: int, n: int, k: int) -> Case:
    weights = {"w": ones(np.uint8, n, k // 32, 16), "s": ones(F16, n, k // 32)}
    return Case(
        f"y = {MS}MatMulNBits<K={k}, N={n}, bits=4, block_size=32>(x, w, s)", {"x": ones(F16, 1, m, k)}, weights
    )


def conv(dtype: Any, x: tuple[int, ...], w: tuple[int, ...], more: str = "", tf32: bool = False) -> Case:
    nodes = f"c = Conv<pads={[w[-1] // 2] * 4}{more}>(x, w) y = Relu(c)"
    return Case(nodes, {"x": ones(dtype, *x)}, {"w": ones(dtype, *w)}, tf32)


def attention(dtype: Any, heads: int, queries: int, keys: int, size: int, causal: int = 0, bias: bool = False) -> Case:
    feeds = {"q": ones(dtype, 1, heads, queries, size)} | {name: ones(dtype, 1, heads, keys, size) for name in "kv"}
    feeds |= {"bias": ones(dtype, queries, keys)} if bias else {}
    return Case(f"y = Attention<is_causal={causal}>({', '.join(feeds)})", feeds)


def cached_attention(new: int, length: int, capacity: int, batch: int = 1) -> Case:
    feeds = {"q": ones(F16, batch, new, 256), "k": ones(F16, batch, new, 128), "v": ones(F16, batch, new, 128)}
    feeds |= {name: ones(F16, batch, 2, capacity, 64) for name in ("keys", "values")}
    feeds["last"] = np.full(batch, length - 1, np.int32)
    weights = {"total": np.array(capacity, np.int32), "cos": ones(F16, capacity, 32), "sin": ones(F16, capacity, 32)}
    operator = f"{MS}GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>"
    return Case(f"y, y1, y2 = {operator}({', '.join(feeds | weights)})", feeds, weights)


def linear_attention(length: int) -> Case:
    feeds = {name: ones(F16, 1, length, 128) / 16 for name in "qkv"}
    feeds |= {"s": ones(F16, 1, 2, 64, 64), "g": -ones(F16, 1, length, 2), "b": ones(F16, 1, length, 2)}
    operator = f'{MS}LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="gated_delta">'
    return Case(f"y, y1 = {operator}(q, k, v, s, g, b)", feeds)


def cell(operator: str, gates: int, hidden: int, batch: int = 2, tf32: bool = False) -> Case:
    weights = {"w": ones(F32, 1, gates * hidden, 3), "r": ones(F32, 1, gates * hidden, hidden)}
    return Case(f"y = {operator}<hidden_size={hidden}>(x, w, r)", {"x": ones(F32, 3, batch, 3)}, weights, tf32=tf32)


def along_rows(nodes: str, rows: int, length: int, **weights: np.ndarray) -> Case:
    return Case(nodes, {"x": np.arange(rows * length, dtype=F32).reshape(rows, length) % 97}, weights)


def scatter(reduction: str) -> Case:
    feeds = {"x": ones(F32, 40, 5), "i": np.arange(300).reshape(300, 1) % 37, "v": ones(F32, 300, 5)}
    return Case(f'y = ScatterND<reduction="{reduction}">(x, i, v)', feeds)


CASES = {
    "map": along_rows("y = Tanh(x)", 7, 301),
    "transpose": along_rows("y = Transpose(x)", 520, 1032),
    "rows": along_rows("y = Softmax(x)", 7, 1301),
    "long rows": along_rows("y = Softmax(x)", 2, 70_001),
    "product of one row": product(F32, 1, 37, 304),
    "product by the library": product(F16, 9, 7, 13),
    "product of small varying sizes": Case(
        "y = MatMul(a, b)", {"a": ones(F32, 2, 19, 131), "b": ones(F32, 2, 131, 21)}, free=True
    ),
    "product by warps": product(F16, 130, 200, 136),
    "product by warps, tf32": product(F32, 130, 200, 136, tf32=True),
    "product by warps, float32": product(F32, 130, 200, 136),
    "product by warpgroups, deep": product(F16, 70, 96, 2056),
    "product by warpgroups, many tiles": product(F16, 2100, 1040, 72),
    "product by warpgroups, tf32": product(F32, 300, 1152, 384, tf32=True),
    "product by warpgroups, float32": product(F32, 300, 1152, 384),
    "integer product": Case("y = MatMulInteger(x, w)", {"x": ones(np.uint8, 70, 144)}, {"w": ones(np.int8, 144, 72)}),
    "dynamic quantization": Case(
        "q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) f = Cast<to = 1>(p) "
        "y, y1, y2 = DynamicQuantizeLinear(f)",
        {"x": ones(F32, 71, 145)},
        {"w": ones(np.int8, 145, 72)},
    ),
    "norm over pixels": Case(
        "c = Conv(x, w) y = InstanceNormalization(c, v, v)",
        {"x": ones(F16, 2, 8, 33, 21)},
        {"w": ones(F16, 72, 8, 1, 1), "v": ones(F16, 72)},
    ),
    "norm over many pixels": Case(
        "c = Conv(x, w) y = InstanceNormalization(c, v, v)",
        {"x": ones(F16, 1, 8, 133, 121)},
        {"w": ones(F16, 72, 8, 1, 1), "v": ones(F16, 72)},
    ),
    "convolution by patches": conv(F16, (9, 24, 61, 67), (40, 24, 3, 3)),
    "convolution": conv(F16, (1, 64, 13, 11), (72, 64, 3, 3)),
    "convolution, tf32": conv(F32, (1, 32, 13, 11), (40, 32, 3, 3), tf32=True),
    "convolution, many pixels": conv(F16, (4, 64, 61, 67), (64, 64, 3, 3)),
    "convolution, odd channels": conv(F32, (1, 13, 6, 6), (7, 13, 3, 3)),
    "convolution, stem": conv(F16, (1, 3, 61, 67), (64, 3, 7, 7), ", strides=[2, 2]"),
    "convolution, groups": conv(F16, (2, 24, 9, 8), (24, 2, 5, 5), ", group=12"),
    "convolution, depthwise": conv(F16, (2, 24, 9, 8), (24, 1, 5, 5), ", group=24"),
    "attention by warps": attention(F32, 2, 13, 70, 32),
    "attention by warps, split keys": attention(F16, 2, 3, 1100, 32),
    "attention by warpgroups": attention(F16, 34, 197, 197, 64),
    "attention by warpgroups, causal": attention(F16, 34, 197, 197, 128, causal=1),
    "attention by warps, tiled bias": attention(F32, 2, 13, 70, 32, bias=True),
    "attention by warpgroups, tiled bias": attention(F16, 34, 197, 197, 64, bias=True),
    "attention by warpgroups, float32": attention(F32, 34, 197, 197, 40, bias=True),
    "attention by warpgroups, tf32": replace(attention(F32, 34, 197, 197, 80, causal=1), tf32=True),
    "step": cached_attention(1, 19, 40),
    "step, long cache": cached_attention(1, 2100, 2200),
    "step, a batch": cached_attention(1, 19, 40, 20),
    "step, a large batch": cached_attention(1, 19, 40, 70),
    "append": cached_attention(6, 20, 24),
    "projection of one row": product(F16, 1, 72, 576),
    "projection of one row, 4 bits": quantized_product(1, 70, 2112),
    "projection by warps": quantized_product(19, 72, 576),
    "projection by warpgroups": quantized_product(40, 16384, 256),
    "projection by warpgroups, deep": quantized_product(7, 200, 2048),
    "projection by warpgroups, many tiles": quantized_product(300, 9004, 256),
    "recurrence": linear_attention(1),
    "recurrence in chunks": linear_attention(70),
    "cell": cell("GRU", 3, 5),
    "cell across a cluster": cell("LSTM", 4, 256),
    "cell on tensor cores": cell("LSTM", 4, 128, batch=133, tf32=True),
    "cell in tiles": cell("GRU", 3, 1030, batch=70),
    "cell in tiles, tf32": cell("LSTM", 4, 1030, batch=70, tf32=True),
    "cell across the GPU": cell("LSTM", 4, 300),
    "scan": along_rows("y = CumSum(x, axis)", 7, 301, axis=np.array(1)),
    "scan of long rows": along_rows("y = CumSum(x, axis)", 2, 70_001, axis=np.array(1)),
    "scan of columns": along_rows("y = CumSum(x, axis)", 4500, 37, axis=np.array(0)),
    "transpose of odd sizes": along_rows("y = Transpose(x)", 521, 131),
    "columns": along_rows("y = Softmax<axis=0>(x)", 70, 301),
    "patch": along_rows("y = Tile(x, times)", 1031, 1021, times=np.array([5, 1])),
    "sort": along_rows("y, y1 = TopK(x, k)", 3, 301, k=np.array([301])),
    "sort of long rows": along_rows("y, y1 = TopK(x, k)", 1, 9001, k=np.array([9001])),
    "leaders": along_rows("y, y1 = TopK(x, k)", 3, 1001, k=np.array([40])),
    "top of long rows": along_rows("y, y1 = TopK(x, k)", 4, 40_001, k=np.array([40])),
    "scatter": scatter("none"),
    "scatter with products": scatter("mul"),
    "scatter in tallies": along_rows(
        'y = ScatterElements<reduction="add">(x, i, x)', 41, 7, i=np.arange(287).reshape(41, 7) % 29
    ),
    "regions": Case(
        "y = RoiAlign<output_height=2, output_width=3>(x, r, i)",
        {"x": ones(F32, 1, 8, 9, 11), "r": np.array([[0, 0, 11, 9], [2, 3, 4, 5]], F32)},
        {"i": np.array([0, 0])},
    ),
    "scatter in lines": along_rows(
        "y = ScatterElements<axis=1>(x, i, x)", 7, 301, i=np.arange(2107).reshape(7, 301) % 29
    ),
    "choice": along_rows("y = ai.sardonyx.ChooseToken(x, settings)", 1, 9001, settings=np.array([2, 50, 0.9, 1], F32)),
    "suppression": Case(
        "y = NonMaxSuppression(b, s, k)", {"b": ones(F32, 1, 70, 4), "s": ones(F32, 1, 2, 70)}, {"k": np.array([50])}
    ),
    "compact": along_rows("y = NonZero(x)", 3, 9001),
}

if __name__ == "__main__":
    for name, case in CASES.items():
        if re.search("".join(sys.argv[1:]), name):
            Backend("gpu").open(case.model(), use_tf32=int(case.tf32)).run(None, case.feeds)
            print("ran", name, flush=True)
