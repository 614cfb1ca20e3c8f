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

from contests import FRAMEWORKS, Contest, Step
from floor import make_floor
from tensor_sets import TENSOR_SETS
from training import TRAINING

ROUNDS = {"small": 41, "large": 5, "training": 31}
HEADINGS = ("polyopt, ms", "fastest native, ms", "speed-up", "x floor", "extra memory, MB")


def seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def medians(steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    """Give each entrant a turn in every round, so that all meet the same disturbances."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            # Idle worker threads spin for a while, and would be charged to the next entrant.
            # A quick step is also repeated, so that each is timed with its own data in cache.
            time.sleep(0.01)
            first = seconds(step)
            times[name].append(first if first > 0.04 else seconds(step))
    return {name: statistics.median(each) for name, each in times.items()}


def extra_megabytes(step: Step) -> float:
    """Return how far a step raises the process's resident memory at its peak."""

    def status(field: str) -> int:
        found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
        assert found
        return int(found[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    step()
    return max(status("VmHWM") - before, 0) / 1024


def warmed_up(contest: Contest) -> dict[str, Step]:
    steps = {"polyopt": contest.ours(), **{name: make() for name, make in contest.natives.items()}}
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


def race(contest: Contest, floor: Step, rounds: int) -> tuple[str, float]:
    steps = warmed_up(contest)
    times = medians(steps | {"floor": floor}, rounds)
    ours, floor_time = times.pop("polyopt"), times.pop("floor")
    memory = extra_megabytes(steps["polyopt"])
    cells = [contest.name, *comparison(ours, times), f"{ours / floor_time:.2f}", f"{memory:.0f}"]
    return f"| {' | '.join(cells)} |", floor_time


def measure_training(name: str, rounds: int | None) -> None:
    times = medians(warmed_up(TRAINING[name]()), rounds or ROUNDS["training"])
    ours, native, speed_up = comparison(times.pop("polyopt"), times)
    print(
        f"\n### {name}, training step\n\npolyopt {ours} ms, native {native}: speed-up {speed_up}."
    )


def measure(name: str, tensor_set: str, only: str, rounds: int | None) -> None:
    if tensor_set == "training":
        measure_training(name, rounds)
        return
    shapes = TENSOR_SETS[tensor_set]
    framework = FRAMEWORKS[name](shapes)
    contests = [each for each in framework.contests() if re.search(only, each.name)]
    print(f"\n### {name}, {tensor_set} set\n")
    if tensor_set == "small" and contests:
        step = contests[0].ours()
        print(
            f"The first step of {contests[0].name}, compilation included: {seconds(step):.2f} s.\n"
        )

    spare = [framework.tensors(shapes, 0.1, seed) for seed in (2, 3)]
    addresses = [
        [each.data_ptr() for each in four]
        for four in zip(framework.grads, framework.params, *spare, strict=True)
    ]
    floor = make_floor(addresses, list(map(math.prod, shapes)), len(os.sched_getaffinity(0)))
    print(f"| | {' | '.join(HEADINGS)} |\n|---|{'---:|' * len(HEADINGS)}", flush=True)
    floors = []
    for contest in contests:
        row, floor_time = race(contest, floor, rounds or ROUNDS[tensor_set])
        floors.append(floor_time)
        print(row, flush=True)
        gc.collect()
    if floors:
        print(f"\nThe floor (four reads, three writes): {1e3 * statistics.median(floors):.2f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--sets", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--rounds", type=int, help=f"default: {ROUNDS}")
    arguments = parser.parse_args()
    cases = [(name, each) for name in arguments.frameworks for each in arguments.sets]
    if len(cases) == 1:
        measure(*cases[0], arguments.only, arguments.rounds)
        return
    for name, tensor_set in cases:
        options = ["--frameworks", name, "--sets", tensor_set, "--only", arguments.only]
        options += ["--rounds", str(arguments.rounds)] if arguments.rounds else []
        quiet = {"GLOG_v": "3"} if name == "mindspore" else {}
        subprocess.run([sys.executable, __file__, *options], env=os.environ | quiet, check=True)


if __name__ == "__main__":
    main()
