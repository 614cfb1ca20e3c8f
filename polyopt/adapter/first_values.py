"""State that exists before its parameter's first step, and that a script may assign to."""

import zlib
from dataclasses import replace

import numpy as np

from polyopt.model.arrays import numpy_dtype, working_dtype
from polyopt.model.layout import FRUGAL_NUMPY, first_state
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.state import read_state, start


def first_constants(backend: Backend, slot: ParamState, rule: Rule) -> dict[str, float]:
    """Return the first value of each state array that the rule fills with one number."""
    shape, dtype = slot.seen(backend.spec(slot.param))
    unknown = np.broadcast_to(np.array(np.nan, numpy_dtype(working_dtype(dtype))), shape)
    with np.errstate(all="ignore"):
        arrays, _ = first_state(rule, FRUGAL_NUMPY, unknown)
    return {
        key: float(array.flat[0])
        for key, array in arrays.items()
        if array.size and (array.size == 1 or not any(array.strides))
        if not np.isnan(array.flat[0])
    }


class FirstValues:
    """What a slot's tensors held when they were made.

    First values may follow from the weights or the options, which can change until the first step.
    So that step makes them again, except for those that the script has assigned.
    """

    def __init__(self, backend: Backend, slot: ParamState, rule: Rule) -> None:
        self._backend = backend
        self._remember(slot, rule, set())

    def _remember(self, slot: ParamState, rule: Rule, assigned: set[str | None]) -> None:
        self._constants = first_constants(self._backend, slot, rule)
        self._checksums = {
            key: None if key in assigned else self._checksum(tensor)
            for key, tensor in _tensors(slot).items()
            if key not in self._constants
        }

    def _checksum(self, tensor: Array) -> int:
        values = np.ravel(self._backend.borrow(tensor))
        if values.dtype == np.float64:  # State follows a cast of the model, which assigns nothing.
            values = values.astype(np.float32)
        return zlib.crc32(values.view(np.uint8).data)

    def _is_assigned(self, slot: ParamState, key: str | None) -> bool:
        tensor = _tensors(slot)[key]
        if key in self._constants:
            values = read_state(self._backend, slot, tensor)
            return bool((values != values.dtype.type(self._constants[key])).any())
        return key in self._checksums and self._checksums[key] != self._checksum(tensor)

    def any_assigned(self, slot: ParamState) -> bool:
        return any(self._is_assigned(slot, key) for key in _tensors(slot))

    def refresh(self, slot: ParamState, rule: Rule) -> None:
        """Start a slot from the present weights and options, and keep what was assigned."""
        backend, now = self._backend, first_constants(self._backend, slot, rule)
        due = [k for k in _tensors(slot) if k not in now or now[k] != self._constants.get(k)]
        assigned = {key for key in due if self._is_assigned(slot, key)}
        if None in due and None not in assigned:
            backend.assign(slot.master, slot.param)
        stale = {k: x for k, x in slot.arrays.items() if k in due and k not in assigned}
        if stale:
            start(backend, replace(slot, arrays=stale), rule)
        self._remember(slot, rule, assigned)


def _tensors(slot: ParamState) -> dict[str | None, Array]:
    """Return the state arrays by name, and any master weights under None."""
    master: dict[str | None, Array] = {} if slot.master is None else {None: slot.master}
    return master | dict(slot.arrays.items())
