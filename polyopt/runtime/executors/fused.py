"""Run one kernel over the members of many tasks, in one call."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import PARAM, NotFusableError
from polyopt.compiler.loops import LoopNest
from polyopt.model.arrays import NumpyArray
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import HOST, Backend, cuda_index
from polyopt.runtime.operands import Member
from polyopt.runtime.plan import CheckedTensors, Gradients
from polyopt.runtime.routes import Task

Numbers = tuple[float, ...]
NEEDS_CUPY = "the CUDA engine needs CuPy, which polyopt[cuda12] or polyopt[cuda13] installs"


class Launch(NamedTuple):
    """What all kernels of one step have in common."""

    backend: Backend
    threads: int
    guard: Guard | None


def refuse_capture(name: str) -> RuntimeError:
    return RuntimeError(
        f"This step of {name} cannot be captured in a CUDA graph, whose replays would repeat its "
        "rate and count. Use capturable=True, with a rule that needs neither value in Python and "
        "dense gradients, or step outside the graph. Nothing was updated."
    )


class Kernels:
    """A schedule's sweeps over some members, on their own processor.

    With `flatten`, the kernel ignores axes, and members may differ in rank.
    """

    def __init__(
        self, backend: Backend, schedule: LoopNest, members: Sequence[Member], flatten: bool = False
    ) -> None:
        device = members[0].views[PARAM].device
        self.gpu, self._positions = cuda_index(device), [each.position for each in members]
        self._in_order = self._positions == list(range(len(members)))
        self._plan: Any
        if device == HOST:
            from polyopt.runtime.executors.cpu import (
                plan as cpu,  # LLVM loads with the first kernel.
            )

            self._plan = cpu.Plan(schedule, members, flatten)
        elif self.gpu is None:
            raise NotFusableError(f"there is no fused engine for {device}")
        elif importlib.util.find_spec("cupy") is None:
            raise NotFusableError(NEEDS_CUPY)
        else:
            from polyopt.runtime.executors.cuda import plan as cuda

            like = members[0].tensors[PARAM]
            self._plan = cuda.Plan(schedule, members, flatten, backend, like, self.gpu)

    def is_capturing(self) -> bool:
        return self.gpu is not None and bool(self._plan.is_capturing())

    def prepare(
        self,
        launch: Launch,
        grads: Gradients,
        numbers: Sequence[Numbers],
        rows: NumpyArray | None = None,
    ) -> Callable[[], None]:
        """Member i uses `numbers[rows[i]]`, or sits out at -1. Without `rows` all use the first."""
        addresses = grads.addresses
        if not (self._in_order and len(addresses) == len(self._positions)):
            addresses = list(map(addresses.__getitem__, self._positions))
        how = (
            (launch.threads, launch.backend.openmp_library) if self.gpu is None else [launch.guard]
        )
        run: Callable[[], None] = self._plan.prepare(addresses, numbers, rows, *how)
        return run


class _Shared:
    """A plan for every case that has taken its kernel, so that tasks may come and go."""

    def __init__(self, backend: Backend, tasks: Sequence[Task], earlier: "_Shared | None") -> None:
        self.cases: set[Any] = {task.case for task in tasks} | (earlier.cases if earlier else set())
        found = {each.position: each for case in self.cases for each in case.members}
        members, route = [found[at] for at in sorted(found)], tasks[0].route
        self.size = len(members)
        self.rows = np.zeros(members[-1].position + 1, np.int64)  # by position
        self.rows[sorted(found)] = np.arange(self.size)
        self.kernels: Kernels | str
        try:
            self.kernels = Kernels(backend, route.loop_nest, members, route.level == 0)
        except NotFusableError as reason:
            self.kernels = str(reason)


def fuse(
    launch: Launch,
    checked: CheckedTensors,
    grads: Gradients,
    tasks: Sequence[Task],
    numbers: Sequence[Numbers],
) -> Callable[[], None]:
    """Prepare tasks whose routes have one kernel, each with its own numbers."""
    first = tasks[0]
    _ = first.route.loop_nest  # It raises if there is none.
    shared = checked.plans.get(first.route.kernel)
    if shared is None or not shared.cases.issuperset([task.case for task in tasks]):
        shared = checked.plans[first.route.kernel] = _Shared(launch.backend, tasks, shared)
    if isinstance(shared.kernels, str):
        raise NotFusableError(shared.kernels)
    if first.route.constants is None and shared.kernels.is_capturing():
        raise refuse_capture(first.update.rule.name)
    chosen = [task.chosen for task in tasks]
    sizes, distinct = list(map(len, chosen)), dict(zip(dict.fromkeys(numbers), itertools.count()))
    rows = None
    if len(distinct) > 1 or sum(sizes) < shared.size:
        rows = np.full(shared.size, -1, np.int64)
        positions = np.fromiter(itertools.chain(*chosen), np.int64, sum(sizes))
        rows[shared.rows[positions]] = np.repeat(list(map(distinct.__getitem__, numbers)), sizes)
    run: Callable[[], None] = shared.kernels.prepare(launch, grads, list(distinct), rows)
    return run
