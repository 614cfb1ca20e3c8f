"""The forms that a learning rate takes in MindSpore: a parameter, a list, or a cell."""

from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from polyopt.adapter import Array, intended, sampled
from polyopt.frameworks.mindspore.schedulers import recognize
from polyopt.schedules import Constant, Plateau, Schedule
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND


class Setting:
    """A number that MindSpore holds in float32, as a constant or as a schedule."""

    def __init__(self, source: Any) -> None:
        wrapped = isinstance(source, private.RATE_WRAPPERS)
        self.source: Any = source.learning_rate if wrapped else source
        self._exact: float | None = None

    @property
    def is_scheduled(self) -> bool:
        return isinstance(self.source, nn.Cell) or bool(getattr(self.source, "ndim", 0))

    def at(self, position: int) -> float:
        """Return the value for the step that follows `position` completed ones."""
        source = self.source
        if isinstance(source, int | float):
            return float(source)
        if isinstance(source, ScheduledRate):
            return source.rate * source.schedule(position)
        if isinstance(source, nn.Cell):
            source = source(Tensor([position], mindspore.int32))
            return intended(BACKEND.borrow(source))
        value = BACKEND.borrow(source)
        if value.ndim and position >= len(value):
            raise ValueError(
                f"The list of learning rates has {len(value)} entries, and step {position + 1} "
                "needs another. Pass a longer list."
            )
        if value.ndim:
            return intended(value[position])
        unchanged = self._exact is not None and np.float32(self._exact) == value
        return self._exact if unchanged and self._exact is not None else intended(value)

    def now(self, position: int) -> float:
        """Like `at`, but a list that has just run out gives its last entry."""
        size = self.source.shape[0] if getattr(self.source, "ndim", 0) else position + 1
        return self.at(min(position, size - 1))

    def base(self, position: int) -> float:
        """Return the rate before the schedule. A list does not say, so its peak stands in."""
        if getattr(self.source, "ndim", 0):
            return intended(BACKEND.borrow(self.source).max())
        schedule, ratio = (
            (self.source.schedule, self.source.ratio)
            if isinstance(self.source, Scaled)
            else (self.source, 1.0)
        )
        for name in ("rate", "learning_rate", "max_lr", "start_learning_rate"):
            if isinstance(value := getattr(schedule, name, None), float):
                return value * ratio
        return self.at(position)

    def schedule(self, position: int) -> Schedule | None:
        """Return the function by which the base rate is multiplied, if it is known."""
        source, base = self.source, self.base(position) if self.is_scheduled else 0.0
        if getattr(source, "ndim", 0):
            return sampled(BACKEND.borrow(source).tolist(), base, 0)
        if isinstance(source, Scaled):
            source, base = source.schedule, base / (source.ratio or 1)
        if isinstance(source, ScheduledRate):
            return source.schedule
        return recognize(source, base) if self.is_scheduled else Constant()

    def assign(self, value: float) -> None:
        """Change a constant. It stays exact here for as long as the parameter agrees."""
        self._exact = value
        if isinstance(self.source, Parameter):
            BACKEND.write(self.source, value)
        else:
            self.source = value


class Scaled(nn.learning_rate_schedule.LearningRateSchedule):  # type: ignore[misc]
    """A schedule times a constant."""

    def __init__(self, schedule: nn.Cell, ratio: float) -> None:
        super().__init__()
        self.schedule = schedule
        self.ratio = ratio

    def construct(self, global_step: Array) -> Array:
        return self.schedule(global_step) * self.ratio


class ScheduledRate(nn.learning_rate_schedule.LearningRateSchedule):  # type: ignore[misc]
    """`rate` times a polyopt schedule that counts steps, for any of MindSpore's `nn` optimizers.

    float32 arithmetic would drift, so it looks the rates up. The last of the first `length` holds
    from there on.
    """

    def __init__(self, rate: float, schedule: Schedule, length: int = 2**22) -> None:
        super().__init__()
        self.rate, self.schedule = float(rate), schedule
        rates = (rate * schedule.factors(np.arange(length))).astype(np.float32)
        self.last = int(np.flatnonzero(rates != rates[-1]).max(initial=-1)) + 1
        self.table = Tensor(rates[: self.last + 1])

    def construct(self, global_step: Array) -> Array:
        return ops.gather(
            self.table, ops.clip_by_value(global_step.astype(mindspore.int32), 0, self.last), 0
        )


class PlateauScheduler:
    """Lowers an optimizer's rates as a `Plateau` says. MindSpore's `nn` has no such schedule."""

    def __init__(self, plateaus: dict[Setting, Plateau]) -> None:
        self.plateaus = plateaus

    def step(self, metric: Any) -> None:
        for setting, plateau in self.plateaus.items():
            self.plateaus[setting], rate = plateau.after(float(metric), setting.at(0))
            setting.assign(rate)
