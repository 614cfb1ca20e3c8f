"""Pair the tensors of two runs as `convert` does, and the elements of their samples."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import Rename, Target, aligned
from polyopt.checkpoint.history import Lineage, ancestors, lineages, made_from
from polyopt.checkpoint.samples import grid, sampled_shape
from polyopt.checkpoint.weights import BATCH_COUNTER, UNSURE, Weight
from polyopt.conversion.assembly import source_of
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import hollow
from polyopt.frameworks.catalogue import naming_of
from polyopt.model.arrays import NumpyArray, Shape, Spec

Shapes = Mapping[str, Shape]


def _squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


@dataclass
class TensorPair:
    """A tensor of each run. They have only some rows in common if `lineage` splits or joins."""

    names: tuple[str, str]
    lineage: Lineage
    made: Shape  # what the lineage makes of A's tensors
    shapes: tuple[Shapes, Shapes]
    sampled: bool
    transposed: bool = False

    @property
    def entire(self) -> bool:
        return isinstance(self.lineage, str)

    @property
    def fits(self) -> bool:
        own = self.made[::-1] if self.transposed else self.made
        return _squeezed(own) == _squeezed(self.shapes[1][self.names[1]])

    def _places(self) -> tuple[NumpyArray, NumpyArray]:
        """Number A's elements, and see where the numbers end up."""
        name, shapes = self.names[0], self.shapes[0]
        marks = {x: hollow(Spec(shapes[x], "int64"), -1) for x in ancestors(self.lineage)}
        marks[name] = np.full(shapes[name], -1)
        kept = marks[name][grid(shapes[name])] if self.sampled else marks[name]
        kept[...] = np.arange(kept.size).reshape(kept.shape)
        made = np.asarray(made_from(self.lineage, marks))
        made = made.T if self.transposed else made
        found = (made[grid(made.shape)] if self.sampled else made).ravel()
        return found[found >= 0], np.flatnonzero(found >= 0)

    _kept_places = cached_property(_places)

    def pick(self, one: Any, other: Any) -> tuple[NumpyArray, NumpyArray]:
        """Return the same elements of two arrays that are laid out as the weights are."""
        one, other = np.asarray(one), np.asarray(other)
        if self.entire:
            return (one.T if self.transposed else one).ravel(), other.ravel()
        here, there = self._kept_places if self.sampled else self._places()
        return one.ravel()[here], other.ravel()[there]

    def held_shape(self, side: int) -> Shape:
        shape = self.shapes[side][self.names[side]]
        return sampled_shape(shape) if self.sampled else shape


def _orient(links: list[TensorPair], layers: list[tuple[str, str]], runs: list[Checkpoint]) -> None:
    """Shapes settle a matrix that is not square, and layers one that is."""
    squares, irregular = [], False
    for link, own in zip(links, layers, strict=True):
        usual = own.count("in-out") == 1
        if len(link.made) == 2 and len(set(link.made)) == 1:
            link.transposed = usual
            squares += [link] * (own != ("unknown",) * 2 and any(x in UNSURE for x in own))
        elif len(link.made) == 2:
            link.transposed = not link.fits
            irregular |= link.fits and link.transposed != usual
    # Where a file does not name its layers and they follow no convention, only values tell.
    for link in squares if irregular else ():
        arrays = [run.weights[name] for run, name in zip(runs, link.names, strict=True)]
        pairs = [replace(link, transposed=each).pick(*arrays) for each in (False, True)]
        plain, transposed = (
            np.abs(x.astype(np.float32) - y.astype(np.float32)).sum() for x, y in pairs
        )
        link.transposed = bool(transposed < plain)


def link_tensors(
    runs: list[Checkpoint],
    shapes: tuple[Shapes, Shapes] | None,
    rename: Rename | None,
    told: Findings,
) -> list[TensorPair]:
    """`shapes` are those of the whole tensors, if the runs hold only samples."""
    first, second = runs
    whole = shapes or (
        {k: x.shape for k, x in first.weights.items()},
        {k: x.shape for k, x in second.weights.items()},
    )
    empty = [{k: hollow(Spec(x, "float32")) for k, x in each.items()} for each in whole]
    model = [
        Weight([name, *x.aliases], [name, *x.aliases], empty[1][name], x.layer, fusion=x.fusion)
        for name, x in second.tensors.items()
    ]
    bare = Checkpoint(first.framework, empty[0], dict(first.tensors), [], {}, None, False)
    target = Target(naming_of(second.framework), model, (), rename)
    history = aligned(bare, source_of(first), target, "--rename OLD=NEW", told)
    origins, made = lineages(history.changes, first.tensors), history.checkpoint
    owners = {alias: name for name, x in made.tensors.items() for alias in (name, *x.aliases)}
    links, layers = [], []
    for each in model:
        name = next((owners[x] for x in each.names if x in owners), None)
        if name is not None and not name.endswith(BATCH_COUNTER):
            for own in ancestors(origins[name]):
                shape = made.weights[name].shape
                links.append(
                    TensorPair((own, each.keys[0]), origins[name], shape, whole, bool(shapes))
                )
                layers.append((str(made.tensors[name].layer), str(each.layer)))
    _orient(links, layers, runs)
    if not any(each.fits for each in links):
        raise CheckpointError(
            f"The two runs share no tensors. A has {listing(first.tensors, 3)}, and B "
            f"{listing(second.tensors, 3)}. Name two runs of one model, or pair their tensors with "
            "--rename OLD=NEW."
        )
    places = {name: at for at, name in enumerate(first.tensors)}
    return sorted(links, key=lambda each: places[each.names[0]])
