"""Compare two runs' weights and optimizer state before the first step."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.samples import gap, norm, sample
from polyopt.checkpoint.weights import BATCH_COUNTER
from polyopt.diff.causes import SIDES, Cause, Causes
from polyopt.diff.pairs import TensorPair
from polyopt.model.arrays import NumpyArray, last_digit
from polyopt.model.state import ParamState

_TOLERANCE = 1e-6
_MAX_ROUNDING_DRIFT = 1e-3  # Rounding can grow this far in runs that have trained separately.
_MAX_OVER_MEDIAN = 100  # One tensor's rounding may be this many times the median's.
_COPY_WEIGHTS = "Fill one model from the other, with export and restore."


def _local_gap(a: NumpyArray, b: NumpyArray) -> float:
    """Return the gap of the elements that differ, so that a large tensor cannot hide a few."""
    overall, differs = gap(a, b), a != b
    if not 0 < overall < math.inf or 2 * np.count_nonzero(differs) > differs.size:
        return overall
    # Elements near zero are measured against the tensor's typical magnitude.
    typical = overall * math.sqrt(differs.size / np.count_nonzero(differs))
    local = min(gap(a[differs], b[differs]), typical)
    return local if local > 2 * last_digit(a) else overall


def _cast_error(a: NumpyArray, b: NumpyArray) -> float:
    """Return the gap that the two arrays' dtypes alone explain."""
    return 0.0 if a.dtype == b.dtype else max(last_digit(a), last_digit(b))


def _check_ties(
    runs: Sequence[Checkpoint], pairs: Sequence[TensorPair], causes: Causes
) -> set[str]:
    """Report tensors that only one run ties, and return those that only B does."""
    uses = Counter(pair.names[0] for pair in pairs if pair.one_to_one)
    in_a = [name for name, count in uses.items() if count > 1]
    aliases = {x for each in runs[1].tensors.values() for x in each.aliases}
    in_b = [name for name in runs[0].tensors if name in aliases and name not in uses]
    for side, names in zip(SIDES, (in_a, in_b), strict=True):
        if names:
            message = f"Only {side} ties these tensors to others."
            cause = Cause("tied", 1, "start", message, "Tie the same weights in both.")
            causes.add(cause, names, side)
    return set(in_b)


def _check_names_and_shapes(
    runs: Sequence[Checkpoint], pairs: Sequence[TensorPair], tied: set[str], causes: Causes
) -> None:
    for side, run in enumerate(runs):
        paired = {pair.names[side] for pair in pairs} | tied
        for name, tensor in run.tensors.items():
            if name in paired or name.endswith(BATCH_COUNTER):
                continue
            if tensor.role == "parameter":
                fix = "Build the same model, or pair the names with --rename."
                cause = Cause("tensors", 1, "start", f"Only {SIDES[side]} has these tensors.", fix)
                causes.add(cause, [name], SIDES[side])
            else:
                causes.note(f"Only {SIDES[side]} has some tensors that it does not train.")
    for pair in pairs:
        if not pair.shapes_match:
            in_a, in_b = pair.shapes[0][pair.names[0]], pair.shapes[1][pair.names[1]]
            message = f"Shapes differ: {in_a} against {in_b}."
            causes.add(Cause("shape", 1, "start", message, "Build the same model."), pair.names[:1])


def _weight_cause(
    runs: Sequence[Checkpoint], pair: TensorPair, others: Sequence[TensorPair], limit: float
) -> Cause:
    """Say why a pair's weights differ. It may have been swapped with one of the `others`."""
    a, b = pair.weights(runs)
    if b.ndim == 2 and b.shape[0] == b.shape[1] and gap(*pair.align(a, b.T)) <= limit:
        fix = "Transpose it when you copy it. A Linear in Paddle stores (in, out)."
        return Cause("transposed", 1, "start", "B has the transpose of A's square matrix.", fix)
    for other in others:
        candidate = runs[1].weights[other.names[1]]
        if other is not pair and pair.one_to_one and candidate.shape == b.shape and a.any():
            sample_gap = gap(sample(a.T if pair.transposed else a), sample(candidate))
            if sample_gap <= limit and gap(*pair.align(a, candidate)) <= limit:
                message = f"A's {pair.names[0]!r} is B's {other.names[1]!r}."
                return Cause("exchanged", 1, "start", message, "Correct the pairing of names.")
    if any(x.tensors[name].role == "buffer" for x, name in zip(runs, pair.names, strict=True)):
        message = "The runs start from different buffers, such as running statistics."
        return Cause("buffers", 1, "start", message, _COPY_WEIGHTS)
    return Cause("weights", 1, "start", "The runs start from different weights.", _COPY_WEIGHTS)


def _outliers(
    gaps: Sequence[float], cast_errors: Sequence[float], causes: Causes
) -> Iterator[tuple[int, float]]:
    """Yield the index of each gap that rounding does not explain, and the limit that it exceeds."""
    median = statistics.median_low(gaps) if gaps else 0.0
    drift = _MAX_OVER_MEDIAN * median if median <= _MAX_ROUNDING_DRIFT and len(gaps) > 1 else 0.0
    for at, cast_error in enumerate(cast_errors):
        limit = max(_TOLERANCE, cast_error, drift)
        if not gaps[at] <= limit:  # NaN fails too.
            yield at, limit
    if drift and median > max(10 * _TOLERANCE, *cast_errors):
        causes.doubt(
            f"The runs start {median:.0e} apart. Rounding in earlier steps can do that, and so can "
            "a small difference. Record both from one checkpoint."
        )


