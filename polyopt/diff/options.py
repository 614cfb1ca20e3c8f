"""Say which option differs, and how B's class would take A's value."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from polyopt.diff.causes import SIDES, Cause
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.causes import cause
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
