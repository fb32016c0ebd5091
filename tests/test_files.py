"""The ways that a model file may be written, and the ways that it may be wrong or too large."""

import gzip
import os
import pickle
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import sardonyx
from harness import F32, Backend, assert_close, model

pytestmark = pytest.mark.on("cpu")

X = np.arange(6, dtype=F32)


def adder() -> onnx.ModelProto:
    return model("(float[6] x) => (float[6] y)", "y = Add(x, w)", w=X)


def refusal(backend: Backend, source: onnx.ModelProto | Path) -> str:
    with pytest.raises((sardonyx.Error, OSError)) as caught:
        backend.open(source)
    return str(caught.value)


def save_external(path: Path, location: str, **entries: str) -> Path:
    source = adder()
    weight = source.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=value)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(source.SerializeToString())
    return path


def test_external_data_far_into_a_file_in_a_read_only_folder(backend: Backend, tmp_path: Path) -> None:
    offset = 2**32 + 1
    path = save_external(tmp_path / "mon modèle" / "m.onnx", "poids à.bin", offset=str(offset))
    with (path.parent / "poids à.bin").open("wb") as file:
        file.seek(offset)
        file.write(X.tobytes())
    path.parent.chmod(0o555)
    assert_close(backend.open(path).run(None, {"x": X})[0], 2 * X)


def test_a_model_in_the_hugging_face_cache(backend: Backend, tmp_path: Path) -> None:
    save_external(tmp_path / "blobs" / "1a", "model.onnx_data")
    (tmp_path / "blobs" / "2b").write_bytes(X.tobytes())
    snapshot = tmp_path / "snapshots" / "3c"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1a")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/2b")
    assert_close(backend.open(snapshot / "model.onnx").run(None, {"x": X})[0], 2 * X)


@pytest.mark.parametrize("location", ["../w.bin", "{root}/w.bin", "link.bin", "up/w.bin"])
def test_external_data_stays_inside_the_folder(backend: Backend, tmp_path: Path, location: str) -> None:
    path = save_external(tmp_path / "model" / "m.onnx", location.format(root=tmp_path))
    (tmp_path / "w.bin").write_bytes(X.tobytes())
    (path.parent / "link.bin").symlink_to("../w.bin")
    (path.parent / "up").symlink_to("..")
    assert "outside the model's folder" in refusal(backend, path)


@pytest.mark.parametrize(
    ("location", "entries", "words"),
    [
        ("w.bin", {"offset": "4"}, "truncated"),
        ("w.bin", {"offset": str(2**64 - 1)}, "truncated"),
        ("w.bin", {"offset": "-1"}, "offset"),
        ("w.bin", {"length": "20"}, "24 bytes"),
        ("pipe", {}, "not a regular file"),
        ("", {}, "folder"),
    ],
)
def test_wrong_external_data(backend: Backend, tmp_path: Path, location: str, entries: dict, words: str) -> None:
    (tmp_path / "w.bin").write_bytes(X.tobytes())
    os.mkfifo(tmp_path / "pipe")
    assert words in refusal(backend, save_external(tmp_path / "m.onnx", location, **entries))


@pytest.mark.parametrize(
    "dtype", [*"?bBhHiIlLefd", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint4], ids=lambda t: np.dtype(t).name
)
def test_an_initializer_in_typed_fields(backend: Backend, dtype: str) -> None:
    values = np.array([0, 1, -2, 5, 7]).astype(dtype)
    source = model("() => (double[5] y)", "y = Cast<to=11>(w)")
    source.graph.initializer.append(helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(values.dtype), [5], values))
    assert not source.graph.initializer[0].raw_data
    assert_close(backend.open(source).run(None, {})[0], values.astype(np.float64))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(backend: Backend, indices: list) -> None:
    source = model("() => (float[2, 3] y)", "y = Neg(w)")
    parts = numpy_helper.from_array(np.array([7, 8], F32), "w"), numpy_helper.from_array(np.array(indices))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert_close(backend.open(source).run(None, {})[0], -np.array([[0, 7, 0], [0, 0, 8]], F32))
    source.graph.sparse_initializer[0].dims[1] = 2
    assert "outside" in refusal(backend, source)


