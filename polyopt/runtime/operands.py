"""One parameter's tensors, checked and numbered as a program has them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from polyopt.compiler.ir import FIRST_STATE, PARAM
from polyopt.compiler.lower import Rounded
from polyopt.compiler.traits import state_axes
from polyopt.model.arrays import FLOAT_SIZES, Shape, Spec, working_dtype
from polyopt.model.layout import state_layout
from polyopt.model.quantize import BLOCK, CODES, coded_shape
from polyopt.model.state import COUNT, ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.memory import overlaps_itself, walk


class Member(NamedTuple):
    """The views are oriented as the rule sees them, and the tensors as they are stored.

    After the rule's arrays may come the clipping factor, and then the counters. Those are the
    prologue's inputs: the count, the rate and scalar state. Where arrays are `rounded`, kernels
    take the index and the scales last. Those have views and no tensors.
    """

    position: int
    views: list[View]
    state: dict[str, Spec]
    rounded_dtype: str | None
    slot: Any = None
    tensors: Sequence[Array] = ()  # with None for the gradient
    factor: Array = None
    rounded: tuple[Rounded, ...] = ()

    @property
    def array_count(self) -> int:
        return 2 + len(self.state) + (self.rounded_dtype is not None)

    @property
    def counters(self) -> list[View]:
        return self.views[self.array_count + (self.factor is not None) : len(self.tensors)]

    @property
    def spec(self) -> Spec:
        """The weights that the rule sees, which for a shard are those of the whole."""
        view = self.views[PARAM]
        return Spec(self.slot.sharding.shape if self.slot.sharding else view.shape, view.dtype)

    @property
    def stored_shape(self) -> Shape:
        return self.views[PARAM].shape[:: -1 if self.slot.transposed else 1]


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def check_like_parameter(
    slot: ParamState, what: str, found: View, shape: Shape, device: str
) -> None:
    """Raise unless a gradient or a state tensor can be used with its parameter."""
    problem = None
    if found.shape != shape:
        problem = f"must have shape {shape}, but has {found.shape}. Check that it belongs there"
    elif found.device != device:
        problem = f"must be on {device} with it, but is on {found.device}. Move it there"
    elif found.dtype not in FLOAT_SIZES:
        problem = f"must be one of {', '.join(FLOAT_SIZES)}, but is {found.dtype}. Cast it"
    if problem:
        raise ValueError(f"The {what} of parameter {slot.name!r} {problem}. Nothing was updated.")


def rounded_arrays(backend: Backend, slot: ParamState, keys: Iterable[str]) -> tuple[Rounded, ...]:
    """Return those of an update's arrays that are rounded stochastically. `keys` is its state."""
    precision, (shape, dtype) = slot.precision, backend.spec(slot.param)
    found = []
    if precision.rounding == "stochastic" and slot.master is None and FLOAT_SIZES[dtype] == 2:
        found.append(Rounded(PARAM, dtype))
    for number, key in enumerate(keys if precision.is_compact else (), FIRST_STATE):
        kept = backend.spec(slot.arrays[key])
        if kept.dtype in CODES or kept == (shape, "bfloat16"):
            found.append(Rounded(number, kept.dtype))
    return tuple(found)


def _counted(like: View, dtype: str, address: int) -> View:
    """Return a view that advances by one with each element, in the order of the indices."""
    strides = tuple(math.prod(like.shape[axis + 1 :]) for axis in range(len(like.shape)))
    return View(like.shape, dtype, like.device, address, strides)


def _codes(backend: Backend, slot: ParamState, key: str, weights: View) -> View:
    view = backend.view(slot.arrays[key])
    expected = coded_shape(weights.shape), weights.device
    if (view.shape, view.device) != expected or (view.addressable and walk(view)):
        raise ValueError(
            f"The int8 state {key!r} of parameter {slot.name!r} must be contiguous, of shape "
            f"{expected[0]} and on {expected[1]}, but has {view.shape} on {view.device}. Check "
            "that it belongs there. Nothing was updated."
        )
    return _counted(weights, view.dtype, view.address)


