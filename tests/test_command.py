"""The `sardonyx` command."""

import functools
import json
import os
import resource
import subprocess
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from edge_cases import assert_names_the_cause, each_case
from harness import BF16, COMMAND, DIGITS, F32, Backend, assert_close, command, model, spell

EXAMPLE = [str(DIGITS / "model.onnx"), "--input", f"pixels={DIGITS / '42.json'}"]
X = np.arange(24, dtype=F32).reshape(2, 3, 4) / 7
on_cpu = pytest.mark.on("cpu")


@pytest.fixture(autouse=True)
def negation(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Each test runs in a new folder that holds `model.onnx`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(model("(float[n, 3, 4] x) => (float[n, 3, 4] y)", "y = Neg(x)"), "model.onnx")


def test_run_prints_or_writes_the_outputs(backend: Backend) -> None:
    assert "digit: int64[2] = [4, 2]" in command("run", *EXAMPLE, "--device", backend.device)
    command("run", *EXAMPLE, "--device", backend.device, "--output", "new/folder")
    assert sorted(path.name for path in Path("new/folder").iterdir()) == ["confidence.npy", "digit.npy"]
    assert np.load("new/folder/digit.npy").tolist() == [4, 2]


WRITERS: dict[str, Callable[[Path], object]] = {
    "plain.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X)),
    "big-endian.npy": lambda path: np.save(path, np.asfortranarray(X.astype(">f4"))),
    "named.npz": lambda path: np.savez(path, x=X),
    "nameless.npz": lambda path: np.savez_compressed(path, X),
    "x.safetensors": lambda path: safetensors.numpy.save_file({"x": X}, path),
    "x.pb": lambda path: onnx.save_tensor(onnx.numpy_helper.from_array(X, "x"), path),
    "lists.json": lambda path: path.write_text(json.dumps(X.tolist())),
    "object.JSON": lambda path: path.write_text(json.dumps({"x": X.tolist()}, indent=1), "utf-8-sig", newline="\r\n"),
    "wide.json": lambda path: path.write_text(json.dumps(X.tolist()), "utf-16"),
}


@on_cpu
@pytest.mark.parametrize("prefix", ["x=", ""])
@pytest.mark.parametrize("file", WRITERS)
def test_tensor_file(file: str, prefix: str) -> None:
    WRITERS[file](Path(file))
    command("run", "model.onnx", "--input", prefix + file, "--output", ".")
    assert_close(np.load("y.npy"), -X)


@on_cpu
@pytest.mark.parametrize(("dtype", "saved"), [(BF16, F32), (ml_dtypes.int4, np.int8), (bool, bool), (np.uint64,) * 2])
def test_types_in_files(dtype: np.dtype, saved: np.dtype) -> None:
    x = np.array([0, 1, 5]).astype(dtype)
    onnx.save(model(f"({spell(dtype)}[3] x) => ({spell(dtype)}[3] y)", "y = Identity(x)"), "model.onnx")
    np.save("x.npy", x)
    Path("x.json").write_text(json.dumps(x.astype(saved).tolist()))
    for file in ("x.npy", "x.json"):
        command("run", "model.onnx", "--input", file, "--output", file + ".out")
        assert_close(np.load(f"{file}.out/y.npy"), x.astype(saved))


@on_cpu
def test_a_float8_is_read_printed_and_written_by_its_value() -> None:
    x = np.array([0.5, -1.75, 448], F32)
    onnx.save(model("(float8e4m3fn[3] x) => (float8e4m3fn[3] y)", "y = Identity(x)"), "model.onnx")
    safetensors.numpy.save_file({"x": x.astype(ml_dtypes.float8_e4m3fn)}, "x.safetensors")
    assert "[0.5, -1.75, 448.0]" in command("run", "model.onnx", "--input", "x.safetensors")
    command("run", "model.onnx", "--input", "x.safetensors", "--output", ".")
    assert_close(np.load("y.npy"), x)


BAD_FILES: dict[str, tuple[Callable[[Path], object], str]] = {
    "absent.npy": (lambda path: None, "No such file"),
    "empty.npy": (Path.touch, "empty"),
    "text.npy": (lambda path: path.write_text("1 2 3"), "not a valid .npy"),
    "cut.npy": (lambda path: (np.save(path, X), os.truncate(path, 150)), "96 bytes"),  # type: ignore[func-returns-value]
    "objects.npy": (lambda path: np.save(path, X.astype(object)), "|O"),
    "double.npy": (lambda path: np.save(path, X.astype(float)), "float64"),
    "others.npz": (lambda path: np.savez(path, a=X, b=X), '"a", "b"'),
    "ragged.json": (lambda path: path.write_text("[[1, 2], [3]]"), "list at [1]"),
    "words.json": (lambda path: path.write_text('[1, "2"]'), "number at [1]"),
    "nan.json": (lambda path: path.write_text("[NaN]"), "NaN"),
    "huge.json": (lambda path: path.write_text("[1e60]"), "no float32"),
    "x.csv": (lambda path: path.write_text("1,2"), ".safetensors"),
}


@on_cpu
@pytest.mark.parametrize("file", BAD_FILES)
def test_a_bad_tensor_file_is_explained_and_old_outputs_stay(file: str) -> None:
    write, words = BAD_FILES[file]
    write(Path(file))
    Path("y.npy").write_text("earlier")
    assert words in command("run", "model.onnx", "--input", f"x={file}", "--output", ".", status=1)
    assert Path("y.npy").read_text() == "earlier"


@on_cpu
def test_old_outputs_stay_when_the_disk_fills_up() -> None:
    """A limit on the size of files makes the second write fail half way."""
    signature = "(float[n] x) => (float[1] small, float[n] large)"
    onnx.save(model(signature, "small = ReduceSum(x)", "large = Neg(x)"), "model.onnx")
    np.save("x.npy", np.ones(10_000, F32))
    arguments = [*COMMAND, "run", "model.onnx", "--input", "x.npy", "--device", "cpu", "--output", "out"]
    Path("out").mkdir()
    earlier = {Path("out", name): "earlier" for name in ("small.npy", "large.npy")}
    for path, text in earlier.items():
        path.write_text(text)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1000, 1000))
    child = subprocess.run(arguments, preexec_fn=limit, capture_output=True, text=True)
    assert child.returncode == 1 and "cannot write out/large.npy" in child.stderr
    assert {path: path.read_text() for path in Path("out").iterdir()} == earlier


