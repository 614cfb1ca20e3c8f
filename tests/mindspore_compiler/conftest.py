"""MindSpore's parallel compiler without a device, in its dry run for eight GPUs.

The compiler refuses the CPU as a target. So optimizers are built and stepped for the CPU, and the
target is the GPU only while a graph compiles. `make test-mindspore-compiler` says what that needs.
"""

import contextlib
import os
from unittest import mock

import mindspore
import pytest
from mindspore import communication

from polyopt_mindspore.backend import device

DEVICES = 8


@contextlib.contextmanager
def _for_gpus():
    mindspore.set_context(device_target="GPU")
    try:
        with mock.patch.dict(os.environ, MS_SIMULATION_LEVEL="0", RANK_SIZE=str(DEVICES)):
            yield
    finally:
        mindspore.set_context(device_target="CPU")


mindspore.set_context(device_target="CPU")
mindspore.device_context.cpu.op_tuning.threads_num(1)
device()
with _for_gpus():
    communication.init()
    # The dry run makes this group by itself only on Ascend.
    communication.create_group(communication.GlobalComm.WORLD_COMM_GROUP, list(range(DEVICES)))


@pytest.fixture
def for_gpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The graph compiler leaves reports in the working directory.
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    yield _for_gpus
    mindspore.reset_auto_parallel_context()
