"""Measures the time and memory of loading long chains and wide fans of nodes, and of refusing what is past a limit."""

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from onnx import helper

# Each model gets a process of its own, whose peak memory is read before and after.
CHILD = """
import re, sys, time, numpy, sardonyx
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
before, start = peak(), time.process_time()
try:
    session = sardonyx.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
except sardonyx.Unsupported:
    session = None
print(f"{'loaded' if session else 'refused'} in {time.process_time() - start:.3f} s and {peak() - before} MiB")
"""


def chain(count: int) -> list[onnx.NodeProto]:
    return [helper.make_node("Add", [f"v{i}", "v0"], [f"v{i + 1}" if i + 1 < count else "y"]) for i in range(count)]


def fan(count: int) -> list[onnx.NodeProto]:
    nodes = [helper.make_node("LeakyRelu", ["v0"], [f"w{i}"], alpha=float(i)) for i in range(count)]
    return [*nodes, helper.make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=0)]


def main() -> None:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None]) for name in ("v0", "y"))
    rows = [(shape, count) for shape in (chain, fan) for count in (10_000, 100_000)] + [(chain, 1_000_001)]
    with tempfile.TemporaryDirectory() as folder:
        for shape, count in rows:
            graph, path = helper.make_graph(shape(count), "graph", [x], [y]), Path(folder, "model.onnx")
            onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]), path)
            outcome = subprocess.check_output([sys.executable, "-c", CHILD, path], text=True)
            print(f"a {shape.__name__} of {count:,} nodes: {outcome}", end="", flush=True)


if __name__ == "__main__":
    main()
