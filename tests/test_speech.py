"""Published speech models. The phase of Kokoro's waveform is chaotic, so its spectrograms are compared."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from harness import F32, Backend, assert_close, download, normal, oracle

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
TEXTS = [[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0], [0, 52, 156, 86, 61, 4, 0]]


def spectrogram(waveform: np.ndarray) -> np.ndarray:
    return np.abs(np.fft.rfft(sliding_window_view(waveform.ravel(), 1024)[::256] * np.hanning(1024)))


def utterances(random: np.random.Generator) -> list[dict[str, np.ndarray]]:
    style = normal(random, F32, 1, 256, scale=0.1)
    return [{"input_ids": np.array([text]), "style": style, "speed": np.ones(1, F32)} for text in TEXTS]


@pytest.mark.on("cpu")
def test_kokoro_is_about_as_close_to_onnxruntime_as_that_is_to_itself(
    backend: Backend, random: np.random.Generator
) -> None:
    path = download(KOKORO, "onnx/model.onnx")
    sessions = backend.open(path), oracle(path), oracle(path, optimized=False)
    feeds = utterances(random)
    ours, optimized, unoptimized = (np.concatenate([spectrogram(x.run(None, f)[0]) for f in feeds]) for x in sessions)
    assert np.linalg.norm(ours - optimized) < 1.5 * np.linalg.norm(unoptimized - optimized)


@pytest.mark.on("cpu")
def test_quantized_kokoro_sounds_like_onnxruntime(backend: Backend, random: np.random.Generator) -> None:
    """A rounding can change a sound's length, so only the lengths and the mean spectra are compared."""
    path, feeds = download(KOKORO, "onnx/model_quantized.onnx"), utterances(random)[0]
    sessions = backend.open(path), oracle(path)
    ours, theirs = (spectrogram(session.run(None, feeds)[0]) for session in sessions)
    assert len(ours) == pytest.approx(len(theirs), rel=0.05)
    assert np.corrcoef(ours.mean(0), theirs.mean(0))[0, 1] > 0.9


@pytest.mark.on("cpu")
def test_a_published_piper_voice(backend: Backend, random: np.random.Generator) -> None:
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    session, reference = backend.open(path), oracle(path)
    feeds = {"input": random.integers(1, 130, (1, 16)), "input_lengths": np.array([16])}
    quiet, noisy = (feeds | {"scales": np.array([noise, 1, 0], F32)} for noise in (0, 0.667))
    assert_close(session.run(None, quiet)[0], reference.run(None, quiet)[0], atol=1e-4)
    assert not np.array_equal(session.run(None, noisy)[0], session.run(None, noisy)[0])
