"""Recognise clipping in a run's gradients, which then have a round number for their norm."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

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
