"""Real programs written for ONNX Runtime, with nothing changed but what `import onnxruntime` gives them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from harness import MINILM, ROOT, Backend, assert_close, download

pytestmark = pytest.mark.on("cpu", "gpu")

TEXTS = ["A cat sleeps on the warm windowsill.", "Interest rates rose again this quarter.", "Hello", "Où est la gare ?"]


def with_engine(engine: str, program: str, folder: Path, swap: str = "sardonyx.patch_onnxruntime()") -> np.ndarray:
    """The `result` of a program that runs with `engine` in ONNX Runtime's place."""
    start = "import sys, numpy, sardonyx\n" + (swap if engine == "sardonyx" else "")
    end = f"\nassert type(session).__module__.startswith('{engine}')\nnumpy.save('result.npy', result)"
    subprocess.run([sys.executable, "-c", start + program + end], cwd=folder, check=True)
    return np.load(folder / "result.npy")


def fastembed(minilm: Path, provider: str) -> str:
    for name in ("config.json", "tokenizer_config.json", "special_tokens_map.json"):
        download(MINILM, name)
    return f"""
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf={MINILM!r}), 384)
embedder = TextEmbedding("minilm", cache_dir=".", specific_model_path={str(minilm)!r}, providers=[{provider!r}])
result, session = numpy.array(list(embedder.embed({TEXTS!r}))), embedder.model.model
"""


def test_fastembed_embeds_text(backend: Backend, minilm: Path, tmp_path: Path) -> None:
    want = with_engine("onnxruntime", fastembed(minilm, "CPUExecutionProvider"), tmp_path)
    assert want.shape == (len(TEXTS), 384)
    assert_close(with_engine("sardonyx", fastembed(minilm, backend.provider), tmp_path), want, atol=1e-5)


def test_piper_speaks_a_sentence(backend: Backend, tmp_path: Path) -> None:
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, _ = (str(download("rhasspy/piper-voices", file)) for file in (name, f"{name}.json"))

    def speak(engine: str, cuda: bool) -> np.ndarray:
        program = f"""
from piper import PiperVoice, SynthesisConfig
voice = PiperVoice.load({voice!r}, use_cuda={cuda})
(sentence,) = voice.synthesize("The river left its banks.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
result, session = sentence.audio_float_array, voice.session
"""
        return with_engine(engine, program, tmp_path, swap="sys.modules['onnxruntime'] = sardonyx")

    got, want = speak("sardonyx", backend.name == "gpu"), speak("onnxruntime", False)
    assert got.shape == want.shape and len(want) > 22050
    assert np.linalg.norm(got - want) < 1e-3 * np.linalg.norm(want)


@pytest.mark.on("cpu")
def test_ray_example_with_two_workers(minilm: Path, tmp_path: Path) -> None:
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS * 8}), tmp_path / "texts.parquet")
    # These keep Ray to this machine. Without a cluster file in the home folder it asks the clouds' metadata services
    # where it is, even with its usage statistics off, and without the variable for clusters it leaves loopback.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    local = {"HOME": str(tmp_path), "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
    local |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HF_HUB_CACHE": str(minilm.parents[2]), "HF_HUB_OFFLINE": "1"}
    example = [sys.executable, str(ROOT / "examples" / "embed_with_ray.py"), "texts.parquet", str(tmp_path / "out")]
    subprocess.run([*example, "--cpu-workers=2", "--batch-size=4"], cwd=tmp_path, env=os.environ | local, check=True)

    want = dict(
        zip(TEXTS, with_engine("onnxruntime", fastembed(minilm, "CPUExecutionProvider"), tmp_path), strict=True)
    )
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert sorted(row["text"] for row in rows) == sorted(TEXTS * 8)
    for row in rows:
        np.testing.assert_allclose(row["embedding"], want[row["text"]], atol=1e-5)
