"""Reads and checks the edge cases under cases/."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest

from harness import assert_all

CASES = Path(__file__).parent / "cases"


def each_case(kind: str) -> pytest.MarkDecorator:
    folders = sorted(model.parent for model in (CASES / kind).glob("*/model.onnx"))
    assert folders
    return pytest.mark.parametrize("case", folders, ids=lambda folder: folder.name)


def read_tensors(folder: Path, kind: str) -> list[tuple[str, np.ndarray]]:
    count = len(list(folder.glob(f"{kind}_*.pb")))
    tensors = [onnx.load_tensor(folder / f"{kind}_{index}.pb") for index in range(count)]
    return [(tensor.name, onnx.numpy_helper.to_array(tensor)) for tensor in tensors]


def assert_answers(case: Path, session: Any) -> None:
    settings = json.loads((case / "data.json").read_text())
    data_sets = [case / f"test_data_set_{index}" for index in range(len(list(case.glob("test_data_set_*"))))]
    assert data_sets
    # Compared only after the last run: a later run must not overwrite an earlier run's results.
    runs = [session.run(None, dict(read_tensors(data, "input"))) for data in data_sets]
    for data, results in zip(data_sets, runs, strict=True):
        wanted = [tensor for _, tensor in read_tensors(data, "output")]
        assert_all(results, *wanted, rtol=settings["rtol"], atol=settings["atol"])


def assert_names_the_cause(case: Path, message: str) -> None:
    message = message.replace(str(case), "").lower()
    assert any(word in message for word in json.loads((case / "expect.json").read_text())["mentions_any"]), message
