"""Let two runs' weights decide a pairing of layers that their names leave to a guess."""

from collections.abc import Mapping, Sequence

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.pairing import GUESS, Pairing
from polyopt.checkpoint.samples import gap, sample
from polyopt.model.arrays import NumpyArray, last_digit

EQUAL_VALUES = "their equal values"
_TOLERANCE = 1e-3  # Rounding can grow this far in runs that have trained separately.
_GRADIENT_TOLERANCE = 0.1  # Two layers' gradients differ far more, and crossed kinks less.
Arrays = Sequence[Mapping[str, NumpyArray]]  # of both runs, by name


def are_equal(a: NumpyArray, b: NumpyArray, tolerance: float = _TOLERANCE) -> bool:
    return gap(a, b) <= max(tolerance, last_digit(a), last_digit(b))


def _agree(pairing: Pairing, arrays: Arrays, tolerance: float, one: str, other: str) -> bool:
    for leaf, tensor in pairing.ours[one].items():
        source, target = pairing.origins[tensor.names[0]], pairing.theirs[other][leaf].names[0]
        if not isinstance(source, str):  # It is split or joined, and is checked once it is paired.
            return False
        if source not in arrays[0] or target not in arrays[1]:  # It has no gradient.
            continue
        a, b = np.squeeze(sample(arrays[0][source])), np.squeeze(sample(arrays[1][target]))
        if not any(each.shape == b.shape and are_equal(each, b, tolerance) for each in (a, a.T)):
            return False
    return True


def _revised(pairing: Pairing, evidence: Sequence[tuple[Arrays, float]]) -> Pairing:
    def is_same(one: str, other: str) -> bool:
        return all(_agree(pairing, *each, one, other) for each in evidence)

    partners = dict(pairing.partners)
    wrong = [one for one in pairing.doubted() if not is_same(one, partners[one])]
    for one in list(wrong):
        for rival in wrong:
            held, offered = partners[one], partners[rival]
            can_swap = pairing.fits(one, offered) and pairing.fits(rival, held)
            if can_swap and is_same(one, offered):
                partners[one], partners[rival] = offered, held
                wrong.remove(one)
                break
    return pairing.revised({x: y for x, y in partners.items() if y != pairing.partners[x]}, GUESS)


def revised_by_values(runs: Sequence[Checkpoint], gradients: Arrays, pairing: Pairing) -> Pairing:
    """Where a guess has other values, give each layer of its shape the partner that has its own.

    Fresh norms all have the same weights, so there two records' first `gradients` decide. The new
    pairs count as guesses until all their tensors have been compared.
    """
    weights = [run.weights for run in runs], _TOLERANCE
    pairing = _revised(pairing, [weights])
    return _revised(pairing, [weights, (gradients, _GRADIENT_TOLERANCE)]) if gradients else pairing
