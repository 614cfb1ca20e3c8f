"""The checked tensors of one group, kept from step to step while nothing about them changes."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from polyopt.backend import Backend, View
from polyopt.dtypes import FLOAT_SIZES, Shape
from polyopt.engines.memory import Trespass, overlaps_itself
from polyopt.rule import Array, Rule
from polyopt.slot import Slot
from polyopt.state import Spec, state_layout, without_rate


class Member(NamedTuple):
    """One parameter's arrays, oriented as the rule sees them and numbered as a trace does."""

    position: int
    views: list[View]
    state: dict[str, Spec]
    rounded_dtype: str | None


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


def _member(backend: Backend, rule: Rule, index: int, slot: Slot, grad: Array) -> Member:
    param = backend.view(slot.param)
    if overlaps_itself(param):
        raise ValueError(
            f"Parameter {slot.name!r} is broadcast or a view of overlapping windows, so several "
            "of its elements share memory and cannot be updated. Give the optimizer a copy."
        )

    def like_param(what: str, tensor: Array) -> View:
        view = backend.view(tensor)
        check_like_parameter(slot, what, view, param.shape, param.device)
        return view.transposed() if slot.transposed else view

    weights = like_param("master copy", slot.param if slot.master is None else slot.master)
    views, state = [weights, like_param("gradient", grad)], {}
    for key, spec in state_layout(rule, weights.spec).arrays.items():
        if spec.shape == weights.shape and slot.transposed:
            view = like_param(f"state {key!r}", slot.arrays[key])
        else:
            view = backend.view(slot.arrays[key])
            fits = _long_axes(view.shape) == _long_axes(spec.shape)
            shape = view.shape if fits else spec.shape
            check_like_parameter(slot, f"state {key!r}", view, shape, param.device)
        views.append(view)
        state[key] = Spec(spec.shape, view.dtype)
    if slot.master is None:
        return Member(index, views, state, None)
    return Member(index, [*views, like_param("value", slot.param)], state, param.dtype)


class Roster:
    """Kernels write through raw pointers, so `holds` must be true before each use."""

    def __init__(self, backend: Backend, rule: Rule, slots: list[Slot], grads: Sequence[Array]):
        self.members = [
            _member(backend, rule, index, slot, grad)
            for index, (slot, grad) in enumerate(zip(slots, grads, strict=True))
        ]
        self.slots = list(slots)
        self.params = [slot.param for slot in slots]
        self._backend = backend
        self._rule = without_rate(rule)
        self._state_layouts = {
            spec: state_layout(rule, spec) for spec in {each.views[0].spec for each in self.members}
        }
        masters = [slot.master for slot in slots if slot.master is not None]
        state = itertools.chain.from_iterable(slot.arrays.values() for slot in slots)
        self._kept = [*self.params, *masters, *state]
        # State is ours, so its address stands for its layout. Whoever replaces a state tensor
        # discards the roster.
        self._addresses = backend.addresses(self._kept)
        self._params_alike, self._grads_alike = backend.watch(self.params), backend.watch(grads)
        self._trespass = Trespass(
            [each.views[1] for each in self.members],
            [[each.views[0], *each.views[2:]] for each in self.members],
        )
        self.grad_addresses = backend.addresses(grads)  # as of the latest check
        if (at := self._trespass.find(self.grad_addresses)) is not None:
            raise ValueError(
                f"The gradient of parameter {slots[at].name!r} shares memory with a parameter or "
                "state that the step overwrites. Pass a copy. Nothing was updated."
            )

    def holds(self, rule: Rule, slots: list[Slot], grads: Sequence[Array]) -> bool:
        """Whether these are the same tensors, laid out as before, and `rule` needs no others."""
        if not (
            slots == self.slots and self._params_alike(self.params) and self._grads_alike(grads)
        ):
            return False
        if self._backend.addresses(self._kept) != self._addresses:
            return False
        self.grad_addresses = self._backend.addresses(grads)
        if self._trespass.find(self.grad_addresses) is not None:
            return False
        rule = without_rate(rule)
        if rule != self._rule:
            if any(state_layout(rule, spec) != old for spec, old in self._state_layouts.items()):
                return False
            self._rule = rule
        return True


def likeness(member: Member, level: int) -> object:
    """Return what members must share for one trace to serve both.

    Level 0 is enough for a trace that ignores axes, 1 for one that reads no length, 2 for any.
    """
    param, grad = member.views[:2]
    shapes = [param.shape, *(spec.shape for spec in member.state.values())]
    if level == 2:
        return tuple(shapes)
    if level == 1:
        return tuple(tuple(size == 1 for size in shape) for shape in shapes)
    state = tuple(
        (key, spec.dtype, spec.shape == param.shape, spec.shape == ())
        for key, spec in member.state.items()
    )
    size = min(math.prod(param.shape), 2)
    return param.device, param.dtype, grad.dtype, member.rounded_dtype, size, state
