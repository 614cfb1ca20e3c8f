"""Follow a tutorial as its reader does: save its files, run its commands, and see its output."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from manual import ROOT

PASTE = "# Paste the printed code here.\n"


@pytest.mark.parametrize("page", ["tutorial-train.md", "tutorial-move.md", "tutorial-compare.md"])
def test_a_reader_sees_what_the_page_shows(page, tmp_path):
    text = (ROOT / "docs" / page).read_text("utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    outputs, shown = [], 0
    for before, language, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", text, re.DOTALL):
        if language in ("python", "diff"):
            file = tmp_path / re.findall(r"`(\w+\.py)`", before)[-1]
        if language == "python":
            printed_code = "".join(x.partition("`model`, then:\n")[2] for x in outputs)
            file.write_text(block.replace(PASTE, printed_code))
        elif language == "diff":
            old, new = ("".join(re.findall(rf"(?m)^[{x}](.*\n)", block)) for x in "-+")
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        elif language == "text":
            pattern = ".*".join(map(re.escape, block.strip().split("...")))
            assert re.fullmatch(pattern, outputs[-1].strip(), re.DOTALL), outputs[-1]
            shown += 1
        elif not block.startswith("pip install"):
            done = subprocess.run(
                block,
                shell=True,
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                stdout=subprocess.PIPE,
                text=True,
            )
            assert done.returncode == done.stdout.startswith("Different")
            outputs.append(done.stdout)
    assert shown == text.count("```text") >= 3