def _state_rms(state: ParamState | None) -> float:
    """Return the root mean square of the first state array."""
    first = np.asarray(next(iter(state.arrays.values()), 0.0) if state else 0.0)
    return norm(first) / math.sqrt(max(first.size, 1))


def _noisy_pairs(runs: Sequence[Checkpoint], pairs: Sequence[TensorPair]) -> set[tuple[str, str]]:
    """Return the pairs whose state shows that their gradients are only rounding noise."""
    sizes = {pair.names: max(map(_state_rms, pair.states(runs))) for pair in pairs}
    noise = 1e-4 * statistics.median(sizes.values())
    return {names for names, size in sizes.items() if 0 < size < noise}


def _check_weights(
    runs: Sequence[Checkpoint],
    pairs: Sequence[TensorPair],
    norms: Sequence[dict[str, float]],
    causes: Causes,
) -> set[tuple[str, str]]:
    """Report differing weights, and return the pairs that were passed over as noise."""
    gaps, cast_errors = [], []
    for pair in pairs:
        a, b = pair.weights(runs)
        norm_gap = 0.0
        if norms and pair.one_to_one:
            norm_gap = gap(np.array(norms[0][pair.names[0]]), np.array(norms[1][pair.names[1]]))
        gaps.append(max(_local_gap(*pair.align(a, b)), norm_gap / 3))
        cast_errors.append(_cast_error(a, b))
    # An adaptive optimizer turns a gradient that is only noise into full-sized random steps.
    noisy = _noisy_pairs(runs, pairs) if np.count_nonzero(gaps) > 1 else set()
    outliers = [
        (at, limit)
        for at, limit in _outliers(gaps, cast_errors, causes)
        if pairs[at].names not in noisy
    ]
    # Where B has two tensors for A's tied one, tying them also fixes the one that differs.
    differing = {at for at, _ in outliers}
    agreeing = {x.names[0] for at, x in enumerate(pairs) if x.one_to_one and at not in differing}
    outliers = [x for x in outliers if not (norms and pairs[x[0]].names[0] in agreeing)]
    suspects = [pairs[at] for at, _ in outliers[:64]]
    for at, limit in outliers:
        cause = _weight_cause(runs, pairs[at], suspects, limit)
        cause.effect = gaps[at]
        causes.add(cause, pairs[at].names[:1])
    return noisy


def _has_values(state: ParamState | None) -> bool:
    return bool(state and any(np.asarray(array).any() for array in state.arrays.values()))


def _check_state(
    runs: Sequence[Checkpoint],
    pairs: Sequence[TensorPair],
    noisy: set[tuple[str, str]],
    causes: Causes,
) -> None:
    rules = [
        {x: group.rule["name"] for group in run.groups for x in group.parameters} for run in runs
    ]
    gaps, cast_errors, names = [], [], []
    steps_known = all(run.training.step is not None for run in runs)
    for pair in pairs:
        rule_names = [x.get(name, "unknown") for x, name in zip(rules, pair.names, strict=True)]
        if any(each.startswith("unknown") for each in rule_names):
            continue
        a, b = pair.states(runs)
        has_values = [_has_values(a), _has_values(b)]
        if has_values[0] != has_values[1]:
            side = SIDES[has_values.index(False)]
            message = f"{side} starts with fresh optimizer state, and the other with that of a run."
            fix = f"Restore the optimizer's state in {side}, as well as the weights."
            causes.add(Cause("state", 1, "start", message, fix, 1.0), pair.names[:1])
        if not (a and b and all(has_values)):
            continue
        if steps_known and a.step != b.step:
            message = f"A has counted {a.step} steps, and B {b.step}."
            causes.add(Cause("count", 1, "start", message, "Restore the count."), pair.names[:1])
        if pair.names in noisy:
            continue
        arrays = [(x, b.arrays[key]) for key, x in a.arrays.items() if key in b.arrays]
        if a.master is not None and b.master is not None:
            arrays.append((a.master, b.master))
        for x, y in arrays:
            if (x.shape, y.shape) == (pair.stored_shape(0), pair.stored_shape(1)):
                gaps.append(_local_gap(*pair.align(x, y)))
            elif pair.one_to_one and x.shape == y.shape and not pair.transposed:
                gaps.append(_local_gap(np.asarray(x), np.asarray(y)))
            else:
                causes.note("State with a shape of its own was not compared.")
                continue
            cast_errors.append(_cast_error(x, y))
            names.append(pair.names[0])
    for at, _ in _outliers(gaps, cast_errors, causes):
        message = "The optimizers start from different state."
        fix = "Restore both from one checkpoint."
        causes.add(Cause("state", 1, "start", message, fix, gaps[at]), [names[at]])


def check_start(
    runs: Sequence[Checkpoint],
    pairs: Sequence[TensorPair],
    norms: Sequence[dict[str, float]],
    causes: Causes,
) -> None:
    """Compare the runs' starts. For records, which hold samples, pass the full weights' `norms`."""
    # A checkpoint file may hold a tied tensor twice, so only records show ties.
    tied = _check_ties(runs, pairs, causes) if norms else set()
    _check_names_and_shapes(runs, pairs, tied, causes)
    matching = [pair for pair in pairs if pair.shapes_match]
    noisy = _check_weights(runs, matching, norms, causes)
    _check_state(runs, matching, noisy, causes)
