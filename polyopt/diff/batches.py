"""Compare what two runs' models were called with."""

import math
from collections.abc import Sequence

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
