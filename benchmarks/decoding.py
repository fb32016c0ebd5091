"""Times the suite's decoders where its own rows do not look, in milliseconds.

    decoding.py --engines sardonyx,ort,ort-tuned --only llama

step      the suite's row: one token after 512
batchN    that step for N texts
promptN   N tokens after 512
cacheN    one token at the end of a cache of N
growing   steps around 512 tokens whose attention mask is one longer each time, which ONNX Runtime can't replay
generate  a token from Sardonyx's generator in Python, around 512 tokens, and its ratio to the step
memory    the device memory that a generator holds, and its ratio to the weights and the cache
bound     a step of GPT-2 or T5 whose caches grow and are fed back through IO binding, as Optimum does it
plain     the same through `run`, with the caches in NumPy

`error` is the relative distance of the logits from the first engine's. Nothing else should be using the GPU.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

import sardonyx
from engines import open_session
from measures import Sample, distance, median_ms
from script import apart, command_line
from soak import device_bytes
from workloads import F16, KV_CAPACITY, WORKLOADS, Feeds

MODELS = ("smollm2-135m-f16", "llama-1b-f16", "llama-1b-int4")
FED_BACK = ("untuned/gpt2/small", "untuned/t5-decoder/small", "untuned/t5-decoder/large")
PAST, GENERATED, LONG_CACHE = 512, 128, 8192
COUNTS = (2, 4, 8, 16, 32, 64)
# How many texts, new tokens and earlier tokens there are, and how many the cache has room for.
SHAPES = {
    "step": (1, 1, PAST, KV_CAPACITY),
    "growing": (1, 1, PAST, KV_CAPACITY),
    f"cache{LONG_CACHE}": (1, 1, LONG_CACHE - 1, LONG_CACHE),
    **{f"batch{count}": (count, 1, PAST, KV_CAPACITY) for count in COUNTS},
    **{f"prompt{count}": (1, count, PAST, KV_CAPACITY) for count in COUNTS},
}
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top-p": {"temperature": 0.7, "top_k": 0, "top_p": 0.9},
    "all": {"temperature": 0.7, "top_k": 0},
}


def bind(api: Any, session: Any, row: str, key_heads: int, head_size: int) -> tuple[Any, Any]:
    """A binding that updates the caches in place, and its logits."""
    batch, new, past, capacity = SHAPES[row]
    random, binding = np.random.default_rng(0), session.io_binding()
    cache = random.standard_normal((1, key_heads, capacity, head_size)).astype(F16).repeat(batch, 0)
    mask = np.tile(np.arange(capacity) < past + new, (batch, 1)).astype(np.int64)
    feeds = {"input_ids": random.integers(1000, 20000, (batch, new)), "attention_mask": mask}
    for name in (port.name for port in session.get_inputs()):
        value = api.OrtValue.ortvalue_from_numpy(feeds.get(name, cache), "cuda", 0)
        binding.bind_ortvalue_input(name, value)
        if name not in feeds:
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
    logits = api.OrtValue.ortvalue_from_shape_and_type((batch, new, session.get_outputs()[0].shape[2]), F16, "cuda", 0)
    binding.bind_ortvalue_output("logits", logits)
    return binding, logits


def stepper(api: Any, session: Any, binding: Any, row: str) -> Callable[[], None]:
    lengths = range(PAST // 2, PAST * 3 // 2) if row == "growing" else ()
    masks = itertools.cycle([api.OrtValue.ortvalue_from_numpy(np.ones((1, n), np.int64), "cuda", 0) for n in lengths])

    def step() -> None:
        if lengths:
            binding.bind_ortvalue_input("attention_mask", next(masks))
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    return step


@functools.cache
def cache_shape(name: str) -> tuple[int, int, int]:
    """How many caches there are, their heads, and a head's size."""
    feeds = WORKLOADS[f"{name}/decode"].feeds()
    assert isinstance(feeds, dict)
    _, heads, _, size = feeds["past_key_values.0.key"].shape
    return len(feeds) - 2, heads, size


def with_long_context(model: Path) -> Path:
    """A copy beside the model whose rotary tables serve the longest cache."""
    graph = onnx.load(model, load_external_data=False)
    for table in (tensor for tensor in graph.graph.initializer if tensor.name in ("cos_cache", "sin_cache")):
        rows = numpy_helper.to_array(table, str(model.parent))
        table.CopyFrom(numpy_helper.from_array(np.resize(rows, (LONG_CACHE, rows.shape[1])), table.name))
    model.with_stem("long").write_bytes(graph.SerializeToString())
    return model.with_stem("long")


def open_for(engine: str, model: Path, row: str) -> tuple[Any, Any]:
    """ONNX Runtime replays only if every size is frozen."""
    batch, new, _, capacity = SHAPES[row]
    sizes = {"batch_size": batch, "sequence_length": new, "kv_cache_dim": cache_shape(model.parent.name)[2]}
    sizes |= {"past_sequence_length": capacity, "total_sequence_length": capacity}
    return open_session(engine, model, sizes if engine == "ort-tuned" and row != "growing" else None)


