"""The edge cases under cases/."""

from pathlib import Path

import pytest

import sardonyx
from edge_cases import assert_answers, assert_names_the_cause, each_case
from harness import Backend


@each_case("valid")
def test_valid(backend: Backend, case: Path) -> None:
    assert_answers(case, backend.open(case / "model.onnx"))


@each_case("broken")
def test_broken(backend: Backend, case: Path) -> None:
    with pytest.raises((sardonyx.Error, OSError)) as refusal:
        backend.open(case / "model.onnx")
    assert_names_the_cause(case, str(refusal.value))
