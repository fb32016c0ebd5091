"""Times every family of operators on the GPU, at a realistic size and at ten times that.

ms       `run_with_iobinding` with inputs and outputs on the GPU, waited for
GB/s     the bytes of the inputs, the outputs and the rows looked up in a table, over that time
of_copy  for operators that memory should bound: their GB/s over that of a copy at the same factor
growth   the time over that at the first factor, divided by the growth of the job
ort_ms   with --ort: the same through ONNX Runtime's GPU provider
error    with --check: the largest relative L2 distance from ONNX Runtime on the CPU

A row is marked LOSES if ONNX Runtime is faster, and BELOW if it is under 70% of a copy's speed.
Exits 1 if a row fails or is wrong.
"""

import argparse
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from engines import open_session
from measures import distance, samples
from operator_rows import COPY, MEMORY_BOUND, OTHERS, Input, N, Row
from script import command_line
from workloads import Feeds

DRAWN_ELEMENTS = 1_000_003
MOST_ERROR = 5e-3
LEAST_OF_COPY = 0.7


def draw(source: Input, size: int, seed: int) -> np.ndarray:
    """Large inputs repeat after a prime number of elements, which is quicker than drawing them all."""
    shape = [size if axis == N else axis for axis in source.shape]
    random, count = np.random.default_rng(seed), min(int(np.prod(shape)), DRAWN_ELEMENTS)
    values = (
        random.standard_normal(count, np.float32) if source.below is None else random.integers(source.below, size=count)
    )
    return np.resize(values.astype(source.dtype), shape)


def write(row: Row, feeds: Feeds, path: Path) -> None:
    header = f'<ir_version: 10, opset_import: ["": {row.opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} row () => () {{ {row.nodes} }}")
    for name, x in feeds.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, x.shape))
    model.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in row.outputs)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in row.constants.items()
    )
    onnx.save(model, path)


def prepare(engine: str, path: Path, feeds: Feeds) -> tuple[Callable[[], None], list[Any]]:
    """A waited run, and its outputs on the GPU."""
    api, session = open_session(engine, path)
    binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
    inputs = {name: api.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in feeds.items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:
        binding.bind_output(name, "cuda")
    session.run_with_iobinding(binding)
    outputs = list(binding.get_outputs())
    for name, value in zip(names, outputs, strict=True):
        binding.bind_ortvalue_output(name, value)

    def step() -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return step, outputs


def median_ms(step: Callable[[], None], seconds: float) -> float:
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def figures(row: Row, size: int, path: Path, args: argparse.Namespace) -> dict[str, float]:
    feeds = {"abc"[number]: draw(source, size, number) for number, source in enumerate(row.inputs)}
    write(row, feeds, path)
    step, outputs = prepare("sardonyx", path, feeds)
    ms = median_ms(step, args.seconds)
    written = sum(value.tensor_size_in_bytes() for value in outputs)
    moved = sum(x.nbytes for x in feeds.values()) + written * (2 if row.looks_up else 1)
    found = {"ms": ms, "GB/s": moved / ms / 1e6}
    if args.ort:
        found["ort_ms"] = median_ms(prepare("ort", path, feeds)[0], args.seconds)
    if args.check and row.is_checked:
        _, reference = open_session("ort-cpu", path)
        ours, theirs = [value.numpy() for value in outputs], reference.run(None, feeds)
        found["error"] = max(map(distance, samples(reference, ours), samples(reference, theirs)))
    return found


def main() -> int:
    parser = command_line(__doc__, "row names")
    parser.add_argument("--factors", type=float, nargs="+", default=[1, 10], help="of the realistic size")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long each figure is timed")
    parser.add_argument("--quick", action="store_true", help="the same as --factors 4 --seconds 0.02")
    parser.add_argument("--ort", action="store_true")
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    if args.quick:
        args.factors, args.seconds = [4], 0.02
    rows = [(COPY, False)] + [(row, True) for row in MEMORY_BOUND] + [(row, False) for row in OTHERS]
    copy_speeds: dict[float, float] = {}
    faults = 0
    with tempfile.TemporaryDirectory(dir=args.models) as folder:
        for row, memory_bound in (pair for pair in rows if pair[0] is COPY or re.search(args.only, pair[0].name)):
            costs: list[float] = []
            for factor in args.factors:
                size = max(1, round(row.size * factor))
                try:
                    found = figures(row, size, Path(folder) / "row.onnx", args)
                except Exception as failure:
                    faults += 1
                    print(f"{row.name:20} x{factor:<4g} failed={str(failure)[:200]}", flush=True)
                    continue
                copy_speed = copy_speeds.setdefault(factor, found["GB/s"] if row is COPY else float("nan"))
                costs.append(found["ms"] / size)
                found |= {"of_copy": found["GB/s"] / copy_speed} if memory_bound else {}
                found |= {"growth": costs[-1] / costs[0]} if len(costs) > 1 else {}
                is_wrong = found.get("error", 0) > MOST_ERROR
                faults += is_wrong
                line = " ".join(f"{key}={value:.4g}" for key, value in found.items())
                loses, is_below = found.get("ort_ms", np.inf) < found["ms"], found.get("of_copy", 1) < LEAST_OF_COPY
                marks = " WRONG" * is_wrong + " LOSES" * loses + " BELOW" * is_below
                print(f"{row.name:20} x{factor:<4g} {line}{marks}", flush=True)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