def time_row(engine: str, model: Path, row: str) -> tuple[float, Sample]:
    api, session = open_for(engine, model, row)
    binding, logits = bind(api, session, row, *cache_shape(model.parent.name)[1:])
    step = stepper(api, session, binding, row)
    step()
    values = logits.numpy()
    return median_ms(step), (values.shape, values.ravel()[::7].astype(np.float64))


def feed_back(api: Any, session: Any, first: Feeds, is_bound: bool) -> Iterator[None]:
    """Steps without end. A text starts anew only once a session has forgotten its sizes."""
    names = [port.name for port in session.get_outputs()]
    start = {
        name: api.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in first.items() if is_bound and x.ndim == 4
    }
    while True:
        feeds: dict[str, Any] = first | start
        for _ in range(2 * GENERATED):
            if is_bound:
                binding = session.io_binding()
                for name, x in feeds.items():
                    (binding.bind_ortvalue_input if name in start else binding.bind_cpu_input)(name, x)
                for name in names:
                    binding.bind_output(name, "cuda")
                session.run_with_iobinding(binding)
                binding.synchronize_outputs()
                outputs = binding.get_outputs()
            else:
                outputs = session.run(None, feeds)
            feeds |= {
                name.replace("present", "past_key_values"): x for name, x in zip(names[1:], outputs[1:], strict=True)
            }
            if "position_ids" in feeds:
                feeds["position_ids"] = feeds["position_ids"] + 1
                feeds["attention_mask"] = np.ones((1, feeds["attention_mask"].shape[1] + 1), np.int64)
            yield


def time_fed_back(engine: str, name: str, folder: Path) -> None:
    feeds = WORKLOADS[name].feeds()
    assert isinstance(feeds, dict)
    api, session = open_session(engine, WORKLOADS[name].write(folder, feeds))
    for label in ("bound", "plain"):
        ms = median_ms(feed_back(api, session, feeds, label == "bound").__next__)
        print(f"{f'{name}/{label}':31} {engine:9} ms={ms:.4g}", flush=True)


def open_generator(model: Path, vocabulary: int) -> sardonyx.Generator:
    """Adds what the model builder writes beside a model. A token's text is its number."""
    decoder = {"filename": model.name, "head_size": cache_shape(model.parent.name)[2]}
    about = {"context_length": LONG_CACHE, "vocab_size": vocabulary, "decoder": decoder}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    words = {"type": "BPE", "vocab": {str(token): token for token in range(vocabulary)}, "merges": []}
    files = {
        "genai_config": {"model": about, "search": {"past_present_share_buffer": True}},
        "tokenizer": {"version": "1.0", "added_tokens": [], "decoder": byte_level, "model": words},
    }
    for name, content in files.items():
        (model.parent / f"{name}.json").write_text(json.dumps(content))
    return sardonyx.Generator(model.parent, ["CUDAExecutionProvider"])


def freed_by_dropping(held: list[object]) -> int:
    before = device_bytes()
    held.clear()
    return before - device_bytes()


def time_generator(model: Path, vocabulary: int, step_ms: float) -> None:
    name, generator = model.parent.name, open_generator(model, vocabulary)
    prompt = np.random.default_rng(0).integers(1000, 20000, LONG_CACHE // 2).tolist()

    def endless(sampling: dict[str, Any]) -> Iterator[object]:
        while True:
            yield from generator.generate(prompt[: PAST - GENERATED // 2], max_tokens=GENERATED, **sampling)

    for label, sampling in SAMPLINGS.items():
        token_ms = median_ms(endless(sampling).__next__)
        print(f"{name}/generate-{label:8} ms={token_ms:.4g} of_step={token_ms / step_ms:.3f}", flush=True)

    held: list[Any] = [generator.generate(prompt, max_tokens=LONG_CACHE, temperature=1)]
    generator = None  # type: ignore[assignment]
    list(itertools.islice(held[0], 4))
    needed = (model.parent / "weights.bin").stat().st_size + np.prod(cache_shape(name)) * LONG_CACHE * 2
    used = freed_by_dropping(held)
    print(f"{name}/memory MiB={used >> 20} of_weights_and_cache={used / needed:.3f}", flush=True)


def main() -> None:
    parser = command_line(__doc__, "names such as llama-1b-f16/batch8")
    parser.add_argument("--engines", default="sardonyx", help="sardonyx, ort or ort-tuned")
    args = parser.parse_args()
    first: dict[str, Sample]
    for name in MODELS:
        rows = [row for row in SHAPES if re.search(args.only, f"{name}/{row}")]
        if not rows:
            continue
        model, first = with_long_context(WORKLOADS[f"{name}/decode"].write(args.models, {})), {}
        for row, engine in itertools.product(rows, args.engines.split(",")):
            ms, logits = apart(time_row, engine, model, row)
            error = distance(logits, first.setdefault(row, logits))
            print(f"{f'{name}/{row}':31} {engine:9} ms={ms:.4g} error={error:.2g}", flush=True)
            if (engine, row) == ("sardonyx", "step"):
                apart(time_generator, model, logits[0][2], ms)
    for name, engine in itertools.product(filter(re.compile(args.only).search, FED_BACK), args.engines.split(",")):
        apart(time_fed_back, engine, name, args.models)


if __name__ == "__main__":
    main()
