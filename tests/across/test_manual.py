"""The code in the manual runs, and its links lead somewhere. Each framework tests its own page."""

import ast
import contextlib
import io
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from sides import FRAMEWORKS
from typer.main import get_command

from manual import ROOT, blocks, readme_code
from polyopt.cli.commands import app
from polyopt.rules import BUILT_IN

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
OWN_TESTS = {
    "README",
    "pytorch",
    "paddle",
    "mindspore",
    "using-trainers",
    "tutorial-train",
    "tutorial-move",
    "tutorial-compare",
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_readme_and_the_first_run(workers, framework):
    def run(code, script):
        exec(code, {"__name__": "__main__"})
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            sys.argv = [script, framework]
            runpy.run_path(script, run_name="__main__")
        return printed.getvalue()

    printed = workers[framework].call(
        run, readme_code(framework), str(ROOT / "examples/first_run.py")
    )
    first, last = map(float, re.search(r"from (\S+) to (\S+) in", printed).groups())
    assert last < first / 4
    assert printed.endswith("its loss was 0 away.\n")


def test_the_readme_counts_the_rules():
    assert f"[{len(BUILT_IN)} algorithms]" in (ROOT / "README.md").read_text("utf-8")


def test_the_api_reference_builds_and_has_every_public_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, check=True)
    pages = "".join(page.read_text("utf-8") for page in tmp_path.glob("api*.html"))
    anchors = set(re.findall(r'id="([\w.]+)"', pages))
    packages = [
        "polyopt",
        "polyopt/testing",
        *(f"adapters/polyopt_{x}" for x in (*FRAMEWORKS, "optax")),
    ]
    for package in packages:
        source = (ROOT / package / "__init__.py").read_text("utf-8")
        module = package.removeprefix("adapters/").replace("/", ".")
        names = ast.literal_eval(source.partition("__all__ = ")[2])
        assert {f"{module}.{name}" for name in names} - anchors == set()


@pytest.mark.slow(keep=3)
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
