"""Code to paste, which builds the optimizer and loads the files. Names enter it as literals."""

import math
import pkgutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from polyopt.frameworks.constructor import Constructor, leading_group
from polyopt.frameworks.report_file import REPORT
from polyopt.frameworks.run import OptimizerState
from polyopt.rule import Rule, options_of
from polyopt.rules import BUILT_IN
from polyopt.schedules import Plateau, Schedule, changed

_LONGEST_NAMES = 200  # characters. A longer list is read from the report.


class Code(str):
    """Text that is ours, and is printed as it is."""


class Construction(NamedTuple):
    """A call, as data: to be printed, or made. A `Code` among its values names a variable."""

    path: str
    arguments: dict[str, Any]


def construct(value: Any, **variables: Any) -> Any:
    """Make the calls that `convert` would print. Named values come from `variables`."""
    if isinstance(value, Construction):
        arguments = {name: construct(x, **variables) for name, x in value.arguments.items()}
        return pkgutil.resolve_name(value.path)(**arguments)
    if isinstance(value, list):
        return [construct(each, **variables) for each in value]
    return variables[value] if isinstance(value, Code) else value


def literal(value: Any) -> str:
    if isinstance(value, Construction):
        return call(*value)
    if isinstance(value, Schedule):
        return call(f"polyopt.schedules.{type(value).__name__}", changed(value))
    if isinstance(value, Code):
        return str(value)
    if isinstance(value, Rule):
        cls, given = type(value), options_of(value)
        usual = options_of(cls()) if cls in BUILT_IN else {}
        own = {name: x for name, x in given.items() if name == "lr" or usual.get(name, ...) != x}
        return call(f"polyopt.{cls.name}" if cls in BUILT_IN else cls.__name__, own)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        inner = ", ".join(map(literal, value))
        if isinstance(value, list):
            return f"[{inner}]"
        return f"({inner},)" if len(value) == 1 else f"({inner})"
    return (
        f"float('{value}')"
        if isinstance(value, float) and not math.isfinite(value)
        else ascii(value)
    )


def call(function: str, keywords: dict[str, Any], *first: str) -> str:
    return f"{function}({', '.join([*first, *(f'{k}={literal(v)}' for k, v in keywords.items())])})"


def schedule_comment(optimizer: OptimizerState) -> str:
    base = leading_group(optimizer).base_lr
    return (
        f"# The run had a schedule with the base learning rate {base:.6g}, at position "
        f"{optimizer.position}."
    )


def schedule_usage(optimizer: OptimizerState) -> str:
    schedule = optimizer.groups[0].schedule
    if schedule and schedule.unit and not isinstance(schedule, Plateau):
        return f"# The run's schedule. Step it after each {schedule.unit}."
    return "# The run's schedule."


def schedule_check(optimizer: OptimizerState, found: str) -> str:
    """With another function, base or position, the first steps would still look right."""
    leader = leading_group(optimizer)
    slack = 1e-4 * leader.rule.lr + 1e-6 * leader.base_lr
    return (
        f"    assert abs({found} - {leader.rule.lr!r}) <= {slack:.1e}, "
        '"The schedule does not give the saved rate here."'
    )


def wind_forward(
    optimizer: OptimizerState, assign: str, built: Construction | None = None
) -> list[str]:
    """Return lines for a scheduler that reads and writes the learning rates of `param_groups`."""
    leader = optimizer.groups.index(leading_group(optimizer))

    def set_lrs(lrs: list[float]) -> list[str]:
        return [f"for group, rate in zip(optimizer.param_groups, {literal(lrs)}):", assign]

    if built:
        lines = [
            schedule_usage(optimizer),
            *set_lrs([group.base_lr for group in optimizer.groups]),
            f"scheduler = {literal(built)}",
        ]
        if optimizer.position:
            lines += [f"for _ in range({optimizer.position}):", "    scheduler.step()"]
        return lines
    return [
        schedule_comment(optimizer),
        *set_lrs([group.base_lr for group in optimizer.groups]),
        "scheduler = None  # Build it here, for this optimizer.",
        "if scheduler:",
        f"    for _ in range({optimizer.position}):",
        "        scheduler.step()",
        schedule_check(optimizer, f"float(optimizer.param_groups[{leader}]['lr'])"),
        *set_lrs([group.rule.lr for group in optimizer.groups]),
    ]


