"""Say which option differs, and how B's class would take A's value."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from polyopt.diff.causes import SIDES, Cause
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.causes import cause
from polyopt.model.arrays import NumpyArray
from polyopt.model.groups import Preprocessing
from polyopt.rule import Rule, differences, with_options


def differing(
    rules: tuple[Rule, Rule], preprocessings: tuple[Preprocessing, ...]
) -> dict[str, Any]:
    """Return both values of each option that differs, the rate aside."""
    one, other = map(asdict, preprocessings)
    return differences(*rules) | {key: (x, other[key]) for key, x in one.items() if x != other[key]}


def _fix(option: str, value: Any, rule: Rule | None, held_by: str, framework: str) -> str:
    native = CLASSES.get(held_by)
    if native is None or rule is None or not hasattr(rule, option):
        return f"In B, make {option} {value!r}."
    try:
        wanted = native.dialect.from_rule(with_options(rule, {option: value}))
    except ValueError:
        wanted = None
    present = native.dialect.nearest_arguments(rule)
    if arguments := [f"{k}={x!r}" for k, x in (wanted or {}).items() if x != present.get(k)]:
        return f"Give B's {native} {', '.join(arguments)}."
    return (
        f"B's {native} has no argument for this. Use polyopt_{framework}.Optimizer with "
        f"polyopt.{rule.name}({option}={value!r}, ...)."
    )


def option_cause(
    option: str, values: tuple[Any, Any], step: int, rule: Rule | None, held_by: str, framework: str
) -> Cause:
    """`rule`, `held_by` and `framework` are B's."""
    words = cause(option, dict(zip(SIDES, values, strict=True)))
    fix = _fix(option, values[0], rule, held_by, framework)
    if option == "rule":
        fix = (
            f"Use A's algorithm in B, as polyopt_{framework}.Optimizer does with "
            f"polyopt.{values[0]}."
        )
    return Cause(option, step, "update", f"{words[0].upper()}{words[1:]}.", fix)


def name_undecayed(found: Cause, axes: Mapping[str, int], decays_alike: bool) -> None:
    """Say so if only vectors differ in their decay. `decays_alike` is true of some other tensor."""
    if found.kind == "weight_decay" and decays_alike and all(axes[x] < 2 for x in found.tensors):
        found.cause = found.cause.replace("The weight decay", "The decay of biases and norms")
        found.fix = f"For a group of these tensors alone: {found.fix}"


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
