"""Turn tasks into jobs: work that is checked and allocated, and only has to be run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from polyopt.compiler.ir import FACTOR, LR, PARAM, NotFusableError, Program
from polyopt.compiler.step import Method
from polyopt.model.groups import ParamGroup
from polyopt.model.partition import Ranks
from polyopt.model.state import ParamState, Scalars
from polyopt.rule import Array
from polyopt.runtime.executors.eager import run_eagerly
from polyopt.runtime.executors.foreach.choice import as_lists, make_executor, needs_shapes
from polyopt.runtime.executors.fused import Launch, fuse, no_engine_for, refuse_capture
from polyopt.runtime.executors.products import ProductExecutor
from polyopt.runtime.executors.shards import ShardExecutor
from polyopt.runtime.operands import EXACT, Operands
from polyopt.runtime.plan import CheckedTensors, Gradients, Plan, Prepare
from polyopt.runtime.routes import Numbers, Route, Task
from polyopt.runtime.select import SHARED_MEMORY, EngineChoice
from polyopt.runtime.state import write_learning_rate


class NewCounts(NamedTuple):
    """Where some parameters stand after a job."""

    states: Sequence[ParamState]
    step: int
    scalars: Scalars


class Job(NamedTuple):
    """`run` writes, and returns the scalar state if only running can tell it."""

    run: Callable[[], Scalars | None]
    progress: Sequence[NewCounts] = ()
    engine: str | None = None
    guarded: bool = False  # whether it skips its work on a loss scaler's `found_inf`


class _Merged(NamedTuple):
    """What tasks must share for one call of each operation to serve them."""

    program: Program
    extents: tuple[int, ...] | None
    numbers: Numbers
    device: str


class StepContext(NamedTuple):
    """What all the jobs of one step have in common."""

    plan: Plan
    choice: EngineChoice
    launch: Launch
    method: Method
    clipped: bool
    narrow: bool  # whether list operations on bfloat16 tensors compute in that type
    prepare: Prepare
    ranks: Ranks | None  # None unless the model is divided among processes


@dataclass
class Draft:
    """A step, or a part of one, that is checked and not yet written."""

    jobs: list[Job] = field(default_factory=list)
    read: list[object] = field(default_factory=list)  # Kernels hold only their addresses.
    written: list[Array] = field(default_factory=list)
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    known: Job | None = None  # what `known_job` gave for the last tasks
    conflict: str | None = None  # why its groups cannot be stepped together

    def add_tasks(
        self,
        context: StepContext,
        groups: Sequence[ParamGroup],
        checked: CheckedTensors,
        grads: Gradients,
        tasks: Sequence[Task],
    ) -> None:
        """Add the jobs of some groups' tasks. Nothing is written until they run, in order."""
        if not tasks:
            return
        for (number, _), cell in checked.lr_cells.items():
            write = partial(write_learning_rate, context.plan.backend, cell, groups[number])
            self.jobs.append(Job(write, guarded=True))
        job = known_job(context.launch, checked, grads, tasks)
        self.jobs += [job] if job else _JobBuilder(context, checked, grads).build(tasks)
        self.known = job
        self.read.append(grads)

    def add(self, later: "Draft") -> None:
        self.jobs += later.jobs
        self.read += later.read
        self.written += later.written
        self.afterwards += later.afterwards


def _evaluate(
    checked: CheckedTensors, tasks: Sequence[Task]
) -> tuple[list[Numbers], list[NewCounts]]:
    """Run the prologue of each task."""
    numbers, progress, state_at = [], [], checked.states.__getitem__
    for update, case, chosen, route in tasks:
        own, scalars = route.evaluate(update)
        numbers.append(own)
        states = case.states if chosen is case.positions else list(map(state_at, chosen))
        progress.append(NewCounts(states, update.step, scalars))
    return numbers, progress


def _kernel_job(
    launch: Launch, checked: CheckedTensors, grads: Gradients, tasks: Sequence[Task]
) -> Job | str:
    numbers, progress = _evaluate(checked, tasks)
    engine = _engine(launch, tasks[0])
    run = fuse(launch, checked, grads, tasks, numbers, engine)
    if isinstance(run, str):
        return run
    return Job(run, progress, engine, _is_guarded(launch, tasks[0]))


def _engine(launch: Launch, task: Task) -> str:
    """Return the engine of a task for which kernels are to be built."""
    return launch.engine_for(task.case) or "fused"


def _is_guarded(launch: Launch, task: Task) -> bool:
    """Whether a loss scaler's tensors are on the device of a task."""
    return launch.guard is not None and launch.guard.device == task.case.device


def known_job(
    launch: Launch, checked: CheckedTensors, grads: Gradients, tasks: Sequence[Task]
) -> Job | None:
    """Return the one job of tasks that a single kernel has taken before, and still can."""
    if not (tasks and checked.were_fused_as_one(tasks)):
        return None
    job = _kernel_job(launch, checked, grads, tasks)
    return None if isinstance(job, str) else job


