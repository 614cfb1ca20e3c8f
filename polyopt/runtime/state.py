"""Allocate, start and convert the state of a live parameter, in its framework's tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from polyopt.compiler.compaction import compact_dtypes
from polyopt.errors import listing
from polyopt.model.arrays import (
    FLOAT_SIZES,
    NumpyArray,
    Shape,
    Spec,
    is_half,
    numpy_dtype,
    working_dtype,
)
from polyopt.model.groups import ParamGroup
from polyopt.model.layout import (
    FRUGAL_NUMPY,
    StateLayout,
    first_state,
    scalars_beside_zeros,
    state_layout,
)
from polyopt.model.quantize import BLOCK, CODES, coded, coded_shape, decoded, has_whole_rows
from polyopt.model.state import COUNT, ParamState, Scalars
from polyopt.rule import Array, Rule, with_options
from polyopt.runtime.backend import FREED, HOST, Backend, View


def trainable_spec(backend: Backend, state: ParamState) -> Spec:
    """Return a parameter's shape and type, or raise if that type cannot be trained."""
    stored = backend.spec(state.param)
    if stored.dtype not in FLOAT_SIZES:
        raise TypeError(
            f"Parameter {state.name!r} must be one of {', '.join(FLOAT_SIZES)}, but is "
            f"{stored.dtype}. Cast it, or leave it out of the optimizer."
        )
    return stored


def stored_layout(backend: Backend, state: ParamState, rule: Rule) -> StateLayout:
    """Return the state that `rule` keeps for a parameter, with the shapes in which it is stored."""
    return state_layout(rule, trainable_spec(backend, state), state.transposed)


def compact_specs(backend: Backend, state: ParamState, rule: Rule) -> dict[str, Spec]:
    """Return the tensors for a parameter's compact state. Raise if the rule cannot bear it."""
    if not state.precision.is_compact:
        return {}
    stored = trainable_spec(backend, state)
    whole = stored._replace(shape=state.partition.shape) if state.partition else stored
    dtypes = compact_dtypes(rule, state.seen(whole), state.precision.state_dtype, state.name)
    return {
        key: Spec(coded_shape(state.seen(stored).shape) if dtype in CODES else stored.shape, dtype)
        for key, dtype in dtypes.items()
    }


def whole_state_specs(
    rule: Rule,
    state: ParamState,
    whole: Spec,
    state_follows_param: bool = False,
    dtypes: Mapping[str, str] | None = None,
) -> dict[str, Spec]:
    """Return the state tensors that one process would have for a parameter that is stored so.

    `dtypes` has types that take the place of the compact ones.
    """
    seen, specs = state.seen(whole), {}
    if dtypes is None:
        dtypes = compact_dtypes(rule, seen, state.precision.state_dtype, state.name)
    for key, spec in state_layout(rule, whole, state.transposed).arrays.items():
        dtype = dtypes.get(key, whole.dtype if state_follows_param else spec.dtype)
        specs[key] = Spec(coded_shape(seen.shape) if dtype in CODES else spec.shape, dtype)
    return specs


def check_divisible(backend: Backend, state: ParamState, because: str) -> None:
    """Raise unless a parameter's state can be divided along the parameter's first axis."""
    shape = backend.spec(state.param).shape
    in_blocks = any(backend.spec(each).dtype in CODES for each in state.arrays.values())
    if in_blocks and (state.transposed or not has_whole_rows(shape)):
        raise ValueError(
            f"With int8 state, each row of parameter {state.name!r} must have a multiple of "
            f"{BLOCK} elements, since {because}. Its shape is {shape}. Give its group "
            "state_dtype='bfloat16'. Nothing was updated."
        )


def read_state(backend: Backend, state: ParamState, tensor: Array) -> NumpyArray:
    """Return the values of a state tensor, for reading at once. Codes are upcast."""
    array = backend.borrow(tensor)
    if array.dtype.name not in CODES:
        return array
    values = decoded(array, state.seen(backend.spec(state.param)).shape)
    return values.T if state.transposed else values


def write_state(backend: Backend, state: ParamState, tensor: Array, values: NumpyArray) -> None:
    """Fill a state tensor with values that are laid out as `read_state` gives them."""
    shape, dtype = backend.spec(tensor)
    if dtype in CODES:
        values = coded(values.T if state.transposed else values, dtype)
    backend.write(tensor, values.reshape(shape))


