"""Runs MiniLM on the GPU many times at mixed shapes, and then from several threads.

Prints the process's memory and the device's as it goes, which should level off, and the threads' throughput. Exits 1 if
an answer ever differs from the first one for the same input. Nothing else should be using the GPU.
"""

import ctypes
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import sardonyx
from script import command_line
from workloads import WORKLOADS, Feeds, text

SHAPES = 400


def device_bytes() -> int:
    """How much of the device's memory is in use, by any process."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if status := ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
        raise RuntimeError(f"cuMemGetInfo failed with CUDA error {status}")
    return total.value - free.value


def memory() -> str:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return f"host {resident >> 20} MiB, device {device_bytes() >> 20} MiB"


def is_steady(session: sardonyx.InferenceSession, runs: int) -> bool:
    """There are more shapes than a session keeps graphs for, so graphs come and go throughout."""
    random = np.random.default_rng(0)
    inputs = [text(1 + shape % 4, 8 + shape // 4, True) for shape in range(SHAPES)]
    first: dict[int, int] = {}
    for run, shape in enumerate(random.integers(0, SHAPES, runs).tolist(), 1):
        checksum = int(np.bitwise_xor.reduce(session.run(None, inputs[shape])[0].view(np.uint32), axis=None))
        if first.setdefault(shape, checksum) != checksum:
            print(f"run {run} differs from the first with the same input")
            return False
        if run % max(runs // 10, 1) == 0:
            print(f"{run:7} runs: {memory()}", flush=True)
    return True


def runs_per_second(session: sardonyx.InferenceSession, feeds: Feeds, threads: int, runs: int) -> float:
    def work(_: int) -> None:
        for _ in range(runs):
            session.run(None, feeds)

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(2):  # The first pass makes each thread's graphs and is dropped.
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
    return threads * runs / (time.perf_counter() - start)


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--runs", type=int, default=200_000)
    args = parser.parse_args()
    feeds = text(1, 128, True)
    model = WORKLOADS["minilm-f32/1x128"].write(args.models, feeds)
    session = sardonyx.InferenceSession(str(model), providers=[("CUDAExecutionProvider", {"use_tf32": 1})])
    steady = is_steady(session, args.runs)
    one, four = (runs_per_second(session, feeds, threads, min(args.runs, 1000)) for threads in (1, 4))
    print(f"1x128: {one:.0f} runs a second from one thread, {four:.0f} from four ({four / one:.2f} times)")
    return 0 if steady else 1


if __name__ == "__main__":
    sys.exit(main())
