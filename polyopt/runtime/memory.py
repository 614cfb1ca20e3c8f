"""Questions about how tensors lie in memory. None reads an element, so they suit a GPU too.

A gradient may be the very array that its own update overwrites. Any other overlap with a parameter
or state of its group is refused. Groups that share memory are stepped in order, so a gradient that
lies in an earlier group's parameter is read after that group's update.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.model.arrays import ELEMENT_SIZES, NumpyArray, Shape
from polyopt.runtime.backend import View


def _long_axes(view: View) -> list[tuple[int, int]]:
    return [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] != 1]


def walk(view: View, order: Sequence[int] | None = None) -> list[int] | None:
    """Return how to visit a tensor's long axes in `order`, or None if that is memory order.

    It is the number of axes, then lengths and strides, innermost first.
    """
    axes = _long_axes(view)
    runs: list[list[int]] = []
    for size, stride in reversed([axes[at] for at in order] if order and axes else axes):
        if runs and stride == math.prod(runs[-1]):
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    if not runs or (len(runs) == 1 and runs[0][1] == ELEMENT_SIZES[view.dtype]):
        return None
    return [len(runs), *(number for run in runs for number in run)]


def memory_order(view: View) -> list[int]:
    """Return the axes longer than 1, from the outermost in memory to the innermost."""
    axes = _long_axes(view)
    return sorted(range(len(axes)), key=lambda at: -abs(axes[at][1]))


@functools.lru_cache(maxsize=4096)
def _reach(shape: Shape, strides: Shape, dtype: str) -> tuple[int, int]:
    """Return where a tensor's bytes begin and end, counted from its address."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low = sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + ELEMENT_SIZES[dtype]


def _bounds(view: View) -> tuple[int, int]:
    shape, dtype, _, address, strides = view
    if 0 in shape or not view.addressable:
        return 0, 0
    low, high = _reach(shape, strides, dtype)
    return address + low, address + high


def _all_bounds(views: Sequence[View]) -> NumpyArray:
    """Return a row of the lower bounds, and one of the upper."""
    numbers = itertools.chain.from_iterable(map(_bounds, views))
    return np.fromiter(numbers, np.int64, 2 * len(views)).reshape(-1, 2).T


def overlaps_itself(view: View) -> bool:
    """Whether the axes fail to nest in memory, as when a tensor is broadcast."""
    if not view.addressable or 0 in view.shape:
        return False
    covered = 1
    for stride, size in sorted((abs(stride), size) for size, stride in _long_axes(view)):
        if stride < covered:
            return True
        covered += (size - 1) * stride
    return False


def _same_elements(one: View, other: View) -> bool:
    alike = (one.address, one.dtype) == (other.address, other.dtype)
    return alike and _long_axes(one) == _long_axes(other)


class _Footprint(NamedTuple):
    """The bytes of the tensor numbered `number`, or their remainders after some divisions."""

    low: int
    high: int
    number: int
    axes: list[tuple[int, int]]  # lengths, and strides above 0


def _footprint(number: int, view: View) -> _Footprint:
    axes = [(size, abs(stride)) for size, stride in _long_axes(view) if stride]
    return _Footprint(*_bounds(view), number, axes)


def _modulo(footprints: list[_Footprint], period: int) -> list[_Footprint] | None:
    """Take every address modulo `period`, counted from a place that no footprint spans."""
    arcs = []
    for low, high, number, axes in footprints:
        dropped = sum((size - 1) * stride for size, stride in axes if not stride % period)
        kept = [(size, stride) for size, stride in axes if stride % period]
        arcs.append((low % period, high - low - dropped, number, kept))
    arcs.sort()
    reach = max(start + length for start, length, _, _ in arcs) - period
    for origin, length, _, _ in arcs:
        if origin >= reach:
            return [
                _Footprint(low := (start - origin) % period, low + length, number, axes)
                for start, length, number, axes in arcs
            ]
        reach = max(reach, origin + length)
    return None


