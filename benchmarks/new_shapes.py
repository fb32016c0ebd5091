"""Times the first run of a shape against later ones, and watches memory over many different shapes.

Prints the ratio's median, 90th percentile and maximum for each model. A first run can be timed only once in a process,
so each time is the median of several processes. Nothing else should be using the GPU.

Drawing an image empties the processor's caches, which slows the next run whatever its shape. A first run is therefore
compared both with a known shape's run on newly drawn inputs, and with runs of the same arrays back to back.
"""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

import sardonyx
from engines import open_session
from script import command_line
from soak import memory
from workloads import F16, F32, WORKLOADS, Feeds, normal, phonemes, text

# Shapes that run before any is timed, shapes that are timed, and the processes that time them.
WARM, TIMED, PROCESSES = 10, 100, 3

# For each model: a workload that writes it, the range of each size, and inputs of given sizes.
STREAMS: dict[str, tuple[str, list[range], Callable[..., Feeds]]] = {
    "minilm-f32": ("1x128", [range(1, 5), range(8, 256)], lambda batch, length: text(batch, length, True)),
    "bert-base-f16": ("1x128", [range(1, 5), range(8, 256)], text),
    "resnet50-f16": ("1", [range(160, 512)] * 2, lambda *sides: {"pixels": normal(F16, 1, 3, *sides)}),
    "mobilenetv3-f32": ("1", [range(160, 512)] * 2, lambda *sides: {"pixels": normal(F32, 1, 3, *sides)}),
    "piper-f32": ("128", [range(30, 250)], phonemes),
}


def write(name: str, folder: Path) -> Path:
    """The suite's model, with any height and width allowed."""
    path = WORKLOADS[f"{name}/{STREAMS[name][0]}"].write(folder, {})
    model = onnx.load(path, load_external_data=False)
    for image in (port for port in model.graph.input if port.name == "pixels"):
        for size, side in zip(image.type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
            size.dim_param = side
    del model.graph.value_info[:]
    path.with_stem("free").write_bytes(model.SerializeToString())
    return path.with_stem("free")


def shuffled_shapes(ranges: list[range], count: int) -> list[tuple[int, ...]]:
    lengths = [len(sizes) for sizes in ranges]
    order = np.random.default_rng(0).permutation(np.prod(lengths))[:count]
    return [tuple(sizes[at] for sizes, at in zip(ranges, np.unravel_index(n, lengths), strict=True)) for n in order]


def milliseconds(session: sardonyx.InferenceSession, feeds: Feeds) -> float:
    start = time.perf_counter()
    session.run(None, feeds)
    return (time.perf_counter() - start) * 1e3


def times(session: sardonyx.InferenceSession, draw: Callable[..., Feeds], shape: tuple[int, ...]) -> list[float]:
    """Of a shape's first three runs, of its later ones back to back, and of a later one on new inputs."""
    feeds = draw(*shape)
    runs = [milliseconds(session, feeds) for _ in range(6)]
    return [*runs[:3], statistics.median(runs[3:]), milliseconds(session, draw(*shape))]


def trial(name: str, model: Path) -> list[list[float]]:
    _, ranges, draw = STREAMS[name]
    _, session = open_session("sardonyx", model)
    return [times(session, draw, shape) for shape in shuffled_shapes(ranges, WARM + TIMED)][WARM:]


def report(name: str, trials: list[list[list[float]]]) -> None:
    first, second, third, back_to_back, on_new_inputs = np.median(trials, axis=0).T
    ratios = {
        "first run over a later one on new inputs": first / on_new_inputs,
        "first run over later ones back to back": first / back_to_back,
        "second run over those": second / back_to_back,
        "third run over those": third / back_to_back,
    }
    for what, ratio in ratios.items():
        median, high, most = np.percentile(ratio, [50, 90, 100])
        print(f"{name}: {what}: {median:.2f}, {high:.2f} and at most {most:.2f}", flush=True)


def watch_memory(model: Path) -> None:
    _, session = open_session("sardonyx", model)
    for count, (batch, length) in enumerate(shuffled_shapes([range(1, 21), range(8, 508)], 10_000), 1):
        session.run(None, text(batch, length, True))
        if count % 2000 == 0:
            print(f"minilm-f32 after {count} shapes: {memory()}", flush=True)


def main() -> None:
    args = command_line(__doc__, "the models' names").parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as apart:
        for name in filter(re.compile(args.only).search, STREAMS):
            model = write(name, args.models)
            report(name, list(apart.map(trial, [name] * PROCESSES, [model] * PROCESSES)))
            if name == "minilm-f32":
                apart.submit(watch_memory, model).result()


if __name__ == "__main__":
    main()
