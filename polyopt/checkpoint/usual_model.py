"""The target model that is assumed without a template: the same names, and stock layers."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.parametrizations import magnitudes, possible_axes, weight_names
from polyopt.checkpoint.reshape import Lineage, ancestors
from polyopt.checkpoint.twins import is_identity
from polyopt.checkpoint.weights import (
    BATCH_COUNTER,
    LINEAR,
    STATISTICS,
    UNSURE,
    Naming,
    Weight,
    read_weights,
    state_layers,
)
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import hollow
from polyopt.model.arrays import Shape, Spec, dtype_name


def _unclear(weights: Sequence[Weight], source: Naming, target: Naming) -> Iterator[str]:
    """Yield the matrices whose name or orientation depends on a kind of layer that is not known."""
    names = {name for each in weights for name in each.names}
    stand_ins = weight_names(names)
    for weight in weights:
        name, shape = weight.names[0], weight.array.shape
        if weight.layer != "unstated" or len(shape) != 2 or weight.array.dtype == bool:
            continue
        layer, dot, leaf = stand_ins.get(name, name).rpartition(".")
        if target.in_out or source.in_out:
            if leaf == "weight" or shape[0] == shape[1] > 1:
                yield name
        elif "embedding" in target.spellings and leaf == "weight":
            yield from [] if f"{layer}{dot}bias" in names else [name]


def _shape(weight: Weight, was_in_out: bool, naming: Naming) -> Shape:
    shape: Shape = weight.array.shape
    if weight.layer in LINEAR and was_in_out != (weight.transposed or weight.layer == "in-out"):
        return shape[::-1] if len(shape) == 2 else shape
    if weight.layer == "conv1d" and len(shape) in (3, 4):
        extra_axis = (1,) if naming.flat_conv1d else ()
        return (*shape[:2], *extra_axis, shape[-1])
    if weight.layer == "bilinear" and len(shape) < 3:
        return (1, shape[-1]) if naming.bilinear_row else shape[-1:]
    return (math.prod(shape),) if weight.layer == "norm" and naming.flat_scales else shape


def _shape_magnitudes(weights: Sequence[Weight], checkpoint: Checkpoint, naming: Naming) -> None:
    """Where lengths do not tell weight_norm's `dim`, it is taken to be that of the outputs."""
    by_name = {each.names[0]: each for each in weights}
    for name, direction in magnitudes(by_name).items():
        weight, held = by_name[name], checkpoint.weights[direction].shape
        shape, axes = weight.array.shape, possible_axes(weight.array.shape, held)
        if naming.flat_scales and shape:
            shape = (math.prod(shape),)
        elif len(shape) == 1 and axes:
            shape = tuple(n if at == axes[0] else 1 for at, n in enumerate(held))
        weight.array = hollow(weight.spec._replace(shape=shape))


def _with_usual_affine(
    weights: Sequence[Weight], checkpoint: Checkpoint, source: Naming, target: Naming
) -> Iterator[Weight]:
    """Give a BatchNorm with `affine=False` its ones and zeros, or take them away."""
    names, trained = checkpoint.weights.keys(), {x for g in checkpoint.groups for x in g.parameters}
    idle = set[str]()
    for weight in (each for each in weights if each.names[0].endswith(STATISTICS[0])):
        prefix = weight.names[0].removesuffix(STATISTICS[0])
        if prefix + STATISTICS[1] not in names:
            continue
        both = {f"{prefix}weight": 1, f"{prefix}bias": 0}
        if target.always_affine and names.isdisjoint(both):
            yield from (Weight([x], [x], hollow(weight.spec, n), "norm") for x, n in both.items())
        elif source.always_affine and not target.always_affine and trained:
            frozen = [name for name in both if name in names and name not in trained]
            if (
                sum(
                    is_identity(x, "norm", partial(checkpoint.weights.__getitem__, x))
                    for x in frozen
                )
                == 2
            ):
                idle.update(both)
    yield from (each for each in weights if each.names[0] not in idle)


def usual_model(
    checkpoint: Checkpoint,
    origins: Mapping[str, Lineage],
    namings: tuple[Naming, Naming],
    stated: Mapping[str, str],
    in_out: Collection[str],
) -> list[Weight]:
    """Return the tensors of a target model that is built of its framework's own layers.

    Args:
        checkpoint: The run, under the target's names.
        origins: How each of its tensors was made from those that the user knows.
        namings: Those of the source and of the target.
        stated: What --target-layer says.
        in_out: The matrices that the target is known to store as GPT-2 does.
    """
    source, naming = namings
    crosses = naming.framework != checkpoint.framework
    arrays: dict[str, Any] = {}
    for name, saved in checkpoint.tensors.items():
        array = checkpoint.weights[name]
        spec = Spec(array.shape, dtype_name(array.dtype))
        arrays |= dict.fromkeys((name, *saved.aliases), hollow(spec))
    weights = read_weights(Naming(), arrays, {}, {name: name for name in arrays})
    held = {x: info.layer for x in weights if (info := checkpoint.tensors.get(x.keys[0]))}
    for weight, layer in held.items():
        if layer not in UNSURE:
            weight.layer, weight.evidence = "linear" if layer == "in-out" and crosses else layer, ""
        if weight.keys[0] in in_out:
            weight.layer, weight.evidence = "in-out", "report.json"
    state_layers(Naming(), weights, stated, "--target-layer")
    if crosses and (unclear := list(_unclear(weights, source, naming))):
        raise CheckpointError(
            f"{listing(unclear)} may be a Linear's matrix or an embedding, and the files do not "
            "tell. Pass the target model's fresh weights as --template, or state the kind of "
            f"layer, as in --layer {ancestors(origins[unclear[0]])[0]!r}=linear (or embedding, "
            "in-out, plain)."
        )

    for weight in weights:
        was_in_out = (held[weight] if held.get(weight) in LINEAR else weight.layer) == "in-out"
        weight.set_layer(naming, weight.layer, weight.evidence)
        weight.array = hollow(weight.spec._replace(shape=_shape(weight, was_in_out, naming)))
    if crosses:
        _shape_magnitudes(weights, checkpoint, naming)
        weights = list(_with_usual_affine(weights, checkpoint, source, naming))
    for weight in weights:
        spelling = naming.spellings.get(weight.layer, {})
        leaves = [(each, each.rpartition(".")[2]) for each in weight.names]
        weight.keys = [each.removesuffix(leaf) + spelling.get(leaf, leaf) for each, leaf in leaves]
    return [x for x in weights if naming.counts_batches or not x.names[0].endswith(BATCH_COUNTER)]
