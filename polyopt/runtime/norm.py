"""The stage that measures one norm over all gradients, for clipping without writing to them.

It leaves the factor in a 0-d tensor on each device. That tensor is an operand of every update, so
no engine needs its value in Python.

A kernel reads each gradient once and adds up squares in float64, so the norm is finite even where
float32 squares would overflow. On the CPU its bits depend on neither the framework, the threads,
the strides nor the order of the parameters. On a GPU it takes two launches for each type of
gradient, and about ten operations on single numbers make the factor. With CuPy's arrays, these must
be on the current device.

Without kernels, the framework's operations measure in float32, or in float64 for such gradients.
torch takes one list operation for each type, and the others one to four operations a tensor.
"""

import functools
import itertools
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import GRAD, PARAM, Operand, Operation, Program
from polyopt.compiler.loops import LoopNest, loop_nest
from polyopt.compiler.step import clipping_factor, unscaled_sum
from polyopt.model.arrays import Spec, working_dtype
from polyopt.model.groups import Work
from polyopt.model.layout import NUMPY
from polyopt.model.partition import Grid, Ranks
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.amp import Guard
from polyopt.runtime.backend import HOST, Backend, View
from polyopt.runtime.executors.foreach.evaluation import cast
from polyopt.runtime.executors.fused import Kernels, Launch
from polyopt.runtime.jobs import Job, StepContext
from polyopt.runtime.operands import Operands
from polyopt.runtime.plan import Gradients, Plan
from polyopt.runtime.select import EngineChoice
from polyopt.runtime.totals import Totals, sum_over_model

SQUARES = Operand("total", "squares")


def checked_max_norm(value: Any) -> float | None:
    if value is None:
        return None
    problem = f"max_grad_norm must be a positive number, or None for no clipping, not {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(problem)
    if not float(value) > 0:
        raise ValueError(problem)
    return float(value)


@functools.cache
def squaring(stored: str) -> LoopNest:
    """Return the loops that leave a gradient's sum of squares in the operand `SQUARES`.

    The square of a float32 is exact in float64, and cannot overflow under a loss scale.
    """
    dtype = working_dtype(stored)
    operations = (
        Operation("input", (), dtype, (0,), (PARAM, stored)),  # It only gives the shape.
        Operation("input", (), dtype, (0,), (GRAD, stored)),
        Operation("input", (), "float64", (), (SQUARES, "float64")),
        Operation("convert", (1,), "float64", (0,)),
        Operation("multiply", (3, 3), "float64", (0,)),
        Operation("sum", (4,), "float64", (), (0,)),
    )
    return loop_nest(Program(operations, ((2, 5),), 1))


class Squares:
    """One kernel for the gradients of some parameters, which have one type and one device."""

    def __init__(
        self, backend: Backend, views: dict[ParamState, View], like: Array, engine: str
    ) -> None:
        self.views, self._backend, self._totals = views, backend, Totals(backend, len(views), like)
        self._places = {state: at for at, state in enumerate(views)}
        params = []
        for at, (state, stored) in enumerate(views.items()):
            seen = stored.transposed() if state.transposed else stored
            operands = {PARAM: seen, GRAD: seen, SQUARES: self._totals.view(at)}
            params.append(Operands(at, state, operands, {PARAM: self._totals.buffer}))
        self.kernels = Kernels.build(backend, squaring(seen.dtype), params, True, engine)

    def takes(self, state: ParamState, view: View) -> bool:
        """Whether a gradient is laid out like the one that the kernel was built for."""
        known = self.views.get(state)
        return known is not None and known._replace(address=view.address) == view

    def prepare(
        self, launch: Launch, states: Sequence[ParamState], grads: Sequence[Array]
    ) -> Callable[[], Array]:
        """Return what gives a 1-d array of sums. Parameters that are not among these have zeros."""
        assert isinstance(self.kernels, Kernels)
        backend, count, totals = self._backend, len(self._places), self._totals.buffer
        places = list(map(self._places.__getitem__, states))
        addresses, rows = np.zeros(count, np.int64), None
        addresses[places] = backend.addresses(grads)
        if len(places) < count:
            rows = np.full(count, -1, np.int64)
            rows[places] = 0
        kernels = self.kernels.prepare(launch, Gradients(grads, [], addresses.tolist()), [()], rows)

        def run(owners: Sequence[Array]) -> Array:
            """The kernel reads the memory of `owners`."""
            if rows is not None:
                backend.assign(totals, backend.xp.zeros_like(totals))
                backend.addresses([totals])  # This waits for the host's queued work.
            kernels()
            return totals

        return functools.partial(run, grads)


class _Kind(NamedTuple):
    """What gradients must share to be measured together."""

    device: str
    dtype: str
    engine: str | None  # that of the kernel, if one measures them
    sparse: bool  # Their shapes change at every step, so they must not share a kernel with others.
    loss_scale: float
    peers: Grid


class _Measures(NamedTuple):
    """The plan's entry for the norm. It holds while its key and the gradients' layouts do."""

    key: object
    alike: Callable[[Sequence[Array]], bool]
    places: dict[_Kind, list[int]]
    kernels: dict[_Kind, Squares]  # The framework's operations measure the other kinds.
    factors: list[Array]


_Sums = list[tuple[_Kind, bool, Callable[[], Array]]]  # each with whether a kernel makes it


