"""Whole decoders, against ONNX Runtime on the CPU."""

import re
from typing import Any

import numpy as np
import pytest

from decoders import KINDS, Decoder, each_kind, empty_states, present
from harness import (
    F16,
    Backend,
    assert_near,
    bind,
    kernels,
    oracle,
    take_counters,
)

Feeds = dict[str, np.ndarray]
Random = np.random.Generator


def tokens(decoder: Decoder, batch: int, new: int, past: int) -> Feeds:
    ids = decoder.random.integers(0, decoder.vocabulary, (batch, new))
    return {"input_ids": ids, "attention_mask": np.ones((batch, past + new), np.int64)}


@each_kind
@pytest.mark.parametrize("batch", [1, pytest.param(3, marks=pytest.mark.grid)])
def test_a_growing_cache_fed_back(backend: Backend, random: Random, kind: str, batch: int) -> None:
    decoder = Decoder(random, **KINDS[kind])
    graph, states, past = decoder.build(), empty_states(decoder, batch, 0), 0
    session = backend.open(graph)
    for new in (5, 1, 1, 1):
        feeds = tokens(decoder, batch, new, past) | states
        if backend.name == "emulator":
            take_counters()
        got = session.run(None, feeds)
        if backend.name == "emulator" and past > 5:
            assert take_counters("compilations") == {}
        for ours, theirs in zip(got, oracle(graph).run(None, feeds), strict=True):
            assert_near(ours, theirs, 12)
        states, past = dict(zip(states, got[1:], strict=True)), past + new


@each_kind
def test_a_cache_updated_in_place(backend: Backend, random: Random, kind: str) -> None:
    decoder = Decoder(random, **KINDS[kind])
    graph, theirs, past = decoder.build(), empty_states(decoder, 1, 0), 0
    session = backend.open(graph)
    unused = {
        name: x + np.float16("nan") * (x.ndim == 4) if "key_values" in name else x
        for name, x in empty_states(decoder, 1, 12).items()
    }
    states = {name: backend.value(x) for name, x in unused.items()}
    binding = bind(session, states, {present(name): value for name, value in states.items()})
    for new in (4, 3, 1, 1, 1, 1, 1):
        feeds = tokens(decoder, 1, new, past)
        inputs, logits = (
            {name: backend.value(x) for name, x in feeds.items()},
            backend.value(np.zeros((1, new, decoder.vocabulary), F16)),
        )
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output("logits", logits)
        if backend.name == "emulator":
            take_counters()
        session.run_with_iobinding(binding)
        if backend.name == "emulator" and past > 8:
            counters = take_counters("copies", "graphs_built", "graph_launches", "kernel_launches")
            assert counters == {"graph_launches": 1}
        elif backend.name == "emulator":
            # No graphs are made for sizes that may never come, since they take device memory.
            assert take_counters("graphs_built").get("graphs_built", 0) <= 4
        want, *results = oracle(graph).run(None, feeds | theirs)
        assert_near(logits.numpy(), want, 16)
        theirs, past = dict(zip(theirs, results, strict=True)), past + new
    for name, value in states.items():
        assert_near(value.numpy(), theirs[name], 16)


@pytest.mark.on("emulator", "gpu")
@pytest.mark.parametrize("bits", [None, 4])
def test_a_tied_embedding_is_stored_once(backend: Backend, random: Random, bits: int | None) -> None:
    decoder = Decoder(random, layers="a", bits=bits, vocabulary=200_000 if bits else 60_000)
    graph, feeds = decoder.build(), tokens(decoder, 1, 1, 0) | empty_states(decoder, 1, 0)
    session = backend.open(graph, gpu_mem_limit=graph.ByteSize() * 3 // 2)
    # A run that skips the logits has a plan without the product by the embedding.
    (key,) = session.run(["present.0.key"], feeds)
    assert_near(session.run(None, feeds)[1], key, 2)


def test_a_hybrid_prompt_in_chunks(backend: Backend, random: Random) -> None:
    decoder = Decoder(random, layers="r", heads=2, size=64)
    graph, feeds = decoder.build(), tokens(decoder, 1, 40, 0) | empty_states(decoder, 1, 0)
    for ours, theirs in zip(backend.open(graph).run(None, feeds), oracle(graph).run(None, feeds), strict=True):
        assert_near(ours, theirs, 12)


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("options", "new", "families"),
    [
        ({"layers": "a"}, 1, "rows map projection step projection projection projection projection"),
        ({"layers": "a", "bits": 4}, 1, "rows map projection step projection projection projection projection"),
        ({"layers": "r"}, 1, "map projection map recurrence projection projection projection projection"),
        (
            {"layers": "a", "bits": 4},
            40,
            ".* map attention projection_tiles rows projection_tiles projection_tiles rows projection_tiles",
        ),
        ({"layers": "a"}, 40, ".* attention product rows product product rows product"),
        ({"layers": "r", "size": 64}, 40, ".* recurrence_chunks .*"),
    ],
)
def test_the_kernels_of_a_layer(random: Random, options: dict[str, Any], new: int, families: str) -> None:
    sizes = {"b": 1, "new": new, "all": 64} | ({"past": 64} if options["layers"] == "a" else {})
    launches = kernels(Decoder(random, heads=8, **options).build(), **sizes)
    planned = [re.sub(r"_(?!tiles|chunks).*", "", name) for name in launches]
    assert re.fullmatch(families, " ".join(planned)), planned
