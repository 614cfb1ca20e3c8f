"""What a checkpoint holds."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from polyopt.dialects.codec import ParameterState
from polyopt.dtypes import NumpyArray
from polyopt.treatment import Treatment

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
    treatment: Treatment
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
        from polyopt.checkpoint.file import save  # That module builds instances of this class.

        save(self, path)

    def __repr__(self) -> str:
        rules = sorted({group.rule["name"] for group in self.groups})
        step = max((state.step for state in self.state.values()), default=0)
        contents = f"{len(self.weights)} tensors, {rules}, step {step}"
        return f"<Checkpoint from {self.framework!r}: {contents}>"
