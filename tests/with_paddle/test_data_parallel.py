"""Two processes on the loopback interface, which replicate a model or divide it."""

import json
import os
import socket
import subprocess
import sys

import data_parallel_rank
import divided_rank
import numpy as np
import pytest
from paddle_runs import Net, assert_follows, assert_identical, since


def free_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "{}:{}".format(*probe.getsockname())


def run_ranks(module, arguments, folder):
    """Run a module on two ranks, each with its own argument, and return what they print."""
    master, *endpoints = (free_endpoint() for _ in range(3))
    shared = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_MASTER": master,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": master.partition(":")[2],
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, module.__file__, argument],
            env=shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
            cwd=folder,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, (argument, endpoint) in enumerate(zip(arguments, endpoints, strict=True))
    ]
    try:
        printed = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return printed


@pytest.mark.slow
def test_two_ranks_agree_with_one_process_on_the_whole_batch(tmp_path):
    files = [tmp_path / f"rank{rank}.npz" for rank in range(2)]
    run_ranks(data_parallel_rank, files, tmp_path)
    first, second = (list(np.load(file).values()) for file in files)
    assert_identical(first, second)
    assert_follows(first, data_parallel_rank.trained(), Net().first_weights(), 5e-5)


OVER_THE_MODEL = {"max_grad_norm", "ClipGradByGlobalNorm", "Prodigy"}
OVER_A_TENSOR = OVER_THE_MODEL | {"Adafactor", "SOAP", "Lamb"}
LONG = pytest.mark.slow


@since("3.3", "what lets these engines run on a CPU")
@pytest.mark.parametrize(
    ("engine", "refused"),
    [
        ("V1", OVER_THE_MODEL),
        pytest.param("data", set(), marks=pytest.mark.slow),
        pytest.param("V2", OVER_A_TENSOR, marks=LONG),
        pytest.param("stage 2", OVER_THE_MODEL, marks=LONG),
        pytest.param("stage 3", OVER_A_TENSOR, marks=LONG),
        pytest.param("pipeline", OVER_THE_MODEL, marks=LONG),
        pytest.param("tensor", OVER_A_TENSOR, marks=LONG),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_divided_model_steps_as_one_process_or_is_refused(tmp_path, engine, refused):
    for printed in run_ranks(divided_rank, [engine] * 2, tmp_path):
        outcomes = json.loads(printed.splitlines()[-1])
        assert {name for name, x in outcomes.items() if isinstance(x, str)} == refused
        for name, outcome in outcomes.items():
            if name in refused:
                assert name in outcome
                assert "Nothing was updated" in outcome
            else:
                assert outcome < 1e-5, name
