"""From what users type to Python values."""

import ast
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from polyopt.errors import CheckpointError
from polyopt.formats.mapping import check_regular
from polyopt.formats.refusals import blaming, is_out_of_memory
from polyopt.frameworks.load_options import LoadOptions
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN

_SOURCE = "What the files do not tell"
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}


def _hint(name: str, metavar: str | None, text: str) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel=_SOURCE, show_default=False)


Files = Annotated[
    list[Path], Argument(metavar="FILE...", help="The files, or the folder, of one run.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="An argument, under the class's own name for it."),
]
Class = Annotated[
    str | None,
    _hint(
        "--optimizer",
        "CLASS",
        "The class that wrote the state, as paddle.AdamW. Its defaults apply where --set is "
        "silent.",
    ),
]
Groups = Annotated[
    list[str] | None,
    _hint(
        "--group",
        "PATTERN:NAME=VALUE,...",
        "Paddle and MindSpore: parameters with settings of their own.",
    ),
]
Step = Annotated[int | None, _hint("--step", "N", "The number of steps taken.")]
ScheduleText = Annotated[
    str | None,
    _hint(
        "--schedule", "SCHEDULE", "Its function, as 'Warmup(length=100, then=Cosine(length=900))'."
    ),
]
StepsPerEpoch = Annotated[
    int | None,
    _hint("--steps-per-epoch", "N", "For a schedule that counts epochs; 1 if it counts steps."),
]
Layers = Annotated[
    list[str] | None,
    _hint("--layer", "PATTERN=KIND", "linear, in-out, embedding, norm, conv1d, prelu or plain."),
]
Names = Annotated[
    Path | None,
    _hint(
        "--names",
        "FILE",
        "torch: the optimizer's parameters by index. Paddle: JSON from keys to generated names.",
    ),
]
Order = Annotated[
    Path | None, _hint("--order", "FILE", "torch: the names as named_parameters() lists them.")
]
Members = Annotated[
    list[str] | None, _hint("--members", "N=PATTERN", "torch: who is in saved group N.")
]
Frozen = Annotated[
    list[str] | None, _hint("--frozen", "PATTERN", "Tensors that the optimizer does not hold.")
]
ModelKey = Annotated[str | None, _hint("--model-key", "KEY", "Which of several models to take.")]
OptimizerKey = Annotated[
    str | None, _hint("--optimizer-key", "KEY", "Which of several optimizers to take.")
]
Ignore = Annotated[
    list[str] | None,
    _hint("--ignore", "PATTERN", "Unknown keys of the optimizer that leave its mathematics alone."),
]
DropOptimizer = Annotated[bool, _hint("--drop-optimizer", None, "Leave the optimizer behind.")]
MixedSteps = Annotated[
    bool, _hint("--mixed-steps", None, "Accept weights and state from different steps.")
]
Rules = Annotated[
    list[str] | None,
    _hint("--rules", "MODULE", "A module or a .py file with rules of your own. It is imported."),
]


def rule_classes(modules: Sequence[str] | None) -> list[type[Rule]]:
    """Import what --rules names. Workers inherit the path, and so find the same classes."""
    found = []
    for given in modules or ():
        file = Path(given).resolve() if given.endswith(".py") else None
        if file:
            with blaming(given):
                check_regular(file)
        sys.path.append(str(file.parent if file else Path.cwd()))
        try:
            module = importlib.import_module(file.stem if file else given)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise CheckpointError(
                f"--rules cannot import {given!r}: {error!r}. Name a module, as my.rules, or a "
                "file."
            ) from None
        if file and Path(getattr(module, "__file__", None) or "").resolve() != file:
            raise CheckpointError(f"--rules {given!r} has another module's name. Rename the file.")
        classes = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, Rule)]
        if not (own := [cls for cls in classes if cls not in (Rule, *BUILT_IN)]):
            raise CheckpointError(f"--rules {given!r} has no subclass of polyopt.Rule of its own.")
        found += own
    return found


def _value(text: str) -> Any:
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return text


def pairs(items: Sequence[str] | None, option: str, separator: str = "=") -> dict[str, str]:
    found = {}
    for item in items or ():
        name, present, value = (part.strip() for part in item.partition(separator))
        if not (name and present) or name in found:
            problem = (
                f"names {name!r} twice"
                if present and name
                else f"needs a {separator!r} in {item!r}"
            )
            raise CheckpointError(f"{option} {problem}. See --help.")
        found[name] = value
    return found


def settings(items: Sequence[str] | None, option: str = "--set") -> dict[str, Any]:
    """Each item may hold several, as in `lr=1e-3,betas=(0.9,0.95)`."""
    parts: list[str] = []
    for item in items or ():
        for at, piece in enumerate(item.split(",")):
            if at and "=" not in piece:
                parts[-1] += f",{piece}"
            else:
                parts.append(piece)
    return {name: _value(text) for name, text in pairs(parts, option).items()}


def hints_from(given: dict[str, Any]) -> LoadOptions:
    """Return the hints among a command's arguments."""
    members = pairs(given["members"], "--members")
    if not all(number.isdecimal() for number in members):
        raise CheckpointError("--members takes a group's number, counted from 0, as in 1='*.bias'.")
    parsed = {
        "set": settings(given["set_"]),
        "group": {
            k: settings([x] if x else [], "--group")
            for k, x in pairs(given["group"], "--group", ":").items()
        },
        "layer": pairs(given["layer"], "--layer"),
        "members": {int(number): pattern for number, pattern in members.items()},
        "rules": rule_classes(given["rules"]),
        "frozen": ",".join(given["frozen"] or ()),
    }
    chosen = {name: (given | parsed).get(name) for name in LoadOptions.__annotations__}
    hints: Any = {
        name: value
        for name, value in chosen.items()
        if value or (name.startswith("step") and value == 0)
    }
    return LoadOptions(**hints)  # type: ignore[typeddict-item]
