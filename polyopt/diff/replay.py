"""Step a rule in float64 on a record's samples, and search for options that fit an unknown one."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.run_record import NO_RATE, RunRecord, Snapshot
from polyopt.checkpoint.samples import MOST_ELEMENTS, norm
from polyopt.compiler.traits import traits
from polyopt.errors import CheckpointError
from polyopt.model.arrays import NumpyArray, Shape, Spec, last_digit
from polyopt.model.groups import Preprocessing, SavedGroup
from polyopt.model.layout import NUMPY
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record, options_of, with_options
from polyopt.rules import BUILT_IN, Adafactor, Muon


class TensorStep(NamedTuple):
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


class RecordedStep(NamedTuple):
    snapshot: Snapshot
    changes: dict[str, TensorStep]


def rule_of(group: SavedGroup, classes: Sequence[type[Rule]]) -> Rule | None:
    try:
        return from_record(group.rule, (*classes, *BUILT_IN))
    except CheckpointError:
        return None


def _exact(run: Checkpoint, name: str) -> NumpyArray:
    state = run.state.get(name)
    return run.weights[name] if state is None or state.master is None else state.master


def _changes(
    last: Checkpoint, now: Snapshot, classes: Sequence[type[Rule]]
) -> dict[str, TensorStep]:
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
        changes[name] = TensorStep(
            next(wide), next(wide), grad, size, group, rule, last_digit(after), slack
        )
    return changes


def steps_of(record: RunRecord, classes: Sequence[type[Rule]]) -> Iterator[RecordedStep]:
    last = record.start.run
    for snapshot in record.steps():
        yield RecordedStep(snapshot, _changes(last, snapshot, classes))
        last = snapshot.run


TOLERANCE = 1e-4  # of a step's length
FRESH = "fresh state"  # tried beside the options
_BETAS = (0.0, 0.5, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999)
_USUAL = {
    "eps": (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12, 1e-15, 1e-16),
    "weight_decay": (0.0, *(float(f"{x}e-{n}") for n in range(1, 6) for x in (1, 2, 5))),
    **dict.fromkeys(("momentum", "dampening", "alpha", "rho"), _BETAS),
}


class Replay:
    """It keeps its own state, and takes each step from the recorded weights."""

    def __init__(self, start: ParamState | None) -> None:
        self.count, self.longest = start.step if start else 0, 0.0
        arrays = {key: x.astype(np.float64) for key, x in start.arrays.items()} if start else {}
        self._state: dict[str, Any] = arrays | (start.scalars if start else {})

    def step(self, rule: Rule, preprocessing: Preprocessing, change: TensorStep) -> NumpyArray:
        """Return the new weights."""
        first, self.count = rule.init(NUMPY, change.before), self.count + 1
        state = {key: self._state.get(key, each) for key, each in first.items()}
        grad = preprocessing.apply(NUMPY, change.before, change.grad)
        new, self._state = as_in_float32(rule).update(NUMPY, change.before, grad, state, self.count)
        self.longest = max(self.longest, norm(np.asarray(new - change.before)))
        return np.asarray(new)

    def allowed(self, change: TensorStep) -> float:
        """Return how far a right step may end from the replayed one."""
        return (TOLERANCE + change.slack) * self.longest + 2 * change.digit * norm(change.after)


def can_replay(rule: Rule, change: TensorStep, shape: Shape) -> bool:
    """Whether a sample's step is the tensor's. Muon's bfloat16 magnifies the last digit."""
    if isinstance(rule, Muon) or (change.group and change.group.lazy) or change.is_random:
        return False
    if math.prod(shape) <= MOST_ELEMENTS:
        return True
    return traits(rule, Spec(shape, "float32")).elementwise and not change.preprocessing.centralize


def trimmed(values: NumpyArray) -> float:
    """Return a norm without the largest few, since rounding may turn a sign near zero."""
    sizes = np.sort(np.abs(values), axis=None)
    return norm(sizes[: sizes.size - (sizes.size + 184) // 200])


def _trials(rule: Rule) -> Iterator[tuple[str, Any]]:
    yield FRESH, True
    for name, value in options_of(rule).items():
        if type(value) is bool:
            yield name, not value
        elif name == "betas":
            yield from (
                (f"betas.{at}", x) for at in range(len(value)) for x in _BETAS if x != value[at]
            )
        elif type(value) is float:
            yield from ((name, each) for each in _USUAL.get(name, ()) if each != value)


def changed(rule: Rule, trial: Mapping[str, Any]) -> Rule:
    options = {name: x for name, x in trial.items() if name != FRESH and "." not in name}
    if any("." in name for name in trial):
        betas = enumerate(options_of(rule)["betas"])
        options["betas"] = tuple(trial.get(f"betas.{at}", each) for at, each in betas)
    return with_options(rule, options)


def guess(
    start: ParamState | None, steps: Sequence[tuple[Rule, TensorStep]]
) -> dict[str, Any] | None:
    """Return the one or two usual changes to a rule with which it takes these steps."""

    def misfit(trial: Mapping[str, Any]) -> float:
        replay, worst = Replay(None if FRESH in trial else start), 0.0
        for rule, change in steps:
            try:
                new = replay.step(changed(rule, trial), change.preprocessing, change)
            except ValueError:
                return math.inf
            worst = max(trimmed(new - change.after) / (replay.allowed(change) or 1e-300), worst)
            if not worst <= 1:
                return math.inf
        return worst

    singles = list(_trials(steps[0][0]))
    for count in (1, 2):
        trials = [x for x in map(dict, itertools.combinations(singles, count)) if len(x) == count]
        if misfit(best := min(trials, key=misfit, default={})) <= 1:
            return best
    return None


def as_in_float32(rule: Rule) -> Rule:
    """Spell out a default that follows the type of the arrays."""
    if isinstance(rule, Adafactor) and rule.eps[0] is None:
        return with_options(rule, {"eps": (float(np.finfo(np.float32).eps), rule.eps[1])})
    return rule
