"""The options that several commands share, and their parsers."""

import ast
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from polyopt.errors import CheckpointError
from polyopt.formats.mapped_files import check_regular
from polyopt.formats.refusals import blaming, is_out_of_memory
from polyopt.frameworks.load_options import LoadOptions
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN

_SOURCE_PANEL = "What the files do not record"
_LITERALS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf")}


def _source_option(name: str, metavar: str | None, text: str) -> Any:
    return Option(
        name, metavar=metavar, help=text, rich_help_panel=_SOURCE_PANEL, show_default=False
    )


FilesArgument = Annotated[
    list[Path], Argument(metavar="FILE...", help="The files, or the folder, of one run.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]
SetOption = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="An argument of the optimizer, under its class's own name for it, as epsilon=1e-6.",
    ),
]
OptimizerOption = Annotated[
    str | None,
    _source_option(
        "--optimizer",
        "CLASS",
        "The class that wrote the state, as paddle.AdamW. Its defaults apply to whatever "
        "--set leaves out.",
    ),
]
GroupOption = Annotated[
    list[str] | None,
    _source_option(
        "--group",
        "PATTERN:NAME=VALUE,...",
        "For Paddle and MindSpore, the parameters that had settings of their own. The first "
        "pattern that matches counts. lr is the group's present learning rate, and Paddle's "
        "learning_rate is a multiplier.",
    ),
]
StepOption = Annotated[
    int | None, _source_option("--step", "N", "The number of steps taken, if the files hold none.")
]
ScheduleOption = Annotated[
    str | None,
    _source_option(
        "--schedule",
        "SCHEDULE",
        "The schedule's function, as 'Warmup(length=100, then=Cosine(length=900))'.",
    ),
]
StepsPerEpochOption = Annotated[
    int | None,
    _source_option(
        "--steps-per-epoch",
        "N",
        "The length of an epoch, for a schedule that counts epochs. Pass 1 if it counts steps.",
    ),
]
LayerOption = Annotated[
    list[str] | None,
    _source_option(
        "--layer",
        "PATTERN=KIND",
        "The kind of a source's layer: linear, in-out (GPT-2's Conv1D), embedding, norm, "
        "instance-norm, conv1d, bilinear, prelu, or plain (stored alike in every framework).",
    ),
]
NamesOption = Annotated[
    Path | None,
    _source_option(
        "--names",
        "FILE",
        "For torch, the names of the optimizer's parameters in the order of its indices, one on "
        "each line or as a JSON list. For Paddle, JSON from the model's keys to generated names.",
    ),
]
OrderOption = Annotated[
    Path | None,
    _source_option("--order", "FILE", "For torch, the names as named_parameters() lists them."),
]
MembersOption = Annotated[
    list[str] | None,
    _source_option("--members", "N=PATTERN", "For torch, the parameters of saved group N, from 0."),
]
FrozenOption = Annotated[
    list[str] | None,
    _source_option("--frozen", "PATTERN", "Tensors that the optimizer does not hold."),
]
SparseGradientsOption = Annotated[
    list[str] | None,
    _source_option(
        "--sparse-gradients",
        "PATTERN",
        "The parameters that had sparse gradients under a lazy optimizer, or none.",
    ),
]
ModelKeyOption = Annotated[
    str | None,
    _source_option(
        "--model-key",
        "KEY",
        "The key of the model to take, if there are several. By default, a copy under a key such "
        "as ema is taken for the averaged weights.",
    ),
]
OptimizerKeyOption = Annotated[
    str | None, _source_option("--optimizer-key", "KEY", "The key of the optimizer to take.")
]
IgnoreOption = Annotated[
    list[str] | None,
    _source_option(
        "--ignore", "PATTERN", "Unknown keys of the optimizer that do not affect its update."
    ),
]
DropOptimizerFlag = Annotated[
    bool, _source_option("--drop-optimizer", None, "Move only the weights.")
]
MixedStepsFlag = Annotated[
    bool, _source_option("--mixed-steps", None, "Accept weights and state from different steps.")
]
RulesOption = Annotated[
    list[str] | None,
    _source_option(
        "--rules", "MODULE", "A module or a .py file with rules of your own. It is imported."
    ),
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
        return _LITERALS[text.lower()] if text.lower() in _LITERALS else ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return text


def pairs(items: Sequence[str] | None, option: str, separator: str = "=") -> dict[str, str]:
    found = {}
    for item in items or ():
        name, present, value = (part.strip() for part in item.partition(separator))
        if not (name and present):
            raise CheckpointError(f"{option} needs a {separator!r} in {item!r}. See --help.")
        if name in found:
            raise CheckpointError(f"{option} names {name!r} twice. See --help.")
        found[name] = value
    return found


def settings(items: Sequence[str] | None, option: str = "--set") -> dict[str, Any]:
    """Parse NAME=VALUE pairs. Each item may hold several, as in `lr=1e-3,betas=(0.9,0.95)`."""
    parts: list[str] = []
    for item in items or ():
        for at, piece in enumerate(item.split(",")):
            if at and "=" not in piece:
                parts[-1] += f",{piece}"
            else:
                parts.append(piece)
    return {name: _value(text) for name, text in pairs(parts, option).items()}


def load_options(given: dict[str, Any]) -> LoadOptions:
    """Return the options for `load` among a command's arguments."""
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
        "sparse_gradients": ",".join(given["sparse_gradients"] or ()),
    }
    chosen = {name: (given | parsed).get(name) for name in LoadOptions.__annotations__}
    options: Any = {
        name: value
        for name, value in chosen.items()
        if value or (name.startswith("step") and value == 0)
    }
    return LoadOptions(**options)  # type: ignore[typeddict-item]
