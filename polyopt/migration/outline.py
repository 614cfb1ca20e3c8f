"""An optimizer in the terms of one framework's files: what is read, and what will be written."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyopt.adapter.storage import NativeLayout, native_layout
from polyopt.arrays import ArrayBackend
from polyopt.checkpoint.formats.arrays import Deferred
from polyopt.dialects import mindspore, paddle, torch
from polyopt.dialects.catalogue import NativeClass
from polyopt.dialects.codec import ParameterState, number
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.entries import Stacked
from polyopt.dtypes import NumpyArray, numpy_dtype
from polyopt.migration.weights import Weight
from polyopt.rule import Rule
from polyopt.slot import Slot
from polyopt.state import Spec, without_rate
from polyopt.treatment import UNTREATED, Treatment

# For a rule that no native class follows: the entry that counts, and what ends a key.
_OWN_NAMING = {
    "torch": (torch.STEP, ""),
    "paddle": (paddle.STEP, ""),
    "mindspore": (mindspore.STEP, "."),
}


@dataclass(eq=False)
class Member:
    """A trained tensor. State of its shape is laid out as it is stored."""

    weight: Weight
    transposed: bool = False  # the rule sees it transposed
    state: ParameterState | None = None

    @property
    def key(self) -> str:
        return self.weight.keys[0]


@dataclass(eq=False)
class Group:
    rule: Rule
    base_lr: float
    members: list[Member]
    dialect: Dialect | None = None  # whose keys the state has
    lazy: bool = False
    treatment: Treatment = UNTREATED


@dataclass(eq=False)
class Outline:
    """`native` is None for the adapter's own `Optimizer`. `tree` is the state dict."""

    framework: str
    native: NativeClass | None
    groups: list[Group]
    position: int | None
    evaluating: bool = False
    drop_in: bool = False  # polyopt's class of that name should stand in for the native one
    tree: dict[Any, Any] = field(default_factory=dict)

    @property
    def members(self) -> list[Member]:
        return [member for group in self.groups for member in group.members]

    @property
    def steps(self) -> set[int]:
        return {member.state.step if member.state else 0 for member in self.members}

    @property
    def has_masters(self) -> bool:
        return any(each.state and each.state.master is not None for each in self.members)

    @property
    def name(self) -> str:
        return str(self.native or f"polyopt_{self.framework}.Optimizer")


def hollow(spec: Spec, value: float = 0) -> NumpyArray:
    """Return an array that takes no memory."""
    return np.broadcast_to(np.asarray(value, numpy_dtype(spec.dtype)), spec.shape)


def as_type(array: Any, dtype: str) -> Any:
    """Convert an array once it is needed."""
    if array.dtype.name == dtype:
        return array
    wanted = numpy_dtype(dtype)
    return Deferred(array.shape, wanted, lambda: np.asarray(array).astype(wanted))


def layout_of(framework: str, group: Group, spec: Spec, transposed: bool = False) -> NativeLayout:
    return _layout(framework, without_rate(group.rule), group.dialect, spec, transposed)


@functools.lru_cache(maxsize=4096)
def _layout(
    framework: str, rule: Rule, dialect: Dialect | None, spec: Spec, transposed: bool
) -> NativeLayout:
    slot = Slot(hollow(spec), "", transposed)
    return native_layout(ArrayBackend(slot.param), slot, rule, dialect, *_OWN_NAMING[framework])


def encode(
    framework: str, group: Group, member: Member, dtype: str | None = None
) -> dict[str, Any]:
    """Return a member's native entries. `dtype` replaces that of the state arrays."""
    state, entries = member.state, {}
    assert state is not None
    for each in layout_of(framework, group, member.weight.spec, member.transposed).fields:
        spec = Spec(each.spec.shape, dtype or each.spec.dtype)
        parts = [state.arrays[source] for source in each.sources]
        if isinstance(each.entry, Stacked):
            stack = functools.partial(np.stack, parts, dtype=numpy_dtype(spec.dtype))
            value: Any = Deferred(spec.shape, numpy_dtype(spec.dtype), stack)
        elif parts:
            value = as_type(parts[0].reshape(spec.shape), spec.dtype)
        else:
            value = number(each, group.rule, state.step, state.scalars)
            value = int(value) if each.spec.dtype == "int" else hollow(each.spec, value)
        entries[each.entry.key] = value
    return entries
