"""Times the CPU back end beside ONNX Runtime's, each with its default threads and in a process of its own."""

import argparse
import importlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import race
from workloads import F16, WORKLOADS, Feeds, pixels, text

# For each row: a workload that writes its model, and its inputs.
ROWS: dict[str, tuple[str, Feeds]] = {
    "MiniLM 1x128": ("minilm-f32/1x128", text(1, 128, True)),
    "MiniLM 16x256": ("minilm-f32/1x128", text(16, 256, True)),
    "ResNet-50 1": ("resnet50-f16/1", pixels(F16, 1)),
    "ResNet-50 8": ("resnet50-f16/1", pixels(F16, 8)),
}


def measure(module: str, model: Path, feeds: Feeds) -> tuple[float, list[race.Sample]]:
    session = importlib.import_module(module).InferenceSession(str(model), providers=["CPUExecutionProvider"])
    outputs = race.samples(session, session.run(None, feeds))
    return race.median_ms(lambda: session.run(None, feeds)), outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path(tempfile.gettempdir()) / "suite-models")
    folder = parser.parse_args().models
    folder.mkdir(exist_ok=True)
    for name, (workload, feeds) in ROWS.items():
        model, results = WORKLOADS[workload].write(folder, feeds), []
        for module in ("sardonyx", "onnxruntime"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as apart:
                results.append(apart.submit(measure, module, model, feeds).result())
        (ours, seen), (theirs, reference) = results
        error = max(map(race.distance, seen, reference))
        print(f"{name:14} {ours:7.1f} ms  ORT {theirs:7.1f} ms  {ours / theirs:.2f}x its time  error {error:.1e}")


if __name__ == "__main__":
    main()
