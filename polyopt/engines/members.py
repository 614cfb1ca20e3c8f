"""One parameter's tensors, checked and numbered as a program has them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polyopt.compiler.program import PARAM
from polyopt.compiler.traits import state_axes
from polyopt.core.dtypes import FLOAT_SIZES, Shape
from polyopt.core.state import Spec, state_layout
from polyopt.engines.backend import Backend, View
from polyopt.engines.memory import overlaps_itself
from polyopt.engines.slot import COUNT, Slot
from polyopt.rule import Array, Rule


class Member(NamedTuple):
    """The views are oriented as the rule sees them, and the tensors as they are stored.

    After the rule's arrays may come the clipping factor, and then the counters. Those are the
    prologue's inputs: the count, the rate and scalar state.
    """

    position: int
    views: list[View]
    state: dict[str, Spec]
    rounded_dtype: str | None
    slot: Any = None
    tensors: Sequence[Array] = ()  # with None for the gradient
    factor: Array = None

    @property
    def array_count(self) -> int:
        return 2 + len(self.state) + (self.rounded_dtype is not None)

    @property
    def counters(self) -> list[View]:
        return self.views[self.array_count + (self.factor is not None) :]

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


def check_like_parameter(slot: Slot, what: str, found: View, shape: Shape, device: str) -> None:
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


def make_member(
    backend: Backend,
    rule: Rule,
    position: int,
    slot: Slot,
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
        for key, _ in slot.scalars:
            add(f"state {key!r}", slot.counters[key], ())
    rounded = None if slot.master is None else param.dtype
    return Member(position, views, state, rounded, slot, tensors, factor)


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
    clipped = member.factor is not None
    return member.views[PARAM].device, dtypes, member.rounded_dtype, size, state, split, clipped
