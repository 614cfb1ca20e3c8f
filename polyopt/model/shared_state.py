"""The first phase of a step, for a rule whose parameters share state.

Sums are added in float64, and rounded to float32 unless a parameter is float64, so that their order
does not show. All groups must arrive at the same shared values, and `update` cannot change them.
Each parameter keeps a copy among its scalar state, so state dicts and checkpoints hold them.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from polyopt.errors import listing
from polyopt.model.layout import NUMPY, SHARED_STEP, first_shared, first_state
from polyopt.rule import Array, Rule, State


@functools.lru_cache(maxsize=256)
def term_names(rule: Rule, rank: int) -> tuple[str, ...]:
    """Return the keys of `shared_terms` for a parameter with so many axes."""
    ones = np.ones((2,) * rank)
    arrays, scalars = first_state(rule, NUMPY, ones)
    with np.errstate(all="ignore"):
        terms = rule.shared_terms(NUMPY, ones, ones, arrays | scalars, 1)
    if numbers := [key for key, term in terms.items() if not hasattr(term, "dtype")]:
        raise TypeError(
            f"{rule.name}.shared_terms must return arrays, but {listing(numbers)} is none. To "
            "count the elements, return xp.ones_like(grad)."
        )
    return tuple(terms)


def latest(rule: Rule, states: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Return the newest copy of the shared state. A parameter that sat steps out has an old one."""
    first = first_shared(rule)
    newest = max(states, key=lambda each: each.get(SHARED_STEP, -1), default=first)
    return {key: float(newest.get(key, value)) for key, value in first.items()}


def advanced(
    rules: Iterable[Rule], shared: dict[str, float], sums: Mapping[str, float], narrow: bool
) -> dict[str, float]:
    """Return the shared state after a step.

    With `narrow` the sums are rounded to float32, so that the order of adding does not show.
    """
    with np.errstate(over="ignore"):
        sums = {key: float(np.float32(x)) if narrow else x for key, x in sums.items()}
    step, own = int(shared[SHARED_STEP]) + 1, shared.keys() - {SHARED_STEP}
    found = []
    for rule in rules:
        new = rule.update_shared({key: shared[key] for key in own}, dict(sums), step)
        if new.keys() != own:
            raise ValueError(
                f"{rule.name}.update_shared must return the keys that init_shared made "
                f"({listing(sorted(own))}), but returned {listing(sorted(new))}."
            )
        found.append({key: float(new[key]) for key in sorted(own)})
        if repr(found[-1]) != repr(found[0]):  # A NaN equals itself here.
            raise ValueError(
                f"All groups with {rule.name} share one state, but their options give it the "
                f"values {found[0]} and {found[-1]}. Give them the same options for it. Nothing "
                "was updated."
            )
    return found[0] | {SHARED_STEP: float(step)}


def with_shared(
    rule: Rule,
    xp: Array,
    params: Sequence[Array],
    grads: Sequence[Array],
    states: Sequence[State],
    step: int,
) -> list[State]:
    """Return each parameter's state as `update` will find it. This is the phase without engines."""
    if not (shared := latest(rule, states)):
        return [dict(each) for each in states]
    terms = defaultdict(list)
    for param, grad, state in zip(params, grads, states, strict=True):
        for key, term in rule.shared_terms(xp, param, grad, state | shared, step).items():
            terms[key].append(float(xp.sum(xp.astype(term, xp.float64))))
    narrow = all(each.dtype != xp.float64 for each in params)
    shared = advanced([rule], shared, {key: exact_sum(x) for key, x in terms.items()}, narrow)
    return [each | shared for each in states]


def exact_sum(values: Sequence[float]) -> float:
    """Add in a way that the order cannot change."""
    plain = sum(values)
    return math.fsum(values) if math.isfinite(plain) else plain
