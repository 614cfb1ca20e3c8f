"""Compare two runs' updates by replaying each on its own gradients, which may differ.

An optimizer that polyopt does not know is replayed with the other run's rule, and if that misses,
with one or two options at other usual values. Where neither is known, or a sample does not
determine the step, as in Muon and Prodigy, the known options or else the steps themselves are
compared.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.run_record import RunRecord
from polyopt.checkpoint.samples import gap, norm
from polyopt.compiler.traits import traits
from polyopt.diff.causes import SIDES, Cause, Causes
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import (
    FRESH_STATE,
    TOLERANCE,
    RecordedStep,
    Replay,
    TensorStep,
    can_replay,
    search_options,
    tensor_steps,
    trimmed_norm,
    with_changes,
)
from polyopt.diff.update_causes import (
    differing_options,
    lr_cause,
    option_cause,
    specialize_weight_decay,
)
from polyopt.errors import listing
from polyopt.model.arrays import NumpyArray, Spec, last_digit
from polyopt.model.groups import Preprocessing
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.state import ParamState
from polyopt.rule import Rule, differences, with_options

_MIN_EFFECT = 1e-5  # relative to the norm of an update
_DIRECT_TOLERANCE = 5e-3  # for two updates on nearly the same gradients, without a replay
_HALF_PRECISION_EPS = 1e-4  # A machine epsilon above this is that of half precision.
_SEARCH_STEPS = 8  # The search for options sees this many steps past the first mismatch.
_MAX_SEARCH_STEPS = 60
EIGENBASIS = "basis"  # the kind of cause for updates that may differ only by their eigenvectors

_Both = tuple[TensorStep, TensorStep]
_EITHER = -1  # the side of a mismatch that cannot be traced to one run


class _Mismatch(NamedTuple):
    """The first update of a tensor that is not what it should be."""

    step: int
    side: int
    gap: float


class _Expected(NamedTuple):
    """The weights after a replayed step, and how far from them a correct step may end."""

    weights: NumpyArray
    tolerance: float


class _PairHistory:
    """What has been replayed and found so far for one pair of tensors."""

    def __init__(self, pair: TensorPair, records: Sequence[RunRecord]) -> None:
        self.pair = pair
        self.starts = pair.states([record.start.run for record in records])
        self.lrs: list[tuple[float, float]] = []
        self.replays: list[Replay] = []  # A's and B's
        self.variants: dict[str, Replay] = {}  # B's with one of A's options, by that option
        self.unknown_steps: list[tuple[Rule, TensorStep]] = []  # of a run whose rule is not known
        self.same_gradient: Any = True  # a mask of the elements whose gradients have agreed so far
        self.mismatch: _Mismatch | None = None

    def start_state(self, side: int, rule_known: bool) -> ParamState | None:
        """Return a run's first state. An unknown optimizer is assumed to have the other's."""
        other = self.starts[1 - side]
        if rule_known or other is None:
            return self.starts[side]
        shape = self.pair.stored_shape(side)
        arrays = {
            key: (array.T if self.pair.transposed else array).reshape(shape)
            for key, array in other.arrays.items()
            if array.size == math.prod(shape)
        }
        return replace(other, arrays=arrays)


def _assumed_rule(own: TensorStep, other: TensorStep) -> Rule | None:
    """Return a run's rule or, if that is not known, the other's at this run's learning rate."""
    if own.rule or other.rule is None or own.lr is None:
        return own.rule or other.rule
    return with_options(other.rule, {"lr": own.lr})


def _update_gap(pair: TensorPair, both: _Both) -> float:
    return gap(*pair.align(both[0].update, both[1].update))


def _first_mismatch(histories: Sequence[_PairHistory]) -> _Mismatch:
    return min(history.mismatch for history in histories if history.mismatch)


