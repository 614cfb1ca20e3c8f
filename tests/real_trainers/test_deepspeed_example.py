"""The example that goes from ZeRO on two ranks, through PaddleNLP, to ZeRO on one."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_loss_stays_that_of_a_run_that_never_moved(tmp_path, record_property):
    python = ROOT / ".venv-paddlenlp/bin/python"
    assert python.exists(), "Run make .venv-paddlenlp/trainer-installed"
    done = subprocess.run(
        [sys.executable, ROOT / "examples/move_llama.py", python],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    rows = re.findall(r"(?m)^ +\d+  (?:PaddleNLP|DeepSpeed)  (\S+)  (\S+)", done.stdout)
    assert len(rows) == 20
    record_property("gap", gap := max(abs(float(found) - float(usual)) for found, usual in rows))
    assert gap < 1e-5
