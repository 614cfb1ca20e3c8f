"""Match a checkpoint's tensors to a model's, by name and layout."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from polyopt.checkpoint.contents import Checkpoint, Layer, Role, TensorInfo
from polyopt.dtypes import FLOAT_SIZES, NumpyArray, Shape, numpy_dtype
from polyopt.errors import CheckpointError, MigrationWarning, listing
from polyopt.rule import Array
from polyopt.state import Spec

# Only torch counts a BatchNorm's batches, and reads the count only when momentum is None.
BATCH_COUNTER = "num_batches_tracked"
LINEAR = frozenset({"linear", "in-out"})

C = TypeVar("C", bound=Checkpoint)


@dataclass(frozen=True)
class ModelTensor:
    """A live model's tensor, under the names that torch would give it."""

    names: tuple[str, ...]
    tensor: Array
    spec: Spec
    role: Role
    layer: Layer
    transposed: bool = False  # stored as (in, out)
    padded: bool = False  # a 1-d convolution's kernel, stored as (out, in, 1, length)

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.role, self.layer, self.names[1:])

    @property
    def neutral_shape(self) -> Shape:
        shape = self.spec.shape
        return shape[::-1] if self.transposed else shape[:2] + shape[3:] if self.padded else shape

    def to_neutral(self, array: NumpyArray) -> NumpyArray:
        return array.T if self.transposed else array.reshape(self.neutral_shape)

    def from_neutral(self, array: NumpyArray) -> NumpyArray:
        return array.T if self.transposed else array.reshape(self.spec.shape)


def merge_tied(tensors: Iterable[ModelTensor]) -> list[ModelTensor]:
    """Return each tensor once, with all its names."""
    merged: dict[int, ModelTensor] = {}
    for each in tensors:
        first = merged.setdefault(id(each.tensor), each)
        if first is not each:
            merged[id(each.tensor)] = replace(first, names=first.names + each.names)
    return list(merged.values())


def with_stated_layouts(
    tensors: Iterable[ModelTensor], transposed: Mapping[str, bool] | None
) -> list[ModelTensor]:
    """Apply the caller's word on which matrices are stored as (in, out)."""
    remaining, stated = dict(transposed or {}), []
    for each in tensors:
        said = [
            remaining.pop(name)
            for name in each.names
            if name in remaining and len(each.spec.shape) == 2
        ]
        stated.append(replace(each, transposed=said[0], layer="linear") if said else each)
    if remaining:
        raise CheckpointError(
            f"`transposed` must name matrices of the model, but {listing(remaining)} is not one."
        )
    return stated


class Match(NamedTuple):
    """A model's tensor, and the checkpoint's name for it."""

    target: ModelTensor
    name: str


def renamed(checkpoint: C, rename: Mapping[str, str] | Callable[[str], str] | None) -> C:
    """Return the checkpoint under other names, sharing its arrays."""
    if not rename:
        return checkpoint
    new = rename if callable(rename) else lambda name: rename.get(name, name)
    owners: dict[str, str] = {}
    for name, info in checkpoint.tensors.items():
        for alias in map(new, (name, *info.aliases)):
            if owners.setdefault(alias, name) != name:
                raise CheckpointError(
                    f"Renaming gives {owners[alias]!r} and {name!r} the same name, {alias!r}. "
                    "Keep them apart."
                )
    return replace(
        checkpoint,
        weights={new(name): each for name, each in checkpoint.weights.items()},
        tensors={
            new(name): replace(info, aliases=tuple(map(new, info.aliases)))
            for name, info in checkpoint.tensors.items()
        },
        groups=[
            replace(group, parameters=tuple(map(new, group.parameters)))
            for group in checkpoint.groups
        ],
        state={new(name): each for name, each in checkpoint.state.items()},
    )


def _copies(checkpoint: Checkpoint, names: set[str], trained: set[str]) -> set[str]:
    """A tensor that was saved under each of its names comes back as untrained, equal copies."""
    first = min(names & trained or names)
    weights = checkpoint.weights
    return {x for x in names - trained - {first} if np.array_equal(weights[x], weights[first])}


