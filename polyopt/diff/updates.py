"""Replay each run's own gradients, to judge its updates whatever its gradients were."""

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
    FRESH,
    TOLERANCE,
    RecordedStep,
    Replay,
    TensorStep,
    can_replay,
    changed,
    guess,
    trimmed,
)
from polyopt.diff.update_causes import differing, name_undecayed, option_cause, rate_cause
from polyopt.errors import listing
from polyopt.model.arrays import NumpyArray, Spec, last_digit
from polyopt.model.precision import FULL_PRECISION
from polyopt.model.state import ParamState
from polyopt.rule import Rule, differences, with_options

_LEAST_EFFECT = 1e-5  # of a step's length
_UNREPLAYED = 5e-3  # how far two steps on nearly the same gradients may be apart
_HALF = 1e-4  # A last digit above this is half precision.
_STEPS_TO_GUESS = 8
BASIS = "basis"  # the kind of cause for steps that eigenvectors may have parted


class _Outcome(NamedTuple):
    """What a replay expects, and how far from that a right step may end."""

    expected: NumpyArray
    allowed: float


class _Tensor:
    """The replays of one pair of tensors."""

    def __init__(self, link: TensorPair, records: Sequence[RunRecord]) -> None:
        self.link, self.rates = link, list[tuple[float, float]]()
        self.starts = [
            x.start.run.state.get(name) for x, name in zip(records, link.names, strict=True)
        ]
        self.replays: list[Replay] = []
        self.variants: dict[str, Replay] = {}
        self.history: list[tuple[Rule, TensorStep]] = []  # of a side whose rule is not known
        self.alike: Any = True  # which elements have had nearly the same gradients
        self.stray: tuple[int, int, float] | None = None  # the step, the side and the gap

    def start_of(self, side: int, known: bool) -> ParamState | None:
        """An unknown optimizer is expected to have the other's state."""
        if known or (other := self.starts[1 - side]) is None:
            return self.starts[side]
        link = self.link
        shape = link.held_shape(side)
        arrays = {k: (x.T if link.transposed else x) for k, x in other.arrays.items()}
        fitting = {k: x.reshape(shape) for k, x in arrays.items() if x.size == math.prod(shape)}
        return replace(other, arrays=fitting)


def _borrowed(own: TensorStep, other: TensorStep) -> Rule | None:
    if own.rule or other.rule is None or own.rate is None:
        return own.rule or other.rule
    return with_options(other.rule, {"lr": own.rate})


