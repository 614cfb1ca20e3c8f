"""Update the rows of sparse gradients where they lie in host memory, all tables in one call.

Whatever does not fit takes the general way of `sparse`, which copies rows out and back.
"""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.compiler.ir import FACTOR, GRAD, PARAM, NotFusableError, Operand
from polyopt.compiler.loops import LoopNest, loop_nest
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.compiler.traits import traits
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Spec, numpy_dtype
from polyopt.model.groups import ParamGroup
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.runtime.backend import HOST, Backend, HostRows, View
from polyopt.runtime.executors.fused import Launch
from polyopt.runtime.executors.tables import starts
from polyopt.runtime.jobs import Job, NewCounts, StepContext
from polyopt.runtime.memory import Bounds, walk
from polyopt.runtime.plan import CheckedTensors, PlanKey
from polyopt.runtime.routes import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Sum(Rule):
    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        return param + grad, state


@functools.cache
def _summing(dtype: str) -> LoopNest:
    return loop_nest(trace(Update(_Sum(), 1), Spec((2,), dtype), dtype, {}).program)


def _has_dense_rows(view: View) -> bool:
    return (
        view.device == HOST
        and bool(view.shape)
        and walk(view._replace(shape=view.shape[1:], strides=view.strides[1:])) is None
    )


def _takes_rows(task: Task) -> bool:
    loops, spec = task.route.loops, task.case.params[0].spec
    if (
        isinstance(loops, str)
        or task.route.is_empty
        or not traits(task.update.rule, spec).elementwise
    ):
        return False
    whole = all(
        buffer.role == "array" and (buffer.axes == (0,) or loops.arrays[at] == FACTOR)
        for at, buffer in enumerate(loops.kernel.buffers)
    )
    return whole and len(loops.kernel.sweeps) == 1


class _Rows(NamedTuple):
    """For each row of some gradients: its table's position, and where it is found."""

    owners: NumpyArray
    numbers: NumpyArray  # within its table
    keys: NumpyArray  # ... and if all tables lay end to end
    sources: NumpyArray  # the address of its values

    def take(self, indices: NumpyArray) -> "_Rows":
        return _Rows(*(each[indices] for each in self))


class _Tables:
    """By position, where the rows of checked parameters lie. Each is its own gradient there."""

    def __init__(self, checked: CheckedTensors) -> None:
        self._states, self._params, count = checked.states, checked.operands, len(checked.states)
        params = self._params.values()
        self.fit = not checked.overlapping and all(
            _has_dense_rows(view)
            and view.shape == param.spec.shape
            and not (param.counters or param.rounded)
            for param in params
            for view in param.arrays.values()
        )
        self.written = Bounds(
            [param.views[operand] for param in params for operand in param.tensors]
        )
        self.layouts: list[object] = [None] * count  # of the latest gradients that were checked
        # By operand and position: where a table begins, and how far its rows are apart.
        self.addresses: dict[Operand, NumpyArray] = defaultdict(lambda: np.zeros(count, np.int64))
        self.strides: dict[Operand, NumpyArray] = defaultdict(lambda: np.zeros(count, np.int64))
        self.heights, self.lengths = np.zeros((2, count), np.int64)
        for at, param in self._params.items() if self.fit else ():
            shape = param.spec.shape
            self.heights[at], self.lengths[at] = shape[0], math.prod(shape[1:])
            for operand, view in param.views.items():
                self.addresses[operand][at] = view.address
                self.strides[operand][at] = view.strides[0] if view.shape else 0
            self.strides[GRAD][at] = self.lengths[at] * FLOAT_SIZES[param.views[GRAD].dtype]
        self.first_keys = starts(self.heights)

    def match(self, backend: Backend, places: list[int], found: HostRows) -> bool:
        """Whether each gradient's rows have the shape and type of its parameter's."""
        if list(map(self.layouts.__getitem__, places)) != found.layouts:
            for at, layout, values in zip(places, found.layouts, found.values, strict=True):
                given, table = backend.view(values), self._params[at].views[GRAD]
                if (given.shape[1:], given.dtype, given.device) != (table.shape[1:], *table[1:3]):
                    return False
                self.layouts[at] = layout
        return True

    def locate(self, backend: Backend, places: list[int], found: HostRows) -> _Rows | None:
        """Return None if the values lie in memory that the step writes."""
        counts, chosen = np.array(found.counts, np.int64), np.array(places, np.int64)
        firsts = np.array(backend.addresses(found.values), np.int64)
        sizes, owners = self.strides[GRAD][chosen], np.repeat(chosen, counts)
        if len(found.numbers) != len(owners):
            return None
        for at in np.flatnonzero((found.numbers < 0) | (found.numbers >= self.heights[owners])):
            raise IndexError(
                f"The sparse gradient of parameter {self._states[owners[at]].name!r} has row "
                f"{found.numbers[at]}, which is out of range for {self.heights[owners[at]]} rows. "
                "Check the indices that it was made from. Nothing was updated."
            )
        if self.written.meet(firsts, firsts + sizes * counts).any():
            return None
        sources = np.repeat(firsts - sizes * starts(counts), counts)
        sources += self.strides[GRAD][owners] * np.arange(len(owners))
        return _Rows(owners, found.numbers, self.first_keys[owners] + found.numbers, sources)


