"""The unit of work that an optimizer hands to the engines."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from polyopt.model.arrays import FLOAT_SIZES
from polyopt.model.groups import NO_PREPROCESSING, Preprocessing
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.state import Slot, compact_specs


class Batch(NamedTuple):
    """Slots that are stepped alike."""

    rule: Rule
    slots: list[Slot]
    preprocessing: Preprocessing = NO_PREPROCESSING
    lazy: bool = False
    counts_on_device: bool = False
    rate: Array = None  # a tensor of one element, which takes the place of the rule's `lr`
    # For a batch that is clipped: given a parameter, the 0-d tensor that will hold the factor.
    factor_for: Callable[[Array], Array] | None = None

    @property
    def uses_counters(self) -> bool:
        """Whether the device keeps the counts and the scalar state, and does their arithmetic."""
        return self.counts_on_device or self.rate is not None

    def scaled(self, scale: float) -> "Batch":
        """Return the batch for gradients that are `scale` times too large."""
        scale *= self.preprocessing.loss_scale
        return self._replace(
            preprocessing=dataclasses.replace(self.preprocessing, loss_scale=scale)
        )

    def skipping_zeros(self, any_rounding_bits: bool = False) -> "Batch":
        """Return the batch as lazy, if the rows that a sparse gradient lacks would not change.

        With `any_rounding_bits`, the weights need not be rounded as a dense step would round them.
        """
        untouched = self.preprocessing == Preprocessing(loss_scale=self.preprocessing.loss_scale)
        lazy = untouched and self.rule._ignores_zeros()
        # Rows that are taken out draw other random bits, and may not be whole blocks.
        obstacle = "precision.is_compact" if any_rounding_bits else "precision.is_random"
        lazy = lazy and not any(map(attrgetter(obstacle), self.slots))
        return self._replace(lazy=True) if lazy else self


Work = Sequence[tuple[Batch, Sequence[Array]]]  # batches, each with its gradients


def check_compaction(backend: Backend, batches: Iterable[Batch]) -> None:
    """Raise now, and not at the first step, if a rule cannot bear its `state_dtype`."""
    for batch in batches:
        for slot in batch.slots:
            if slot.precision.is_compact and backend.spec(slot.param).dtype in FLOAT_SIZES:
                compact_specs(backend, slot, batch.rule)
