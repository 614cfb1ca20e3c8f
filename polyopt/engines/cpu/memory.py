"""Questions about how tensors lie in memory."""

import math
from collections.abc import Sequence

import numpy as np

from polyopt.backend import View
from polyopt.dtypes import FLOAT_SIZES


def _long_axes(view: View) -> list[tuple[int, int]]:
    return [axis for axis in zip(view.shape, view.strides, strict=True) if axis[0] != 1]


def walk(view: View, order: Sequence[int] | None = None) -> list[int] | None:
    """Return how to visit a tensor's long axes in `order`, or None if that is memory order.

    The form is the runtime's: the number of axes, then lengths and strides, innermost first.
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
    spans = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    low = view.address + sum(span for span in spans if span < 0)
    return low, low + sum(map(abs, spans)) + FLOAT_SIZES[view.dtype]


def any_overlap(views: Sequence[View]) -> bool:
    """Whether two of the tensors have an element in common."""
    reaching: list[tuple[int, View]] = []
    for (low, high), view in sorted(zip(map(_bounds, views), views, strict=True)):
        reaching = [(end, other) for end, other in reaching if end > low]
        if any(np.shares_memory(view.numpy(), other.numpy()) for _, other in reaching):
            return True
        reaching.append((high, view))
    return False
