"""What the user tells us because the files do not, and what we tell the user in return."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from polyopt.checkpoint.contents import Layer
from polyopt.errors import CheckpointError, listing
from polyopt.rule import Rule

STATABLE_LAYERS = tuple(each for each in get_args(Layer) if each not in ("unknown", "unstated"))


class Hints(TypedDict, total=False):
    """The keyword arguments of `polyopt.load`. Each is the command-line option of the same name."""

    optimizer: str  # the class that wrote the state, as "paddle.AdamW"
    set: Mapping[str, Any]  # its arguments, under its own names
    group: Mapping[str, Mapping[str, Any]]  # pattern -> the arguments of those parameters
    step: int  # the number of steps taken
    layer: Mapping[str, str]  # pattern -> the kind of layer
    names: Sequence[str] | Mapping[str, str]  # torch: by index. Paddle: key -> generated name
    order: Sequence[str]  # the model's parameter names, as named_parameters() lists them
    members: Mapping[int, str]  # the number of a saved torch group -> the pattern of its names
    frozen: str  # the pattern of tensors that the optimizer does not hold
    model_key: str  # where a dictionary has the weights, as "ema" or "nets.generator"
    optimizer_key: str
    drop_optimizer: bool  # leave the optimizer behind
    mixed_steps: bool  # accept weights and state from different steps
    rules: Iterable[type[Rule]]  # classes of your own rules


_OF_THE_MODEL = {"layer", "model_key", "drop_optimizer", "rules"}
_MEANINGLESS = {
    "torch": {"group"},  # Its files have their own, and --members says who is in them.
    "paddle": {"order", "members"},
    "mindspore": {"names", "order", "members", "model_key", "optimizer_key"},
}


def check_apply(hints: Hints, framework: str) -> None:
    """Raise for a hint that is malformed, or would be passed over."""
    if type(step := hints.get("step", 0)) is not int or not 0 <= step < 2**31:
        raise CheckpointError(f"--step takes a count of steps, not {step!r}.")
    idle, where = hints.keys() & _MEANINGLESS[framework], f"for files of {framework}"
    if not idle and hints.get("drop_optimizer"):
        idle, where = hints.keys() - _OF_THE_MODEL, "beside --drop-optimizer"
    if not idle and "names" in hints:
        idle, where = hints.keys() & {"order", "members"}, "beside --names"
        if isinstance(hints["names"], Mapping) != (framework == "paddle"):
            raise CheckpointError(
                "--names takes a list for torch, in the order of the indices, and for Paddle a "
                "JSON object from the model's keys to the generated names."
            )
    if idle:
        options = ", ".join(sorted(f"--{name.replace('_', '-')}" for name in idle))
        raise CheckpointError(f"{options} has no meaning {where}. Leave it out.")


@contextlib.contextmanager
def reading(paths: Iterable[Any]) -> Iterator[None]:
    """Files can be sound in their format, and still hold anything in any place."""
    try:
        yield
    except CheckpointError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{listing(map(str, paths))} is not laid out as a checkpoint is ({error!r}). "
            "Use another copy, or save the run again."
        ) from error


def wildcard(pattern: str) -> str:
    """Return a regular expression in which each * is a group."""
    return "(.*)".join(map(re.escape, re.sub(r"\*+", "*", pattern).split("*")))


def select(patterns: str, spellings: Mapping[str, Collection[str]], option: str) -> list[str]:
    """Return the tensors that match. Patterns are separated by commas, and may name a layer."""
    chosen: set[str] = set()
    for pattern in map(str.strip, patterns.split(",")):
        expression = re.compile(rf"{wildcard(pattern)}(\..*)?", re.DOTALL)
        found = {name for name, each in spellings.items() if any(map(expression.fullmatch, each))}
        if not found:
            raise CheckpointError(
                f"The pattern {pattern!r} of {option} matches no tensor. Their names are like "
                f"{listing(spellings, 3)}; * stands for any text."
            )
        chosen |= found
    return [name for name in spellings if name in chosen]


class Setting(NamedTuple):
    """A value that the result depends on, and how we came by it."""

    name: str
    value: Any
    origin: Literal["read", "derived", "assumed", "supplied"]


@dataclass
class Findings:
    """What the report must say besides the tensors."""

    settings: list[Setting] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    synthesized: list[str] = field(default_factory=list)
    inexact: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def follows_metric(scheduler: Mapping[Any, Any], findings: Findings) -> bool:
    """Such a schedule has no position to wind a new one forward to."""
    if found := "num_bad_epochs" in scheduler:
        findings.dropped.append(
            "The plateau schedule's best value and patience. A new one goes on from this rate."
        )
    return found
