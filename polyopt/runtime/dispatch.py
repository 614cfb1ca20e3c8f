"""Choose an engine for each parameter, and prepare the work that a step commits."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from polyopt.compiler.ir import PARAM, NotFusableError
from polyopt.compiler.step import Method, Update
from polyopt.errors import FallbackWarning
from polyopt.model.groups import ParamGroup
from polyopt.model.state import ParamState, Scalars
from polyopt.rule import Array
from polyopt.runtime import device_check
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import HOST, Backend
from polyopt.runtime.executors.eager import run_eagerly
from polyopt.runtime.executors.foreach.choice import as_lists, make_plan, needs_shapes
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.executors.fused import Launch, Numbers, fuse, refuse_capture
from polyopt.runtime.executors.products import ProductPlan
from polyopt.runtime.executors.shards import ShardPlan
from polyopt.runtime.operands import Member
from polyopt.runtime.plan import CheckedTensors, Gradients, presence
from polyopt.runtime.routes import EXACT, NeedsHostError, Route, Router, Task
from polyopt.runtime.state import fill

Engine = Literal["auto", "fused", "foreach", "eager"]
# Given slots that share an update, their gradients and any clipping factor, it returns what writes
# the step through one of the framework's own operators, or None if none has that mathematics.
Operator = Callable[[Update, list[ParamState], list[Array], Array], Callable[[], None] | None]


class Progress(NamedTuple):
    """Where some slots stand after a job."""

    slots: Sequence[ParamState]
    step: int
    scalars: Scalars


class Job(NamedTuple):
    """Checked work. `run` writes, and returns the scalar state if only running can tell it."""

    run: Callable[[], Scalars | None]
    progress: Sequence[Progress] = ()
    engine: str | None = None
    guarded: bool = False  # whether it heeds the guard that it was made with


class Dispatcher:
    """Turns batches into jobs."""

    def __init__(self, backend: Backend, engine: Engine, threads: int | None) -> None:
        if engine not in get_args(Engine):
            raise ValueError(
                f"engine must be 'auto', 'fused', 'foreach' or 'eager', not {engine!r}."
            )
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, not {threads!r}.")
        self.backend, self.engine, self.threads = backend, engine, threads
        self.operator: Operator | None = None
        self.router, self.scratch = Router(), Scratch()
        self._warned: set[str] = set()
        self._distrust: dict[str, str | None] = {}

    def jobs(
        self,
        checked: CheckedTensors,
        batches: Sequence[ParamGroup],
        grads: Gradients,
        method: Method = "update",
        guard: Guard | None = None,
        narrow: bool = False,
    ) -> list[Job]:
        """Nothing is written until the jobs run, in order.

        With `narrow`, list operations on bfloat16 tensors compute in that type.
        """
        jobs = [
            Job(partial(self._set_rate, cell, batches[number]), guarded=True)
            for (number, _), cell in checked.rates.items()
        ]
        tasks = self.tasks(checked, batches, grads.present, method)
        launch = Launch(self.backend, self.threads or self.backend.threads(), guard)
        return jobs + _Preparation(self, launch, checked, grads, narrow).jobs(tasks)

    def tasks(
        self,
        checked: CheckedTensors,
        batches: Sequence[ParamGroup],
        present: list[bool],
        method: Method = "update",
    ) -> list[Task]:
        """Sort the members that have a gradient by their update and its route."""
        by_progress, advance = checked.by_progress(present), int(method == "update")
        tasks: list[Task] = []
        for batch, cases in zip(batches, checked.cases, strict=True):
            rule, preprocessing = batch.rule, batch.preprocessing
            for case in cases:
                for (step, scalars), chosen in by_progress(case):
                    update = Update(rule, step + advance, scalars, preprocessing, method)
                    last = checked.routes.get(case)
                    if last and last[1:] == (preprocessing, method, len(scalars)):
                        tasks.append(Task(update, case, chosen, last[0]))
                        continue
                    # The eager engine traces too, so a broken contract raises before any write.
                    tasks += self.router.tasks(update, case, chosen)
                    if tasks[-1].case is case and tasks[-1].route.lasts:
                        checked.routes[case] = tasks[-1].route, preprocessing, method, len(scalars)
        return tasks

    def _set_rate(self, cell: Array, batch: ParamGroup) -> None:
        rate = batch.lr_tensor
        if rate is None:
            fill(self.backend, cell, batch.rule.lr)
        else:
            self.backend.assign(cell, self.backend.xp.reshape(rate, ()) if rate.ndim else rate)

    def fuses_on(self, tensor: Array) -> bool:
        """Whether this engine means to run our kernels on a tensor's device."""
        view = self.backend.view(tensor)
        if self.engine != "auto":
            return self.engine == "fused"
        return view.device == HOST or (view.is_cuda and not self.distrust(view.device, tensor))

    def distrust(self, device: str, like: Array) -> str | None:
        """Return the reason, if "auto" keeps our kernels off a GPU."""
        if device not in self._distrust:
            self._distrust[device] = device_check.distrust(
                self.backend, device, like, self._step_scratch
            )
        return self._distrust[device]

    def _step_scratch(self, engine: Any, batches: list[ParamGroup], grads: list[Array]) -> None:
        checked = CheckedTensors(self.backend, batches, grads)
        found = checked.locate(grads, presence(grads))
        assert found
        for job in Dispatcher(self.backend, engine, None).jobs(checked, batches, found):
            job.run()

    def fall_back(self, task: Task, reason: str, instead: str, *, strict: bool = True) -> None:
        """Warn once for each reason, or raise if kernels were asked for."""
        name, verb = (
            task.update.rule.name,
            "run on lists" if self.engine == "foreach" else "be fused",
        )
        slot = next(each.slot for each in task.case.members if each.position == task.chosen[0])
        problem = f"{name} cannot {verb} for parameter {slot.name!r} because {reason}."
        if self.engine == "fused" and strict:
            raise RuntimeError(f"{problem} Use engine='auto', 'foreach' or 'eager'.") from None
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"{problem} It runs on the {instead} engine, which is slower."
            warnings.warn(message, FallbackWarning, stacklevel=2)


