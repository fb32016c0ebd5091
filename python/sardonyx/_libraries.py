"""Finds the CUDA libraries that NVIDIA's pip packages install, which are not on the system loader's path."""

import importlib.util
from pathlib import Path

from . import _native


def register() -> None:
    nvidia = importlib.util.find_spec("nvidia")
    for root in (nvidia and nvidia.submodule_search_locations) or []:
        _native.add_pip_folders(Path(root))
