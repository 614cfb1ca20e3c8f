"""Measure how far one step moves the weights, by comparing them with a copy from before it.

No engine takes part, so a step gives the same bits whether or not it is measured.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from polyopt.model.arrays import Spec, finfo, working_dtype
from polyopt.model.groups import Work, stepped
from polyopt.model.partition import Grid, Ranks
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.totals import sum_over_model


def check_measurable(backend: Backend, work: Work, whole: Work) -> None:
    """Raise unless a copy from before `work` would show the change of the `whole` step."""
    if backend.is_capturing():
        raise RuntimeError(
            "track_update_norm reads the norm on the host, which a CUDA graph cannot replay. Turn "
            "it off while capturing, and step outside the graph to measure. Nothing was updated."
        )
    if len(work) != len(whole):
        raise RuntimeError(
            "track_update_norm measures a single step, but with sparse gradients a parameter that "
            "is listed twice takes two. List each parameter once. Nothing was updated."
        )
    for state in stepped(work):
        if not backend.is_plain(state.param):
            raise RuntimeError(
                f"track_update_norm needs plain tensors, but the elements of {state.name!r}, a "
                f"{type(state.param).__name__}, may lie elsewhere. Turn it off. Nothing was "
                "updated."
            )


class WeightsBefore:
    """A copy of the weights that are about to be stepped. Use it in `backend.stepping()`."""

    def __init__(self, backend: Backend, states: Iterable[ParamState]) -> None:
        self._backend = backend
        self._copies = {state: self._weights(state, copy=True) for state in states}
        backend.addresses([*self._copies.values()])  # This waits for the host's queued work.

    def _converted(self, tensor: Array, dtype: str) -> Array:
        result = self._backend.empty(Spec(self._backend.spec(tensor).shape, dtype), tensor)
        self._backend.assign(result, tensor)
        return result

    def _weights(self, state: ParamState, copy: bool = False) -> Array:
        """Return the values that a step works on, in float32 or wider."""
        backend, stored = self._backend, self._backend.spec(state.param).dtype
        dtype = working_dtype(stored)
        converts = copy or dtype != stored
        own = backend.operand(self._converted(state.param, dtype) if converts else state.param)
        if state.master is None:
            return own
        # As in the step, a value that was written to the parameter replaces its master weight.
        # Some libraries truncate when they cast, so any neighbour counts as the master's rounding.
        xp, master, limits = backend.xp, backend.operand(state.master), finfo(stored)
        spacing = float(limits.eps) * (xp.abs(own) + float(limits.smallest_normal))
        return xp.where(xp.abs(master - own) <= spacing, master, own)

    def distance(self, ranks: Ranks | None) -> float:
        """Return the L2 norm of the change over the parts of all processes. Call it once."""
        backend, xp, ranks = self._backend, self._backend.xp, ranks or Ranks(None)
        sums: dict[Grid, list[Array]] = defaultdict(list)
        for state, change in self._copies.items():
            change -= self._weights(state)  # New memory would cost more than the arithmetic.
            change *= change
            # Some libraries' float32 sums lose digits over a whole matrix.
            rows = xp.reshape(xp.sum(change, axis=-1) if change.ndim else change, (-1,))
            wide = getattr(xp, backend.widest_float(state.param))
            sums[state.peers].append(xp.sum(xp.astype(rows, wide)))
        own = {grid: sum(map(float, each)) for grid, each in sums.items()}
        if not (ranks.grids or ranks.stages or any(own)):
            return math.sqrt(own.get((), 0.0))
        like = next((state.param for state in self._copies), ranks.like)

        def message(value: float = 0.0) -> Array:
            return backend.upload(np.array([value], backend.widest_float(like)), like)

        total = sum_over_model(ranks, {grid: message(x) for grid, x in own.items()}, message)
        return math.sqrt(backend.borrow(total).item())
