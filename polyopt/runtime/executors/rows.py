"""Update the rows of sparse gradients where they lie in host memory, all tables in one call.

Whatever does not fit takes the general way of `sparse`, which copies rows out and back.
"""

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import GRAD, NotFusableError
from polyopt.compiler.loops import LoopNest, loop_nest
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.compiler.traits import traits
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Spec, numpy_dtype
from polyopt.model.groups import ParamGroup
from polyopt.model.state import ParamState
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.runtime.backend import HOST, Backend, HostRows, View
from polyopt.runtime.dispatch import Dispatcher, Job, Progress
from polyopt.runtime.executors.tables import starts
from polyopt.runtime.memory import Bounds, walk
from polyopt.runtime.plan import CheckedTensors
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
    route = task.route
    if route.kernel is None or not traits(task.update.rule, task.case.members[0].spec).elementwise:
        return False
    kernel, arrays = route.loop_nest.kernel, route.loop_nest.arrays
    factor = task.case.members[0].array_count
    whole = all(
        buffer.role == "array" and (buffer.axes == (0,) or arrays[at] == factor)
        for at, buffer in enumerate(kernel.buffers)
    )
    return whole and len(kernel.sweeps) == 1


class _Rows(NamedTuple):
    """For each row of some gradients: its table's position, and where it is found."""

    owners: NumpyArray
    numbers: NumpyArray  # within its table
    keys: NumpyArray  # ... and if all tables lay end to end
    sources: NumpyArray  # the address of its values

    def take(self, indices: NumpyArray) -> "_Rows":
        return _Rows(*(each[indices] for each in self))


class _Tables:
    """By position, where the rows of checked members lie. Each is its own gradient there."""

    def __init__(self, checked: CheckedTensors) -> None:
        self.checked, members, count = checked, checked.members, len(checked.slots)
        views = [view for x in members.values() for view in x.views[: len(x.tensors)]]
        self.fit = not checked.overlapping and all(
            _has_dense_rows(view)
            and view.shape == member.spec.shape
            and not (member.counters or member.rounded)
            for member in members.values()
            for view in member.views[: member.array_count]
        )
        self.written = Bounds(views)
        self.layouts: list[object] = [None] * count  # of the latest gradients that were checked
        width = max(len(member.views) for member in members.values())
        self.addresses, self.strides = np.zeros((2, count, width), np.int64)
        self.heights, self.lengths = np.zeros((2, count), np.int64)
        for at, member in members.items() if self.fit else ():
            shape, arrays = member.spec.shape, len(member.views)
            self.addresses[at, :arrays] = [view.address for view in member.views]
            self.strides[at, :arrays] = [x.strides[0] if x.shape else 0 for x in member.views]
            self.heights[at], self.lengths[at] = shape[0], math.prod(shape[1:])
            self.strides[at, GRAD] = self.lengths[at] * FLOAT_SIZES[member.views[GRAD].dtype]
        self.first_keys = starts(self.heights)

    def match(self, backend: Backend, places: list[int], found: HostRows) -> bool:
        """Whether each gradient's rows have the shape and type of its parameter's."""
        if list(map(self.layouts.__getitem__, places)) != found.layouts:
            for at, layout, values in zip(places, found.layouts, found.values, strict=True):
                given, table = backend.view(values), self.checked.members[at].views[GRAD]
                if (given.shape[1:], given.dtype, given.device) != (table.shape[1:], *table[1:3]):
                    return False
                self.layouts[at] = layout
        return True

    def locate(self, backend: Backend, places: list[int], found: HostRows) -> _Rows | None:
        """Return None if the values lie in memory that the step writes."""
        counts, chosen = np.array(found.counts, np.int64), np.array(places, np.int64)
        firsts = np.array(backend.addresses(found.values), np.int64)
        sizes, owners = self.strides[chosen, GRAD], np.repeat(chosen, counts)
        if len(found.numbers) != len(owners):
            return None
        for at in np.flatnonzero((found.numbers < 0) | (found.numbers >= self.heights[owners])):
            raise IndexError(
                f"The sparse gradient of parameter {self.checked.slots[owners[at]].name!r} has row "
                f"{found.numbers[at]}, which is out of range for {self.heights[owners[at]]} rows. "
                "Check the indices that it was made from. Nothing was updated."
            )
        if self.written.meet(firsts, firsts + sizes * counts).any():
            return None
        sources = np.repeat(firsts - sizes * starts(counts), counts)
        sources += self.strides[owners, GRAD] * np.arange(len(owners))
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
    addresses = np.column_stack([sums[groups[terms]], rows.sources[terms]])
    unread_numbers = addresses[:, 0]
    prepare_rows(_summing(dtype), lengths[terms], addresses, unread_numbers, threads=1)()
    rows = rows.take(firsts)
    return rows._replace(sources=np.where(counts > 1, sums, rows.sources)), memory


