"""What speech models need: lengths that depend on data at little cost, and a published voice."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from harness import CPU, F32, Backend, assert_close, model, normal, take_counters


def test_a_mask_is_searched_once(backend: Backend, random: np.random.Generator) -> None:
    nodes = "m = Greater(x, zero) o = Not(m) a = NonZero(o) b = NonZero(m) c = NonZero(o) d = NonZero(m)"
    signature = "(float[n, 3] x) => (int64[2, ?] y)"
    session = backend.open(model(signature, nodes, "y = Concat<axis = 1>(a, b, c, d)", zero=F32.type(0)))
    once = backend.open(model(signature, nodes.split(" b =")[0], "y = Concat<axis = 1>(a, a)", zero=F32.type(0)))
    for x in normal(random, F32, 7, 3), normal(random, F32, 12, 3), np.ones((5, 3), F32), np.zeros((5, 3), F32):
        want = np.concatenate([np.argwhere(x <= 0), np.argwhere(x > 0)] * 2).T
        assert_close(session.run(None, {"x": x})[0], want)
    if backend.name == "emulator":
        waits = []
        for each in once, once, session:
            take_counters()
            each.run(None, {"x": x})
            waits.append(take_counters("synchronizations"))
        assert waits[1] == waits[2]


@pytest.mark.on("emulator")
def test_short_lengths_share_their_kernels(backend: Backend, random: np.random.Generator) -> None:
    made = model(
        "(float[1, 16, n] x) => (float[1, 16, ?] y)",
        "s = Softmax(x) t = CumSum(s, last) c = Conv<pads = [2, 2], dilations = [2]>(t, w)",
        "y = ConvTranspose<strides = [2], pads = [1, 0]>(c, w)",
        opset=22,
        w=normal(random, F32, 16, 16, 3),
        last=np.array(-1),
    )
    session, reference = backend.open(made), onnxruntime.InferenceSession(made.SerializeToString(), providers=[CPU])
    session.run(None, {"x": normal(random, F32, 1, 16, 32)})
    take_counters()
    for length in 7, 30, 129, 260:
        feeds = {"x": normal(random, F32, 1, 16, length)}
        assert_close(session.run(None, feeds)[0], reference.run(None, feeds)[0], rtol=1e-4, atol=1e-4)
    assert not take_counters("compilations")


@pytest.mark.on("cpu")
def test_a_published_piper_voice(backend: Backend, random: np.random.Generator) -> None:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    session, reference = backend.open(path), onnxruntime.InferenceSession(path, providers=[CPU])
    feeds = {"input": random.integers(1, 130, (1, 16)), "input_lengths": np.array([16])}
    quiet, noisy = (feeds | {"scales": np.array([noise, 1, 0], F32)} for noise in (0, 0.667))
    assert_close(session.run(None, quiet)[0], reference.run(None, quiet)[0], atol=1e-4)
    assert not np.array_equal(session.run(None, noisy)[0], session.run(None, noisy)[0])
