"""Compare what two runs' models were called with."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.run_record import Pass
from polyopt.diff.causes import SIDES, Cause

Passes = Sequence[Sequence[Pass]]  # for each step


def _alike(one: Pass, other: Pass) -> bool:
    """Each framework rounds in its own way as it prepares a batch."""
    near = math.isclose(one.norm, other.norm, rel_tol=1e-5)
    return one.size == other.size and near and abs(one.total - other.total) <= 1e-4 * one.norm


def _same(one: Sequence[Pass], other: Sequence[Pass]) -> bool:
    """One run may take a batch in several parts."""
    sums = [
        Pass(
            True,
            sum(x.size for x in own),
            sum(x.total for x in own),
            math.hypot(*(x.norm for x in own)),
        )
        for own in (one, other)
    ]
    return _alike(*sums)


def training_passes(passes: Sequence[Pass]) -> list[Pass]:
    """Leave out an evaluation between two steps."""
    return [each for each in passes if each.training == passes[-1].training]


def varies(passes: Passes) -> bool:
    """Whether a run may have had more than one batch."""
    return not all(each and _same(each, passes[0]) for each in passes)


def batch_cause(passes: Sequence[Passes]) -> Cause | None:
    """Return the first step whose data differs."""
    pairs = list(zip(*passes, strict=True))
    at = next(
        (
            at
            for at, x in enumerate(pairs)
            if all(x) and not _same(*x) and not _alike(x[0][-1], x[1][-1])
        ),
        None,
    )
    if at is None:
        return None
    for side, name in enumerate(SIDES):
        own, other = passes[side], passes[1 - side]
        extra = own[at][: -len(other[at])]
        if any(_alike(x, other[at][-1]) for x in extra) and len(own[at]) > min(map(len, own)):
            words = (
                f"{name} ran a batch and took no step on it, as when a loss scaler meets an "
                "overflow."
            )
            fix = f"Start {name}'s loss scale lower, or restore its scaler's state."
            return Cause("skipped_step", at + 1, "gradient", words, fix)
    places = [n for n, each in enumerate(passes[1], 1) if each and _same(each, passes[0][at])]
    fix = "Give both runs the same batches: turn shuffling off, or save one order for both."
    words = (
        "The models are given different batches: other data, another order, or other preparation."
    )
    if places:
        words = (
            f"The batches come in another order: that of A's step {at + 1} is B's at step "
            f"{places[0]}."
        )
    return Cause("batch", at + 1, "gradient", words, fix)


Norms = Sequence[Mapping[str, float]]  # for each step, by tensor
_NEAR = 5e-4  # A float32 norm of a large model is no better.
_EXACT = 3e-5


class Cap(NamedTuple):
    """`scopes` are the sets of tensors whose norm stops at `limit`."""

    how: str
    limit: float
    scopes: Sequence[Collection[str]]

    def __str__(self) -> str:
        return f"clips {self.how} to {self.limit:g}"


def totals(norms: Norms, names: Collection[str]) -> list[float]:
    return [math.hypot(*(step.get(name, 0.0) for name in names)) for step in norms]


def _limit(sizes: Sequence[float], digits: int, varied: bool) -> float | None:
    """`digits` is how many a limit may have if only one step has reached it."""
    top = max(sizes)
    if not 0 < top < math.inf:
        return None
    hits = sum(each > top * (1 - _NEAR) for each in sizes)
    if hits == 1 and not digits:
        return None
    limit = float(f"{top:.{3 if hits > 2 else 2 if hits > 1 else digits}g}")
    if varied or limit == float(f"{top:.1g}"):
        return limit if abs(limit - top) < _NEAR * top else None
    # On one batch at a small rate any norm is steady, and near some number of three digits.
    return limit if sum(abs(limit - each) < _EXACT * top for each in sizes) == hits else None


def cap_of(
    norms: Norms, groups: Sequence[Collection[str]], peaks: Sequence[float], varied: bool
) -> Cap | None:
    """`peaks` has each step's largest element, where several have that size.

    `varied` is false if every step had the same batch.
    """
    everything = [name for group in groups for name in group]
    if (peak := _limit(peaks, 1, varied)) and np.count_nonzero(peaks):
        return Cap("each element", peak, [everything])
    found = []
    for how, scopes, digits in (
        ("all gradients by one norm", [everything], 1),
        ("each group by its own norm", groups, 0),
        ("each tensor by its own norm", [[name] for name in everything], 0),
    ):
        limits = [_limit(totals(norms, each), digits, varied) for each in scopes]
        limit = max(filter(None, limits), default=0.0)
        if limit and all(max(totals(norms, each)) < limit * (1 + _NEAR) for each in scopes):
            found.append(Cap(how, limit, list(itertools.compress(scopes, limits))))
    # Where every group is at its limit, their sum is steady too.
    return max(found, key=lambda each: len(each.scopes), default=None)