class _Preparation:
    """The jobs of one step, for tensors that were checked together."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        launch: Launch,
        checked: CheckedTensors,
        grads: Gradients,
        narrow: bool,
    ) -> None:
        self._dispatcher, self._launch, self._backend = dispatcher, launch, launch.backend
        self._checked, self._grads, self._narrow = checked, grads, narrow
        self._jobs: list[Job] = []
        self._unfused: list[Task] = []
        # These plans are for one set of members. Those that this step does not use are dropped.
        self._earlier: dict[object, Any] = checked.plans.get(None, {})
        self._plans: dict[object, Any] = {}

    def jobs(self, tasks: Sequence[Task]) -> list[Job]:
        dispatcher, products, sharded = self._dispatcher, [], []
        kernels: dict[int, list[Task]] = defaultdict(list)
        by_route = defaultdict(list)
        for task in tasks:
            by_route[task.route].append(task)
        for route, alike in by_route.items():
            if alike[0].case.members[0].slot.sharding:
                sharded += alike
            elif route.is_empty or not self._fuses(alike[0]):
                self._unfused += alike
            elif route.kernel is not None:
                kernels[route.kernel] += alike
            elif route.traced and route.traced.has_linear_algebra:
                products += alike
            else:
                self._fuse(alike)  # Trying will tell the reason.
        for alike in kernels.values():
            self._fuse(alike)
        for (program, extents, numbers, _), alike in self._merged(products, True).items():
            try:
                self._multiply(alike, program, extents, numbers)
            except NotFusableError as reason:
                if dispatcher.engine == "fused":
                    dispatcher.fall_back(alike[0], str(reason), self._next(alike[0]), strict=False)
                self._unfused += alike
        if sharded:
            self._step_shards(sharded)
        hosted = [t for t in (*self._unfused, *products, *sharded) if t.route.constants is None]
        if hosted and self._backend.is_capturing():
            raise refuse_capture(hosted[0].update.rule.name)
        if self._unfused:
            self._step_unfused()
        self._checked.plans[None] = self._plans
        return self._jobs

    def _fuses(self, task: Task) -> bool:
        dispatcher, case = self._dispatcher, task.case
        if dispatcher.engine != "auto" or case.gpu is None:
            return dispatcher.engine == "fused" or (dispatcher.engine, case.device) == (
                "auto",
                HOST,
            )
        if reason := dispatcher.distrust(case.device, case.members[0].tensors[PARAM]):
            dispatcher.fall_back(task, reason, "foreach")
        return not reason

    def _members(self, tasks: Sequence[Task]) -> list[Member]:
        return [self._checked.members[at] for task in tasks for at in task.chosen]

    def _evaluate(self, tasks: Sequence[Task]) -> tuple[list[Numbers], list[Progress]]:
        numbers, slot_at = [], self._checked.slots.__getitem__
        slots: dict[tuple[int, Any], list[ParamState]] = defaultdict(list)
        for update, case, chosen, route in tasks:
            own, scalars = route.evaluate(update)
            numbers.append(own)
            slots[update.step, tuple(scalars.items())] += (
                case.slots if chosen is case.positions else map(slot_at, chosen)
            )
        return numbers, [Progress(each, step, dict(x)) for (step, x), each in slots.items()]

    def _plan(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._plans:
            self._plans[key] = self._earlier.get(key) or make()
        return self._plans[key]

    def _fuse(self, tasks: list[Task]) -> None:
        numbers, progress = self._evaluate(tasks)
        guard, first = self._launch.guard, tasks[0]
        try:
            run = fuse(self._launch, self._checked, self._grads, tasks, numbers)
        except NotFusableError as reason:
            self._dispatcher.fall_back(first, str(reason), self._next(first))
            self._unfused += tasks
        else:
            guarded = guard is not None and guard.gpu == first.case.gpu
            self._jobs.append(Job(run, progress, "fused", guarded))

    def _merged(self, tasks: Sequence[Task], by_shape: bool) -> dict[tuple[Any, ...], list[Task]]:
        """Join the tasks, of any batch or count, that one call of each operation can serve."""
        alike = defaultdict(list)
        uniform: dict[Route, Sequence[int] | None] = {}
        for task in tasks:
            update, case, chosen, _ = task
            parts = [task]
            if by_shape and case.level < EXACT:
                parts = self._dispatcher.router.tasks(update, case, chosen, EXACT)
            for each in parts:
                route, traced = each.route, each.route.traced
                assert route.program
                assert traced
                if not by_shape and route not in uniform:
                    printed = as_lists(self._backend, route.program, case.members[0], self._narrow)
                    uniform[route] = printed.uniform if printed else None
                numbers = route.evaluate(update)[0]
                if (places := uniform.get(route)) is not None:
                    numbers = tuple([numbers[at] for at in places])
                alike[route, traced.extents if by_shape else None, numbers, case.device].append(
                    each
                )
        merged: dict[tuple[Any, ...], list[Task]] = defaultdict(list)
        for (route, *rest), same in alike.items():
            merged[(route.stored, *rest)] += same
        return merged

    def _multiply(self, tasks: list[Task], program: Any, extents: Any, numbers: Numbers) -> None:
        if self._checked.overlapping:
            raise NotFusableError("two parameters, or their state, share memory")
        if tasks[0].case.device != HOST and tasks[0].case.gpu is None:
            raise NotFusableError(f"there is no fused engine for {tasks[0].case.device}")
        backend, members = self._backend, self._members(tasks)
        # A rule may take another branch every so many steps, so each branch keeps its plan.
        plans = self._plan((ProductPlan, *(each.position for each in members)), dict)
        if program not in plans:
            scratch = self._dispatcher.scratch
            plans[program] = ProductPlan(backend, program, extents, members, scratch)
        run = plans[program].prepare(self._launch, self._grads, numbers)
        self._jobs.append(Job(run, self._evaluate(tasks)[1], "fused"))

    def _step_shards(self, tasks: list[Task]) -> None:
        """Every rank must make the same collectives, so there is nothing to fall back on."""
        peers: dict[object, list[Task]] = defaultdict(list)
        for task in tasks:
            peers[task.case.members[0].slot.sharding.peers, task.case.device].append(task)
        for alike in peers.values():
            numbers, progress = self._evaluate(alike)
            key = tuple((task.route.stored, *task.chosen) for task in alike)
            try:
                for task in alike:
                    _ = task.route.loop_nest
                parts: Any = [(task.route.stored, self._members([task])) for task in alike]
                plan = self._plan(key, partial(ShardPlan, self._backend, parts))
                run = plan.prepare(self._launch, self._grads, numbers)
            except NotFusableError as reason:
                raise RuntimeError(
                    f"{alike[0].update.rule.name} cannot be fused on shards because {reason}. Use "
                    "engine='eager'. Nothing was updated."
                ) from None
            self._jobs.append(Job(run, progress, "fused"))

    def _next(self, task: Task) -> str:
        """Return the engine for a task that no kernel takes."""
        if (
            self._dispatcher.engine == "eager"
            or self._checked.overlapping
            or not task.route.program
        ):
            return "eager"
        return "foreach" if self._backend.is_plain(task.case.members[0].tensors[PARAM]) else "eager"

    def _step_unfused(self) -> None:
        dispatcher, backend, tensors = self._dispatcher, self._backend, self._grads.tensors
        by_shape: dict[bool, list[Task]] = {False: [], True: []}
        for task in self._unfused:
            _, case, chosen, route = task
            if route.is_empty and route.constants is None:
                self._jobs.append(Job(lambda: None, self._evaluate([task])[1], guarded=True))
            elif not route.program or self._next(task) == "eager":
                self._jobs += self._eagerly(task)
            elif not self._step_natively(task, [tensors[at] for at in chosen]):
                first, scratch = case.members[0], dispatcher.scratch
                shaped = needs_shapes(backend, route.program, first, scratch, self._narrow)
                by_shape[shaped or route.is_empty].append(task)
        overwritten = self._checked.is_overwritten(self._grads)
        for shaped, tasks in by_shape.items():
            for (program, extents, *_), alike in self._merged(tasks, shaped).items():
                members, plain = self._members(alike), alike[0].route.program
                assert plain
                positions = [each.position for each in members]
                make = partial(
                    make_plan,
                    *(backend, plain, extents, members, dispatcher.scratch),
                    complete=all(task.chosen is task.case.positions for task in alike),
                    narrow=self._narrow,
                    stochastic=alike[0].update.method == "update",
                )
                plan = self._plan((program, *positions), make)
                numbers, progress = self._evaluate(alike)
                grads = [tensors[at] for at in positions]
                run = partial(plan.run, grads, _by_member(alike, numbers), overwritten)
                self._jobs.append(Job(run, progress, "foreach"))

    def _step_natively(self, task: Task, grads: list[Array]) -> bool:
        operator = self._dispatcher.operator
        if operator is None or task.route.constants is not None or task.case.members[0].rounded:
            return False
        progress = self._evaluate([task])[1]
        if run := operator(
            task.update, list(progress[0].slots), grads, task.case.members[0].factor
        ):
            self._jobs.append(Job(run, progress, "native"))
        return run is not None

    def _eagerly(self, task: Task) -> Iterator[Job]:
        dispatcher, update, route = self._dispatcher, task.update, task.route
        if route.constants is not None:
            raise NeedsHostError(update.rule)
        overlapping, plain = self._checked.overlapping, route.program is None
        # Where kernels were tried, this has been said. The framework's own product is the fast way.
        tried = dispatcher.fuses_on(task.case.members[0].tensors[PARAM])
        unsaid = not (tried or (route.traced and route.traced.has_linear_algebra))
        if dispatcher.engine != "eager" and (
            unsaid or (overlapping and dispatcher.engine != "fused")
        ):
            reason = f"there is no fused engine for {task.case.device}"
            reason = "two parameters, or their state, share memory" if overlapping else reason
            dispatcher.fall_back(task, str(route.obstacle) if plain else reason, "eager")
        (progress,), factor = self._evaluate([task])[1], task.case.members[0].factor
        for slot, at in zip(progress.slots, task.chosen, strict=True):
            run = partial(run_eagerly, self._backend, update, slot, self._grads.tensors[at], factor)
            yield Job(run, [progress._replace(slots=[slot])], "eager")


def _by_member(tasks: Sequence[Task], numbers: Sequence[Numbers]) -> list[Any]:
    """Return each number of a program, as a list if it is not the same for all members."""
    return [
        column[0]
        if column.count(column[0]) == len(column)
        else [value for value, task in zip(column, tasks, strict=True) for _ in task.chosen]
        for column in zip(*numbers, strict=True)
    ]
