"""Builds the package with maturin, which makes only one library, and adds the plugin for ONNX Runtime to wheels."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"


def build_plugin(config_settings: dict[str, Any] | None) -> str:
    """Naming the extension too gives the dependencies the same features, so that they are not compiled again."""
    packages = ["--package", "sardonyx-ort-plugin", "--package", "sardonyx-python"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--profile", default="release")
    profile = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))[0].profile
    command = ["cargo", "build", "--profile", profile, "--message-format", "json-render-diagnostics", *packages]
    messages = map(json.loads, subprocess.check_output(command).splitlines())
    files = (file for message in messages for file in message.get("filenames", []))
    return next(file for file in files if file.endswith("libsardonyx_ort_plugin.so"))


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    with tempfile.TemporaryDirectory() as folder:
        name = maturin.build_wheel(folder, config_settings, metadata_directory)
        subprocess.check_call([sys.executable, "-m", "wheel", "unpack", Path(folder, name), "--dest", folder])
        (package,) = Path(folder).glob("*/sardonyx")
        shutil.copy(build_plugin(config_settings), package)
        subprocess.check_call([sys.executable, "-m", "wheel", "pack", package.parent, "--dest-dir", wheel_directory])
    return str(name)
