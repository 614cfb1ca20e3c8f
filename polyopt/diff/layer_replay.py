"""Explain a gap between two activations by replaying usual faults on the samples before them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from polyopt.checkpoint.layer_kinds import ACTIVATIONS
from polyopt.checkpoint.layer_samples import Activation, spread
from polyopt.checkpoint.samples import gap, norm
from polyopt.diff.layer_pairs import Calls, Site
from polyopt.model.arrays import NumpyArray

NO_ACTIVATION = "no activation"
_FUNCTIONS = {NO_ACTIVATION: lambda x: x, **ACTIVATIONS}
_MOST_SOURCES = 16


class Source(NamedTuple):
    """A tensor that a run had computed before it came to a site."""

    description: str
    values: NumpyArray


def sources(calls: Calls, position: int, target: Activation) -> list[Source]:
    """Return the last few distinct tensors before a call that may be terms of the target."""
    found: dict[bytes, Source] = {}
    for call in calls[:position]:
        for part, sample in (("input", call.given), ("output", call.output)):
            if sample and sample.size == target.size and sample.norm:
                source, key = Source(f"the {part} of {call.layer!r}", sample.values), sample.values
                found[key.tobytes()] = found.pop(key.tobytes(), source)
    found.pop(target.values.tobytes(), None)
    return list(found.values())[-_MOST_SOURCES:]


def _function_errors(inputs: Sequence[Activation], output: Activation) -> dict[str, float]:
    """Return how well each activation makes the output of an input, alone or as a gate."""
    errors = {}
    for name, function in _FUNCTIONS.items():
        made = [function(each.values) for each in inputs]
        made += [
            made[at] * inputs[other].values
            for at, other in itertools.permutations(range(len(inputs)), 2)
        ]
        errors[name] = min(gap(each, output.values) for each in made)
    return errors


def activations(site: Site, earlier: Sequence[Site]) -> tuple[str | None, str | None]:
    """Name the function that each run applied on the way to a site, where those differ."""
    a, b = site.samples
    apart = gap(a.values, b.values) if a.size == b.size else 0.0
    if site.part == "output" and site.has_weights and all(site.layers):
        return None, None
    agreeing = {
        each.samples[0].norm: each
        for each in earlier[-12:]
        if each.samples[0].size == a.size == each.samples[1].size and 3 * (each.gap or 0) < apart
    }
    if not agreeing:
        return None, None
    fitting = []
    for side, output in enumerate((a, b)):
        errors = _function_errors([x.samples[side] for x in list(agreeing.values())[-3:]], output)
        best = min(errors.values())
        fits = best < min(30 * site.eps, apart / 3)
        fitting.append([x for x, error in errors.items() if fits and error <= 2 * best + 1e-8])
    if set(fitting[0]) & set(fitting[1]):
        return None, None
    return next(iter(fitting[0]), None), next(iter(fitting[1]), None)


def dropout_rates(site: Site, known: Sequence[Source]) -> tuple[float, float] | None:
    """Return each run's rate, if a mask on a tensor makes the whole gap, with a residual or not."""
    a, b = (each.values for each in site.samples)
    tolerance = max(1e-2, 30 * site.eps)
    for source in (a, b, *(each.values for each in known)):
        telling = np.abs(source) > 0.1 * norm(source) / source.size**0.5
        ratios = (b - a)[telling] / source[telling]
        if ratios.size < 16:
            continue
        for sign in (1, -1):
            dropped = np.abs(sign * ratios + 1) < tolerance
            kept = sign * ratios[~dropped]
            if dropped.any() and kept.size and kept.min() > 0 and np.ptp(kept) < 2 * tolerance:
                rate = round(float(np.median(kept) / (1 + np.median(kept))), 2)
                return (0.0, rate) if sign > 0 else (rate, 0.0)
        changed = ratios[np.abs(ratios) > tolerance]
        if (changed > 1).any() and (changed < -1).any() and np.ptp(np.abs(changed)) < 2 * tolerance:
            rate = round(1 - 1 / float(np.median(np.abs(changed))), 2)
            return rate, rate
    return None


def exchanged_terms(
    site: Site, known: Sequence[Sequence[Source]]
) -> tuple[Source | None, Source | None] | None:
    """Return a term of A's sum and the one that B has instead, where either may be missing."""
    a, b = (each.values for each in site.samples)

    def choices() -> Iterator[tuple[Source | None, Source | None]]:
        yield from ((each, None) for each in reversed(known[0]))
        yield from ((None, each) for each in reversed(known[1]))
        yield from itertools.product(reversed(known[0]), reversed(known[1]))

    for in_a, in_b in choices():
        change = (in_b.values if in_b else 0) - (in_a.values if in_a else 0)
        if gap(np.asarray(change), b - a) < max(1e-3, 10 * site.eps):
            return in_a, in_b
    return None


def common_factor(site: Site) -> float | None:
    """Return the number by which B's tensor is a multiple of A's, if there is one."""
    a, b = (each.values for each in site.samples)
    factor = float(a @ b / (a @ a or 1))
    return factor if gap(factor * a, b) < 1e-2 * min(gap(a, b), 0.1) else None


def agreeing_parts(site: Site) -> tuple[list[bool], list[bool]]:
    """Return which of a batch's sequences agree, and which of its positions, where it has such."""
    a, b = site.samples
    shape = next((each.shape for each in (a, b) if len(each.shape) == 3), None)
    if shape is None:
        return [], []
    errors = np.abs(a.values - b.values)
    differs = errors > max(30 * site.eps * np.abs(a.values).max(), 1e-4 * errors.max())
    sequences, positions = (
        [not differs[index == each].any() for each in np.unique(index)]
        for index in spread(shape)[:2]
    )
    return sequences, positions
