"""Buffers in which one stage of a step leaves sums, to be combined before the next stage runs.

The gradient norm, shared state and the reductions over shards all meet their next stage in these.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from polyopt.model.arrays import FLOAT_SIZES, Shape, Spec
from polyopt.model.layout import without_lr
from polyopt.model.partition import Grid, Ranks
from polyopt.model.shared_state import term_names
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend, View


class Totals:
    """A 1-d buffer, whose stretches are operands of kernels."""

    def __init__(self, backend: Backend, count: int, like: Array) -> None:
        self.buffer = backend.empty(Spec((count,), "float64"), like)
        self._view = backend.view(self.buffer)

    def view(self, start: int, shape: Shape = ()) -> View:
        """Return one number, or with the shape `(n,)` a stretch of them."""
        size = FLOAT_SIZES["float64"]
        address = self._view.address + size * start
        return View(shape, "float64", self._view.device, address, (size,) * len(shape))


def sum_over_model(ranks: Ranks, totals: Mapping[Grid, Array], zeros: Callable[[], Array]) -> Array:
    """Add up tensors, each over the processes of its grid, and then all of them over the stages."""
    added = []
    for grid in dict.fromkeys([*ranks.grids, *totals]) or [()]:
        added.append(totals[grid] if grid in totals else zeros())
        for peers in grid:
            peers.add_up(added[-1])
    total = functools.reduce(operator.add, added)
    for peers in ranks.stages:
        peers.add_up(total)
    return total


class Cell(NamedTuple):
    """A 0-d tensor that any engine can write, and its place in the buffer that is read."""

    tensor: Array
    buffer: Array
    place: int


def shared_totals(
    backend: Backend, parameters: Mapping[int, tuple[Rule, ParamState]]
) -> dict[int, dict[str, Cell]]:
    """Return a cell for each of each parameter's shared terms, by its position and their names.

    Those on one device lie in one buffer if the library allows, so that reading them waits once.
    """
    by_device: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for position, (rule, state) in parameters.items():
        names = _term_names(backend, without_lr(rule), state)
        by_device[backend.view(state.param).device] += [(position, name) for name in names]
    totals: dict[int, dict[str, Cell]] = {position: {} for position in parameters}
    for keys in filter(None, by_device.values()):
        like = parameters[keys[0][0]][1].param
        zeros = np.zeros(len(keys), backend.widest_float(like))  # An empty shard adds 0.
        buffer = backend.upload(zeros, like)
        views = backend.split(buffer, [()] * len(keys))
        for place, (position, name) in enumerate(keys):
            if views is None:
                alone = backend.upload(np.zeros((), zeros.dtype), like)
                totals[position][name] = Cell(alone, alone, 0)
            else:
                totals[position][name] = Cell(views[place], buffer, place)
    return totals


def _term_names(backend: Backend, rule: Rule, state: ParamState) -> tuple[str, ...]:
    if not backend.is_plain(state.param):
        raise ValueError(
            f"{rule.name} sums over all parameters, but {state.name!r} is a "
            f"{type(state.param).__name__}, whose elements may lie elsewhere. Use a rule without "
            "shared state. Nothing was updated."
        )
    return term_names(rule, len(backend.spec(state.param).shape))
