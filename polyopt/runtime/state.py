"""A parameter together with its optimizer state."""

from collections.abc import Iterable

import numpy as np

from polyopt.compiler.compaction import compact_dtypes
from polyopt.errors import listing
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Shape, Spec, numpy_dtype, working_dtype
from polyopt.model.layout import FRUGAL_NUMPY, StateLayout, first_state, state_layout
from polyopt.model.quantize import BLOCK, CODES, coded, coded_shape, has_whole_rows, widened
from polyopt.model.state import COUNT, ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import FREED, HOST, Backend


def trainable_spec(backend: Backend, slot: ParamState) -> Spec:
    stored = backend.spec(slot.param)
    if stored.dtype not in FLOAT_SIZES:
        raise TypeError(
            f"Parameter {slot.name!r} must be one of {', '.join(FLOAT_SIZES)}, but is "
            f"{stored.dtype}. Cast it, or leave it out of the optimizer."
        )
    return stored


def stored_layout(backend: Backend, slot: ParamState, rule: Rule) -> StateLayout:
    """Return the state that `rule` keeps for a slot, with the shapes in which it is stored."""
    return state_layout(rule, trainable_spec(backend, slot), slot.transposed)


def compact_specs(backend: Backend, slot: ParamState, rule: Rule) -> dict[str, Spec]:
    """Return the tensors that are to hold a slot's compact state. Raise if the rule cannot be."""
    if not slot.precision.is_compact:
        return {}
    stored = trainable_spec(backend, slot)
    seen = slot.seen(stored)
    dtypes = compact_dtypes(rule, seen, slot.precision.state_dtype, slot.name)
    return {
        key: Spec(coded_shape(seen.shape) if dtype in CODES else stored.shape, dtype)
        for key, dtype in dtypes.items()
    }


def check_divisible(backend: Backend, slot: ParamState, because: str) -> None:
    """Raise unless a slot's state can be divided along the parameter's first axis."""
    shape = backend.spec(slot.param).shape
    in_blocks = any(backend.spec(each).dtype in CODES for each in slot.arrays.values())
    if in_blocks and (slot.transposed or not has_whole_rows(shape)):
        raise ValueError(
            f"With int8 state, each row of parameter {slot.name!r} must have a multiple of {BLOCK} "
            f"elements, since {because}. Its shape is {shape}. Give its group "
            "state_dtype='bfloat16'. Nothing was updated."
        )


def read_state(backend: Backend, slot: ParamState, tensor: Array) -> NumpyArray:
    """Return the values of a state tensor, for reading at once. Codes are widened."""
    array = backend.borrow(tensor)
    if array.dtype.name not in CODES:
        return array
    values = widened(array, slot.seen(backend.spec(slot.param)).shape)
    return values.T if slot.transposed else values


def write_state(backend: Backend, slot: ParamState, tensor: Array, values: NumpyArray) -> None:
    """Fill a state tensor with values that are laid out as `read_state` gives them."""
    shape, dtype = backend.spec(tensor)
    if dtype in CODES:
        values = coded(values.T if slot.transposed else values, dtype)
    backend.write(tensor, values.reshape(shape))


def start(
    backend: Backend, slot: ParamState, rule: Rule, state_follows_param: bool = False
) -> None:
    """Give a slot the rule's first state, in the arrays that it has or in new ones."""
    layout = stored_layout(backend, slot, rule)
    source = backend.view(slot.param if slot.master is None else slot.master)
    dtype = working_dtype(source.dtype)
    compact = compact_specs(backend, slot, rule)
    for key, spec in layout.arrays.items():
        if key not in slot.arrays:
            wanted = Spec(spec.shape, source.dtype) if state_follows_param else spec
            slot.arrays[key] = backend.empty(compact.get(key, wanted), slot.param)

    # On the host NumPy runs `init`, so that its result is the same in every framework.
    on_host = source.device == HOST
    if compact and compact.keys() == layout.arrays.keys():  # None of it follows from the weights.
        xp, param, on_host = FRUGAL_NUMPY, np.broadcast_to(np.ones((), dtype), source.shape), True
    elif on_host:
        xp, param = FRUGAL_NUMPY, source.numpy().astype(numpy_dtype(dtype), copy=False)
    else:
        xp, param = backend.xp, slot.param if slot.master is None else slot.master
        param = backend.for_rule(xp.astype(backend.operand(param), getattr(xp, dtype)))
    if slot.transposed:
        param = xp.matrix_transpose(param)
    with np.errstate(all="ignore"):
        arrays, scalars = first_state(rule, xp, param)
    for key, value in arrays.items():
        if slot.transposed and tuple(value.shape) == tuple(param.shape):
            value = xp.matrix_transpose(value)
        target = slot.arrays[key]
        if backend.spec(target).dtype in CODES:  # Such state does not follow from the weights.
            ones = np.broadcast_to(np.ones((), dtype), tuple(param.shape))
            first = first_state(rule, FRUGAL_NUMPY, ones)[0][key]
            first = first if first.any() else np.zeros(BLOCK)  # One block then serves for all.
            backend.write(target, coded(first, backend.spec(target).dtype))
            continue
        value = xp.reshape(value, backend.spec(target).shape)
        (backend.write if on_host else backend.assign)(target, value)
    slot.step, slot.started, slot.scalars = 0, True, scalars
    slot.counters = {}