def test_nodes_in_any_order_with_values_that_a_subgraph_captures(backend: Backend) -> None:
    branches = "then_branch = a () => (float[6] p) { p = Abs(late) }, else_branch = b () => (float[6] x) {}"
    source = model("(float[6] x) => (float[6] y)", "y = Add(t, x)", f"t = If(c) <{branches}>", "late = Neg(x)", c=True)
    assert_close(backend.open(source).run(None, {"x": X})[0], 2 * X)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"<!DOCTYPE html><title>404</title>", "HTML"),
        (b'{"model_type": "bert"}', "JSON"),
        (b"\x20\0\0\0\0\0\0\0" + b'{"w": {"dtype": "F32"}}', "safetensors"),
        (b"GGUF\3\0\0\0", "GGUF"),
        (gzip.compress(adder().SerializeToString()), "gzip"),
        (pickle.dumps({"w": 1}), "pickle"),
        (str(adder()).encode(), "text format"),
        (numpy_helper.from_array(X).SerializeToString(), "another kind of protobuf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_mistaken_for_a_model_is_named(backend: Backend, tmp_path: Path, contents: bytes, words: str) -> None:
    (tmp_path / "m").write_bytes(contents)
    assert words in refusal(backend, tmp_path / "m").removeprefix(str(tmp_path))


def test_a_file_cut_anywhere_is_refused(backend: Backend, tmp_path: Path) -> None:
    source = adder()
    del source.opset_import[1]
    whole = source.SerializeToString()
    for length in range(1, len(whole)):
        (tmp_path / "m").write_bytes(whole[:length])
        assert "truncated" in refusal(backend, tmp_path / "m")


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        (["y = Neg(x)", "y = Abs(x)"], "defined twice"),
        (["x = Neg(x)", "y = Abs(x)"], "cycle"),
        (["z = Neg(x)"], '"y" is not defined'),
        (["i = Cast<to=7>(x)", "y = Add(x, i)"], "mixes float32 with int64"),
        (["y = Cast<to=7>(x)"], "declared as float32"),
        (["y = Add(x)"], "input 1 is missing"),
        (["y = Cast(x)"], '"to" is missing'),
        (['y = LeakyRelu<alpha="small">(x)'], "must be a float"),
        (["y = LeakyRelu<alpha=0.1, alpha=0.2>(x)"], "given twice"),
        (["y, z = Neg(x)"], "output 1"),
    ],
)
@pytest.mark.parametrize("size", ["6", "n"])
def test_an_inconsistent_graph_is_refused_at_load(backend: Backend, nodes: list[str], words: str, size: str) -> None:
    assert words in refusal(backend, model(f"(float[{size}] x) => (float[?] y)", *nodes))


def test_sizes_that_clash_are_refused_at_load_only_if_they_must(backend: Backend) -> None:
    assert "broadcast" in refusal(backend, model("(float[5] x) => (float[?] y)", "y = Add(x, w)", w=X))
    session = backend.open(model("(float[n] x) => (float[?] y)", "y = Add(x, w)", w=X))
    assert_close(session.run(None, {"x": X})[0], 2 * X)


def test_everything_unsupported_is_listed_at_once(backend: Backend) -> None:
    message = refusal(
        backend,
        model(
            "(float[n] x, bool c, string[1] s) => (float[n] y)",
            "a = Relu<sharpness=2>(x)",
            "b = Abs<colour=1>(a)",
            "d = Glitter(b)",
            "y = If(c) <then_branch = t () => (float[n] d) {}, else_branch = e () => (float[n] q) { q = Shimmer(x) }>",
        ),
    )
    assert [word for word in ["sharpness", "colour", "Glitter", "Shimmer", "string"] if word not in message] == []


FUZZED = {
    "a size cut below zero": (
        model("(int32[3, 4] x) => (y)", 'y = Pad<mode="reflect">(x, p)', p=np.array([0, -255, 0, 1])),
        "negative size",
    ),
    "a huge shape": (model("(int64[12000000] x) => (y)", "y = ConstantOfShape(x)"), "the limit is 1048576"),
    "a split into a million": (model("(float[1000000] x) => (y)", "y = SplitToSequence(x)"), "the limit is 65536"),
}


@pytest.mark.parametrize(("source", "words"), FUZZED.values(), ids=FUZZED)
def test_what_fuzzing_found_is_refused(backend: Backend, source: onnx.ModelProto, words: str) -> None:
    assert words in refusal(backend, source)


