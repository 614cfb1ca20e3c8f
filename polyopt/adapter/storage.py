"""Move state between slots and NumPy arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from polyopt.backend import Backend
from polyopt.dialects.codec import Field, ParameterState, fields, own_entries
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.entries import Count
from polyopt.dtypes import NumpyArray
from polyopt.errors import CheckpointError
from polyopt.optimizer import Stepper
from polyopt.rule import Rule
from polyopt.slot import Slot, stored_layout
from polyopt.state import Spec, StateLayout


class NativeLayout(NamedTuple):
    """A slot's state as the rule has it, and as a state dict shows it."""

    state: StateLayout
    fields: list[Field]
    keys: frozenset[str]  # every key of the class, present for this slot or not


def native_layout(
    backend: Backend,
    slot: Slot,
    rule: Rule,
    dialect: Dialect | None,
    count: Count,
    suffix: str = "",
) -> NativeLayout:
    """Lay a slot out for `dialect`, or without one under the rule's own names beside `count`."""
    layout = stored_layout(backend, slot, rule)
    entries = dialect.entries if dialect else own_entries(layout, count, suffix)
    found = fields(entries, backend.spec(slot.param), layout)
    return NativeLayout(layout, found, frozenset(entry.key for entry in entries))


def as_numpy(backend: Backend, value: Any, tensor_type: type) -> NumpyArray:
    """Return a state dict's value, be it a tensor, an array or a number, without a copy."""
    return backend.borrow(value) if isinstance(value, tensor_type) else np.asarray(value)


def check_master(stepper: Stepper, slot: Slot, master: NumpyArray | None) -> None:
    """Raise unless saved master weights, if there are any, have a place in the slot."""
    if master is None:
        return
    shape = stepper.backend.spec(slot.param).shape
    if not stepper.master_weights:
        raise CheckpointError(
            f"The saved state of parameter {slot.name!r} includes float32 master weights, but this "
            "optimizer keeps none. Build it with master weights, as in the saved run."
        )
    if master.shape != shape:
        raise CheckpointError(
            f"The master weights of parameter {slot.name!r} must have shape {shape}, but have "
            f"{master.shape}. Check that the model is that of the saved run."
        )


def install(
    stepper: Stepper, slot: Slot, rule: Rule, state: ParameterState | None, in_place: bool = False
) -> None:
    """Copy checked state into a slot. `in_place` keeps the tensors that it has."""
    backend = stepper.backend
    stepper.forget_tensors()
    if not in_place:
        slot.reset()
    slot.step, slot.started = 0, False
    if state is None:
        return
    layout, param = stored_layout(backend, slot, rule), backend.spec(slot.param)
    for key, spec in layout.arrays.items():
        if key not in slot.arrays:
            follows = stepper.state_follows_param and not stepper.master_weights
            dtype = param.dtype if follows else spec.dtype
            slot.arrays[key] = backend.empty(Spec(spec.shape, dtype), slot.param)
        # State that the saved run did without has no effect on the weights.
        value = state.arrays.get(key)
        shape = backend.spec(slot.arrays[key]).shape
        backend.write(slot.arrays[key], 0.0 if value is None else value.reshape(shape))
    if state.master is not None:
        if slot.master is None:
            slot.master = backend.empty(Spec(param.shape, "float32"), slot.param)
        backend.write(slot.master, state.master)
    elif slot.master is not None:
        backend.assign(slot.master, slot.param)
    slot.scalars = tuple((key, state.scalars[key]) for key in layout.scalars)
    slot.step, slot.started = state.step, True


def snapshot(backend: Backend, slot: Slot, rule: Rule) -> ParameterState | None:
    """Return a slot's state, sharing its memory where that is possible."""
    if not slot.started:
        return None
    specs: Mapping[str, Spec] = stored_layout(backend, slot, rule).arrays
    if specs and not slot.arrays:
        return None  # An option was changed, and the state that it needs starts at the next step.
    arrays = {
        key: backend.borrow(slot.arrays[key]).reshape(spec.shape) for key, spec in specs.items()
    }
    master = None if slot.master is None else backend.borrow(slot.master)
    return ParameterState(slot.step, arrays, dict(slot.scalars), master)
