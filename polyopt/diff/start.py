"""Compare two runs' weights and state before a step."""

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
_GROWN = 1e-3  # Rounding can grow this far in runs that have trained apart.
_SPREAD = 100  # how far one tensor's rounding may exceed the usual
_FILL = "Fill one model from the other, with export and restore."


def _own_gap(one: NumpyArray, other: NumpyArray) -> float:
    """Return the gap of the elements that differ, so that a large tensor cannot hide a few."""
    whole, differs = gap(one, other), one != other
    if not 0 < whole < math.inf or 2 * np.count_nonzero(differs) > differs.size:
        return whole
    # Elements near zero are judged by the tensor's usual size.
    usual = whole * math.sqrt(differs.size / np.count_nonzero(differs))
    own = min(gap(one[differs], other[differs]), usual)
    return own if own > 2 * last_digit(one) else whole


def _check_ties(
    runs: Sequence[Checkpoint], links: Sequence[TensorPair], causes: Causes
) -> set[str]:
    """Return the tensors that only one run ties. A file may hold a tied tensor twice."""
    uses = Counter(each.names[0] for each in links if each.entire)
    in_a = [name for name, count in uses.items() if count > 1]
    aliases = {x for each in runs[1].tensors.values() for x in each.aliases}
    in_b = [name for name in runs[0].tensors if name in aliases and name not in uses]
    for side, names in zip(SIDES, (in_a, in_b), strict=True):
        if names:
            words = f"Only {side} ties these tensors to others."
            causes.add(
                Cause("tied", 1, "start", words, "Tie the same weights in both."), names, side
            )
    return set(in_b)


def _check_tensors(
    runs: Sequence[Checkpoint], links: Sequence[TensorPair], tied: set[str], causes: Causes
) -> None:
    for side, run in enumerate(runs):
        paired = {each.names[side] for each in links} | tied
        for name in (x for x in run.tensors if x not in paired and not x.endswith(BATCH_COUNTER)):
            if run.tensors[name].role == "parameter":
                fix = "Build the same model, or pair the names with --rename."
                found = Cause("tensors", 1, "start", f"Only {SIDES[side]} has these tensors.", fix)
                causes.add(found, [name], SIDES[side])
            else:
                causes.notes[f"Only {SIDES[side]} has some tensors that it does not train."] = None
    for link in (each for each in links if not each.fits):
        shapes = " against ".join(
            str(x[name]) for x, name in zip(link.shapes, link.names, strict=True)
        )
        found = Cause("shape", 1, "start", f"Shapes differ: {shapes}.", "Build the same model.")
        causes.add(found, link.names[:1])


def _weight_cause(
    runs: Sequence[Checkpoint], link: TensorPair, others: Sequence[TensorPair], limit: float
) -> Cause:
    one, other = (run.weights[name] for run, name in zip(runs, link.names, strict=True))
    if other.ndim == 2 and len(set(other.shape)) == 1 and gap(*link.pick(one, other.T)) <= limit:
        fix = "Transpose it when you copy it. A Linear in Paddle stores (in, out)."
        return Cause("transposed", 1, "start", "B has the transpose of A's square matrix.", fix)
    for each in others:
        theirs = runs[1].weights[each.names[1]]
        if each is not link and link.entire and theirs.shape == other.shape and one.any():
            quick = gap(sample(one.T if link.transposed else one), sample(theirs))
            if quick <= limit and gap(*link.pick(one, theirs)) <= limit:
                words = f"A's {link.names[0]!r} is B's {each.names[1]!r}."
                return Cause("exchanged", 1, "start", words, "Correct the pairing of names.")
    if any(x.tensors[name].role == "buffer" for x, name in zip(runs, link.names, strict=True)):
        words = "The runs start from different buffers, such as running statistics."
        return Cause("buffers", 1, "start", words, _FILL)
    return Cause("weights", 1, "start", "The runs start from different weights.", _FILL)


def _outliers(
    gaps: Sequence[float], digits: Sequence[float], causes: Causes
) -> Iterator[tuple[int, float]]:
    """Yield the place of each gap that rounding does not explain, and its limit."""
    usual = statistics.median_low(gaps) if gaps else 0.0
    grown = _SPREAD * usual if usual <= _GROWN and len(gaps) > 1 else 0.0
    for at, (own, digit) in enumerate(zip(gaps, digits, strict=True)):
        if not own <= (limit := max(_TOLERANCE, digit, grown)):
            yield at, limit
    if grown and usual > max(10 * _TOLERANCE, *digits):
        causes.doubts[
            f"The runs start {usual:.0e} apart. Rounding in earlier steps can do that, and so can "
            "a small difference. Record both from one checkpoint."
        ] = None


