"""Learning-rate schedules as MindSpore cells."""

import mindspore
import numpy as np
from mindspore import Tensor, nn, ops

from polyopt.adapter import Array
from polyopt.schedules import Schedule


class Scaled(nn.learning_rate_schedule.LearningRateSchedule):  # type: ignore[misc]
    """A schedule times a constant."""

    def __init__(self, schedule: nn.Cell, ratio: float) -> None:
        super().__init__()
        self.schedule = schedule
        self.ratio = ratio

    def construct(self, global_step: Array) -> Array:
        return self.schedule(global_step) * self.ratio


class ScheduledRate(nn.learning_rate_schedule.LearningRateSchedule):  # type: ignore[misc]
    """A polyopt schedule as the `learning_rate` of any optimizer of `mindspore.nn`, or of ours.

    It looks the learning rates up in a table, since float32 arithmetic would drift.

    Args:
        rate: The base learning rate, which the schedule multiplies.
        schedule: A schedule of `polyopt.schedules` that counts steps.
        length: The number of steps in the table. Its last learning rate holds from there on.

    Examples:
        >>> import mindspore, polyopt, polyopt_mindspore
        >>> lr = polyopt_mindspore.ScheduledRate(0.5, polyopt.schedules.Linear(length=10))
        >>> float(lr(mindspore.Tensor(5)))
        0.25
    """

    def __init__(self, rate: float, schedule: Schedule, length: int = 2**22) -> None:
        super().__init__()
        self.rate, self.schedule = float(rate), schedule
        lrs = (rate * schedule.factors(np.arange(length))).astype(np.float32)
        self.last = int(np.flatnonzero(lrs != lrs[-1]).max(initial=-1)) + 1
        self.table = Tensor(lrs[: self.last + 1])

    def construct(self, global_step: Array) -> Array:
        return ops.gather(
            self.table, ops.clip_by_value(global_step.astype(mindspore.int32), 0, self.last), 0
        )
