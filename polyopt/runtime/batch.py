"""The unit of work that an optimizer hands to the engines."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

from polyopt.model.arrays import FLOAT_SIZES
from polyopt.model.groups import ParamGroup, Preprocessing
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.state import compact_specs


def scaled(batch: ParamGroup, scale: float) -> ParamGroup:
    """Return the batch for gradients that are `scale` times too large."""
    scale *= batch.preprocessing.loss_scale
    return replace(batch, preprocessing=dataclasses.replace(batch.preprocessing, loss_scale=scale))


def skipping_zeros(batch: ParamGroup, any_rounding_bits: bool = False) -> ParamGroup:
    """Return the batch as lazy, if the rows that a sparse gradient lacks would not change.

    With `any_rounding_bits`, the weights need not be rounded as a dense step would round them.
    """
    untouched = batch.preprocessing == Preprocessing(loss_scale=batch.preprocessing.loss_scale)
    lazy = untouched and batch.rule._ignores_zeros()
    # Rows that are taken out draw other random bits, and may not be whole blocks.
    obstacle = "precision.is_compact" if any_rounding_bits else "precision.is_random"
    lazy = lazy and not any(map(attrgetter(obstacle), batch.parameters))
    return replace(batch, lazy=True) if lazy else batch


Work = Sequence[tuple[ParamGroup, Sequence[Array]]]  # batches, each with its gradients


def check_compaction(backend: Backend, batches: Iterable[ParamGroup]) -> None:
    """Raise now, and not at the first step, if a rule cannot bear its `state_dtype`."""
    for batch in batches:
        for slot in batch.parameters:
            if slot.precision.is_compact and backend.spec(slot.param).dtype in FLOAT_SIZES:
                compact_specs(backend, slot, batch.rule)
