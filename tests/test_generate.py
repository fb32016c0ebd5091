"""The generator and its command, on tiny decoders in folders like those of ONNX Runtime GenAI's model builder."""

import subprocess
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

import sardonyx
from decoders import KINDS, LETTERS, Decoder, each_kind, empty_states, write_folder
from harness import COMMAND, F32, Backend, interrupted, model, normal, oracle, take_counters

Random = np.random.Generator


def ids(tokens: sardonyx.Generation) -> list[int]:
    return [token.id for token in tokens]


@each_kind
@pytest.mark.parametrize("shares_caches", [True, pytest.param(False, marks=pytest.mark.grid)])
def test_greedy_tokens_are_the_likeliest(
    backend: Backend, random: Random, tmp_path: Path, kind: str, shares_caches: bool
) -> None:
    decoder = Decoder(random, **KINDS[kind])
    graph, generator = write_folder(tmp_path, decoder, shares_caches), sardonyx.Generator(tmp_path, [backend.provider])
    generation = generator.generate("Hello!", max_tokens=8)
    tokens = [next(generation) for _ in range(4)]
    if backend.name == "emulator" and shares_caches:
        take_counters()
        tokens.append(next(generation))
        counters = take_counters("graph_launches", "graphs_built", "kernel_launches", "copies")
        # The token and the mask go in, and a token comes out. No state is copied.
        assert counters.pop("copies") <= 3 and counters == {"graph_launches": 1}
    tokens += generation
    assert [token.text for token in tokens] == [LETTERS[token.id] for token in tokens] and len(tokens) == 8

    text = np.array([generator.encode("Hello!") + [token.id for token in tokens]])
    feeds = {"input_ids": text, "attention_mask": np.ones_like(text)} | empty_states(decoder, 1, 0)
    logits = oracle(graph).run(None, feeds)[0][0, 5:-1].astype(F32)
    # Rounding may break a near tie either way.
    np.testing.assert_allclose(logits[range(8), text[0, 6:]], logits.max(axis=1), atol=0.02)


@pytest.mark.on("cpu", "gpu")
def test_a_prompt_of_several_chunks(backend: Backend, random: Random, tmp_path: Path) -> None:
    decoder = Decoder(random, context=700, **KINDS["hybrid"])
    graph, prompt = write_folder(tmp_path, decoder), random.integers(0, 80, (1, 600))
    [token] = ids(sardonyx.Generator(tmp_path, [backend.provider]).generate(prompt[0].tolist(), max_tokens=1))
    logits = oracle(graph).run(
        None, {"input_ids": prompt, "attention_mask": np.ones_like(prompt)} | empty_states(decoder, 1, 0)
    )
    assert logits[0][0, -1, token] >= logits[0][0, -1].max() - 0.02


def chooser(backend: Backend, logits: np.ndarray) -> Callable[..., int]:
    graph = model(f"(float[1, 2, {len(logits)}] x, float[n] s) => (int64[1] y)", "y = ai.sardonyx.ChooseToken(x, s)")
    graph.opset_import.add(domain="ai.sardonyx", version=1)
    session, rows = backend.open(graph), np.stack([-logits, logits])[None]
    return lambda *settings: int(session.run(None, {"x": rows, "s": np.array(settings, F32)})[0][0])


def chances(logits: np.ndarray, temperature: float, top_k: float, top_p: float) -> np.ndarray:
    order = np.argsort(-logits, kind="stable")[: int(min(top_k, len(logits)))]
    weights, result = np.exp(logits[order].astype(np.float64) / temperature), np.zeros(len(logits))
    result[order] = weights * (weights.cumsum() - weights < top_p * weights.sum())
    return result / result.sum()


@pytest.mark.on("cpu", "gpu")
@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1), (12, 0.7), (np.inf, 0.6), (np.inf, 1)])
def test_tokens_are_drawn_with_their_chances(backend: Backend, random: Random, top_k: float, top_p: float) -> None:
    logits, draws = normal(random, F32, 30), 1000
    choose, wanted = chooser(backend, logits), draws * chances(logits, 0.8, top_k, top_p)
    counts = np.bincount([choose(0.8, top_k, top_p, seed) for seed in range(draws)], minlength=len(logits))
    assert (abs(counts - wanted) <= 4 * np.sqrt(wanted)).all()


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(1, 1), (50, 1), (50, 0.5), (700, 0.9), (3000, 0.3), (np.inf, 0.1), (np.inf, 1)]
)
def test_a_seed_draws_the_same_kept_token_everywhere(
    backend: Backend, random: Random, top_k: float, top_p: float
) -> None:
    # Few distinct values make ties at every limit.
    logits = (normal(random, F32, 40_001) * 64).round() / 64 - 1
    logits[[7, 290]], logits[100:200] = logits.max(), -np.inf
    choose, reference = chooser(backend, logits), chooser(Backend("cpu"), logits)
    kept = chances(logits, 2, top_k, top_p) > 0
    for seed in range(3):
        token = choose(2, top_k, top_p, seed)
        assert kept[token] and token == reference(2, top_k, top_p, seed)
    assert choose() == 7


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 0])
def test_odd_logits_still_give_a_token(backend: Backend, odd: float) -> None:
    choose = chooser(backend, np.full(1500, odd, F32))
    assert all(0 <= choose(*limits, 1) < 1500 for limits in [(1, 5, 0.5), (1e-37, np.inf, 0.5), (1e38, 1400, 0.9)])


