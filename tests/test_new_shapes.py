"""A stream of new shapes: a first run amends a graph on the device, and later ones have graphs of their own."""

import numpy as np
import pytest

from harness import F16, Backend, assert_close, model, normal, oracle

LAYERS = 14


@pytest.mark.on("gpu")
def test_every_run_of_an_image_size_gives_the_same_bits(backend: Backend, random: np.random.Generator) -> None:
    layers = (f"c{i} = Conv<pads = [1, 1, 1, 1]>(v{i}, w{i % 2}) v{i + 1} = Tanh(c{i})" for i in range(LAYERS))
    weights = {f"w{i}": normal(random, F16, 64, 64, 3, 3, scale=0.04) for i in range(2)}
    made = model(f"(float16[1, 64, h, w] v0) => (float16[1, 64, h, w] v{LAYERS})", *layers, opset=22, **weights)
    session, reference = backend.open(made), oracle(made)
    for height, width in random.integers(9, 70, (20, 2)):
        feeds = {"v0": normal(random, F16, 1, 64, height, width)}
        first, *later = (session.run(None, feeds)[0] for _ in range(5))
        assert_close(first, reference.run(None, feeds)[0], atol=5e-3)
        for again in later:
            assert_close(again, first)
