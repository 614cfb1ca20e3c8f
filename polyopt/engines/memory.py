"""Questions about how tensors lie in memory. None reads an element, so they suit a GPU too."""

import math
from collections.abc import Sequence

import numpy as np

from polyopt.backend import View
from polyopt.dtypes import FLOAT_SIZES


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
    if not runs or (len(runs) == 1 and runs[0][1] == FLOAT_SIZES[view.dtype]):
        return None
    return [len(runs), *(number for run in runs for number in run)]


def memory_order(view: View) -> list[int]:
    """Return the axes longer than 1, from the outermost in memory to the innermost."""
    axes = _long_axes(view)
    return sorted(range(len(axes)), key=lambda at: -abs(axes[at][1]))


def _bounds(view: View) -> tuple[int, int]:
    if not view.addressable or 0 in view.shape:
        return 0, 0
    spans = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low = view.address + sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + FLOAT_SIZES[view.dtype]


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


class Trespass:
    """Finds a gradient that lies in memory which the step overwrites, wherever it has moved to.

    A gradient may be the very view that its own update writes: each element is read first.
    """

    def __init__(self, grads: Sequence[View], written: Sequence[Sequence[View]]) -> None:
        self._grads, self._written = grads, written
        self._offsets = np.array([_bounds(grad) for grad in grads]).T
        self._offsets -= np.array([grad.address for grad in grads], np.int64)
        self._known = np.array([grad.addressable and 0 not in grad.shape for grad in grads])
        self._views = [view for views in written for view in views]
        self._bounds = np.array([_bounds(view) for view in self._views]).T
        lows, highs = self._bounds[:, np.argsort(self._bounds[0])]
        self._lows, self._reach = lows, np.maximum.accumulate(np.append(0, highs))
        self._cleared: list[int] = []

    def find(self, addresses: list[int]) -> int | None:
        """Return the number of such a gradient, given the present address of each."""
        if addresses == self._cleared:
            return None
        lows, highs = (self._offsets + np.array(addresses, np.int64)) * self._known
        for at in np.flatnonzero(self._reach[self._lows.searchsorted(highs)] > lows).tolist():
            grad = self._grads[at]._replace(address=addresses[at])
            if any(_same_elements(grad, own) for own in self._written[at]):
                continue
            near = np.flatnonzero((self._bounds[0] < highs[at]) & (self._bounds[1] > lows[at]))
            if any(np.shares_memory(grad.numpy(), self._views[each].numpy()) for each in near):
                return int(at)
        self._cleared = addresses
        return None


def any_overlap(views: Sequence[View]) -> bool:
    """Whether two of the tensors have an element in common."""
    reaching: list[tuple[int, View]] = []
    for (low, high), view in sorted(zip(map(_bounds, views), views, strict=True)):
        reaching = [(end, other) for end, other in reaching if end > low]
        if any(np.shares_memory(view.numpy(), other.numpy()) for _, other in reaching):
            return True
        reaching.append((high, view))
    return False
