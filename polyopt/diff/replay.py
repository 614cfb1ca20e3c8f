"""A record's steps, their replay in float64, and a search for options that reproduce them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.run_record import NO_LR, RunRecord, Snapshot, buffers_of
from polyopt.checkpoint.samples import MOST_ELEMENTS, norm
from polyopt.compiler.traits import traits
from polyopt.diff.pairs import TensorPair
from polyopt.errors import CheckpointError
from polyopt.model.arrays import NumpyArray, Shape, Spec, last_digit
from polyopt.model.groups import Preprocessing, SavedGroup
from polyopt.model.layout import NUMPY
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record, options_of, with_options
from polyopt.rules import BUILT_IN, Adafactor, Muon

TOLERANCE = 1e-4  # relative to the norm of an update
FRESH_STATE = "fresh state"  # The search tries this as if it were an option.
_BETAS = (0.0, 0.5, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999)
_COMMON_VALUES = {
    "eps": (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12, 1e-15, 1e-16),
    "weight_decay": (0.0, *(float(f"{x}e-{n}") for n in range(1, 6) for x in (1, 2, 5))),
    **dict.fromkeys(("momentum", "dampening", "alpha", "rho"), _BETAS),
}


class TensorStep(NamedTuple):
    """What one step did to one tensor. The arrays are samples in float64."""

    before: NumpyArray  # the weights, or the master weights if there are any
    after: NumpyArray
    grad: NumpyArray | None  # after the optimizer's own unscaling and clipping
    grad_norm: float  # likewise, but of the whole gradient; NaN after clipping by value
    group: SavedGroup | None
    rule: Rule | None  # None if polyopt does not know the optimizer
    weight_eps: float  # the machine epsilon of the weights' dtype
    extra_tolerance: float  # for low-precision state, and for variants of clipping

    @property
    def update(self) -> NumpyArray:
        return np.asarray(self.after - self.before)

    @property
    def lr(self) -> float | None:
        if self.group is None or self.group.rule["name"] == NO_LR:
            return None
        return float(self.group.rule["options"]["lr"])

    @property
    def is_random(self) -> bool:
        return bool(self.group and self.group.precision.is_random)

    @property
    def preprocessing(self) -> Preprocessing:
        """What remains to be applied to `grad`, which is already unscaled."""
        return replace(self.group.preprocessing, loss_scale=1.0) if self.group else Preprocessing()


class RecordedStep(NamedTuple):
    snapshot: Snapshot
    tensors: dict[str, TensorStep]


def tensor_steps(pair: TensorPair, steps: Sequence[RecordedStep]) -> tuple[TensorStep, TensorStep]:
    """Return what the same step of A and of B did to a pair of tensors."""
    return steps[0].tensors[pair.names[0]], steps[1].tensors[pair.names[1]]


def rule_of(group: SavedGroup, classes: Sequence[type[Rule]]) -> Rule | None:
    try:
        return from_record(group.rule, (*classes, *BUILT_IN))
    except CheckpointError:
        return None


def _master_or_weight(run: Checkpoint, name: str) -> NumpyArray:
    state = run.state.get(name)
    return run.weights[name] if state is None or state.master is None else state.master


def _recorded_step(
    previous: Checkpoint, snapshot: Snapshot, classes: Sequence[type[Rule]]
) -> RecordedStep:
    run = snapshot.run
    groups = {name: group for group in run.groups for name in group.parameters}
    rules: dict[str, Rule | None] = {}
    for each in run.groups:
        rules |= dict.fromkeys(each.parameters, rule_of(each, classes))
    scales = {name: group.preprocessing.loss_scale for name, group in groups.items()}
    norms = {name: x / scales.get(name, 1) for name, x in snapshot.gradient_norms.items()}
    squared_norms = defaultdict[int, float](float)  # by the scope of the clipping
    for name, each in groups.items():
        if each.clipping:
            squared_norms[each.clipping.scope] += norms.get(name, 0) * norms.get(name, 0)

    tensors, buffers = {}, buffers_of(run)
    for name in (each for each in run.weights if each not in buffers):
        group, grad, grad_norm = groups.get(name), None, norms.get(name, 0.0)
        if group and name in norms:
            grad = snapshot.gradients[name].astype(np.float64) / scales[name]
        state = run.state[name].arrays.values() if name in run.state else ()
        extra_tolerance = 8 * max(map(last_digit, state), default=0.0)
        if grad is not None and group and group.clipping:
            kind, limits = group.clipping.kind, group.clipping.limits
            total = grad_norm
            if kind == "global_norm":
                total = math.sqrt(squared_norms[group.clipping.scope])
            if kind == "value":
                grad, grad_norm = np.clip(grad, min(limits), max(limits)), math.nan
            elif total > limits[0]:
                grad = grad * (limits[0] / total)
                grad_norm = grad_norm * limits[0] / total
                extra_tolerance += 2e-6 / total  # Some libraries add 1e-6 to the norm.
        after = _master_or_weight(run, name)
        tensors[name] = TensorStep(
            before=_master_or_weight(previous, name).astype(np.float64),
            after=after.astype(np.float64),
            grad=grad,
            grad_norm=grad_norm,
            group=group,
            rule=rules.get(name),
            weight_eps=last_digit(after),
            extra_tolerance=extra_tolerance,
        )
    return RecordedStep(snapshot, tensors)


def steps_of(record: RunRecord, classes: Sequence[type[Rule]]) -> Iterator[RecordedStep]:
    previous = record.start.run
    for snapshot in record.steps():
        yield _recorded_step(previous, snapshot, classes)
        previous = snapshot.run


def with_float32_defaults(rule: Rule) -> Rule:
    """Fix a default that depends on the dtype, so that float64 follows a float32 run."""
    if isinstance(rule, Adafactor) and rule.eps[0] is None:
        return with_options(rule, {"eps": (float(np.finfo(np.float32).eps), rule.eps[1])})
    return rule


class Replay:
    """Steps one tensor. It keeps its own state, and starts each step from the recorded weights."""

    def __init__(self, start: ParamState | None) -> None:
        self.count = 0
        self.largest_update = 0.0
        self._state: dict[str, Any] = {}
        if start:
            self.count = start.step
            arrays = {key: x.astype(np.float64) for key, x in start.arrays.items()}
            self._state = arrays | start.scalars

    def step(self, rule: Rule, preprocessing: Preprocessing, recorded: TensorStep) -> NumpyArray:
        """Return the new weights."""
        initial = rule.init(NUMPY, recorded.before)
        self.count += 1
        state = {key: self._state.get(key, each) for key, each in initial.items()}
        grad = preprocessing.apply(NUMPY, recorded.before, recorded.grad)
        rule = with_float32_defaults(rule)
        new, self._state = rule.update(NUMPY, recorded.before, grad, state, self.count)
        self.largest_update = max(self.largest_update, norm(np.asarray(new - recorded.before)))
        return np.asarray(new)

    def tolerance(self, recorded: TensorStep) -> float:
        """Return how far a correct step may end from the replayed one."""
        rounding = 2 * recorded.weight_eps * norm(recorded.after)
        return (TOLERANCE + recorded.extra_tolerance) * self.largest_update + rounding


def can_replay(rule: Rule, recorded: TensorStep, shape: Shape) -> bool:
    """Return whether stepping the sample gives what stepping the whole tensor gave."""
    # Muon iterates in bfloat16, which magnifies the last digit of its input.
    if isinstance(rule, Muon) or (recorded.group and recorded.group.lazy) or recorded.is_random:
        return False
    if math.prod(shape) <= MOST_ELEMENTS:
        return True
    elementwise = traits(rule, Spec(shape, "float32")).elementwise
    return elementwise and not recorded.preprocessing.centralize


def trimmed_norm(values: NumpyArray) -> float:
    """Return the norm without the largest 0.5%, since rounding may flip a sign near zero."""
    sizes = np.sort(np.abs(values), axis=None)
    dropped = (sizes.size + 184) // 200  # The first is dropped from 16 elements on.
    return norm(sizes[: sizes.size - dropped])


def _candidates(rule: Rule) -> Iterator[tuple[str, Any]]:
    """Yield each single change that is worth trying. "betas.0" stands for the first beta."""
    yield FRESH_STATE, True
    for name, value in options_of(rule).items():
        if type(value) is bool:
            yield name, not value
        elif name == "betas":
            for at, present in enumerate(value):
                yield from ((f"betas.{at}", beta) for beta in _BETAS if beta != present)
        elif type(value) is float:
            yield from ((name, each) for each in _COMMON_VALUES.get(name, ()) if each != value)


def with_changes(rule: Rule, changes: Mapping[str, Any]) -> Rule:
    """Apply what `search_options` found."""
    options = {name: x for name, x in changes.items() if name != FRESH_STATE and "." not in name}
    if any("." in name for name in changes):
        betas = enumerate(options_of(rule)["betas"])
        options["betas"] = tuple(changes.get(f"betas.{at}", each) for at, each in betas)
    return with_options(rule, options)


def search_options(
    start: ParamState | None, steps: Sequence[tuple[Rule, TensorStep]]
) -> dict[str, Any] | None:
    """Return one or two common changes with which the rule reproduces these steps, or None."""

    def worst_error(changes: Mapping[str, Any]) -> float:
        """Return the largest error of any step, as a multiple of its tolerance."""
        replay, worst = Replay(None if FRESH_STATE in changes else start), 0.0
        for rule, recorded in steps:
            try:
                new = replay.step(with_changes(rule, changes), recorded.preprocessing, recorded)
            except ValueError:
                return math.inf
            error = trimmed_norm(new - recorded.after) / (replay.tolerance(recorded) or 1e-300)
            worst = max(error, worst)
            if not worst <= 1:  # NaN fails too.
                return math.inf
        return worst

    candidates = list(_candidates(steps[0][0]))
    for count in (1, 2):
        combinations = map(dict, itertools.combinations(candidates, count))
        trials = [each for each in combinations if len(each) == count]
        best = min(trials, key=worst_error, default={})
        if worst_error(best) <= 1:
            return best
    return None
