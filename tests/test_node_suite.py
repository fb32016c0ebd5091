"""ONNX's own node tests, with their own tolerances. node_suite_failures.txt lists those that do not pass."""

import itertools
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import sardonyx
from harness import Backend
from mutation import mutate

LISTED = (Path(__file__).parent / "node_suite_failures.txt").read_text().splitlines()
FAILURES = [re.compile(line) for line in LISTED if line and not line.startswith("#")]
OUT_OF_SCOPE = re.compile(
    "test_(equal_)?(str(ing|normalizer)|regex|image_decoder|ai_onnx_ml|adagrad|adam|(nesterov_)?momentum)"
)

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES: list[Any] = sorted(collect_testcases(None), key=lambda case: case.name)


def is_listed(case: Any) -> bool:
    return any(pattern.fullmatch(case.name) for pattern in FAILURES)


def plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if value is None else np.asarray(value)


@pytest.mark.grid
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(backend: Backend, case: Any, request: pytest.FixtureRequest) -> None:
    if is_listed(case):
        # The GPU rounds differently, and so passes some that the CPU does not.
        listed = pytest.mark.xfail(reason="listed in node_suite_failures.txt", strict=backend.name == "cpu")
        request.applymarker(listed)
    session = backend.open(case.model)
    names = [value.name for value in case.model.graph.input]
    for inputs, expected in case.data_sets:
        results = session.run(None, dict(zip(names, plain(list(inputs)), strict=False)))
        Runner.assert_similar_outputs(plain(list(expected)), results, case.rtol, case.atol)


@pytest.mark.on("cpu")
def test_the_list_of_failures_stays_short() -> None:
    assert sum(not is_listed(case) for case in CASES) >= 1824


@pytest.mark.parametrize("case", [case for case in CASES if OUT_OF_SCOPE.match(case.name)], ids=lambda case: case.name)
def test_what_is_out_of_scope_is_refused_at_load(backend: Backend, case: Any) -> None:
    with pytest.raises(sardonyx.Unsupported, match=f"{case.model.graph.node[0].op_type}|string"):
        backend.open(case.model)


@pytest.mark.on("cpu")
def test_a_damaged_model_runs_or_is_refused_with_a_cause(backend: Backend) -> None:
    """A panic or an internal error is of no class that is caught here."""
    outcomes: Counter[str] = Counter()
    # Left out: loops, which a change may make endless, and strings.
    cases = [case for case in CASES if not re.search("loop|expanded|string|strnorm|regex|label_enc", case.name)]
    for case, seed in itertools.product(cases, range(3)):
        names = [value.name for value in case.model.graph.input]
        feed = dict(zip(names, plain(list(case.data_sets[0][0])), strict=False))
        model, feed = mutate(f"{case.name}{seed}", case.model, feed)
        try:
            backend.open(model).run(None, feed)
            outcomes["ran"] += 1
        except (sardonyx.InvalidModel, sardonyx.InvalidArgument, sardonyx.Unsupported, MemoryError):
            outcomes["refused"] += 1
    assert min(outcomes["ran"], outcomes["refused"]) > len(cases) / 2