def _ties(optimizer: OptimizerState) -> list[str]:
    """In a model that lacks a tie, one of the tensors would load, and never be trained."""
    ties = [each.param.keys for each in optimizer.param_states if len(each.param.names) > 1]
    if not ties:
        return []
    return [
        f"for tied in {literal(ties)}:",
        "    assert len({id(params[name]) for name in tied if name in params}) == 1, tied",
    ]


def _imports(classes: Iterable[type[Rule]]) -> list[str]:
    """Return the lines for a user's rules. One that cannot be imported must be in scope."""
    own = {(x.__module__, x.__qualname__) for x in classes if x not in BUILT_IN}
    return [
        f"from {module} import {name}"
        for module, name in sorted(own)
        if module != "__main__" and all(map(str.isidentifier, [name, *module.split(".")]))
    ]


def groups_code(optimizer: OptimizerState, constructor: Constructor, folder: Path) -> list[str]:
    """Return lines that need `params`, the model's tensors by key, and leave `groups`."""
    lines = [f"import {constructor.constructor.partition('.')[0]}", *_ties(optimizer)]
    lines += ["import polyopt"] if "rule" in constructor.arguments else []
    lines += _imports(type(group.rule) for group in optimizer.groups)
    sources = [literal(group["params"]) for group in constructor.groups]
    if sum(map(len, sources)) > _LONGEST_NAMES:
        lines += [
            "import json",
            f"with open({literal(str(folder / REPORT))}) as file:",
            "    saved = json.load(file)['target']['groups']",
        ]
        sources = [f"saved[{at}]['parameters']" for at in range(len(sources))]
    rows = [
        f"    {literal(group | {'params': Code(f'[params[name] for name in {source}]')})},"
        for group, source in zip(constructor.groups, sources, strict=True)
    ]
    return [*lines, "groups = [", *rows, "]"]


def script(lines: Sequence[str]) -> str:
    """Join lines, with their imports first."""
    imports = {line for line in lines if line.startswith(("import ", "from "))}
    imports |= {"import polyopt" for line in lines if "polyopt.schedules." in line}
    return "\n".join(
        [
            *sorted(imports, key=lambda x: (x.startswith("from"), x)),
            "",
            *(x for x in lines if x not in imports),
            "",
        ]
    )


def example_call(constructor: Constructor, keyword: str = "", **more: Any) -> str:
    """Return the call for one group, `params`. `more` is for our own `Optimizer`."""
    lazy, keywords = "sparse" in constructor.groups[0], constructor.arguments
    params = "[{'params': params, 'sparse': 'lazy'}]" if lazy else "params"
    keywords = {"rule": keywords["rule"], **more} if "rule" in keywords else keywords
    return call(constructor.constructor, keywords, keyword + params)


_LACKS_SCHEDULE = (
    "# The run had a schedule whose function is not in its files.",
    "# Give it to `resume`: as scheduler= in torch, and else as learning_rate=.",
)


def resuming_code(file: Path, classes: Collection[type[Rule]], lacks_schedule: bool) -> str:
    """Return code for our own file, which any adapter takes. The run has rules of these classes."""
    names = [Code(x.__name__) for x in classes if x not in BUILT_IN]
    loaded = f"polyopt.load({literal(str(file))})"
    lines = [
        "import polyopt",
        "import polyopt_torch as adapter  # or polyopt_paddle, polyopt_mindspore",
        *_imports(classes),
        "",
        *(_LACKS_SCHEDULE if lacks_schedule else ()),
        f"optimizer = {call('adapter.resume', {'rules': names} if names else {}, loaded, 'model')}",
    ]
    return "\n".join(lines) + "\n"
