"""Attention beyond ONNX's node tests: the operators of com.microsoft, and forms that exporters spell out."""

import numpy as np
import onnx
import pytest

from harness import F32, Backend, assert_close, kernels, model, normal, oracle, spell

BATCH, HEADS, SIZE, QUERIES, PAST = 2, 2, 8, 5, 3
WIDTH = HEADS * SIZE

Shape = tuple[int, ...]
Input = Shape | np.ndarray | None


def integers(*values: object) -> np.ndarray:
    return np.array(values, np.int32)


def padding(*shape: int) -> np.ndarray:
    """A mask that keeps each query's first key and about two in three of the others."""
    mask = np.arange(np.prod(shape)).reshape(shape) % 3 != 1
    mask[..., 0] = True
    return mask.astype(np.int32)


TOKENS, OTHERS = (BATCH, QUERIES, WIDTH), (BATCH, 7, WIDTH)
PROJECTED: list[Input] = [(BATCH, QUERIES, 3), (3, 3 * WIDTH), (3 * WIDTH,)]
CACHE = (BATCH, HEADS, PAST, SIZE)
POSITIONS = np.array([[4, 0, 1, 2, 9], [1, 2, 3, 4, 5]])

# An operator, its attributes beside num_heads, its inputs (a shape stands for noise) and how many outputs it has.
CASES: dict[str, tuple[str, str, list[Input], int]] = {
    "projected": ("Attention", "", PROJECTED, 1),
    "lengths": ("Attention", "scale = 0.2", [*PROJECTED, integers(5, 2)], 1),
    "ends_and_starts": ("Attention", "", [*PROJECTED, integers(5, 4, 1, 2)], 1),
    "key_mask": ("Attention", "mask_filter_value = -3.0", [*PROJECTED, padding(BATCH, QUERIES)], 1),
    "score_mask": ("Attention", "", [*PROJECTED, padding(BATCH, QUERIES, QUERIES)], 1),
    "wider_values": ("Attention", "qkv_hidden_sizes = [12, 12, 24]", PROJECTED, 1),
    "bias": ("Attention", "", [*PROJECTED, None, None, (1, HEADS, QUERIES, QUERIES)], 1),
    "past": ("Attention", "unidirectional = 1", [*PROJECTED, padding(BATCH, PAST + QUERIES), (2, *CACHE)], 2),
    "cross": ("MultiHeadAttention", "", [TOKENS, OTHERS, (BATCH, 7, 24), (2 * WIDTH + 24,), padding(BATCH, 7)], 1),
    "cross_lengths": ("MultiHeadAttention", "", [TOKENS, OTHERS, OTHERS, None, integers(3, 7)], 1),
    "cross_by_head": ("MultiHeadAttention", "", [TOKENS, CACHE, CACHE, (3 * WIDTH,)], 1),
    "self_bias": ("MultiHeadAttention", "", [*[TOKENS] * 3, None, None, (BATCH, 1, QUERIES, QUERIES)], 1),
    "self_past": ("MultiHeadAttention", "unidirectional = 1", [*[TOKENS] * 3, None, None, None, CACHE, CACHE], 3),
    "rotary": ("RotaryEmbedding", "", [TOKENS, POSITIONS, (10, 4), (10, 4)], 1),
    "rotary_offset": ("RotaryEmbedding", "interleaved = 1", [CACHE, np.array([6]), (10, 4), (10, 4)], 1),
    "rotary_partial": ("RotaryEmbedding", "rotary_embedding_dim = 4", [TOKENS, POSITIONS, (10, 2), (10, 2)], 1),
}


def one_node(operator: str, attributes: str, inputs: list[np.ndarray | None], outputs: int) -> onnx.ModelProto:
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    given = [f"{spell(x.dtype)}[{', '.join('?' * x.ndim)}] x{i}" for i, x in enumerate(inputs) if x is not None]
    results = [f"y{i}" for i in range(outputs)]
    attributes = ", ".join(filter(None, [f"num_heads = {HEADS}", attributes]))
    node = f"{', '.join(results)} = com.microsoft.{operator}<{attributes}>({', '.join(names)})"
    return model(f"({', '.join(given)}) => ({', '.join(f'float[] {y}' for y in results)})", node)


