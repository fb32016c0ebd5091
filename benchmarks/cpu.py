"""Times the CPU back end beside ONNX Runtime's, each with its default threads and in a process of its own."""

import importlib
from pathlib import Path

from measures import Sample, distance, median_ms, samples
from script import apart, command_line
from workloads import F16, WORKLOADS, Feeds, decoder, pixels, text

# For each row: a workload that writes its model, and its inputs.
ROWS: dict[str, tuple[str, Feeds]] = {
    "MiniLM 1x128": ("minilm-f32/1x128", text(1, 128, True)),
    "MiniLM 16x256": ("minilm-f32/1x128", text(16, 256, True)),
    "int8 MiniLM 1x128": ("minilm-int8/1x128", text(1, 128, True)),
    "int8 MiniLM 16x256": ("minilm-int8/1x128", text(16, 256, True)),
    "int4 Llama 1": ("llama-1b-int4/decode", decoder(range(16), 8, 64, 1, 512)),
    "int4 Llama 64": ("llama-1b-int4/decode", decoder(range(16), 8, 64, 64, 0)),
    "ResNet-50 1": ("resnet50-f16/1", pixels(F16, 1)),
    "ResNet-50 8": ("resnet50-f16/1", pixels(F16, 8)),
}


def measure(module: str, model: Path, feeds: Feeds) -> tuple[float, list[Sample]]:
    session = importlib.import_module(module).InferenceSession(str(model), providers=["CPUExecutionProvider"])
    outputs = samples(session, session.run(None, feeds))
    return median_ms(lambda: session.run(None, feeds)), outputs


def main() -> None:
    folder = command_line(__doc__).parse_args().models
    for name, (workload, feeds) in ROWS.items():
        model = WORKLOADS[workload].write(folder, feeds)
        (ours, seen), (theirs, reference) = (apart(measure, api, model, feeds) for api in ("sardonyx", "onnxruntime"))
        error = max(map(distance, seen, reference))
        print(f"{name:18} {ours:7.1f} ms  ORT {theirs:7.1f} ms  {ours / theirs:.2f}x its time  error {error:.1e}")


if __name__ == "__main__":
    main()
