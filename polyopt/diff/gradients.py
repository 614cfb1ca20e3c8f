"""Find the first step whose gradients differ by more than accumulated rounding explains.

A gradient jumps where rounding carries a unit across a kink, such as ReLU's. That leaves the layers
after it alone, while another batch, loss or forward pass changes every gradient. So the tensor that
agrees best is held to a tight tolerance, and each of the others to a loose one.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.run_record import Pass
from polyopt.checkpoint.samples import gap, norm
from polyopt.diff.causes import SIDES, Cause, Causes, Stage
from polyopt.diff.gradient_causes import (
    DetectedClipping,
    Norms,
    batch_cause,
    batches_vary,
    clipped_value,
    detect_clipping,
    penalty_cause,
    total_norms,
    training_passes,
)
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep, tensor_steps
from polyopt.errors import listing
from polyopt.model.arrays import NumpyArray, last_digit, numpy_dtype

_FIRST_STEP_TOLERANCE, _TOLERANCE, _LOOSE_TOLERANCE = 3e-5, 1e-3, 0.1
_MIN_ELEMENTS = 8  # With fewer elements, a gradient's direction says nothing.
_MANY_ELEMENTS = 64  # With this many, a jump at a kink changes the direction more than the norm.


class _TensorGap(NamedTuple):
    """How one tensor's gradients differ at one step."""

    name: str
    gap: float
    ratio: float  # B's norm over A's
    direction_gap: float  # the gap that remains once both are normalized
    norm_gap: float  # the gap between the samples' norms
    nonzeros: int


class _StepGap(NamedTuple):
    """How all gradients differ at one step."""

    differing: list[str]
    doubtful: list[str]  # They are further apart than a kink is likely to take them.
    ratio: float  # the median over the tensors
    direction_gap: float  # likewise
    median: float
    largest: float
    tolerance: float


def _gradient_eps(grads: Sequence[NumpyArray]) -> float:
    """Return the gradients' precision. Under autocast, float32 ones hold half-precision values."""
    telling = [x for x in grads if np.unique(x).size >= 32]
    halves = [
        np.zeros(0, half)
        for half in map(numpy_dtype, ("bfloat16", "float16"))
        if 2 * sum(np.array_equal(x.astype(half), x) for x in telling) > len(telling)
    ]
    return max(map(last_digit, [*grads, *halves]), default=0.0)


def _tensor_gaps(
    pairs: Sequence[TensorPair], steps: Sequence[RecordedStep], eps: float, recent_norms: Norms
) -> list[_TensorGap]:
    """Measure each pair's gradients. `recent_norms` are A's, from the last few steps.

    This leaves out a gradient that is only rounding noise, such as that of a bias before a
    normalization layer, and one of a few elements while it passes through zero.
    """
    found = []
    for pair in pairs:
        a, b = tensor_steps(pair, steps)
        if a.grad is None or b.grad is None:
            continue
        name = pair.names[0]
        grad_a, grad_b = pair.align(a.grad, b.grad)
        norm_a, norm_b, count = norm(grad_a), norm(grad_b), grad_a.size
        direction_gap = gap(grad_a / (norm_a or 1), grad_b / (norm_b or 1))
        norm_gap = gap(np.array(norm_a), np.array(norm_b))
        if pair.one_to_one and not math.isnan(a.grad_norm + b.grad_norm):
            norm_a, norm_b, count = a.grad_norm, b.grad_norm, math.prod(pair.mapped_shape)
        larger = max(norm_a, norm_b)
        if count < _MIN_ELEMENTS and any(5 * larger < each[name] for each in recent_norms):
            continue
        measured = _TensorGap(
            name,
            gap=max(gap(grad_a, grad_b), abs(norm_a - norm_b) / (larger or 1)),
            ratio=norm_b / norm_a if norm_a else math.inf,
            direction_gap=direction_gap,
            norm_gap=norm_gap,
            nonzeros=int(np.count_nonzero(grad_a)),
        )
        found.append((larger / math.sqrt(max(count, 1)), measured))
    noise = statistics.median([rms for rms, _ in found if rms] or [0]) * max(1e-3, 10 * eps)
    return [measured for rms, measured in found if rms > noise]


