"""Chooses the back end of a test run, and the tests that belong to it."""

import ctypes
import os
import zlib
from pathlib import Path

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("harness", "edge_cases")

import sardonyx  # noqa: E402
from harness import CUDA, MINILM, Backend, download  # noqa: E402

BACKENDS = ("cpu", "emulator", "gpu")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", choices=BACKENDS, default="cpu", help="where models run (default: cpu)")
    parser.addoption("--minilm", type=Path, help="a folder with MiniLM's onnx/model.onnx and tokenizer.json")
    parser.addoption("--sample", type=int, default=1, metavar="N", help="run one in N of the cases marked `grid`")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "on(*backends): the test belongs to these back ends only")
    config.addinivalue_line("markers", "grid: one of many like cases, which --sample thins out")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    def wanted(item: pytest.Item) -> bool:
        sampled_out = zlib.crc32(item.name.encode()) % config.getoption("sample") != 0
        belongs = all(config.getoption("backend") in mark.args for mark in item.iter_markers("on"))
        return belongs and not (sampled_out and item.get_closest_marker("grid"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture(scope="session", autouse=True)
def backend(pytestconfig: pytest.Config) -> Backend:
    """Fails every test if the back end that was asked for is not the one that would run."""
    backend = Backend(pytestconfig.getoption("backend"))
    if backend.name != "cpu":
        if CUDA not in sardonyx.get_available_providers():
            pytest.fail(f"--backend {backend.name} needs CUDA; `sardonyx doctor` says what is missing", pytrace=False)
        emulated = hasattr(ctypes.CDLL("libcuda.so.1"), "emulator_take_counters")
        assert emulated == (backend.name == "emulator"), "scripts/test puts the emulator on LD_LIBRARY_PATH"
    return backend


@pytest.fixture
def random(request: pytest.FixtureRequest) -> np.random.Generator:
    """Seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(scope="session")
def minilm(pytestconfig: pytest.Config) -> Path:
    """The folder of the published all-MiniLM-L6-v2."""
    if folder := pytestconfig.getoption("minilm"):
        return folder
    download(MINILM, "onnx/model.onnx")
    return download(MINILM, "tokenizer.json").parent


@pytest.fixture
def pooled_buffers(monkeypatch: pytest.MonkeyPatch) -> None:
    """Isolated buffers, which the other tests on the emulator use, are allocated anew for each run."""
    monkeypatch.delenv("SARDONYX_ISOLATE_BUFFERS", raising=False)