class GlobalNorm:
    """The norm of an optimizer's last step, and the job that measures the next."""

    def __init__(self) -> None:
        self.value: Array = None  # a float, or a 0-d tensor

    def job(self, context: StepContext, work: Work, max_norm: float | None) -> Job:
        """Return the job that writes the factors. A parameter that is listed twice counts once."""
        assert max_norm is not None
        plan, backend, guard = context.plan, context.plan.backend, context.launch.guard
        launch = context.launch._replace(guard=None)  # It measures the gradients as they are.
        found: dict[ParamState, Array] = {}
        scales: dict[ParamState, float] = {}
        for group, given in work:
            own = {
                x: grad for x, grad in zip(group.parameters, given, strict=True) if grad is not None
            }
            found |= own
            scales |= dict.fromkeys(own, group.preprocessing.loss_scale)
        states, whole = list(found), list(found.values())
        grads, sparse = list(whole), backend.sparse(whole)
        for at in itertools.compress(itertools.count(), sparse):
            grads[at] = backend.rows(grads[at])[1]

        key, measures = (plan.rebuilds, states, scales, sparse), plan.norm
        if measures is None or key != measures.key or not measures.alike(grads):
            grids = [state.peers for state in states]
            properties = list(zip(sparse, scales.values(), grids, strict=True))
            measures = plan.norm = _measures(context.choice, plan, key, states, grads, properties)
        sums: _Sums = []
        for kind, places in measures.places.items():
            chosen = list(map(grads.__getitem__, places))
            if squares := measures.kernels.get(kind):
                run = squares.prepare(launch, [states[at] for at in places], chosen)
            else:
                run = functools.partial(backend.sum_of_squares, chosen)
            sums.append((kind, squares is not None, run))

        ranks = context.ranks or Ranks(None)
        alone = not (ranks.grids or ranks.stages or any(kind.peers for kind, _, _ in sums))
        if alone and not guard and all(fused and x.device == HOST for x, fused, _ in sums):
            finish = functools.partial(self._on_host, backend, sums, max_norm, measures.factors)
        else:
            cells = measures.factors, ranks._replace(like=grads[0]) if grads else ranks, guard
            finish = functools.partial(self._on_device, plan, sums, max_norm, *cells)
        return Job(finish, guarded=True)

    def _on_host(
        self, backend: Backend, sums: _Sums, max_norm: float, factors: list[Array]
    ) -> None:
        terms = [unscaled_sum([(backend.borrow(run()), kind.loss_scale)]) for kind, _, run in sums]
        with np.errstate(all="ignore"):
            # From the smallest up, so that the order of groups and parameters cannot show.
            self.value = math.sqrt(np.sort(np.concatenate([[0.0], *terms])).cumsum()[-1])
            factor = clipping_factor(NUMPY, np.array([self.value]), max_norm)[0]
        for cell in factors:
            backend.write(cell, factor)

    def _on_device(
        self,
        plan: Plan,
        sums: _Sums,
        max_norm: float,
        factors: list[Array],
        ranks: Ranks,
        guard: Guard | None,
    ) -> None:
        backend, xp, like = plan.backend, plan.backend.xp, ranks.like
        wide, device = backend.widest_float(like), backend.view(like).device

        def brought(value: Array, source: str) -> Array:
            if source == device:
                return cast(backend, value, backend.spec(value).dtype, wide)
            moved = backend.empty(Spec((), wide), like)
            backend.assign(moved, value)
            return moved

        by_peers = defaultdict(list)
        for kind, fused, run in sums:
            total = brought(xp.sum(run()) if fused else run(), kind.device)
            by_peers[kind.peers].append((total, kind.loss_scale))
        # NumPy makes numbers of 0-d results, and a collective could not write to those.
        totals = {grid: xp.reshape(unscaled_sum(each), (1,)) for grid, each in by_peers.items()}
        squares = sum_over_model(ranks, totals, lambda: backend.upload(np.zeros(1, wide), like))
        norm = xp.sqrt(xp.reshape(squares, ()))
        if guard and guard.owner.scale is not None:
            norm = norm / xp.reshape(guard.owner.scale, ())
        # Ordinary steps and the replays of a CUDA graph must leave the norm in one place.
        self.value = plan.cell("norm", like, wide)
        backend.assign(self.value, norm)
        factor = clipping_factor(xp, norm, max_norm)
        for cell in factors:
            backend.assign(cell, factor)
        backend.addresses([self.value])  # This waits for the host's queued work.


def _measures(
    choice: EngineChoice,
    plan: Plan,
    key: object,
    states: list[ParamState],
    grads: list[Array],
    properties: list[tuple[bool, float, Grid]],
) -> _Measures:
    """Sort gradients into kinds. `properties` has the last three fields of each one's."""
    backend = plan.backend
    views, places = list(map(backend.view, grads)), defaultdict(list)
    engines: dict[str, str | None] = {}
    for at, (view, rest) in enumerate(zip(views, properties, strict=True)):
        if view.device not in engines:
            engines[view.device] = choice.summing_engine(grads[at])
        engine = engines[view.device] if view.addressable else None
        places[_Kind(view.device, view.dtype, engine, *rest)].append(at)
    kernels = {}
    for kind in places:
        if kind.engine is None:
            continue
        chosen = {states[at]: views[at] for at in places[kind]}
        # A parameter stays in its kernel through steps without a gradient.
        squares = plan.norm.kernels.get(kind) if plan.norm else None
        if not (squares and all(itertools.starmap(squares.takes, chosen.items()))):
            chosen = squares.views | chosen if squares else chosen
            squares = Squares(backend, chosen, grads[places[kind][0]], kind.engine)
        if isinstance(squares.kernels, Kernels):  # If not, the update reports the same obstacle.
            kernels[kind] = squares
    factors = {id(cell): cell for cell in (plan.factor_for(state.param) for state in states)}
    return _Measures(key, backend.watch(grads), places, kernels, list(factors.values()))
