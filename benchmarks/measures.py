"""How every benchmark times a step and compares answers."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Sample = tuple[tuple[int, ...], np.ndarray]


def median_ms(step: Callable[[], object]) -> float:
    for seconds in (0.25, 0.5):  # The first pass raises the clocks and is dropped.
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < 5 or time.perf_counter() < end:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def samples(session: Any, outputs: list[np.ndarray]) -> list[Sample]:
    """Shapes and strided values. Key-value caches are left out: past their length they hold anything."""
    named = zip(session.get_outputs(), outputs, strict=True)
    kept = [x for output, x in named if not output.name.endswith((".key", ".value"))]
    return [(x.shape, x.ravel()[:: max(1, x.size >> 20) | 1].astype(np.float64)) for x in kept]


def distance(ours: Sample, theirs: Sample) -> float:
    if ours[0] != theirs[0] or not np.isfinite(ours[1]).all():
        return float("inf")
    return float(np.linalg.norm(ours[1] - theirs[1])) / max(float(np.linalg.norm(theirs[1])), 1e-30)
