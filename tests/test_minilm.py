"""The published all-MiniLM-L6-v2 on real sentences, against onnxruntime, with default options."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from tokenizers import Tokenizer

from harness import MINILM, Backend, assert_close, download, oracle

SENTENCES = [
    "A cat sleeps on the warm windowsill.",
    "The kitten is napping in the sun by the window.",
    "Interest rates rose again this quarter.",
    "Hello",
    "Où se trouve la gare la plus proche ?",
    "The compiler groups neighbouring operations into one kernel, so that a value is read from memory only once.",
    "After three days of rain the river left its banks, and by morning the lower fields were a lake. " * 4,
    "Please send the signed contract back before Friday, or let us know whom else we should ask. " * 11,
]


def load_tokenizer(path: Path) -> Any:
    """Without the file's padding and truncation to 128 tokens. From tokenizers 1.0 on, only a compiled one encodes."""
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(path.read_bytes()) | {"padding": None, "truncation": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def encode(tokenizer: Any, sentences: list[str]) -> dict[str, np.ndarray]:
    rows = [np.array(tokenizer.encode(sentence).ids) for sentence in sentences]
    ids = np.stack([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def test_matches_onnxruntime(backend: Backend, minilm: Path) -> None:
    path = minilm / "onnx/model.onnx"
    tokenizer = load_tokenizer(minilm / "tokenizer.json")
    session, reference = backend.open(path), oracle(path)
    batches = [[0, 1, 2], [3], [0, 1, 2], [2, 0, 1], [5], [4, 5], [6], [7], list(range(8)), list(range(7)) * 5]
    # The emulator takes seconds for each sentence.
    for batch in batches[:1] if backend.name == "emulator" else batches:
        feeds = encode(tokenizer, [SENTENCES[index] for index in batch])
        (got,), (want,) = session.run(None, feeds), reference.run(None, feeds)
        assert_close(got, want, atol=1e-4)
        if batch == [0, 1, 2]:
            sums = (got * feeds["attention_mask"][..., None]).sum(axis=1)
            cat, kitten, rates = sums / np.linalg.norm(sums, axis=1, keepdims=True)
            assert cat @ kitten > cat @ rates + 0.3


@pytest.mark.on("cpu")
def test_the_quantized_form(backend: Backend, random: np.random.Generator) -> None:
    path = download(MINILM, "onnx/model_quantized.onnx")
    ids = random.integers(1000, 20000, (2, 24))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    sessions = backend.open(path), oracle(path)
    got, want = (session.run(None, feeds)[0].mean(axis=1) for session in sessions)
    assert np.all((got * want).sum(axis=1) > 0.99 * np.linalg.norm(got, axis=1) * np.linalg.norm(want, axis=1))
