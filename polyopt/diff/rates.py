"""Say how two runs' learning rates differ."""

from collections.abc import Sequence

import numpy as np

from polyopt.diff.causes import SIDES, Cause
from polyopt.model.arrays import NumpyArray


def _close(one: NumpyArray, other: NumpyArray) -> NumpyArray:
    """A schedule in float32 is only so exact beside its peak. NaN stands for no step."""
    peak = np.nan_to_num([one, other]).max(initial=0)
    return np.asarray(~(np.abs(one - other) > 1e-5 * np.maximum(one, other) + 1e-6 * peak))


def _pattern(rates: NumpyArray) -> tuple[str, str, str]:
    count = rates.shape[1]
    for slow, fast in ((1, 0), (0, 1)):
        own, other, name = rates[slow], rates[fast], SIDES[slow]
        moves = not _close(other[1:], other[:-1]).all()
        if count > 2 and moves and _close(own[1:], other[:-1]).all():
            fix = (
                f"Step {name}'s scheduler once more, or {SIDES[fast]}'s once less, before the "
                "first update."
            )
            return "schedule_shift", f"{name}'s schedule is one step behind {SIDES[fast]}'s.", fix
        fix = "Step both schedulers equally often."
        for every in range(2, count) if moves else ():
            if _close(own, other[np.arange(count) // every]).all() and own.min() < own.max():
                words = (
                    f"{name}'s schedule moves once in {every} steps, as by epoch, and "
                    f"{SIDES[fast]}'s at every step."
                )
                return "schedule_unit", words, fix
        if moves and own.min() == own.max() and _close(own[:1], other[:1]).all():
            words = (
                f"{name}'s rate stays at {own[0]:.6g} while {SIDES[fast]}'s moves. Its schedule "
                "may go by epoch, or never be stepped."
            )
            return "schedule_unit", words, fix
    one, other = rates[:, np.nanargmax(rates[0])]
    if one and other and _close(rates[0] * (other / one), rates[1]).all():
        fix = f"Multiply B's learning rate by {one / other:.6g}."
        return "lr", f"The learning rate differs: {one:.6g} in A, {other:.6g} in B.", fix
    return "schedule", "The schedules differ.", "Give B the schedule of A, as resume does."


def rate_cause(pairs: Sequence[tuple[float, float]]) -> Cause | None:
    """`pairs` has both runs' rates at each step."""
    rates = np.array(pairs).T
    if (agree := _close(rates[0], rates[1])).all():
        return None
    at = int(agree.argmin())
    (kind, words, fix), (one, other) = _pattern(rates), rates[:, at]
    words += f" At step {at + 1} the rates are {one:.6g} and {other:.6g}." * (kind != "lr")
    return Cause(kind, at + 1, "update", words, fix, float(abs(one - other) / max(one, other)))