class _JobBuilder:
    """Builds the jobs of one step, for tensors that were checked together."""

    def __init__(self, context: StepContext, checked: CheckedTensors, grads: Gradients) -> None:
        self._choice, self._plan, self._launch = context.choice, context.plan, context.launch
        self._backend, self._narrow = context.plan.backend, context.narrow
        self._checked, self._grads = checked, grads
        self._earlier = checked.for_one_set  # Those that this step does not use are dropped.
        self._used: dict[object, Any] = {}

    def build(self, tasks: Sequence[Task]) -> list[Job]:
        """Choose the engines, and return their jobs."""
        by_route: dict[Route, list[Task]] = defaultdict(list)
        sharded: list[Task] = []
        for task in tasks:
            (sharded if task.case.params[0].sharding else by_route[task.route]).append(task)
        jobs: list[Job] = []
        unfused: list[tuple[Task, str]] = []
        for alike, kernels in self._with_kernels(by_route):
            obstacle = kernels if isinstance(kernels, str) else None
            engine = self._choice.choose(alike[0], self._checked.overlapping, obstacle)
            if isinstance(kernels, Job):
                jobs.append(kernels)
            else:
                unfused += [(task, engine) for task in alike]
        if sharded or unfused:
            self._refuse_capture([*sharded, *(task for task, _ in unfused)])
            jobs += [*self._shard_jobs(sharded), *self._unfused_jobs(unfused)]
        elif len(jobs) == 1 and tasks[0].route.kernel is not None:
            kernel, earlier = tasks[0].route.kernel, self._checked.fused_as_one.items()
            alike_before = {case: route for case, route in earlier if route.kernel == kernel}
            self._checked.fused_as_one = alike_before | {x.case: x.route for x in tasks}
        self._checked.for_one_set = self._used
        return jobs

    def _with_kernels(
        self, by_route: dict[Route, list[Task]]
    ) -> Iterator[tuple[list[Task], Job | str | None]]:
        """Yield the tasks that share a launch, each time with its job or what prevents that."""
        by_kernel: dict[int, list[Task]] = defaultdict(list)
        products: list[Task] = []
        for route, alike in by_route.items():
            if route.is_empty or not self._choice.kernels(alike[0].case):
                yield alike, None
            elif route.kernel is not None:
                by_kernel[route.kernel] += alike
            elif route.has_linear_algebra:
                products += alike
            else:
                yield alike, str(route.loops)
        for alike in by_kernel.values():
            yield alike, _kernel_job(self._launch, self._checked, self._grads, alike)
        if products:
            self._refuse_capture(products)
            for merged, alike in self._merge(products, by_shape=True).items():
                yield alike, self._product_job(merged, alike)

    def _refuse_capture(self, tasks: Sequence[Task]) -> None:
        hosted = [task for task in tasks if task.route.constants is None]
        if hosted and self._backend.is_capturing():
            raise refuse_capture(hosted[0].update.rule.name)

    def _operands(self, tasks: Sequence[Task]) -> list[Operands]:
        return [self._checked.operands[at] for task in tasks for at in task.chosen]

    def _executor(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._used:
            self._used[key] = self._earlier.get(key) or make()
        return self._used[key]

    def _merge(self, tasks: Sequence[Task], by_shape: bool) -> dict[_Merged, list[Task]]:
        """Join the tasks, of any group or count, that one call of each operation can serve."""
        alike = defaultdict(list)
        uniform: dict[Route, Sequence[int] | None] = {}
        for task in tasks:
            update, case, chosen, _ = task
            parts = [task]
            if by_shape and case.level < EXACT:
                parts = self._plan.router.tasks(update, case, chosen, EXACT)
            for each in parts:
                route, traced = each.route, each.route.traced
                assert route.program
                assert traced
                if not by_shape and route not in uniform:
                    printed = as_lists(self._backend, route.program, case.params[0], self._narrow)
                    uniform[route] = printed.uniform if printed else None
                numbers = route.evaluate(update)[0]
                if (places := uniform.get(route)) is not None:
                    numbers = tuple([numbers[at] for at in places])
                extents = traced.extents if by_shape else None
                alike[route, extents, numbers, case.device].append(each)
        merged: dict[_Merged, list[Task]] = defaultdict(list)
        for (route, extents, numbers, device), same in alike.items():
            assert route.lowered  # It is slow to hash, so routes came first.
            merged[_Merged(route.lowered, extents, numbers, device)] += same
        return merged

    def _product_job(self, merged: _Merged, tasks: list[Task]) -> Job | str:
        if self._checked.overlapping:
            return SHARED_MEMORY
        if not tasks[0].case.params[0].views[PARAM].addressable:
            return no_engine_for(merged.device)
        engine = _engine(self._launch, tasks[0])
        params, (program, extents, numbers, _) = self._operands(tasks), merged
        # A rule may take another branch every so many steps, so each branch keeps its executor.
        executors = self._executor((ProductExecutor, *(each.position for each in params)), dict)
        try:
            if (executor := executors.get(program)) is None:
                scratch = self._plan.scratch
                executor = ProductExecutor(
                    self._backend, program, extents or (), params, scratch, engine
                )
                executors[program] = executor
            run = executor.prepare(self._launch, self._grads, numbers)
        except NotFusableError as obstacle:
            return str(obstacle)
        return Job(run, _evaluate(self._checked, tasks)[1], engine)

    def _shard_jobs(self, tasks: list[Task]) -> Iterator[Job]:
        """Every rank must make the same collectives, so there is nothing to fall back on."""
        by_peers = defaultdict(list)
        for task in tasks:
            sharding = task.case.params[0].sharding
            by_peers[sharding and sharding.grid, task.case.device].append(task)
        for alike in by_peers.values():
            numbers, progress = _evaluate(self._checked, alike)
            key = tuple((task.route.lowered, *task.chosen) for task in alike)
            engine = _engine(self._launch, alike[0])
            try:
                for task in alike:
                    if isinstance(task.route.loops, str):
                        raise NotFusableError(task.route.loops)
                parts: Any = [(task.route.lowered, self._operands([task])) for task in alike]
                executor = self._executor(key, partial(ShardExecutor, self._backend, parts, engine))
                run = executor.prepare(self._launch, self._grads, numbers)
            except NotFusableError as obstacle:
                raise RuntimeError(
                    f"{alike[0].update.rule.name} cannot be fused on shards because {obstacle}. "
                    "Use engine='eager'. Nothing was updated."
                ) from None
            yield Job(run, progress, engine)

    def _unfused_jobs(self, tasks: list[tuple[Task, str]]) -> Iterator[Job]:
        by_shape: dict[bool, list[Task]] = {False: [], True: []}
        for task, engine in tasks:
            route, first = task.route, task.case.params[0]
            if route.is_empty and route.constants is None:  # Only its count advances.
                yield Job(lambda: None, _evaluate(self._checked, [task])[1], guarded=True)
            elif engine == "eager":
                yield from self._eager_jobs(task)
            elif job := self._native_job(task):
                yield job
            else:
                assert route.program
                scratch = self._plan.scratch
                shaped = needs_shapes(self._backend, route.program, first, scratch, self._narrow)
                by_shape[shaped or route.is_empty].append(task)
        for shaped, listed in by_shape.items():
            for merged, alike in self._merge(listed, shaped).items():
                yield self._foreach_job(merged, alike)

    def _foreach_job(self, merged: _Merged, tasks: list[Task]) -> Job:
        params, program = self._operands(tasks), tasks[0].route.program
        assert program
        positions = [each.position for each in params]
        make = partial(
            make_executor,
            self._backend,
            program,
            merged.extents,
            params,
            self._plan.scratch,
            complete=all(task.chosen is task.case.positions for task in tasks),
            narrow=self._narrow,
            stochastic=tasks[0].update.method == "update",
        )
        executor = self._executor((merged.program, *positions), make)
        numbers, progress = _evaluate(self._checked, tasks)
        overwritten = self._checked.is_overwritten(self._grads)
        grads = [self._grads.tensors[at] for at in positions]
        run = partial(executor.run, grads, _by_parameter(tasks, numbers), overwritten)
        return Job(run, progress, "foreach")

    def _native_job(self, task: Task) -> Job | None:
        choice, first, counted = self._choice, task.case.params[0], task.route.constants is not None
        operator: Any = choice.counting_operator if counted else choice.operator
        if operator is None or task.update.method == "shared_terms" or first.rounded:
            return None
        guard = self._launch.guard if counted and _is_guarded(self._launch, task) else None
        on_device = (first.tensors[LR], guard and guard.owner) if counted else ()
        progress = _evaluate(self._checked, [task])[1]
        grads: list[Array] = [self._grads.tensors[at] for at in task.chosen]
        states, factor = list(progress[0].states), first.tensors.get(FACTOR)
        run = operator(task.update, states, grads, factor, *on_device)
        return None if run is None else Job(run, progress, "native", guard is not None)

    def _eager_jobs(self, task: Task) -> Iterator[Job]:
        (progress,) = _evaluate(self._checked, [task])[1]
        for at in task.chosen:
            param, grad = self._checked.operands[at], self._grads.tensors[at]
            run = partial(run_eagerly, self._backend, task.update, param, grad)
            yield Job(run, [progress._replace(states=[param.state])], "eager")


def _by_parameter(tasks: Sequence[Task], numbers: Sequence[Numbers]) -> list[Any]:
    """Return each number of a program, as a list if it is not the same for all parameters."""
    return [
        column[0]
        if column.count(column[0]) == len(column)
        else [value for value, task in zip(column, tasks, strict=True) for _ in task.chosen]
        for column in zip(*numbers, strict=True)
    ]
