"""The examples in docs/paddle.md, run in order in a process of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "paddle.md"
# With OMP_NUM_THREADS, the large model's steps must have run on Paddle's threads and not ours.
THREADS = """
import threading
assert "polyopt" not in [thread.name for thread in threading.enumerate()]
"""


def test_the_examples_run_and_share_paddles_threads(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(blocks) >= 4
    threads = THREADS if sys.platform == "linux" and os.uname().machine == "x86_64" else ""
    subprocess.run(
        [sys.executable, "-c", "\n".join(blocks) + threads],
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        cwd=tmp_path,
        check=True,
    )
