"""Finds the CUDA libraries that NVIDIA's pip packages install, which are not on the system loader's path."""

import importlib.util
from pathlib import Path

from . import _native


def register() -> None:
    """CUDA 13's packages share one folder, and each of CUDA 12's has its own."""
    nvidia = importlib.util.find_spec("nvidia")
    for root in (nvidia and nvidia.submodule_search_locations) or []:
        for package in ("cu13", "cuda_nvrtc", "cublas"):
            _native.add_library_folder(Path(root, package, "lib"))