@pytest.mark.on("cpu", "gpu")
def test_seeds_stops_and_limits(backend: Backend, random: Random, tmp_path: Path) -> None:
    write_folder(tmp_path, Decoder(random, context=24))
    generator = sardonyx.Generator(tmp_path, [backend.provider])
    first, again, other = (ids(generator.generate("AB", temperature=1, top_p=0.95, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and len(first) == 22
    stopped = generator.generate("AB", temperature=1, top_p=0.95, seed=1, stop_tokens=[first[5]])
    assert ids(stopped) == first[: first.index(first[5])] and ids(stopped) == []
    refused: list[tuple] = [
        ("A" * 24, {}, "24 tokens.*context of 24"),
        ("", {}, "empty"),
        ([80], {}, "token 80"),
        ("A", {"temperature": float("nan")}, "temperature"),
        ("A", {"top_p": 0}, "top_p"),
        ([{"role": "tool", "content": ""}], {}, "no tools here"),
    ]
    for prompt, options, message in refused:
        with pytest.raises(sardonyx.InvalidArgument, match=message):
            generator.generate(prompt, **options)


@pytest.mark.on("cpu", "gpu")
def test_the_command_answers_through_the_template(backend: Backend, random: Random, tmp_path: Path) -> None:
    write_folder(tmp_path, Decoder(random))
    generator = sardonyx.Generator(tmp_path, [backend.provider])
    messages = [{"role": "system", "content": " Be "}, {"role": "user", "content": "1"}]
    assert generator.encode(messages) == generator.encode("#SBe#U1A")
    arguments = ["generate", str(tmp_path), "--device", backend.device, "--max-tokens=6", "--system=Be", "--prompt=1"]
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=True)
    assert done.stdout == generator.generate(messages, max_tokens=6).text() + "\n" and "tokens/s" in done.stderr


@pytest.mark.on("cpu")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(random: Random, tmp_path: Path, encoding: str) -> None:
    write_folder(tmp_path, Decoder(random))
    template = tmp_path / "chat_template.jinja"
    template.write_text("{% for message in messages %}\n{{ message.content }}{% endfor %}\nA\n")
    for file in [template, *tmp_path.glob("*.json")]:
        file.write_text(file.read_text(), encoding, newline="\r\n")
    generator = sardonyx.Generator(tmp_path)
    assert generator.encode([{"role": "user", "content": "B"}]) == generator.encode("BA")
    template.write_text("é", "cp1252")
    with pytest.raises(sardonyx.InvalidModel, match="jinja is not valid UTF-8"):
        sardonyx.Generator(tmp_path)


@pytest.mark.on("cpu", "gpu")
def test_a_signal_stops_a_long_generation(backend: Backend, random: Random, tmp_path: Path) -> None:
    write_folder(tmp_path, Decoder(random, context=100_000))
    generator = sardonyx.Generator(tmp_path, [backend.provider])
    start, generation = ids(generator.generate("AB", max_tokens=3)), generator.generate("AB", max_tokens=100_000)
    next(generation)  # A signal during the prompt would end the generation.
    with pytest.raises(KeyboardInterrupt), interrupted():
        generation.text()
    assert next(generation).text in LETTERS and ids(generator.generate("AB", max_tokens=3)) == start


@pytest.mark.on("cpu")
def test_a_signal_stops_the_reading_of_a_long_prompt(random: Random, tmp_path: Path) -> None:
    write_folder(tmp_path, Decoder(random, context=100_000))
    generation = sardonyx.Generator(tmp_path).generate("A" * 99_000)
    with pytest.raises(KeyboardInterrupt), interrupted():
        next(generation)
    assert generation.seconds_to_first_token == 0 and ids(generation) == []


@pytest.mark.on("cpu")
def test_the_models_own_stop_token(random: Random, tmp_path: Path) -> None:
    write_folder(tmp_path, Decoder(random), end=list(range(80)))
    assert sardonyx.Generator(tmp_path).generate("A").text() == ""


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("genai_config.json", '"model.onnx"', '"../model.onnx"', "outside its folder"),
        ("genai_config.json", "context_length", "other", "context_length"),
        ("genai_config.json", "{", "", "not JSON"),
        ("tokenizer.json", "BPE", "Other", "tokenizer.json"),
        (
            "tokenizer_config.json",
            "{% if add",
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}{% if add",
            "fuel",
        ),
    ],
)
def test_a_bad_folder_is_explained(random: Random, tmp_path: Path, file: str, old: str, new: str, message: str) -> None:
    write_folder(tmp_path, Decoder(random))
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    with pytest.raises(sardonyx.Error, match=message):
        sardonyx.Generator(tmp_path).encode([{"role": "user", "content": "A"}])
