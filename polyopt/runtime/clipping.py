"""Clip by one norm over all gradients, without writing to them.

A job ahead of the updates measures the norm, and leaves the factor in a 0-d tensor on each device.
That tensor is an input of every program, so no engine needs its value in Python.
"""

import functools
import itertools
import math
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.step import clipping_factor
from polyopt.model.arrays import Spec, working_dtype
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import NUMPY
from polyopt.model.partition import Peers
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import HOST, View
from polyopt.runtime.dispatch import Dispatcher, Job
from polyopt.runtime.executors.foreach.evaluation import cast
from polyopt.runtime.executors.fused import Launch
from polyopt.runtime.squares import Squares


def checked_max_norm(value: Any) -> float | None:
    if value is None:
        return None
    problem = f"max_grad_norm must be a positive number, or None for no clipping, not {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(problem)
    if not float(value) > 0:
        raise ValueError(problem)
    return float(value)


class _Kind(NamedTuple):
    """What gradients must share to be measured together."""

    device: str
    dtype: str
    fused: bool
    sparse: bool  # Their shapes change at every step, so they must not share a plan with others.
    loss_scale: float
    peers: tuple[Peers, ...]


class _Part(NamedTuple):
    kind: _Kind
    places: list[int]
    squares: Squares | None  # None for the framework's operations