def feeds(inputs: list[np.ndarray | None]) -> dict[str, np.ndarray]:
    return {f"x{i}": x for i, x in enumerate(inputs) if x is not None}


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_onnxruntime(backend: Backend, random: np.random.Generator, case: str) -> None:
    operator, attributes, given, outputs = CASES[case]
    inputs = [normal(random, F32, *x) if isinstance(x, tuple) else x for x in given]
    graph = one_node(operator, attributes, inputs, outputs)
    expected = oracle(graph).run(None, feeds(inputs))
    for got, want in zip(backend.open(graph).run(None, feeds(inputs)), expected, strict=True):
        assert_close(got, want, atol=2e-5)


def test_packed_operands_are_the_separate_ones(backend: Backend, random: np.random.Generator) -> None:
    def run(*inputs: np.ndarray) -> np.ndarray:
        return backend.open(one_node("MultiHeadAttention", "", [*inputs], 1)).run(None, feeds([*inputs]))[0]

    packed = normal(random, F32, BATCH, QUERIES, HEADS, 3, SIZE)
    query, key, value = (packed[:, :, :, i].reshape(TOKENS) for i in range(3))
    assert_close(run(packed), run(query, key, value))
    assert_close(run(query, packed[:, :, :, 1:].copy()), run(query, key, value))


@pytest.mark.parametrize(
    ("operator", "shapes", "message"),
    [
        ("MultiHeadAttention", [TOKENS, OTHERS, TOKENS], "don't fit each other"),
        ("MultiHeadAttention", [(BATCH, QUERIES, 15), OTHERS, OTHERS], "not a multiple of 2"),
        ("MultiHeadAttention", [TOKENS, OTHERS, OTHERS, None, (5,)], "doesn't suit a batch of 2"),
        ("MultiHeadAttention", [TOKENS, OTHERS], "must be packed"),
        ("Attention", [TOKENS, (WIDTH, 20)], "don't split"),
    ],
)
def test_refuses_shapes_that_do_not_fit(
    backend: Backend, operator: str, shapes: list[Shape | None], message: str
) -> None:
    inputs = [None if shape is None else np.zeros(shape, F32) for shape in shapes]
    with pytest.raises(Exception, match=message):
        backend.open(one_node(operator, "", inputs, 1)).run(None, feeds(inputs))


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias(backend: Backend, random: np.random.Generator, both_ways: int) -> None:
    """ONNX Runtime has it only on the GPU, so this follows T5's formula."""
    table = normal(random, F32, HEADS, 32)
    bias = f"y = com.microsoft.RelativePositionBias<max_distance = 128, is_bidirectional = {both_ways}>(table, n, n)"
    session = backend.open(model("(int64 n) => (float[1, 2, n, n] y)", bias, table=table.reshape(32, HEADS)))
    for length in (1, 9, 150):
        ahead = np.arange(length) - np.arange(length)[:, None]
        distance, buckets = (abs(ahead), 16) if both_ways else (np.maximum(-ahead, 0), 32)
        exact = buckets // 2
        far = exact + (np.log2(np.maximum(distance / exact, 1)) / np.log2(128 / exact) * exact).astype(int)
        bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1)) + 16 * (ahead > 0) * both_ways
        assert_close(session.run(None, {"n": length})[0], table[None, :, bucket])


def test_attention_with_the_channels_first(backend: Backend, random: np.random.Generator) -> None:
    made = model(
        "(float[b, 2, 8, n] q, float[b, 2, 8, n] k, float[b, 2, 12, n] v) => (float[b, 2, 12, n] y)",
        "rows = Transpose<perm = [0, 1, 3, 2]>(q) scores = MatMul(rows, k) scaled = Mul(scores, scale)",
        "weights = Softmax(scaled) turned = Transpose<perm = [0, 1, 3, 2]>(weights) y = MatMul(v, turned)",
        scale=np.float32(0.3),
    )
    assert any(name.startswith("attention") for name in kernels(made, b=3, n=21))
    feeds = {name: normal(random, F32, 3, 2, size, 21) for name, size in zip("qkv", (8, 8, 12), strict=True)}
    assert_close(backend.open(made).run(None, feeds)[0], oracle(made).run(None, feeds)[0], atol=2e-5)
