"""Quantizes ResNet-50 and BERT with `onnxruntime.quantization`, and times each form beside its float16 twin.

    quantized.py --only 'resnet.*qdq'

Exits 1 if a form takes more than twice its twin's time. `error` is the relative distance from ONNX Runtime on the CPU,
and `rounding` that of ONNX Runtime's own answers with and without its graph optimizations.
"""

import logging
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnxruntime import quantization

from engines import bind, open_session
from measures import distance, median_ms, samples
from script import command_line
from workloads import WORKLOADS, Feeds

MOST_RATIO = 2
SIZES = {"resnet50-f16": ("1", "64"), "bert-base-f16": ("1x128", "32x384")}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self.rest = iter([feeds])

    def get_next(self) -> Feeds | None:
        return next(self.rest, None)


def dynamic(source: Path, target: Path, feeds: Feeds) -> None:
    quantization.quantize_dynamic(source, target)


def static(form: quantization.QuantFormat, source: Path, target: Path, feeds: Feeds) -> None:
    quantization.quantize_static(source, target, Calibration(feeds), form)


FORMS: dict[str, Callable[[Path, Path, Feeds], None]] = {
    "dynamic": dynamic,
    "qdq": partial(static, quantization.QuantFormat.QDQ),
    "qoperator": partial(static, quantization.QuantFormat.QOperator),
}


def widened(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with float32 in place of float16."""
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    for tensor in [*model.graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if (attribute.name, attribute.i) == ("to", TensorProto.FLOAT16):
            attribute.i = TensorProto.FLOAT
    for value in [*model.graph.input, *model.graph.output]:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    del model.graph.value_info[:]
    return model


def draw(name: str, size: str) -> tuple[Feeds, Feeds]:
    """The twin's inputs, and the same in float32."""
    feeds = WORKLOADS[f"{name}/{size}"].feeds()
    assert isinstance(feeds, dict)
    return feeds, {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in feeds.items()}


def quantize(twin: Path, form: str, feeds: Feeds) -> Path:
    target = twin.with_stem(form)
    if not target.exists():
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder) / "float32.onnx"
            onnx.save(widened(onnx.load(twin)), source)
            FORMS[form](source, target, feeds)
    return target


def time_ms(model: Path, feeds: Feeds) -> float:
    api, session = open_session("sardonyx", model)
    return median_ms(bind(api, session, feeds, session.run(None, feeds))[0])


def errors(model: Path, feeds: Feeds) -> str:
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = [onnxruntime.InferenceSession(model, plain, ["CPUExecutionProvider"])]
    sessions += [open_session(engine, model)[1] for engine in ("sardonyx-default", "ort-cpu")]
    want, ours, optimized = (samples(session, session.run(None, feeds))[0] for session in sessions)
    return f"error={distance(ours, want):.3g} rounding={distance(optimized, want):.3g}"


def main() -> int:
    args = command_line(__doc__, "MODEL/FORM").parse_args()
    logging.disable(logging.WARNING)
    ratios = []
    for name, sizes in SIZES.items():
        for form in (form for form in FORMS if re.search(args.only, f"{name}/{form}")):
            small = draw(name, sizes[0])[1]
            twin = WORKLOADS[f"{name}/{sizes[0]}"].write(args.models, small)
            model = quantize(twin, form, small)
            for size in sizes:
                twin_ms, ms = map(time_ms, (twin, model), draw(name, size))
                ratios.append(ms / twin_ms)
                print(f"{name}/{form}/{size} gpu_ms={ms:.4g} twin_ms={twin_ms:.4g} ratio={ratios[-1]:.2f}", flush=True)
            print(f"{name}/{form} {errors(model, small)}", flush=True)
    return 0 if ratios and max(ratios) <= MOST_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
