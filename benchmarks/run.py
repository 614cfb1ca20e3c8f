"""Time polyopt's step beside the native classes and the memory floor, interleaved in one run.

Run nothing else meanwhile. Each framework gets a process of its own. Progress goes to standard
error, and the tables of docs/performance.md to standard output. Memory is read from /proc, so
this needs Linux.
"""

import argparse
import gc
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import peers
from contests import FRAMEWORKS, Contest, Framework, Prepared, Step
from floor import make_floor
from tables import Result, sections
from tensor_sets import TENSOR_SETS
from training import TRAINING, backward_contest

from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout


class Effort(NamedTuple):
    """A row takes `fewest` rounds, and then more until `most` or until its seconds are over."""

    fewest: int
    most: int
    seconds: float


class Kind(NamedTuple):
    """What races on a tensor set."""

    contests: str = "contests"  # the framework's method that lists them
    rows: str = ""  # Some sets show how the cost scales, which a few rows do.
    frameworks: tuple[str, ...] = tuple(FRAMEWORKS)
    floor: bool = False


# Small sets come first: freeing large tensors changes how the allocator serves small ones.
SETS = {
    "tiny": Kind("tiny_contests"),
    "small": Kind(),
    "state": Kind("state_contests", frameworks=("torch", "paddle")),
    "many": Kind(rows=r"\(AdamW", floor=True),
    # MindSpore's classes need every gradient, and only torch makes parameters of views.
    "experts": Kind("expert_contests", frameworks=("torch", "paddle")),
    "groups": Kind("group_contests"),
    "columns": Kind("column_contests", frameworks=("torch",)),
    "training": Kind(),
    "backward": Kind(frameworks=("torch",)),
    "resnet50": Kind(rows=r"\(AdamW", floor=True),
    "large": Kind(floor=True),
    # The others have no bfloat16 kernels on the CPU.
    "bfloat16": Kind(rows="^(SGD|SGD with.*|AdamW)$", frameworks=("torch",), floor=True),
}
FULL, FULL_TRAINING = Effort(5, 31, 15), Effort(5, 101, 90)
BRIEF, BRIEF_TRAINING = Effort(3, 21, 2), Effort(3, 51, 12)
MEGABYTES_BEFORE_RESTART = 8000


