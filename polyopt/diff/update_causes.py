"""Describe a difference in an optimizer's options or learning rates, and how to fix it in B."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from polyopt.diff.causes import SIDES, Cause
from polyopt.frameworks.catalogue import CLASSES, cause
from polyopt.model.arrays import NumpyArray
from polyopt.model.groups import Preprocessing
from polyopt.rule import Rule, differences, with_options


def differing_options(
    rules: tuple[Rule, Rule], preprocessings: tuple[Preprocessing, Preprocessing]
) -> dict[str, Any]:
    """Return both values of each option that differs, apart from the learning rate."""
    a, b = map(asdict, preprocessings)
    return differences(*rules) | {key: (a[key], b[key]) for key in a if a[key] != b[key]}


def _option_fix(option: str, value: Any, rule: Rule | None, class_name: str, framework: str) -> str:
    if option == "rule":
        return (
            f"Use A's algorithm in B, as polyopt_{framework}.Optimizer does with polyopt.{value}."
        )
    native = CLASSES.get(class_name)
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
    option: str,
    values: tuple[Any, Any],
    step: int,
    rule: Rule | None,
    class_name: str,
    framework: str,
) -> Cause:
    """Describe an option with different `values` in A and B. The last three arguments are B's."""
    message = cause(option, dict(zip(SIDES, values, strict=True)))
    fix = _option_fix(option, values[0], rule, class_name, framework)
    return Cause(option, step, "update", f"{message[0].upper()}{message[1:]}.", fix)


def specialize_weight_decay(found: Cause, ndims: Mapping[str, int]) -> None:
    """Reword a cause if only the weight decay of vectors differs."""
    if found.kind == "weight_decay" and all(ndims[name] < 2 for name in found.tensors):
        found.cause = found.cause.replace("The weight decay", "The decay of biases and norms")
        found.fix = f"For a group of these tensors alone: {found.fix}"


def _lrs_close(a: NumpyArray, b: NumpyArray) -> NumpyArray:
    """Compare learning rates, allowing for a schedule in float32. NaN stands for no step."""
    peak = np.nan_to_num([a, b]).max(initial=0)
    return np.asarray(~(np.abs(a - b) > 1e-5 * np.maximum(a, b) + 1e-6 * peak))


def _diagnose_lrs(lrs: NumpyArray) -> tuple[str, str, str]:
    """Return the kind of cause, the message and the fix for a row of learning rates per run."""
    count = lrs.shape[1]
    for slow, fast in ((1, 0), (0, 1)):
        own, other, name = lrs[slow], lrs[fast], SIDES[slow]
        if _lrs_close(other[1:], other[:-1]).all():
            continue  # The other's learning rate is constant, so this one cannot lag behind it.
        if count > 2 and _lrs_close(own[1:], other[:-1]).all():
            fix = (
                f"Step {name}'s scheduler once more, or {SIDES[fast]}'s once less, before the "
                "first update."
            )
            return "schedule_shift", f"{name}'s schedule is one step behind {SIDES[fast]}'s.", fix
        fix = "Step both schedulers equally often."
        for every in range(2, count):
            if _lrs_close(own, other[np.arange(count) // every]).all() and own.min() < own.max():
                message = (
                    f"{name}'s schedule moves once in {every} steps, as by epoch, and "
                    f"{SIDES[fast]}'s at every step."
                )
                return "schedule_unit", message, fix
        if own.min() == own.max() and _lrs_close(own[:1], other[:1]).all():
            message = (
                f"{name}'s learning rate stays at {own[0]:.6g} while {SIDES[fast]}'s moves. Its "
                "schedule may go by epoch, or never be stepped."
            )
            return "schedule_unit", message, fix
    a, b = lrs[:, np.nanargmax(lrs[0])]
    if a and b and _lrs_close(lrs[0] * (b / a), lrs[1]).all():
        fix = f"Multiply B's learning rate by {a / b:.6g}."
        return "lr", f"The learning rate differs: {a:.6g} in A, {b:.6g} in B.", fix
    return "schedule", "The schedules differ.", "Give B the schedule of A, as resume does."


def lr_cause(by_step: Sequence[tuple[float, float]]) -> Cause | None:
    """Return a cause if A's and B's learning rates differ at any step."""
    lrs = np.array(by_step).T
    agree = _lrs_close(lrs[0], lrs[1])
    if agree.all():
        return None
    at = int(agree.argmin())
    kind, message, fix = _diagnose_lrs(lrs)
    a, b = lrs[:, at]
    if kind != "lr":
        message += f" At step {at + 1} the learning rates are {a:.6g} and {b:.6g}."
    return Cause(kind, at + 1, "update", message, fix, float(abs(a - b) / max(a, b)))
