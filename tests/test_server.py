"""What a long-lived process needs: a memory limit, memory that comes back, many sessions at once, and forks."""

import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_close, model, normal

pytestmark = [pytest.mark.on("emulator", "gpu"), pytest.mark.usefixtures("pooled_buffers")]


def running_sums(scale: float = 1) -> onnx.ModelProto:
    """Three launches, with a tensor of the input's size between each two."""
    nodes = ["a = Mul(x, scale)", "b = CumSum(a, axis)", "y = Sub(b, x)"]
    return model("(float[n, 8] x) => (float[n, 8] y)", *nodes, scale=np.full(8, scale, F32), axis=np.array(1))


def check(session: sardonyx.InferenceSession, rows: int) -> None:
    x = np.arange(rows * 8, dtype=F32).reshape(rows, 8) % 1000
    assert_close(session.run(None, {"x": x})[0], x.cumsum(1) - x)


def emulated_bytes() -> int:
    count = ctypes.CDLL("libcuda.so.1").emulator_allocated_bytes
    count.restype = ctypes.c_size_t
    gc.collect()
    return int(count())


def test_a_run_past_the_limit_names_the_sizes_and_spoils_nothing(backend: Backend) -> None:
    session = backend.open(running_sums(), gpu_mem_limit=4 << 20)
    for _ in range(3):
        check(session, 100)
        with pytest.raises(MemoryError, match=r"MiB .* gpu_mem_limit is 4\.0 MiB"):
            check(session, 1 << 16)
        check(session, 20_000)


@pytest.mark.on("emulator")
def test_memory_stays_flat_and_comes_back(backend: Backend, random: np.random.Generator) -> None:
    before = emulated_bytes()
    session = backend.open(running_sums())
    for rows in (400, *random.integers(2, 400, 20)):  # Memory is set aside once, when a plan's sizes first vary.
        check(session, int(rows))
    held = emulated_bytes()
    for rows in random.integers(2, 400, 500):
        check(session, int(rows))
    assert before < held == emulated_bytes()
    del session
    assert emulated_bytes() == before


def test_sessions_load_run_and_go_at_the_same_time(backend: Backend, random: np.random.Generator) -> None:
    inputs = [{"x": normal(random, F32, rows, 8)} for rows in (1, 7, 3000, 7, 7, 3000, 1, 1)]
    shared = backend.open(running_sums())

    def answers(scale: int) -> list[np.ndarray]:
        own = backend.open(running_sums(scale))
        return [session.run(None, feeds)[0] for feeds in inputs for session in (own, shared)]

    with ThreadPoolExecutor(16) as threads:
        together = list(threads.map(answers, range(32)))
    for scale, results in enumerate(together):
        for got, want in zip(results, answers(scale), strict=True):
            assert_close(got, want)


def test_a_forked_child_gets_an_error_and_keeps_earlier_results(tmp_path: Path) -> None:
    onnx.save(running_sums(), tmp_path / "model.onnx")
    program = """
import os, numpy, sardonyx
session = sardonyx.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
feeds = dict(x=numpy.ones((9000, 8), "float32"))
y = session.run(None, feeds)[0]
if os.fork() == 0:
    try:
        session.run(None, feeds)
    except sardonyx.Error as error:
        print("forked" in str(error), y.sum() == 9000 * 28)
else:
    print(os.wait()[1] == 0, (session.run(None, feeds)[0] == y).all())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True, timeout=120)
    assert printed.split() == ["True"] * 4
