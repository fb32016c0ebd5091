"""`InferenceSession` as programs written for ONNX Runtime use it."""

import json
import os
import pickle
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest

import sardonyx
import sardonyx.backend
from harness import CPU, DIGITS, F32, Backend, assert_close, interrupted, model, normal, oracle, spell

DOUBLE = model("(float[rows, 3] x) => (float[rows, 3] y)", "y = Add(x, x)")
X = np.arange(12, dtype=F32).reshape(4, 3)


@pytest.mark.parametrize("form", [str, Path, Path.read_bytes], ids=["str", "Path", "bytes"])
def test_model_from(backend: Backend, form: Callable, tmp_path: Path) -> None:
    path = tmp_path / "un modèle.onnx"
    onnx.save(DOUBLE, path)
    session = sardonyx.InferenceSession(form(path), providers=[backend.provider])
    assert session.get_providers() == [backend.provider]
    assert_close(session.run(None, {"x": X})[0], 2 * X)


def test_optimum_finds_the_models_path() -> None:
    path = DIGITS / "model.onnx"
    assert [sardonyx.InferenceSession(x)._model_path for x in (path, path.read_bytes())] == [str(path), None]


def test_a_missing_file_is_named(backend: Backend, tmp_path: Path) -> None:
    with pytest.raises(OSError, match=r"absent\.onnx"):
        backend.open(tmp_path / "absent.onnx")