def check_state_keys(slot: ParamState, rule: Rule, layout: StateLayout) -> None:
    """Raise if an option was changed to a value that needs state which the slot lacks."""
    missing = (layout.arrays.keys() - slot.arrays.keys()) | (
        set(layout.scalars) - dict(slot.scalars).keys()
    )
    if missing:
        raise ValueError(
            f"With its present options {rule.name} needs the state {listing(sorted(missing))}, "
            f"which parameter {slot.name!r} has not kept so far. Restore the earlier options, or "
            "build a new optimizer."
        )


def fill(backend: Backend, counter: Array, value: float) -> None:
    """Write a number without a copy from the host, which would wait."""
    device = getattr(counter, "device", None)
    backend.assign(counter, backend.xp.full((), value, dtype=counter.dtype, device=device))


def make_counters(backend: Backend, slot: ParamState, float32_scalars: bool) -> bool:
    """Give a slot the counters that it lacks. Return whether there were any."""
    wide = "float32" if float32_scalars else backend.widest_float(slot.param)
    missing = [
        each for each in ((COUNT, slot.step), *slot.scalars.items()) if each[0] not in slot.counters
    ]
    for key, value in missing:
        counter = backend.empty(Spec((), "float32" if key == COUNT else wide), slot.param)
        fill(backend, counter, value)
        slot.counters = slot.counters | {key: counter}
    return bool(missing)


def read_counters(backend: Backend, slots: Iterable[ParamState]) -> None:
    for slot in slots:
        values = {key: float(backend.borrow(each).item()) for key, each in slot.counters.items()}
        slot.step = int(values.get(COUNT, slot.step))
        slot.scalars = {key: values.get(key, value) for key, value in slot.scalars.items()}


def write_counters(backend: Backend, slots: Iterable[ParamState]) -> None:
    for slot in slots:
        for key, value in ((COUNT, slot.step), *slot.scalars.items()):
            if key in slot.counters:
                fill(backend, slot.counters[key], value)


def follow_parameter(
    backend: Backend, slot: ParamState, rule: Rule, state_follows_param: bool
) -> int:
    """Return how many of the slot's tensors were replaced or dropped."""
    layout, compact = stored_layout(backend, slot, rule), compact_specs(backend, slot, rule)
    changes = 0
    param = backend.view(slot.param)

    def brought(tensor: Array, dtype: str, shape: Shape | None = None) -> Array:
        nonlocal changes
        view = backend.view(tensor)
        if (view.device, view.dtype) == (param.device, dtype):
            return tensor
        if view.device.endswith(FREED) or param.device.endswith(FREED):
            raise ValueError(
                f"The storage of parameter {slot.name!r}, or of its state, has been freed. "
                "Bring it back before stepping. Nothing was updated."
            )
        moved = backend.empty(Spec(shape or view.shape, dtype), slot.param)
        if view.dtype == dtype:
            backend.write(moved, backend.borrow(tensor))
        else:
            write_state(backend, slot, moved, read_state(backend, slot, tensor))
        changes += 1
        return moved

    if backend.is_plain(slot.param):  # A distributed tensor's counts lie beside its shard.
        slot.counters = {key: brought(x, backend.spec(x).dtype) for key, x in slot.counters.items()}
    for key in layout.arrays.keys() & slot.arrays.keys():
        dtype, wanted = backend.spec(slot.arrays[key]).dtype, layout.arrays[key].dtype
        spec = compact.get(key, layout.arrays[key])
        # bfloat16 that is not the parameter's own type is left from an earlier `state_dtype`.
        stale = dtype != param.dtype if state_follows_param else dtype == "bfloat16"
        if key in compact or dtype in CODES:
            slot.arrays[key] = brought(slot.arrays[key], spec.dtype, spec.shape)
        else:
            fits = working_dtype(dtype) == wanted and not stale
            slot.arrays[key] = brought(slot.arrays[key], dtype if fits else wanted)
    if slot.master is not None and working_dtype(param.dtype) == param.dtype:
        slot.master = None
        changes += 1
    elif slot.master is not None:
        slot.master = brought(slot.master, "float32")
    return changes
