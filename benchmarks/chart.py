"""Draws the README's chart from the results of race.py, and prints the geometric mean. Needs matplotlib.

chart.py results.json docs/speed.svg
"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from race import read_targets


def speedups(rows: list[dict]) -> dict[str, float]:
    """For each model row that has a target with its tensors on the GPU, ONNX Runtime's best time over ours."""
    times = {(row["workload"], row["engine"]): row["gpu_ms"] for row in rows if "gpu_ms" in row}
    names = [line["workload"] for line in read_targets() if line["figure"] == "gpu_ms"]
    return {
        name: min(times[name, peer] for peer in ("ort", "ort-tuned") if (name, peer) in times) / times[name, "sardonyx"]
        for name in names
        if not name.startswith("op/")
    }


def draw(ratios: dict[str, float], out: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.family": "sans-serif", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.22 * len(ratios) + 0.7), layout="constrained")
    names = sorted(ratios, key=ratios.__getitem__)
    bars = axes.barh(names, [ratios[name] - 1 for name in names], left=1, color="#b5442e")
    axes.bar_label(bars, [f"{ratios[name]:.1f}" for name in names], padding=3)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("times as fast as ONNX Runtime at its best")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    results, out = map(Path, sys.argv[1:])
    found = speedups(json.loads(results.read_text()))
    draw(found, out)
    print(f"geometric mean over {len(found)} rows: {statistics.geometric_mean(found.values()):.2f}")
