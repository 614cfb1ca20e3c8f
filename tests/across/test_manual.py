"""The code in the manual runs, and its links lead somewhere. Each framework tests its own page."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from polyopt.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OWN_TESTS = {"pytorch", "paddle", "mindspore", "cuda"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [x for x in PAGES if blocks(x, "python") and x.stem not in OWN_TESTS],
    ids=lambda x: x.name,
)
def test_the_python_runs(page, tmp_path):
    subprocess.run(
        [sys.executable, "-c", "\n".join(blocks(page, "python"))], cwd=tmp_path, check=True
    )


def test_the_commands_have_the_options_shown():
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    lines = [
        shlex.split(line, comments=True)
        for line in text.splitlines()
        if line.startswith("polyopt ")
    ]
    assert len(lines) > 5
    for _, name, *arguments in lines:
        get_command(app).commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in headings]
