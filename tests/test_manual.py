"""The examples in the README and the manual."""

import re
import shlex
import subprocess
import sys

import pytest

from harness import ROOT

pytestmark = pytest.mark.on("cpu", "emulator")


def blocks(page: str, language: str) -> list[str]:
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


def run(*arguments: str) -> str:
    child = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


def test_readme_command() -> None:
    arguments = shlex.split(blocks("README.md", "sh")[0].removeprefix("cargo run -q -p sardonyx -- "))
    assert f"`{run('-m', 'sardonyx', *arguments).splitlines()[0]}`" in (ROOT / "README.md").read_text()


def test_readme_python() -> None:
    assert "[4 2]" in run("-c", *blocks("README.md", "python"))


def test_python_page() -> None:
    assert run("-c", "\n".join(blocks("docs/python.md", "python"))).endswith("[8]\n")


def test_command_page() -> None:
    for line in blocks("docs/command.md", "sh")[0].splitlines():
        assert run("-m", *shlex.split(line))


def test_links_lead_somewhere() -> None:
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md")]:
        for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_readme_lists_each_page_once() -> None:
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