class Updates:
    """Give it each step, and then call `finish`."""

    def __init__(
        self, records: Sequence[RunRecord], links: Sequence[TensorPair], causes: Causes
    ) -> None:
        self._records, self._causes = records, causes
        self._tensors = [_Tensor(each, records) for each in links]
        self._idle: dict[str, Any] = {}  # options that differ
        self._decays_alike, self.moved = False, False
        self._unreplayed: dict[str, None] = {}

    def take(self, number: int, steps: Sequence[RecordedStep]) -> None:
        for tensor in self._tensors:
            one, other = (x.changes[name] for x, name in zip(steps, tensor.link.names, strict=True))
            stepped = one.grad is not None and other.grad is not None
            known = stepped and one.rate is not None and other.rate is not None
            tensor.rates.append((one.rate or 0.0, other.rate or 0.0) if known else (math.nan,) * 2)
            self.moved |= not np.array_equal(one.before, one.after)
            if stepped:
                self._check_precision(number, tensor.link, (one, other), steps)
                self._check(number, tensor, (one, other))

    def _check_precision(
        self,
        number: int,
        link: TensorPair,
        changes: Sequence[TensorStep],
        steps: Sequence[RecordedStep],
    ) -> None:
        if changes[0].is_random or changes[1].is_random:
            return self._check_rounding(number, link, changes)
        side = int(changes[1].digit > changes[0].digit)
        own, other = (steps[at].snapshot.run.weights[link.names[at]] for at in (side, 1 - side))
        # An unknown optimizer may keep a master copy where no record sees it.
        hidden = changes[side].rule is None and last_digit(other) > _HALF
        if (
            changes[side].digit > _HALF > changes[1 - side].digit
            and changes[side].rate != 0
            and not hidden
        ):
            words = (
                f"{SIDES[side]} keeps {own.dtype} weights without a float32 master copy, so small "
                "steps are rounded away."
            )
            fix = (
                f"Keep master weights in {SIDES[side]}, as polyopt's Optimizer does with "
                "master_weights=True."
            )
            moves = link.pick(*(each.after - each.before for each in changes))
            self._causes.add(
                Cause("precision", number, "update", words, fix, gap(*moves)), link.names[:1]
            )
        return None

    def _check_rounding(self, number: int, link: TensorPair, changes: Sequence[TensorStep]) -> None:
        one, other = (x.group.precision if x.group else FULL_PRECISION for x in changes)
        self._causes.notes[
            "With compact state or stochastic rounding, gradients that differ in their last digit "
            "round apart. Record both runs without, to compare them closely."
        ] = None
        if differ := {
            k: (x, getattr(other, k)) for k, x in vars(one).items() if x != getattr(other, k)
        }:
            told = "; ".join(f"{k} is {a!r} in A and {b!r} in B" for k, (a, b) in differ.items())
            moves = link.pick(*(each.after - each.before for each in changes))
            fix = f"Give both optimizers the same {' and '.join(differ)}."
            found = Cause("precision", number, "update", f"{told}.", fix, gap(*moves))
            self._causes.add(found, link.names[:1])

    def _check(self, number: int, tensor: _Tensor, changes: tuple[TensorStep, TensorStep]) -> None:
        link, rules = tensor.link, [_borrowed(*changes), _borrowed(*changes[::-1])]
        known = [each.rule is not None for each in changes]
        shapes = [own[name] for own, name in zip(link.shapes, link.names, strict=True)]
        tensor.replays = tensor.replays or [
            Replay(tensor.start_of(at, x)) for at, x in enumerate(known)
        ]
        if not (rules[0] and rules[1]):
            return self._compare_directly(number, tensor, changes)
        pairs = zip(rules, shapes, strict=True)
        decomposes = any(traits(x, Spec(y, "float32")).decomposes for x, y in pairs if x)
        if decomposes or rules[0].init_shared() or rules[1].init_shared():
            return self._compare_options(number, tensor, changes, decomposes)
        exact = all(map(can_replay, rules, changes, shapes))  # type: ignore[arg-type]
        if not all(known) and not (exact and (link.entire or not any(tensor.starts))):
            return self._compare_directly(number, tensor, changes)
        before, outcomes = copy.copy(tensor.replays[1]), []
        for side, (replay, rule, change) in enumerate(
            zip(tensor.replays, rules, changes, strict=True)
        ):
            assert rule
            preprocessing = changes[side if known[side] else 1 - side].preprocessing
            outcomes.append(
                _Outcome(replay.step(rule, preprocessing, change), replay.allowed(change))
            )
            if (
                not known[side]
                and len(tensor.history) < (tensor.stray or (number,))[0] + _STEPS_TO_GUESS < 60
            ):
                tensor.history.append((rule, change))
        if all(known):
            self._try_options(number, tensor, changes, before, outcomes[1].expected)
        if not exact:
            self._unreplayed[link.names[0]] = None
        elif not tensor.stray:
            self._check_formula(number, tensor, changes, outcomes)
        return None

    def _compare_options(
        self, number: int, tensor: _Tensor, changes: Sequence[TensorStep], decomposes: bool
    ) -> None:
        """For rules that cannot step a sample at all. Any option that differs may be the cause."""
        (one, other), link, found = changes, tensor.link, {}
        self._unreplayed[link.names[0]] = None
        if one.rule and other.rule:
            found = differing((one.rule, other.rule), (one.preprocessing, other.preprocessing))
            self._decays_alike |= "weight_decay" not in found
            self._idle |= found
        size = gap(*link.pick(*(each.after - each.before for each in changes)))
        for option, values in found.items() if size > _LEAST_EFFECT else ():
            self._add_option(option, values, number, link, other.rule, size, [link.names[0]])
        if not (found or decomposes):
            self._compare_directly(number, tensor, changes)
        elif not found and size > TOLERANCE:
            words = (
                f"From step {number} the updates differ, as they do when two libraries choose "
                "other "
                "eigenvectors. Later steps can show no fault but a different option or rate."
            )
            fix = "To compare the models, record both with another rule."
            self._causes.add(Cause(BASIS, number, "update", words, fix, size), link.names[:1])

    def _try_options(
        self,
        number: int,
        tensor: _Tensor,
        changes: Sequence[TensorStep],
        before: Replay,
        own: NumpyArray,
    ) -> None:
        """Step B's gradients with all of A's options, and with each of them alone."""
        (one, other), name = changes, tensor.link.names[0]
        assert one.rule
        assert other.rule
        found = differing((one.rule, other.rule), (one.preprocessing, other.preprocessing))
        self._decays_alike |= "weight_decay" not in found

        def effect(key: str, rule: Rule, preprocessing: Any) -> float:
            variant = tensor.variants.setdefault(key, copy.copy(before))
            length = norm(own - other.before)
            return norm(np.asarray(variant.step(rule, preprocessing, other) - own)) / (
                length or 1.0
            )

        effects = {"rule": 1.0}
        if found and "rule" not in found:
            self._idle |= found
            total = effect("", with_options(one.rule, {"lr": other.rule.lr}), one.preprocessing)
            effects = {}
            for option, (value, _) in found.items():
                try:
                    if hasattr(other.rule, option):
                        alone = effect(
                            option, with_options(other.rule, {option: value}), other.preprocessing
                        )
                    else:
                        alone = effect(
                            option, other.rule, replace(other.preprocessing, **{option: value})
                        )
                except ValueError:  # It cannot change alone.
                    alone = total
                effects[option] = alone if total > _LEAST_EFFECT else 0.0
        for option, size in effects.items() if found else ():
            if size > _LEAST_EFFECT:
                self._add_option(
                    option, found[option], number, tensor.link, other.rule, size, [name]
                )

    def _add_option(
        self,
        option: str,
        values: Any,
        step: int,
        link: TensorPair,
        rule: Rule | None,
        size: float,
        names: list[str],
    ) -> None:
        record = self._records[1]
        held_by = record.optimizers.get(link.names[1], "")
        found = option_cause(option, values, step, rule, held_by, record.start.run.framework)
        self._causes.add(replace(found, effect=size), names, repr(values))

    def _check_formula(
        self,
        number: int,
        tensor: _Tensor,
        changes: Sequence[TensorStep],
        outcomes: Sequence[_Outcome],
    ) -> None:
        """Both runs may do the same thing beside their optimizers, such as clamping."""
        rests = [x.after - own.expected for x, own in zip(changes, outcomes, strict=True)]
        sizes = [
            trimmed(x) / (own.allowed or 1e-300) for x, own in zip(rests, outcomes, strict=True)
        ]
        if min(sizes) > 1:
            one, other = tensor.link.pick(*rests)
            strays = trimmed(one - other) > 0.2 * min(norm(one), norm(other)) + sum(
                x.allowed for x in outcomes
            )
        else:
            strays = max(sizes) > 2 * max(min(sizes), 0.5)
        if strays:
            side = int(sizes[1] > sizes[0])
            tensor.stray = number, side, norm(rests[side]) / (tensor.replays[side].longest or 1.0)

    def _compare_directly(
        self, number: int, tensor: _Tensor, changes: Sequence[TensorStep]
    ) -> None:
        link = tensor.link
        self._unreplayed[link.names[0]] = None
        one, other = link.pick(*(each.grad for each in changes))
        tensor.alike = tensor.alike & (np.abs(one - other) <= 1e-3 * np.abs(one))
        one, other = (x[tensor.alike] for x in link.pick(*(x.after - x.before for x in changes)))
        allowed = _UNREPLAYED * norm(one) + sum(2 * x.digit * norm(x.after) for x in changes)
        if not tensor.stray and 2 * one.size > tensor.alike.size and trimmed(one - other) > allowed:
            tensor.stray = number, -1, gap(one, other)

    def _explain_unknown(self, tensors: Sequence[_Tensor]) -> bool:
        """Search for the options that an unknown optimizer has, on the largest of these tensors."""
        tensor = max(tensors, key=lambda each: each.history[0][1].before.size)
        step, side, size = min(each.stray for each in tensors if each.stray)
        trial = guess(tensor.start_of(side, False), tensor.history)
        if trial is None:
            return False
        names, rule = [each.link.names[0] for each in tensors], tensor.history[0][0]
        if FRESH in trial:
            words = f"{SIDES[side]} steps as if it started with fresh optimizer state."
            fix = f"Restore the optimizer's state in {SIDES[side]}, as well as the weights."
            self._causes.add(Cause("state", 1, "start", words, fix, size), names)
        for option, values in differences(rule, changed(rule, trial)).items():
            own = None if side else rule
            self._add_option(
                option, values[:: 1 if side else -1], step, tensor.link, own, size, names
            )
        self._causes.notes[
            f"{SIDES[side]}'s options were found by trying usual values on its recorded gradients."
        ] = None
        return True

    def _explain_strays(self) -> None:
        kinds, earlier = (
            defaultdict(list),
            min((x.step for x in self._causes.in_order()), default=math.inf),
        )
        for tensor in self._tensors:
            if tensor.stray:
                kinds[tensor.stray[1], len(tensor.link.made) > 1].append(tensor)
        for (side, _), tensors in kinds.items():
            step, _, size = min(each.stray for each in tensors if each.stray)
            unknown = side >= 0 and all(x.history for x in tensors)
            if (unknown and self._explain_unknown(tensors)) or (side < 0 and earlier <= step):
                continue
            if side < 0 or unknown:
                words = (
                    "The same gradients give different steps. polyopt does not know an "
                    "optimizer's mathematics, and cannot tell why."
                )
                found = Cause(
                    "unknown", step, "update", words, "Compare their arguments and formulas.", size
                )
            else:
                words = (
                    f"{SIDES[side]}'s weights are not where its optimizer's formula puts them. "
                    "Something else changes them or the state, or the class has a bug."
                )
                fix = (
                    "Look for code that writes to the weights or the state between steps, and "
                    "see polyopt explain."
                )
                found = Cause("outside", step, "update", words, fix, size)
            self._causes.add(found, [each.link.names[0] for each in tensors])

    def finish(self) -> None:
        by_rates = defaultdict(list)
        for tensor in self._tensors:
            by_rates[np.array(tensor.rates).tobytes()].append(tensor)
        for tensors in by_rates.values():
            if tensors[0].rates and (found := rate_cause(tensors[0].rates)):
                self._causes.add(found, [each.link.names[0] for each in tensors])
        self._decays_alike |= any(each.history and not each.stray for each in self._tensors)
        self._explain_strays()
        axes = {name: len(shape) for name, shape in self._records[0].shapes.items()}
        for each in self._causes.in_order():
            name_undecayed(each, axes, self._decays_alike)
        shown, notes = {each.kind for each in self._causes.in_order()}, self._causes.notes
        for option, (one, other) in self._idle.items():
            if option not in shown:
                notes[f"{option} is {one!r} in A and {other!r} in B, with no effect so far."] = None
        if self._unreplayed:
            notes[
                f"The steps of {listing(self._unreplayed, 3)} cannot be replayed from samples. "
                "Known options were compared, or else the steps themselves, within "
                f"{_UNREPLAYED:.0e}."
            ] = None
