"""The plugin execution provider, loaded into the real onnxruntime package."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pytest

import sardonyx.ep
from edge_cases import CASES, assert_answers
from harness import CPU, DIGITS, F32, Backend, assert_close, model, normal, oracle, take_counters

pytestmark = pytest.mark.on("emulator", "gpu")

NAME = sardonyx.ep.get_ep_name()
# Binarizer belongs to ai.onnx.ml, which is left to ONNX Runtime.
SPLIT = model(
    "(float[n, 4] x) => (float[n, 4] y, float[n, 4] signs)",
    "a = MatMul(x, w)",
    "[outsider] signs = ai.onnx.ml.Binarizer(a)",
    "b = Tanh(a)",
    "c = Mul(b, signs)",
    "y = MatMul(c, w)",
    w=np.arange(16, dtype=F32).reshape(4, 4) / 8 - 1,
)
SPLIT.opset_import.add(domain="ai.onnx.ml", version=3)


@pytest.fixture(scope="module", autouse=True)
def plugin() -> Iterator[None]:
    onnxruntime.register_execution_provider_library("sardonyx", sardonyx.ep.get_library_path())
    yield
    onnxruntime.unregister_execution_provider_library("sardonyx")


def with_plugin(
    source: onnx.ModelProto | Path, *, whole: bool, parallel: bool = False, profile: Path | None = None, **options: str
) -> Any:
    """With `whole`, ONNX Runtime refuses to run any node itself."""
    settings = onnxruntime.SessionOptions()
    settings.add_provider_for_devices([next(d for d in onnxruntime.get_ep_devices() if d.ep_name == NAME)], options)
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
    if parallel:
        settings.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    settings.enable_profiling, settings.profile_file_prefix = profile is not None, str(profile)
    loadable = source if isinstance(source, Path) else source.SerializeToString()
    return onnxruntime.InferenceSession(loadable, settings, enable_fallback=False)


def test_a_whole_model() -> None:
    session = with_plugin(DIGITS / "model.onnx", whole=True)
    assert session.get_providers()[0] == NAME
    assert session.run(["digit"], {"pixels": json.loads((DIGITS / "42.json").read_text())})[0].tolist() == [4, 2]


def test_a_model_that_must_be_split(
    random: np.random.Generator, tmp_path: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    session = with_plugin(SPLIT, whole=False, profile=tmp_path / "profile")
    assert 'declines "outsider" (Binarizer)' in capfd.readouterr().err
    reference = oracle(SPLIT)
    for rows in (3, 3, 3, 40, 0):
        feeds = {"x": normal(random, F32, rows, 4)}
        for got, want in zip(session.run(None, feeds), reference.run(None, feeds), strict=True):
            assert_close(got, want, atol=1e-5)
    events = [
        event["args"] for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"
    ]
    assert {event["op_name"] for event in events if event["provider"] == CPU} == {"Binarizer"}
    assert len({event["op_name"] for event in events if event["op_name"].startswith(NAME)}) == 2


@pytest.mark.parametrize(
    "case",
    [
        "empty_tensors_broadcast_and_concatenate",
        "if_branches_capture_outer_values",
        "initializer_is_a_default_for_an_input",
        "loop_with_zero_trips",
        "nonzero_selects_rows_for_gemm",
        "outputs_that_are_inputs_constants_or_repeats",
        "resize_nearest_on_exact_ties",
    ],
)
def test_case(case: str) -> None:
    folder = CASES / "valid" / case
    assert_answers(folder, with_plugin(folder / "model.onnx", whole=True))


def bound_on_the_gpu(session: Any, x: np.ndarray) -> tuple[Any, Any]:
    source, target = (onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", 0) for array in (x, np.zeros_like(x)))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", target)
    return binding, target


CHAIN = model("(float[n, n] x) => (float[n, n] y)", "a = MatMul(x, x)", "y = Relu(a)")


def test_iobinding(random: np.random.Generator) -> None:
    session = with_plugin(CHAIN, whole=True)
    for _ in range(4):
        x = normal(random, F32, 8, 8)
        binding, y = bound_on_the_gpu(session, x)
        session.run_with_iobinding(binding)
        assert_close(y.numpy(), np.maximum(x @ x, 0), atol=1e-5)


@pytest.mark.on("emulator")
def test_a_bound_run_copies_and_allocates_nothing(random: np.random.Generator, pooled_buffers: None) -> None:
    session = with_plugin(CHAIN, whole=True)
    binding, _ = bound_on_the_gpu(session, normal(random, F32, 8, 8))
    for _ in range(4):
        take_counters()
        session.run_with_iobinding(binding)
    assert take_counters("copies", "allocations", "synchronizations") == {"synchronizations": 1}


@pytest.mark.on("emulator")
def test_a_run_from_and_to_the_host_waits_once(random: np.random.Generator, pooled_buffers: None) -> None:
    session = with_plugin(CHAIN, whole=True)
    for _ in range(4):
        x = normal(random, F32, 8, 8)
        take_counters()
        assert_close(session.run(None, {"x": x})[0], np.maximum(x @ x, 0), atol=1e-5)
    assert take_counters("allocations", "synchronizations") == {"synchronizations": 1}


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("size", [5, 300_000])
def test_host_inputs_with_outputs_on_either_side(
    backend: Backend, random: np.random.Generator, size: int, parallel: bool
) -> None:
    """A binding uploads what is on the host when it is bound; a vector of values leaves that to the run."""
    graph = model("(float[n] x, float[n] z) => (float[n] y, float[n] minus)", "y = Add(x, z)", "minus = Neg(x)")
    session, state = with_plugin(graph, whole=True, parallel=parallel), onnxruntime.capi._pybind_state
    # Another library must find the output in the GPU's memory.
    reader = backend.open(model("(float[n] x) => (float[n] y)", "y = Identity(x)"))
    places = [onnxruntime.OrtDevice.make(name, 0)._get_c_device() for name in ("cuda", "cpu")]
    for _ in range(3):
        x, z = normal(random, F32, size), normal(random, F32, size)
        feeds, results = state.OrtValueVector(), state.OrtValueVector()
        feeds.push_back(onnxruntime.OrtValue.ortvalue_from_numpy(x)._ortvalue)
        feeds.push_back(onnxruntime.OrtValue.ortvalue_from_numpy(z, "cuda", 0)._ortvalue)
        session.run_with_ortvaluevector(onnxruntime.RunOptions(), ["x", "z"], feeds, ["y", "minus"], results, places)
        y, minus = (onnxruntime.OrtValue(results[number]) for number in range(2))
        assert (y.device_name(), minus.device_name()) == ("cuda", "cpu")
        assert_close(minus.numpy(), -x)
        binding = reader.io_binding()
        binding.bind_input("x", "cuda", 0, F32, [size], y.data_ptr())
        binding.bind_output("y")
        reader.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu()[0], x + z)


def test_threads(random: np.random.Generator) -> None:
    session, inputs = with_plugin(CHAIN, whole=True), [normal(random, F32, n, n) for n in (3, 8, 5)] * 8
    with ThreadPoolExecutor(8) as threads:
        for x, (y,) in zip(inputs, threads.map(lambda x: session.run(None, {"x": x}), inputs), strict=True):
            assert_close(y, np.maximum(x @ x, 0), atol=1e-5)


def test_errors_reach_the_caller() -> None:
    with pytest.raises(Exception, match=r"use_tf_32.*use_tf32"):
        with_plugin(CHAIN, whole=True, use_tf_32="1")
    table = np.arange(4, dtype=F32)
    session = with_plugin(model("(int64[n] i) => (float[n] y)", "y = Gather(table, i)", table=table), whole=True)
    with pytest.raises(Exception, match=r"Sardonyx: .*range"):
        session.run(None, {"i": np.array([0, 9])})
    assert_close(session.run(None, {"i": np.array([3, 1])})[0], table[[3, 1]])


@pytest.mark.on("gpu")
def test_minilm(minilm: Path, random: np.random.Generator) -> None:
    path, ids = minilm / "onnx/model.onnx", random.integers(1000, 20000, (3, 37))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (want,) = oracle(path).run(None, feeds)
    assert_close(with_plugin(path, whole=True).run(None, feeds)[0], want, atol=1e-4)
