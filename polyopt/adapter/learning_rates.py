"""The learning rates of a saved run, and how a live optimizer and its schedule take them over."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyopt.errors import CheckpointError, MigrationWarning
from polyopt.model.groups import ParamGroup
from polyopt.model.state import ParamState
from polyopt.schedules import Schedule


class LearningRate(NamedTuple):
    """A group's learning rate before its schedule, and now."""

    base: float
    current: float
    schedule: Schedule | None = None

    @classmethod
    def of(cls, group: ParamGroup[Any]) -> "LearningRate":
        return cls(group.base_lr, group.rule.lr, group.schedule)


@dataclass(frozen=True)
class RestorePoint:
    """Where a saved run stood, in the order of a live optimizer's groups."""

    lrs: Sequence[LearningRate | None]  # None for a group that the saved run did not train
    position: int | None  # of the schedule
    steps: Mapping[ParamState, int]  # each live parameter's saved step count
    rounds_to_nearest: bool  # The saved run had half-precision weights without master weights.

    @property
    def schedule(self) -> Schedule | None:
        """The first saved group's schedule."""
        return next((lr.schedule for lr in self.lrs if lr), None)

    def check_lrs(self, found: Iterable[float]) -> None:
        """Warn if a schedule, moved to the saved position, gives other learning rates."""
        for lr, now in zip(self.lrs, found, strict=True):
            if lr is None or math.isclose(lr.current, now, rel_tol=1e-4, abs_tol=1e-6 * lr.base):
                continue
            mismatch = (
                f"the schedule gives a learning rate of {now:.6g}, but the saved run had "
                f"{lr.current:.6g}, from a base of {lr.base:.6g}."
            )
            if self.position is None:
                _warn(
                    f"The checkpoint has no position for a schedule, and {mismatch} If that run "
                    "had a schedule, pass it to `export` as scheduler=."
                )
            else:
                _warn(f"At position {self.position} {mismatch} Check the schedule.")
            return

    def warn_of_lost_schedule(self, remedy: str) -> None:
        """Warn if the saved run had a schedule. Call it for an optimizer that has none."""
        if self.position is not None:
            _warn(
                "The saved run had a schedule, but this learning rate will stay as it is now. "
                f"{remedy}"
            )

    def warn_of_lost_metric(self, class_name: str) -> None:
        """Warn if the saved run had a schedule. Call it when a plateau scheduler replaces it."""
        if self.position is not None:
            _warn(
                f"{class_name} goes on from the saved learning rate, but forgets its best metric."
            )


def _warn(message: str) -> None:
    warnings.warn(message, MigrationWarning, stacklevel=4)


def common_lr(lrs: Iterable[float], holder: str) -> float | None:
    """Return the one value of saved learning rates that `holder`, such as "a group", must take."""
    first = None
    for other in lrs:
        if first is None:
            first = other
        elif not math.isclose(first, other, rel_tol=1e-9):
            raise CheckpointError(
                f"The saved run has the learning rates {first:.6g} and {other:.6g} where {holder} "
                "has only one. Give the optimizer the saved run's groups, or let `resume` build it."
            )
    return first


def lr_ratios(
    lrs: Sequence[LearningRate], scheduled: float | None
) -> tuple[LearningRate, list[float]]:
    """Express the groups' learning rates as multiples of one, which becomes the optimizer's own.

    Args:
        lrs: Each group's learning rate.
        scheduled: What the optimizer's schedule gives now, if it has one.

    Returns:
        The learning rate that the optimizer's own stands for, and each group's ratio to it.
    """
    usable = [lr for lr in lrs if (lr.current if scheduled is None else lr.base)]
    if not usable:
        return lrs[0], [1.0] * len(lrs)
    if scheduled is None:
        return usable[0], [lr.current / usable[0].current for lr in lrs]
    leader = min(usable, key=lambda lr: abs(lr.current - scheduled))
    return leader, [lr.base / leader.base for lr in lrs]
