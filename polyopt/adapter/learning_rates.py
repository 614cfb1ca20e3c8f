"""The rates of a saved run, and what a live optimizer and its schedule make of them."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from polyopt.errors import CheckpointError, MigrationWarning
from polyopt.schedules import Schedule


class LearningRate(NamedTuple):
    """A learning rate before its schedule, and now."""

    base: float
    current: float
    schedule: Schedule | None = None


def warn(message: str) -> None:
    warnings.warn(message, MigrationWarning, stacklevel=4)


def check_schedule(
    saved: Iterable[LearningRate | None], found: Iterable[float], position: int | None
) -> None:
    """Warn if a schedule, moved to the saved position, does not give the saved rates."""
    for rate, now in zip(saved, found, strict=True):
        if rate and not math.isclose(rate.current, now, rel_tol=1e-4, abs_tol=1e-6 * rate.base):
            gap = (
                f"the schedule gives a rate of {now:.6g}, but the saved run had "
                f"{rate.current:.6g}, from a base of {rate.base:.6g}."
            )
            warn(
                f"The checkpoint has no position for a schedule, and {gap} If that run had a "
                "schedule, pass it to `export` as scheduler=."
                if position is None
                else f"At position {position} {gap} Check the schedule."
            )
            return


def warn_unscheduled(position: int | None, remedy: str) -> None:
    if position is not None:
        warn(f"The saved run had a schedule, but this rate will stay as it is now. {remedy}")


def one_rate(rates: Iterable[float], what: str) -> float | None:
    """Return the value of a setting that several saved rates must share."""
    first = next(iter(rates := list(rates)), None)
    for other in rates:
        if first is not None and not math.isclose(first, other, rel_tol=1e-9):
            raise CheckpointError(
                f"The saved run has the rates {first:.6g} and {other:.6g} where {what} has only "
                "one. Give the optimizer the saved run's groups, or let `resume` build it."
            )
    return first


def rate_ratios(
    rates: Sequence[LearningRate], scheduled: float | None
) -> tuple[LearningRate, list[float]]:
    """Return the group rate that the optimizer's own stands for, and each one's ratio to it.

    `scheduled` is what the optimizer's schedule gives now, if it has one.
    """
    usable = [rate for rate in rates if (rate.current if scheduled is None else rate.base)]
    if not usable:
        return rates[0], [1.0] * len(rates)
    if scheduled is None:
        return usable[0], [rate.current / usable[0].current for rate in rates]
    leader = min(usable, key=lambda rate: abs(rate.current - scheduled))
    return leader, [rate.base / leader.base for rate in rates]