def _in_summing_order(backend: Backend, rows: _Rows, grads: Sequence[Array]) -> _Rows | None:
    """Return None if no row repeats. With three terms or more, their order shows in the sum."""
    keys = np.sort(rows.keys)
    if (keys[1:] != keys[:-1]).all():
        return None
    order = np.arange(len(keys))
    # Sorting leaves each table's rows in its own stretch.
    tables = np.unique(rows.owners[2:][keys[2:] == keys[:-2]])
    for at, start in zip(tables.tolist(), rows.owners.searchsorted(tables).tolist(), strict=True):
        if (own := backend.summing_order(grads[at])) is not None:
            order[start : start + len(own)] = start + own
    return rows.take(order)


def _merged(rows: _Rows, lengths: NumpyArray, dtype: str) -> tuple[_Rows, object]:
    """Return each row once, and the owner of the sums of those that came more often."""
    from polyopt.runtime.executors.cpu.rows import prepare_rows

    _, firsts, groups, counts = np.unique(rows.keys, True, True, True)
    sizes = lengths[firsts] * (counts > 1)
    memory = np.full(sizes.sum(), -0.0, numpy_dtype(dtype))  # Adding to -0 changes no number.
    sums = memory.ctypes.data + memory.itemsize * starts(sizes)
    terms = np.flatnonzero(counts[groups] > 1)
    addresses = {PARAM: sums[groups[terms]], GRAD: rows.sources[terms]}
    unread_numbers = addresses[PARAM]
    prepare_rows(_summing(dtype), lengths[terms], addresses, unread_numbers, threads=1)()
    rows = rows.take(firsts)
    return rows._replace(sources=np.where(counts > 1, sums, rows.sources)), memory


def row_jobs(
    context: StepContext,
    turn: Hashable,
    groups: Sequence[ParamGroup],
    grads: Sequence[Array],
    chosen: list[bool],
) -> tuple[list[Job], str | None]:
    """Return the jobs of all the chosen gradients, or none if one of them does not fit.

    The second result says why the groups cannot be stepped together, if that is so.
    """
    backend, places = context.plan.backend, list(itertools.compress(itertools.count(), chosen))
    found = backend.host_rows(list(itertools.compress(grads, chosen)))
    if found is None:
        return [], None
    plan_key = PlanKey(("rows", turn), context.clipped)
    checked = context.plan.check_without_gradients(plan_key, groups, places, context.prepare)
    if checked.conflict:
        return [], checked.conflict
    if _Tables not in checked.executors:
        checked.executors[_Tables] = _Tables(checked)
    tables: _Tables = checked.executors[_Tables]
    if not (tables.fit and tables.match(backend, places, found)):
        return [], None
    rows, tasks = tables.locate(backend, places, found), checked.tasks(groups, chosen)
    if rows is None or not all(map(_takes_rows, tasks)):
        return [], None
    repeating = _in_summing_order(backend, rows, grads)
    by_kernel = defaultdict(list)
    for task in tasks:
        by_kernel[task.route.kernel].append(task)
    try:
        return [
            _job(context.launch, checked, alike, repeating or rows, repeating is not None, found)
            for alike in by_kernel.values()
        ], None
    except NotFusableError:  # The kernel does not compile for this processor.
        return [], None


def _job(
    launch: Launch,
    checked: CheckedTensors,
    tasks: list[Task],
    rows: _Rows,
    repeats: bool,
    found: HostRows,
) -> Job:
    # LLVM loads with the first kernel.
    from polyopt.runtime.executors.cpu.rows import prepare_rows

    tables, loops, states = checked.executors[_Tables], tasks[0].route.loops, checked.states
    assert isinstance(loops, LoopNest)
    numbers = np.zeros(len(states), np.int64)  # by position, their address
    kept: list[object] = [found]
    progress = []
    for update, _, chosen, route in tasks:
        own, scalars = route.evaluate(update)
        kept.append(values := np.array([*own, 0.0]))
        numbers[chosen] = values.ctypes.data
        progress.append(NewCounts(list(map(states.__getitem__, chosen)), update.step, scalars))
    if not (mine := numbers[rows.owners]).all():
        rows = rows.take(np.flatnonzero(mine))
    if repeats:
        dtype = tasks[0].case.params[0].views[GRAD].dtype
        rows, sums = _merged(rows, tables.lengths[rows.owners], dtype)
        kept.append(sums)
    addresses = {GRAD: rows.sources}
    for operand in set(loops.arrays.values()) - {GRAD}:
        firsts, strides = tables.addresses[operand], tables.strides[operand]
        addresses[operand] = firsts[rows.owners] + rows.numbers * strides[rows.owners]
    lengths, numbers = tables.lengths[rows.owners], numbers[rows.owners]
    library = launch.backend.openmp_library
    run = prepare_rows(loops, lengths, addresses, numbers, launch.threads, library)
    return Job(functools.partial(_keeping, run, *kept), progress, "fused")


def _keeping(run: Callable[[], None], *owners: object) -> None:
    """The kernel reads the memory of `owners`."""
    run()