class UpdateComparison:
    """Call `add` for each step, and then `finish`."""

    def __init__(
        self, records: Sequence[RunRecord], pairs: Sequence[TensorPair], causes: Causes
    ) -> None:
        self._records, self._causes = records, causes
        self._histories = [_PairHistory(pair, records) for pair in pairs]
        self._differing_options: dict[str, Any] = {}  # whether or not they have had an effect
        self._some_decay_agrees = False
        self._not_replayed: dict[str, None] = {}
        self.weights_moved = False

    def add(self, number: int, steps: Sequence[RecordedStep]) -> None:
        for history in self._histories:
            a, b = both = tensor_steps(history.pair, steps)
            stepped = a.grad is not None and b.grad is not None
            if stepped and a.lr is not None and b.lr is not None:
                history.lrs.append((a.lr or 0.0, b.lr or 0.0))
            else:
                history.lrs.append((math.nan, math.nan))
            self.weights_moved |= not np.array_equal(a.before, a.after)
            if not stepped:
                continue
            if a.is_random or b.is_random:
                self._check_precision_options(number, history.pair, both)
            else:
                self._check_master_weights(number, history.pair, both, steps)
            self._check_update(number, history, both)

    def _check_master_weights(
        self, number: int, pair: TensorPair, both: _Both, steps: Sequence[RecordedStep]
    ) -> None:
        """Report a run that alone steps half-precision weights directly."""
        side = int(both[1].weight_eps > both[0].weight_eps)
        coarse, fine = both[side], both[1 - side]
        if not coarse.weight_eps > _HALF_PRECISION_EPS > fine.weight_eps or coarse.lr == 0:
            return
        weights = pair.weights([step.snapshot.run for step in steps])
        if coarse.rule is None and last_digit(weights[1 - side]) > _HALF_PRECISION_EPS:
            return  # An unknown optimizer may keep a master copy where no record sees it.
        message = (
            f"{SIDES[side]} keeps {weights[side].dtype} weights without a float32 master copy, so "
            "small steps are rounded away."
        )
        fix = (
            f"Keep master weights in {SIDES[side]}, as polyopt's Optimizer does with "
            "master_weights=True."
        )
        cause = Cause("precision", number, "update", message, fix, _update_gap(pair, both))
        self._causes.add(cause, pair.names[:1])

    def _check_precision_options(self, number: int, pair: TensorPair, both: _Both) -> None:
        self._causes.note(
            "With compact state or stochastic rounding, gradients that differ in their last digit "
            "round apart. Record both runs without, to compare them closely."
        )
        a, b = (vars(each.group.precision if each.group else FULL_PRECISION) for each in both)
        if keys := [key for key in a if a[key] != b[key]]:
            message = "; ".join(f"{key} is {a[key]!r} in A and {b[key]!r} in B" for key in keys)
            fix = f"Give both optimizers the same {' and '.join(keys)}."
            cause = Cause(
                "precision", number, "update", f"{message}.", fix, _update_gap(pair, both)
            )
            self._causes.add(cause, pair.names[:1])

    def _check_update(self, number: int, history: _PairHistory, both: _Both) -> None:
        """Choose how to check this step: by a replay, by the options, or update against update."""
        pair, (a, b) = history.pair, both
        known = [a.rule is not None, b.rule is not None]
        if not history.replays:
            history.replays = [Replay(history.start_state(at, known[at])) for at in (0, 1)]
        rule_a, rule_b = _assumed_rule(a, b), _assumed_rule(b, a)
        if rule_a is None or rule_b is None:
            self._compare_directly(number, history, both)
            return
        rules = rule_a, rule_b
        shapes = [pair.shapes[at][pair.names[at]] for at in (0, 1)]
        decomposes = any(traits(rules[at], Spec(shapes[at], "float32")).decomposes for at in (0, 1))
        fit = all(rule._for_trial_on(x.before.shape) is rule for rule in rules for x in both)
        if decomposes or not fit or rule_a.init_shared() or rule_b.init_shared():
            self._compare_options(number, history, both, decomposes)
            return
        replayable = all(map(can_replay, rules, both, shapes))
        can_borrow_state = pair.one_to_one or not any(history.starts)
        if all(known) or (replayable and can_borrow_state):
            self._replay(number, history, both, rules, replayable)
        else:
            self._compare_directly(number, history, both)

    def _replay(
        self,
        number: int,
        history: _PairHistory,
        both: _Both,
        rules: tuple[Rule, Rule],
        replayable: bool,
    ) -> None:
        """Replay both runs. Unless it is `replayable`, that shows only the effect of options."""
        b_before, expected = copy.copy(history.replays[1]), []
        for side, recorded in enumerate(both):
            replay, known = history.replays[side], recorded.rule is not None
            preprocessing = both[side if known else 1 - side].preprocessing
            weights = replay.step(rules[side], preprocessing, recorded)
            expected.append(_Expected(weights, replay.tolerance(recorded)))
            wanted = (history.mismatch.step if history.mismatch else number) + _SEARCH_STEPS
            if not known and len(history.unknown_steps) < wanted < _MAX_SEARCH_STEPS:
                history.unknown_steps.append((rules[side], recorded))
        if both[0].rule and both[1].rule:
            self._try_options(number, history, both, b_before, expected[1].weights)
        if not replayable:
            self._not_replayed[history.pair.names[0]] = None
        elif not history.mismatch:
            self._check_against_replay(number, history, both, expected)

    def _compare_options(
        self, number: int, history: _PairHistory, both: _Both, decomposes: bool
    ) -> None:
        """Check a rule that cannot step a sample. Any option that differs may be the cause."""
        (a, b), pair, options = both, history.pair, {}
        self._not_replayed[pair.names[0]] = None
        if a.rule and b.rule:
            options = differing_options((a.rule, b.rule), (a.preprocessing, b.preprocessing))
            self._some_decay_agrees |= "weight_decay" not in options
            self._differing_options |= options
        effect = _update_gap(pair, both)
        if options:
            if effect > _MIN_EFFECT:
                for option, values in options.items():
                    self._add_option(option, values, number, pair, b.rule, effect, pair.names[:1])
        elif not decomposes:
            self._compare_directly(number, history, both)
        elif effect > TOLERANCE:
            message = (
                f"From step {number} the updates differ, as they do when two libraries choose "
                "other eigenvectors. Later steps can show no fault but a different option or "
                "learning rate."
            )
            fix = "To compare the models, record both with another rule."
            cause = Cause(EIGENBASIS, number, "update", message, fix, effect)
            self._causes.add(cause, pair.names[:1])

    def _try_options(
        self,
        number: int,
        history: _PairHistory,
        both: _Both,
        b_before: Replay,
        b_expected: NumpyArray,
    ) -> None:
        """Step B's gradients with all of A's options, and with each of them alone."""
        (a, b), pair = both, history.pair
        assert a.rule
        assert b.rule
        options = differing_options((a.rule, b.rule), (a.preprocessing, b.preprocessing))
        self._some_decay_agrees |= "weight_decay" not in options
        if not options:
            return
        if "rule" in options:
            self._add_option("rule", options["rule"], number, pair, b.rule, 1.0, pair.names[:1])
            return

        def effect_of(key: str, rule: Rule, preprocessing: Preprocessing) -> float:
            variant = history.variants.setdefault(key, copy.copy(b_before))
            weights = variant.step(rule, preprocessing, b)
            return norm(np.asarray(weights - b_expected)) / (norm(b_expected - b.before) or 1.0)

        self._differing_options |= options
        total = effect_of("", with_options(a.rule, {"lr": b.rule.lr}), a.preprocessing)
        for option, values in options.items():
            change = {option: values[0]}
            try:
                if hasattr(b.rule, option):
                    effect = effect_of(option, with_options(b.rule, change), b.preprocessing)
                else:
                    effect = effect_of(option, b.rule, replace(b.preprocessing, **change))
            except ValueError:  # This option cannot change alone.
                effect = total
            if total > _MIN_EFFECT and effect > _MIN_EFFECT:
                self._add_option(option, values, number, pair, b.rule, effect, pair.names[:1])

    def _add_option(
        self,
        option: str,
        values: Any,
        step: int,
        pair: TensorPair,
        rule_b: Rule | None,
        effect: float,
        names: Sequence[str],
    ) -> None:
        record = self._records[1]
        class_name = record.optimizers.get(pair.names[1], "")
        cause = option_cause(option, values, step, rule_b, class_name, record.start.run.framework)
        self._causes.add(replace(cause, effect=effect), names, repr(values))

    def _check_against_replay(
        self, number: int, history: _PairHistory, both: _Both, expected: Sequence[_Expected]
    ) -> None:
        """Note a run whose weights are not where its own rule puts them."""
        residuals = [both[at].after - expected[at].weights for at in (0, 1)]
        errors = [trimmed_norm(residuals[at]) / (expected[at].tolerance or 1e-300) for at in (0, 1)]
        if min(errors) > 1:
            # Both runs may do the same thing outside their optimizers, such as clamping.
            a, b = history.pair.align(*residuals)
            tolerance = expected[0].tolerance + expected[1].tolerance
            mismatched = trimmed_norm(a - b) > 0.2 * min(norm(a), norm(b)) + tolerance
        else:
            mismatched = max(errors) > 2 * max(min(errors), 0.5)
        if mismatched:
            side = int(errors[1] > errors[0])
            size = norm(residuals[side]) / (history.replays[side].largest_update or 1.0)
            history.mismatch = _Mismatch(number, side, size)

    def _compare_directly(self, number: int, history: _PairHistory, both: _Both) -> None:
        """Compare the updates themselves, in the elements whose gradients have always agreed."""
        pair = history.pair
        self._not_replayed[pair.names[0]] = None
        grad_a, grad_b = pair.align(both[0].grad, both[1].grad)
        mask = history.same_gradient & (np.abs(grad_a - grad_b) <= 1e-3 * np.abs(grad_a))
        history.same_gradient = mask
        a, b = (update[mask] for update in pair.align(both[0].update, both[1].update))
        rounding = sum(2 * each.weight_eps * norm(each.after) for each in both)
        tolerance = _DIRECT_TOLERANCE * norm(a) + rounding
        if not history.mismatch and 2 * a.size > mask.size and trimmed_norm(a - b) > tolerance:
            history.mismatch = _Mismatch(number, _EITHER, gap(a, b))

    def _explain_unknown(self, histories: Sequence[_PairHistory]) -> bool:
        """Search for an unknown optimizer's options on the largest tensor, and return success."""
        largest = max(histories, key=lambda each: each.unknown_steps[0][1].before.size)
        step, side, effect = _first_mismatch(histories)
        changes = search_options(largest.start_state(side, False), largest.unknown_steps)
        if changes is None:
            return False
        names, rule = [each.pair.names[0] for each in histories], largest.unknown_steps[0][0]
        if FRESH_STATE in changes:
            message = f"{SIDES[side]} steps as if it started with fresh optimizer state."
            fix = f"Restore the optimizer's state in {SIDES[side]}, as well as the weights."
            self._causes.add(Cause("state", 1, "start", message, fix, effect), names)
        for option, (assumed, found) in differences(rule, with_changes(rule, changes)).items():
            if side == 0:
                self._add_option(option, (found, assumed), step, largest.pair, rule, effect, names)
            else:
                self._add_option(option, (assumed, found), step, largest.pair, None, effect, names)
        self._causes.note(
            f"{SIDES[side]}'s options were found by trying usual values on its recorded gradients."
        )
        return True

    def _explain_mismatches(self) -> None:
        first_cause = min((x.step for x in self._causes.in_order()), default=math.inf)
        # Matrices and vectors are explained separately, since they are often in different groups.
        by_kind = defaultdict(list)
        for history in self._histories:
            if history.mismatch:
                by_kind[history.mismatch.side, len(history.pair.mapped_shape) > 1].append(history)
        for histories in by_kind.values():
            step, side, effect = _first_mismatch(histories)
            unknown = side != _EITHER and all(each.unknown_steps for each in histories)
            if unknown and self._explain_unknown(histories):
                continue
            if side == _EITHER and first_cause <= step:
                continue
            if side == _EITHER or unknown:
                kind, fix = "unknown", "Compare their arguments and formulas."
                message = (
                    "The same gradients give different steps. polyopt does not know an "
                    "optimizer's update rule, and cannot tell why."
                )
            else:
                kind = "outside"
                message = (
                    f"{SIDES[side]}'s weights are not where its optimizer's formula puts them. "
                    "Something else changes them or the state, or the class has a bug."
                )
                fix = (
                    "Look for code that writes to the weights or the state between steps, and "
                    "see polyopt explain."
                )
            names = [each.pair.names[0] for each in histories]
            self._causes.add(Cause(kind, step, "update", message, fix, effect), names)

    def finish(self) -> None:
        by_lrs = defaultdict(list)
        for history in self._histories:
            by_lrs[np.array(history.lrs).tobytes()].append(history)
        for histories in by_lrs.values():
            if histories[0].lrs and (cause := lr_cause(histories[0].lrs)):
                self._causes.add(cause, [each.pair.names[0] for each in histories])
        self._some_decay_agrees |= any(x.unknown_steps and not x.mismatch for x in self._histories)
        self._explain_mismatches()

        if self._some_decay_agrees:
            ndims = {name: len(shape) for name, shape in self._records[0].shapes.items()}
            for cause in self._causes.in_order():
                specialize_weight_decay(cause, ndims)
        reported = {cause.kind for cause in self._causes.in_order()}
        for option, (a, b) in self._differing_options.items():
            if option not in reported:
                self._causes.note(f"{option} is {a!r} in A and {b!r} in B, with no effect so far.")
        if self._not_replayed:
            self._causes.note(
                f"The steps of {listing(self._not_replayed, 3)} cannot be replayed from samples. "
                "Known options were compared, or else the steps themselves, within "
                f"{_DIRECT_TOLERANCE:.0e}."
            )
