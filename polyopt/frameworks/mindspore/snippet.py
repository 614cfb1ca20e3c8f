"""The code that goes on with a run in MindSpore."""

from dataclasses import replace
from pathlib import Path

from polyopt.frameworks.constructor import Constructor, constructor_for, leading_group, multiplier
from polyopt.frameworks.run import OptimizerState, StoredGroup
from polyopt.frameworks.snippet import (
    Code,
    Construction,
    call,
    groups_code,
    literal,
    schedule_check,
    schedule_comment,
    wind_forward,
)
from polyopt.rule import with_options
from polyopt.schedules import Plateau


def constructor_of(optimizer: OptimizerState) -> Constructor:
    made = constructor_for(optimizer)
    if optimizer.native is None:
        made.arguments["learning_rate"] = leading_group(optimizer).rule.lr
        for group, settings in zip(optimizer.groups, made.groups, strict=True):
            if "rule" in settings:
                settings["lr"] = None if multiplier(optimizer, group) == 1 else group.rule.lr
    return made


def _buildable(optimizer: OptimizerState) -> OptimizerState:
    """Some of the torch-like classes refuse a learning rate of 0, which `wind_forward` sets."""
    if optimizer.position is None or not (
        optimizer.native and optimizer.native.rate_argument == "lr"
    ):
        return optimizer
    groups = [
        replace(group, rule=with_options(group.rule, {"lr": group.base_lr}))
        for group in optimizer.groups
    ]
    return replace(optimizer, groups=groups)


def schedule_obstacle(optimizer: OptimizerState) -> str | None:
    if any(isinstance(group.schedule, Plateau) for group in optimizer.groups):
        return "MindSpore's optimizers take no plateau schedule"
    return None


def _scheduled(
    optimizer: OptimizerState, constructor: Constructor
) -> tuple[list[str], Constructor]:
    """Give each group that differs from the leading one a schedule cell of its own."""

    def cell(group: StoredGroup) -> Construction:
        arguments = {"rate": group.base_lr, "schedule": group.schedule}
        return Construction("polyopt_mindspore.ScheduledRate", arguments)

    leading = cell(leading_group(optimizer))
    groups = [
        settings | {"lr": cell(group)} if cell(group) != leading else settings
        for group, settings in zip(optimizer.groups, constructor.groups, strict=True)
    ]
    lines = ["import polyopt_mindspore", f"scheduler = {literal(leading)}"]
    arguments = constructor.arguments | {"learning_rate": Code("scheduler")}
    return lines, Constructor(constructor.constructor, groups, arguments)


def _optimizer(optimizer: OptimizerState, constructor: Constructor) -> list[str]:
    lines, arguments = [], dict(constructor.arguments)
    takes_schedule = arguments.get("learning_rate") is not None and not optimizer.schedules
    if optimizer.position is not None and takes_schedule:
        shares = {
            at: multiplier(optimizer, x)
            for at, x in enumerate(optimizer.groups)
            if constructor.groups[at].get("lr") is not None
        }
        forms = "a list of learning rates" + ("" if shares else " or a schedule cell")
        index = max(optimizer.steps) if optimizer.native else optimizer.position
        lines += [
            schedule_comment(optimizer),
            f"# MindSpore takes a new learning rate at every step. The next is number {index}.",
            f"scheduler = None  # Put it here, whole: {forms}.",
            "if scheduler is not None:",
            f"    rate = scheduler(mindspore.Tensor({index})) if callable(scheduler) else "
            f"scheduler[{index}]",
            schedule_check(optimizer, "float(rate)"),
        ]
        lines += [
            f"    groups[{at}]['lr'] = [{share!r} * rate for rate in scheduler]"
            for at, share in shares.items()
        ]
        rate = literal(arguments["learning_rate"])
        arguments["learning_rate"] = Code(f"{rate} if scheduler is None else scheduler")
    if "lr" not in arguments:  # as in the torch-like classes, which keep the groups' order
        lines += [
            "trained = {id(param) for group in groups for param in group['params']}",
            "order = [param for param in model.get_parameters() if id(param) in trained]",
            "groups.append({'order_params': order})",
        ]
    lines += [f"optimizer = {call(constructor.constructor, arguments, 'groups')}"]
    if optimizer.position is not None and "lr" in arguments:
        assign, built = "    group['lr'].set_data(mindspore.Tensor(rate))", None
        if optimizer.schedules:
            given = {"optimizer": Code("optimizer"), "lr_lambda": optimizer.schedules}
            built = Construction("mindspore.experimental.optim.lr_scheduler.LambdaLR", given)
        lines += wind_forward(optimizer, assign, built)
    return lines


def resume_code(optimizer: OptimizerState | None, weights: Path, state: Path) -> list[str]:
    lines = [
        "import mindspore",
        f"weights = mindspore.load_checkpoint({literal(str(weights))}, crc_check=True)",
        "missing, _ = mindspore.load_param_into_net(model, weights, strict_load=True)",
        "assert not missing, missing",
        "params = model.parameters_dict()",
    ]
    if optimizer is None:
        return lines
    made = constructor_of(_buildable(optimizer))
    if "lr" in made.arguments:
        lines.append(f"import {made.constructor.rpartition('.')[0]}")
    if optimizer.schedules and made.arguments.get("learning_rate") is not None:
        more, made = _scheduled(optimizer, made)
        lines += more
    return [
        *lines,
        *groups_code(optimizer, made, state.parent),
        *_optimizer(optimizer, made),
        f"state = mindspore.load_checkpoint({literal(str(state))}, crc_check=True)",
        "missing, unused = mindspore.load_param_into_net(optimizer, state, strict_load=True)",
        "missing = [key for key in missing if not key.startswith(('learning_rate', 'Parameter$'))]",
        "assert not missing + unused, (missing, unused)",
    ]