def make_member(
    backend: Backend,
    rule: Rule,
    position: int,
    slot: ParamState,
    grad: Array,
    rate: Array = None,
    factor: Array = None,
) -> Member:
    """With `rate`, a 0-d tensor, the member has counters. With `factor` it is clipped."""
    param = backend.view(slot.param)
    if overlaps_itself(param):
        raise ValueError(
            f"Parameter {slot.name!r} is broadcast or a view of overlapping windows, so several "
            "of its elements share memory and cannot be updated. Give the optimizer a copy."
        )
    views: list[View] = []
    tensors: list[Array] = []

    def add(what: str, tensor: Array, shape: Shape | None = None) -> View:
        view = param if tensor is slot.param else backend.view(tensor)
        if shape is None:
            check_like_parameter(slot, what, view, param.shape, param.device)
            view = view.transposed() if slot.transposed else view
        else:
            fits = _long_axes(view.shape) == _long_axes(shape)
            check_like_parameter(slot, what, view, view.shape if fits else shape, param.device)
        views.append(view)
        tensors.append(None if what == "gradient" else tensor)
        return view

    weights = add("master copy", slot.param if slot.master is None else slot.master)
    add("gradient", grad)
    whole, state = Spec(slot.sharding.shape, weights.dtype) if slot.sharding else weights.spec, {}
    for key, (shape, _) in state_layout(rule, whole).arrays.items():
        if slot.precision.is_compact and backend.spec(slot.arrays[key]).dtype in CODES:
            views.append(_codes(backend, slot, key, weights))
            tensors.append(slot.arrays[key])
            state[key] = Spec(shape, views[-1].dtype)
            continue
        local = shape
        if slot.sharding:
            local = tuple(
                1 if at is None else param.shape[at] for at in state_axes(rule, whole)[key]
            )
        turned = slot.transposed and shape == whole.shape
        state[key] = Spec(
            shape, add(f"state {key!r}", slot.arrays[key], None if turned else local).dtype
        )
    if slot.master is not None:
        add("value", slot.param)
    if factor is not None:
        views.append(backend.view(factor))
        tensors.append(factor)
    if rate is not None:
        add("step count", slot.counters[COUNT], ())
        add("rate", rate, ())
        for key in slot.scalars:
            add(f"state {key!r}", slot.counters[key], ())
    rounded = rounded_arrays(backend, slot, state) if slot.precision.is_random else ()
    for at, key in enumerate(state if rounded else (), FIRST_STATE):
        if at in dict(rounded):  # The rule sees it in the type in which it computes.
            state[key] = state[key]._replace(dtype=working_dtype(weights.dtype))
    if rounded:  # Only the index's low 32 bits count, and no address may be 0.
        views.append(_counted(weights, "index", 2**32 + slot.stream))
        views += [
            View(weights.shape, "scale", weights.device, views[number].address + BLOCK)
            for number, dtype in rounded
            if dtype in CODES
        ]
    half = None if slot.master is None else param.dtype
    return Member(position, views, state, half, slot, tensors, factor, rounded)


def likeness(member: Member, level: int) -> object:
    """Return what members must share for one trace to serve both.

    Level 0 is enough for a trace that ignores axes, 1 for one that reads no length, 2 for any.
    """
    param, sharding = member.spec.shape, member.slot.sharding
    shapes = [param, *(spec.shape for spec in member.state.values())]
    if level == 2:
        return tuple(shapes)
    if level == 1:
        return tuple(tuple(size == 1 for size in shape) for shape in shapes)
    state = tuple(
        (key, each.shape == param, each.shape == ()) for key, each in member.state.items()
    )
    dtypes, size = tuple(view.dtype for view in member.views), min(math.prod(param), 2)
    split = sharding and (sharding.axis, id(sharding.peers))
    stores = member.rounded_dtype, member.rounded, member.factor is not None
    return member.views[PARAM].device, dtypes, size, state, split, stores
