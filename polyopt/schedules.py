"""Learning-rate schedules as frozen values, which a checkpoint stores.

A schedule is called with a position, the number of times that it has been stepped, and returns a
multiple of the base learning rate. So torch's `LambdaLR` and Paddle's `LambdaDecay` take one as it
is. In the formulas, t is the position.
"""

import functools
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, cast, get_args, get_type_hints

import numpy as np

from polyopt.model.arrays import NumpyArray
from polyopt.options import (
    Beta,
    Count,
    Finite,
    Fraction,
    NonNegative,
    Positive,
    PositiveCount,
    Range,
    UnfitError,
    conform,
    describe,
)

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "InverseSqrt",
    "Linear",
    "MultiStep",
    "OneCycle",
    "Plateau",
    "Polynomial",
    "Product",
    "Rescaled",
    "Restarts",
    "Schedule",
    "Sequence",
    "Step",
    "Table",
    "Warmup",
    "WarmupStableDecay",
]


@dataclass(frozen=True, kw_only=True, repr=False)
class Schedule:
    """The base class of all schedules. Call one with a position to get its factor there.

    Args:
        unit: What a position counts: "step", "epoch", or None if that is not known. It is ignored
            for a schedule inside another.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Linear, Warmup
        >>> schedule = Warmup(length=10, then=Linear(length=100))
        >>> schedule(5), schedule(10), schedule(60)
        (0.5, 1.0, 0.5)
    """

    unit: Literal["step", "epoch"] | None = "step"

    def __post_init__(self) -> None:
        for name, annotation in _annotations(cast(Any, type(self))).items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, _conform(value, annotation))
            except UnfitError:
                wanted = (
                    "made of schedules" if Schedule in (annotation, *get_args(annotation)) else None
                )
                raise ValueError(
                    f"{type(self).__name__}: {name} must be {wanted or describe(annotation)}, not "
                    f"{value!r:.80}."
                ) from None

    def __call__(self, position: Any) -> float:
        return float(self.factors(np.array([float(position)]))[0])

    def factors(self, positions: NumpyArray) -> NumpyArray:
        """Evaluate the schedule at many positions at once.

        Args:
            positions: An array of positions.

        Returns:
            The multiples of the base learning rate, in an array of the same shape.
        """
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._at(np.asarray(positions, np.float64)), positions.shape)

    def _at(self, t: NumpyArray) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in changed(self).items())
        return f"{type(self).__name__}({options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_record, (to_record(self),)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """`LambdaLR` saves this. As text, it loads with `weights_only`, and can be recognized."""
        return {"polyopt": json.dumps(to_record(self))}


@functools.cache
def _annotations(cls: type[Schedule]) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def _conform(value: Any, annotation: Any) -> Any:
    if annotation == tuple[Schedule, ...] and isinstance(value, list | tuple):
        return tuple(_conform(each, Schedule) for each in value)
    if annotation is Schedule and (not isinstance(value, Schedule) or isinstance(value, Plateau)):
        raise UnfitError
    return replace(value, unit="step") if annotation is Schedule else conform(value, annotation)


def _half_cosine(progress: Any, start: Any, end: Any) -> Any:
    return end + (start - end) * (1 + np.cos(math.pi * progress)) / 2


@dataclass(frozen=True, kw_only=True, repr=False)
class Constant(Schedule):
    """The same factor at every position.

    Args:
        factor: The multiple of the base learning rate.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Constant
        >>> list(map(Constant(factor=0.5), [0, 100]))
        [0.5, 0.5]
    """

    factor: NonNegative = 1.0

    def _at(self, t: NumpyArray) -> Any:
        return self.factor


@dataclass(frozen=True, kw_only=True, repr=False)
class Linear(Schedule):
    """A straight line, like torch's `LinearLR`.

    Args:
        length: The position at which it reaches `end`, where it then stays.
        start: The factor at position 0.
        end: The last factor.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Linear
        >>> list(map(Linear(length=10), [0, 5, 10, 20]))
        [1.0, 0.5, 0.0, 0.0]
    """

    length: Positive
    start: NonNegative = 1.0
    end: NonNegative = 0.0

    def _at(self, t: NumpyArray) -> Any:
        return self.end + (self.start - self.end) * np.maximum(1 - t / self.length, 0)


@dataclass(frozen=True, kw_only=True, repr=False)
class Polynomial(Schedule):
    """Polynomial decay: end + (start - end) * (1 - t / length)^power.

    Args:
        length: The position at which it reaches `end`, where it then stays.
        power: The polynomial's power.
        start: The factor at position 0.
        end: The last factor.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Polynomial
        >>> list(map(Polynomial(length=10, power=2), [0, 5, 10]))
        [1.0, 0.25, 0.0]
    """

    length: Positive
    power: NonNegative = 1.0
    start: NonNegative = 1.0
    end: NonNegative = 0.0

    def _at(self, t: NumpyArray) -> Any:
        return self.end + (self.start - self.end) * np.maximum(1 - t / self.length, 0) ** self.power


@dataclass(frozen=True, kw_only=True, repr=False)
class Cosine(Schedule):
    """Cosine annealing, like torch's `CosineAnnealingLR`.

    Args:
        length: The position at which it reaches `end`. As in the frameworks, it then rises again.
        start: The factor at position 0.
        end: The lowest factor.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Cosine
        >>> list(map(Cosine(length=10), [0, 5, 10]))
        [1.0, 0.5, 0.0]
    """

    length: Positive
    start: NonNegative = 1.0
    end: NonNegative = 0.0

    def _at(self, t: NumpyArray) -> Any:
        return _half_cosine(t / self.length, self.start, self.end)


@dataclass(frozen=True, kw_only=True, repr=False)
class Restarts(Schedule):
    """Cosine annealing from 1 with warm restarts, like torch's `CosineAnnealingWarmRestarts`.

    Args:
        length: The first cycle lasts `length / cycles` positions.
        cycles: How many cycles fit into `length` if they do not grow.
        growth: Each cycle is this many times as long as the one before.
        end: The factor at the end of each cycle.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Restarts
        >>> list(map(Restarts(length=10), [0, 5, 10, 15]))
        [1.0, 0.5, 1.0, 0.5]
    """

    length: Positive
    cycles: Positive = 1.0
    growth: PositiveCount = 1
    end: NonNegative = 0.0

    def _at(self, t: NumpyArray) -> Any:
        # Whether a restart falls on a position depends on the order of these operations.
        progress = self.cycles * (t / self.length)
        if self.growth > 1:
            grown = progress * (self.growth - 1) + 1
            scale = self.growth ** np.floor(np.log(grown) / math.log(self.growth) + 1e-12)
            return _half_cosine((grown / scale - 1) / (self.growth - 1), 1, self.end)
        return _half_cosine(progress % 1, 1, self.end)


@dataclass(frozen=True, kw_only=True, repr=False)
class Step(Schedule):
    """Decay in stairs of one length, like torch's `StepLR`: gamma^(t // every).

    Args:
        every: The number of positions between two drops.
        gamma: What each drop multiplies the factor by.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Step
        >>> list(map(Step(every=10, gamma=0.5), [9, 10, 20]))
        [1.0, 0.5, 0.25]
    """

    every: PositiveCount
    gamma: NonNegative = 0.1

    def _at(self, t: NumpyArray) -> Any:
        return self.gamma ** (t // self.every)


@dataclass(frozen=True, kw_only=True, repr=False)
class MultiStep(Schedule):
    """Decay at given positions, like torch's `MultiStepLR`.

    Args:
        milestones: The positions at which the factor drops.
        gamma: What each drop multiplies the factor by.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import MultiStep
        >>> list(map(MultiStep(milestones=(10, 15), gamma=0.5), [9, 10, 15]))
        [1.0, 0.5, 0.25]
    """

    milestones: tuple[Count, ...]
    gamma: NonNegative = 0.1

    def _at(self, t: NumpyArray) -> Any:
        return self.gamma ** np.searchsorted(sorted(self.milestones), t, "right")


@dataclass(frozen=True, kw_only=True, repr=False)
class Exponential(Schedule):
    """Exponential decay, like torch's `ExponentialLR`: gamma^t.

    Args:
        gamma: What each position multiplies the factor by.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Exponential
        >>> list(map(Exponential(gamma=0.5), [0, 1, 2]))
        [1.0, 0.5, 0.25]
    """

    gamma: NonNegative

    def _at(self, t: NumpyArray) -> Any:
        return self.gamma**t


@dataclass(frozen=True, kw_only=True, repr=False)
class InverseSqrt(Schedule):
    """Decay by the inverse square root: 1 / sqrt(1 + t / timescale).

    Args:
        timescale: Sets how slowly it falls. After a warm-up, this is usually the warm-up's length.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import InverseSqrt
        >>> list(map(InverseSqrt(timescale=10), [0, 30, 150]))
        [1.0, 0.5, 0.25]
    """

    timescale: Positive

    def _at(self, t: NumpyArray) -> Any:
        return 1 / np.sqrt(1 + t / self.timescale)


@dataclass(frozen=True, kw_only=True, repr=False)
class OneCycle(Schedule):
    """The 1cycle policy, like torch's `OneCycleLR`. It starts from 1.

    Args:
        length: The total number of positions.
        peak: The highest factor.
        end: The last factor.
        rise: The fraction of `length` after which it reaches `peak`.
        curve: The shape of each phase.
        three_phase: Whether it comes back to 1 before it falls to `end`.
        momentum: The bounds between which momentum cycles inversely to the learning rate, or None.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import OneCycle
        >>> list(map(OneCycle(length=100, rise=0.5), [0, 49, 99]))
        [1.0, 25.0, 0.0001]
    """

    length: PositiveCount
    peak: Positive = 25.0
    end: NonNegative = 1e-4
    rise: Fraction = 0.3
    curve: Literal["cosine", "linear"] = "cosine"
    three_phase: bool = False
    momentum: tuple[Beta, Beta] | None = None

    def _at(self, t: NumpyArray) -> Any:
        top = self.rise * self.length - 1
        if self.three_phase:
            ends = np.array([0, top, 2 * top, self.length - 1])
            values = np.array([1, self.peak, 1, self.end])
        else:
            ends = np.array([0, top, self.length - 1])
            values = np.array([1, self.peak, self.end])
        t = np.minimum(t, self.length - 1)
        phase = np.searchsorted(np.maximum.accumulate(ends[1:-1]), t)
        progress = (t - ends[phase]) / (ends[phase + 1] - ends[phase])
        if self.curve == "cosine":
            return _half_cosine(progress, values[phase], values[phase + 1])
        return values[phase] + (values[phase + 1] - values[phase]) * progress


@dataclass(frozen=True, kw_only=True, repr=False)
class WarmupStableDecay(Schedule):
    """A linear warm-up to 1, a constant phase, and a decay.

    Args:
        warmup: The length of the warm-up.
        stable: The length of the constant phase.
        decay: The length of the decay.
        start: The factor at position 0.
        end: The factor after the decay, where it stays.
        curve: The shape of the decay.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import WarmupStableDecay
        >>> list(map(WarmupStableDecay(warmup=10, stable=80, decay=10), [5, 50, 95]))
        [0.5, 1.0, 0.5]
    """

    warmup: Count
    stable: Count
    decay: Count
    start: NonNegative = 0.0
    end: NonNegative = 0.0
    curve: Literal["linear", "cosine", "1-sqrt"] = "linear"

    def _at(self, t: NumpyArray) -> Any:
        past = t - self.warmup - self.stable
        progress = np.where(past < self.decay, np.maximum(past, 0) / max(self.decay, 1), 1)
        fallen = {"linear": progress, "cosine": _half_cosine(progress, 0, 1)}
        falling = self.end + (1 - self.end) * (1 - fallen.get(self.curve, np.sqrt(progress)))
        return np.where(t < self.warmup, self.start + (1 - self.start) * t / self.warmup, falling)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plateau(Schedule):
    """Lowers the learning rate when a metric stops improving, like torch's `ReduceLROnPlateau`.

    Its base is the present learning rate, so calling it always gives 1. Use `after` instead.

    Args:
        mode: Whether the metric should fall ("min") or rise ("max").
        factor: What each reduction multiplies the learning rate by.
        patience: How many values without improvement are allowed before a reduction.
        threshold: The smallest change that counts as an improvement.
        threshold_mode: Whether `threshold` is relative to the best value, or absolute.
        cooldown: How many values after a reduction do not count against `patience`.
        min_lr: The lowest learning rate.
        eps: A smaller reduction than this is not made.
        best: Its state: the best value so far.
        bad: Its state: the number of values since the metric improved.
        cooling: Its state: how much of the cooldown is left.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range.

    Examples:
        >>> from polyopt.schedules import Plateau
        >>> schedule, lr = Plateau(factor=0.5, patience=1), 0.1
        >>> for loss in (1.0, 1.1, 1.2):
        ...     schedule, lr = schedule.after(loss, lr)
        >>> lr
        0.05
    """

    mode: Literal["min", "max"] = "min"
    factor: Beta = 0.1
    patience: Count = 10
    threshold: Finite = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: Count = 0
    min_lr: NonNegative = 0.0
    eps: NonNegative = 1e-8
    best: Finite | None = None
    bad: Count = 0
    cooling: Count = 0

    def _at(self, t: NumpyArray) -> Any:
        return 1.0

    def after(self, metric: float, rate: float) -> tuple["Plateau", float]:
        """Take in another value of the metric.

        Args:
            metric: The new value.
            rate: The present learning rate.

        Returns:
            The schedule with its new state, and the new learning rate.
        """
        sign = 1 if self.mode == "min" else -1
        best = self.best
        margin = self.threshold * ((best or 0) if self.threshold_mode == "rel" else 1)
        better = math.isfinite(metric) and (best is None or sign * metric < sign * best - margin)
        bad = 0 if better or self.cooling else self.bad + 1
        seen = replace(self, best=metric if better else best, cooling=max(self.cooling - 1, 0))
        if bad <= self.patience:
            return replace(seen, bad=bad), rate
        reduced = max(rate * self.factor, self.min_lr)
        new_lr = reduced if rate - reduced > self.eps else rate
        return replace(seen, bad=0, cooling=self.cooldown), new_lr


@dataclass(frozen=True, kw_only=True, repr=False)
class Warmup(Schedule):
    """A linear warm-up to 1, followed by another schedule.

    Args:
        length: The length of the warm-up.
        start: The factor at position 0.
        then: What follows, from its own position 0.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range, or `then` is a `Plateau`.

    Examples:
        >>> from polyopt.schedules import Cosine, Warmup
        >>> list(map(Warmup(length=10, then=Cosine(length=90)), [5, 10, 55]))
        [0.5, 1.0, 0.5]
    """

    length: PositiveCount
    start: NonNegative = 0.0
    then: Schedule = field(default_factory=Constant)

    def _at(self, t: NumpyArray) -> Any:
        rising = self.start + (1 - self.start) * t / self.length
        return np.where(t < self.length, rising, self.then.factors(np.maximum(t - self.length, 0)))


@dataclass(frozen=True, kw_only=True, repr=False)
class Sequence(Schedule):
    """Schedules one after another, like torch's `SequentialLR`.

    Args:
        parts: The schedules. Each begins from its own position 0.
        milestones: The positions at which the second and later parts begin.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range, a part is a `Plateau`, or the milestones do not
            rise or are not one fewer than the parts.

    Examples:
        >>> from polyopt.schedules import Constant, Linear, Sequence
        >>> schedule = Sequence(parts=(Constant(), Linear(length=10)), milestones=(90,))
        >>> list(map(schedule, [50, 95]))
        [1.0, 0.5]
    """

    parts: tuple[Schedule, ...]
    milestones: tuple[Count, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.parts) != len(self.milestones) + 1 or np.any(np.diff(self.milestones) < 0):
            raise ValueError("Sequence: milestones must rise, and be one fewer than the parts.")

    def _at(self, t: NumpyArray) -> Any:
        result, chosen = np.empty(t.shape), np.searchsorted(self.milestones, t, "right")
        for at in np.unique(chosen):
            start = self.milestones[at - 1] if at else 0
            result[chosen == at] = self.parts[at].factors(t[chosen == at] - start)
        return result


@dataclass(frozen=True, kw_only=True, repr=False)
class Product(Schedule):
    """The product of several schedules, like torch's `ChainedScheduler`.

    Args:
        parts: The schedules, all at the same position.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range, or a part is a `Plateau`.

    Examples:
        >>> from polyopt.schedules import Constant, Linear, Product
        >>> list(map(Product(parts=(Constant(factor=0.5), Linear(length=10))), [0, 5]))
        [0.5, 0.25]
    """

    parts: tuple[Schedule, ...]

    def _at(self, t: NumpyArray) -> Any:
        return math.prod(each.factors(t) for each in self.parts)


@dataclass(frozen=True, kw_only=True, repr=False)
class Rescaled(Schedule):
    """Another schedule at the position (t * times + shift) // every, as to count epochs in steps.

    Args:
        inner: The schedule.
        every: How many positions make one of `inner`, such as the steps of an epoch.
        times: How many positions of `inner` make one.
        shift: Added before the division. A position below 0 counts as 0.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range, or `inner` is a `Plateau`.

    Examples:
        >>> from polyopt.schedules import Exponential, Rescaled
        >>> list(map(Rescaled(inner=Exponential(gamma=0.5), every=100), [99, 100, 200]))
        [1.0, 0.5, 0.25]
    """

    inner: Schedule
    every: PositiveCount = 1
    times: PositiveCount = 1
    shift: Annotated[int, Range(-(2**62), 2**62)] = 0

    def _at(self, t: NumpyArray) -> Any:
        return self.inner.factors(np.maximum((t * self.times + self.shift) // self.every, 0))


@dataclass(frozen=True, kw_only=True, repr=False)
class Table(Schedule):
    """Any schedule, as a list of its factors.

    Args:
        values: One factor for each position. The last holds for all that follow.
        first: The position of the first value, which also holds for all before it.
        unit: What a position counts: "step", "epoch", or None if that is not known.

    Raises:
        ValueError: An option is out of its range, or `values` is empty.

    Examples:
        >>> from polyopt.schedules import Table
        >>> list(map(Table(values=(1.0, 0.5)), [0, 1, 2]))
        [1.0, 0.5, 0.5]
    """

    values: tuple[NonNegative, ...]
    first: Count = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.values:
            raise ValueError("Table: values must not be empty.")

    @classmethod
    def sample(cls, function: Callable[[int], float], length: int, **options: Any) -> "Table":
        """Turn any function into a schedule that a checkpoint can store.

        Args:
            function: Maps a position to a multiple of the base learning rate.
            length: The positions below this are sampled.
            **options: Other options of `Table`, such as `unit`.

        Returns:
            The table of the function's values.

        Raises:
            ValueError: `length` is below 1, or a value is negative or not finite.

        Examples:
            >>> from polyopt.schedules import Table
            >>> Table.sample(lambda t: 0.5**t, 3)
            Table(values=(1.0, 0.5, 0.25))
        """
        return cls(values=tuple(float(function(at)) for at in range(length)), **options)

    def _at(self, t: NumpyArray) -> Any:
        places = np.clip(t - self.first, 0, len(self.values) - 1).astype(int)
        return self.values[places[0]] if len(t) == 1 else np.take(self.values, places)


CLASSES: dict[str, type[Schedule]] = {cls.__name__: cls for cls in Schedule.__subclasses__()}


def changed(schedule: Schedule) -> dict[str, Any]:
    """Return the options that are not at their defaults, `unit` last."""
    given = [(each, getattr(schedule, each.name)) for each in fields(schedule)]
    return {each.name: value for each, value in given[1:] + given[:1] if value != each.default}


def to_record(value: Any) -> Any:
    """Return the JSON form of a schedule."""
    if isinstance(value, Schedule):
        name = type(value).__name__
        if CLASSES.get(name) is not type(value):
            raise TypeError(f"Only polyopt's own schedules are stored. Sample {name} into a Table.")
        options = {each.name: to_record(getattr(value, each.name)) for each in fields(value)}
        return {"name": name, "options": options}
    return list(map(to_record, value)) if isinstance(value, tuple) else value


def from_record(record: Any) -> Any:
    """Rebuild a schedule from its JSON form."""
    if isinstance(record, Mapping):
        return CLASSES[record["name"]](**{k: from_record(x) for k, x in record["options"].items()})
    return tuple(map(from_record, record)) if isinstance(record, list) else record
