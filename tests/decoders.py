"""Tiny decoders with seeded weights, laid out as ONNX Runtime GenAI's model builder exports them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest

from harness import F16, F32, model, normal, spell

LETTERS = [chr(code) for code in range(ord("!"), ord("!") + 80)]
TEMPLATE = """{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ bos_token }}{{ message.role[0].upper() }}{{ message['content'].strip() }}{% endfor %}
{% if add_generation_prompt %}A{% endif %}"""
KINDS: dict[str, dict] = {"float16": {}, "int4": {"bits": 4}, "hybrid": {"layers": "ra", "heads": 8, "size": 16}}
each_kind = pytest.mark.parametrize("kind", KINDS)


@dataclass
class Decoder:
    """A layer is `a` for attention over a cache, or `r` for a convolution and a recurrence."""

    random: np.random.Generator
    layers: str = "aa"
    bits: int | None = None
    dtype: np.dtype = F16
    hidden: int = 64
    inner: int = 192
    vocabulary: int = 80
    heads: int = 4
    key_heads: int = 2
    size: int = 16
    context: int = 64
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    nodes: list[str] = field(default_factory=list)

    def weight(self, values: np.ndarray) -> str:
        self.weights[f"w{len(self.weights)}"] = values
        return f"w{len(self.weights) - 1}"

    def add(self, text: str, outputs: str = "{}") -> str:
        name = f"x{len(self.nodes)}"
        self.nodes.append(f"{outputs.format(name)} = {text}")
        return name

    def gains(self, count: int) -> str:
        return self.weight((1 + normal(self.random, F32, count, scale=0.1)).astype(self.dtype))

    def matrix(self, k: int, n: int) -> str:
        if self.bits is None:
            return self.weight(normal(self.random, self.dtype, k, n, scale=k**-0.5))
        values = self.random.integers(0, 256, (n, k // 32, 4 * self.bits), np.uint8)
        scales = normal(self.random, self.dtype, n, k // 32, scale=3.5 * k**-0.5 / 2**self.bits)
        return f"{self.weight(values)}, {self.weight(scales)}"

    def project(self, x: str, k: int, n: int, matrix: str = "", outputs: str = "{}") -> str:
        quantized = f"com.microsoft.MatMulNBits<K={k}, N={n}, bits={self.bits}, block_size=32>"
        return self.add(f"{quantized if self.bits else 'MatMul'}({x}, {matrix or self.matrix(k, n)})", outputs)

    def embed(self, matrix: str) -> str:
        if self.bits is None:
            return self.add(f"Gather({self.add(f'Transpose({matrix})')}, input_ids)")
        values, scales = matrix.split(", ")
        rows = self.add(f"Reshape({values}, {self.weight(np.array([self.vocabulary, -1]))})")
        return self.add(
            f"com.microsoft.GatherBlockQuantized<bits={self.bits}, block_size=32>({rows}, input_ids, {scales})"
        )

    def attend(self, x: str, layer: int) -> str:
        angles = np.outer(np.arange(self.context), 100.0 ** -np.linspace(0, 1, self.size // 2))
        tables = ", ".join(self.weight(table(angles).astype(self.dtype)) for table in (np.cos, np.sin))
        packed = self.project(x, self.hidden, (self.heads + 2 * self.key_heads) * self.size)
        cache = f"past_key_values.{layer}"
        attended = self.add(
            f"com.microsoft.GroupQueryAttention<num_heads={self.heads}, kv_num_heads={self.key_heads}, do_rotary=1>"
            f'({packed}, "", "", "{cache}.key", "{cache}.value", last, total, {tables})',
            f'{{}}, "present.{layer}.key", "present.{layer}.value"',
        )
        return self.project(attended, self.heads * self.size, self.hidden)

    def recur(self, x: str, layer: int) -> str:
        width = self.heads * self.size
        mixed, gate, a, b = (self.project(x, self.hidden, n) for n in (3 * width, width, self.heads, self.heads))
        taps = self.weight(normal(self.random, self.dtype, 3 * width, 1, 4))
        mixed = self.add(f"Transpose<perm=[0, 2, 1]>({mixed})")
        mixed = self.add(
            f'com.microsoft.CausalConvWithState<activation="silu">({mixed}, {taps}, "", "past.{layer}.conv")',
            f'{{}}, "present.{layer}.conv"',
        )
        mixed = self.add(f"Transpose<perm=[0, 2, 1]>({mixed})")
        parts = self.add(f"Split<axis=-1, num_outputs=3>({mixed})", "{0}q, {0}k, {0}v")
        by_head, joined = self.weight(np.array([0, 0, self.heads, -1])), self.weight(np.array([0, 0, -1]))
        heads = (self.add(f"Reshape({parts}{part}, {by_head})") for part in "qk")
        query, key = [self.add(f"Reshape({self.add(f'LpNormalization({x})')}, {joined})") for x in heads]
        query = self.add(f"Mul({query}, {self.weight(np.array(self.size**-0.5, self.dtype))})")
        shift, rate = (
            self.weight(normal(self.random, F32, self.heads)),
            self.weight(-self.random.random(self.heads, F32)),
        )
        gates = self.add(f"com.microsoft.LinearAttentionGate({a}, {shift}, {rate}, {b})", "{0}a, {0}b")
        output = self.add(
            f"com.microsoft.LinearAttention<q_num_heads={self.heads}, kv_num_heads={self.heads}, scale=1.0>"
            f'({query}, {key}, {parts}v, "past.{layer}.recurrent", {gates}a, {gates}b)',
            f'{{}}, "present.{layer}.recurrent"',
        )
        output = self.add(f"com.microsoft.GatedRMSNorm({output}, {self.gains(self.size)}, {gate})")
        return self.project(output, width, self.hidden)

    def feed_forward(self, x: str) -> str:
        gate, up = (self.project(x, self.hidden, self.inner) for _ in range(2))
        activated = self.add(f"Mul({gate}, {self.add(f'Sigmoid({gate})')})")
        return self.project(self.add(f"Mul({activated}, {up})"), self.inner, self.hidden)

    def states(self, batch: int | str, length: int | str) -> dict[str, tuple[int | str, ...]]:
        """The shape of each input that the next step gets from this one."""
        shapes: dict[str, tuple[int | str, ...]] = {}
        for layer, kind in enumerate(self.layers):
            if kind == "a":
                cache = (batch, self.key_heads, length, self.size)
                shapes |= {f"past_key_values.{layer}.{part}": cache for part in ("key", "value")}
            else:
                shapes[f"past.{layer}.conv"] = (batch, 3 * self.heads * self.size, 3)
                shapes[f"past.{layer}.recurrent"] = (batch, self.heads, self.size, self.size)
        return shapes

    def build(self) -> onnx.ModelProto:
        one, tied = self.weight(np.array([1])), self.matrix(self.hidden, self.vocabulary)
        count = self.add(f"ReduceSum<keepdims=0>(attention_mask, {one})")
        self.add(f"Cast<to=6>({self.add(f'Sub({count}, {one})')})", "last")
        length = self.add(f"Gather({self.add('Shape(attention_mask)')}, {self.weight(np.array(1))})")
        self.add(f"Cast<to=6>({length})", "total")
        residual = self.embed(tied)
        x = self.add(f"SimplifiedLayerNormalization<axis=-1, epsilon=1e-5>({residual}, {self.gains(self.hidden)})")
        for layer, kind in enumerate(self.layers):
            for half in range(2):
                change = self.feed_forward(x) if half else (self.attend if kind == "a" else self.recur)(x, layer)
                norm = "com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>"
                x = self.add(f"{norm}({residual}, {change}, {self.gains(self.hidden)})", '{0}, "", "", {0}sum')
                residual = f"{x}sum"
        self.project(x, self.hidden, self.vocabulary, tied, "logits")

        def ports(shapes: dict[str, tuple[int | str, ...]]) -> str:
            return ", ".join(
                f'{spell(self.dtype)}[{",".join(map(str, shape))}] "{name}"' for name, shape in shapes.items()
            )

        results = {present(name): shape for name, shape in self.states("b", "all").items()}
        inputs = f"int64[b, new] input_ids, int64[b, all] attention_mask, {ports(self.states('b', 'past'))}"
        outputs = ports({"logits": ("b", "new", self.vocabulary)} | results)
        return model(f"({inputs}) => ({outputs})", *self.nodes, opset=22, **self.weights)


def present(past: str) -> str:
    """The output that becomes this input of the next step."""
    return "present." + past.split(".", 1)[1]


def empty_states(decoder: Decoder, batch: int, length: int) -> dict[str, np.ndarray]:
    return {
        name: np.zeros(tuple(map(int, shape)), decoder.dtype) for name, shape in decoder.states(batch, length).items()
    }


def write_folder(folder: Path, decoder: Decoder, shares_caches: bool = True, end: Any = ()) -> onnx.ModelProto:
    """Writes a folder like those of the model builder, whose tokens are the LETTERS."""
    graph = decoder.build()
    onnx.save(onnx.load_from_string(graph.SerializeToString()), folder / "model.onnx", save_as_external_data=True)
    about = {"context_length": decoder.context, "vocab_size": decoder.vocabulary, "eos_token_id": end}
    about["decoder"] = {"filename": "model.onnx", "head_size": decoder.size}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    vocabulary = {"type": "BPE", "vocab": {letter: number for number, letter in enumerate(LETTERS)}, "merges": []}
    files = {
        "genai_config": {"model": about, "search": {"past_present_share_buffer": shares_caches}},
        "tokenizer": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": vocabulary,
        },
        "tokenizer_config": {"bos_token": {"content": "#"}, "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return graph
