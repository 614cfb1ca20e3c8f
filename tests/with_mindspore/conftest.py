import os

os.environ.setdefault("GLOG_v", "3")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import mindspore
import pytest

from polyopt_mindspore.backend import device

# On these small tensors, threads that wait for each other cost far more than they save.
mindspore.device_context.cpu.op_tuning.threads_num(1)
device()  # Tests do arithmetic before they build an optimizer.


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The graph compiler leaves reports in the working directory.


@pytest.fixture
def graph_mode():
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    yield
    mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
