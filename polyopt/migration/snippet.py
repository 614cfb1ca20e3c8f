"""Code to paste, which builds the optimizer and loads the files. Names enter it as literals."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from polyopt.checkpoint.formats.arrays import NAME_TABLE
from polyopt.migration.gathering import REPORT
from polyopt.migration.outline import Outline
from polyopt.migration.recipe import Recipe, leading_group, multiplier, recipe_for
from polyopt.migration.trees import FILES
from polyopt.rule import Rule, options_of, with_options
from polyopt.rules import BUILT_IN

_LONGEST_NAMES = 200  # characters. A longer list is read from the report.


class Code(str):
    """Text that is ours, and is printed as it is."""


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, Rule):
        cls, given = type(value), options_of(value)
        usual = options_of(cls()) if cls in BUILT_IN else {}
        changed = {
            name: x for name, x in given.items() if name == "lr" or usual.get(name, ...) != x
        }
        return call(f"polyopt.{cls.name}" if cls in BUILT_IN else cls.__name__, changed)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        inner = ", ".join(map(literal, value))
        return f"[{inner}]" if isinstance(value, list) else f"({inner}{',' * (len(value) == 1)})"
    return (
        f"float('{value}')"
        if isinstance(value, float) and not math.isfinite(value)
        else ascii(value)
    )


def call(function: str, keywords: dict[str, Any], *first: str) -> str:
    return f"{function}({', '.join([*first, *(f'{k}={literal(v)}' for k, v in keywords.items())])})"


def _groups(recipe: Recipe, folder: Path) -> tuple[list[str], set[str]]:
    lines, imports = [], set()
    sources = [literal(group["params"]) for group in recipe.groups]
    if sum(map(len, sources)) > _LONGEST_NAMES:
        imports.add("json")
        lines += [
            f"with open({literal(str(folder / REPORT))}) as file:",
            "    saved = json.load(file)['target']['groups']",
        ]
        sources = [f"saved[{at}]['parameters']" for at in range(len(sources))]
    rows = [
        f"    {literal(group | {'params': Code(f'[params[name] for name in {source}]')})},"
        for group, source in zip(recipe.groups, sources, strict=True)
    ]
    return [*lines, "groups = [", *rows, "]"], imports


def _schedule_comment(outline: Outline) -> str:
    base = leading_group(outline).base_lr
    return (
        f"# The run had a schedule with the base rate {base:.6g}, at position {outline.position}."
    )


def _schedule_check(outline: Outline, found: str) -> str:
    """Another function, base rate or position would leave the first steps looking right."""
    leader = leading_group(outline)
    slack = 1e-4 * leader.rule.lr + 1e-6 * leader.base_lr
    return (
        f"    assert abs({found} - {leader.rule.lr!r}) <= {slack:.1e}, "
        '"The schedule does not give the saved rate here."'
    )


def _wind_forward(outline: Outline, assign: str) -> list[str]:
    """Return lines for a scheduler that reads, and writes, the rates of `param_groups`."""
    leader = outline.groups.index(leading_group(outline))

    def set_rates(rates: list[float]) -> list[str]:
        return [f"for group, rate in zip(optimizer.param_groups, {literal(rates)}):", assign]

    return [
        _schedule_comment(outline),
        *set_rates([group.base_lr for group in outline.groups]),
        "scheduler = None  # Build it here, for this optimizer.",
        "if scheduler:",
        f"    for _ in range({outline.position}):",
        "        scheduler.step()",
        _schedule_check(outline, f"float(optimizer.param_groups[{leader}]['lr'])"),
        # torch's file restores them.
        *(set_rates([x.rule.lr for x in outline.groups]) if outline.framework != "torch" else ()),
    ]


def _torch(outline: Outline, recipe: Recipe, file: str) -> list[str]:
    lines = [f"optimizer = {call(recipe.constructor, recipe.arguments, 'groups')}"]
    if outline.position is not None:
        lines += _wind_forward(outline, "    group['lr'] = rate")
    return [*lines, f"optimizer.load_state_dict(torch.load({file}))"]


def _paddle(outline: Outline, recipe: Recipe, file: str) -> list[str]:
    lines, arguments = (
        [f"state = paddle.load({file})"],
        {"parameters": Code("groups")} | recipe.arguments,
    )
    if outline.position is not None:
        lines += [
            _schedule_comment(outline),
            "scheduler = None  # Build it here.",
            "del state['LR_Scheduler']",
            "if scheduler:",
        ]
        lines += [f"    for _ in range({outline.position}):", "        scheduler.step()"]
        lines += [_schedule_check(outline, "scheduler()")]
        lines += ["    state['LR_Scheduler'] = scheduler.state_dict()"]
        arguments["learning_rate"] = Code(f"scheduler or {literal(arguments['learning_rate'])}")
    return [
        *lines,
        f"optimizer = {call(recipe.constructor, arguments)}",
        "optimizer.set_state_dict(state)",
    ]


def _mindspore(outline: Outline, recipe: Recipe, file: str) -> list[str]:
    lines, arguments = [], dict(recipe.arguments)
    takes_schedule = arguments.get("learning_rate") is not None
    if outline.position is not None and takes_schedule:
        shares = {
            at: multiplier(outline, x)
            for at, x in enumerate(outline.groups)
            if recipe.groups[at].get("lr") is not None
        }
        forms = "a list of rates" if shares else "a list of rates or a schedule cell"
        index = max(outline.steps) if outline.native else outline.position
        lines += [
            _schedule_comment(outline),
            f"# MindSpore takes a new rate at every step, and the next is number {index}.",
            f"scheduler = None  # Put it here, whole: {forms}.",
            "if scheduler is not None:",
            f"    rate = scheduler(mindspore.Tensor({index})) if callable(scheduler) else "
            f"scheduler[{index}]",
            _schedule_check(outline, "float(rate)"),
        ]
        lines += [
            f"    groups[{at}]['lr'] = [{share!r} * rate for rate in scheduler]"
            for at, share in shares.items()
        ]
        rate = literal(arguments["learning_rate"])
        arguments["learning_rate"] = Code(f"{rate} if scheduler is None else scheduler")
    if "experimental" not in recipe.constructor:
        lines += [
            "trained = {id(param) for group in groups for param in group['params']}",
            "order = [param for param in model.get_parameters() if id(param) in trained]",
            "groups.append({'order_params': order})",
        ]
    lines += [f"optimizer = {call(recipe.constructor, arguments, 'groups')}"]
    if outline.position is not None and "lr" in arguments:
        lines += _wind_forward(outline, "    group['lr'].set_data(mindspore.Tensor(rate))")
    return [
        *lines,
        f"state = mindspore.load_checkpoint({file})",
        "_, unused = mindspore.load_param_into_net(optimizer, state, strict_load=True)",
        "assert not unused, unused",
    ]


def _model(framework: str, file: str) -> list[str]:
    if framework == "torch":
        return [
            f"model.load_state_dict(torch.load({file}))",
            "params = dict(model.named_parameters(remove_duplicate=False))",
        ]
    if framework == "mindspore":
        return [
            f"missing, _ = mindspore.load_param_into_net(model, mindspore.load_checkpoint({file}), "
            "strict_load=True)",
            "assert not missing, missing",
            "params = model.parameters_dict()",
        ]
    return [
        f"weights = paddle.load({file}, keep_name_table=True)",
        "params = model.state_dict()",
        "# The optimizer's state is keyed by these names.",
        f"for key, name in weights.pop({NAME_TABLE!r}).items():",
        "    assert params[key].shape == weights[key].shape, key",
        "    params[key].name = name",
        "missing, _ = model.set_state_dict(weights)",
        "assert all('.cell' in f'.{key}' for key in missing), missing  # An RNN lists its weights "
        "twice.",
    ]


def _ties(outline: Outline) -> list[str]:
    """In a model that lacks a tie, one of the tensors would load, and never be trained."""
    ties = [each.weight.keys for each in outline.members if len(each.weight.names) > 1]
    if not ties:
        return []
    return [
        f"for tied in {literal(ties)}:",
        "    assert len({id(params[name]) for name in tied if name in params}) == 1, tied",
    ]


def _buildable(outline: Outline) -> Outline:
    """Some of MindSpore's torch-like classes refuse a rate of 0, which `_wind_forward` sets."""
    if outline.position is None or "experimental" not in outline.name:
        return outline
    groups = [
        replace(group, rule=with_options(group.rule, {"lr": group.base_lr}))
        for group in outline.groups
    ]
    return replace(outline, groups=groups)


def code_for(framework: str, outline: Outline | None, folder: Path) -> str:
    """Return code that needs `model` and leaves `optimizer`."""
    model_file, optimizer_file = (literal(str(folder / name)) for name in FILES[framework])
    lines, imports = _model(framework, model_file), {framework}
    if outline:
        recipe = recipe_for(_buildable(outline))
        groups, needed = _groups(recipe, folder)
        imports |= (
            needed
            | {recipe.constructor.partition(".")[0]}
            | ({"polyopt"} if "rule" in recipe.arguments else set())
        )
        imports |= (
            {"mindspore.experimental.optim"} if "experimental" in recipe.constructor else set()
        )
        build = {"torch": _torch, "paddle": _paddle, "mindspore": _mindspore}[framework]
        lines += _ties(outline) + groups + build(outline, recipe, optimizer_file)
    return "\n".join([*(f"import {name}" for name in sorted(imports)), "", *lines, ""])


def resuming_code(file: Path) -> str:
    """Return code for our own file, which any adapter takes."""
    return (
        "import polyopt\nimport polyopt_torch as adapter  # or polyopt_paddle, "
        f"polyopt_mindspore\n\noptimizer = adapter.resume(polyopt.load({literal(str(file))}), "
        "model)\n"
    )
