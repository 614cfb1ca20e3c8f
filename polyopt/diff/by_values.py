"""Let two runs' weights decide a pairing of layers that their names leave to a guess."""

from collections.abc import Sequence

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.pairing import GUESS, Pairing
from polyopt.checkpoint.samples import gap, sample
from polyopt.model.arrays import NumpyArray, last_digit

EQUAL_VALUES = "their equal values"
_TOLERANCE = 1e-3  # Rounding can grow this far in runs that have trained separately.


def are_equal(a: NumpyArray, b: NumpyArray) -> bool:
    return gap(a, b) <= max(_TOLERANCE, last_digit(a), last_digit(b))


def _same_layer(pairing: Pairing, runs: Sequence[Checkpoint], one: str, other: str) -> bool:
    for leaf, tensor in pairing.ours[one].items():
        source = pairing.origins[tensor.names[0]]
        if not isinstance(source, str):  # It is split or joined, and is checked once it is paired.
            return False
        a = np.squeeze(sample(runs[0].weights[source]))
        b = np.squeeze(sample(runs[1].weights[pairing.theirs[other][leaf].names[0]]))
        if not any(each.shape == b.shape and are_equal(each, b) for each in (a, a.T)):
            return False
    return True


def revised_by_values(runs: Sequence[Checkpoint], pairing: Pairing) -> Pairing:
    """Where a guess has other values, give each layer of its shape the partner that has its own.

    The new pairs count as guesses until all their tensors have been compared.
    """
    partners = dict(pairing.partners)
    wrong = [one for one in pairing.doubted() if not _same_layer(pairing, runs, one, partners[one])]
    for one in list(wrong):
        for rival in wrong:
            held, offered = partners[one], partners[rival]
            can_swap = pairing.fits(one, offered) and pairing.fits(rival, held)
            if can_swap and _same_layer(pairing, runs, one, offered):
                partners[one], partners[rival] = offered, held
                wrong.remove(one)
                break
    return pairing.revised({x: y for x, y in partners.items() if y != pairing.partners[x]}, GUESS)
