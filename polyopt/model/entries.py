"""The kinds of entry in a native state dict."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from polyopt.model.arrays import Shape

# A shape, or "param" for the parameter's own.
EntryShape: TypeAlias = Shape | Literal["param"]


@dataclass(frozen=True)
class Stored:
    """An array of the rule's state. It is absent when the rule keeps no such array."""

    key: str
    state: str
    drop_axis: int | None = None  # the native array lacks this axis of length 1
    placeholder: EntryShape | None = None  # ... unless the class then keeps zeros of this shape
    optional: bool = False  # some arguments of the class leave it out


@dataclass(frozen=True)
class Stacked:
    """State arrays `prefix0`, `prefix1` and so on, joined along a new first axis."""

    key: str
    prefix: str


@dataclass(frozen=True, kw_only=True)
class _Number:
    """An entry filled with one number. A dtype of None follows the parameter; "int" is Python's."""

    shape: EntryShape = ()
    dtype: str | None = "float32"
    shared: bool = False  # one for the whole optimizer


@dataclass(frozen=True)
class Scalar(_Number):
    """A Python float of the rule's state."""

    key: str
    state: str


@dataclass(frozen=True)
class Count(_Number):
    """The number of steps taken, plus `offset`."""

    key: str
    offset: int = 0

    def value(self, rule: Any, step: int) -> float:
        return step + self.offset


@dataclass(frozen=True)
class Power(_Number):
    """A base raised to the number of steps plus `offset`. It tells the step until it underflows."""

    key: str
    base: Callable[[Any], float]
    offset: int = 0

    def stored_base(self, rule: Any, dtype: str) -> float:
        """Native kernels multiply by the base as their own type holds it."""
        return self.base(rule) if dtype == "float64" else float(np.float32(self.base(rule)))

    def value(self, rule: Any, step: int, dtype: str) -> float:
        return math.pow(self.stored_base(rule, dtype), step + self.offset)


@dataclass(frozen=True)
class Derived(_Number):
    """Any other function of the rule and the step. It is written, and never read."""

    key: str
    value: Callable[[Any, int], float]


@dataclass(frozen=True)
class FirstStepFlag(_Number):
    """1 until the momentum buffer has been started, then 0."""

    key: str

    def value(self, rule: Any, step: int) -> float:
        return float(not (step and rule.momentum))


Entry: TypeAlias = Stored | Stacked | Scalar | Count | Power | Derived | FirstStepFlag
Number: TypeAlias = Scalar | Count | Power | Derived | FirstStepFlag


def beta1(rule: Any) -> float:
    return float(rule.betas[0])


def beta2(rule: Any) -> float:
    return float(rule.betas[1])


def is_shared(entry: Entry) -> bool:
    """Whether an optimizer has one such entry for all its parameters."""
    return isinstance(entry, _Number) and entry.shared