def pair(
    checkpoint: Checkpoint, model: Sequence[ModelTensor], option: str
) -> tuple[list[Match], list[str]]:
    """Pair tensors by name, or raise. Also return the batch counters that one side lacks."""
    saved = {
        alias: name for name, info in checkpoint.tensors.items() for alias in (name, *info.aliases)
    }
    matches: dict[str, Match] = {}
    trained = {name for group in checkpoint.groups for name in group.parameters}
    missing, copies = [], set()
    for target in model:
        found = {saved[name] for name in target.names if name in saved}
        if len(found) > 1:
            copies |= (same := _copies(checkpoint, found, trained))
            found -= same
        if len(found) > 1 or any(name in matches for name in found):
            raise CheckpointError(
                f"{target.names[0]!r} is tied to another tensor in only one of the checkpoint and "
                "the model. Tie the same weights in both."
            )
        matches |= {name: Match(target, name) for name in found}
        missing += [] if found else [target.names[0]]
    surplus = [name for name in checkpoint.tensors if name not in matches and name not in copies]
    counters = [name for name in missing + surplus if name.rpartition(".")[2] == BATCH_COUNTER]
    if len(counters) < len(missing + surplus):
        missing, surplus = (sorted(set(names) - set(counters)) for names in (missing, surplus))
        raise CheckpointError(
            f"The checkpoint and the model must have the same tensors. Only in the model: "
            f"{listing(missing)}. Only in the checkpoint: {listing(surplus)}. Build the same "
            f"model, or map the checkpoint's names to the model's with {option}."
        )
    return list(matches.values()), counters


def match(
    checkpoint: Checkpoint, model: Sequence[ModelTensor], framework: str, stated: Iterable[str] = ()
) -> list[Match]:
    """Pair every tensor of a live model with one of the checkpoint, or raise."""
    matches, counters = pair(checkpoint, model, "rename=")
    settled, frameworks = set(stated), {framework, checkpoint.framework}
    for at, (target, name) in enumerate(matches):
        if {target.layer, checkpoint.tensors[name].layer} == {"linear", "in-out"}:
            target = replace(target, transposed=not target.transposed)
            matches[at] = Match(target, name)
        crossing = "paddle" in frameworks and len(frameworks) > 1
        _check_tensor(checkpoint, target, name, crossing and settled.isdisjoint(target.names))
    if counters:
        warnings.warn(
            f"Only torch counts a BatchNorm's batches, so {listing(counters)} was not carried "
            "over. That matters only with momentum=None.",
            MigrationWarning,
            stacklevel=4,
        )
    return matches


def check_digits(name: str, saved: NumpyArray, wanted: str) -> None:
    """Raise unless the model's type holds the saved values exactly."""
    exact = wanted in ("float32", "float64") and FLOAT_SIZES.get(saved.dtype.name) == 2
    if not exact and not np.can_cast(saved.dtype, numpy_dtype(wanted), "safe"):
        raise CheckpointError(
            f"{name!r} is {saved.dtype} in the checkpoint, and would lose digits as the model's "
            f"{wanted}. Build the model in {saved.dtype}; you can cast it afterwards."
        )


def _check_tensor(checkpoint: Checkpoint, target: ModelTensor, name: str, may_flip: bool) -> None:
    saved, shown = checkpoint.weights[name], target.names[0]
    remedy = f"state whether the model stores it as (in, out) with transposed={{{shown!r}: ...}}"
    if saved.shape not in (target.neutral_shape, target.spec.shape if target.padded else None):
        flipped = (
            f", or {remedy}"
            if saved.ndim == 2 and saved.shape[::-1] == target.neutral_shape
            else ""
        )
        raise CheckpointError(
            f"{shown!r} must have shape {target.neutral_shape} in torch's layout, but has "
            f"{saved.shape} in the checkpoint. Build the same model{flipped}."
        )
    layers = {checkpoint.tensors[name].layer, target.layer}
    square = saved.ndim == 2 and saved.shape[0] == saved.shape[1] > 1
    if "unstated" in layers:  # The model's layer speaks for both.
        doubtful = "unknown" in layers
    else:
        doubtful = bool(layers & LINEAR and layers - LINEAR)
    if may_flip and square and doubtful:
        raise CheckpointError(
            f"{shown!r} is a square matrix that is not known to belong to the same kind of layer "
            f"in the checkpoint and the model, so its orientation is uncertain. To settle it, "
            f"{remedy}."
        )
    check_digits(shown, saved, target.spec.dtype)
