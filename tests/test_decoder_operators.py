"""The operators that decoders are made of, one at a time, against ONNX Runtime on the CPU."""

from typing import Any

import numpy as np
import onnx
import pytest

import sardonyx
from harness import (
    BF16,
    F16,
    F32,
    Backend,
    assert_close,
    assert_near,
    bind,
    model,
    normal,
    oracle,
    spell,
    take_counters,
)

Feeds = dict[str, np.ndarray]
Random = np.random.Generator


def single(operator: str, outputs: int, feeds: dict[str, Any], weights: dict[str, Any]) -> onnx.ModelProto:
    """A model of one node, whose results have the type of its first float input."""
    ports = ", ".join(
        f"{spell(x.dtype)}[{','.join('?' * x.ndim)}] {name}".replace("[]", "") for name, x in feeds.items()
    )
    dtype = next(x.dtype for x in (feeds | weights).values() if "float" in x.dtype.name)
    names = [f"y{number}" for number in range(outputs)]
    results = ", ".join(f"{spell(dtype)}[] {name}" for name in names)
    return model(f"({ports}) => ({results})", f"{', '.join(names)} = {operator}", opset=24, **weights)


def compare(backend: Backend, operator: str, outputs: int, feeds: Feeds, weights: Feeds) -> list[tuple[Any, Any]]:
    """Our results, each with ONNX Runtime's for the same numbers in float32."""
    wide = [
        {name: x.astype(F32) if "float" in x.dtype.name else x for name, x in xs.items()} for xs in (feeds, weights)
    ]
    got = backend.open(single(operator, outputs, feeds, weights)).run(None, feeds)
    return list(zip(got, oracle(single(operator, outputs, *wide)).run(None, wide[0]), strict=True))


ATTENTIONS = [
    # attributes, heads, key heads, size, rotated pairs, new tokens, each entry's length afterwards, capacity, type
    ("", 4, 2, 64, 32, 1, [300, 1], 320, F16),
    ("", 2, 2, 256, 0, 1, [530], 540, F16),
    (", rotary_interleaved=1, softcap=1.5", 12, 1, 80, 24, 1, [19, 40], 40, BF16),
    (", local_window_size=37", 3, 1, 128, 16, 1, [2100], 2200, F16),
    ("", 2, 1, 192, 96, 1, [9], 9, F16),
    ("", 15, 3, 64, 32, 1, [1, 600, *range(20, 32)], 600, F16),
    ("", 18, 2, 80, 0, 1, [150, *range(1, 36)], 150, BF16),
    ("", 4, 2, 16, 8, 1, [7, 3], 8, F32),
    (", smooth_softmax=1", 4, 2, 16, 8, 1, [7], 8, F16),
    (", local_window_size=5", 4, 2, 32, 8, 6, [20], 24, F16),
    (", softcap=2.0, rotary_interleaved=1", 4, 4, 16, 8, 3, [9], 10, F32),
]


def attention_case(random: Random, case: tuple[Any, ...]) -> tuple[str, Feeds, Feeds]:
    attributes, heads, key_heads, size, pairs, new, lengths, capacity, dtype = case
    batch = len(lengths)
    feeds = {
        name: normal(random, dtype, batch, new, count * size)
        for name, count in zip("qkv", (heads, key_heads, key_heads), strict=True)
    }
    feeds |= {name: normal(random, dtype, batch, key_heads, capacity, size) for name in ("keys", "values")}
    feeds["last"] = np.array(lengths, np.int32) - 1
    angles = random.uniform(-3, 3, (capacity, pairs))
    weights = {"total": np.array(capacity, np.int32)}
    weights |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)} if pairs else {}
    attributes = f"num_heads={heads}, kv_num_heads={key_heads}, do_rotary={int(pairs > 0)}{attributes}"
    return f"com.microsoft.GroupQueryAttention<{attributes}>({', '.join(feeds | weights)})", feeds, weights


@pytest.mark.parametrize("case", ATTENTIONS, ids=lambda case: "-".join(map(str, case))[:50])
def test_group_query_attention(backend: Backend, random: Random, case: tuple[Any, ...]) -> None:
    operator, feeds, weights = attention_case(random, case)
    output, *caches = compare(backend, operator, 3, feeds, weights)
    assert_near(*output, 4)
    for got, want in caches:
        for entry, length in enumerate(feeds["last"] + 1):
            assert_near(got[entry, :, :length], want[entry, :, :length], 1)


@pytest.mark.parametrize(("new", "last"), [(1, 8), (1, -1), (3, 8), (3, -2)])
def test_a_token_outside_the_cache_is_an_error(backend: Backend, random: Random, new: int, last: int) -> None:
    operator, feeds, weights = attention_case(random, ("", 4, 2, 16, 0, new, [last + 1], 8, F16))
    with pytest.raises(sardonyx.Error, match=r"outside the cache|out of range"):
        backend.open(single(operator, 3, feeds, weights)).run(None, feeds)


