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


def _first_state_of_unknown(
    backend: Backend, state: ParamState, rule: Rule
) -> tuple[dict[str, Array], dict[str, float]]:
    """Run the rule's `init` on weights that are NaN, which marks whatever follows from them."""
    shape, dtype = state.seen(backend.spec(state.param))
    unknown = np.broadcast_to(np.array(np.nan, numpy_dtype(working_dtype(dtype))), shape)
    with np.errstate(all="ignore"):
        return first_state(rule, FRUGAL_NUMPY, unknown)


def first_scalars(backend: Backend, state: ParamState, rule: Rule) -> dict[str, float]:
    """Return the first values of a parameter's scalar state, without reading its weights."""
    return _first_state_of_unknown(backend, state, rule)[1]


def first_constants(backend: Backend, state: ParamState, rule: Rule) -> dict[str, float]:
    """Return the first value of each state array that the rule fills with one number."""
    if state.partition:  # The rule's `init` knows nothing of pieces.
        return {}
    arrays, _ = _first_state_of_unknown(backend, state, rule)
    return {
        key: float(array.flat[0])
        for key, array in arrays.items()
        if array.size and (array.size == 1 or not any(array.strides))
        if not np.isnan(array.flat[0])
    }


class FirstValues:
    """What a parameter's state tensors held when they were made.

    First values may follow from the weights or the options, which can change until the first step.
    So that step makes them again, except for those that the script has assigned.
    """

    def __init__(self, backend: Backend, state: ParamState, rule: Rule) -> None:
        self._backend = backend
        self._remember(state, rule, set())

    def _remember(self, state: ParamState, rule: Rule, assigned: set[str | None]) -> None:
        self._constants = first_constants(self._backend, state, rule)
        self._checksums = {
            key: None if key in assigned else self._checksum(tensor)
            for key, tensor in _tensors(state).items()
            if key not in self._constants
        }

    def _checksum(self, tensor: Array) -> int:
        values = np.ravel(self._backend.borrow(tensor))
        if values.dtype == np.float64:  # State follows a cast of the model, which assigns nothing.
            values = values.astype(np.float32)
        return zlib.crc32(values.view(np.uint8).data)

    def _is_assigned(self, state: ParamState, key: str | None) -> bool:
        tensor = _tensors(state)[key]
        if key in self._constants:
            values = read_state(self._backend, state, tensor)
            return bool((values != values.dtype.type(self._constants[key])).any())
        return key in self._checksums and self._checksums[key] != self._checksum(tensor)

    def any_assigned(self, state: ParamState) -> bool:
        """Whether the script has written into any of the tensors."""
        return any(self._is_assigned(state, key) for key in _tensors(state))

    def refresh(self, state: ParamState, rule: Rule) -> None:
        """Start the state from the present weights and options, and keep what was assigned."""
        backend, now = self._backend, first_constants(self._backend, state, rule)
        due = [k for k in _tensors(state) if k not in now or now[k] != self._constants.get(k)]
        assigned = {key for key in due if self._is_assigned(state, key)}
        if None in due and None not in assigned:
            backend.assign(state.master, state.param)
        stale = {k: x for k, x in state.arrays.items() if k in due and k not in assigned}
        if stale:
            start(backend, replace(state, arrays=stale), rule)
        self._remember(state, rule, assigned)


def _tensors(state: ParamState) -> dict[str | None, Array]:
    """Return the state arrays by name, and any master weights under None."""
    master: dict[str | None, Array] = {} if state.master is None else {None: state.master}
    return master | dict(state.arrays.items())
