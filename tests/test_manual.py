"""The examples in the README and the manual."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from decoders import Decoder, write_folder
from harness import ROOT, Backend, command

pytestmark = pytest.mark.on("cpu", "emulator")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("*/README.md")]
# What the Python examples of each page print. Those in Rust are doctests of the crate.
PRINTED = {
    "README.md": r"\[4 2\]",
    "from-onnxruntime.md": r"sardonyx\..*InferenceSession",
    "generation.md": r"\d+\.\d+$",
    "plugin.md": r"\[4, 2\]",
    "python.md": r"\[8\]$",
}


def blocks(page: Path, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page: Path) -> list[list[str]]:
    """The arguments of each call of the `sardonyx` command."""
    calls = re.findall(r"^(?:cargo run -p sardonyx --|sardonyx) (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(call, comments=True) for call in calls]


@pytest.fixture(autouse=True)
def checkout(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, random: np.random.Generator) -> None:
    """A folder with the files that the examples name. A tiny decoder stands in for the published one."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("smollm2").mkdir()
    write_folder(Path("smollm2"), Decoder(random, context=40))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(backend: Backend, page: Path) -> None:
    if (page.name, backend.name) == ("plugin.md", "cpu"):
        pytest.skip("the plugin has no device without a GPU")
    child = subprocess.run([sys.executable, "-c", "\n".join(blocks(page, "python"))], capture_output=True, text=True)
    assert child.returncode == 0 and re.search(PRINTED[page.name], child.stdout), child.stdout + child.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_command_examples(page: Path) -> None:
    assert all(command(*arguments).strip() for arguments in commands(page))


def test_the_readme_quotes_what_its_command_prints() -> None:
    readme = ROOT / "README.md"
    assert f"`{command(*commands(readme)[0]).splitlines()[0]}`" in readme.read_text()


def test_links_lead_somewhere() -> None:
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]
            assert not anchor or anchor in anchors, f"{page.name} links to {file}#{anchor}"


def test_paths_that_are_named_exist() -> None:
    for page in PAGES:
        for path in re.findall(
            r"(?<![\w/])((?:benchmarks|crates|examples|scripts|tests)/[\w./-]*\w)", page.read_text()
        ):
            assert (ROOT / path).exists(), f"{page.name} names {path}"


def test_readme_lists_each_page_once() -> None:
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