@on_cpu
def test_output_names_stay_inside_the_folder_and_apart() -> None:
    names = ["../x", "/a/b:0", "..", "a/b", "a%2Fb", "a_b"]
    outputs = ", ".join(f'float[2, 3, 4] "{name}"' for name in names)
    onnx.save(model(f"(float[2, 3, 4] x) => ({outputs})", *(f'"{name}" = Neg(x)' for name in names)), "model.onnx")
    np.save("input.npy", X)
    command("run", "model.onnx", "--input", "input.npy", "--output", "out")
    assert sorted(path.name for path in Path().iterdir()) == ["input.npy", "model.onnx", "out"]
    assert [np.array_equal(np.load(path), -X) for path in Path("out").iterdir()] == [True] * len(names)


@on_cpu
def test_a_closed_pipe_is_no_crash() -> None:
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [*COMMAND, "inspect", "model.onnx", "--dim=n=2"]
    child = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (child.returncode, child.stderr) == (0, "")


@on_cpu
def test_progress_shows_on_a_terminal_only() -> None:
    screen, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm"}
    arguments = [*COMMAND, "run", *EXAMPLE, "--device", "cpu"]
    subprocess.run(arguments, stdout=subprocess.DEVNULL, stderr=terminal, env=environment, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"loading the model" in shown
    assert subprocess.run(arguments, capture_output=True, env=environment).stderr == b"ran on cpu\n"


@on_cpu
@each_case("broken")
def test_a_broken_model_is_explained(case: Path) -> None:
    assert_names_the_cause(case, command("run", case / "model.onnx", status=1))


@on_cpu
def test_inspect_shows_the_plan_without_a_gpu() -> None:
    text = command("inspect", DIGITS / "model.onnx", "--dim", "batch=8")
    assert all(words in text for words in ("pixels", "[batch, 9, 7]", "confidence", "classifier", "CUDA graph")), text
    assert '"batch"' in command("inspect", DIGITS / "model.onnx", "--dim", "bach=8", status=1)


@on_cpu
def test_the_sizes_of_made_up_inputs() -> None:
    sums = model(
        '(float[past] x, float[new] z, float["past + new + 1"] m, float[?, ?] v) => (float[?, ?] y)', "y = Neg(v)"
    )
    onnx.save(sums, "model.onnx")
    child = subprocess.run([*COMMAND, "inspect", "model.onnx", "--dim=past=5"], capture_output=True, text=True)
    assert "m: float32[7]" in child.stdout and child.stderr.endswith('"new", axis 0 of "v", axis 1 of "v"\n')
    text = command("inspect", "model.onnx", "--shape=z=3", "--shape=v=2,9")
    assert "m: float32[5]" in text and "v: float32[2, 9]" in text
    assert '"v"' in command("inspect", "model.onnx", "--shape=v=2", status=1)
    assert 'no input "w"' in command("inspect", "model.onnx", "--shape=w=2", status=1)


@on_cpu
def test_generate_says_which_folder_it_takes() -> None:
    assert "model builder" in command("generate", "model.onnx", "--prompt=Hello", status=1)


@on_cpu
def test_inspect_lists_every_unsupported_node() -> None:
    nodes = ["[first] a = com.microsoft.Sparkle(x)", "[second] y = com.microsoft.Glitter(a)"]
    onnx.save(model("(float[2] x) => (float[2] y)", *nodes), "model.onnx")
    text = command("inspect", "model.onnx", status=1)
    assert all(word in text for word in ("first", "Sparkle", "second", "Glitter")), text


def test_bench(backend: Backend) -> None:
    arguments = ["bench", "model.onnx", "--dim", "n=8", "--device", backend.device, "--runs", "5"]
    figures = json.loads(command(*arguments, "--json"))
    assert (figures["runs"], figures["inputs"]) == (5, {"x": [8, 3, 4]})
    assert 0 < figures["latency_ms"]["p50"] <= figures["latency_ms"]["p99"]
    assert "latency" in command(*arguments)


@pytest.mark.on("emulator", "gpu")
def test_profile() -> None:
    assert "classifier" in command("profile", *EXAMPLE, "--runs", "2", "--trace", "trace.json")
    assert any(event["cat"] == "Kernel" for event in json.loads(Path("trace.json").read_text()))


@pytest.mark.on("emulator", "gpu")
def test_doctor_runs_a_kernel_and_the_cache_can_be_moved(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("SARDONYX_CACHE_DIR", str(tmp_path / "kernels"))
    text = command("doctor")
    assert all(words in text for words in ("libnvrtc", "libcublasLt", str(tmp_path / "kernels"), "right answer")), text
    assert any(path.is_file() for path in (tmp_path / "kernels").rglob("*"))


@on_cpu
def test_doctor_says_what_is_missing(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CPU" in command("doctor", status=1)
