"""Choose an engine for each parameter, tracing once for each distinct case."""

import contextlib
import importlib.util
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

from polyopt.backend import HOST, Backend, cuda_index
from polyopt.compiler.program import NotFusableError, Program
from polyopt.compiler.sweeps import schedule
from polyopt.compiler.tape import Reads
from polyopt.compiler.trace import Trace, trace
from polyopt.engines.eager import run_eagerly
from polyopt.engines.roster import Member, likeness
from polyopt.engines.scaling import Guard
from polyopt.errors import FallbackWarning
from polyopt.rule import Array
from polyopt.slot import Slot
from polyopt.state import Spec, state_layout
from polyopt.update import Scalars, Update

Engine = Literal["auto", "fused", "eager"]
_LEVEL = {Reads.NOTHING: 0, Reads.RANK: 1, Reads.AXES: 1, Reads.SHAPE: 2}


class Case:
    """Members that are alike at some level of detail, and the plans made for them."""

    def __init__(self, members: list[Member], slots: Sequence[Slot], level: int = -1) -> None:
        self.members = members
        self.level = level
        self.slots = [slots[member.position] for member in members]
        self.plans: dict[Program, Any] = {}  # the device's Plan, or a NotFusableError
        self.gpu = cuda_index(members[0].views[0].device)
        self._all_slots = slots

    @cached_property
    def finer(self) -> list["Case"]:
        alike = defaultdict(list)
        for member in self.members:
            alike[likeness(member, self.level + 1)].append(member)
        return [Case(members, self._all_slots, self.level + 1) for members in alike.values()]


class Gradients(NamedTuple):
    """A roster's gradients, and where they lie."""

    tensors: Sequence[Array]
    addresses: list[int]


class Job(NamedTuple):
    """Checked work. `run` writes, and returns the new scalar state of `slots`."""

    slots: list[Slot]
    run: Callable[[], Scalars]
    guarded: bool = False  # whether it heeds the guard that it was made with


def _scalars_without_elements(update: Update, param: Spec) -> Scalars:
    """An empty shard's scalar state must keep up with that of the other shards."""
    if update.scalars:
        filled = Spec(tuple(size or 2 for size in param.shape), param.dtype)
        with contextlib.suppress(NotFusableError):
            state = state_layout(update.rule, filled).arrays
            return trace(update, filled, param.dtype, state).evaluate(update)[1]
    return update.scalars


class Dispatcher:
    """Turns updates into jobs."""

    def __init__(self, backend: Backend, engine: Engine, threads: int | None) -> None:
        if engine not in ("auto", "fused", "eager"):
            raise ValueError(f"engine must be 'auto', 'fused' or 'eager', not {engine!r}.")
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, not {threads!r}.")
        self.backend = backend
        self.engine = engine
        self.threads = threads
        self._warned: set[str] = set()

    def jobs(
        self, update: Update, case: Case, grads: Gradients, guard: Guard | None = None
    ) -> list[Job]:
        """Prepare `update` for a case's members. Nothing is written until the jobs run."""
        return [job for each in case.finer for job in self._jobs(update, each, grads, guard)]

    def _jobs(
        self,
        update: Update,
        case: Case,
        grads: Gradients,
        guard: Guard | None,
        traced: Trace | None = None,
    ) -> Iterator[Job]:
        first = case.members[0]
        param, grad = first.views[:2]
        if 0 in param.shape:
            scalars = _scalars_without_elements(update, param.spec)
            yield Job(case.slots, lambda: scalars, guarded=True)
            return
        # The eager engine traces too: a broken contract then raises before anything is written.
        obstacle = None
        try:
            traced = traced or trace(
                update, param.spec, grad.dtype, first.state, first.rounded_dtype
            )
        except NotFusableError as reason:
            obstacle = reason
        # A trace that failed may have done so for this shape alone.
        if _LEVEL[traced.reads if traced else Reads.SHAPE] > case.level:
            for finer in case.finer:
                yield from self._jobs(update, finer, grads, guard, traced)
                traced = None
            return
        # Until the CUDA engine has passed its tests on a real GPU, it runs only on request.
        fusing = self.engine == "fused" or (self.engine == "auto" and case.gpu is None)
        # The framework's own matrix product is the fast way, so there is nothing to report.
        if fusing and traced and not traced.has_matmul:
            try:
                yield self._fused(update, case, traced, grads, guard)
                return
            except NotFusableError as reason:
                obstacle = reason
        if fusing and obstacle:
            self._fall_back(update, case.slots[0], obstacle)
        for member, slot in zip(case.members, case.slots, strict=True):
            yield Job(
                [slot],
                partial(run_eagerly, self.backend, update, slot, grads.tensors[member.position]),
            )

    def _plan(self, case: Case, program: Program) -> Any:
        arguments = schedule(program), case.members, case.level == 0
        if case.gpu is None:
            from polyopt.engines.cpu import plan as cpu  # LLVM loads with the first kernel.

            return cpu.Plan(*arguments)
        if importlib.util.find_spec("cupy") is None:
            raise NotFusableError("the CUDA engine needs CuPy, which polyopt[cuda] installs")
        from polyopt.engines.cuda import plan as cuda

        return cuda.Plan(*arguments, self.backend, case.slots[0].param, case.gpu)

    def _fused(
        self, update: Update, case: Case, traced: Trace, grads: Gradients, guard: Guard | None
    ) -> Job:
        device = case.members[0].views[0].device
        if device != HOST and case.gpu is None:
            raise NotFusableError(f"there is no fused engine for {device}")
        if traced.obstacle:
            raise NotFusableError(traced.obstacle)
        plan = case.plans.get(traced.program)
        if plan is None:
            try:
                plan = self._plan(case, traced.program)
            except NotFusableError as reason:
                plan = reason
            case.plans[traced.program] = plan
        if isinstance(plan, NotFusableError):
            raise NotFusableError(str(plan))
        numbers, scalars = traced.evaluate(update)
        backend, addresses = self.backend, grads.addresses
        if len(addresses) != len(case.members):
            addresses = [addresses[member.position] for member in case.members]
        if case.gpu is None:
            threads = self.threads or backend.threads()
            work = partial(plan.run, addresses, list(numbers), threads, backend.openmp_library)
        else:
            work = plan.prepare(addresses, [list(numbers)], None, guard)

        def run() -> Scalars:
            work()
            return scalars

        return Job(case.slots, run, guard is not None and guard.gpu == case.gpu)

    def _fall_back(self, update: Update, slot: Slot, reason: NotFusableError) -> None:
        problem = (
            f"{update.rule.name} cannot be fused for parameter {slot.name!r} because {reason}."
        )
        if self.engine == "fused":
            raise RuntimeError(f"{problem} Use engine='auto' or 'eager'.") from None
        if str(reason) not in self._warned:
            self._warned.add(str(reason))
            warnings.warn(
                f"{problem} It runs eagerly, which is slower.", FallbackWarning, stacklevel=2
            )