def start(
    backend: Backend,
    state: ParamState,
    rule: Rule,
    state_follows_param: bool = False,
    layout: StateLayout | None = None,
) -> None:
    """Give a parameter the rule's first state, in the arrays that it has or in new ones."""
    layout, is_new = layout or stored_layout(backend, state, rule), not state.arrays
    source = backend.view(state.param if state.master is None else state.master)
    compact = compact_specs(backend, state, rule)
    for key, spec in layout.arrays.items():
        if key not in state.arrays:
            wanted = Spec(spec.shape, source.dtype) if state_follows_param else spec
            state.arrays[key] = backend.empty(compact.get(key, wanted), state.param)

    scalars = None
    if is_new and source.device == HOST and not compact:
        scalars = scalars_beside_zeros(rule, state.seen(source.spec))
    if scalars is None:
        all_compact = bool(compact) and compact.keys() == layout.arrays.keys()
        scalars = _run_init(backend, state, rule, source, all_compact)
    else:
        for tensor in state.arrays.values():
            backend.zero(tensor)
    state.step, state.started, state.scalars = 0, True, scalars
    state.counters = {}


def _run_init(
    backend: Backend, state: ParamState, rule: Rule, source: View, all_compact: bool
) -> Scalars:
    """Write the first values of the state arrays, and return those of the scalar state."""
    # On the host NumPy runs `init`, so that its result is the same in every framework.
    dtype, on_host = working_dtype(source.dtype), source.device == HOST
    if all_compact:  # None of it follows from the weights.
        xp, param, on_host = FRUGAL_NUMPY, np.broadcast_to(np.ones((), dtype), source.shape), True
    elif on_host:
        xp, param = FRUGAL_NUMPY, source.numpy().astype(numpy_dtype(dtype), copy=False)
    else:
        xp, param = backend.xp, state.param if state.master is None else state.master
        param = backend.for_rule(xp.astype(backend.operand(param), getattr(xp, dtype)))
    if state.transposed:
        param = xp.matrix_transpose(param)
    with np.errstate(all="ignore"):
        arrays, scalars = first_state(rule, xp, param)
    for key, value in arrays.items():
        if state.transposed and tuple(value.shape) == tuple(param.shape):
            value = xp.matrix_transpose(value)
        target = state.arrays[key]
        if backend.spec(target).dtype in CODES:  # Such state does not follow from the weights.
            ones = np.broadcast_to(np.ones((), dtype), tuple(param.shape))
            first = first_state(rule, FRUGAL_NUMPY, ones)[0][key]
            first = first if first.any() else np.zeros(BLOCK)  # One block then serves for all.
            backend.write(target, coded(first, backend.spec(target).dtype))
            continue
        if tuple(value.shape) != (shape := backend.spec(target).shape):
            value = xp.reshape(value, shape)  # For a sharded tensor, this is a collective.
        (backend.write if on_host else backend.assign)(target, value)
    return scalars


def check_state_keys(state: ParamState, rule: Rule, layout: StateLayout) -> None:
    """Raise if an option was changed to a value that needs state which the parameter lacks."""
    missing = (layout.arrays.keys() - state.arrays.keys()) | (layout.scalars - state.scalars.keys())
    if missing:
        raise ValueError(
            f"With its present options {rule.name} needs the state {listing(sorted(missing))}, "
            f"which parameter {state.name!r} has not kept so far. Restore the earlier options, or "
            "build a new optimizer."
        )


def _fill(backend: Backend, counter: Array, value: float) -> None:
    """Write a number without a copy from the host, which would wait."""
    device = getattr(counter, "device", None)
    backend.assign(counter, backend.xp.full((), value, dtype=counter.dtype, device=device))


def make_counters(backend: Backend, state: ParamState, float32_scalars: bool) -> bool:
    """Give a parameter the counters that it lacks. Return whether there were any."""
    wide = "float32" if float32_scalars else backend.widest_float(state.param)
    missing = [
        each
        for each in ((COUNT, state.step), *state.scalars.items())
        if each[0] not in state.counters
    ]
    for key, value in missing:
        counter = backend.empty(Spec((), "float32" if key == COUNT else wide), state.param)
        _fill(backend, counter, value)
        state.counters = state.counters | {key: counter}
    return bool(missing)


def read_counters(backend: Backend, states: Iterable[ParamState]) -> None:
    """Copy the counts and the scalar state from the device. This waits for it."""
    for state in states:
        values = {key: float(backend.borrow(each).item()) for key, each in state.counters.items()}
        state.step = int(values.get(COUNT, state.step))
        state.scalars = {key: values.get(key, value) for key, value in state.scalars.items()}


