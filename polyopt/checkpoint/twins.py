"""Where a stock layer and its twin in another framework differ in their names and tensors.

A norm with `affine=False` or a cell without biases may have untrained ones and zeros in one
framework alone, and those are passed over. A template does not show that a whole layer is
untrained, so such a `GroupNorm` needs --skip.

These layers have no twin: torch's `RMSNorm`, `EmbeddingBag`, `LinearCrossEntropyLoss` and
`AdaptiveLogSoftmaxWithLoss` (Paddle's does not save its tail), Paddle's `HSigmoidLoss` and
`SpectralNorm`, and MindSpore's `MultiFieldEmbeddingLookup` and THOR layers.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.match import without_tensors
from polyopt.checkpoint.parametrizations import parts_among
from polyopt.checkpoint.weights import NORMS, Naming, Weight
from polyopt.errors import listing
from polyopt.model.arrays import NumpyArray, Shape

_ENCODER_LAYER = {"self_attn", "linear1", "linear2", "norm1", "norm2"}
_DECODER_LAYER = _ENCODER_LAYER | {"multihead_attn", "norm3"}
_SIGN = "self_attn.out_proj.weight"
_CELL_BIASES = ("bias_ih", "bias_hh")


def _in_transformer_layers(names: Collection[str], naming: Naming) -> dict[str, tuple[str, str]]:
    """Return the prefix of the stock Transformer layer that holds a tensor, and its part there."""
    prefixes = {name.removesuffix(_SIGN) for name in names if f".{name}".endswith(f".{_SIGN}")}
    found, parts = {}, defaultdict(set)
    for name in names if prefixes else ():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if name[:start] in prefixes:
                found[name] = name[:start], name[start:].partition(".")[0]
                parts[name[:start]].add(found[name][1])
    stock = [
        {naming.transformer_parts.get(part, part) for part in each}
        for each in (_ENCODER_LAYER, _DECODER_LAYER)
    ]
    return {name: place for name, place in found.items() if parts[place[0]] in stock}


def packed_names(names: Collection[str], naming: Naming) -> set[str]:
    """Return the names of the stock Transformer layers' projections, once those are packed."""
    places = set(_in_transformer_layers(names, naming).values())
    layers = [prefix + part for prefix, part in places if part.endswith("_attn")]
    return {f"{layer}.in_proj_{leaf}" for layer in layers for leaf in ("weight", "bias")}


def twin_names(
    names: Collection[str], source: Naming, target: Naming, wanted: Collection[str] | None
) -> dict[str, str]:
    """Return what the target calls the tensors of stock layers, where that may be another name.

    `wanted` has the target's names. Without them, it is built of its framework's own layers.
    """
    found = {}
    neutral = {theirs: ours for ours, theirs in source.transformer_parts.items()}
    if wanted is None or _in_transformer_layers(wanted, target):
        taken = {name.rpartition(".")[0] for name in wanted or ()}
        for name, (prefix, part) in _in_transformer_layers(names, source).items():
            rest, own = name.removeprefix(prefix + part), neutral.get(part, part)
            if taken.isdisjoint((prefix + part, f"{prefix}{part}.out_proj")):
                found[name] = prefix + target.transformer_parts.get(own, own) + rest
    spelled = {part: name for name, part in parts_among(wanted or ()).items()}
    for name, each in parts_among(names).items():
        if each in spelled:
            found[name] = spelled[each]
        elif wanted is None and source.framework != target.framework:
            found[name] = each.short_name
    return found


def same_elements(shapes: tuple[Shape, Shape], layers: Collection[Layer], name: str) -> bool:
    """Whether twins hold one tensor in these shapes, with its elements in the same order."""
    short, long = sorted(shapes, key=len)
    if "embedding" in layers or len(short) == len(long):
        return False
    if len(short) == 3:  # a Conv1d's kernel
        return long == (*short[:2], 1, short[2])
    if short != (math.prod(long),):
        return False
    # Those are a LayerNorm over several axes, and a Bilinear's bias.
    return "norm" in layers or (name.endswith("bias") and long == (1, *short))


def is_identity(name: str, layer: Layer, values: Callable[[], NumpyArray]) -> bool:
    """Whether a layer computes the same without this scale or bias."""
    leaf = name.rpartition(".")[2]
    if not (leaf in _CELL_BIASES or (layer in NORMS and leaf in ("weight", "bias"))):
        return False
    return bool((np.asarray(values()) == (1 if leaf == "weight" else 0)).all())


def without_identities(
    checkpoint: Checkpoint,
    model: Sequence[Weight],
    read: Callable[[Weight], NumpyArray],
    findings: Findings,
) -> tuple[Checkpoint, set[Weight]]:
    """Pass over untrained ones and zeros that only one side has, as under `affine=False`.

    Return the checkpoint without its own, and those of the model. A file may not tell that a
    tensor is untrained, so there the rest of its layer must be on both sides.
    """
    ours: Mapping[str, str] = {
        alias: name for name, info in checkpoint.tensors.items() for alias in (name, *info.aliases)
    }
    shared = {ours[name] for each in model for name in each.names if name in ours}
    layers = {name.rpartition(".")[0] for name in shared}
    trained = {name for group in checkpoint.groups for name in group.parameters}
    lost = [
        name
        for name, info in checkpoint.tensors.items()
        if name not in shared
        and name not in trained
        and (info.role != "parameter" or name.rpartition(".")[0] in layers)
        and is_identity(name, info.layer, partial(checkpoint.weights.__getitem__, name))
    ]
    kept = [
        each
        for each in model
        if ours.keys().isdisjoint(each.names)
        and not each.optional
        and (each.role == "frozen" if each.role else each.names[0].rpartition(".")[0] in layers)
        and is_identity(each.names[0], each.layer, partial(read, each))
    ]
    for names, side in ((lost, "saved run"), ([each.keys[0] for each in kept], "target")):
        if names:
            findings.assumed.append(
                f"{listing(names)}, which only the {side} has, is untrained and has no effect."
            )
    return without_tensors(checkpoint, lost) if lost else checkpoint, set(kept)
