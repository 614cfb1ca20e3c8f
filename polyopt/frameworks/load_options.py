"""What the user tells us because the files do not."""

import ast
import contextlib
import json
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import UnionType
from typing import (
    Any,
    TypedDict,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.patterns import matches, select
from polyopt.checkpoint.weights import Weight, spellings
from polyopt.errors import MALFORMED, CheckpointError, listing
from polyopt.formats.mapping import check_regular
from polyopt.formats.refusals import blaming, needing_memory, unexpected
from polyopt.frameworks.group_schedules import parse
from polyopt.model.dialect import NativeClass
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN
from polyopt.schedules import Schedule, from_record

StrPath = str | os.PathLike[str]


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `polyopt.load`. Each is the command-line option of the same name."""

    optimizer: str  # the class that wrote the state, as "paddle.AdamW"
    set: Mapping[str, Any]  # its arguments, under its own names
    group: Mapping[str, Mapping[str, Any]]  # pattern -> the arguments of those parameters
    step: int  # the number of steps taken
    schedule: Schedule | str  # the schedule's function, where the files do not hold it
    steps_per_epoch: int
    layer: Mapping[str, str]  # pattern -> the kind of layer
    names: Sequence[str] | Mapping[str, str] | StrPath  # by index, or key -> generated name
    order: Sequence[str] | StrPath  # the model's parameter names, as named_parameters() lists them
    ignore: str | Sequence[str]  # patterns of unknown keys that do not change the mathematics
    members: Mapping[int, str]  # the number of a saved group -> the pattern of its names
    frozen: str  # the pattern of tensors that the optimizer does not hold
    model_key: str  # where a dictionary has the weights, as "ema" or "nets.generator"
    optimizer_key: str
    drop_optimizer: bool  # leave the optimizer behind
    mixed_steps: bool  # accept weights and state from different steps
    rules: Iterable[type[Rule]]  # classes of your own rules


_OF_THE_MODEL = {"layer", "model_key", "drop_optimizer", "rules"}
# Each framework says which of these have a meaning for its files.
_PARTICULAR = {"group", "names", "order", "members", "model_key", "optimizer_key"}


def _is_of(value: Any, hint: Any) -> bool:
    """Whether an argument has its annotated type."""
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if origin in (Union, UnionType):
        return any(_is_of(value, each) for each in inner)
    if hint is Any or origin is type:
        return hint is Any or (isinstance(value, type) and issubclass(value, inner[0]))
    if origin is Mapping and isinstance(value, Mapping):
        return all(_is_of(k, inner[0]) and _is_of(x, inner[1]) for k, x in value.items())
    if origin in (Sequence, Collection, Iterable):
        listed = isinstance(value, Collection) and not isinstance(value, str)
        return listed and all(_is_of(each, inner[0]) for each in value)
    return origin is bool or isinstance(value, origin)


def checked_types(given: Mapping[str, Any], annotated: Any) -> Any:
    """Return the arguments that are not None, or raise before a file is blamed for a wrong one."""
    hints = get_type_hints(annotated)
    given = {
        k: tuple(x) if isinstance(x, Iterator) else x for k, x in given.items() if x is not None
    }
    for name, value in given.items():
        if name not in hints:
            raise TypeError(f"Unknown argument {name!r}. Expected {listing(hints, 20)}.")
        if not _is_of(value, hints[name]):
            wanted = re.sub(r"<class '|'>|\b([a-z]\w*\.)+", "", str(hints[name]))
            raise CheckpointError(
                f"The argument {name} must be {wanted}, not {reprlib.repr(value)}. Correct it."
            )
    return given


def _read_names(path: Path) -> Any:
    """Read a name a line, JSON, or a list as Python prints it."""
    with blaming(path):
        check_regular(path)
        data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).strip()  # PowerShell's > writes UTF-16.
        if text.startswith(("[", "{")):
            names = json.loads(text) if '"' in text[:20] else ast.literal_eval(text)
        else:
            names = list(filter(None, map(str.strip, text.splitlines())))
        entries = [*names, *(names.values() if isinstance(names, dict) else ())]
    except (RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{str(path)!r} must be Unicode text with a name a line, or JSON ({error!r})."
        ) from None
    if not entries or isinstance(names, set) or not all(type(each) is str for each in entries):
        raise CheckpointError(f"{str(path)!r} is no list of names. Write one on each line.")
    return names


def prepared(given: Mapping[str, Any]) -> LoadOptions:
    """Check hints, and read those that name a file."""
    hints = checked_types(given, LoadOptions)
    for name in hints.keys() & {"names", "order"}:
        value = hints[name]
        value = _read_names(Path(value)) if isinstance(value, str | os.PathLike) else value
        hints[name] = value if isinstance(value, Mapping) and name == "names" else list(value)
    if type(step := hints.get("step", 0)) is not int or not 0 <= step < 2**31:
        raise CheckpointError(f"--step takes a count of steps, not {step!r}.")
    check_count("--steps-per-epoch", hints.get("steps_per_epoch"))
    if isinstance(hints.get("schedule"), str):
        hints["schedule"] = parse(hints["schedule"])
    return cast(LoadOptions, hints)


def check_count(option: str, value: int | None) -> None:
    if value is not None and (type(value) is not int or not 0 < value < 2**31):
        raise CheckpointError(f"{option} takes a positive whole number, not {value!r}.")


def check_apply(hints: LoadOptions, framework: str, meaningful: Collection[str]) -> None:
    """Raise for a hint that would be passed over."""
    idle, where = hints.keys() & _PARTICULAR - set(meaningful), f"for files of {framework}"
    if not idle and hints.get("drop_optimizer"):
        idle, where = hints.keys() - _OF_THE_MODEL, "beside --drop-optimizer"
    if not idle and "names" in hints:
        idle, where = hints.keys() & {"order", "members"}, "beside --names"
        if isinstance(hints["names"], Mapping) == ("order" in meaningful):
            raise CheckpointError(
                "--names takes a list where state is stored by index, and otherwise a JSON object "
                "from the model's keys to the generated names."
            )
    if idle:
        options = ", ".join(sorted(f"--{name.replace('_', '-')}" for name in idle))
        raise CheckpointError(f"{options} has no meaning {where}. Leave it out.")


@dataclass
class Context:
    """What a reader is told besides a state dict, and where it tells the user in return."""

    hints: LoadOptions
    findings: Findings
    stated: NativeClass | None = None  # the class that the hints name
    report: Any = None  # of the conversion that wrote the files
    remark: str = ""  # what a reader could not find out, which may be why the files do not fit

    @property
    def classes(self) -> tuple[type[Rule], ...]:
        return (*self.hints.get("rules", ()), *BUILT_IN)

    @cached_property
    def listed(self) -> set[str]:
        """The keys of the weights that the report lists."""
        rows = self.report["tensors"] if self.report else ()
        return {key for row in rows for key in (row["destination"], *row.get("aliases", ()))}

    @cached_property
    def reported_schedules(self) -> list[Schedule | None]:
        groups = self.report["target"].get("groups", ()) if self.report else ()
        return [from_record(group.get("schedule")) for group in groups]

    @cached_property
    def reported_members(self) -> list[frozenset[str]]:
        groups = self.report["target"].get("groups", ()) if self.report else ()
        return [frozenset(group["parameters"]) for group in groups]

    def frozen(self, weights: Iterable[Weight]) -> set[str]:
        """Return the tensors that --frozen names."""
        pattern = self.hints.get("frozen")
        return set(select(pattern, spellings(weights), "--frozen") if pattern else ())

    def reject_unknown(self, what: str, keys: Iterable[Any], otherwise: str = "") -> None:
        """List unknown keys as dropped, or raise unless the user has vouched for them."""
        given, keys = self.hints.get("ignore", ()), sorted(set(map(str, keys)))
        patterns = given if isinstance(given, str) else ",".join(given)
        if pending_skip := [key for key in keys if not matches(patterns, key)]:
            raise CheckpointError(
                f"The optimizer has the unknown {what} {listing(pending_skip)}, so its mathematics "
                f"is not known. If that changes nothing, pass --ignore {pending_skip[0]!r}, with * "
                f"for any text.{otherwise}"
            )
        self.findings.dropped += [f"The unknown {what} {listing(keys, 9)}."] if keys else []

    def told_schedule(self) -> Schedule | None:
        return cast(Schedule | None, self.hints.get("schedule"))


@contextlib.contextmanager
def reading(paths: Iterable[Any]) -> Iterator[None]:
    """Files can be sound in their format, and still hold anything in any place."""
    shown = listing(map(str, paths))
    try:
        with needing_memory(f"reading {shown}"):
            yield
    except CheckpointError:
        raise
    except MALFORMED as error:
        raise CheckpointError(f"{shown} {unexpected(error)}") from error
