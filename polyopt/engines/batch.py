"""The unit of work that an optimizer hands to the engines."""

import dataclasses
from typing import NamedTuple

from polyopt.rule import Array, Rule
from polyopt.slot import Slot
from polyopt.treatment import UNTREATED, Treatment


class Batch(NamedTuple):
    """Slots that are stepped alike."""

    rule: Rule
    slots: list[Slot]
    treatment: Treatment = UNTREATED
    lazy: bool = False
    counts_on_device: bool = False
    rate: Array = None  # a tensor of one element, which takes the place of the rule's `lr`

    @property
    def uses_counters(self) -> bool:
        """Whether the device keeps the counts and the scalar state, and does their arithmetic."""
        return self.counts_on_device or self.rate is not None

    def scaled(self, scale: float) -> "Batch":
        """Return the batch for gradients that are `scale` times too large."""
        scale *= self.treatment.loss_scale
        return self._replace(treatment=dataclasses.replace(self.treatment, loss_scale=scale))

    def skipping_zeros(self) -> "Batch":
        """Return the batch as lazy, if the rows that a sparse gradient lacks would not change."""
        untouched = self.treatment == Treatment(loss_scale=self.treatment.loss_scale)
        return self._replace(lazy=True) if untouched and self.rule._ignores_zeros() else self
