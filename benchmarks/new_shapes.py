"""Times the first run of a shape against later ones, and watches memory over many different shapes.

Prints the ratio's median, 90th percentile and maximum for each text encoder. Nothing else should be using the GPU.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import race
import sardonyx
from soak import memory
from workloads import WORKLOADS, Feeds, text

# Shapes that run before any is timed, and shapes that are timed.
WARM, TIMED = 10, 100


def milliseconds(session: sardonyx.InferenceSession, feeds: Feeds) -> float:
    start = time.perf_counter()
    session.run(None, feeds)
    return (time.perf_counter() - start) * 1e3


def shuffled_shapes(batches: int, lengths: int) -> list[tuple[int, int]]:
    order = np.random.default_rng(0).permutation(batches * lengths).tolist()
    return [(1 + number % batches, 8 + number // batches) for number in order]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir()) / "suite-models")
    args = parser.parse_args()
    args.models.mkdir(exist_ok=True)
    for name, types in (("bert-base-f16", False), ("minilm-f32", True)):
        _, session = race.open_session("sardonyx", WORKLOADS[f"{name}/1x128"].write(args.models, {}))
        ratios = []
        for shape in shuffled_shapes(4, 248)[: WARM + TIMED]:
            feeds = text(*shape, types)
            first, _, *later = (milliseconds(session, feeds) for _ in range(7))
            ratios.append(first / statistics.median(later))
        median, high, most = np.percentile(ratios[WARM:], [50, 90, 100])
        print(f"{name}: a new shape costs {median:.2f}, {high:.2f} and at most {most:.2f} times a repeated one")
    for count, shape in enumerate(shuffled_shapes(20, 500), 1):
        session.run(None, text(*shape, types))
        if count % 2000 == 0:
            print(f"{name} after {count} shapes: {memory()}", flush=True)


if __name__ == "__main__":
    main()