def seconds(step: Step) -> float:
    if isinstance(step, Prepared):
        step.prepare()
        step = step.step
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def medians(steps: dict[str, Step], natives: Mapping[str, Any], effort: Effort) -> dict[str, float]:
    """Give each entrant a turn in every round, so that all meet the same disturbances.

    A slow native entrant leaves once it has had a quarter of the time, if another takes half as
    long. Its median is then that of fewer rounds.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    deadline = math.inf
    for done in range(effort.most):
        if done >= effort.fewest and time.perf_counter() > deadline:
            break
        for name, step in steps.items():
            # Idle worker threads spin for a while, and would be charged to the next entrant.
            # A quick step is also repeated, so that each is timed with its own data in cache.
            time.sleep(0.01)
            first = seconds(step)
            times[name].append(first if first > 0.04 else seconds(step))
        deadline = min(deadline, time.perf_counter() + effort.seconds)
        for name in natives.keys() & steps.keys():
            best = min(min(times[each]) for each in ("polyopt", *natives))
            if sum(times[name]) > effort.seconds / 4 and min(times[name]) > 2 * best:
                del steps[name]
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


class Floors:
    """The floor of a rule is one pass over the gradient, the parameter and state of its size."""

    def __init__(self, framework: Framework, item_size: int) -> None:
        self._framework, self._shapes = framework, framework.shapes
        self._sizes = [item_size * math.prod(shape) for shape in self._shapes]
        self._arrays = [framework.grads, framework.params]

    def of_latest(self) -> Step | None:
        """Return None for an optimizer that steps other tensors, or only some rows."""
        groups, matrix = self._framework.built.groups, Spec((64, 64), "float32")
        if sum(len(group.parameters) for group in groups) < len(self._shapes):
            return None
        count = 2 + list(state_layout(groups[0].rule, matrix).arrays.values()).count(matrix)
        while len(self._arrays) < count:
            self._arrays.append(self._framework.tensors(self._shapes, 0.1, len(self._arrays)))
        rows = [[x.data_ptr() for x in row] for row in zip(*self._arrays[:count], strict=True)]
        return make_floor(rows, self._sizes, len(os.sched_getaffinity(0)))


def race(name: str, kind: str, contest: Contest, floors: Floors | None, effort: Effort) -> Result:
    ours = contest.ours()
    floor = floors and floors.of_latest()
    first_step = seconds(ours)
    steps = {label: make() for label, make in contest.natives.items()}
    steps |= {"floor": floor} if floor else {}
    for step in steps.values():
        step()
    times = medians({"polyopt": ours} | steps, contest.natives, effort)
    own, least = times.pop("polyopt"), times.pop("floor", None)
    return Result(name, kind, contest.name, own, times, least, first_step, extra_megabytes(ours))


def line_up(
    name: str, tensor_set: str, arguments: argparse.Namespace
) -> tuple[list[Contest], Floors | None]:
    if tensor_set == "training":
        return [TRAINING[name]()], None
    if tensor_set == "backward":
        return [backward_contest()], None
    kind, shapes, half = SETS[tensor_set], TENSOR_SETS[tensor_set], tensor_set == "bfloat16"
    framework = FRAMEWORKS[name](shapes, "bfloat16") if half else FRAMEWORKS[name](shapes)
    if arguments.peers:
        return list(peers.contests(framework)), None
    only = kind.rows if arguments.only is None else arguments.only
    contests = [each for each in getattr(framework, kind.contests)() if re.search(only, each.name)]
    return contests, Floors(framework, 2 if half else 4) if kind.floor else None


def measure(name: str, arguments: argparse.Namespace) -> None:
    """Race one framework's rows, and add a line to the file of results for each."""
    sets = [each for each in SETS if each in arguments.sets and name in SETS[each].frameworks]
    skip = arguments.skip
    for position, tensor_set in enumerate(sets):
        efforts = (BRIEF, BRIEF_TRAINING) if arguments.brief else (FULL, FULL_TRAINING)
        effort = efforts[tensor_set in ("training", "backward")]
        effort = effort._replace(most=arguments.rounds or effort.most)
        contests, floors = line_up(name, tensor_set, arguments)
        for done, contest in enumerate(contests[skip:], skip + 1):
            start = time.perf_counter()
            result = race(name, tensor_set, contest, floors, effort)
            with arguments.results.open("a") as file:
                print(json.dumps(result), file=file)
            cells = name, tensor_set, contest.name, *result.cells()
            print(*cells, f"in {time.perf_counter() - start:.0f} s", sep=" | ", file=sys.stderr)
            gc.collect()
            # MindSpore never frees an optimizer's state, so a fresh process takes the other rows.
            if done < len(contests) and megabytes("VmRSS") > MEGABYTES_BEFORE_RESTART:
                rest = ["--sets", *sets[position:], "--skip", str(done)]
                os.execv(sys.executable, [sys.executable, *sys.argv, *rest])
        skip, contests, floors = 0, [], None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--only", help="a regular expression for the rows to run")
    parser.add_argument("--brief", action="store_true", help="the same rows in fewer rounds")
    parser.add_argument("--rounds", type=int, help="the most rounds of a row")
    parser.add_argument("--peers", action="store_true", help="race the compiled peers instead")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--skip", type=int, default=0, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.results:
        measure(arguments.frameworks[0], arguments)
        return

    failed = []
    with tempfile.NamedTemporaryFile("r") as file:
        for name in ["torch"] if arguments.peers else arguments.frameworks:
            command = [sys.executable, *sys.argv, "--frameworks", name, "--results", file.name]
            quiet = {"GLOG_v": "3"} if name == "mindspore" else {}
            if subprocess.run(command, stdout=sys.stderr, env=os.environ | quiet).returncode:
                failed.append(name)
        results = [Result(*json.loads(line)) for line in file]
    print(*sections(results, arguments.peers), sep="\n\n")
    if failed:
        sys.exit(f"The rows of {' and '.join(failed)} are incomplete: see the error above.")


if __name__ == "__main__":
    main()