def test_bytes_with_external_data_in_a_named_folder(backend: Backend, tmp_path: Path) -> None:
    shifted = model("(float[4, 3] x) => (float[4, 3] y)", "y = Add(x, w)", w=X)
    onnx.save(shifted, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    options = sardonyx.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = sardonyx.InferenceSession((tmp_path / "model.onnx").read_bytes(), options, [backend.provider])
    assert_close(session.run(None, {"x": X})[0], 2 * X)


def test_describes_a_model_as_onnxruntime_does(backend: Backend) -> None:
    signature = "(float[n, ?, 3] x, int64 count, seq(float[?]) items, float[3] w) => (float[n, ?, 3] y, int64 length)"
    described = model(signature, "y = Add(x, w)", "a = SequenceLength(items)", "length = Add(a, count)", w=X[0])
    described.producer_name, described.domain, described.model_version = "a producer", "a.domain", 7
    described.doc_string, described.graph.doc_string = "on the model", "on the graph"
    onnx.helper.set_model_props(described, {"labels": "cat, dog"})
    ours, theirs = backend.open(described), oracle(described)
    for ports in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, want = ([(p.name, p.type, p.shape) for p in getattr(session, ports)()] for session in (ours, theirs))
        assert got == want
    for name, value in vars(ours.get_modelmeta()).items():
        assert value == getattr(theirs.get_modelmeta(), name)


def read_only(x: np.ndarray) -> np.ndarray:
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


INPUT_FORMS: dict[str, Callable[[np.ndarray], Any]] = {
    "fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "read-only": read_only,
    "unaligned": lambda x: np.frombuffer(b"-" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "lists": np.ndarray.tolist,
    "lists of integers": lambda x: x.astype(int).tolist(),
    "list of arrays": list,
    "OrtValue": sardonyx.OrtValue.ortvalue_from_numpy,
}


@pytest.mark.parametrize("form", INPUT_FORMS.values(), ids=INPUT_FORMS)
def test_input_as(backend: Backend, form: Callable) -> None:
    assert_close(backend.open(DOUBLE).run(None, {"x": form(X)})[0], 2 * X)


@pytest.mark.parametrize("scalar", [np.array(3, F32), np.float32(3), 3.0, 3])
def test_scalar_input(backend: Backend, scalar: Any) -> None:
    (y,) = backend.open(model("(float x) => (float y)", "y = Neg(x)")).run(None, {"x": scalar})
    assert_close(y, np.array(-3, F32))


@pytest.mark.parametrize("name", ["bool", "int2", "uint2", "int4", "uint4", "int8", "uint64", "bfloat16", "float64"])
def test_types_go_in_and_come_out(backend: Backend, name: str) -> None:
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    x = np.arange(-7, 8).reshape(5, 3).astype(dtype)
    session = backend.open(model(f"({spell(dtype)}[5, 3] x) => ({spell(dtype)}[3, 5] y)", "y = Transpose(x)", opset=25))
    assert_close(session.run(None, {"x": x})[0], x.T)
    assert_close(backend.value(x).numpy(), x)


@pytest.mark.parametrize(
    ("names", "feed", "words"),
    [
        (None, {"z": X}, ['"z"', '"x"']),
        (None, {}, ['"x"']),
        (["z"], {"x": X}, ['"z"', '"y"']),
        (None, {"x": X.astype(np.float64)}, ['"x"', "float32", "float64"]),
        (None, {"x": X.T}, ['"x"', "3", "[3, 4]"]),
        (None, {"x": X[0]}, ['"x"', "[3]"]),
        (None, {"x": X.astype(str)}, ['"x"', "<U"]),
        (None, {"x": [[1, 2, 3], [4]]}, ['"x"', "float32", "list"]),
        (None, {"x": "text"}, ['"x"', "float32", "str"]),
        (None, {"x": None}, ['"x"']),
    ],
)
def test_a_wrong_input_is_explained(backend: Backend, names: list[str] | None, feed: dict, words: list[str]) -> None:
    session = backend.open(DOUBLE)
    with pytest.raises(sardonyx.InvalidArgument) as refusal:
        session.run(names, feed)
    assert all(word in str(refusal.value) for word in words), refusal.value
    assert_close(session.run(None, {"x": X})[0], 2 * X)


@pytest.mark.parametrize("numbers", [[1.5], [300], [-1], [2**70]])
def test_lists_never_lose_values_silently(backend: Backend, numbers: list) -> None:
    session = backend.open(model("(uint8[1] x) => (uint8[1] y)", "y = Identity(x)"))
    with pytest.raises(sardonyx.InvalidArgument, match="uint8"):
        session.run(None, {"x": numbers})


def test_any_byte_but_zero_is_true(backend: Backend) -> None:
    session = backend.open(model("(bool[4] x) => (int32[4] y)", "y = Cast<to = 6>(x)"))
    assert session.run(None, {"x": np.array([0, 1, 2, 255], np.uint8).view(bool)})[0].tolist() == [0, 1, 1, 1]


def test_outputs_are_the_callers_alone(backend: Backend, tmp_path: Path) -> None:
    table = np.arange(600, dtype=F32)
    signature = "(float[4, 3] x) => (float[4, 3] same, float[12] flat, float[600] w, float[4, 3] a, float[4, 3] b)"
    nodes = ["same = Identity(x)", "flat = Reshape(x, size)", "a = Neg(x)", "b = Identity(a)"]
    onnx.save(model(signature, *nodes, size=np.array([12]), w=table), tmp_path / "model.onnx")
    session, x = backend.open(tmp_path / "model.onnx"), X.copy()
    names, expected = ["same", "flat", "w", "a", "b", "a"], [X, X.ravel(), table, -X, -X, -X]
    runs = [session.run(names, {"x": x}) for _ in range(3)]
    for _ in range(2):
        for got, want in zip(runs.pop(), expected, strict=True):
            assert_close(got, want)
            got.fill(99)
        runs.insert(0, session.run(names, {"x": x}))
    del session
    for results in runs:
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want)
    assert_close(x, X)


def test_a_run_keeps_neither_inputs_nor_outputs(backend: Backend) -> None:
    session, x = backend.open(DOUBLE), X.copy()
    (y,) = session.run(None, {"x": x})
    given, returned = weakref.ref(x), weakref.ref(y)
    del x, y
    assert given() is None and returned() is None


def test_an_input_changed_in_place_is_read_again(backend: Backend) -> None:
    session = backend.open(model("(float[4, 3] x, int64[2] shape) => (float[?, ?] y)", "y = Reshape(x, shape)"))
    x, shape = X.copy(), np.array([0, 0])
    for sizes in ([2, 6], [2, 6], [6, 2], [2, 6]):
        shape[:] = sizes
        x += 1
        assert_close(session.run(None, {"x": x, "shape": shape})[0], x.reshape(sizes))


def test_a_fixed_size_is_shown_and_held_to(backend: Backend) -> None:
    options = sardonyx.SessionOptions()
    options.add_free_dimension_override_by_name("rows", 4)
    session = sardonyx.InferenceSession(DOUBLE.SerializeToString(), options, [backend.provider])
    assert session.get_inputs()[0].shape == [4, 3]
    assert_close(session.run(None, {"x": X})[0], 2 * X)
    with pytest.raises(sardonyx.InvalidArgument, match="4"):
        session.run(None, {"x": X[:2]})


def test_options_for_onnxruntimes_insides_are_accepted_unless_misspelt(backend: Backend) -> None:
    options = sardonyx.SessionOptions()
    options.graph_optimization_level = sardonyx.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    tuning = [{"arena_extend_strategy": "kSameAsRequested"}]
    session = sardonyx.InferenceSession(DOUBLE.SerializeToString(), options, [backend.provider], tuning)
    assert_close(session.run(None, {"x": X})[0], 2 * X)
    with pytest.raises(AttributeError, match="intra_op_threads"):
        options.intra_op_threads = 1  # type: ignore[attr-defined]
    with pytest.raises(sardonyx.InvalidArgument, match=r"did you mean 'session\.disable_prepacking'"):
        options.add_session_config_entry("session.disable_prepaking", "1")


TRIP = "(int64 i, bool go, float a) => (bool again, float b) { again = Identity(go) b = Sin(a) }"
ENDLESS = model("(float x, int64 trips) => (float y)", f"y = Loop<body = step {TRIP}>(trips, , x)")


@pytest.mark.on("cpu")
def test_a_long_first_run_shows_on_a_terminal(tmp_path: Path) -> None:
    onnx.save(ENDLESS, tmp_path / "m.onnx")
    program = f"import sardonyx; sardonyx.InferenceSession('m.onnx', None, ['{CPU}']).run([], dict(x=1, trips=2**60))"
    screen, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stderr=terminal, env=environment) as child:
        os.close(terminal)
        try:
            shown = b""
            while b"compiling and running" not in shown:
                shown += os.read(screen, 1 << 16)
            assert child.poll() is None
        finally:
            child.kill()
            os.close(screen)