def _is_rescaled(tensor: _TensorGap, tolerance: float) -> bool:
    """Return whether a gradient's norm differs clearly more than its direction."""
    limit = max(_TOLERANCE, tolerance, 2 * tensor.direction_gap)
    if tensor.nonzeros >= _MANY_ELEMENTS and tensor.norm_gap > limit:
        return True
    return abs(tensor.ratio - 1) > max(1e-2, tolerance, 10 * tensor.direction_gap)


def _step_gap(gaps: Sequence[_TensorGap], tolerance: float) -> _StepGap:
    if not gaps:
        return _StepGap([], [], 1.0, 0.0, 0.0, 0.0, tolerance)
    large = [x for x in gaps if x.nonzeros >= _MIN_ELEMENTS]
    ratio = statistics.median_low([x.ratio for x in gaps])
    direction_gap = statistics.median_low([x.direction_gap for x in large or gaps])
    best = min(x.direction_gap for x in large) if large else min(x.gap for x in gaps)
    all_rescaled = abs(ratio - 1) > max(_TOLERANCE, tolerance, 3 * direction_gap)
    if best > tolerance or all_rescaled:
        differing = [x for x in gaps if x.gap > tolerance]
    else:
        differing = [x for x in gaps if x.gap > max(_LOOSE_TOLERANCE, 10 * tolerance)]
        differing = differing or [x for x in large if _is_rescaled(x, tolerance)]
    # The fraction of units that cross a kink is about the rounding error, and the gap is its root.
    kink_limit = max(3e-2, 30 * math.sqrt(best), 10 * tolerance)
    return _StepGap(
        differing=[x.name for x in differing],
        doubtful=[x.name for x in gaps if x.gap > kink_limit],
        ratio=ratio,
        direction_gap=direction_gap,
        median=statistics.median_low([x.gap for x in gaps]),
        largest=max(x.gap for x in gaps),
        tolerance=tolerance,
    )


def _last_comparable_step(cause: Cause) -> int:
    """Return the last step at which both runs have the same weights, in spite of a cause."""
    if cause.stage == "start":
        return 1 if cause.kind in ("state", "count") else 0
    if cause.kind == "outside":  # The weights may have been changed before the forward pass.
        return cause.step - 1
    return cause.step


@dataclass
class _RunGradients:
    """What is kept of one run's gradients. All but `groups` have an entry for each step."""

    norms: list[dict[str, float]] = field(default_factory=list)
    raw_norms: list[float] = field(default_factory=list)  # before the optimizer's own clipping
    clipped_values: list[float] = field(default_factory=list)
    passes: list[list[Pass]] = field(default_factory=list)
    groups: list[tuple[str, ...]] = field(default_factory=list)

    def add(self, step: RecordedStep) -> None:
        self.norms.append({name: each.grad_norm for name, each in step.tensors.items()})
        self.raw_norms.append(math.hypot(*step.snapshot.gradient_norms.values()))
        self.clipped_values.append(clipped_value(step.tensors.values()))
        self.passes.append(training_passes(step.snapshot.passes))
        self.groups = [group.parameters for group in step.snapshot.run.groups]

    def clipping(self) -> DetectedClipping | None:
        varied = batches_vary(self.passes)
        return detect_clipping(self.norms, self.groups, self.clipped_values, varied)


