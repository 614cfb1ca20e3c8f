"""The code that goes on with a run in Paddle."""

from pathlib import Path
from typing import Any

from polyopt.frameworks.constructor import Constructor, constructor_for, leading_group, multiplier
from polyopt.frameworks.paddle.layers import NAME_TABLE
from polyopt.frameworks.paddle.schedulers import construction, memory
from polyopt.frameworks.paddle.state_dict import SCHEDULER
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import (
    Code,
    Construction,
    call,
    example_call,
    groups_code,
    literal,
    schedule_check,
    schedule_comment,
    schedule_usage,
)
from polyopt.model.dialect import NativeClass
from polyopt.rule import with_options
from polyopt.schedules import Plateau


def constructor_of(optimizer: OptimizerState) -> Constructor:
    """A group's learning rate is a multiple of the optimizer's."""
    constructor, groups, arguments = constructor_for(optimizer)
    for group, settings in zip(optimizer.groups, groups, strict=True):
        if settings.pop("lr", None) is not None or "rule" in settings:
            settings["learning_rate"] = multiplier(optimizer, group)
        if optimizer.native is None:
            flags = [state.transposed for state in group.parameters]
            settings["transposed"] = flags if len(set(flags)) > 1 else flags[0]
    if optimizer.native is None:
        arguments["learning_rate"] = leading_group(optimizer).rule.lr
    elif optimizer.has_masters:
        arguments["multi_precision"] = True
    return Constructor(constructor, groups, arguments)


def example(constructor: Constructor) -> str:
    return example_call(constructor, "parameters=", model=Code("model"))


def clips(native: NativeClass, optimizer: OptimizerState) -> bool:
    """Paddle clips each group alone. AdamW can exempt tensors from decay within one group."""
    rules = {
        with_options(x, {"weight_decay": 0.0})
        for x in optimizer.rules
        if hasattr(x, "weight_decay")
    }
    decays = {getattr(rule, "weight_decay", 0) for rule in optimizer.rules} - {0}
    in_one = native.dialect.name == "AdamW" and len(rules) == 1 and len(decays) < 2
    return len(optimizer.groups) == 1 or (
        in_one and len({x.base_lr for x in optimizer.groups}) == 1
    )


def _clipped(optimizer: OptimizerState, arguments: dict[str, Any]) -> list[str]:
    """Change the arguments of a native class for one group, and return the lines that they need."""
    arguments["grad_clip"] = Construction(
        "paddle.nn.ClipGradByGlobalNorm", {"clip_norm": optimizer.max_grad_norm}
    )
    arguments["parameters"] = Code("[param for group in groups for param in group['params']]")
    decays = [getattr(rule, "weight_decay", 0) for rule in optimizer.rules]
    if len(set(decays)) == 1:
        return []
    arguments["weight_decay"] = max(decays)
    arguments["apply_decay_param_fun"] = Code("lambda name: name in decayed")
    chosen = [at for at, each in enumerate(decays) if each]
    return [f"decayed = {{param.name for at in {chosen} for param in groups[at]['params']}}"]


def schedule_code(optimizer: OptimizerState) -> list[str]:
    """Return lines that build a known schedule at its position."""
    leader = leading_group(optimizer)
    assert leader.schedule
    lines = [
        schedule_usage(optimizer),
        f"scheduler = {literal(construction(leader.schedule, leader.base_lr))}",
    ]
    if isinstance(leader.schedule, Plateau):
        return lines + [f"scheduler.{k} = {literal(x)}" for k, x in memory(leader.schedule).items()]
    return [*lines, f"scheduler.step({optimizer.position})"]


def resume_code(optimizer: OptimizerState | None, weights: Path, state: Path) -> list[str]:
    lines = [
        "import paddle",
        f"weights = paddle.load({literal(str(weights))}, keep_name_table=True)",
        "params = model.state_dict()",
        "# The optimizer's state is keyed by these names.",
        f"for key, name in weights.pop({NAME_TABLE!r}).items():",
        "    assert params[key].shape == weights[key].shape, key",
        "    params[key].name = name",
        "missing, _ = model.set_state_dict(weights)",
        "# Nothing may be missing, except the second names that Paddle gives an RNN's weights.",
        "assert all('.cell' in f'.{key}' for key in missing), missing",
    ]
    if optimizer is None:
        return lines
    made = constructor_of(optimizer)
    arguments = {"parameters": Code("groups")} | made.arguments
    lines += [
        *groups_code(optimizer, made, state.parent),
        f"state = paddle.load({literal(str(state))})",
    ]
    if optimizer.native and optimizer.max_grad_norm:
        lines += _clipped(optimizer, arguments)
    if optimizer.schedules:
        lines += [*schedule_code(optimizer), f"state[{SCHEDULER!r}] = scheduler.state_dict()"]
        arguments["learning_rate"] = Code("scheduler")
    elif optimizer.position is not None:
        lines += [
            schedule_comment(optimizer),
            "scheduler = None  # Build it here.",
            f"del state[{SCHEDULER!r}]",
            "if scheduler:",
            f"    for _ in range({optimizer.position}):",
            "        scheduler.step()",
            schedule_check(optimizer, "scheduler()"),
            f"    state[{SCHEDULER!r}] = scheduler.state_dict()",
        ]
        arguments["learning_rate"] = Code(f"scheduler or {literal(arguments['learning_rate'])}")
    return [
        *lines,
        "paddle.utils.unique_name.switch()  # Restart Paddle's counter, to match the saved keys.",
        f"optimizer = {call(made.constructor, arguments)}",
        "optimizer.set_state_dict(state)",
    ]
