"""CausalConvWithState in both domains and every float type, against float64 NumPy."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import sardonyx
from harness import F32, Backend, assert_close, assert_rounds_to, bind, each_float, model, normal, spell

BATCH, CHANNELS, TAPS = 2, 11, 4


@dataclass(frozen=True)
class Form:
    """One way to write the operator."""

    domain: str = "com.microsoft."
    activation: str = "silu"
    bias: bool = True
    past: bool = True
    present: bool = True
    dilation: int = 1
    channels_last: int = 0
    state_window: int = 0

    @property
    def state_length(self) -> int:
        return (TAPS - 1) * self.dilation

    def laid_out(self, x: np.ndarray) -> np.ndarray:
        return x.swapaxes(-1, -2) if self.channels_last else x

    def model(self, w: np.ndarray, b: np.ndarray) -> onnx.ModelProto:
        t, state = spell(w.dtype), "[?, ?, ?, ?]" if self.state_window else "[?, ?, ?]"
        extras = {name: getattr(self, name) for name in ("dilation", "channels_last", "state_window") if self.domain}
        attributes = ", ".join([f'activation = "{self.activation}"', *(f"{k} = {v}" for k, v in extras.items())])
        arguments = "x, w" + (", b" if self.bias else ", " * self.past) + ", past" * self.past
        node = f"y{', present' * self.present} = {self.domain}CausalConvWithState<{attributes}>({arguments})"
        inputs = f"{t}[?, ?, ?] x" + f", {t}{state} past" * self.past
        outputs = f"{t}[?, ?, ?] y" + f", {t}{state} present" * self.present
        return model(f"({inputs}) => ({outputs})", node, opset=27, w=w, b=b)

    def reference(self, x: np.ndarray, w: np.ndarray, b: np.ndarray, past: np.ndarray) -> list[np.ndarray]:
        """Takes and returns channels first. The output is exact, and the state keeps its type."""
        length, last = x.shape[2], past[-1] if self.state_window else past
        whole = np.concatenate([last if self.past else np.zeros_like(last), x], axis=2)
        taps = [whole[..., tap * self.dilation :][..., :length].astype(np.float64) for tap in range(TAPS)]
        y = np.einsum("tbcl,ct->bcl", np.stack(taps), w[:, 0].astype(np.float64))
        y += b.astype(np.float64)[:, None] * self.bias
        y = y if self.activation == "none" else y / (1 + np.exp(-y))
        if not self.state_window:
            return [y, whole[..., length:]]
        ends = range(length - self.state_window + 1, length + 1)
        return [y, np.stack([whole[..., n : n + self.state_length] if n > 0 else np.zeros_like(last) for n in ends])]

    def random_state(self, random: np.random.Generator, dtype: np.dtype) -> np.ndarray:
        window = [self.state_window] if self.state_window else []
        return normal(random, dtype, *window, BATCH, CHANNELS, self.state_length)


FORMS = {
    "full": Form(),
    "standard": Form(domain="", activation="swish"),
    "bare": Form(activation="none", bias=False, past=False),
    "no bias": Form(bias=False),
    "no present": Form(present=False),
    "dilated": Form(dilation=3),
    "channels last": Form(channels_last=1),
    "window": Form(state_window=3),
    "everything": Form(dilation=2, channels_last=1, state_window=2),
}


@pytest.mark.grid
@each_float
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_step(backend: Backend, random: np.random.Generator, form: Form, dtype: np.dtype) -> None:
    w, b = normal(random, dtype, CHANNELS, 1, TAPS), normal(random, dtype, CHANNELS)
    session = backend.open(form.model(w, b))
    for length in (1, 2, 37, 64) if form.state_window else (0, 1, 2, 37, 64):
        x, past = normal(random, dtype, BATCH, CHANNELS, length), form.random_state(random, dtype)
        results = session.run(None, {"x": form.laid_out(x)} | ({"past": form.laid_out(past)} if form.past else {}))
        y, present = map(form.laid_out, form.reference(x, w, b, past))
        assert_rounds_to(results[0], y, dtype, magnitude=8)
        if form.present:
            assert_close(results[1], present)


@each_float
@pytest.mark.parametrize("name", ["full", "everything"])
def test_present_bound_to_past(backend: Backend, random: np.random.Generator, name: str, dtype: np.dtype) -> None:
    form = FORMS[name]
    w, b = normal(random, dtype, CHANNELS, 1, TAPS), normal(random, dtype, CHANNELS)
    session, state = backend.open(form.model(w, b)), form.random_state(random, dtype)
    held = backend.value(form.laid_out(state))
    for length in (9, 1, 1, 1, 1, 1, 2, 2, 2, 9):
        x = normal(random, dtype, BATCH, CHANNELS, length)
        y = backend.value(np.zeros_like(form.laid_out(x)))
        inputs = {"x": backend.value(form.laid_out(x)), "past": held}
        session.run_with_iobinding(bind(session, inputs, {"y": y, "present": held}))
        exact, state = form.reference(x, w, b, state)
        assert_rounds_to(y.numpy(), form.laid_out(exact), dtype, magnitude=8)
        assert_close(held.numpy(), form.laid_out(state))


def test_two_spatial_dimensions_are_refused_by_name(backend: Backend) -> None:
    node = "y, present = com.microsoft.CausalConvWithState<ndim = 2>(x, w)"
    signature = "(float[1, 2, 4, 4] x) => (float[1, 2, 4, 4] y, float[?, ?, ?, ?] present)"
    with pytest.raises(sardonyx.Error, match="ndim"):
        backend.open(model(signature, node, w=np.ones((2, 1, 3, 3), F32)))
