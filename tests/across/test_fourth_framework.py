"""A framework that polyopt has never heard of joins through entry points alone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]


def run(*arguments, cwd):
    path = os.pathsep.join(str(TESTS / name) for name in ("fourth", "support"))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("rule", "target"), [("native", "tinyframe.Adam"), ("own", "polyopt_tinyframe.Optimizer")]
)
@pytest.mark.slow
def test_a_run_goes_there_and_back(tmp_path, rule, target):
    chosen, verdict, drift = run(TESTS / "fourth/round_trip.py", rule, cwd=tmp_path).split()
    assert (chosen, verdict) == (target, "equivalent")
    assert float(drift) < 1e-5


def test_a_live_run_is_exported_and_restored(tmp_path):
    assert run(TESTS / "fourth/live_run.py", cwd=tmp_path).split() == ["Adam", "Adafactor"]


def test_its_adapter_imports_only_the_kit_and_public_names():
    source = (TESTS / "fourth/polyopt_tinyframe.py").read_text()
    imported = set(re.findall(r"^\s*(?:from|import) (polyopt\b[\w.]*)", source, re.MULTILINE))
    assert imported == {"polyopt", "polyopt.adapter", "polyopt.adapter.driver"}


def test_the_commands_know_its_class(tmp_path):
    printed = run("-m", "polyopt", "explain", "tinyframe.Adam", "--to", "torch", cwd=tmp_path)
    assert "epsilon is added before the bias correction in tinyframe.Adam" in printed


@pytest.mark.slow
def test_it_passes_the_conformance_suite(tmp_path):
    options = "--backend", "tinyframe", "--report", tmp_path / "report.json", "-k", "tinyframe"
    printed = run("-m", "pytest", "-q", "conformance", *options, cwd=TESTS.parent)
    assert int(re.search(r"(\d+) passed", printed.splitlines()[-1])[1]) > 250
