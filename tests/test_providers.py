"""Which device a session gets, and what it says when it cannot have the one that was asked for."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

import sardonyx
from harness import CPU, CUDA, DIGITS

MODEL = DIGITS / "model.onnx"


def without_a_gpu(providers: list[str] | None) -> subprocess.CompletedProcess[str]:
    program = (
        f"import sardonyx; print(*sardonyx.InferenceSession({str(MODEL)!r}, providers={providers}).get_providers())"
    )
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, "-c", program], env=hidden, capture_output=True, text=True)


@pytest.mark.on("cpu", "gpu")
def test_without_a_gpu_the_default_is_quietly_the_cpu() -> None:
    child = without_a_gpu(None)
    assert (child.stdout.strip(), child.stderr) == (CPU, "")


@pytest.mark.on("cpu", "gpu")
def test_without_a_gpu_asking_for_cuda_fails() -> None:
    child = without_a_gpu([CUDA])
    assert child.returncode and "DeviceError" in child.stderr


@pytest.mark.on("cpu", "gpu")
def test_without_a_gpu_a_list_with_the_cpu_warns() -> None:
    child = without_a_gpu([CUDA, CPU])
    assert child.stdout.strip() == CPU and "RuntimeWarning" in child.stderr


@pytest.mark.on("cpu")
def test_a_driver_that_lacks_functions_gets_a_warning(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "libcuda.so.1").symlink_to(sardonyx._native.__file__)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    child = without_a_gpu(None)
    assert child.stdout.strip() == CPU and "RuntimeWarning" in child.stderr and "libcuda" in child.stderr


@pytest.mark.on("emulator", "gpu")
@pytest.mark.parametrize(("providers", "chosen"), [(None, CUDA), ([CUDA, CPU], CUDA), ([CPU, CUDA], CPU)])
def test_the_first_provider_wins(providers: list[str] | None, chosen: str) -> None:
    assert sardonyx.InferenceSession(MODEL, providers=providers).get_providers() == [chosen]


@pytest.mark.on("emulator", "gpu")
def test_a_gpu_that_is_not_there() -> None:
    with pytest.raises(sardonyx.DeviceError, match="GPU 99"):
        sardonyx.InferenceSession(MODEL, providers=[CUDA], provider_options=[{"device_id": "99"}])
    with pytest.warns(RuntimeWarning, match="GPU 99"):
        session = sardonyx.InferenceSession(MODEL, providers=[(CUDA, {"device_id": 99}), CPU])
    assert session.get_providers() == [CPU]


@pytest.mark.on("cpu")
def test_a_provider_that_only_onnxruntime_has_is_passed_over() -> None:
    with pytest.warns(RuntimeWarning, match="Tensorrt"):
        assert sardonyx.InferenceSession(MODEL, providers=["TensorrtExecutionProvider", CPU]).get_providers() == [CPU]


@pytest.mark.on("cpu")
@pytest.mark.parametrize(
    ("providers", "message"),
    [
        (["CudaExecutionProvider", CPU], f"did you mean '{CUDA}'"),
        ([(CUDA, {"use_tf_32": 1}), CPU], "did you mean 'use_tf32'"),
        ([(CUDA, {"use_tf32": "maybe"}), CPU], "use_tf32 must be"),
        ([(CUDA, {"device_id": -1}), CPU], "device_id must be"),
        (["TensorrtExecutionProvider"], "has no Tensorrt"),
        (CPU, "must be a list"),
        ([7], "a provider is a name"),
    ],
)
def test_a_wrong_provider_list_is_explained(providers: Any, message: str) -> None:
    with pytest.raises(sardonyx.InvalidArgument, match=message):
        sardonyx.InferenceSession(MODEL, providers=providers)