def write_counters(backend: Backend, states: Iterable[ParamState]) -> None:
    for state in states:
        for key, value in ((COUNT, state.step), *state.scalars.items()):
            if key in state.counters:
                _fill(backend, state.counters[key], value)


def follow_parameter(
    backend: Backend, state: ParamState, rule: Rule, layout: StateLayout, state_follows_param: bool
) -> int:
    """Return how many of the parameter's tensors were replaced or dropped."""
    compact, changes = compact_specs(backend, state, rule), 0
    param = backend.view(state.param)

    def brought(tensor: Array, dtype: str, shape: Shape | None = None) -> Array:
        nonlocal changes
        view = backend.view(tensor)
        if (view.device, view.dtype) == (param.device, dtype):
            return tensor
        if view.device.endswith(FREED) or param.device.endswith(FREED):
            raise ValueError(
                f"The storage of parameter {state.name!r}, or of its state, has been freed. "
                "Bring it back before stepping. Nothing was updated."
            )
        moved = backend.empty(Spec(shape or view.shape, dtype), state.param)
        if view.dtype == dtype:
            backend.write(moved, backend.borrow(tensor))
        else:
            write_state(backend, state, moved, read_state(backend, state, tensor))
        changes += 1
        return moved

    # A distributed tensor's counts lie beside its shard.
    if state.counters and backend.is_plain(state.param):
        state.counters = {
            key: brought(x, backend.spec(x).dtype) for key, x in state.counters.items()
        }
    # Converting a distributed tensor is a collective, so the order must not be that of a set.
    for key in sorted(layout.arrays.keys() & state.arrays.keys()):
        dtype, wanted = backend.spec(state.arrays[key]).dtype, layout.arrays[key].dtype
        spec = compact.get(key, layout.arrays[key])
        # bfloat16 that is not the parameter's own type is left from an earlier `state_dtype`.
        stale = dtype != param.dtype if state_follows_param else dtype == "bfloat16"
        if key in compact or dtype in CODES:
            state.arrays[key] = brought(state.arrays[key], spec.dtype, spec.shape)
        else:
            fits = working_dtype(dtype) == wanted and not stale
            state.arrays[key] = brought(state.arrays[key], dtype if fits else wanted)
    if state.master is not None and working_dtype(param.dtype) == param.dtype:
        state.master = None
        changes += 1
    elif state.master is not None:
        state.master = brought(state.master, "float32")
    return changes


def check_compaction(backend: Backend, groups: Iterable[ParamGroup]) -> None:
    """Raise now, and not at the first step, if a rule cannot bear its `state_dtype`."""
    for group in groups:
        for state in group.parameters:
            if state.precision.is_compact and backend.spec(state.param).dtype in FLOAT_SIZES:
                compact_specs(backend, state, group.rule)


def write_learning_rate(backend: Backend, cell: Array, group: ParamGroup) -> None:
    """Put a group's learning rate where its kernels read it."""
    lr = group.lr_tensor
    if lr is None:
        _fill(backend, cell, group.rule.lr)
    else:
        backend.assign(cell, backend.xp.reshape(lr, ()) if lr.ndim else lr)


def with_host_lr(backend: Backend, group: ParamGroup) -> ParamGroup:
    """Return a group that counts on the host. Reading its learning rate may wait for the device."""
    if not group.uses_counters:
        return group
    rule = group.rule
    if group.lr_tensor is not None:
        rule = with_options(rule, {"lr": float(backend.borrow(group.lr_tensor).item())})
    return replace(group, rule=rule, counts_on_device=False, lr_tensor=None)


def ensure_state(
    backend: Backend, state: ParamState, rule: Rule, master_weights: bool, state_follows_param: bool
) -> int:
    """See that a parameter has the state that a rule needs. Return 0 if it kept all its tensors."""
    spec, changes = trainable_spec(backend, state), 0
    layout = state_layout(rule, spec, state.transposed)
    if not state.is_part and (state.started or state.arrays or state.master is not None):
        changes = follow_parameter(backend, state, rule, layout, state_follows_param)
    if master_weights and is_half(spec.dtype) and (state.master is None or not state.started):
        if state.master is None:
            state.master = backend.empty(Spec(spec.shape, "float32"), state.param)
            changes += 1
        backend.assign(state.master, state.param)
    stateless = not (state.arrays or state.scalars)
    if not state.started or (stateless and any(layout)):
        start(backend, state, rule, state_follows_param, layout)
        changes += 1
    check_state_keys(state, rule, layout)
    return changes
