"""Write step counts and scalar state into the CPU tensors that `optimizer.state` has for them.

They are ordinary tensors, and may be the user's own. One operation of torch's on each would cost
more than the step of a small parameter, so they are read and written through their addresses.
"""

import collections
import ctypes
import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from polyopt.adapter import HOST, ParamState
from polyopt_torch.backend import BACKEND

_FLOATS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_INTEGERS: dict[torch.dtype, Any] = {torch.int32: ctypes.c_int32, torch.int64: ctypes.c_int64}
_value = attrgetter("value")


class Cell(NamedTuple):
    """A tensor of one element, and the number that it shows."""

    slot: ParamState
    scalar: str | None  # a key of the slot's scalar state, or None for its count
    tensor: torch.Tensor
    address: int
    memory: Any  # valid while the tensor has that address
    shared: bool  # with other processes


def cell_of(slot: ParamState, scalar: str | None, value: Any) -> Cell | None:
    """Return None unless `value` is a tensor in host memory that can hold such a number."""
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        return None
    kind = _FLOATS.get(value.dtype) or (scalar is None and _INTEGERS.get(value.dtype))
    view = BACKEND.view(value)
    if not kind or view.device != HOST:
        return None
    memory = kind.from_address(view.address)
    shared = value.is_shared()  # type: ignore[no-untyped-call]
    return Cell(slot, scalar, value, view.address, memory, shared)


class Counts:
    """All the cells of one optimizer."""

    def __init__(self, cells: Iterable[Cell] = ()) -> None:
        self._cells = cells = sorted(cells, key=lambda cell: cell.scalar is not None)
        self._counted = [cell.slot for cell in cells if cell.scalar is None]
        self._scalars = [(cell.slot, cell.scalar) for cell in cells if cell.scalar is not None]
        self._shared = [at for at, cell in enumerate(cells) if cell.shared and cell.scalar is None]
        self._tensors = [cell.tensor for cell in cells]
        self._addresses = [cell.address for cell in cells]
        self._memory = [cell.memory for cell in cells]
        self._written: list[float] = []

    def _read(self) -> list[float]:
        return list(map(_value, self._memory))

    def in_place(self) -> bool:
        """Assigning to `data` moves a tensor, and so does `share_memory_`."""
        return BACKEND.addresses(self._tensors) == self._addresses

    def edited(self) -> set[ParamState]:
        """Return the slots whose numbers someone else has moved or changed since `write`."""
        if self.in_place() and self._read() == self._written:
            return set()
        return {
            cell.slot
            for cell, written in zip(self._cells, self._written, strict=True)
            if cell.tensor.data_ptr() != cell.address or cell.memory.value != written
        }

    def write(self) -> None:
        """Show the slots' present numbers. The cells must be `in_place`."""
        numbers: list[float] = [slot.step for slot in self._counted]
        numbers += [slot.scalars[name] for slot, name in self._scalars]
        # Steps that another process took meanwhile stay counted, and are found as an edit.
        before = self._written or numbers
        gains = {at: self._memory[at].value - before[at] for at in self._shared}
        for at, gain in gains.items():
            numbers[at] += gain
        collections.deque(map(setattr, self._memory, itertools.repeat("value"), numbers), 0)
        exact = not self._scalars and max(numbers, default=0) <= 2**24
        self._written = numbers if exact else self._read()
        for at, gain in gains.items():
            self._written[at] -= gain
