"""Run a rule on the framework's own operations, one parameter at a time."""

import numpy as np

from polyopt.compiler.ir import FIRST_STATE, PARAM
from polyopt.compiler.step import Update, current_weights
from polyopt.model.arrays import Spec, working_dtype
from polyopt.model.layout import state_layout
from polyopt.model.quantize import CODES
from polyopt.model.state import ParamState, Scalars
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.rounding import Rounding, values_of
from polyopt.runtime.operands import rounded_arrays

# NumPy 1 computes in float64 when a Python float meets a float32 scalar.
_SCALARS_WIDEN = np.lib.NumpyVersion(np.__version__) < "2.0.0"


def run_eagerly(
    backend: Backend, update: Update, slot: ParamState, grad: Array, factor: Array = None
) -> Scalars:
    """Update one slot in place, and return its new scalar state."""
    xp = backend.xp
    weights = slot.param if slot.master is None else slot.master
    seen = slot.seen(backend.spec(weights))

    def as_seen(tensor: Array, wanted: Spec) -> Array:
        tensor, stored = backend.operand(tensor), backend.spec(tensor)
        if stored.dtype in CODES:
            values = values_of(backend, tensor, stored.dtype, (), seen.shape)
            return xp.astype(values, getattr(xp, wanted.dtype))
        if stored.dtype != wanted.dtype:
            tensor = xp.astype(tensor, getattr(xp, wanted.dtype))
        if slot.transposed and wanted.shape == seen.shape:
            return xp.matrix_transpose(tensor)
        return tensor if stored.shape == wanted.shape else xp.reshape(tensor, wanted.shape)

    def as_stored(value: Array, target: Array, wanted: Spec) -> Array:
        shape, dtype = backend.spec(target)
        if slot.transposed and wanted.shape == seen.shape and dtype not in CODES:
            return xp.matrix_transpose(value)
        return value if shape == tuple(value.shape) else xp.reshape(value, shape)

    param_spec = Spec(seen.shape, working_dtype(seen.dtype))
    specs = state_layout(update.rule, seen).arrays
    param = as_seen(weights, param_spec)
    if slot.master is not None:
        half = backend.empty(backend.spec(slot.param), slot.param)
        backend.assign(half, slot.master)
        param = current_weights(xp, param, *(as_seen(x, param_spec) for x in (half, slot.param)))
    arrays = {key: backend.for_rule(as_seen(slot.arrays[key], x)) for key, x in specs.items()}
    param, grad = backend.for_rule(param), backend.for_rule(as_seen(grad, param_spec))
    new_param, new_arrays, scalars = update.apply(xp, param, grad, arrays, factor)

    # What the rule hands back as it was must not be coded again.
    new_arrays = {k: slot.arrays[k] if x is arrays[k] else x for k, x in new_arrays.items()}
    results = [(f"state {k!r}", slot.arrays[k], new_arrays[k], specs[k]) for k in specs]
    results.append(("the parameter", weights, new_param, param_spec))
    overwritten = backend.addresses([target for _, target, _, _ in results])
    numbers = [*range(FIRST_STATE, FIRST_STATE + len(specs)), PARAM]
    rounded = dict(rounded_arrays(backend, slot, specs))
    stochastic = rounded and update.method == "update" and 0 not in seen.shape
    rounding = stochastic and Rounding(backend, [slot.stream], seen.shape, update.step, param)
    writes = []
    for number, (what, target, new, spec) in zip(numbers, results, strict=True):
        if new is not target:
            if _SCALARS_WIDEN and isinstance(new, np.floating):
                new = new.astype(spec.dtype)
            update.check_result(what, spec, backend.spec(new) if hasattr(new, "dtype") else None)
            # A rule may hand back an input, or a view of one, which an earlier write would spoil.
            borrowed = backend.addresses([new])[0] in overwritten
            new = new * 1.0 if borrowed else new
            if rounding and number in rounded:
                new = rounding(backend.gathered(new), number, rounded[number])
            writes.append((target, as_stored(new, target, spec)))
    for target, value in writes:
        backend.assign(target, value)
    if slot.master is not None:
        backend.assign(slot.param, slot.master)
    return scalars
