"""Pair the tensors of two runs as `convert` does, and the elements of their samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import Rename, TargetModel, aligned
from polyopt.checkpoint.pairing import Pairing
from polyopt.checkpoint.reshape import Lineage, ancestors, lineages, made_from
from polyopt.checkpoint.samples import grid, sampled_shape
from polyopt.checkpoint.weights import BATCH_COUNTER, UNSURE, Weight
from polyopt.conversion.assembly import source_of
from polyopt.diff.by_values import EQUAL_VALUES, Arrays, are_equal, revised_by_values
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import hollow
from polyopt.frameworks.catalogue import naming_of
from polyopt.model.arrays import NumpyArray, Shape, Spec
from polyopt.model.state import ParamState

Shapes = Mapping[str, Shape]


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


@dataclass
class TensorPair:
    """A tensor of run A and its counterpart in run B.

    If `lineage` splits or joins tensors, as for a fused qkv matrix, the two share only some rows.
    """

    names: tuple[str, str]
    lineage: Lineage  # how B's tensor is made from A's tensors
    mapped_shape: Shape  # the shape that this gives, before any transposition
    shapes: tuple[Shapes, Shapes]  # of all tensors of both runs
    sampled: bool  # The runs are records, which hold only a sample of a large tensor.
    transposed: bool = False

    @property
    def one_to_one(self) -> bool:
        return isinstance(self.lineage, str)

    @property
    def shapes_match(self) -> bool:
        shape = self.mapped_shape[::-1] if self.transposed else self.mapped_shape
        return _squeezed(shape) == _squeezed(self.shapes[1][self.names[1]])

    def stored_shape(self, side: int) -> Shape:
        """Return the shape of the array that one run's files hold."""
        shape = self.shapes[side][self.names[side]]
        return sampled_shape(shape) if self.sampled else shape

    def weights(self, runs: Sequence[Checkpoint]) -> tuple[NumpyArray, NumpyArray]:
        a, b = runs[0].weights[self.names[0]], runs[1].weights[self.names[1]]
        return np.asarray(a), np.asarray(b)

    def states(self, runs: Sequence[Checkpoint]) -> tuple[ParamState | None, ParamState | None]:
        return runs[0].state.get(self.names[0]), runs[1].state.get(self.names[1])

    def align(self, a: Any, b: Any) -> tuple[NumpyArray, NumpyArray]:
        """Return the corresponding elements of two arrays that are laid out like the weights."""
        a, b = np.asarray(a), np.asarray(b)
        if self.one_to_one:
            return (a.T if self.transposed else a).ravel(), b.ravel()
        in_a, in_b = self._cached_indices if self.sampled else self._indices()
        return a.ravel()[in_a], b.ravel()[in_b]

    def _indices(self) -> tuple[NumpyArray, NumpyArray]:
        """Number A's elements, apply the lineage, and see where the numbers end up in B."""
        name, shapes = self.names[0], self.shapes[0]
        marks = {x: hollow(Spec(shapes[x], "int64"), -1) for x in ancestors(self.lineage)}
        marks[name] = np.full(shapes[name], -1)
        kept = marks[name][grid(shapes[name])] if self.sampled else marks[name]
        kept[...] = np.arange(kept.size).reshape(kept.shape)
        mapped = np.asarray(made_from(self.lineage, marks))
        if self.transposed:
            mapped = mapped.T
        if self.sampled:
            mapped = mapped[grid(mapped.shape)]
        found = mapped.ravel()
        return found[found >= 0], np.flatnonzero(found >= 0)

    _cached_indices = cached_property(_indices)


