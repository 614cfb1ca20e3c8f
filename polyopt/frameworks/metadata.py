"""The one entry that `Optimizer` adds to a state dict: JSON that records its rules and progress."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from polyopt.errors import MALFORMED, CheckpointError
from polyopt.model.layout import without_lr
from polyopt.model.precision import FULL_PRECISION, Precision, Stream
from polyopt.model.state import ParamState
from polyopt.options import UnfitError, conform
from polyopt.rule import Rule, differences, from_record, same_algorithm, to_record
from polyopt.rules import BUILT_IN

KEY = "polyopt"
FORMAT_VERSION = 2
TRANSPOSED = "transposed"  # among a parameter's scalars: the rule sees its matrix transposed


class Metadata(NamedTuple):
    """By label: each parameter's rule, as JSON without the learning rate, and its progress.

    That is its state without the arrays: the step, the scalar state and the precision.
    """

    evaluating: bool
    rules: dict[str, Mapping[str, Any]]
    progress: dict[str, ParamState]


def write_metadata(parameters: Iterable[tuple[str, Rule, ParamState]], evaluating: bool) -> str:
    """Return the entry for parameters, each given with its label and its rule.

    Unless something is rounded stochastically, it has the first format.
    """
    numbers: dict[Rule, int] = {}
    precisions: dict[Precision, int] = {}
    rows = {}
    for label, rule, state in parameters:
        scalars = state.scalars | {TRANSPOSED: 1.0} if state.transposed else state.scalars
        rows[label] = [numbers.setdefault(without_lr(rule), len(numbers)), state.step, scalars]
        if state.precision.is_random:
            number = precisions.setdefault(state.precision, len(precisions))
            rows[label] += [number, state.stream or None]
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
                label: ParamState.saved(
                    conform(step, int),
                    scalars={k: float(v) for k, v in scalars.items()},
                    stream=conform(more[1], Stream | None) if more else None,
                )
                for label, (_, step, scalars, *more) in rows
            }
            precisions = [Precision(**each) for each in record.get("precisions", ())]
            for label, row in rows:
                progress[label].precision = precisions[row[3]] if row[3:] else FULL_PRECISION
            return Metadata(
                conform(record["evaluating"], bool),
                {label: rules[row[0]] for label, row in rows},
                progress,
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