class GradientComparison:
    """Call `add` for each step. Call `finish` last, since other causes explain later gradients."""

    def __init__(self, pairs: Sequence[TensorPair], causes: Causes) -> None:
        self._pairs, self._causes = pairs, causes
        self._runs = [_RunGradients() for _ in SIDES]
        self._missing_gradients: list[tuple[Cause, str]] = []
        self._penalty: Cause | None = None
        self.steps: list[_StepGap] = []

    def add(self, number: int, steps: Sequence[RecordedStep]) -> None:
        for run, step in zip(self._runs, steps, strict=True):
            run.add(step)
        for pair in self._pairs:
            self._check_both_train(number, pair, steps)
        eps = max(_gradient_eps(list(step.snapshot.gradients.values())) for step in steps)
        accumulated = [max(30 * step.median, 5 * step.largest) for step in self.steps[-3:]]
        tolerance = max(_FIRST_STEP_TOLERANCE if number == 1 else _TOLERANCE, 4 * eps, *accumulated)
        gaps = _tensor_gaps(self._pairs, steps, eps, self._runs[0].norms[-4:-1])
        self.steps.append(_step_gap(gaps, tolerance))
        if number == 1:
            self._penalty = penalty_cause(self._pairs, steps, tolerance)

    def _check_both_train(
        self, number: int, pair: TensorPair, steps: Sequence[RecordedStep]
    ) -> None:
        both = tensor_steps(pair, steps)
        side = int(both[1].grad is None)
        untrained, trained, name = both[side], both[1 - side], SIDES[side]
        if untrained.grad is not None or trained.grad is None:
            return
        if trained.grad_norm == 0 and np.array_equal(trained.before, trained.after):
            return
        if steps[side].snapshot.run.tensors[pair.names[side]].role == "frozen":
            message, fix = f"{name} has these tensors frozen.", "Freeze the same layers in both."
            cause = Cause("frozen", number, "gradient", message, fix, 2.0)
            self._causes.add(cause, pair.names[:1], name)
        elif untrained.group is None:
            message = f"{name}'s optimizer does not hold these tensors."
            cause = Cause("frozen", number, "update", message, "Give both the same.", 1.0)
            self._causes.add(cause, pair.names[:1], name)
        else:
            message = f"{name} has no gradient for these tensors, and leaves them alone."
            if trained.grad_norm == 0:
                message += " The other steps them with a gradient of zero."
            fix = "Look for a detached branch, or leave unused tensors out of both optimizers."
            cause = Cause("no_gradient", number, "gradient", message, fix)
            self._missing_gradients.append((cause, pair.names[0]))

    def _clipping_cause(self, clippings: Sequence[DetectedClipping | None]) -> Cause | None:
        """Return a cause for the first step at which only one run's gradients are clipped."""
        if str(clippings[0]) == str(clippings[1]):
            return None
        found = []
        for side, clipping in enumerate(clippings):
            if clipping is None:
                continue
            run, other_run = self._runs[side], self._runs[1 - side]
            for scope in map(set, clipping.scopes):
                pairs = [pair for pair in self._pairs if pair.names[side] in scope]
                norms = total_norms(run.norms, {pair.names[side] for pair in pairs})
                others = total_norms(other_run.norms, {pair.names[1 - side] for pair in pairs})
                for at, (own, other) in enumerate(zip(norms, others, strict=True)):
                    at_limit = run.clipped_values[at] or own > 0.999 * clipping.limit
                    if at_limit and not other - own <= 1e-3 * own:
                        found.append((at, [pair.names[0] for pair in pairs]))
        if not found:
            return None
        at, names = min(found)
        a, b = self._runs
        in_optimizer = math.isclose(a.raw_norms[at], b.raw_norms[at], rel_tol=1e-3)
        stage: Stage = "update" if in_optimizer else "gradient"
        in_a, in_b = (each or "does not clip, as far as these steps show" for each in clippings)
        fix = (
            "Clip alike in both. Each polyopt Optimizer takes max_grad_norm=, for one norm over "
            "all groups."
        )
        tensors = self.steps[at].differing or names
        return Cause("clipping", at + 1, stage, f"A {in_a}. B {in_b}.", fix, 1.0, tensors)

    def _scale_cause(self, number: int, least_log_ratio: float) -> Cause | None:
        """Return a cause if one run's gradients are a multiple of the other's."""
        step = self.steps[number - 1]
        log_ratio = abs(math.log(step.ratio)) if 0 < step.ratio < math.inf else 0.0
        if not log_ratio > max(least_log_ratio, 10 * step.direction_gap):
            return None
        larger, times = SIDES[step.ratio > 1], max(step.ratio, 1 / step.ratio)
        message = (
            f"{larger}'s gradients are {times:.4g} times the other's, as with a summed loss "
            "against a mean."
        )
        fix = (
            f"Divide {larger}'s loss by {times:.4g}: check its reduction, accumulation and "
            "loss scale."
        )
        return Cause("scale", number, "gradient", message, fix, step.median, step.differing)

    def _model_cause(self, number: int) -> Cause:
        """Return the cause that remains when nothing else explains a step's gradients."""
        step = self.steps[number - 1]
        message = (
            "The gradients differ though the weights agree, so the models or the losses differ. "
            "A record cannot tell where."
        )
        fix = (
            "Move the model with export(..., probe=batch), which names the first layer that "
            "differs. If none does, compare the losses, the labels and dropout."
        )
        a, b = (run.passes[number - 1] for run in self._runs)
        if a and b and a[-1].training != b[-1].training:
            message += f" Only {SIDES[b[-1].training]}'s model is in training mode."
        if step.median < 0.03:
            message += " Mixed precision or TF32 on one side would give a gap of this size too."
        return Cause("model", number, "gradient", message, fix, step.median, step.differing)

    def finish(self) -> None:
        earlier = self._causes.in_order()
        comparable = min(map(_last_comparable_step, earlier), default=len(self.steps))
        first = next((n for n, x in enumerate(self.steps[:comparable], 1) if x.differing), None)
        clippings = [run.clipping() for run in self._runs]

        found = []
        if batch := batch_cause([run.passes for run in self._runs]):
            # Inputs may differ in form alone, so a batch counts unless its gradients are known to
            # agree. A loose tolerance hides a loss scaler's skipped step.
            step = self.steps[batch.step - 1]
            if batch.step > comparable or step.differing or step.tolerance > _LOOSE_TOLERANCE:
                found.append(batch)
        if (first or earlier) and (clipping := self._clipping_cause(clippings)):
            found.append(clipping)
        if self._penalty and comparable:
            found.append(self._penalty)

        # Freezing a layer changes the norm by which the others are clipped.
        frozen_and_clipped = any(clippings) and any(x.kind == "frozen" for x in earlier)
        explained = frozen_and_clipped or any(x.step <= (first or 1) for x in found)
        if first and not explained:
            found.append(self._scale_cause(first, 1e-3) or self._model_cause(first))
        elif not comparable and not explained and (scale := self._scale_cause(1, 0.3)):
            found.append(scale)  # A large factor shows even between different weights.

        for cause in found:
            step = self.steps[cause.step - 1]
            cause.effect = cause.effect or step.median
            self._causes.add(cause, step.differing)
        last = min([comparable or 1, *(x.step - 1 for x in found if x.kind != "model")])
        for cause, name in self._missing_gradients:
            if cause.step <= last:
                self._causes.add(cause, [name])
        if not self._causes.in_order():
            self._report_drift()

    def _report_drift(self) -> None:
        """Say how far rounding has taken gradients for which no cause was found."""
        if doubtful := self.steps[0].doubtful:
            self._causes.doubt(
                f"At step 1 the gradients of {listing(doubtful, 3)} are up to "
                f"{self.steps[0].largest:.0e} apart, though others agree. A small difference in "
                "the model does that, and so can rounding at a kink. Try another first batch."
            )
        largest = max(step.median for step in self.steps)
        uninformative = [
            number
            for number, step in enumerate(self.steps, 1)
            if step.tolerance > 1 and step.median > _LOOSE_TOLERANCE
        ]
        if uninformative:
            self._causes.doubt(
                f"By step {uninformative[0]}, rounding has grown so far that the gradients tell "
                "nothing. No step before it stands out, and the updates agree throughout."
            )
        elif largest > _TOLERANCE:
            self._causes.note(
                f"The gradients drift up to {largest:.0e} apart, but never faster than rounding "
                "grows."
            )
