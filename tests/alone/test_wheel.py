"""The wheel, installed outside the checkout beside one framework and no other."""

import shutil
import subprocess
import sys

import pytest

from manual import ROOT, readme_code

PACKAGES = {"torch": "torch", "paddle": "paddlepaddle", "mindspore": "mindspore"}


def run(*command, cwd):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("framework", PACKAGES)
def test_the_readme_works_with_one_framework(tmp_path, monkeypatch, framework):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, (wheel,) = tmp_path / "venv/bin/python", tmp_path.glob("*.whl")
    install = ["-m", "pip", "install", "--constraint", ROOT / "constraints.txt"]
    run(python, *install, wheel, PACKAGES[framework], cwd=tmp_path)

    found = f"import importlib.util as u; print(*filter(u.find_spec, {list(PACKAGES)}))"
    assert run(python, "-c", found, cwd=tmp_path).split() == [framework]
    run(python, "-c", readme_code(framework), cwd=tmp_path)
    printed = run(python, shutil.copy(ROOT / "examples/first_run.py", tmp_path), cwd=tmp_path)
    assert printed.splitlines()[-2] == "The fused engine took them."
    assert printed.endswith("its loss was 0 away.\n")
    version = run(python.with_name("polyopt"), "--version", cwd=tmp_path).split()[1]
    assert wheel.name.startswith(f"polyopt-{version}-")
    assert len(list(tmp_path.glob("venv/lib/*/site-packages/polyopt_*/__init__.pyi"))) == 3
    explained = run(python.with_name("polyopt"), "explain", "paddle.RMSProp", cwd=tmp_path)
    assert "eps_inside_root=True" in explained
    shutil.rmtree(tmp_path / "venv")
