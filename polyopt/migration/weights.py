"""What a file of weights tells of its model: names, ties, and the kinds of layer."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from polyopt.checkpoint.contents import Layer
from polyopt.checkpoint.matching import BATCH_COUNTER
from polyopt.dtypes import FLOAT_SIZES, NumpyArray
from polyopt.errors import CheckpointError, listing
from polyopt.migration.hints import STATABLE_LAYERS, Hints, select
from polyopt.state import Spec

_STATISTICS = ("running_mean", "running_var")
# For a kind of layer: torch's name of a tensor -> the framework's.
SPELLINGS: dict[str, dict[str, dict[str, str]]] = {
    "torch": {},
    "paddle": {
        "norm": {"running_mean": "_mean", "running_var": "_variance"},
        "prelu": {"weight": "_weight"},
    },
    "mindspore": {
        "norm": {"weight": "gamma", "bias": "beta"}
        | {"running_mean": "moving_mean", "running_var": "moving_variance"},
        "embedding": {"weight": "embedding_table"},
        "prelu": {"weight": "w"},
    },
}
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "bn2d"}
_RECURRENT = re.compile(r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
_RECURRENT_ALIAS = re.compile(r"(^|\.)\d+\.cell(_fw|_bw)?\.(weight|bias)_(ih|hh|ho)$")
_GENERATED: dict[str, Layer] = {
    r"linear_\d+\.w_0": "linear",
    r"embedding_\d+\.w_0": "embedding",
    r"(batch|layer|group|instance)_norm\w*\.\w+": "norm",
    r"conv1d\w*\.w_0": "conv1d",
    r"p_re_lu_\d+\.w_0": "prelu",
}


@dataclass(eq=False)
class Weight:
    """A tensor of a model's file. It has several keys if it is tied; `names` are torch's for it."""

    keys: list[str]
    names: list[str]
    array: NumpyArray
    generated: str | None = None  # Paddle's own name for it, which keys the optimizer's state
    layer: Layer = "unstated"
    evidence: str = ""

    @property
    def spec(self) -> Spec:
        return Spec(self.array.shape, self.array.dtype.name)

    @property
    def may_train(self) -> bool:
        leaf = self.names[0].rpartition(".")[2]
        return self.spec.dtype in FLOAT_SIZES and leaf not in (*_STATISTICS, BATCH_COUNTER)

    def settle(self, layer: Layer, evidence: str) -> None:
        if self.layer == "unstated":
            self.layer, self.evidence = layer, evidence


def unwrapped(keys: Iterable[str]) -> dict[str, str]:
    """Return each key without the segments that compilers and parallel wrappers add."""
    paths = {key: [part for part in key.split(".") if part not in _WRAPPERS] for key in keys}
    children = defaultdict(set)
    for path in paths.values():
        for depth, part in enumerate(path):
            children[tuple(path[:depth])].add(part)

    def is_wrapper(path: list[str], depth: int) -> bool:
        alone = children[tuple(path[:depth])] <= {"module", "n_averaged"}
        return path[depth] == "module" and alone and depth < len(path) - 1

    return {
        key: ".".join(part for depth, part in enumerate(path) if not is_wrapper(path, depth))
        for key, path in paths.items()
    }


def spellings(weights: Iterable[Weight]) -> dict[str, Collection[str]]:
    """Return what a user's pattern may call each tensor."""
    return {each.names[0]: (*each.keys, *each.names) for each in weights}


def frozen_names(weights: Iterable[Weight], hints: Hints) -> set[str]:
    """Return the tensors that --frozen names."""
    pattern = hints.get("frozen")
    return set(select(pattern, spellings(weights), "--frozen") if pattern else ())


