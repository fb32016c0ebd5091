"""Generates text with a decoder, from the folder that ONNX Runtime GenAI's model builder writes."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from . import _native, _providers
from ._errors import InvalidArgument

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]


class Token(NamedTuple):
    """A generated token, and the text that it completes, which is empty while a character lacks some of its bytes."""

    id: int
    text: str


class Generation(Iterator[Token]):
    """A text being generated. Each token is computed when it is asked for."""

    def __init__(self, native: _native.Generation) -> None:
        self._native = native

    def __next__(self) -> Token:
        token = self._native.advance()
        if token is None:
            raise StopIteration
        return Token(*token)

    def text(self) -> str:
        """Generates all that is left, and returns it as text."""
        return "".join(token.text for token in self)

    @property
    def seconds_to_first_token(self) -> float:
        return self._native.timing()[0]

    @property
    def tokens_per_second(self) -> float | None:
        """The speed after the first token, if there were more."""
        return self._native.timing()[1]


class Generator:
    """A language model with its tokenizer. `providers` is as for an `InferenceSession`."""

    def __init__(self, folder: str | os.PathLike[str], providers: _providers.Providers | None = None) -> None:
        choice = _providers.choose(providers, None)
        if "user_compute_stream" in choice.cuda:
            raise InvalidArgument("a generator takes no tensors, and so has no use for user_compute_stream")
        self._native = _native.Generator(os.fspath(folder), device=choice.device, **choice.cuda)
        if self._native.warning:
            warnings.warn(self._native.warning, RuntimeWarning, stacklevel=2)

    def encode(self, prompt: Prompt) -> list[int]:
        """The tokens of a text to continue, or of messages to answer, each with a `role` and a `content`."""
        if isinstance(prompt, str):
            return self._native.encode(prompt)
        messages = [item for item in prompt if isinstance(item, Mapping)]
        if not messages:
            return [int(item) for item in prompt if not isinstance(item, Mapping)]
        if len(messages) < len(prompt) or any(message.keys() != {"role", "content"} for message in messages):
            raise InvalidArgument("each message must have a role and a content, and nothing else")
        return self._native.encode_chat([(message["role"], message["content"]) for message in messages])

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0,
        top_k: int = 50,
        top_p: float = 1,
        seed: int = 0,
        stop_tokens: Sequence[int] = (),
    ) -> Generation:
        """The tokens that follow a text, messages or tokens. With a temperature of 0, each is the likeliest."""
        sampling = (max_tokens, temperature, top_k, top_p, seed, list(stop_tokens))
        return Generation(self._native.generate(self.encode(prompt), sampling))