def _separate(footprints: list[_Footprint] | None) -> list[list[int]] | None:
    """Divide tensors into several sets with no byte in common, if their strides show a way.

    Equal addresses have equal remainders. So the columns of a matrix, whose bounds all overlap,
    come apart modulo the length of a row.
    """
    while footprints:
        sets: list[list[int]] = []
        reach = -1
        for low, high, number, _ in sorted(footprints):
            if low >= reach:
                sets.append([])
            sets[-1].append(number)
            reach = max(reach, high)
        if len(sets) > 1:
            return sets
        strides = sorted({stride for each in footprints for _, stride in each.axes}, reverse=True)
        periods = dict.fromkeys(itertools.accumulate(strides, math.gcd))
        footprints = next(filter(None, map(_modulo, itertools.repeat(footprints), periods)), None)
    return None


def _inseparable(views: Mapping[int, View]) -> Iterator[list[_Footprint]]:
    """Yield sets of tensors in the order of their addresses. Any two that overlap are in one."""
    everyone = {number: _footprint(number, view) for number, view in views.items()}
    pending = [[number for number, each in everyone.items() if each.high]]
    while pending:
        footprints = [everyone[number] for number in pending.pop()]
        if sets := _separate(footprints):
            pending += [numbers for numbers in sets if len(numbers) > 1]
        else:
            yield sorted(footprints)


def _share_memory(one: View, other: View) -> bool:
    return bool(np.shares_memory(one.numpy(), other.numpy()))


class Bounds:
    """The stretches of memory from the first byte to the last of some tensors."""

    def __init__(self, views: Sequence[View]) -> None:
        bounds = _all_bounds(views)
        self._lows, highs = bounds[:, np.argsort(bounds[0])]
        self._reach = np.maximum.accumulate(np.append(0, highs))
        self.are_apart = not (self._reach[:-1] > self._lows).any()  # whether no two meet

    def meet(self, lows: NumpyArray, highs: NumpyArray) -> NumpyArray:
        """Say of each stretch whether it reaches into one of these."""
        near: NumpyArray = self._reach[self._lows.searchsorted(highs)] > lows
        return near


class GradientOverlap:
    """Finds a gradient that lies in memory which the step overwrites, wherever it has moved to.

    A gradient may be the very view that its own update writes: each element is read first.
    """

    def __init__(self, grads: Sequence[View], written: Sequence[Sequence[View]]) -> None:
        self._grads, self._written = grads, written
        bounds = _all_bounds(grads)
        self._known = bounds[0] != bounds[1]
        self._offsets = bounds - np.array([grad.address for grad in grads], np.int64)
        self._views = [view for views in written for view in views]
        self.bounds = Bounds(self._views)
        self._latest: list[int] = []
        # Where each gradient was last found harmless though it lay within written bounds.
        self._cleared = np.zeros(len(grads), np.int64)

    def find(self, addresses: list[int]) -> int | None:
        """Return the number of such a gradient, given the address of each, or 0 if it is absent."""
        if addresses == self._latest:
            return None
        now = np.fromiter(addresses, np.int64, len(addresses))
        near = self.bounds.meet(*(self._offsets + now))
        if near.any():
            suspects = np.flatnonzero(near & self._known & (now != 0) & (now != self._cleared))
            grads = {
                at: self._grads[at]._replace(address=addresses[at]) for at in suspects.tolist()
            }
            if (found := min(self._overlapping(grads), default=None)) is not None:
                return found
            self._cleared[suspects] = now[suspects]
        self._latest = list(addresses)
        return None

    def _overlapping(self, grads: dict[int, View]) -> Iterator[int]:
        """Yield the lowest number of an offender in each set. Written tensors get negative ones."""
        views = {
            at: grad
            for at, grad in grads.items()
            if not any(_same_elements(grad, own) for own in self._written[at])
        }
        if not views:
            return
        views.update(enumerate(self._views, -len(self._views)))
        for footprints in _inseparable(views):
            written = [each for each in footprints if each.number < 0]
            for at, low, high in sorted((n, low, high) for low, high, n, _ in footprints if n >= 0):
                near = (each.number for each in written if each.low < high and each.high > low)
                if any(_share_memory(views[at], views[number]) for number in near):
                    yield at
                    break


def any_overlap(views: Sequence[View]) -> bool:
    """Whether two of the tensors have an element in common."""
    if Bounds(views).are_apart:
        return False
    for footprints in _inseparable(dict(enumerate(views))):
        reaching: list[_Footprint] = []
        for each in footprints:
            reaching = [other for other in reaching if other.high > each.low]
            if any(_share_memory(views[each.number], views[other.number]) for other in reaching):
                return True
            reaching.append(each)
    return False
