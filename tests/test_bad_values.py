"""Wild values in the inputs that choose addresses or sizes. The emulator fails a run that strays outside a buffer."""

import re
from collections.abc import Iterator

import numpy as np
import onnx
import pytest

import sardonyx
import test_operators
from harness import Backend, assert_all, model
from test_node_suite import CASES, is_listed, plain

Feeds = dict[str, np.ndarray]

STEERED = re.compile(
    "Gather|Scatter|OneHot|Compress|ReverseSequence|Unpool|Roi|GridSample|DeformConv|Suppression|Loss$|RotaryEmb|"
    "EmbedLayer|TopK|Slice|Pad|Reshape|Split$|Trilu|CumSum|TfIdf|Unique|Resize|RNN|GRU|LSTM|Div|Mod|BitShift"
)


def is_steered(source: onnx.ModelProto) -> bool:
    return bool(STEERED.search(source.graph.node[-1].op_type))


def spoiled(feeds: Feeds) -> Iterator[Feeds]:
    """Each input in turn gets each wild value, in its last two elements."""
    for name, array in feeds.items():
        if array.dtype.kind in "iu":
            limits = np.iinfo(array.dtype)
            values: list[float] = [0, 100, max(-1, limits.min), max(-100, limits.min), limits.min, limits.max]
        else:
            values = [np.nan, np.inf, -1e30] if array.dtype.kind == "f" else []
        for value in values:
            wild = array.copy()
            with np.errstate(over="ignore"):
                wild.reshape(-1)[-2:] = value
            yield feeds | {name: wild}


def outcome(session: sardonyx.InferenceSession, feeds: Feeds) -> list[tuple[int, ...]] | None:
    try:
        return [output.shape for output in session.run(None, feeds)]
    except (sardonyx.InvalidArgument, MemoryError):
        return None


def check(backend: Backend, source: onnx.ModelProto, feeds: Feeds) -> None:
    """Both back ends refuse the same runs, and no run leaves a trace in the next."""
    session, reference = backend.open(source), Backend("cpu").open(source)
    before = session.run(None, feeds)
    for wild in spoiled(feeds):
        assert outcome(session, wild) == outcome(reference, wild), wild
        assert_all(session.run(None, feeds), *before)


@pytest.mark.grid
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if is_steered(case.model) and "expanded" not in case.name and not is_listed(case)],
    ids=lambda case: case.name,
)
def test_node_tests(backend: Backend, case: onnx.backend.test.case.test_case.TestCase) -> None:
    assert case.model and case.data_sets
    names = [value.name for value in case.model.graph.input]
    check(backend, case.model, dict(zip(names, plain(list(case.data_sets[0][0])), strict=False)))


@pytest.mark.grid
@pytest.mark.parametrize(
    ("inputs", "nodes", "opset", "atol", "weights"), [case for case in test_operators.CASES if STEERED.search(case.id)]
)
def test_other_operators(
    backend: Backend, random: np.random.Generator, inputs: str, nodes: tuple, opset: int, atol: float, weights: dict
) -> None:
    check(backend, test_operators.build(inputs, nodes, opset, weights), test_operators.feed(inputs, 3, random))


def test_a_division_by_zero_gives_zero_and_an_impossible_shape_an_error(backend: Backend) -> None:
    signature = "(int64[n] a, int64[n] b, int64[2] shape) => (int64[?, ?] quotient, int64[n] rest)"
    session = backend.open(model(signature, "q = Div(a, b)", "quotient = Reshape(q, shape)", "rest = Mod(a, b)"))
    feeds = {"a": np.array([7, -(2**63), 7, 9]), "b": np.array([0, -1, 2, 0])}
    for _ in range(2):
        got = session.run(None, feeds | {"shape": np.array([2, 2])})
        assert_all(got, np.array([[0, -(2**63)], [3, 0]]), np.array([0, 0, 1, 0]))
        with pytest.raises(sardonyx.InvalidArgument, match=r"\[4\].*\[2, 3\]"):
            session.run(None, feeds | {"shape": np.array([2, 3])})
