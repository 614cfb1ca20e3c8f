"""The code that goes on with a run in Paddle."""

from pathlib import Path

from polyopt.frameworks.code import (
    Code,
    call,
    example_call,
    groups_code,
    literal,
    schedule_check,
    schedule_comment,
)
from polyopt.frameworks.outline import Outline
from polyopt.frameworks.paddle.naming import NAME_TABLE
from polyopt.frameworks.paddle.state_dict import SCHEDULER
from polyopt.frameworks.recipe import Recipe, leading_group, multiplier, recipe_for


def recipe(outline: Outline) -> Recipe:
    """A group's rate is a multiple of the optimizer's."""
    constructor, groups, arguments = recipe_for(outline)
    for group, settings in zip(outline.groups, groups, strict=True):
        if settings.pop("lr", None) is not None or "rule" in settings:
            settings["learning_rate"] = multiplier(outline, group)
        if outline.native is None:
            flags = [member.transposed for member in group.members]
            settings["transposed"] = flags if len(set(flags)) > 1 else flags[0]
    if outline.native is None:
        arguments["learning_rate"] = leading_group(outline).rule.lr
    elif outline.has_masters:
        arguments["multi_precision"] = True
    return Recipe(constructor, groups, arguments)


def example(recipe: Recipe) -> str:
    return example_call(recipe, "parameters=", model=Code("model"))


def resume_code(outline: Outline | None, weights: Path, state: Path) -> list[str]:
    lines = [
        "import paddle",
        f"weights = paddle.load({literal(str(weights))}, keep_name_table=True)",
        "params = model.state_dict()",
        "# The optimizer's state is keyed by these names.",
        f"for key, name in weights.pop({NAME_TABLE!r}).items():",
        "    assert params[key].shape == weights[key].shape, key",
        "    params[key].name = name",
        "missing, _ = model.set_state_dict(weights)",
        "assert all('.cell' in f'.{key}' for key in missing), missing  # An RNN lists its weights "
        "twice.",
    ]
    if outline is None:
        return lines
    made = recipe(outline)
    arguments = {"parameters": Code("groups")} | made.arguments
    lines += [
        *groups_code(outline, made, state.parent),
        f"state = paddle.load({literal(str(state))})",
    ]
    if outline.position is not None:
        lines += [
            schedule_comment(outline),
            "scheduler = None  # Build it here.",
            f"del state[{SCHEDULER!r}]",
            "if scheduler:",
            f"    for _ in range({outline.position}):",
            "        scheduler.step()",
            schedule_check(outline, "scheduler()"),
            f"    state[{SCHEDULER!r}] = scheduler.state_dict()",
        ]
        arguments["learning_rate"] = Code(f"scheduler or {literal(arguments['learning_rate'])}")
    return [
        *lines,
        "paddle.utils.unique_name.switch()  # Its keys end in _0, as in a new process.",
        f"optimizer = {call(made.constructor, arguments)}",
        "optimizer.set_state_dict(state)",
    ]
