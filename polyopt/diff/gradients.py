"""Find the first step whose gradients differ by more than rounding explains, and say why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from polyopt.checkpoint.layer_samples import CrossEntropy
from polyopt.checkpoint.run_record import Pass
from polyopt.diff.causes import SIDES, Cause, Causes, Stage
from polyopt.diff.gradient_causes import (
    DetectedClipping,
    batch_cause,
    batches_vary,
    clipped_value,
    detect_clipping,
    penalty_cause,
    total_norms,
    training_passes,
)
from polyopt.diff.gradient_gaps import (
    CERTAIN_GAP,
    FIRST_STEP_TOLERANCE,
    TOLERANCE,
    StepGap,
    gradient_eps,
    step_gap,
    tensor_gaps,
)
from polyopt.diff.layers import LayerComparison
from polyopt.diff.loss_causes import (
    Losses,
    cross_entropy_cause,
    extra_term_cause,
    loss_cause,
    losses_differ,
    scale_cause,
    step_losses,
    uncleared_cause,
)
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep, tensor_steps
from polyopt.errors import listing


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

    def __init__(
        self, pairs: Sequence[TensorPair], layers: LayerComparison, causes: Causes
    ) -> None:
        self._pairs, self._layers, self._causes = pairs, layers, causes
        self._runs = [_RunGradients() for _ in SIDES]
        self._missing_gradients: list[tuple[Cause, str]] = []
        self._penalty: Cause | None = None
        self._uncleared: Cause | None = None
        self._previous: Sequence[RecordedStep] = ()
        self._fits: list[list[CrossEntropy | None]] = []
        self.losses: list[Losses | None] = []
        self.steps: list[StepGap] = []

    def add(self, number: int, steps: Sequence[RecordedStep]) -> None:
        for run, step in zip(self._runs, steps, strict=True):
            run.add(step)
        for pair in self._pairs:
            self._check_both_train(number, pair, steps)
        samples = [step.snapshot.model for step in steps]
        self.losses.append(step_losses(samples))
        self._fits.append([each.cross_entropy for each in samples])
        eps = max(gradient_eps(list(step.snapshot.gradients.values())) for step in steps)
        if 4 * eps > TOLERANCE:
            self._causes.qualify("Half precision hides small faults, so compare in float32 too.")
        tolerance = max(
            FIRST_STEP_TOLERANCE if number == 1 else TOLERANCE,
            4 * eps,
            10 * self._layers.rounding(number) if number == 1 else 0.0,
            *(10 * fit.rounding for fit in self._fits[-1] if fit and eps < 1e-6),
            *(max(30 * step.median, 5 * step.largest) for step in self.steps[-3:]),
        )
        gaps = tensor_gaps(self._pairs, steps, eps, self._runs[0].norms[-4:-1])
        self.steps.append(step_gap(gaps, tolerance, self._layers.kink_limits(samples)))
        if number == 1:
            self._penalty = penalty_cause(self._pairs, steps, tolerance)
        elif not (self._uncleared or any(x.differing for x in self.steps[:-1])):
            # Its replay is proof enough, even where rounding has loosened the tolerance.
            suspects = {*self.steps[-1].differing, *self.steps[-1].doubtful}
            suspects |= {x.name for x in gaps if self.steps[-1].median > CERTAIN_GAP < x.gap}
            pairs = [x for x in self._pairs if x.names[0] in suspects]
            self._uncleared = uncleared_cause(number, pairs, self._previous, steps)
        self._previous = steps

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

    def _clipping_cause(
        self, clippings: Sequence[DetectedClipping | None], diverged: int
    ) -> Cause | None:
        """Return a cause for the first step at which only one run's gradients are clipped.

        After the step at which the runs have `diverged`, a norm that is round once may be chance.
        """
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
        steps = {at + 1 for at, _ in found}
        if len(steps) < 2 and all(number > diverged for number in steps):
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

    def _scale_cause(self, number: int) -> Cause | None:
        """Return a cause if dividing one run's gradients by a number closes the gap."""
        step, *later = self.steps[number - 1 : number + 1]
        if not (
            step.is_multiple and abs(math.log(step.ratio)) > max(1e-3, 10 * step.direction_gap)
        ):
            return None
        others = [
            x.ratio
            for x in later
            if x.ratio and abs(x.ratio / step.ratio - 1) > max(2e-3, 10 * x.direction_gap)
        ]
        return scale_cause(
            number, [step.ratio, *others], self.losses[number - 1], self._fits[number - 1]
        )

    def _losses_differ(self, number: int) -> bool:
        return losses_differ(self.losses[number - 1], self.steps[number - 1].tolerance / 10)

    def _backwards(self, cause: Cause) -> Cause:
        """Add the first layer whose gradient differs to a cause, if the records show one."""
        step = self.steps[cause.step - 1]
        tensors, limit = step.differing or step.doubtful, max(step.tolerance, step.largest / 100)
        if not (layers := self._layers.first_backwards(cause.step, tensors, limit)):
            return cause
        message = f"{cause.cause} {self._layers.backwards(layers)}"
        return replace(cause, cause=message, layer=layers[0])

    def _known_cause(self, number: int) -> Cause | None:
        """Explain a step's gradients, given that the forward passes do not."""
        step, losses = self.steps[number - 1], self.losses[number - 1]
        if self._uncleared and self._uncleared.step == number:
            return self._uncleared
        if cause := self._layers.padding_cause(step.differing or step.doubtful):
            return replace(cause, step=number)
        # The gradient of the model's output shows whether the loss treats that output alike.
        at_output = [size for _, size in self._layers.gradient_gaps(number)[:1]]
        output_differs = any(size > step.tolerance for size in at_output)
        cause = cross_entropy_cause(number, self._fits[number - 1])
        if cause and (output_differs or cause.kind == "label_smoothing"):
            return cause
        # A factor that enters inside the model can scale all gradients too, as LoRA's alpha does.
        inside = any(size > step.median / 2 for _, size in self._layers.gradient_gaps(number))
        if (self._losses_differ(number) or not inside) and (cause := self._scale_cause(number)):
            return cause
        if output_differs:
            return loss_cause(number, losses)
        if at_output and losses and self._losses_differ(number):
            return self._backwards(extra_term_cause(number, losses))
        return None

    def _model_cause(self, number: int) -> Cause:
        """Return the cause that remains when nothing else explains a step's gradients."""
        if self._layers.sees_layers(number):
            message = "The forward passes agree, and the gradients do not."
            fix = (
                "Look there for a detached tensor, a gradient's hook, a backward of your own, or a "
                "factor on a branch that starts at zero, such as LoRA's alpha."
            )
            return self._backwards(Cause("model", number, "gradient", message, fix))
        message = (
            "The gradients differ though the weights agree, so the models or the losses differ. "
            "The records did not see the layers at that step, and cannot tell where."
        )
        fix = "Record both models uncompiled and with equal micro-batches, from just before it."
        a, b = (run.passes[number - 1] for run in self._runs)
        if a and b and a[-1].training != b[-1].training:
            message += f" Only {SIDES[b[-1].training]}'s model is in training mode."
        if self.steps[number - 1].median < 0.03:
            message += " Mixed precision or TF32 on one side would give a gap of this size too."
        return Cause("model", number, "gradient", message, fix)

    def _explain(self, comparable: int, found: list[Cause], explained: bool) -> None:
        """Add the cause of the first gradients that differ, unless one of `found` is that."""
        numbered = list(enumerate(self.steps[:comparable], 1))
        first = next((n for n, x in numbered if x.differing), None)
        # A small fault shows earlier in the gradients that rounding does not quite explain.
        earlier = next((n for n, x in numbered if x.doubtful and n < (first or math.inf)), None)
        uncleared = self._uncleared.step if self._uncleared else None
        for number in sorted(x for x in {earlier, first, uncleared} if x and x <= comparable):
            before = {x.kind for x in found if x.step <= number}
            if before & {"batch", "skipped_step"}:
                return
            if number != uncleared and self._layers.explain(number, self.steps[number - 1].median):
                return
            if before or explained:
                return
            if cause := self._known_cause(number):
                found.append(cause)
                return
        if first:
            found.append(self._model_cause(first))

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
            if batch.step > comparable or step.differing or step.tolerance > CERTAIN_GAP:
                found.append(batch)
        if (first or earlier) and (
            clipping := self._clipping_cause(clippings, first or max(comparable, 1))
        ):
            found.append(clipping)
        if self._penalty and comparable:
            found.append(self._penalty)

        # Freezing a layer changes the norm by which the others are clipped.
        frozen_and_clipped = any(clippings) and any(x.kind == "frozen" for x in earlier)
        self._explain(comparable, found, frozen_and_clipped)
        scale = abs(math.log(self.steps[0].ratio or 1))
        if not (comparable or found) and max(0.3, 10 * self.steps[0].direction_gap) < scale < 99:
            # A large factor shows even between different weights, but no replay can confirm it.
            self._causes.note(f"B's first gradients are {self.steps[0].ratio:.3g} times A's.")

        for cause in found:
            step = self.steps[cause.step - 1]
            cause.effect = cause.effect or step.median
            self._causes.add(cause, step.differing or step.doubtful)
        last = min([comparable or 1, *(x.step - 1 for x in found if x.kind != "model")])
        for cause, name in self._missing_gradients:
            if cause.step <= last:
                self._causes.add(cause, [name])
        self._layers.finish(self._causes)
        if not (self._causes.in_order() or self._causes.has_demoted):
            self._report_drift()
        self._layers.report_rest(self._causes, self.steps[0].median)

    def _report_drift(self) -> None:
        """Say how far rounding has taken gradients for which no cause was found."""
        for number, step in [x for x in enumerate(self.steps, 1) if x[1].doubtful][:1]:
            self._causes.doubt(
                f"At step {number} the gradients of {listing(step.doubtful, 3)} are up to "
                f"{step.largest:.0e} apart, though others agree. A small difference in the model "
                "does that, and so can rounding at a kink that the records do not show. Try "
                "other batches."
            )
        if (losses := self.losses[0]) and self._losses_differ(1):
            values = "The first losses are {:.7g} in A and {:.7g} in B".format(*losses)
            if self.steps[0].at_kinks:
                self._causes.doubt(f"{values}, and crossed kinks may hide what that changes.")
            else:
                self._causes.note(f"{values}, by a term or a factor that no gradient shows.")
        for number, step in [x for x in enumerate(self.steps, 1) if x[1].at_kinks][:1]:
            self._causes.note(
                f"At step {number} rounding carried some units across a kink, such as ReLU's. "
                f"That took earlier layers' gradients up to {step.largest:.0e} apart."
            )
        largest = max(step.median for step in self.steps)
        uninformative = [
            number for number, step in enumerate(self.steps, 1) if step.median > CERTAIN_GAP
        ]
        if uninformative:
            self._causes.doubt(
                f"By step {uninformative[0]}, rounding has grown so far that the gradients tell "
                "nothing. No step before it stands out, and the updates agree throughout. "
                "Record fewer steps."
            )
        elif largest > TOLERANCE:
            self._causes.note(
                f"The gradients drift up to {largest:.0e} apart, but never faster than rounding "
                "grows."
            )
