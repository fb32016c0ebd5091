"""The published Kokoro speech model. Its waveform's phase is chaotic, so spectrograms are compared."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from harness import CPU, F32, Backend, normal

TEXTS = [[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 0], [0, 52, 156, 86, 61, 4, 0]]


def spectrogram(waveform: np.ndarray) -> np.ndarray:
    return np.abs(np.fft.rfft(sliding_window_view(waveform.ravel(), 1024)[::256] * np.hanning(1024)))


def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx"))


def utterances(random: np.random.Generator) -> list[dict[str, np.ndarray]]:
    style = normal(random, F32, 1, 256, scale=0.1)
    return [{"input_ids": np.array([text]), "style": style, "speed": np.ones(1, F32)} for text in TEXTS]


@pytest.mark.on("cpu")
def test_it_is_about_as_close_to_onnxruntime_as_that_is_to_itself(
    backend: Backend, random: np.random.Generator
) -> None:
    path, plain = download("model"), onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = [backend.open(path), *(onnxruntime.InferenceSession(path, x, providers=[CPU]) for x in (None, plain))]
    feeds = utterances(random)
    ours, optimized, unoptimized = (np.concatenate([spectrogram(x.run(None, f)[0]) for f in feeds]) for x in sessions)
    assert np.linalg.norm(ours - optimized) < 1.5 * np.linalg.norm(unoptimized - optimized)


@pytest.mark.on("cpu")
def test_the_quantized_form_sounds_like_onnxruntime(backend: Backend, random: np.random.Generator) -> None:
    """A rounding can change a sound's length, so only the lengths and the mean spectra are compared."""
    path, feeds = download("model_quantized"), utterances(random)[0]
    sessions = backend.open(path), onnxruntime.InferenceSession(path, providers=[CPU])
    ours, theirs = (spectrogram(session.run(None, feeds)[0]) for session in sessions)
    assert len(ours) == pytest.approx(len(theirs), rel=0.05)
    assert np.corrcoef(ours.mean(0), theirs.mean(0))[0, 1] > 0.9
