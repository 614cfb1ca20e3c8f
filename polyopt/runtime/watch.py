"""Notice when a tensor was moved, cast or reshaped, since kernels write through raw pointers.

One call of compiled code does that where the framework has DLPack's C exchange table. Otherwise the
backend is asked.

That call serves plain CPU and CUDA tensors of torch 2.13 and dense ones of Paddle 3.3. One tensor
of a subclass such as DTensor, or with more than nine axes, puts all that are stepped with it on the
slower route.
"""

import abc
import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.llvm.reader import DONE, NEW_ADDRESSES, NEW_PRESENCE, RECORD_WORDS, Field
from polyopt.model.arrays import NumpyArray
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.unsafe import ExchangeTable, python_interface

Found = tuple[list[bool], list[int]]  # by position, whether it has a gradient, and its address or 0
Kept = Mapping[int, Sequence[Array]]  # by position, the tensors that must stay where they are


def presence(grads: Iterable[Array]) -> list[bool]:
    return list(map(operator.is_not, grads, itertools.repeat(None)))


class Watch(abc.ABC):
    """Some parameters' tensors as they lay, and how each one's gradient was laid out."""

    notices_sparse = False  # whether `locate` may be given sparse gradients

    @abc.abstractmethod
    def locate(self, grads: Sequence[Array]) -> Found | None:
        """Check the positions that have a gradient. Return None if anything is new but its address.

        The lists that are returned must not be changed.
        """

    @abc.abstractmethod
    def is_unmoved(self) -> bool:
        """Whether the tensors of all positions lie as they did."""

    @abc.abstractmethod
    def takes(self, at: int, grad: Array) -> bool:
        """Whether a gradient is laid out like the last one at its position."""


def watch(
    backend: Backend, kept: Kept, grads: Sequence[Array], earlier: Watch | None = None
) -> Watch:
    """Start to watch. A position without a gradient keeps what `earlier` knew of its last one."""
    given = [grad for grad in grads if grad is not None]
    tensors = [each for at in sorted(kept) for each in kept[at]]
    if table := backend.exchange_table([*given, *tensors]):
        records, grad_records = _recorded(table, tensors), _recorded(table, given)
        if records is not None and grad_records is not None:
            known = np.zeros((len(grads), RECORD_WORDS), np.int64)
            if isinstance(earlier, _CompiledWatch):
                known[:] = earlier.grad_records
            known[np.array(presence(grads), bool)] = grad_records
            counts = [len(kept.get(at, ())) for at in range(len(grads))]
            return _CompiledWatch(table, tensors, records, counts, known)
    return _AskingWatch(backend, kept, grads, earlier)


def watch_addresses(backend: Backend, tensors: list[Array]) -> Callable[[], bool]:
    """Return a test of whether tensors still have their addresses."""
    table = backend.exchange_table(tensors) if tensors else None
    if table and (records := _recorded(table, tensors)) is not None:
        no_gradients = np.zeros((1, RECORD_WORDS), np.int64)
        return _CompiledWatch(table, tensors, records, [len(tensors)], no_gradients).is_unmoved
    before = backend.addresses(tensors)
    return lambda: backend.addresses(tensors) == before


@functools.cache
def _functions() -> tuple[Any, ...]:
    """Return the functions that record and that compare."""
    from polyopt.runtime.executors.cpu.jit import compile_reader  # LLVM loads when it is needed.

    return tuple(map(ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object), compile_reader()))


_Job = ctypes.c_int64 * len(Field)


def _job(table: ExchangeTable, count: int, *arrays: NumpyArray) -> Any:
    test = 0 if table.test is None else id(table.test)
    addresses = [each.ctypes.data for each in arrays]
    return _Job(0, *python_interface(), table.describe, test, *table.tag, count, *addresses)


def _recorded(table: ExchangeTable, tensors: list[Array]) -> NumpyArray | None:
    """Return a record for each tensor, or None if the table cannot describe one of them."""
    records = np.zeros((len(tensors), RECORD_WORDS), np.int64)
    job = _job(table, len(tensors), records)
    _functions()[0](job, tensors)
    return records if job[0] else None