class RowStepper:
    """Keeps the checked tables from step to step. `allocations` is the stepper's count for them."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._backend = dispatcher, dispatcher.backend
        self._known: dict[ParamState, _Tables] = {}
        self.allocations = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._dispatcher,)  # A copy must not write through our pointers.

    def jobs(
        self,
        batches: Sequence[ParamGroup],
        grads: Sequence[Array],
        chosen: list[bool],
        prepare_state: Callable[[ParamState, ParamGroup], None],
    ) -> list[Job]:
        """Return the jobs of all the chosen gradients, or none if one of them does not fit."""
        backend, places = self._backend, list(itertools.compress(itertools.count(), chosen))
        if not places or self._dispatcher.engine not in ("auto", "fused"):
            return []
        found = backend.host_rows(list(itertools.compress(grads, chosen)))
        if found is None:
            return []
        tables = self._tables(batches, chosen, places, prepare_state)
        if not (tables.fit and tables.match(backend, places, found)):
            return []
        rows = tables.locate(backend, places, found)
        tasks = self._dispatcher.tasks(tables.checked, batches, chosen)
        if rows is None or not all(map(_takes_rows, tasks)):
            return []
        repeating = _in_summing_order(backend, rows, grads)
        by_kernel = defaultdict(list)
        for task in tasks:
            by_kernel[task.route.kernel].append(task)
        try:
            return [
                self._job(tables, alike, repeating or rows, repeating is not None, found)
                for alike in by_kernel.values()
            ]
        except NotFusableError:
            return []

    def _tables(
        self,
        batches: Sequence[ParamGroup],
        chosen: list[bool],
        places: list[int],
        prepare_state: Callable[[ParamState, ParamGroup], None],
    ) -> _Tables:
        first = next(batch.parameters[0] for batch in batches if batch.parameters)
        known = self._known.get(first)
        earlier = known.checked if known and known.checked.is_intact(batches) else None
        if known and earlier and all(map(earlier.members.__contains__, places)):
            return known
        pairs = [(slot, batch) for batch in batches for slot in batch.parameters]
        stand_ins: list[Array] = [None] * len(pairs)
        for at in places:
            stand_ins[at] = pairs[at][0].param
            if not earlier or at not in earlier.members:
                prepare_state(*pairs[at])
        self._known[first] = _Tables(CheckedTensors(self._backend, batches, stand_ins, earlier))
        return self._known[first]

    def _job(
        self, tables: _Tables, tasks: list[Task], rows: _Rows, repeats: bool, found: HostRows
    ) -> Job:
        from polyopt.runtime.executors.cpu.rows import (
            prepare_rows,  # LLVM loads with the first kernel.
        )

        backend, slots, progress = self._backend, tables.checked.slots, []
        numbers = np.zeros(len(slots), np.int64)  # by position, their address
        kept: list[object] = [found]
        for update, _, chosen, route in tasks:
            own, scalars = route.evaluate(update)
            kept.append(values := np.array([*own, 0.0]))
            numbers[chosen] = values.ctypes.data
            progress.append(Progress(list(map(slots.__getitem__, chosen)), update.step, scalars))
        if not (mine := numbers[rows.owners]).all():
            rows = rows.take(np.flatnonzero(mine))
        if repeats:
            dtype = tasks[0].case.members[0].views[GRAD].dtype
            rows, sums = _merged(rows, tables.lengths[rows.owners], dtype)
            kept.append(sums)
        addresses = tables.addresses.take(rows.owners, 0)
        addresses += rows.numbers[:, None] * tables.strides.take(rows.owners, 0)
        addresses[:, GRAD] = rows.sources
        how = self._dispatcher.threads or backend.threads(), backend.openmp_library
        lengths, numbers = tables.lengths[rows.owners], numbers[rows.owners]
        run = prepare_rows(tasks[0].route.loop_nest, lengths, addresses, numbers, *how)
        return Job(functools.partial(_keeping, run, *kept), progress, "fused")


def _keeping(run: Callable[[], None], *owners: object) -> None:
    """The kernel reads the memory of `owners`."""
    run()
