"""The one entry that `Optimizer` adds to a state dict: JSON that records its rules and progress."""

import reprlib
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
from msgspec import UNSET, Struct, UnsetType

from polyopt.checkpoint.description import RuleRecord
from polyopt.errors import CheckpointError
from polyopt.formats.schema import Count, FieldError, Stream, parse_json, to_json, validated
from polyopt.model.layout import without_lr
from polyopt.model.precision import Precision
from polyopt.model.state import ParamState
from polyopt.rule import Rule, differences, from_record, same_algorithm, to_record
from polyopt.rules import BUILT_IN

KEY = "polyopt"
FORMAT_VERSION = 3
TRANSPOSED = "transposed"  # among a parameter's scalars: the rule sees its matrix transposed


class Metadata(NamedTuple):
    """By label: each parameter's rule, as JSON without the learning rate, and its progress.

    That is its state without the arrays: the step, the scalar state and the precision.
    """

    evaluating: bool
    rules: dict[str, Mapping[str, Any]]
    progress: dict[str, ParamState]
    lazy: set[str]  # the labels of those that are updated lazily


class _ParamRow(NamedTuple):
    """Only a parameter that is rounded stochastically has the last two."""

    rule: Count  # an index into `rules`
    step: int
    scalars: dict[str, float]
    precision: Count | None = None  # an index into `precisions`
    stream: Stream | None = None


class _Version(Struct):
    """What the entry of every format has, past or future."""

    format: int


class _Entry(_Version):
    evaluating: bool
    rules: list[RuleRecord]
    parameters: dict[str, _ParamRow]
    precisions: list[Precision] | UnsetType = UNSET
    lazy: list[Count] | UnsetType = UNSET  # indices into `rules`


def write_metadata(
    parameters: Iterable[tuple[str, Rule, ParamState]], evaluating: bool, lazy: Container[str] = ()
) -> str:
    """Return the entry for parameters, each given with its label and its rule.

    `lazy` has the labels of lazy groups, if the state dict has no other place for that. The entry
    has the earliest format that holds all of it.
    """
    rules: dict[tuple[Rule, bool], int] = {}
    precisions: dict[Precision, int] = {}
    rows: dict[str, Any] = {}  # A `_ParamRow` would also write the fields that it leaves out.
    for label, rule, state in parameters:
        scalars = state.scalars | {TRANSPOSED: 1.0} if state.transposed else state.scalars
        number = rules.setdefault((without_lr(rule), label in lazy), len(rules))
        rows[label] = (number, state.step, scalars)
        if state.precision.is_random:
            precision = precisions.setdefault(state.precision, len(precisions))
            rows[label] += (precision, state.stream or None)
    records = [cast(RuleRecord, to_record(rule)) for rule, _ in rules]
    for each in records:
        del each["options"]["lr"]  # Each framework has its own place for the learning rate.
    lazy_rules = [number for (_, is_lazy), number in rules.items() if is_lazy]
    version = FORMAT_VERSION if lazy_rules else 2 if precisions else 1
    entry = _Entry(
        version, evaluating, records, rows, list(precisions) or UNSET, lazy_rules or UNSET
    )
    return to_json(entry, separators=(",", ":"))


def _decode(entry: _Entry) -> Metadata:
    precisions = [] if entry.precisions is UNSET else entry.precisions
    metadata = Metadata(entry.evaluating, {}, {}, set())
    for label, row in entry.parameters.items():
        if row.rule >= len(entry.rules):
            raise FieldError(f"parameters[{label!r}] names a rule that is not listed")
        state = ParamState.saved(row.step, scalars=row.scalars, stream=row.stream)
        if row.precision is not None:
            if row.precision >= len(precisions):
                raise FieldError(f"parameters[{label!r}] names a precision that is not listed")
            state.precision = precisions[row.precision]
        metadata.rules[label], metadata.progress[label] = entry.rules[row.rule], state
        if row.rule in (entry.lazy or ()):
            metadata.lazy.add(label)
    return metadata


def read_metadata(text: Any) -> Metadata:
    """Parse an entry, given as text or as UTF-8 bytes."""
    try:
        if not isinstance(text, str | bytes | bytearray):
            raise FieldError(f"it must be text, not {reprlib.repr(text)}")
        saved = parse_json(text)
        if (version := validated(_Version, saved).format) <= FORMAT_VERSION:
            return _decode(validated(_Entry, saved))
    except FieldError as error:
        raise CheckpointError(
            f"The state dict's {KEY!r} entry is damaged ({error}). Use an earlier checkpoint, or "
            "delete the entry to load the rest unchecked."
        ) from None
    raise CheckpointError(
        f"The state dict's {KEY!r} entry has format version {version}, but this polyopt reads "
        f"versions up to {FORMAT_VERSION}. Upgrade polyopt."
    )


def metadata_in(tree: Mapping[Any, Any]) -> Metadata | None:
    """Return the entry of a flat state dict, which has it as a tensor of bytes."""
    return read_metadata(np.asarray(tree[KEY]).tobytes()) if KEY in tree else None


def recorded_rule(saved: Mapping[str, Any], live: Rule, name: str) -> Rule:
    """Rebuild a recorded rule as the class of `live`, or raise if it is another algorithm."""
    kindred = [cls for cls in (type(live), *BUILT_IN) if same_algorithm(cls, type(live))]
    if saved["name"] not in [cls.name for cls in kindred]:
        raise CheckpointError(
            f"Parameter {name!r} follows {live.name} here, but its saved state is that of "
            f"{saved['name']!r}. Build the optimizer with the rule of the saved run."
        )
    return from_record({**saved, "options": {**saved["options"], "lr": live.lr}}, kindred)


def check_same_rule(saved: Rule, live: Rule, name: str, ignored: Iterable[str] = ()) -> None:
    """Raise unless a parameter would go on with the update of the saved run."""
    for option, (then, now) in differences(saved, live).items():
        if option not in ignored:
            raise CheckpointError(
                f"Parameter {name!r} was trained with {option}={then!r}, but this optimizer has "
                f"{now!r}. Build it like the saved run's (`resume` does that for a checkpoint); "
                "`set` can change options afterwards."
            )
