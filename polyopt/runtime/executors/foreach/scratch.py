"""The joined buffers that buckets take turns to use."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from polyopt.compiler.ir import Operand
from polyopt.model.arrays import Shape, Spec
from polyopt.rule import Array
from polyopt.runtime.backend import Backend

_MOST_VIEWS = 2**17  # A set of gradients that keeps changing would otherwise pile them up.


class Joined(NamedTuple):
    """A 1-d buffer, and tensors that share the memory of its consecutive pieces."""

    flat: Array
    views: Sequence[Array]


class Scratch:
    """One optimizer's buffers: for each device and type, one for each operand of a program."""

    def __init__(self) -> None:
        self._buffers: dict[object, Array] = {}
        self._views: dict[object, dict[tuple[Shape, ...], Joined | None]] = {}
        self._view_count = 0
        self._has_views: bool | None = None
        self._state: dict[int, tuple[Joined, list[int]]] = {}  # by the id of each tensor
        self._captured: list[object] = []

    def keep_for_graph(self, jobs: object) -> None:
        """Keep the memory of a captured step, whose graph may outlive its executors and buffers."""
        self._captured.append((jobs, dict(self._buffers)))

    def has_views(self, backend: Backend, like: Array) -> bool:
        if self._has_views is None:
            flat = backend.empty(Spec((1,), "float32"), like)
            self._has_views = backend.split(flat, [(1,)]) is not None
        return self._has_views

    def joined(
        self,
        backend: Backend,
        operand: Operand,
        dtype: str,
        shapes: tuple[Shape, ...],
        device: str,
        like: Array,
    ) -> Joined | None:
        """Return room for tensors of these shapes, or None if the framework has no views."""
        key = device, dtype, operand
        if self._view_count > _MOST_VIEWS:
            self._views, self._view_count = {}, 0
        if not self.has_views(backend, like):
            return None
        known = self._views.setdefault(key, {})
        if shapes not in known:
            size = sum(map(math.prod, shapes))
            if key not in self._buffers or self._buffers[key].shape[0] < size:
                known.clear()
                self._buffers.pop(key, None)
                self._buffers[key] = backend.empty(Spec((size,), dtype), like)
            flat = backend.piece(self._buffers[key], (slice(size),))
            views = backend.split(flat, shapes)
            known[shapes] = None if views is None else Joined(flat, views)
            self._view_count += len(shapes)
        return known[shapes]

    def state(self, backend: Backend, tensors: Sequence[Array], move: bool) -> Array | None:
        """Return the buffer whose pieces these state tensors are. With `move`, make one."""
        known = self._state.get(id(tensors[0]))
        same = known and list(map(id, known[0].views)) == list(map(id, tensors))
        if known and same and backend.addresses(tensors) == known[1]:
            return known[0].flat
        flat = backend.join(tensors) if move else None
        if flat is not None:
            for tensor in tensors:
                for each in self._state[id(tensor)][0].views if id(tensor) in self._state else ():
                    del self._state[id(each)]
            entry = Joined(flat, tensors), backend.addresses(tensors)
            self._state |= dict.fromkeys(map(id, tensors), entry)
        return flat

    def forget_state(self) -> None:
        self._state = {}