PRODUCTS = [
    # rows, k, n, bits, block, zero points, type
    (1, 2112, 70, 4, 32, None, F16),
    (1, 160, 33, 4, 16, "packed", F16),
    (1, 384, 9, 4, 128, "packed", BF16),
    (1, 192, 40, 8, 64, "packed", F16),
    (1, 100, 7, 4, 32, "float", F16),
    (1, 64, 24, 2, 16, None, F32),
    (3, 576, 72, 4, 32, None, F16),
    (19, 160, 33, 4, 16, "packed", F16),
    (19, 192, 34, 4, 16, "packed", F16),
    (120, 640, 130, 4, 64, None, F16),
    (300, 640, 130, 4, 64, None, F16),
    (70, 384, 136, 4, 128, "packed", BF16),
    (9, 192, 40, 8, 64, None, F16),
    (5, 96, 8, 8, 32, "packed", F32),
]


# Only a GPU has the kernel that these get.
LARGE_PRODUCTS = [
    (600, 640, 8194, 4, 32, None, F16),
    (40, 1024, 16384, 4, 128, "packed", BF16),
    (300, 512, 8192, 8, 16, "packed", F16),
    (2, 256, 4, 4, 32, None, F16),
    (7, 2048, 200, 4, 32, "packed", F16),
    (33, 1152, 132, 4, 16, None, BF16),
    (64, 3072, 68, 8, 128, None, F16),
    (129, 1536, 2052, 4, 64, None, F16),
    (777, 768, 9004, 4, 32, None, F16),
]