class _CompiledWatch(Watch):
    notices_sparse = True

    def __init__(
        self,
        table: ExchangeTable,
        tensors: list[Array],
        records: NumpyArray,
        counts: list[int],
        grad_records: NumpyArray,
    ) -> None:
        """`counts` says how many of the tensors each position has."""
        self.grad_records, self._count = grad_records, len(counts)
        self._addresses = np.zeros(len(counts), np.int64)
        self._present = np.zeros(len(counts), bool)
        starts = np.cumsum([0, *counts], dtype=np.int64)
        arrays = records, starts, grad_records, self._addresses, self._present
        self._job = _job(table, len(counts), *arrays)
        self._owners = table, tensors, arrays  # Compiled code has only their addresses.
        self._compare = _functions()[1]
        self._found: Found | None = None

    def locate(self, grads: Sequence[Array]) -> Found | None:
        assert len(grads) == self._count
        found, self._found = self._found, None
        self._compare(self._job, grads if type(grads) is list else list(grads))
        if not (result := self._job[0]):
            return None
        if found is None or result & NEW_PRESENCE:
            found = self._present.tolist(), self._addresses.tolist()
        elif result & NEW_ADDRESSES:
            found = found[0], self._addresses.tolist()
        self._found = found
        return found

    def is_unmoved(self) -> bool:
        self._compare(self._job, None)
        return bool(self._job[0] == DONE)

    def takes(self, at: int, grad: Array) -> bool:
        # A job for this gradient alone, so that asking about all of them takes linear time.
        job, self._found = _Job(*self._job), None
        job[Field.COUNT] = 1
        job[Field.GRAD_RECORDS] += at * self.grad_records.strides[0]
        job[Field.STARTS] += 8 * at
        self._compare(job, [grad])
        return bool(job[0])


class _Layouts(NamedTuple):
    """Tensors, where they lay, and a test of their layouts and those of some gradients."""

    kept: Sequence[Array]
    addresses: list[int]
    alike: Callable[[Sequence[Array]], bool]


class _AskingWatch(Watch):
    def __init__(
        self, backend: Backend, kept: Kept, grads: Sequence[Array], earlier: Watch | None
    ) -> None:
        self._backend = backend
        self._each: dict[int, _Layouts] = {}
        if isinstance(earlier, _AskingWatch):
            self._each |= earlier._each
        for at, grad in enumerate(grads):
            known = self._each.get(at)
            if grad is not None and not (known and known.kept is kept[at]):
                self._each[at] = self._layouts([grad], kept[at])
        self._all = self._layouts([], [each for tensors in kept.values() for each in tensors])
        self._expected = self._latest = presence(grads)
        self._watch_together(given := list(itertools.compress(grads, self._expected)))
        positions = list(itertools.compress(itertools.count(), self._expected))
        self._with_memory: set[int] = set(itertools.compress(positions, backend.addresses(given)))
        if isinstance(earlier, _AskingWatch):
            self._with_memory |= earlier._with_memory.difference(positions)

    def _layouts(self, grads: Sequence[Array], kept: Sequence[Array]) -> _Layouts:
        return _Layouts(kept, self._backend.addresses(kept), self._backend.watch([*grads, *kept]))

    def _watch_together(self, given: Sequence[Array]) -> None:
        positions = itertools.compress(itertools.count(), self._expected)
        self._together = self._layouts(given, [x for at in positions for x in self._each[at].kept])

    def _are_as_before(self, given: Sequence[Array], present: list[bool]) -> bool:
        addresses = self._backend.addresses
        if present == self._expected:
            kept, before, alike = self._together
            return alike([*given, *kept]) and addresses(kept) == before
        tensors, before = list[Array](), []
        chosen = map(self._each.get, itertools.compress(itertools.count(), present))
        for each, grad in zip(chosen, given, strict=True):
            if each is None or not each.alike([grad, *each.kept]):
                return False
            tensors += each.kept
            before += each.addresses
        if addresses(tensors) != before:
            return False
        if present == self._latest:  # This set seems to last, and one test of it is quicker.
            self._expected = present
            self._watch_together(given)
        return True

    def _have_memory(self, present: list[bool], addresses: list[int]) -> bool:
        """A gradient may move, but it may not lose its memory."""
        lacking = map(operator.not_, addresses)
        positions = itertools.compress(itertools.compress(itertools.count(), present), lacking)
        return self._with_memory.isdisjoint(positions)

    def locate(self, grads: Sequence[Array]) -> Found | None:
        present = presence(grads)
        everyone = all(present)
        given = grads if everyone else list(itertools.compress(grads, present))
        if not self._are_as_before(given, present):
            return None
        self._latest, addresses = present, self._backend.addresses(given)
        if not all(addresses) and not self._have_memory(present, addresses):
            return None
        if not everyone:
            following = iter(addresses).__next__
            addresses = [following() if each else 0 for each in present]
        return present, addresses

    def is_unmoved(self) -> bool:
        kept, before, alike = self._all
        return alike(kept) and self._backend.addresses(kept) == before

    def takes(self, at: int, grad: Array) -> bool:
        known = self._each.get(at)
        alike = known is not None and known.alike([grad, *known.kept])
        return alike and all(self._backend.addresses([grad])) == (at in self._with_memory)
