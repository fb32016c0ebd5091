"""What a long-lived process needs: a memory limit, memory that comes back, many sessions at once, and forks."""

import ctypes
import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_all, assert_close, model, normal

pytestmark = pytest.mark.usefixtures("pooled_buffers")
with_cuda = pytest.mark.on("emulator", "gpu")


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


@with_cuda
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


SEGMENTS = model(
    "(float[n, 8] x, int64 trips) => (float[?, ?] y, float[?, n, 8] steps, seq(float[n, 8]) list)",
    "none = SequenceEmpty()",
    """last, list, steps = Loop(trips, , x, none) <body = trip (int64 i, bool c, float[n, 8] a, seq(float[n, 8]) s)
        => (bool c, float[n, 8] b, seq(float[n, 8]) t, float[n, 8] step) {
            b = Add(a, x)
            t = SequenceInsert(s, b)
            step = Neg(b)
        }>""",
    "found = NonZero(last)",
    "y = Cast<to=1>(found)",
)


@pytest.mark.on("emulator")
def test_a_failure_at_any_call_of_the_driver_spoils_nothing(backend: Backend) -> None:
    """The sizes change, so that plans are compiled ahead, memory is set aside, and graphs are built and amended."""
    fail_call = ctypes.CDLL("libcuda.so.1").emulator_fail_call
    fail_call.argtypes, fail_call.restype = [ctypes.c_uint64], ctypes.c_bool

    def serve(session: sardonyx.InferenceSession) -> None:
        for rows in (2, 600, 600, 601):
            x = np.arange(rows * 8, dtype=F32).reshape(rows, 8) % 3
            y, steps, tensors = session.run(None, {"x": x, "trips": np.array(2)})
            assert_all([y, steps, *tensors], np.array(x.nonzero(), F32), np.array([-2 * x, -3 * x]), 2 * x, 3 * x)

    before, errors = emulated_bytes(), 0
    for nth in itertools.count(1):
        session = backend.open(SEGMENTS)
        fail_call(nth)
        try:
            serve(session)
        except (sardonyx.DeviceError, MemoryError):
            errors += 1
        is_past_the_last = fail_call(0)
        serve(session)
        del session
        if is_past_the_last:
            break
    assert errors > 50 and emulated_bytes() == before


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


@with_cuda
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


@pytest.mark.on("cpu")
def test_forked_children_run_on_the_cpu(tmp_path: Path) -> None:
    onnx.save(running_sums(), tmp_path / "model.onnx")
    program = """
import os, numpy, signal, sardonyx
session = sardonyx.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
for generation in range(3):
    signal.alarm(100)
    print(session.run(None, dict(x=numpy.ones((90000, 8), "float32")))[0].sum() == 90000 * 28, flush=True)
    if generation == 2 or os.fork() and os.wait():
        break
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split() == ["True"] * 3


@pytest.mark.on("gpu")
def test_processes_share_a_kernel_cache_even_on_a_full_disk(tmp_path: Path) -> None:
    """A limit on the size of files makes a write fail half way. The emulator's compiler can't work under one."""
    onnx.save(running_sums(), tmp_path / "model.onnx")
    program = """
import numpy, resource, sys, sardonyx
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
session = sardonyx.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
assert session.run(None, dict(x=numpy.ones((9, 8), "float32")))[0].sum() == 9 * 28
"""
    environment = os.environ | {"SARDONYX_CACHE_DIR": str(tmp_path)}

    def entries_after(*limits: int) -> int:
        commands = ([sys.executable, "-c", program, str(limit)] for limit in limits)
        children = [subprocess.Popen(command, cwd=tmp_path, env=environment) for command in commands]
        assert [child.wait() for child in children] == [0] * len(limits)
        return len(list((tmp_path / "kernels").iterdir()))

    assert entries_after(100) == 0
    assert 0 < entries_after(1 << 30, 100, 1 << 30) == entries_after(100)
