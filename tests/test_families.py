"""NVIDIA's compute-sanitizer finds no fault in any family of kernels, nor in the edge cases."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import families
import sardonyx
from harness import ROOT

KERNELS = ROOT / "crates" / "cuda" / "kernels"


def headers(source: str) -> set[str]:
    included = set(re.findall(r'#include "(.+)"', source))
    return included.union(*(headers((KERNELS / name).read_text()) for name in included))


@pytest.mark.on("cpu")
def test_the_cases_reach_every_kernel_file(tmp_path: Path, capfd: pytest.CaptureFixture[str]) -> None:
    for case in families.CASES.values():
        onnx.save(case.model(), tmp_path / "model.onnx")
        arguments = ["inspect", str(tmp_path / "model.onnx"), "--source", *["--tf32"] * case.tf32]
        arguments += [f"--dim=size{x.shape[-1]}={x.shape[-1]}" for x in case.feeds.values() if case.free]
        assert sardonyx._native.command(["sardonyx", *arguments]) == 0
    unreached = {path.name for path in KERNELS.iterdir()} - headers(capfd.readouterr().out)
    assert unreached == {"amend.cuh"}  # The runtime's own.


@pytest.mark.on("gpu")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer comes with the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_the_sanitizer_finds_nothing(tool: str) -> None:
    def sanitized(*arguments: str) -> str:
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, *arguments]
        environment = os.environ | {"SARDONYX_ISOLATE_BUFFERS": "1"}
        child = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert child.returncode == 0 and "Warning" not in child.stdout, child.stdout + child.stderr
        return child.stdout

    assert sanitized(families.__file__).count("ran ") == len(families.CASES)
    assert " passed" in sanitized("-m", "pytest", "--backend=gpu", "--disable-warnings", "tests/test_cases.py")
