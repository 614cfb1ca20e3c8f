"""What a file of weights tells of its model: names, ties, and the kinds of layer."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.weights import STATISTICS, Naming, Weight, unwrapped
from polyopt.errors import CheckpointError, listing
from polyopt.model.arrays import Shape

_RECURRENT = re.compile(r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
# Models have parameters of their own that are called so. A norm has the other one too.
_PARTNERS = {"gamma": "beta", "beta": "gamma", "scale": "bias"}


def read_weights(
    naming: Naming,
    arrays: Mapping[str, Any],
    generated: Mapping[str, str],
    known: Mapping[str, str] | None = None,
) -> list[Weight]:
    """Return each tensor once, in the file's order. `known` has the names of some keys."""
    known, repeated = known or {}, re.compile(naming.repeated).search
    plain = unwrapped(arrays, naming.wrappers) | dict(known)
    merged: dict[object, Weight] = {}
    for key in sorted(arrays, key=lambda key: bool(repeated(key))):
        array = arrays[key]
        identity = generated.get(key, id(array)) if array.size else key
        weight = merged.setdefault(identity, Weight([], [], array, generated=generated.get(key)))
        if weight.array.shape != array.shape:
            raise CheckpointError(
                f"{weight.keys[0]!r} and {key!r} have the same generated name, {identity!r}, but "
                "different shapes. Give each parameter its own name, and save the run again."
            )
        weight.keys.append(key)
        if key in known or not (weight.names and repeated(key)):
            weight.names.append(plain[key])
    weights = list(merged.values())
    _respell(naming, weights, known)
    counts = Counter(name for each in weights for name in each.names)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise CheckpointError(
            f"Several tensors stand for {listing(twice)}. Save one model to a file."
        )
    shapes = {name: weight.array.shape for weight in weights for name in weight.names}
    # Such a Conv1d has the shape of a Conv2d that is one row high.
    kernels = [shape for shape in shapes.values() if len(shape) == 4 and naming.flat_conv1d]
    flat = all(each[2] == 1 for each in kernels) and any(each[3] > 1 for each in kernels)
    for weight in weights:
        if weight.layer == "unstated" and (found := _layer_of(naming, weight, shapes, flat)):
            weight.set_layer(naming, *found)
    return weights


def _respell(naming: Naming, weights: list[Weight], known: Collection[str]) -> None:
    present = {name for weight in weights for name in weight.names}
    leaves = {x: (kind, y) for kind in naming.spellings for x, y in naming.neutral(kind).items()}
    for weight in (each for each in weights if each.keys[0] not in known):
        for at, name in enumerate(weight.names):
            leaf = name.rpartition(".")[2]
            prefix = name.removesuffix(leaf)
            if leaf not in leaves or prefix + leaves[leaf][1] in present:
                continue
            layer, ours = leaves[leaf]
            partnered = leaf not in _PARTNERS or prefix + _PARTNERS[leaf] in present
            if partnered and weight.array.ndim == (2 if layer in ("embedding", "linear") else 1):
                weight.names[at] = prefix + ours
                weight.set_layer(naming, layer, f"its name {leaf}")


def _layer_of(
    naming: Naming, weight: Weight, shapes: Mapping[str, Shape], flat: bool
) -> tuple[Layer, str] | None:
    """Return the kind of layer that a tensor's name and neighbours show, and that evidence."""
    for pattern, layer in naming.generated.items():
        if re.fullmatch(pattern, weight.generated or ""):
            return layer, f"its generated name {weight.generated}"
    name, shape = weight.names[0], weight.array.shape
    leaf = name.rpartition(".")[2]
    prefix = name.removesuffix(leaf)
    bias, packed = shapes.get(prefix + "bias"), prefix.removesuffix("out_proj.")
    beside_packed = packed != prefix and any(
        packed + x + "_proj_weight" in shapes for x in ("in", "q")
    )
    if _RECURRENT.fullmatch(leaf):
        return "plain", "a recurrent layer's name"
    if leaf in STATISTICS:
        return "norm", "its name"
    if len(shape) == 2 and (beside_packed or re.fullmatch("(in|q|k|v)_proj_weight", leaf)):
        return "unknown" if naming.in_out else "linear", "an attention layer's name"
    if (
        leaf in ("weight", "bias")
        and len(bias or ()) == 1
        and bias == shapes.get(prefix + "weight")
    ):
        return "norm", "a weight and a bias of one shape"
    if leaf != "weight":
        return None
    if len(shape) == 2 and shape[0] != shape[1] and bias in (shape[:1], shape[1:]):
        other: Layer = "plain" if naming.in_out else "in-out"
        return "linear" if (bias == shape[1:]) == naming.in_out else other, "the length of its bias"
    return ("conv1d", "its shape") if len(shape) == 3 or (len(shape) == 4 and flat) else None
