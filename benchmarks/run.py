"""Time polyopt's step beside the native classes and the memory floor, interleaved in one run.

Run nothing else meanwhile. Each framework and tensor set gets a process of its own. Memory is
read from /proc, so this needs Linux.
"""

import argparse
import gc
import math
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peers
from contests import FRAMEWORKS, Contest, Framework, Step
from floor import make_floor
from tensor_sets import TENSOR_SETS, Shapes
from training import TRAINING

from polyopt.state import Spec, state_layout

ROUNDS = {"small": 31, "large": 21, "many": 21, "resnet50": 31, "bfloat16": 21, "training": 101}
FEWEST_ROUNDS, SECONDS_A_ROW, SECONDS_OF_TRAINING = 5, 15, 90
MEGABYTES_BEFORE_RESTART = 8000
# These sets show how the cost scales, which a few rows do.
ROWS = {"many": r"\(AdamW", "resnet50": r"\(AdamW", "bfloat16": "^(SGD|AdamW)$"}
HEADINGS = ("polyopt, ms", "fastest native, ms", "speed-up", "floor, ms", "x floor", "extra MiB")


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def medians(steps: Mapping[str, Step], rounds: int, patience: float) -> dict[str, float]:
    """Give each entrant a turn in every round, so that all meet the same disturbances."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + patience
    for done in range(rounds):
        if done >= FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, step in steps.items():
            # Idle worker threads spin for a while, and would be charged to the next entrant.
            # A quick step is also repeated, so that each is timed with its own data in cache.
            time.sleep(0.01)
            first = seconds(step)
            times[name].append(first if first > 0.04 else seconds(step))
    return {name: statistics.median(each) for name, each in times.items()}


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def extra_megabytes(step: Step) -> float:
    """Return how far a step raises the process's resident memory at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    step()
    return max(megabytes("VmHWM") - before, 0)


def warmed_up(ours: Step, contest: Contest) -> dict[str, Step]:
    steps = {"polyopt": ours, **{name: make() for name, make in contest.natives.items()}}
    for step in steps.values():
        step()
    return steps


def comparison(ours: float, natives: Mapping[str, float]) -> list[str]:
    if not natives:
        return [f"{1e3 * ours:.2f}", "-", "-"]
    name = min(natives, key=natives.__getitem__)
    return [
        f"{1e3 * ours:.2f}",
        f"{1e3 * natives[name]:.1f} ({name})",
        f"{natives[name] / ours:.2f}",
    ]


class Floors:
    """The floor of a rule is one pass over the gradient, the parameter and state of its size."""

    def __init__(self, framework: Framework, shapes: Shapes, item_size: int) -> None:
        self._framework, self._shapes = framework, shapes
        self._sizes = [item_size * math.prod(shape) for shape in shapes]
        self._arrays = [framework.grads, framework.params]

    def of(self, optimizer: Any) -> Step | None:
        """Return None for an optimizer that steps other tensors, or only some rows."""
        groups, matrix = optimizer.groups, Spec((64, 64), "float32")
        if sum(len(group.parameters) for group in groups) < len(self._shapes):
            return None
        count = 2 + list(state_layout(groups[0].rule, matrix).arrays.values()).count(matrix)
        while len(self._arrays) < count:
            self._arrays.append(self._framework.tensors(self._shapes, 0.1, len(self._arrays)))
        rows = [[x.data_ptr() for x in row] for row in zip(*self._arrays[:count], strict=True)]
        return make_floor(rows, self._sizes, len(os.sched_getaffinity(0)))


def race(contest: Contest, framework: Framework, floors: Floors, rounds: int) -> str:
    step = contest.ours()
    floor = floors.of(framework.built)
    steps = warmed_up(step, contest) | ({"floor": floor} if floor else {})
    times = medians(steps, rounds, SECONDS_A_ROW)
    ours, least = times.pop("polyopt"), times.pop("floor", None)
    beside_floor = [f"{1e3 * least:.2f}", f"{ours / least:.2f}"] if least else ["-", "-"]
    cells = [contest.name, *comparison(ours, times), *beside_floor, f"{extra_megabytes(step):.0f}"]
    return f"| {' | '.join(cells)} |"


def measure_training(name: str, rounds: int) -> None:
    contest = TRAINING[name]()
    times = medians(warmed_up(contest.ours(), contest), rounds, SECONDS_OF_TRAINING)
    ours, native, speed_up = comparison(times.pop("polyopt"), times)
    print(
        f"\n### {name}, training step\n\npolyopt {ours} ms, native {native}: speed-up {speed_up}."
    )


def measure(name: str, tensor_set: str, arguments: argparse.Namespace) -> None:
    rounds = arguments.rounds or ROUNDS[tensor_set]
    only, with_peers = arguments.only, arguments.peers
    if tensor_set == "training":
        measure_training(name, rounds)
        return
    shapes, half = TENSOR_SETS[tensor_set], tensor_set == "bfloat16"
    if (half or with_peers) and name != "torch":  # The others have no bfloat16 kernels on CPU.
        return
    framework = FRAMEWORKS[name](shapes, "bfloat16") if half else FRAMEWORKS[name](shapes)
    everyone = peers.contests(framework) if with_peers else framework.contests()
    only = "" if with_peers else ROWS.get(tensor_set, "") if only is None else only
    contests = [each for each in everyone if re.search(only, each.name)]
    if not arguments.skip:
        print(f"\n### {name}, {tensor_set} set\n")
        if tensor_set == "small" and contests and not with_peers:
            print(
                f"{contests[0].name}: the first step takes {seconds(contests[0].ours()):.2f} s.\n"
            )
        print(f"| | {' | '.join(HEADINGS)} |\n|---|{'---:|' * len(HEADINGS)}", flush=True)
    floors = Floors(framework, shapes, 2 if half else 4)
    for done, contest in enumerate(contests[arguments.skip :], arguments.skip + 1):
        print(race(contest, framework, floors, rounds), flush=True)
        framework.built = None
        gc.collect()
        # MindSpore never frees an optimizer's state, so a fresh process takes the other rows.
        if done < len(contests) and megabytes("VmRSS") > MEGABYTES_BEFORE_RESTART:
            os.execv(sys.executable, [sys.executable, *sys.argv, "--skip", str(done)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--sets", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--only", help="a regular expression for the rows to run")
    parser.add_argument("--rounds", type=int, help=f"at most; default: {ROUNDS}")
    parser.add_argument("--skip", type=int, default=0, help="leave out so many rows at the start")
    parser.add_argument("--peers", action="store_true", help="race torch.compile and optax instead")
    arguments = parser.parse_args()
    cases = [(name, each) for name in arguments.frameworks for each in arguments.sets]
    for name, tensor_set in cases:
        if len(cases) == 1:
            measure(name, tensor_set, arguments)
        else:
            command = [sys.executable, *sys.argv, "--frameworks", name, "--sets", tensor_set]
            quiet = {"GLOG_v": "3"} if name == "mindspore" else {}
            subprocess.run(command, env=os.environ | quiet, check=True)


if __name__ == "__main__":
    main()
