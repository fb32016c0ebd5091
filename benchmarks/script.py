"""What the benchmark scripts share: their command line, and a process of its own for each measurement."""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def folder(name: str) -> Path:
    Path(name).mkdir(exist_ok=True)
    return Path(name)


def command_line(description: str | None, rows: str = "") -> argparse.ArgumentParser:
    """With `--models`, and with `--only` if the script says what its `rows` are called."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if rows:
        parser.add_argument("--only", default="", help=f"a regular expression over {rows}")
    default = str(Path(tempfile.gettempdir(), "suite-models"))
    parser.add_argument("--models", type=folder, default=default, help="where the rebuilt models are kept")
    return parser


def apart(work: Callable[..., Result], *arguments: Any) -> Result:
    """Keeps CUDA and the engines' threads out of this process, which can then go on forking."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(work, *arguments).result()
