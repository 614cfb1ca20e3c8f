"""What a checkpoint holds."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_type_hints

from polyopt.checkpoint import file
from polyopt.checkpoint.findings import Omission
from polyopt.checkpoint.probe import Probe
from polyopt.model.arrays import NumpyArray
from polyopt.model.groups import SavedGroup
from polyopt.model.state import ParamState
from polyopt.options import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    UnfitError,
    conform,
    describe,
)

T = TypeVar("T")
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
class Fusion:
    """Several layers in one matrix. Each of its `blocks` has an equal share of each one's rows."""

    sizes: tuple[PositiveCount, ...]
    blocks: PositiveCount = 1


@dataclass(frozen=True)
class TensorInfo:
    """How a model uses a tensor. `aliases` are its other names, if it is tied."""

    role: Role
    layer: Layer
    aliases: tuple[str, ...] = ()
    fusion: Fusion | None = None


@dataclass(frozen=True)
class Scaler:
    """A dynamic loss scale. It grows after `interval` good steps, of which `good` are done."""

    scale: Positive
    growth: Positive | None = None
    backoff: Positive | None = None
    interval: Count | None = None
    good: Count | None = None


@dataclass(frozen=True)
class Training:
    """What the loop around the optimizer knew. `epoch` is as that loop counted it."""

    trainer: str | None = None
    step: Count | None = None
    epoch: NonNegative | None = None
    total_steps: Count | None = None
    steps_per_epoch: PositiveCount | None = None
    batch_size: PositiveCount | None = None  # on each device
    accumulation: PositiveCount | None = None
    seed: int | None = None
    log_every: PositiveCount | None = None
    evaluate_every: PositiveCount | None = None
    save_every: PositiveCount | None = None
    precision: Literal["float16", "bfloat16"] | None = None
    average_decay: Fraction | None = None
    average_count: Count | None = None


@dataclass(frozen=True)
class Lora:
    """The weights are adapters for the model at `base`, which the checkpoint does not hold."""

    rank: PositiveCount
    alpha: Positive
    dropout: Fraction = 0.0
    rank_stabilized: bool = False
    base: str | None = None


@dataclass(repr=False)
class Checkpoint:
    """Weights, buffers and optimizer state as NumPy arrays, with torch's names and layouts.

    An adapter's `export` or `polyopt.load` makes one, and an adapter's `resume` or `restore`
    takes it. `weights` includes the buffers. `schedule_position` is None without a schedule.
    `average` has running averages of some or all weights, and `config` is the model's config.json.
    `omissions` has what later updates depend on, and the checkpoint does not hold.
    """

    framework: str
    weights: dict[str, NumpyArray]
    tensors: dict[str, TensorInfo]
    groups: list[SavedGroup]
    state: dict[str, ParamState]
    schedule_position: int | None
    evaluating: bool
    average: dict[str, NumpyArray] = field(default_factory=dict, kw_only=True)
    scaler: Scaler | None = field(default=None, kw_only=True)
    training: Training = field(default=Training(), kw_only=True)
    config: dict[str, Any] | None = field(default=None, kw_only=True)
    lora: Lora | None = field(default=None, kw_only=True)
    probe: Probe | None = field(default=None, kw_only=True)
    omissions: tuple[Omission, ...] = field(default=(), kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"average": {}} | state)  # Version 0.1.0 pickled no average.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. An existing file is replaced only once that is complete."""
        file.save(self, path)

    def __repr__(self) -> str:
        rules = sorted({group.rule["name"] for group in self.groups})
        step = max((state.step for state in self.state.values()), default=0)
        contents = f"{len(self.weights)} tensors, {rules}, step {step}"
        return f"<Checkpoint from {self.framework!r}: {contents}>"


def checked(cls: type[T], record: Mapping[str, Any]) -> T:
    """Build one of these records from values that a file holds, or raise `ValueError`."""
    values = {}
    for key, hint in get_type_hints(cls, include_extras=True).items():
        try:
            if key in record and hint == Fusion | None and record[key]:
                values[key] = checked(Fusion, record[key])
            elif key in record:
                values[key] = conform(record[key], type(None) if hint == Fusion | None else hint)
        except UnfitError:
            raise ValueError(f"{key!r} must be {describe(hint)}") from None
    return cls(**values)
