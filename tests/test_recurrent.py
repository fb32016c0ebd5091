"""Recurrent layers with many sequences or many units, which each kind of GPU kernel shares out in its own way."""

import numpy as np
import onnx
import pytest

from harness import F16, F32, Backend, assert_all, assert_close, model, normal, oracle, spell

STEPS, FEATURES = 4, 3
LAYERS = {"LSTM": (4, 2), "GRU": (3, 1), "RNN": (1, 1)}
SIZES = [(37, 300), (128, 133), (256, 17), (256, 61), (500, 9), (601, 3), (130, 1100), (650, 70)]
PRECISIONS = {"float32": (F32, 0, 2e-5), "tf32": (F32, 1, 5e-3), "float16": (F16, 0, 5e-3)}


def layer(operator: str, hidden: int, dtype: np.dtype, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """Both directions, over sequences with their own lengths and initial states."""
    kind, outputs = spell(dtype), ["y", "h1", "c1"][: 1 + LAYERS[operator][1]]
    inputs = f"{kind}[n, b, {FEATURES}] x, int32[b] l, {kind}[2, b, {hidden}] h"
    states = ", h" * LAYERS[operator][1]
    node = f'{", ".join(outputs)} = {operator}<hidden_size={hidden}, direction="bidirectional">(x, k, r, b, l{states})'
    made = model(f"({inputs}) => ()", node, opset=22, **{name: x.astype(dtype) for name, x in weights.items()})
    made.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    return made


@pytest.mark.grid
@pytest.mark.parametrize(("dtype", "use_tf32", "atol"), PRECISIONS.values(), ids=PRECISIONS)
@pytest.mark.parametrize(("hidden", "batch"), SIZES)
@pytest.mark.parametrize("operator", LAYERS)
def test_many_sequences(
    backend: Backend,
    random: np.random.Generator,
    operator: str,
    hidden: int,
    batch: int,
    dtype: np.dtype,
    use_tf32: int,
    atol: float,
) -> None:
    width = LAYERS[operator][0] * hidden
    weights = {
        "k": normal(random, dtype, 2, width, FEATURES, scale=0.5),
        "r": normal(random, dtype, 2, width, hidden, scale=hidden**-0.5),
        "b": normal(random, dtype, 2, 2 * width, scale=0.2),
    }
    session = backend.open(layer(operator, hidden, dtype, weights), use_tf32=use_tf32)
    reference = oracle(layer(operator, hidden, F32, weights))
    for sequences in batch, batch - 1:
        lengths = {"l": random.integers(1, STEPS + 1, sequences, np.int32)}
        x, h = normal(random, dtype, STEPS, sequences, FEATURES), normal(random, dtype, 2, sequences, hidden, scale=0.5)
        want = reference.run(None, {"x": x.astype(F32), "h": h.astype(F32)} | lengths)
        assert_all(session.run(None, {"x": x, "h": h} | lengths), *(y.astype(dtype) for y in want), atol=atol)


def test_a_long_sequence(backend: Backend) -> None:
    one = np.ones((1, 1, 1), F32)
    node = 'v, y = RNN<hidden_size=1, activations=["Relu"]>(x, k, r)'
    session = backend.open(model("(float[n, 1, 1] x) => (y)", node, opset=22, k=one, r=one))
    assert session.run(None, {"x": np.ones((10_000, 1, 1), F32)})[0].item() == 10_000


@pytest.mark.parametrize("hidden", [5, 100, 500])
def test_float64_follows_the_formula(backend: Backend, random: np.random.Generator, hidden: int) -> None:
    """A state passes unchanged through the steps after its sequence's end, even a NaN with every bit set."""
    x, k, r = (
        random.normal(size=(4, 3, 2)),
        random.normal(size=(1, hidden, 2)),
        random.normal(size=(1, hidden, hidden)) / hidden,
    )
    start, lengths = random.normal(size=(1, 3, hidden)), np.array([4, 2, 0], np.int32)
    start.view(np.int64)[0, 2] = -1
    node = f'v, y = RNN<hidden_size={hidden}, direction="reverse">(x, k, r, "", l, h)'
    session = backend.open(model("(double[n, b, 2] x) => (y)", node, opset=22, k=k, r=r, l=lengths, h=start))
    state = start[0]
    for step in reversed(range(4)):
        state = np.where((step < lengths)[:, None], np.tanh(x[step] @ k[0].T + state @ r[0].T), state)
    assert_close(session.run(None, {"x": x})[0], state[None], atol=1e-12)