class GlobalNorm:
    """One optimizer's factors, its last norm, and the plans that measure the next."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.norm: Array = None  # a float, or a 0-d tensor
        self._cells: dict[tuple[str, str, bool], Array] = {}
        self._squares: dict[_Kind, Squares] = {}
        # These hold for as long as the outline and the gradients' layouts do.
        self._outline: object = None
        self._alike: Callable[[Sequence[Array]], bool] = bool
        self._parts: list[_Part] = []
        self._factors: list[Array] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._dispatcher,), {"norm": self.norm}  # Plans hold pointers.

    def factor_for(self, param: Array) -> Array:
        """Return the 0-d tensor in which a parameter's update will find the factor."""
        self._outline = None  # The parameter may be new, cast or moved.
        backend = self._dispatcher.backend
        return self._cell(backend.local([param])[0], working_dtype(backend.spec(param).dtype))

    def _cell(self, like: Array, dtype: str, for_norm: bool = False) -> Array:
        backend = self._dispatcher.backend
        key = backend.view(like).device, dtype, for_norm
        if key not in self._cells:
            self._cells[key] = backend.empty(Spec((), dtype), like)
        return self._cells[key]

    def job(
        self,
        work: Iterable[tuple[ParamGroup, Sequence[Array]]],
        max_norm: float,
        guard: Guard | None,
    ) -> Job:
        """Return the job that writes the factors. A slot that is listed twice counts once."""
        dispatcher, backend = self._dispatcher, self._dispatcher.backend
        found: dict[ParamState, Array] = {}
        scales: dict[ParamState, float] = {}
        for batch, given in work:
            own = {
                s: grad for s, grad in zip(batch.parameters, given, strict=True) if grad is not None
            }
            found |= own
            scales |= dict.fromkeys(own, batch.preprocessing.loss_scale)
        slots, whole = list(found), list(found.values())
        grads, sparse = list(backend.local(whole)), backend.sparse(whole)
        for at in itertools.compress(itertools.count(), sparse):
            grads[at] = backend.rows(grads[at])[1]
        outline = slots, scales, sparse
        if outline != self._outline or not self._alike(grads):
            factors = [self.factor_for(slot.param) for slot in slots]
            self._factors = list({id(each): each for each in factors}.values())
            traits = zip(sparse, scales.values(), map(backend.peers, whole), strict=True)
            self._plan(slots, grads, traits)
            self._outline, self._alike = outline, backend.watch(grads)

        # The kernels measure the gradients as they are, whatever the guard says.
        launch = Launch(backend, dispatcher.threads or backend.threads(), None)
        sums: list[tuple[_Part, Callable[[], Array]]] = []
        for part in self._parts:
            chosen = list(map(grads.__getitem__, part.places))
            run: Callable[[], Array] = functools.partial(backend.sum_of_squares, chosen)
            if part.squares:
                run = part.squares.prepare(launch, [slots[at] for at in part.places], chosen)
            sums.append((part, run))
        if all(p.squares and p.kind.device == HOST and not p.kind.peers for p in self._parts):
            finish = functools.partial(self._on_host, sums, max_norm, self._factors)
        else:
            finish = functools.partial(self._on_device, sums, max_norm, self._factors, grads, guard)
        return Job(finish, guarded=True)

    def _plan(
        self, slots: list[ParamState], grads: list[Array], traits: Iterable[tuple[bool, float, Any]]
    ) -> None:
        """Sort gradients into kinds. `traits` has the last three fields of each one's."""
        dispatcher, backend = self._dispatcher, self._dispatcher.backend
        views, places = list(map(backend.view, grads)), defaultdict(list)
        fuses: dict[str, bool] = {}
        for at, (view, rest) in enumerate(zip(views, traits, strict=True)):
            if view.device not in fuses:
                fuses[view.device] = dispatcher.fuses_on(grads[at])
            fused = fuses[view.device] and view.addressable
            places[_Kind(view.device, view.dtype, fused, *rest)].append(at)
        self._parts = []
        for kind, own in places.items():
            chosen = {slots[at]: views[at] for at in own}
            squares = self._kernel(kind, chosen, grads[own[0]]) if kind.fused else None
            self._parts.append(_Part(kind, own, squares))
        self._squares = {kind: squares for kind, _, squares in self._parts if squares}

    def _kernel(self, kind: _Kind, views: dict[ParamState, View], like: Array) -> Squares | None:
        """A slot stays in its plan through steps without a gradient."""
        known = self._squares.get(kind)
        if known and all(itertools.starmap(known.takes, views.items())):
            return known
        try:
            return Squares(self._dispatcher.backend, known.views | views if known else views, like)
        except NotFusableError:  # The update meets the same obstacle, and reports it.
            return None

    def _on_host(
        self, sums: list[tuple[_Part, Any]], max_norm: float, factors: list[Array]
    ) -> None:
        backend = self._dispatcher.backend
        terms = [backend.borrow(run()) / part.kind.loss_scale**2 for part, run in sums]
        with np.errstate(all="ignore"):
            # From the smallest up, so that the order of groups and parameters cannot show.
            self.norm = math.sqrt(np.sort(np.concatenate([[0.0], *terms])).cumsum()[-1])
            factor = clipping_factor(NUMPY, np.array([self.norm]), max_norm)[0]
        for cell in factors:
            backend.write(cell, factor)

    def _on_device(
        self,
        sums: list[tuple[_Part, Any]],
        max_norm: float,
        factors: list[Array],
        grads: list[Array],
        guard: Guard | None,
    ) -> None:
        backend, xp, like = self._dispatcher.backend, self._dispatcher.backend.xp, grads[0]
        wide, device = backend.widest_float(like), sums[0][0].kind.device

        def brought(value: Array, source: str) -> Array:
            if source == device:
                return cast(backend, value, backend.spec(value).dtype, wide)
            moved = backend.empty(Spec((), wide), like)
            backend.assign(moved, value)
            return moved

        terms = defaultdict(list)
        for (kind, _, squares), run in sums:
            value = brought(xp.sum(run()) if squares else run(), kind.device)
            terms[kind.peers].append(value / kind.loss_scale**2 if kind.loss_scale != 1 else value)
        totals = [functools.reduce(operator.add, each) for each in terms.values()]
        for all_peers, total in zip(terms, totals, strict=True):
            for peers in all_peers:
                peers.add_up(total)
        norm = xp.sqrt(functools.reduce(operator.add, totals))
        if guard and guard.owner.scale is not None:
            norm = norm / xp.reshape(guard.owner.scale, ())
        # Ordinary steps and the replays of a CUDA graph must leave the norm in one place.
        self.norm = self._cell(like, wide, for_norm=True)
        backend.assign(self.norm, norm)
        factor = clipping_factor(xp, norm, max_norm)
        for cell in factors:
            backend.assign(cell, factor)
        backend.addresses([self.norm])  # This waits for the host's queued work.
