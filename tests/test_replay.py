"""Repeated runs: right answers whichever buffers the caller hands over, and a steady state of one graph launch."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_close, bind, model, normal, oracle, take_counters

WIDTH = 64
WEIGHTS = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH)).astype(F32) / 8


def network() -> onnx.ModelProto:
    """Several launches, of which the first and the last read the caller's input."""
    nodes = ["a = MatMul(x, w0)", "b = Softmax(a)", "c = MatMul(b, w1)", "y = Add(c, x)"]
    return model(f"(float[n, {WIDTH}] x) => (float[n, {WIDTH}] y)", *nodes, w0=WEIGHTS[0], w1=WEIGHTS[1])


def check(y: np.ndarray, x: np.ndarray) -> None:
    odds = np.exp(x.astype(np.float64) @ WEIGHTS[0])
    assert_close(y, (odds / odds.sum(1, keepdims=True) @ WEIGHTS[1] + x).astype(F32), atol=1e-5)


@pytest.mark.parametrize("rows", [1, 12, 1100])
def test_rotated_buffers(backend: Backend, random: np.random.Generator, rows: int) -> None:
    session = backend.open(network())
    buffers = [backend.value(np.zeros((rows, WIDTH), F32)) for _ in range(3)]
    for step in range(9):
        x = normal(random, F32, rows, WIDTH)
        source, target, idle = (buffers[(step + turn) % 3] for turn in range(3))
        source.update_inplace(x)
        before = idle.numpy().copy()
        session.run_with_iobinding(bind(session, {"x": source}, {"y": target}))
        check(target.numpy(), x)
        assert_close(source.numpy(), x)
        assert_close(idle.numpy(), before)


def test_new_values_at_the_same_address(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(network())
    source, target = (backend.value(np.zeros((5, WIDTH), F32)) for _ in range(2))
    binding = bind(session, {"x": source}, {"y": target})
    for _ in range(6):
        x = normal(random, F32, 5, WIDTH)
        source.update_inplace(x)
        session.run_with_iobinding(binding)
        check(target.numpy(), x)


def test_output_bound_to_its_input(backend: Backend, random: np.random.Generator) -> None:
    """A transpose cannot be done in place, so the engine has to notice that the two buffers are one."""
    session = backend.open(model("(float[n, n] x) => (float[n, n] y)", "t = Transpose(x)", "y = Add(t, x)"))
    x = normal(random, F32, 70, 70)
    held, other = backend.value(x), backend.value(x)
    for target in (other, other, held, held, held, other, held):
        session.run_with_iobinding(bind(session, {"x": held}, {"y": target}))
        assert_close(target.numpy(), x + x.T)
        x = x + x.T if target is held else x


@pytest.mark.parametrize("is_last", [False, True])
def test_neighbouring_kernels_read_an_input_before_it_is_overwritten(
    backend: Backend, random: np.random.Generator, is_last: bool
) -> None:
    graph = model(
        "(float[n] x, float[n] w, float[k] v) => (float[n] y, float[m] z, float[k] u)",
        *sorted(["y = Neg(x)", "z = Concat<axis=0>(x, w)"], reverse=is_last),
        "u = Abs(v)",
    )
    x, w, v = (normal(random, F32, count) for count in (5000, 5000, 77))
    inputs = {"x": backend.value(x), "w": backend.value(w), "v": backend.value(v)}
    outputs = {"y": inputs["x"], "z": backend.value(np.zeros(10000, F32)), "u": inputs["v"]}
    session = backend.open(graph)
    session.run_with_iobinding(bind(session, inputs, outputs))
    for name, want in {"y": -x, "z": np.concatenate([x, w]), "u": abs(v)}.items():
        assert_close(outputs[name].numpy(), want)


def test_buffers_that_lose_their_alignment(backend: Backend, random: np.random.Generator) -> None:
    session, count = backend.open(network()), 8 * WIDTH
    flat = normal(random, F32, count + 4)
    source, target = backend.value(flat), backend.value(np.zeros_like(flat))
    for skip in (0, 0, 0, 1, 1, 1, 2, 0):
        binding = session.io_binding()
        binding.bind_input("x", backend.device, 0, F32, (8, WIDTH), source.data_ptr() + 4 * skip)
        binding.bind_output("y", backend.device, 0, F32, (8, WIDTH), target.data_ptr() + 4 * skip)
        session.run_with_iobinding(binding)
        check(target.numpy()[skip:][:count].reshape(8, WIDTH), flat[skip:][:count].reshape(8, WIDTH))


def test_threads_get_the_same_bits_as_one_thread(backend: Backend, random: np.random.Generator) -> None:
    inputs = [{"x": normal(random, F32, rows, WIDTH)} for rows in (1, 3, 8, 17, 40)] * 8
    alone, shared = backend.open(network()), backend.open(network())
    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(lambda feeds: shared.run(None, feeds)[0], inputs))
    for feeds, y in zip(inputs, results, strict=True):
        assert_close(y, alone.run(None, feeds)[0])


WORK = ("graph_launches", "kernel_launches", "library_calls", "graphs_built", "allocations", "compilations")


@pytest.mark.on("emulator")
@pytest.mark.usefixtures("pooled_buffers")
@pytest.mark.parametrize("rows", [1, 12, 1100])
def test_steady_state_is_one_graph_launch(backend: Backend, random: np.random.Generator, rows: int) -> None:
    session = backend.open(network())
    inputs = [normal(random, F32, rows, WIDTH) for _ in range(8)]
    pairs = [(backend.value(x), backend.value(np.zeros_like(x))) for x in inputs]
    bindings = [bind(session, {"x": x}, {"y": y}) for x, y in pairs]
    for binding in bindings[:4]:
        session.run_with_iobinding(binding)
    take_counters()
    for binding in bindings[4:]:
        session.run_with_iobinding(binding)
    assert take_counters(*WORK) == {"graph_launches": 4}
    for x, (_, y) in zip(inputs, pairs, strict=True):
        check(y.numpy(), x)


