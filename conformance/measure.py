"""How far two recorded runs are apart."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from conformance.problem import HALF_TYPES, PARAMETER


class MismatchError(AssertionError):
    """Two runs differ."""


def _rows(array):
    return array.astype(np.float64).reshape(len(array), -1)


def _spacing(values, dtype):
    """Return the distance between neighbouring numbers of a type, around each value."""
    limits = ml_dtypes.finfo(dtype)
    size = np.maximum(np.abs(values), float(limits.smallest_normal))
    return float(limits.eps) * 2 ** np.floor(np.log2(size))


def gaps(found, expected, problem):
    """Return each entry's error at each step of `found`.

    A parameter's error is a share of the distance that it has moved, and that of state a share of
    its size. Each tensor is taken by itself, so that a large one cannot hide a small one.
    """
    if found.keys() != expected.keys():
        names = sorted({entry for entry, _ in found.keys() ^ expected.keys()})
        raise MismatchError(f"Only one side has the state {names}.")
    start, result = problem.weights(), {}
    for (entry, at), array in found.items():
        ours, theirs = _rows(array), _rows(expected[entry, at][: len(array)])
        assert ours.shape == theirs.shape, (entry, at)
        error, origin = np.abs(ours - theirs), 0.0
        if entry == PARAMETER:
            origin = start[at].ravel()
            wide = array.dtype == expected[entry, at].dtype == np.float64
            # Storing a weight rounds it, which is much beside the first few updates.
            rounding = _spacing(np.maximum(abs(theirs), abs(origin)), "f8" if wide else "f4")
            if problem.restarts:
                rounding *= 2
            else:
                rounding *= 2 * np.sqrt(np.arange(1, len(ours) + 1))[:, None]
                rounding[problem.steps - 1 :] = 0
            if array.dtype.name in HALF_TYPES:
                rounding += _spacing(theirs, array.dtype) / 2
            error = np.maximum(error - rounding, 0)
        error, size = np.linalg.norm(error, axis=1), np.linalg.norm(theirs - origin, axis=1)
        # On the way a value may pass through zero. The end of the whole run gets no allowance.
        free = problem.steps - (not problem.restarts)
        size[:free] = np.maximum.accumulate(size[:free])
        with np.errstate(all="ignore"):
            result[entry, at] = np.nan_to_num(np.where(error == 0, 0, error / size), nan=np.inf)
    return result


class Excess(NamedTuple):
    step: int
    tensor: int
    entry: str
    gap: float
    limit: float


def assert_within(found, limit, own_errors=None):
    """Name the first step and entry that is over the limit. Otherwise return the worst gap.

    A reference's own error in an entry takes the limit's place where it is larger.
    """
    over = []
    for (entry, at), each in found.items():
        most = max(limit, (own_errors or {}).get(entry, 0))
        over += [Excess(t + 1, at, entry, each[t], most) for t in np.flatnonzero(each > most)[:1]]
    if over:
        first = min(over)
        raise MismatchError(
            f"At step {first.step}, {first.entry!r} of tensor {first.tensor} is off by "
            f"{first.gap:.2g}, where {first.limit:.2g} is allowed."
        )
    return max(float(each.max()) for each in found.values())


def worst_by_entry(found):
    entries = {entry for entry, _ in found}
    return {e: max(float(x.max()) for key, x in found.items() if key[0] == e) for e in entries}


def assert_mostly_alike(found):
    """Compare single steps that round each intermediate matrix to bfloat16.

    Most round exactly alike. In the others the order of a sum has tipped one rounding, which the
    iteration spreads. Without the rounding, every step is about 1e-2 away.
    """
    usual = {
        key: np.median(each, keepdims=True) if key[0] == PARAMETER else each
        for key, each in found.items()
    }
    assert_within(usual, 1e-6)
    return assert_within(found, 0.05)
