"""How the tensors in a conversion's files are made from those of the neutral checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.reshape import Lineage, made_from
from polyopt.checkpoint.weights import Weight
from polyopt.conversion.assembly import provenance_of
from polyopt.model.arrays import NumpyArray, Shape


class Derivation(NamedTuple):
    """How a file's tensor is made from the neutral checkpoint's tensors."""

    names: Sequence[str]
    part: Sequence[int]
    transposed: bool
    shape: Shape
    lineage: Lineage | None = None  # Reports of version 0.1.0 have only `part`.

    def apply(self, arrays: Sequence[NumpyArray]) -> NumpyArray:
        if self.lineage:
            made = np.asarray(made_from(self.lineage, dict(zip(self.names, arrays, strict=True))))
            return (made.T if self.transposed else made).reshape(self.shape)
        whole = np.concatenate(arrays) if len(arrays) > 1 else np.asarray(arrays[0])
        part = np.split(whole, self.part[1])[self.part[0]] if self.part[1] > 1 else whole
        return (part.T if self.transposed else part).reshape(self.shape)


def source_derivations(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, Derivation]:
    """Return how the checkpoint's own files store these tensors."""
    stored, derivations = provenance_of(checkpoint).weights, {}
    for name in names:
        weight = stored.get(name) or Weight([name], [name], checkpoint.weights[name])
        derivations[weight.keys[0]] = Derivation(
            [name], (0, 1), weight.transposed, weight.array.shape
        )
    return derivations


def target_derivations(report: Mapping[str, Any], source: Checkpoint) -> dict[str, Derivation]:
    """Return how each target tensor is made. polyopt's own format stores them as they are."""
    return {
        row["destination"]: Derivation(
            row["neutral_names"],
            row["neutral_part"],
            row["neutral_transposed"],
            tuple(row["shape"]),
            row.get("neutral_cut"),
        )
        for row in report["tensors"]
        if row["neutral_names"]
    } or {name: Derivation([name], (0, 1), False, x.shape) for name, x in source.weights.items()}