@pytest.mark.on("emulator")
@pytest.mark.usefixtures("pooled_buffers")
def test_steady_state_with_numpy_allocates_nothing(backend: Backend, random: np.random.Generator) -> None:
    session = backend.open(network())
    for _ in range(4):
        session.run(None, {"x": normal(random, F32, 12, WIDTH)})
    take_counters()
    x = normal(random, F32, 12, WIDTH)
    check(session.run(None, {"x": x})[0], x)
    assert take_counters(*WORK) == {"graph_launches": 1}


@pytest.mark.on("emulator", "gpu")
def test_a_new_size_compiles_nothing(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Every kernel that is compiled lands in the cache, which a process finds when it starts."""
    monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(network(), tmp_path / "model.onnx")
    program = f"""
import pathlib, numpy, sardonyx
session = sardonyx.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
for sizes in ([17, 24, 31], [19, 21, 27]):
    for rows in sizes:
        session.run(None, dict(x=numpy.ones((rows, {WIDTH}), "float32")))
    print(sum(path.is_file() for path in pathlib.Path("cache").rglob("*")))
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split())
    assert 0 < before == after


@pytest.mark.on("emulator", "gpu")
def test_the_bits_do_not_depend_on_which_kernels_were_compiled_together(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    """One processor compiles a model's kernels in few programs. A run for one output compiles only its kernel."""
    functions = ["Softmax", "LogSoftmax", "LpNormalization", "Hardmax"]
    outputs = ", ".join(f"float[9, 300] {name.lower()}" for name in functions)
    nodes = [f"x{name} = Sin({name}) {name.lower()} = {name}(x{name})" for name in functions]
    inputs = ", ".join(f"float[9, 300] {name}" for name in functions)
    onnx.save(model(f"({inputs}) => ({outputs})", *nodes), tmp_path / "model.onnx")
    program = """
import os, sys, numpy, sardonyx
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
session = sardonyx.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])
x = numpy.linspace(-50, 70, 2700, dtype="float32").reshape(9, 300)
feeds, names = {port.name: x for port in session.get_inputs()}, [port.name for port in session.get_outputs()]
for wanted in [names] if sys.argv[1] == "together" else [[name] for name in names]:
    sys.stdout.buffer.writelines(y.tobytes() for y in session.run(wanted, feeds))
"""
    results = set()
    for cache, manner in [("first", "together"), ("first", "apart"), ("second", "apart"), ("second", "together")]:
        monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path / cache))
        results.add(subprocess.check_output([sys.executable, "-c", program, manner], cwd=tmp_path))
        entries = [entry.read_bytes() for entry in (tmp_path / cache / "kernels").iterdir()]
        # Kernels that were compiled together have equal entries.
        assert len(entries) == len(functions) and (len(set(entries)) < len(entries)) == (cache == "first")
    assert [len(result) for result in results] == [4 * 2700 * len(functions)]


@pytest.mark.on("emulator")
@pytest.mark.usefixtures("pooled_buffers")
def test_segments_are_compiled_ahead_once_their_sizes_vary(backend: Backend) -> None:
    """The count is known only in a run, and a running sum has a kernel for each class of lengths."""
    nodes = ["found = NonZero(x)", "y = CumSum(found, axis)"]
    session = backend.open(model("(float[n] x) => (int64[1, ?] y)", *nodes, axis=np.array(1)))
    for turn, length in enumerate([500, 600, 2400, 160, 1100]):
        x = np.arange(length, dtype=F32) % 8
        take_counters()
        assert_close(session.run(None, {"x": x})[0], np.cumsum(np.nonzero(x), axis=1))
        # A plan that was compiled just now would launch its kernels one by one.
        assert turn < 2 or take_counters(*WORK) == {"graph_launches": 2}


def test_an_index_out_of_range_fails_only_its_own_run(backend: Backend) -> None:
    table = np.arange(12, dtype=F32).reshape(4, 3)
    session = backend.open(model("(int64[n] i) => (float[n, 3] y)", "y = Gather(table, i)", table=table))
    for _ in range(4):
        with pytest.raises(sardonyx.Error, match="range"):
            session.run(None, {"i": np.array([0, 1 << 40])})
        assert_close(session.run(None, {"i": np.array([3, -4])})[0], table[[3, 0]])


@pytest.mark.on("emulator")
def test_short_lengths_share_their_kernels(backend: Backend, random: np.random.Generator) -> None:
    made = model(
        "(float[1, 16, n] x) => (float[1, 16, ?] y)",
        "s = Softmax(x) t = CumSum(s, last) c = Conv<pads = [2, 2], dilations = [2]>(t, w)",
        "y = ConvTranspose<strides = [2], pads = [1, 0]>(c, w)",
        opset=22,
        w=normal(random, F32, 16, 16, 3),
        last=np.array(-1),
    )
    session, reference = backend.open(made), oracle(made)
    session.run(None, {"x": normal(random, F32, 1, 16, 32)})
    take_counters()
    for length in 7, 30, 129, 260:
        feeds = {"x": normal(random, F32, 1, 16, length)}
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0], rtol=1e-4, atol=1e-4)
    assert not take_counters("compilations")
