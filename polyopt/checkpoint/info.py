"""What a checkpoint knows of its tensors, its model and its training loop."""

from dataclasses import dataclass
from typing import Literal

from polyopt.formats.schema import Count, Fraction, NonNegative, Positive, PositiveCount

Role = Literal["parameter", "frozen", "buffer"]
# The kind of layer that a weight belongs to. A Linear's matrix is "linear" when held as (out, in),
# and "in-out" when held the other way round, as GPT-2's is. "plain" is stored alike in every
# framework. A live model's layer of another type is "unknown"; a file leaves most "unstated".
Layer = Literal[
    "linear",
    "in-out",
    "embedding",
    "norm",
    "instance-norm",
    "conv1d",
    "bilinear",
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
    qk_clip: Positive | None = None  # the attention logit above which a head's weights shrink


@dataclass(frozen=True)
class Lora:
    """The weights are adapters for the model at `base`, which the checkpoint does not hold."""

    rank: PositiveCount
    alpha: Positive
    dropout: Fraction = 0.0
    rank_stabilized: bool = False
    base: str | None = None
