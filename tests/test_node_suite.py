"""ONNX's own node tests, with their own tolerances. node_suite_failures.txt lists those that do not pass yet."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from harness import Backend

LISTED = (Path(__file__).parent / "node_suite_failures.txt").read_text().splitlines()
FAILURES = [re.compile(line) for line in LISTED if line and not line.startswith("#")]


def each_node_test() -> pytest.MarkDecorator:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    listed = pytest.mark.xfail(reason="listed in node_suite_failures.txt")
    marks = [[listed] if any(pattern.fullmatch(case.name) for pattern in FAILURES) else [] for case in cases]
    params = [pytest.param(case, id=case.name, marks=mark) for case, mark in zip(cases, marks, strict=True)]
    return pytest.mark.parametrize("case", params)


def plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if value is None else np.asarray(value)


@pytest.mark.grid
@each_node_test()
def test_node(backend: Backend, case: Any) -> None:
    session = backend.open(case.model)
    names = [value.name for value in case.model.graph.input]
    for inputs, expected in case.data_sets:
        results = session.run(None, dict(zip(names, plain(list(inputs)), strict=False)))
        Runner.assert_similar_outputs(plain(list(expected)), results, case.rtol, case.atol)
