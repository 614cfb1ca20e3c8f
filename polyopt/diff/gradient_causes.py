"""Recognize common reasons for different gradients: batches, clipping and an L2 penalty."""

import itertools
import math
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.run_record import Pass
from polyopt.checkpoint.samples import gap
from polyopt.diff.causes import SIDES, Cause
from polyopt.diff.pairs import TensorPair
from polyopt.diff.replay import RecordedStep, TensorStep, tensor_steps

Passes = Sequence[Sequence[Pass]]  # each step's forward passes
Norms = Sequence[Mapping[str, float]]  # each step's gradient norms, by tensor
_NORM_TOLERANCE = 5e-4  # A float32 norm of a large model is no more accurate.
_TIGHT_NORM_TOLERANCE = 3e-5


def _same_input(a: Pass, b: Pass) -> bool:
    """Compare with a tolerance, since each framework rounds differently as it prepares a batch."""
    same_norm = math.isclose(a.norm, b.norm, rel_tol=1e-5)
    return a.size == b.size and same_norm and abs(a.total - b.total) <= 1e-4 * a.norm


def _combined(passes: Sequence[Pass]) -> Pass:
    size, total = sum(x.size for x in passes), sum(x.total for x in passes)
    return Pass(True, size, total, math.hypot(*(x.norm for x in passes)))


def _same_batch(a: Sequence[Pass], b: Sequence[Pass]) -> bool:
    """Compare totals, since one run may split a batch into micro-batches."""
    return _same_input(_combined(a), _combined(b))


def training_passes(passes: Sequence[Pass]) -> list[Pass]:
    """Leave out an evaluation between two steps."""
    return [each for each in passes if each.training == passes[-1].training]


def batches_vary(passes: Passes) -> bool:
    """Return whether a run may have seen more than one batch."""
    return not all(each and _same_batch(each, passes[0]) for each in passes)


def batch_cause(passes: Sequence[Passes]) -> Cause | None:
    """Return a cause for the first step at which the two runs' data differ."""
    differing = (
        at
        for at, (a, b) in enumerate(zip(*passes, strict=True))
        if a and b and not _same_batch(a, b) and not _same_input(a[-1], b[-1])
    )
    at = next(differing, None)
    if at is None:
        return None
    for side, name in enumerate(SIDES):
        own, other = passes[side], passes[1 - side]
        extra = own[at][: -len(other[at])]
        if any(_same_input(x, other[at][-1]) for x in extra) and len(own[at]) > min(map(len, own)):
            message = (
                f"{name} ran a batch and took no step on it, as when a loss scaler meets an "
                "overflow."
            )
            fix = f"Start {name}'s loss scale lower, or restore its scaler's state."
            return Cause("skipped_step", at + 1, "gradient", message, fix)
    steps_in_b = [n for n, b in enumerate(passes[1], 1) if b and _same_batch(b, passes[0][at])]
    if steps_in_b:
        message = (
            f"The batches come in another order: that of A's step {at + 1} is B's at step "
            f"{steps_in_b[0]}."
        )
    else:
        message = (
            "The models are given different batches: other data, another order, or other "
            "preparation."
        )
    fix = "Give both runs the same batches: turn shuffling off, or save one order for both."
    return Cause("batch", at + 1, "gradient", message, fix)


class DetectedClipping(NamedTuple):
    """Clipping that shows in a run's gradients, whose norm then stops at a round number."""

    how: str
    limit: float
    scopes: Sequence[Collection[str]]  # the sets of tensors whose norm reaches the limit

    def __str__(self) -> str:
        return f"clips {self.how} to {self.limit:g}"


def total_norms(norms: Norms, names: Collection[str]) -> list[float]:
    """Return, for each step, the norm of these tensors' gradients together."""
    return [math.hypot(*(step.get(name, 0.0) for name in names)) for step in norms]


