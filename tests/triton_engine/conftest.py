import os
import sys

import numpy as np
import pytest

from polyopt.runtime.arrays import ArrayBackend

assert "triton" not in sys.modules, "Run this folder in a process of its own."
os.environ["TRITON_INTERPRET"] = "1"
pytest.register_assert_rewrite("kernel_cases", "kernel_runs")


class Interpreter:
    """Triton's interpreter, on the host's memory. It runs each launch at once."""

    engine = "triton"

    def __init__(self):
        self.log = []

    def backend(self):
        return ArrayBackend(np.empty(0))

    def synchronize(self):
        pass


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("triton")
    from polyopt.runtime.executors.triton import device

    interpreter, load = Interpreter(), device.load

    def logged(source, name):
        def launch(programs, *arguments):
            interpreter.log.append("upload" if source.startswith("def upload") else "launch")
            load(source, name)(programs)(*arguments)

        return lambda programs: lambda *arguments: launch(programs, *arguments)

    monkeypatch.setattr(device, "load", logged)
    return interpreter
