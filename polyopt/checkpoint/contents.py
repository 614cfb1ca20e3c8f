"""What a checkpoint holds."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from polyopt.checkpoint import file
from polyopt.core.dtypes import NumpyArray, Shape
from polyopt.core.preprocessing import Preprocessing

Role = Literal["parameter", "frozen", "buffer"]
# The kind of layer that a weight belongs to. A Linear's matrix is "linear" when held as (out, in),
# and "in-out" when held the other way round, as GPT-2's is. "plain" is stored alike in every
# framework. A live model's layer of another type is "unknown"; a file leaves most "unstated".
Layer = Literal[
    "linear",
    "in-out",
    "embedding",
    "norm",
    "conv1d",
    "prelu",
    "plain",
    "unknown",
    "unstated",
]


@dataclass
class ParameterState:
    """One parameter's optimizer state, under the rule's own names."""

    step: int
    arrays: dict[str, NumpyArray] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    master: NumpyArray | None = None

    def laid_out(self, shape: Shape, change: Callable[[Any], Any]) -> "ParameterState":
        """Return the state with whatever has its weight's `shape` changed as that weight is."""
        arrays = {key: change(x) if x.shape == shape else x for key, x in self.arrays.items()}
        master = None if self.master is None else change(self.master)
        return ParameterState(self.step, arrays, dict(self.scalars), master)


@dataclass(frozen=True)
class TensorInfo:
    """How a model uses a tensor. `aliases` are its other names, if it is tied."""

    role: Role
    layer: Layer
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Clipping:
    """Gradient clipping. Groups with the same `scope` share one global norm."""

    kind: Literal["value", "norm", "global_norm"]
    limits: tuple[float, ...]
    scope: int

    def describe(self) -> str:
        return f"by {self.kind} to {self.limits}"


@dataclass(frozen=True)
class SavedGroup:
    """Parameters that follow one rule. `rule` is its JSON form, at the current rate."""

    parameters: tuple[str, ...]
    rule: dict[str, Any]
    base_lr: float
    lazy: bool
    treatment: Preprocessing  # under the name that files give it
    clipping: Clipping | None


@dataclass(repr=False)
class Checkpoint:
    """Weights, buffers and optimizer state as NumPy arrays, with torch's names and layouts.

    An adapter's `export` or `polyopt.load` makes one, and an adapter's `resume` or `restore`
    takes it. `weights` includes the buffers. `schedule_position` is None without a schedule.
    """

    framework: str
    weights: dict[str, NumpyArray]
    tensors: dict[str, TensorInfo]
    groups: list[SavedGroup]
    state: dict[str, ParameterState]
    schedule_position: int | None
    evaluating: bool

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file is replaced only once that is complete."""
        file.save(self, path)

    def __repr__(self) -> str:
        rules = sorted({group.rule["name"] for group in self.groups})
        step = max((state.step for state in self.state.values()), default=0)
        contents = f"{len(self.weights)} tensors, {rules}, step {step}"
        return f"<Checkpoint from {self.framework!r}: {contents}>"
