"""Measure how far apart two runs' gradients are at one step, and judge that against rounding.

Another batch, loss or forward pass changes every gradient, so the tensor that agrees best is held
to a tight tolerance. Each of the others may be a few times further off. It may be more only where
the records show that rounding carried a unit of a later layer across a kink, such as ReLU's.

At the first step, the tolerance rises to ten times the rounding that the forward pass shows or the
softmax explains. Later it rises to 30 times the median gap of the steps before, or 5 times their
largest. A gradient that is only noise, as of a bias before a norm, is left out. A gap above the
limit is a difference if it has a known cause, is in every tensor, exceeds `CERTAIN_GAP`, or changes
a norm more than a direction. Any other is inconclusive.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.samples import gap, norm
from polyopt.diff.gradient_causes import Norms
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep, tensor_steps
from polyopt.model.arrays import NumpyArray, last_digit, numpy_dtype

FIRST_STEP_TOLERANCE, TOLERANCE = 3e-5, 1e-3
CERTAIN_GAP = 0.1  # A smaller gap in only some tensors may come from a kink that no record shows.
OVER_BEST = 3  # Any tensor may exceed the tolerance so many times.
_MIN_ELEMENTS = 8  # With fewer elements, a gradient's direction says nothing.
_MANY_ELEMENTS = 64  # With this many, a jump at a kink changes the direction more than the norm.


class TensorGap(NamedTuple):
    """How one tensor's gradients differ at one step."""

    name: str
    gap: float
    ratio: float  # B's norm over A's
    direction_gap: float  # the gap that remains once both are normalized
    norm_gap: float  # the gap between the samples' norms
    nonzeros: int
    cancellation: float = 1.0  # A gradient far smaller than the others has their rounding errors.


class StepGap(NamedTuple):
    """How all gradients differ at one step."""

    differing: list[str]
    doubtful: list[str]  # They are further apart than rounding and the crossed kinks explain.
    at_kinks: list[str]  # Crossed kinks explain these.
    ratio: float  # the median over the tensors
    is_multiple: bool  # Whether dividing B's by `ratio` brings all within rounding of A's.
    direction_gap: float  # the median, too
    median: float
    largest: float
    tolerance: float


def gradient_eps(grads: Sequence[NumpyArray]) -> float:
    """Return the gradients' precision. Under autocast, float32 ones hold half-precision values."""
    telling = [x for x in grads if np.unique(x).size >= 32]
    halves = [
        np.zeros(0, half)
        for half in map(numpy_dtype, ("bfloat16", "float16"))
        if 2 * sum(np.array_equal(x.astype(half), x) for x in telling) > len(telling)
    ]
    return max(map(last_digit, [*grads, *halves]), default=0.0)


def tensor_gaps(
    pairs: Sequence[TensorPair], steps: Sequence[RecordedStep], eps: float, recent_norms: Norms
) -> list[TensorGap]:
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
        norm_gap, sample_gap = gap(np.array(norm_a), np.array(norm_b)), gap(grad_a, grad_b)
        nonzeros, sampled = int(np.count_nonzero(grad_a)), max(norm_a, norm_b)
        if pair.one_to_one and not math.isnan(a.grad_norm + b.grad_norm):
            norm_a, norm_b, count = a.grad_norm, b.grad_norm, math.prod(pair.mapped_shape)
        larger = max(norm_a, norm_b)
        if sampled < 1e-4 * larger * math.sqrt(grad_a.size / max(count, 1)):
            # The sample has missed the rows that were used, as it can in an embedding.
            direction_gap, norm_gap, sample_gap, nonzeros = 0.0, 0.0, 0.0, 0
        if count < _MIN_ELEMENTS and any(5 * larger < each[name] for each in recent_norms):
            continue
        measured = TensorGap(
            name,
            gap=max(sample_gap, abs(norm_a - norm_b) / (larger or 1)),
            ratio=norm_b / norm_a if norm_a else math.inf,
            direction_gap=direction_gap,
            norm_gap=norm_gap,
            nonzeros=nonzeros,
        )
        found.append((larger / math.sqrt(max(count, 1)), measured))
    usual = statistics.median([rms for rms, _ in found if rms] or [0])
    return [
        measured._replace(cancellation=max(1.0, 0.1 * usual / rms))
        for rms, measured in found
        # A small gradient that points the same way in both runs is no noise.
        if rms > usual * max(1e-3, 10 * eps)
        or (rms and measured.nonzeros >= _MIN_ELEMENTS and measured.direction_gap < 0.1)
    ]


def _is_rescaled(tensor: TensorGap, tolerance: float) -> bool:
    """Return whether a gradient's norm differs clearly more than its direction."""
    limit = max(TOLERANCE, tolerance, 2 * tensor.direction_gap)
    if tensor.nonzeros >= _MANY_ELEMENTS and tensor.norm_gap > limit:
        return True
    return abs(tensor.ratio - 1) > max(1e-2, tolerance, 10 * tensor.direction_gap)


def step_gap(gaps: Sequence[TensorGap], tolerance: float, kinks: Mapping[str, float]) -> StepGap:
    """`kinks` has the gap that crossed kinks explain in each tensor."""
    if not gaps:
        return StepGap([], [], [], 1.0, False, 0.0, 0.0, 0.0, tolerance)

    def is_beyond(tensor: TensorGap, size: float, kink: float) -> bool:
        return size > OVER_BEST * tolerance * tensor.cancellation + kink

    large = [x for x in gaps if x.nonzeros >= _MIN_ELEMENTS]
    ratio = statistics.median_low([x.ratio for x in gaps])
    direction_gap = statistics.median_low([x.direction_gap for x in large or gaps])
    best = min(x.direction_gap for x in large) if large else min(x.gap for x in gaps)
    all_rescaled = abs(ratio - 1) > max(TOLERANCE, tolerance, 3 * direction_gap)
    doubtful = [x for x in gaps if is_beyond(x, x.gap, kinks.get(x.name, 0.0))]
    if best > tolerance + min(kinks.get(x.name, 0.0) for x in gaps) or all_rescaled:
        differing = [x for x in gaps if x.gap > tolerance]
    else:
        certain = max(CERTAIN_GAP, 10 * tolerance)
        differing = [x for x in doubtful if x.gap > certain * x.cancellation**0.5]
        differing = differing or [x for x in doubtful if x in large and _is_rescaled(x, tolerance)]
    is_multiple = 0 < ratio < math.inf and not any(
        is_beyond(x, max(x.direction_gap, abs(x.ratio / ratio - 1)), kinks.get(x.name, 0.0))
        for x in gaps
    )
    return StepGap(
        differing=[x.name for x in differing],
        doubtful=[x.name for x in doubtful],
        at_kinks=[x.name for x in gaps if is_beyond(x, x.gap, 0.0) and x not in doubtful],
        ratio=ratio,
        is_multiple=is_multiple,
        direction_gap=direction_gap,
        median=statistics.median_low([x.gap for x in gaps]),
        largest=max(x.gap for x in gaps),
        tolerance=tolerance,
    )
