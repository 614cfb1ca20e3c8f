"""The kernel that adds up the squares of each gradient."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from polyopt.compiler.ir import GRAD, PARAM, Node, Program
from polyopt.compiler.loops import LoopNest, loop_nest
from polyopt.model.arrays import Spec, working_dtype
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.executors.fused import Kernels, Launch
from polyopt.runtime.operands import Member
from polyopt.runtime.plan import Gradients

_TOTAL = GRAD + 1  # the number of the array that takes the result


@functools.cache
def squaring(stored: str) -> LoopNest:
    """Return the sweeps that leave a gradient's sum of squares in a 0-d array.

    The square of a float32 is exact in float64, and cannot overflow under a loss scale.
    """
    dtype = working_dtype(stored)
    records = (
        Node("input", (), dtype, (0,), (PARAM, stored)),  # It only gives the shape.
        Node("input", (), dtype, (0,), (GRAD, stored)),
        Node("input", (), "float64", (), (_TOTAL, "float64")),
        Node("convert", (GRAD,), "float64", (0,)),
        Node("multiply", (3, 3), "float64", (0,)),
        Node("sum", (4,), "float64", (), (0,)),
    )
    return loop_nest(Program(records, ((_TOTAL, 5),), 1))


class Squares:
    """One kernel for the gradients of some slots, which have one type and one device."""

    def __init__(self, backend: Backend, views: dict[ParamState, View], like: Array) -> None:
        self.views, self._backend = views, backend
        self._totals = backend.empty(Spec((len(views),), "float64"), like)
        totals, members = backend.view(self._totals), []
        for at, (slot, stored) in enumerate(views.items()):
            seen = stored.transposed() if slot.transposed else stored
            total = View((), "float64", totals.device, totals.address + 8 * at)
            members.append(Member(at, [seen, seen, total], {}, None, slot, [self._totals]))
        self._places = {slot: at for at, slot in enumerate(views)}
        self._kernels = Kernels(backend, squaring(seen.dtype), members, flatten=True)

    def takes(self, slot: ParamState, view: View) -> bool:
        """Whether a gradient is laid out like the one that the kernel was planned for."""
        known = self.views.get(slot)
        return known is not None and known._replace(address=view.address) == view

    def prepare(
        self, launch: Launch, slots: Sequence[ParamState], grads: Sequence[Array]
    ) -> Callable[[], Array]:
        """Return what gives a 1-d array of sums. Slots that are not among these have zeros."""
        backend, count = self._backend, len(self._places)
        places = list(map(self._places.__getitem__, slots))
        addresses, rows = np.zeros(count, np.int64), None
        addresses[places] = backend.addresses(grads)
        if len(places) < count:
            rows = np.full(count, -1, np.int64)
            rows[places] = 0
        kernels = self._kernels.prepare(
            launch, Gradients(grads, [], addresses.tolist()), [()], rows
        )

        def run(owners: Sequence[Array]) -> Array:
            """The kernel reads the memory of `owners`."""
            if rows is not None:
                backend.assign(self._totals, backend.xp.zeros_like(self._totals))
                backend.addresses([self._totals])  # This waits for the host's queued work.
            kernels()
            return self._totals

        return functools.partial(run, grads)
