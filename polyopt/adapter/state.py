"""Move state between an optimizer's tensors and NumPy arrays."""

import warnings
from typing import Any

import numpy as np

from polyopt.checkpoint.compact import as_stored, to_stored
from polyopt.errors import CheckpointError, MigrationWarning
from polyopt.formats.arrays import hollow
from polyopt.model.arrays import NumpyArray, Spec
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.state import compact_specs, stored_layout
from polyopt.runtime.stepper import Stepper


def as_numpy(backend: Backend, value: Any, tensor_type: type) -> NumpyArray:
    """Return a state dict's value, be it a tensor, an array or a number, without a copy."""
    return backend.borrow(value) if isinstance(value, tensor_type) else np.asarray(value)


def check_master(stepper: Stepper, state: ParamState, master: NumpyArray | None) -> None:
    """Raise unless saved master weights, if there are any, fit the parameter and the optimizer."""
    if master is None:
        return
    shape = stepper.backend.spec(state.param).shape
    takes = stepper.chooses_rounding and stepper.backend.is_half(state.param)
    if not (stepper.master_weights or takes):
        raise CheckpointError(
            f"The saved state of parameter {state.name!r} includes float32 master weights, but "
            "this optimizer keeps none. Build it with master weights, as in the saved run."
        )
    if master.shape != shape:
        raise CheckpointError(
            f"The master weights of parameter {state.name!r} must have shape {shape}, but have "
            f"{master.shape}. Check that the model is that of the saved run."
        )


def warn_of_nearest_rounding() -> None:
    """Unlike a checkpoint, a state dict does not say whether its weights had half precision."""
    warnings.warn(
        "The saved run did not round stochastically, so this optimizer goes on rounding its "
        "half-precision weights to nearest, which loses small steps. Pass rounding='stochastic' "
        "to change that, as you should if the saved run had float32 weights, or "
        "rounding='nearest' to keep it without this warning.",
        MigrationWarning,
        stacklevel=5,
    )


def fill_state(backend: Backend, state: ParamState, tensor: Array, values: Any) -> None:
    """Write saved state, of any form, into a state tensor. Like forms keep their bits."""
    shape, dtype = backend.spec(tensor)
    stored = to_stored(as_stored(values, dtype, state.transposed))
    backend.write(tensor, np.asarray(stored).reshape(shape))


def install_state(
    stepper: Stepper,
    state: ParamState,
    rule: Rule,
    saved: ParamState | None,
    in_place: bool = False,
) -> None:
    """Copy checked state into a parameter's own. `in_place` keeps the tensors that it has."""
    backend = stepper.backend
    stepper.invalidate_plan()
    if not in_place:
        state.reset()
    state.step, state.started = 0, False
    if saved is None:
        return
    layout, param = stored_layout(backend, state, rule), backend.spec(state.param)
    compact = compact_specs(backend, state, rule)
    for key, spec in layout.arrays.items():
        if key not in state.arrays:
            follows = stepper.state_follows_param and not stepper.master_weights
            plain = Spec(spec.shape, param.dtype if follows else spec.dtype)
            state.arrays[key] = backend.empty(compact.get(key, plain), state.param)
        # State that the saved run did without has no effect on the weights.
        values = saved.arrays[key] if key in saved.arrays else hollow(spec)
        fill_state(backend, state, state.arrays[key], values)
    if saved.master is not None:
        if state.master is None:
            state.master = backend.empty(Spec(param.shape, "float32"), state.param)
        backend.write(state.master, saved.master)
    elif state.master is not None:
        backend.assign(state.master, state.param)
    state.scalars = {key: saved.scalars[key] for key in layout.scalars}
    state.step, state.started, state.stream = saved.step, True, saved.stream or state.stream