def test_formulas_that_double_with_each_node(backend: Backend) -> None:
    squares = [f"s{i + 1} = Mul(s{i}, s{i})" for i in range(60)]
    session = backend.open(
        model("(float[n] x) => (y)", "n = Shape(x) s0 = Sub(n, five) y = Neg(s60)", *squares, five=5)
    )
    for length in (4, 5, 6):
        assert session.run(None, {"x": X[:length]})[0].tolist() == [-abs(length - 5)]


def test_formulas_that_double_with_each_axis(backend: Backend) -> None:
    pads = [f"x{i + 1} = Pad(x{i}, p{i})" for i in range(3)]
    signature = "(float[a, b, c, d, e, f] x0, int64[12] p0, int64[12] p1, int64[12] p2) => (y)"
    session = backend.open(model(signature, *pads, "y = ReduceSum<keepdims=0>(x3)"))
    for width in (2, 3):
        feeds = {f"p{i}": np.full(12, 2) for i in range(3)}
        assert session.run(None, {"x0": np.ones([2] * 5 + [width], F32), **feeds})[0] == 32 * width


def with_nodes(nodes: list[onnx.NodeProto]) -> onnx.ModelProto:
    source = model("(float[n] v0) => (float[?] y)")
    source.graph.node.extend(nodes)
    return source


def chain(count: int) -> tuple[list[onnx.NodeProto], np.ndarray]:
    nodes = [helper.make_node("Add", [f"v{i}", "v0"], [f"v{i + 1}"]) for i in range(count)]
    return [*nodes, helper.make_node("Identity", [f"v{count}"], ["y"])][::-1], (count + 1) * X


def fan(count: int) -> tuple[list[onnx.NodeProto], np.ndarray]:
    nodes = [helper.make_node("LeakyRelu", ["v0"], [f"w{i}"], alpha=float(i)) for i in range(count)]
    return [*nodes, helper.make_node("Concat", [f"w{i}" for i in range(count)], ["y"], axis=0)], np.tile(X, count)


@pytest.mark.parametrize("shape", [chain, fan])
def test_a_hundred_thousand_nodes(backend: Backend, shape: Callable) -> None:
    nodes, want = shape(100_000)
    assert_close(backend.open(with_nodes(nodes)).run(None, {"v0": X})[0], want)


def calling(levels: int, calls: int, last: str) -> onnx.ModelProto:
    """Functions that each call the next one `calls` times."""
    header = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    text = '<ir_version: 10, opset_import: ["": 18, "f": 1]> main (float[6] x) => (float[6] y) { y = f.F0(x) }'
    for level in range(levels):
        callee = f"f.F{level + 1}" if level + 1 < levels else last
        body = " ".join(f"v{i + 1} = {callee}(v{i})" for i in range(calls))
        text += f"{header} F{level} (v0) => (v{calls}) {{ {body} }}"
    return onnx.parser.parse_model(text)


@pytest.mark.parametrize(
    ("levels", "calls", "last", "words"),
    [(3, 1, "f.F0", "calls itself"), (40, 1, "Neg", "30 levels"), (20, 10, "Neg", "1000000 nodes")],
)
def test_functions_past_the_limits(backend: Backend, levels: int, calls: int, last: str, words: str) -> None:
    assert words in refusal(backend, calling(levels, calls, last))


def field(number: int, contents: bytes) -> bytes:
    """A protobuf field with a length. Protobuf's own library refuses to nest as deep as these tests do."""
    length = bytes(len(contents) >> shift & 0x7F | 0x80 for shift in range(0, 28, 7)) + b"\0"
    return bytes([number << 3 | 2]) + length + contents


def nested_graphs() -> bytes:
    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))
    return graph


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (nested_graphs, "30 levels"),
        (lambda: b"\x0a\0" * 1_000_001, "1000000 nodes"),
        (lambda: field(1, b"\x2a\0" * 10_000_001), "fields"),
    ],
)
def test_a_file_past_the_limits(backend: Backend, tmp_path: Path, graph: Callable, words: str) -> None:
    (tmp_path / "m").write_bytes(b"\x08\x0a" + field(7, graph()))
    assert words in refusal(backend, tmp_path / "m")


@pytest.mark.parametrize(("dims", "words"), [([1] * 65, "64"), ([2**32, 2**32], "2^40"), ([-6], "negative")])
def test_an_initializer_past_the_limits(backend: Backend, dims: list[int], words: str) -> None:
    source = adder()
    source.graph.initializer[0].dims[:] = dims
    assert words in refusal(backend, source)
