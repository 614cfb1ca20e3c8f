"""Run one kernel over the parameters of many tasks, in one call."""

import importlib.util
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import PARAM, PLACE, NotFusableError
from polyopt.compiler.loops import LoopNest
from polyopt.model.arrays import NumpyArray
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import HOST, Backend, cuda_index, is_accelerator
from polyopt.runtime.operands import Case, Operands
from polyopt.runtime.plan import CheckedTensors, Gradients
from polyopt.runtime.routes import Numbers, Task

NEEDS_CUPY = "the CUDA engine needs CuPy, which polyopt[cuda12] or polyopt[cuda13] installs"
NEEDS_TRITON = "the Triton engine needs Triton, which torch's GPU builds bring, or triton-ascend"
_case, _chosen = attrgetter("case"), attrgetter("chosen")


class Launch(NamedTuple):
    """What all kernels of one step have in common."""

    backend: Backend
    threads: int
    guard: Guard | None
    engine_for: Callable[[Case], str | None]  # "fused" or "triton", where kernels are to run


def no_engine_for(device: str) -> str:
    return f"there is no fused engine for {device}"


def triton_obstacle(backend: Backend, device: str) -> str | None:
    """Say why no Triton kernel can be launched on a device, if that is so."""
    if device != HOST and not (backend.launches_triton and is_accelerator(device)):
        return f"Triton cannot launch kernels for this library's tensors on {device}"
    if importlib.util.find_spec("triton") is None:
        return NEEDS_TRITON
    from polyopt.runtime.executors.triton.device import obstacle

    return obstacle(device)


def _triton_launcher(
    backend: Backend, loops: LoopNest, params: Sequence[Operands], flatten: bool
) -> Any:
    device, like = params[0].views[PARAM].device, params[0].tensors[PARAM]
    if reason := triton_obstacle(backend, device):
        raise NotFusableError(reason)
    from polyopt.runtime.executors.triton.check import check_kernel
    from polyopt.runtime.executors.triton.launcher import TritonLauncher

    launcher = TritonLauncher(loops, params, flatten, backend, like)
    if device != HOST and not launcher.is_capturing():
        for variant in launcher.variants:
            check_kernel(loops, variant, backend, like)
    return launcher


def refuse_capture(name: str) -> RuntimeError:
    return RuntimeError(
        f"This step of {name} cannot be captured in a CUDA graph, whose replays would repeat its "
        "learning rate and count. Use capturable=True, with a rule that needs neither value in "
        "Python and dense gradients, or step outside the graph. Nothing was updated."
    )


class Kernels:
    """The sweeps of one loop nest over some parameters, on their own processor.

    With `flatten`, the kernel ignores axes, and the parameters may differ in rank. `engine` is
    "fused" or "triton".
    """

    def __init__(
        self,
        backend: Backend,
        loops: LoopNest,
        params: Sequence[Operands],
        flatten: bool = False,
        engine: str = "fused",
    ) -> None:
        if PLACE in loops.arrays.values():
            params = [each.with_places() for each in params]
        device = params[0].views[PARAM].device
        gpu, self._positions = cuda_index(device), [each.position for each in params]
        self._on_cpu = device == HOST and engine == "fused"
        self._in_order = self._positions == list(range(len(params)))
        self._launcher: Any
        if engine == "triton":
            self._launcher = _triton_launcher(backend, loops, params, flatten)
        elif device == HOST:
            # LLVM loads with the first kernel.
            from polyopt.runtime.executors.cpu.launcher import CpuLauncher

            self._launcher = CpuLauncher(loops, params, flatten)
        elif gpu is None:
            raise NotFusableError(no_engine_for(device))
        elif importlib.util.find_spec("cupy") is None:
            raise NotFusableError(NEEDS_CUPY)
        else:
            from polyopt.runtime.executors.cuda.launcher import CudaLauncher

            like = params[0].tensors[PARAM]
            self._launcher = CudaLauncher(loops, params, flatten, backend, like, gpu)

    @classmethod
    def build(
        cls,
        backend: Backend,
        loops: LoopNest,
        params: Sequence[Operands],
        flatten: bool,
        engine: str,
    ) -> "Kernels | str":
        """Return the kernels, or what keeps them from being compiled for these tensors."""
        try:
            return cls(backend, loops, params, flatten, engine)
        except NotFusableError as obstacle:
            return str(obstacle)

    def is_capturing(self) -> bool:
        return not self._on_cpu and bool(self._launcher.is_capturing())

    def prepare(
        self,
        launch: Launch,
        grads: Gradients,
        numbers: Sequence[Numbers],
        rows: NumpyArray | None = None,
    ) -> Callable[[], None]:
        """Return what runs the kernels.

        Parameter i uses `numbers[rows[i]]`, or sits out at -1. Without `rows` all use the first.
        """
        addresses = grads.addresses
        if not (self._in_order and len(addresses) == len(self._positions)):
            addresses = list(map(addresses.__getitem__, self._positions))
        how = (launch.threads, launch.backend.openmp_library) if self._on_cpu else (launch.guard,)
        run: Callable[[], None] = self._launcher.prepare(addresses, numbers, rows, *how)
        return run


class _Shared:
    """The kernels for every case that has taken them, so that tasks may come and go."""

    def __init__(
        self, backend: Backend, tasks: Sequence[Task], earlier: "_Shared | None", engine: str
    ) -> None:
        self.cases: set[Case] = {task.case for task in tasks}
        self.cases |= earlier.cases if earlier else set()
        found = {each.position: each for case in self.cases for each in case.params}
        params, route = [found[at] for at in sorted(found)], tasks[0].route
        self.size, self.end = len(params), params[-1].position + 1
        self.positions = np.array(sorted(found), np.int64)
        assert isinstance(route.loops, LoopNest)
        self.kernels = Kernels.build(backend, route.loops, params, route.level == 0, engine)


def fuse(
    launch: Launch,
    checked: CheckedTensors,
    grads: Gradients,
    tasks: Sequence[Task],
    numbers: Sequence[Numbers],
    engine: str,
) -> Callable[[], None] | str:
    """Return what runs tasks that have one kernel, each with its own numbers, or the obstacle."""
    first = tasks[0]
    shared: _Shared | None = checked.executors.get(first.route.kernel)
    if shared is None or not shared.cases.issuperset(map(_case, tasks)):
        shared = _Shared(launch.backend, tasks, shared, engine)
        checked.executors[first.route.kernel] = shared
    if isinstance(shared.kernels, str):
        return shared.kernels
    if first.route.constants is None and shared.kernels.is_capturing():
        raise refuse_capture(first.update.rule.name)

    distinct, rows = dict.fromkeys(numbers), None
    if len(distinct) > 1 or sum(map(len, map(_chosen, tasks))) < shared.size:
        row_of, by_position = dict(zip(distinct, itertools.count())), [-1] * shared.end
        for task, own in zip(tasks, numbers, strict=True):
            row = row_of[own]
            for position in task.chosen:
                by_position[position] = row
        rows = np.fromiter(by_position, np.int64, shared.end)[shared.positions]
    try:
        return shared.kernels.prepare(launch, grads, list(distinct), rows)
    except NotFusableError as obstacle:  # A gradient is not aligned.
        return str(obstacle)
