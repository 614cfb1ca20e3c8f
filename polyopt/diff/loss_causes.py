"""Recognize faults in the loss and the loop, where the forward passes agree.

A cross-entropy that is fitted to the logits' gradient shows the smoothing, the labels, the ignored
rows and the divisor. Dividing a loss is advised only if that factor brings every gradient and the
loss together, and holds at the next step.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from polyopt.checkpoint.layer_samples import CrossEntropy, LayerSamples
from polyopt.checkpoint.samples import gap, norm
from polyopt.diff.causes import SIDES, Cause
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep, tensor_steps

Losses = tuple[float, float]
_COMPARE_LOSSES = (
    "Compare their terms, labels, class weights, label smoothing, ignore_index and reduction."
)


def step_losses(samples: Sequence[LayerSamples]) -> Losses | None:
    """Return each run's loss, summed over its backward passes, if both are known."""
    a, b = (sum(each.losses) if each.losses else math.nan for each in samples)
    return (a, b) if math.isfinite(a) and math.isfinite(b) else None


def _without_loss_scale(ratio: float) -> float:
    """A loss scaler multiplies the loss by a power of two, and divides the gradients again."""
    power = round(math.log2(ratio)) if 0 < ratio < math.inf else 0
    return ratio / 2.0**power if abs(power) > 1 else ratio


def losses_differ(losses: Losses | None, tolerance: float) -> bool:
    if not losses:
        return False
    a, b = losses
    b = a * _without_loss_scale(b / a) if a else b
    return abs(a - b) > tolerance * max(abs(a), abs(b), 0.1)


def _label_cause(number: int, a: Sequence[int], b: Sequence[int]) -> Cause | None:
    if len(a) != len(b) or a == b:
        return None
    unlike = [(x, y) for x, y in zip(a, b, strict=True) if x != y]
    if any(min(each) >= 0 for each in unlike):
        message = f"The labels differ, in {len(unlike)} of {len(a)} rows of the logits."
        if a[1:] and np.mean(np.equal(a[1:], b[:-1]) | np.equal(a[:-1], b[1:])) > 0.7:
            message += " One run shifts them by a position."
        return Cause("labels", number, "loss", message, "Give both losses the same labels.")
    side = int(unlike[0][1] < 0)
    labels = {each[1 - side] for each in unlike if each[side] < 0}
    count = sum(each[side] < 0 for each in unlike)
    message = f"{SIDES[side]}'s loss ignores {count} of {len(a)} rows that the other's counts."
    if len(labels) == 1:
        message += f" They have the label {labels.pop()}."
    fix = "Give both losses the same ignore_index, or the same mask."
    return Cause("ignore_index", number, "loss", message, fix)


def cross_entropy_cause(number: int, fits: Sequence[CrossEntropy | None]) -> Cause | None:
    """Compare the cross-entropies that reproduce each run's gradient of the logits."""
    a, b = fits
    if not (a and b):
        return None
    if abs(a.label_smoothing - b.label_smoothing) > max(1e-3, 10 * a.rounding, 10 * b.rounding):
        in_a, in_b = (abs(round(each.label_smoothing, 3)) for each in (a, b))
        message = f"The label smoothing differs: {in_a:g} in A, {in_b:g} in B."
        fix = f"Give B's cross-entropy label_smoothing={in_a:g}."
        return Cause("label_smoothing", number, "loss", message, fix)
    return _label_cause(number, a.labels, b.labels)


def loss_cause(number: int, losses: Losses | None) -> Cause:
    """Return the cause for losses that differ in a way that is not known."""
    values = " They are {:.7g} in A and {:.7g} in B.".format(*losses) if losses else ""
    message = f"The losses make something else of the same output.{values}"
    return Cause("loss", number, "loss", message, _COMPARE_LOSSES)


def extra_term_cause(number: int, losses: Losses) -> Cause:
    """Return the cause for losses that differ, and yet give the output the same gradient."""
    a, b = losses
    extra = a * _without_loss_scale(b / a) - a if a else b
    message = (
        f"{SIDES[extra > 0]}'s loss is {abs(extra):.3g} larger, by a term that does not come from "
        "the model's first output, such as an auxiliary loss or another head's."
    )
    fix = "Give both losses the same terms, with the same weights."
    return Cause("auxiliary_loss", number, "loss", message, fix)


def scale_cause(
    number: int, ratios: Sequence[float], losses: Losses | None, fits: Sequence[CrossEntropy | None]
) -> Cause:
    """Describe gradients that one factor brings together. `ratios` has it for some steps."""
    ratio = ratios[0]
    larger, times = SIDES[ratio > 1], max(ratio, 1 / ratio)
    message = f"{larger}'s gradients are {times:.4g} times the other's"
    if losses and losses_differ((losses[0] * ratio, losses[1]), 1e-2 * min(times - 1, 1)):
        message += ", but its loss is not."
        fix = (
            "Look for code that scales the gradients. Label smoothing does the same while all "
            "logits are equal."
        )
    elif len(ratios) > 1:
        message += f", and at the next step {ratios[1] ** (1 if ratio > 1 else -1):.4g} times."
        if (a := fits[0]) and (b := fits[1]):
            message += (
                f" A's cross-entropy divides by {1 / a.weight:.4g} and B's by {1 / b.weight:.4g}, "
                f"for {sum(x >= 0 for x in a.labels)} rows that are not ignored."
            )
        fix = "Have both losses divide by the same count, such as that of the tokens."
    else:
        message += ", as with a summed loss against a mean."
        fix = (
            f"Divide {larger}'s loss by {times:.4g}: check its reduction, accumulation and "
            "loss scale."
        )
    return Cause("scale", number, "gradient", message, fix)


def uncleared_cause(
    number: int,
    pairs: Sequence[TensorPair],
    previous: Sequence[RecordedStep],
    steps: Sequence[RecordedStep],
) -> Cause | None:
    """Look for gradients that are the other run's plus their own last ones, clipped or not."""
    sides = {}
    for pair in pairs:
        both, before = tensor_steps(pair, steps), tensor_steps(pair, previous)
        if any(each.grad is None for each in (*both, *before)):
            continue
        now, last = (pair.align(a.grad, b.grad) for a, b in (both, before))
        if np.count_nonzero(now[0]) < 8 or not all(map(np.any, last)):
            continue
        fitting = []
        for side in (0, 1):
            terms = np.stack([last[side], now[1 - side]], axis=1)
            factors = np.linalg.lstsq(terms, now[side], rcond=None)[0]
            scaled = now[1 - side] * norm(now[side]) / (norm(now[1 - side]) or 1)
            limit = 0.25 * gap(scaled, now[side])
            if factors.min() > 0 and gap(terms @ factors, now[side]) < limit:
                fitting.append(side)
        sides[pair.names[0]] = fitting[0] if len(fitting) == 1 else -1
    if not sides or (side := statistics.mode(sides.values())) < 0:
        return None
    message = f"{SIDES[side]}'s gradients are never cleared: they still hold the last step's."
    fix = f"Clear {SIDES[side]}'s gradients after each step, with zero_grad() or clear_grad()."
    return Cause("not_cleared", number, "gradient", message, fix, tensors=list(sides))