def _size(state: ParamState | None) -> float:
    first = np.asarray(next(iter(state.arrays.values()), 0.0) if state else 0.0)
    return norm(first) / math.sqrt(max(first.size, 1))


def _noisy(runs: Sequence[Checkpoint], links: Sequence[TensorPair]) -> set[tuple[str, str]]:
    """Return the pairs whose state says that their gradients are nothing but rounding."""
    sizes = {
        link.names: max(_size(x.state.get(name)) for x, name in zip(runs, link.names, strict=True))
        for link in links
    }
    noise = 1e-4 * statistics.median(sizes.values())
    return {names for names, size in sizes.items() if 0 < size < noise}


def _check_weights(
    runs: Sequence[Checkpoint],
    links: Sequence[TensorPair],
    norms: Sequence[dict[str, float]],
    causes: Causes,
) -> set[tuple[str, str]]:
    """Return the pairs that are excused, since the runs have trained apart on their rounding."""
    gaps, digits = [], []
    for link in links:
        one, other = (run.weights[name] for run, name in zip(runs, link.names, strict=True))
        whole = [np.array(own[name]) for own, name in zip(norms, link.names, strict=False)]
        gaps.append(
            max(_own_gap(*link.pick(one, other)), gap(*whole) / 3 if whole and link.entire else 0)
        )
        digits.append(0.0 if one.dtype == other.dtype else max(map(last_digit, (one, other))))
    # Where a gradient is nothing but rounding, an adaptive step makes the weight so too.
    noisy = _noisy(runs, links) if np.count_nonzero(gaps) > 1 else set()
    found = [x for x in _outliers(gaps, digits, causes) if links[x[0]].names not in noisy]
    for at, limit in found:
        cause = _weight_cause(runs, links[at], [links[x] for x, _ in found[:64]], limit)
        cause.effect = gaps[at]
        causes.add(cause, links[at].names[:1])
    return noisy


def _check_state(
    runs: Sequence[Checkpoint],
    links: Sequence[TensorPair],
    noisy: set[tuple[str, str]],
    causes: Causes,
) -> None:
    rules = [
        {x: group.rule["name"] for group in run.groups for x in group.parameters} for run in runs
    ]
    gaps, digits, names = [], [], []
    counted = all(run.training.step is not None for run in runs)
    for link in links:
        held = [own.get(name, "unknown") for own, name in zip(rules, link.names, strict=True)]
        if any(each.startswith("unknown") for each in held):
            continue
        one, other = (run.state.get(name) for run, name in zip(runs, link.names, strict=True))
        filled = [
            bool(x and any(np.asarray(y).any() for y in x.arrays.values())) for x in (one, other)
        ]
        if filled[0] != filled[1]:
            side = SIDES[filled.index(False)]
            words = f"{side} starts with fresh optimizer state, and the other with that of a run."
            fix = f"Restore the optimizer's state in {side}, as well as the weights."
            causes.add(Cause("state", 1, "start", words, fix, 1.0), link.names[:1])
        elif one and other and filled[0]:
            if counted and one.step != other.step:
                words = f"A has counted {one.step} steps, and B {other.step}."
                causes.add(Cause("count", 1, "start", words, "Restore the count."), link.names[:1])
            pairs = [(x, other.arrays[key]) for key, x in one.arrays.items() if key in other.arrays]
            pairs += [(one.master, other.master)] * all(x.master is not None for x in (one, other))
            for x, y in pairs if link.names not in noisy else ():
                if (x.shape, y.shape) == (link.held_shape(0), link.held_shape(1)):
                    gaps.append(_own_gap(*link.pick(x, y)))
                elif link.entire and x.shape == y.shape and not link.transposed:
                    gaps.append(_own_gap(np.asarray(x), np.asarray(y)))
                else:
                    causes.notes["State with a shape of its own was not compared."] = None
                    continue
                digits.append(0.0 if x.dtype == y.dtype else max(map(last_digit, (x, y))))
                names.append(link.names[0])
    for at, _ in _outliers(gaps, digits, causes):
        words, fix = (
            "The optimizers start from different state.",
            "Restore both from one checkpoint.",
        )
        causes.add(Cause("state", 1, "start", words, fix, gaps[at]), [names[at]])


def check_start(
    runs: Sequence[Checkpoint],
    links: Sequence[TensorPair],
    norms: Sequence[dict[str, float]],
    causes: Causes,
) -> None:
    """`norms` are those of the whole weights, if the runs hold only samples."""
    _check_tensors(runs, links, _check_ties(runs, links, causes) if norms else set(), causes)
    fitting = [each for each in links if each.fits]
    noisy = _check_weights(runs, fitting, norms, causes)
    _check_state(runs, fitting, noisy, causes)
