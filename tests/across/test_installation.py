"""What users install is whole, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.slow(keep=2)
@pytest.mark.integration
def test_an_installed_copy_runs_the_relay(tmp_path, source):
    site = tmp_path / "site"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, source(tmp_path))
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    for package in (
        "polyopt",
        "polyopt_torch",
        "polyopt_paddle",
        "polyopt_mindspore",
        "polyopt_optax",
    ):
        where = f"import importlib.util; print(importlib.util.find_spec({package!r}).origin)"
        assert run(sys.executable, "-c", where, **away).startswith(str(site))
        assert (site / package / "py.typed").exists()

    printed = run(sys.executable, shutil.copy(ROOT / "examples/relay.py", tmp_path), **away)
    rows = [line.split() for line in printed.splitlines() if line.startswith("relay with")]
    (accuracy, gap), (_, gap_with_weights_only) = (row[-2:] for row in rows)
    assert float(accuracy.rstrip("%")) > 95
    assert float(gap) < 1e-6 < 1e-2 < float(gap_with_weights_only)
    assert (tmp_path / "relay.png").stat().st_size


def test_importing_polyopt_loads_no_framework():
    loaded = run(sys.executable, "-c", "import polyopt, sys; print(*sys.modules)").split()
    assert not {"torch", "paddle", "mindspore", "onnx", "llvmlite", "ml_dtypes"} & set(loaded)


def test_a_float32_step_and_the_command_do_without_the_slow_import_of_other_types():
    code = (
        "import sys, numpy, polyopt, polyopt.cli.commands, polyopt.conversion.write\n"
        "polyopt.Optimizer([numpy.ones(3, 'float32')], polyopt.Adafactor())"
        ".step([numpy.ones(3, 'float32')])\n"
        "print(*sys.modules)"
    )
    assert "ml_dtypes" not in run(sys.executable, "-c", code).split()