def _find_transposed(
    pairs: list[TensorPair], layers: list[tuple[str, str]], runs: list[Checkpoint]
) -> None:
    """Mark transposed matrices: by shape, or for a square one by the kinds of its two layers."""
    uncertain, irregular = [], False
    for pair, kinds in zip(pairs, layers, strict=True):
        if len(pair.mapped_shape) != 2:
            continue
        by_convention = kinds.count("in-out") == 1
        rows, columns = pair.mapped_shape
        if rows == columns:
            pair.transposed = by_convention
            if kinds != ("unknown", "unknown") and any(kind in UNSURE for kind in kinds):
                uncertain.append(pair)
        else:
            pair.transposed = not pair.shapes_match
            irregular |= pair.shapes_match and pair.transposed != by_convention
    if not irregular:
        return
    # Where a file does not name its layers and they follow no convention, only the values tell.
    for pair in uncertain:
        distances = {}
        for transposed in (False, True):
            a, b = replace(pair, transposed=transposed).align(*pair.weights(runs))
            distances[transposed] = np.abs(a.astype(np.float32) - b.astype(np.float32)).sum()
        pair.transposed = bool(distances[True] < distances[False])


def _confirmed(pairing: Pairing, pairs: list[TensorPair], runs: list[Checkpoint]) -> Pairing:
    """Accept the guesses whose tensors are equal in both runs, and refuse any other."""
    guessed = {name for one in pairing.guesses for name in pairing.sources(one)}
    unequal = {
        pair.names[0]
        for pair in pairs
        if pair.names[0] in guessed
        and not (pair.shapes_match and are_equal(*pair.align(*pair.weights(runs))))
    }
    equal = [one for one in pairing.guesses if unequal.isdisjoint(pairing.sources(one))]
    pairing = pairing.revised({one: pairing.partners[one] for one in equal}, EQUAL_VALUES)
    if pairing.guesses:
        raise pairing.refusal("The two runs have other values there, which would have settled it.")
    return pairing


def pair_tensors(
    runs: list[Checkpoint],
    full_shapes: tuple[Shapes, Shapes] | None,
    rename: Rename | None,
    findings: Findings,
    gradients: Arrays = (),
) -> list[TensorPair]:
    """Return the pairs in A's order. Pass `full_shapes` if the runs hold only samples."""
    first, second = runs
    sampled = bool(full_shapes)
    shapes = full_shapes or (
        {k: x.shape for k, x in first.weights.items()},
        {k: x.shape for k, x in second.weights.items()},
    )
    empty = [{k: hollow(Spec(x, "float32")) for k, x in each.items()} for each in shapes]
    model = [
        Weight([name, *x.aliases], [name, *x.aliases], empty[1][name], x.layer, fusion=x.fusion)
        for name, x in second.tensors.items()
    ]
    bare = Checkpoint(first.framework, empty[0], dict(first.tensors), [], {}, None, False)
    revise = partial(revised_by_values, runs, gradients)
    target = TargetModel(naming_of(second.framework), model, (), rename, revise=revise)
    history, pairing = aligned(bare, source_of(first), target, findings)
    origins, mapped = lineages(history.changes, first.tensors), history.checkpoint
    owners = {alias: name for name, x in mapped.tensors.items() for alias in (name, *x.aliases)}
    pairs, layers = [], []
    for weight in model:
        name = next((owners[x] for x in weight.names if x in owners), None)
        if name is None or name.endswith(BATCH_COUNTER):
            continue
        lineage, shape = origins[name], mapped.weights[name].shape
        for name_in_a in ancestors(lineage):
            pairs.append(TensorPair((name_in_a, weight.keys[0]), lineage, shape, shapes, sampled))
            layers.append((str(mapped.tensors[name].layer), str(weight.layer)))
    _find_transposed(pairs, layers, runs)
    _confirmed(pairing, pairs, runs).report(findings)
    if not any(pair.shapes_match for pair in pairs):
        raise CheckpointError(
            f"The two runs share no tensors. A has {listing(first.tensors, 3)}, and B "
            f"{listing(second.tensors, 3)}. Name two runs of one model, or pair their tensors with "
            "--rename OLD=NEW."
        )
    positions = {name: at for at, name in enumerate(first.tensors)}
    return sorted(pairs, key=lambda pair: positions[pair.names[0]])
