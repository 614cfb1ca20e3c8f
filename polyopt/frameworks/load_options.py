"""What the user tells us because the files do not."""

import ast
import contextlib
import functools
import json
import operator
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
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

from polyopt.advice import Caller
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.patterns import matches, select
from polyopt.checkpoint.weights import Weight, spellings
from polyopt.errors import CheckpointError, listing
from polyopt.formats.mapped_files import check_regular
from polyopt.formats.refusals import blaming, needing_memory
from polyopt.formats.schema import FieldError, validated
from polyopt.frameworks.group_schedules import parse
from polyopt.frameworks.report_file import Report
from polyopt.model.dialect import NativeClass
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN
from polyopt.schedules import Schedule, from_record

StrPath = str | os.PathLike[str]


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `polyopt.load`, whose docstring describes them."""

    optimizer: str
    set: Mapping[str, Any]
    group: Mapping[str, Mapping[str, Any]]
    step: int
    schedule: Schedule | str
    steps_per_epoch: int
    layer: Mapping[str, str]
    names: Sequence[str] | Mapping[str, str] | StrPath
    order: Sequence[str] | StrPath
    ignore: str | Sequence[str]
    members: Mapping[int, str]
    frozen: str
    sparse_gradients: str
    model_key: str
    optimizer_key: str
    drop_optimizer: bool
    mixed_steps: bool
    rules: Iterable[type[Rule]]


def after_load(options: Collection[str]) -> Caller:
    """Describe a function that takes a checkpoint and these keywords, for its advice."""
    return Caller(False, options, dict.fromkeys(LoadOptions.__annotations__, "polyopt.load"))


_OBJECTS = (Callable, os.PathLike, Schedule)  # what an argument can be besides plain data
_OF_THE_MODEL = {"layer", "model_key", "drop_optimizer", "rules"}
# Each framework says which of these have a meaning for its files.
_PARTICULAR = {"group", "names", "order", "members", "model_key", "optimizer_key"}


def _check_argument(name: str, value: Any, annotation: Any) -> None:
    is_list = isinstance(value, Collection) and not isinstance(value, str | bytes)
    if name == "rules":
        if not (is_list and all(isinstance(x, type) and issubclass(x, Rule) for x in value)):
            raise FieldError(f"rules must be a list of rule classes, not {reprlib.repr(value)}")
        return
    types = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    objects = {x: cls for x in types if (cls := get_origin(x) or x) in _OBJECTS}
    if isinstance(value, Mapping) and any(get_origin(x) is Mapping for x in types):
        is_list = False  # Elsewhere a dictionary stands for its keys, as in `order=state_dict`.
    # A flag is true or false, whatever its type.
    if annotation is not bool and not isinstance(value, tuple(objects.values())):
        plain = functools.reduce(operator.or_, [each for each in types if each not in objects])
        validated(plain, list(value) if is_list else value, name)


def checked_types(given: Mapping[str, Any], annotated: Any) -> Any:
    """Return the arguments that are not None, or raise before a file is blamed for a wrong one.

    Args:
        given: The keyword arguments of a public function.
        annotated: A `TypedDict` with their types.
    """
    annotations = get_type_hints(annotated)
    given = {
        k: tuple(x) if isinstance(x, Iterator) else x for k, x in given.items() if x is not None
    }
    for name, value in given.items():
        if name not in annotations:
            raise TypeError(f"Unknown argument {name!r}. Expected {listing(annotations, 20)}.")
        try:
            _check_argument(name, value, annotations[name])
        except FieldError as error:
            raise CheckpointError(f"The argument {error}. Correct it.") from None
    return given


def _read_names(path: Path) -> list[str] | dict[str, str]:
    """Read a name a line, or a list or dictionary of names as JSON or Python prints it."""
    with blaming(path):
        check_regular(path)
        data = path.read_bytes()
    try:
        # This is the decoding of `json.loads`, which takes the UTF-16 that PowerShell writes.
        text = data.decode(json.detect_encoding(data)).strip()
        if text.startswith(("[", "{")):
            try:
                names = json.loads(text)  # Python reads some of JSON's escapes otherwise.
            except json.JSONDecodeError:
                names = ast.literal_eval(text)
        else:
            names = list(filter(None, map(str.strip, text.splitlines())))
    except (RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{str(path)!r} must be Unicode text with a name a line, or JSON ({error!r})."
        ) from None
    with contextlib.suppress(FieldError):
        if names and not isinstance(names, set):  # A set has lost their order.
            return cast(list[str] | dict[str, str], validated(list[str] | dict[str, str], names))
    raise CheckpointError(f"{str(path)!r} is no list of names. Write one on each line.")


def prepared(given: Mapping[str, Any]) -> LoadOptions:
    """Check the options of `load`, parse the schedule, and read those that name a file."""
    options = checked_types(given, LoadOptions)
    for name in options.keys() & {"names", "order"}:
        value = options[name]
        value = _read_names(Path(value)) if isinstance(value, str | os.PathLike) else value
        options[name] = value if isinstance(value, Mapping) and name == "names" else list(value)
    if type(step := options.get("step", 0)) is not int or not 0 <= step < 2**31:
        raise CheckpointError(f"--step takes a count of steps, not {step!r}.")
    check_count("--steps-per-epoch", options.get("steps_per_epoch"))
    if isinstance(options.get("schedule"), str):
        options["schedule"] = parse(options["schedule"])
    return cast(LoadOptions, options)


def check_count(option: str, value: int | None) -> None:
    if value is not None and (type(value) is not int or not 0 < value < 2**31):
        raise CheckpointError(f"{option} takes a positive whole number, not {value!r}.")


def check_apply(load_options: LoadOptions, framework: str, meaningful: Collection[str]) -> None:
    """Raise for a hint that would be passed over."""
    idle, where = load_options.keys() & _PARTICULAR - set(meaningful), f"for files of {framework}"
    if not idle and load_options.get("drop_optimizer"):
        idle, where = load_options.keys() - _OF_THE_MODEL, "beside --drop-optimizer"
    if not idle and "names" in load_options:
        idle, where = load_options.keys() & {"order", "members"}, "beside --names"
        if isinstance(load_options["names"], Mapping) == ("order" in meaningful):
            raise CheckpointError(
                "--names takes a list where state is stored by index, and otherwise a mapping "
                "from the model's keys to the generated names."
            )
    if idle:
        options = ", ".join(sorted(f"--{name.replace('_', '-')}" for name in idle))
        raise CheckpointError(f"{options} has no meaning {where}. Leave it out.")


@dataclass
class ReadContext:
    """What a reader is told besides a state dict, and where it tells the user in return."""

    options: LoadOptions
    findings: Findings
    stated: NativeClass | None = None  # the class that the options name
    report: Report | None = None  # of the conversion that wrote the files
    remark: str = ""  # what a reader could not find out, which may be why the files do not fit

    @property
    def classes(self) -> tuple[type[Rule], ...]:
        return (*self.options.get("rules", ()), *BUILT_IN)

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
    def reported_parameters(self) -> list[frozenset[str]]:
        groups = self.report["target"].get("groups", ()) if self.report else ()
        return [frozenset(group["parameters"]) for group in groups]

    def frozen(self, weights: Iterable[Weight]) -> set[str]:
        """Return the tensors that --frozen names."""
        pattern = self.options.get("frozen")
        return set(select(pattern, spellings(weights), "--frozen") if pattern else ())

    def reject_unknown(self, what: str, keys: Iterable[Any], otherwise: str = "") -> None:
        """List unknown keys as dropped, or raise unless the user has vouched for them."""
        given, keys = self.options.get("ignore", ()), sorted(set(map(str, keys)))
        patterns = given if isinstance(given, str) else ",".join(given)
        if refused := [key for key in keys if not matches(patterns, key)]:
            raise CheckpointError(
                f"The optimizer has the unknown {what} {listing(refused)}, so its update "
                f"is not known. If that changes nothing, pass --ignore {refused[0]!r}, with * "
                f"for any text.{otherwise}"
            )
        if keys:
            self.findings.dropped.append(f"The unknown {what} {listing(keys, 9)}.")

    def told_schedule(self) -> Schedule | None:
        return cast(Schedule | None, self.options.get("schedule"))


@contextlib.contextmanager
def reading(paths: Iterable[Any]) -> Iterator[None]:
    """Name the files in which a reader found a bad value. A bug of ours passes unchanged."""
    label = listing(map(str, paths))
    try:
        with needing_memory(f"reading {label}"):
            yield
    except FieldError as error:
        raise CheckpointError(f"In {label}, {error}. Correct that, or save it again.") from None