def clipped_value(tensors: Iterable[TensorStep]) -> float:
    """Return the largest magnitude in a step's gradients if several elements have it, or else 0."""
    grads = [each.grad.ravel() for each in tensors if each.grad is not None]
    sizes = np.abs(np.concatenate([[0.0], *grads]))
    return float(sizes.max()) if np.count_nonzero(sizes == sizes.max()) > 2 else 0.0


def _round_limit(sizes: Sequence[float], single_digits: int, varied: bool) -> float | None:
    """Return the round number at which the sizes stop, if there is one.

    The more steps reach a limit, the more significant digits it may have. `single_digits` is how
    many it may have if only one step does.
    """
    top = max(sizes)
    if not 0 < top < math.inf:
        return None
    hits = sum(each > top * (1 - _NORM_TOLERANCE) for each in sizes)
    digits = min(hits, 3) if hits > 1 else single_digits
    if hits == 1 and not digits:
        return None
    limit = float(f"{top:.{digits}g}")
    if varied or limit == float(f"{top:.1g}"):
        return limit if abs(limit - top) < _NORM_TOLERANCE * top else None
    # On one batch at a small learning rate any norm is steady, and near a number of three digits.
    exact_hits = sum(abs(limit - each) < _TIGHT_NORM_TOLERANCE * top for each in sizes)
    return limit if exact_hits == hits else None


def detect_clipping(
    norms: Norms, groups: Sequence[Collection[str]], values: Sequence[float], varied: bool
) -> DetectedClipping | None:
    """Recognize one run's clipping. `values` has each step's `clipped_value`.

    `varied` is false if every step had the same batch.
    """
    everything = [name for group in groups for name in group]
    value_limit = _round_limit(values, 1, varied)
    if value_limit and np.count_nonzero(values):
        return DetectedClipping("each element", value_limit, [everything])
    found = []
    for how, scopes, digits in (
        ("all gradients by one norm", [everything], 1),
        ("each group by its own norm", groups, 0),
        ("each tensor by its own norm", [[name] for name in everything], 0),
    ):
        totals = [total_norms(norms, scope) for scope in scopes]
        limits = [_round_limit(each, digits, varied) for each in totals]
        limit = max(filter(None, limits), default=0.0)
        if limit and all(max(each) < limit * (1 + _NORM_TOLERANCE) for each in totals):
            found.append(DetectedClipping(how, limit, list(itertools.compress(scopes, limits))))
    # Where every group is at its limit, their total is steady too, so the finest scopes win.
    return max(found, key=lambda each: len(each.scopes), default=None)


def penalty_cause(
    pairs: Sequence[TensorPair], steps: Sequence[RecordedStep], tolerance: float
) -> Cause | None:
    """Look for gradients that differ by a multiple of their weights, which rounding cannot do."""
    factors = {}
    for pair in pairs:
        a, b = tensor_steps(pair, steps)
        if a.grad is None or b.grad is None:
            continue
        grad_a, grad_b = pair.align(a.grad, b.grad)
        weight, _ = pair.align(a.before, b.before)
        if np.count_nonzero(weight) > 2 and gap(grad_a, grad_b) > tolerance:
            extra = grad_b - grad_a
            factor = float(extra @ weight / (weight @ weight))
            # A gradient that is parallel to its weight may only have been scaled.
            gap_if_scaled = gap(extra, grad_a * (extra @ grad_a / (grad_a @ grad_a or 1)))
            if gap(extra, factor * weight) < 0.02 * gap_if_scaled:
                factors[pair.names[0]] = factor
    if not factors:
        return None
    factor = statistics.median_low(factors.values())
    message = (
        f"{SIDES[factor > 0]}'s gradients have {abs(factor):.3g} times the weights added, as with "
        "an L2 penalty in its loss."
    )
    fix = "Give both losses the same penalty."
    return Cause("penalty", 1, "gradient", message, fix, tensors=list(factors))
