"""What one step did to each tensor of a record."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.run_record import NO_RATE, RunRecord, Snapshot
from polyopt.errors import CheckpointError
from polyopt.model.arrays import NumpyArray, last_digit
from polyopt.model.groups import Preprocessing, SavedGroup
from polyopt.rule import Rule, from_record
from polyopt.rules import BUILT_IN


class Change(NamedTuple):
    """Samples in float64, of the master weights if there are any.

    `grad` and `norm` are after the optimizer's own unscaling and clipping. `rule` is None if it is
    not known. `digit` is the weights' precision, and `slack` the relative doubt in the rest.
    """

    before: NumpyArray
    after: NumpyArray
    grad: NumpyArray | None
    norm: float
    group: SavedGroup | None
    rule: Rule | None
    digit: float
    slack: float

    @property
    def rate(self) -> float | None:
        known = self.group and self.group.rule["name"] != NO_RATE
        return float(self.group.rule["options"]["lr"]) if self.group and known else None

    @property
    def is_random(self) -> bool:
        return bool(self.group and self.group.precision.is_random)

    @property
    def preprocessing(self) -> Preprocessing:
        return replace(self.group.preprocessing, loss_scale=1.0) if self.group else Preprocessing()


class Step(NamedTuple):
    snapshot: Snapshot
    changes: dict[str, Change]


def rule_of(group: SavedGroup, classes: Sequence[type[Rule]]) -> Rule | None:
    try:
        return from_record(group.rule, (*classes, *BUILT_IN))
    except CheckpointError:
        return None


def _exact(run: Checkpoint, name: str) -> NumpyArray:
    state = run.state.get(name)
    return run.weights[name] if state is None or state.master is None else state.master


def _changes(last: Checkpoint, now: Snapshot, classes: Sequence[type[Rule]]) -> dict[str, Change]:
    run, scopes = now.run, defaultdict[int, float](float)
    rules = [(group, rule_of(group, classes)) for group in run.groups]
    owners = {name: each for each in rules for name in each[0].parameters}
    scales = {name: group.preprocessing.loss_scale for name, (group, _) in owners.items()}
    norms = {name: each / scales.get(name, 1) for name, each in now.gradient_norms.items()}
    for name, (owner, _) in owners.items():
        if owner.clipping:
            scopes[owner.clipping.scope] += norms.get(name, 0) * norms.get(name, 0)
    changes = {}
    for name in run.weights:
        (group, rule), size, after = (
            owners.get(name, (None, None)),
            norms.get(name, 0.0),
            _exact(run, name),
        )
        grad = (
            now.gradients[name].astype(np.float64) / scales[name]
            if group and name in norms
            else None
        )
        state = run.state[name].arrays.values() if name in run.state else ()
        slack = 8 * max(map(last_digit, state), default=0.0)
        if grad is not None and group and (clipping := group.clipping):
            total = math.sqrt(scopes[clipping.scope]) if clipping.kind == "global_norm" else size
            if clipping.kind == "value":
                grad = np.clip(grad, min(clipping.limits), max(clipping.limits))
                size = math.nan
            elif total > (limit := clipping.limits[0]):
                # Some add 1e-6 to the norm, and some do not.
                grad, size, slack = (
                    grad * (limit / total),
                    size * limit / total,
                    slack + 2e-6 / total,
                )
        wide = (each.astype(np.float64) for each in (_exact(last, name), after))
        changes[name] = Change(
            next(wide), next(wide), grad, size, group, rule, last_digit(after), slack
        )
    return changes


def steps_of(record: RunRecord, classes: Sequence[type[Rule]]) -> Iterator[Step]:
    last = record.start.run
    for snapshot in record.steps():
        yield Step(snapshot, _changes(last, snapshot, classes))
        last = snapshot.run
