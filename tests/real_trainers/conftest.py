"""Trainers whose requirements clash with ours run in environments of their own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from shared_processes import _describe_here

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@pytest.fixture(scope="session", autouse=True)
def _models_are_described_in_this_process():
    with pytest.MonkeyPatch.context() as patch:
        _describe_here(patch.setattr)
        yield


@pytest.fixture(scope="session")
def elsewhere():
    def run(trainer, function, folder, /, release=None, **arguments):
        """Call a function of `side_TRAINER.py` in that trainer's environment."""
        python, result = ROOT / f".venv-{trainer}/bin/python", folder / "result.json"
        assert python.exists(), f"Run make .venv-{trainer}/trainer-installed"
        code = (
            f"import json, sys, side_{trainer} as side\n"
            f"found = side.{function}(**json.loads(sys.argv[1]))\n"
            "open(sys.argv[2], 'w').write(json.dumps(found))"
        )
        # An earlier release of one package may stand before the installed one.
        first = [python.parents[1] / release] if release else []
        assert all(each.exists() for each in first), f"Run make .venv-{trainer}/{release}"
        paths = os.pathsep.join(
            map(str, [*first, ROOT, ROOT / "adapters", HERE, ROOT / "tests/support"])
        )
        done = subprocess.run(
            [python, "-c", code, json.dumps(arguments), result],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-1200:]
        return json.loads(result.read_text())

    return run