@pytest.mark.parametrize(
    "case",
    [*PRODUCTS, *(pytest.param(case, marks=pytest.mark.on("gpu")) for case in LARGE_PRODUCTS)],
    ids=lambda case: "-".join(map(str, case)),
)
def test_matmul_n_bits(backend: Backend, random: Random, case: tuple[Any, ...]) -> None:
    rows, k, n, bits, block, zeros, dtype = case
    blocks = -(-k // block)
    weights = {"b": random.integers(0, 256, (n, blocks, block * bits // 8), np.uint8)}
    weights |= {"s": normal(random, dtype, n, blocks, scale=2.0**-bits), "bias": normal(random, dtype, n)}
    if zeros == "packed":
        weights["z"] = random.integers(0, 256, (n, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "float":
        weights["z"] = normal(random, dtype, n, blocks, scale=4)
    inputs = 'a, b, s, {}, "", bias'.format("z" if zeros else '""')
    operator = f"com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size={block}>({inputs})"
    assert_near(*compare(backend, operator, 1, {"a": normal(random, dtype, 1, rows, k)}, weights)[0], 2)


GATES = [
    # rows, k, n, bits
    (1, 256, 48, 16),
    (5, 72, 48, 16),
    (5, 256, 36, 4),
    (70, 64, 34, 4),
]
LARGE_GATES = [(8, 2048, 8208, 16), (100, 576, 1536, 16), (500, 520, 8208, 16), (2100, 256, 4096, 16)]
LARGE_GATES += [(3, 2048, 8196, 4), (50, 1024, 100, 8), (500, 512, 8196, 4)]


@pytest.mark.parametrize(
    ("rows", "k", "n", "bits"), [*GATES, *(pytest.param(*case, marks=pytest.mark.on("gpu")) for case in LARGE_GATES)]
)
def test_a_gated_pair_of_products(backend: Backend, random: Random, rows: int, k: int, n: int, bits: int) -> None:
    weights: Feeds = {}
    products = []
    for name in ("gate", "up"):
        if bits == 16:
            weights[name] = normal(random, F16, k, n, scale=k**-0.5)
            products.append(f"MatMul(x, {name})")
        else:
            weights[name] = random.integers(0, 256, (n, k // 32, 4 * bits), np.uint8)
            weights[f"{name}_scales"] = normal(random, F16, n, k // 32, scale=2.0 ** (2 - bits) * k**-0.5)
            products.append(
                f"com.microsoft.MatMulNBits<K={k}, N={n}, bits={bits}, block_size=32>(x, {name}, {name}_scales)"
            )
    nodes = "g = {} u = {} s = Sigmoid(g) a = Mul(g, s) y = Mul(a, u)".format(*products)
    x = normal(random, F16, 1, rows, k)
    wide = {name: w.astype(F32) if w.dtype == F16 else w for name, w in weights.items()}
    (want,) = oracle(model(f"(float[1,?,{k}] x) => (float[] y)", nodes, opset=23, **wide)).run(
        None, {"x": x.astype(F32)}
    )
    (got,) = backend.open(model(f"(float16[1,?,{k}] x) => (float16[] y)", nodes, opset=23, **weights)).run(
        None, {"x": x}
    )
    assert_near(got, want, 3)


@pytest.mark.parametrize(
    "norm", ["LayerNormalization(x, gain, shift)", "LayerNormalization(x, gain)", "RMSNormalization(x, gain)"]
)
def test_a_norm_before_a_product_of_one_row(backend: Backend, random: Random, norm: str) -> None:
    def graph(dtype: np.dtype) -> onnx.ModelProto:
        signature, typed = (
            f"({spell(dtype)}[1,1,2120] x) => ({spell(dtype)}[] y)",
            {k: w.astype(dtype) for k, w in weights.items()},
        )
        return model(signature, f"n = {norm} y = MatMul(n, w)", opset=23, **typed)

    weights = {name: normal(random, F16, 2120) for name in ("gain", "shift")} | {"w": normal(random, F16, 2120, 40)}
    x, session = normal(random, F16, 1, 1, 2120) + F16.type(30), backend.open(graph(F16))
    assert_near(session.run(None, {"x": x})[0], oracle(graph(F32)).run(None, {"x": x.astype(F32)})[0], 3)
    if backend.name == "emulator":
        fresh = backend.open(graph(F16))
        take_counters()
        fresh.run(None, {"x": x})
        assert take_counters("kernel_launches") == {"kernel_launches": 1}


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_gather_block_quantized(backend: Backend, random: Random, bits: int, has_zeros: bool) -> None:
    weights = {"data": random.integers(0, 256, (10, 48 * bits // 8), np.uint8), "s": normal(random, F16, 10, 3)}
    weights |= {"z": random.integers(0, 256, (10, -(-3 * bits // 8)), np.uint8)} if has_zeros else {}
    operator = f"com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(data, i, s{', z' * has_zeros})"
    got, want = compare(backend, operator, 1, {"i": np.array([[9, 0, -10], [-1, 3, 4]])}, weights)[0]
    assert_close(got, want.astype(F16))
    outside = {"i": np.array([[10, -11, 2**40]])}
    assert_close(backend.open(single(operator, 1, outside, weights)).run(None, outside)[0], np.zeros((1, 3, 48), F16))


RECURRENCES = [
    # rule, tokens, query heads, key heads, value heads, key size, value size, decays, type
    ("gated_delta", 1, 2, 2, 2, 128, 32, 1, F16),
    ("gated_delta", 37, 1, 1, 2, 128, 32, 1, F16),
    ("gated_delta", 150, 2, 2, 2, 64, 64, 1, BF16),
    ("gated", 33, 1, 1, 1, 64, 16, 1, F16),
    ("gated_delta", 15, 1, 1, 1, 128, 16, 1, F16),
    ("gated", 18, 4, 2, 2, 6, 19, 6, F32),
    ("delta", 3, 2, 2, 2, 72, 8, 1, F32),
    ("linear", 2, 1, 1, 1, 8, 8, 1, F16),
]


@pytest.mark.parametrize("case", RECURRENCES, ids=lambda case: "-".join(map(str, case)))
def test_linear_attention(backend: Backend, random: Random, case: tuple[Any, ...]) -> None:
    rule, length, query_heads, key_heads, heads, size, columns, decays, dtype = case
    feeds = {
        "q": normal(random, dtype, 2, length, query_heads * size),
        "k": normal(random, dtype, 2, length, key_heads * size, scale=size**-0.5),
        "v": normal(random, dtype, 2, length, heads * columns),
        "s": normal(random, dtype, 2, heads, size, columns),
        "g": (-(random.random((2, length, heads * decays)) ** 4)).astype(dtype),
        "b": random.random((2, length, heads)).astype(dtype),
    }
    inputs = {"gated_delta": ", g, b", "gated": ", g", "delta": ', "", b', "linear": ""}[rule]
    attributes = f'q_num_heads={query_heads}, kv_num_heads={heads}, update_rule="{rule}"'
    for got, want in compare(backend, f"com.microsoft.LinearAttention<{attributes}>(q, k, v, s{inputs})", 2, feeds, {}):
        assert_near(got, want, 3)


@pytest.mark.parametrize(("layout", "interleaved"), [(0, 1), (1, 0)])
def test_multimodal_rotary_embedding(backend: Backend, random: Random, layout: int, interleaved: int) -> None:
    feeds = {"x": normal(random, F32, 2, 3, 48), "places": random.integers(0, 9, (3, 2, 3))}
    attributes = f"num_heads=2, rotary_embedding_dim=16, mrope_section=[3, 3, 2], mrope_layout={layout}"
    operator = f"com.microsoft.MRotaryEmbedding<{attributes}, interleaved={interleaved}>(x, places, cos, sin)"
    assert_near(
        *compare(backend, operator, 1, feeds, {name: normal(random, F32, 9, 8) for name in ("cos", "sin")})[0], 1
    )


@pytest.mark.parametrize(("mode", "starts"), [("linear", [4, 0]), ("circular", [5, 13])])
def test_tensor_scatter_in_place(backend: Backend, random: Random, mode: str, starts: list[int]) -> None:
    feeds = {"cache": normal(random, F16, 2, 3, 6, 8), "new": normal(random, F16, 2, 3, 2, 8), "at": np.array(starts)}
    graph = single(f'TensorScatter<mode="{mode}">(cache, new, at)', 1, feeds, {})
    session, values = backend.open(graph), {name: backend.value(x) for name, x in feeds.items()}
    session.run_with_iobinding(bind(session, values, {"y0": values["cache"]}))
    assert_close(values["cache"].numpy(), oracle(graph).run(None, feeds)[0])