def test_terminate_stops_a_long_loop(backend: Backend) -> None:
    session, options = backend.open(ENDLESS), sardonyx.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(sardonyx.Cancelled):
        session.run(None, {"x": 1, "trips": 2**60}, options)
    with pytest.raises(sardonyx.Cancelled):
        session.run(None, {"x": 1, "trips": 1}, options)
    options.terminate = False
    assert_close(session.run(None, {"x": 1, "trips": 1}, options)[0], np.array(np.sin(1), F32), rtol=1e-6)


def test_a_signal_handler_stops_a_long_loop(backend: Backend) -> None:
    session = backend.open(ENDLESS)
    with pytest.raises(KeyboardInterrupt), interrupted():
        session.run(None, {"x": 1, "trips": 2**60})


def test_run_async(backend: Backend) -> None:
    session, answers = backend.open(DOUBLE), queue.Queue[tuple]()
    session.run_async(None, {"x": X}, lambda *answer: answers.put(answer), "first")
    (y,), label, error = answers.get()
    assert_close(y, 2 * X)
    assert (label, error) == ("first", "")
    session.run_async(None, {"z": X}, lambda *answer: answers.put(answer), "second")
    assert '"z"' in answers.get()[2]


def test_pickles(backend: Backend) -> None:
    session = pickle.loads(pickle.dumps(backend.open(DIGITS / "model.onnx")))
    assert session.get_providers() == [backend.provider]
    assert session.run(["digit"], {"pixels": json.loads((DIGITS / "42.json").read_text())})[0].tolist() == [4, 2]


def test_profiling_writes_a_trace(backend: Backend, random: np.random.Generator, tmp_path: Path) -> None:
    options = sardonyx.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session = sardonyx.InferenceSession(DIGITS / "model.onnx", options, [backend.provider])
    for _ in range(3):
        session.run(None, {"pixels": normal(random, F32, 2, 9, 7)})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events if event["cat"] == "Session"] == 3 * ["model_run"]
    nodes = {node for event in events if event["cat"] == "Kernel" for node in event["args"]["nodes"]}
    assert backend.name == "cpu" or any("classifier" in node for node in nodes)
    assert session.end_profiling() == ""


def test_onnx_backend(backend: Backend) -> None:
    device = backend.device.upper()
    assert sardonyx.backend.supports_device(device)
    assert_close(sardonyx.backend.prepare(DOUBLE, device).run([X])[0], 2 * X)
    assert_close(sardonyx.backend.run_model(DOUBLE, {"x": X}, device)[0], 2 * X)