def read_weights(
    framework: str, arrays: Mapping[str, Any], generated: Mapping[str, str]
) -> list[Weight]:
    """Return each tensor once, in the file's order."""
    plain = unwrapped(arrays)
    merged: dict[object, Weight] = {}
    for key in sorted(arrays, key=lambda key: bool(_RECURRENT_ALIAS.search(key))):
        array = arrays[key]
        identity = generated.get(key, id(array)) if array.size else key
        weight = merged.setdefault(identity, Weight([], [], array, generated.get(key)))
        if weight.array.shape != array.shape:
            raise CheckpointError(
                f"{weight.keys[0]!r} and {key!r} have the same generated name, {identity!r}, but "
                "different shapes. Give each parameter its own name, and save the run again."
            )
        weight.keys.append(key)
        if not (weight.names and _RECURRENT_ALIAS.search(key)):
            weight.names.append(plain[key])
    weights = list(merged.values())
    _respell(framework, weights)
    names = [name for each in weights for name in each.names]
    if len(set(names)) < len(names):
        twice = {name for name in set(names) if names.count(name) > 1}
        raise CheckpointError(
            f"Several tensors stand for {listing(sorted(twice))}. Save one model to a file."
        )
    for weight in weights:
        for pattern, layer in _GENERATED.items():
            if re.fullmatch(rf"{pattern}(_deepcopy_\d+)*", weight.generated or ""):
                weight.settle(layer, f"Paddle's name {weight.generated}")
    _read_structure(framework, weights)
    return weights


def _respell(framework: str, weights: list[Weight]) -> None:
    present = {name for weight in weights for name in weight.names}
    leaves = {
        theirs: (layer, ours)
        for layer, names in SPELLINGS[framework].items()
        for ours, theirs in names.items()
    }
    if framework == "paddle":
        leaves["scale"] = "norm", "weight"  # InstanceNorm's
    # Models have parameters of their own that are called `gamma`, `scale` or `w`.
    partners = {"gamma": "beta", "beta": "gamma", "scale": "bias"}
    for weight in weights:
        for at, name in enumerate(weight.names):
            leaf = name.rpartition(".")[2]
            prefix = name.removesuffix(leaf)
            if leaf not in leaves or prefix + leaves[leaf][1] in present:
                continue
            layer, ours = leaves[leaf]
            partnered = leaf not in partners or prefix + partners[leaf] in present
            if partnered and (layer == "embedding" or weight.array.ndim == 1):
                weight.names[at] = prefix + ours
                weight.settle(cast(Layer, layer), f"its name {leaf}")


def _read_structure(framework: str, weights: list[Weight]) -> None:
    shapes = {name: weight.array.shape for weight in weights for name in weight.names}
    # MindSpore's Conv1d has the shape of a Conv2d that is one row high.
    kernels = [shape for shape in shapes.values() if len(shape) == 4]
    flat_kernels = all(each[2] == 1 for each in kernels) and any(each[3] > 1 for each in kernels)
    for weight in weights:
        name, shape = weight.names[0], weight.array.shape
        leaf = name.rpartition(".")[2]
        prefix = name.removesuffix(leaf)
        bias, packed = shapes.get(prefix + "bias"), prefix.removesuffix("out_proj.")
        if _RECURRENT.fullmatch(leaf):
            weight.settle("plain", "a recurrent layer's name")
        elif leaf in _STATISTICS:
            weight.settle("norm", "its name")
        elif len(shape) == 2 and (
            re.fullmatch("(in|q|k|v)_proj_weight", leaf)
            or (
                packed != prefix
                and {packed + "in_proj_weight", packed + "q_proj_weight"} & shapes.keys()
            )
        ):
            weight.settle(
                "linear" if framework != "paddle" else "unknown", "an attention layer's name"
            )
        elif (
            leaf in ("weight", "bias")
            and len(bias or ()) == 1
            and bias == shapes.get(prefix + "weight")
        ):
            weight.settle("norm", "a weight and a bias of one shape")
        elif leaf != "weight":
            continue
        elif len(shape) == 2 and shape[0] != shape[1] and bias in (shape[:1], shape[1:]):
            usual = bias == (shape[1:] if framework == "paddle" else shape[:1])
            turned: Layer = "plain" if framework == "paddle" else "in-out"
            weight.settle("linear" if usual else turned, "the length of its bias")
        elif len(shape) == 3 or (framework == "mindspore" and len(shape) == 4 and flat_kernels):
            weight.settle("conv1d", "its shape")


def state_layers(weights: list[Weight], stated: Mapping[str, str], option: str) -> None:
    """Apply the user's word, which overrides the file's evidence."""
    by_name = {weight.names[0]: weight for weight in weights}
    for pattern, layer in stated.items():
        if layer not in STATABLE_LAYERS:
            raise CheckpointError(
                f"{option} takes one of {listing(STATABLE_LAYERS, 9)} as the kind, not {layer!r}."
            )
        for name in select(pattern, spellings(weights), option):
            weight = by_name[name]
            if weight.array.ndim == 2 or layer not in ("linear", "in-out", "embedding"):
                weight.layer, weight.evidence = cast(Layer, layer), option
