"""The one entry that `Optimizer` adds to a state dict: JSON that records its rules and progress."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.checkpoint import ParameterState
from polyopt.errors import MALFORMED, CheckpointError
from polyopt.model.layout import without_lr
from polyopt.model.precision import FULL_PRECISION, Precision, Stream
from polyopt.options import UnfitError, conform
from polyopt.rule import Rule, differences, from_record, same_algorithm, to_record
from polyopt.rules import BUILT_IN

KEY = "polyopt"
FORMAT_VERSION = 2
TRANSPOSED = "transposed"  # among a parameter's scalars: the rule sees its matrix transposed


class Metadata(NamedTuple):
    """Each parameter's rule, as JSON without the rate, its step, scalar state and precision."""

    evaluating: bool
    rules: dict[str, Mapping[str, Any]]
    progress: dict[str, ParameterState]
    precisions: dict[str, Precision]


class Row(NamedTuple):
    """What the entry says of one parameter."""

    label: str
    rule: Rule
    step: int
    scalars: Mapping[str, float]
    precision: Precision = FULL_PRECISION
    stream: int | None = None


def write_metadata(parameters: Iterable[Row], evaluating: bool) -> str:
    """Return the entry. Unless something is rounded stochastically, it has the first format."""
    numbers: dict[Rule, int] = {}
    precisions: dict[Precision, int] = {}
    rows = {}
    for label, rule, step, scalars, precision, stream in parameters:
        rows[label] = [numbers.setdefault(without_lr(rule), len(numbers)), step, scalars]
        if precision.is_random:
            rows[label] += [precisions.setdefault(precision, len(precisions)), stream]
    rules = [to_record(rule) for rule in numbers]
    for each in rules:
        del each["options"]["lr"]  # Each framework has its own place for the rate.
    record = {
        "format": FORMAT_VERSION if precisions else 1,
        "evaluating": evaluating,
        "rules": rules,
        "parameters": rows,
    }
    record |= {"precisions": list(map(asdict, precisions))} if precisions else {}
    return json.dumps(record, separators=(",", ":"))


def read_metadata(text: Any) -> Metadata:
    """Parse an entry, given as text or as UTF-8 bytes."""
    try:
        record = json.loads(text)
        version = conform(record["format"], int)
        if version <= FORMAT_VERSION:
            rules = [
                {"name": rule["name"], "version": rule["version"], "options": dict(rule["options"])}
                for rule in record["rules"]
            ]
            rows = record["parameters"].items()
            progress = {
                label: ParameterState(
                    conform(step, int),
                    scalars={k: float(v) for k, v in scalars.items()},
                    stream=conform(more[1], Stream | None) if more else None,
                )
                for label, (_, step, scalars, *more) in rows
            }
            precisions = [Precision(**each) for each in record.get("precisions", ())]
            return Metadata(
                conform(record["evaluating"], bool),
                {label: rules[row[0]] for label, row in rows},
                progress,
                {label: precisions[row[3]] if row[3:] else FULL_PRECISION for label, row in rows},
            )
    except (*MALFORMED, RecursionError, UnfitError) as error:
        raise CheckpointError(
            f"The state dict's {KEY!r} entry is damaged ({error!r}). Use an earlier checkpoint, or "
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
    """Raise unless a parameter would go on with the mathematics of the saved run."""
    for option, (then, now) in differences(saved, live).items():
        if option not in ignored:
            raise CheckpointError(
                f"Parameter {name!r} was trained with {option}={then!r}, but this optimizer has "
                f"{now!r}. Build it like the saved run's (`resume` does that for a checkpoint); "
                "`set` can change options afterwards."
            )
