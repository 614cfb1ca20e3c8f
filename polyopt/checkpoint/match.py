"""Pair a checkpoint's tensors with a model's, by name."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.weights import BATCH_COUNTER, Weight
from polyopt.errors import CheckpointError, listing


def renamed(checkpoint: Checkpoint, new: Callable[[str], str]) -> Checkpoint:
    """Return the checkpoint under other names, sharing its arrays."""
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
        average={new(name): each for name, each in checkpoint.average.items()},
    )


def retitled(checkpoint: Checkpoint, names: Mapping[str, Sequence[str]]) -> Checkpoint:
    """Like `renamed`, but each tensor that `names` mentions gets all the names that it lists."""
    new, tensors = {}, {}
    for name, info in checkpoint.tensors.items():
        own = (name, *info.aliases)
        new[name] = next((names[each] for each in own if each in names), own)
        tensors[name] = replace(info, aliases=())
    result = renamed(replace(checkpoint, tensors=tensors), lambda name: new[name][0])
    for first, *others in new.values():
        result.tensors[first] = replace(result.tensors[first], aliases=tuple(others))
    return result


def without_tensors(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    """Return the checkpoint without some tensors that it does not train."""
    kept = {
        part: {name: x for name, x in getattr(checkpoint, part).items() if name not in names}
        for part in ("weights", "tensors", "average")
    }
    return replace(checkpoint, **kept)  # type: ignore[arg-type]


def _copies(checkpoint: Checkpoint, names: set[str], trained: set[str]) -> set[str]:
    """A tensor that was saved under each of its names comes back as untrained, equal copies."""
    first = min(names & trained or names)
    weights = checkpoint.weights
    return {x for x in names - trained - {first} if np.array_equal(weights[x], weights[first])}


def pair(
    checkpoint: Checkpoint, model: Sequence[Weight], remedy: str, findings: Findings
) -> dict[Weight, str]:
    """Return the checkpoint's name for each tensor, or raise. Batch counters may lack one."""
    saved = {
        alias: name for name, info in checkpoint.tensors.items() for alias in (name, *info.aliases)
    }
    trained = {name for group in checkpoint.groups for name in group.parameters}
    owners: dict[str, Weight] = {}
    missing, copies = [], set()
    for target in model:
        found = {saved[name] for name in target.names if name in saved}
        if len(found) > 1:
            copies |= (same := _copies(checkpoint, found, trained))
            found -= same
        if len(found) > 1 or any(name in owners for name in found):
            raise CheckpointError(
                f"{target.names[0]!r} is tied to another tensor in only one of the checkpoint and "
                "the model. Tie the same weights in both."
            )
        owners |= dict.fromkeys(found, target)
        missing += [] if found or target.optional else [target.names[0]]
    surplus = [name for name in checkpoint.tensors if name not in owners and name not in copies]
    here, there = (
        sorted(name for name in names if name.rpartition(".")[2] != BATCH_COUNTER)
        for names in (missing, surplus)
    )
    if here or there:
        raise CheckpointError(
            f"The checkpoint and the model must have the same tensors. Only in the model: "
            f"{listing(here)}. Only in the checkpoint: {listing(there)}. Build the same model, or "
            f"map the checkpoint's names to the model's with {remedy}."
        )
    for names, listed in ((surplus, findings.dropped), (missing, findings.synthesized)):
        if names:
            listed.append(
                f"Only torch counts a BatchNorm's batches, so {listing(names)} was not carried "
                "over. That matters only with momentum=None."
            )
    return {target: name for name, target in owners.items()}
