"""Start processes on the loopback interface."""

import os
import socket
import subprocess
import sys


def free_endpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "{}:{}".format(*probe.getsockname())


def run_ranks(module, arguments, folder, timeout=120):
    """Run a module on a rank for each argument, and return what they print."""
    master, *endpoints = (free_endpoint() for _ in range(len(arguments) + 1))
    shared = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINERS_NUM": str(len(arguments)),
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
        printed = [rank.communicate(timeout=timeout)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * len(ranks)
    return printed
