"""Decide how the target model names and stores each tensor, or refuse."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.recuts import Recut, attention_recuts, recut, same_kernel
from polyopt.checkpoint.contents import Checkpoint, Layer
from polyopt.checkpoint.formats.arrays import Deferred
from polyopt.checkpoint.matching import (
    BATCH_COUNTER,
    LINEAR,
    ModelTensor,
    check_digits,
    pair,
    renamed,
)
from polyopt.errors import CheckpointError, listing
from polyopt.migration.hints import Findings, select, wildcard
from polyopt.migration.outline import hollow
from polyopt.migration.weights import SPELLINGS, Weight, read_weights, spellings, state_layers
from polyopt.rule import Rule
from polyopt.state import Spec

_UNSURE = ("unknown", "unstated")


@dataclass
class Placed:
    """A tensor of the target, and where it comes from. `name` is None if it is its own source."""

    target: Weight
    name: str | None
    transposed: bool = False
    evidence: str = ""
    sources: tuple[str, ...] = ()  # the checkpoint's own names, joined along their first axis
    part: tuple[int, int] = (0, 1)  # which of how many equal parts of them


class Request(NamedTuple):
    framework: str
    template: list[Weight] | None
    rename: Mapping[str, str]
    skip: str | None
    layers: Mapping[str, str]
    approximate: bool
    classes: Collection[type[Rule]]


class Earlier(NamedTuple):
    """What the conversion that wrote the files changed, so that the way back can undo it."""

    framework: str = ""
    packed: Collection[str] = ()  # attention projections that it split
    in_out: Collection[str] = ()  # matrices that its source stored as GPT-2's
    half_state: bool = False  # its source was a class of torch's, whose state has the weight's type


def _join(arrays: Sequence[Any]) -> Deferred:
    shape = (sum(len(each) for each in arrays), *arrays[0].shape[1:])
    return Deferred(shape, arrays[0].dtype, lambda: np.concatenate(arrays))


def _renamer(rules: Mapping[str, str], names: Collection[str]) -> Callable[[str], str]:
    """The first rule that matches a name, or the layer that holds it, changes it."""
    compiled = []
    for old, new in rules.items():
        pattern = re.compile(rf"{wildcard(old)}(\..*)?", re.DOTALL)
        if new.count("*") >= pattern.groups or not any(map(pattern.fullmatch, names)):
            raise CheckpointError(
                f"--rename {old!r} must match a tensor and have a * for each in {new!r}. The names "
                f"are like {listing(names, 3)}."
            )
        compiled.append((pattern, new.split("*")))

    def rename(name: str) -> str:
        for pattern, pieces in compiled:
            if found := pattern.fullmatch(name):
                *captured, rest = found.groups("")
                fills = [*captured[: len(pieces) - 1], rest]
                return "".join(piece + fill for piece, fill in zip(pieces, fills, strict=True))
        return name

    return rename


def _unclear(names: Sequence[str], what: str) -> CheckpointError:
    return CheckpointError(
        f"{listing(names)} {what}. Pass the target model's fresh weights as --template, or state "
        f"the kind of layer, as in --layer {names[0].rpartition('.')[0] or names[0]!r}=linear "
        "(or embedding, in-out, plain)."
    )


def _inferred(
    checkpoint: Checkpoint, request: Request, earlier: Earlier, findings: Findings
) -> list[Weight]:
    """Return the tensors of a target model that is built of its framework's own layers."""
    framework, source = request.framework, checkpoint.framework
    arrays: dict[str, Any] = {}
    for name, saved in checkpoint.tensors.items():
        array = checkpoint.weights[name]
        arrays |= dict.fromkeys((name, *saved.aliases), hollow(Spec(array.shape, array.dtype.name)))
    weights = read_weights("torch", arrays, {})
    infos = {id(each): checkpoint.tensors.get(each.keys[0]) for each in weights}
    for weight in weights:
        weight.names = list(weight.keys)
        if (info := infos[id(weight)]) and info.layer not in _UNSURE:
            weight.layer = (
                "linear" if info.layer == "in-out" and framework != source else info.layer
            )
            weight.evidence = ""
        if framework == earlier.framework != "paddle" and weight.keys[0] in earlier.in_out:
            weight.layer, weight.evidence = "in-out", "report.json"
    state_layers(weights, request.layers, "--target-layer")

    unclear = []
    for weight in weights:
        name, shape = weight.names[0], weight.array.shape
        if weight.layer == "unstated" and len(shape) == 2 and framework != source:
            named, biased = name.rpartition(".")[2] == "weight", f"{name[:-6]}bias" in arrays
            if "paddle" in (framework, source):
                unclear += [name] if named or shape[0] == shape[1] > 1 else []
            elif framework == "mindspore" and named and not biased:
                unclear.append(name)
        if weight.layer == "linear" and framework == "paddle" and len(shape) == 2:
            shape = shape[::-1]
        elif weight.layer == "conv1d" and len(shape) in (3, 4):
            shape = (*shape[:2], *[1] * (framework == "mindspore"), shape[-1])
        if len(shape) == 2 and (info := infos[id(weight)]) and {info.layer, weight.layer} == LINEAR:
            shape = shape[::-1]
        weight.array = hollow(Spec(shape, weight.spec.dtype))
        spelling = SPELLINGS[framework].get(weight.layer, {})
        leaves = [(each, each.rpartition(".")[2]) for each in weight.names]
        weight.keys = [each.removesuffix(leaf) + spelling.get(leaf, leaf) for each, leaf in leaves]
        # A guess at Paddle's numbering could hand state to another parameter of the same shape.
        weight.generated = weight.keys[0]
    if unclear:
        raise _unclear(
            unclear, "may be a Linear's matrix or an embedding, and the files do not tell"
        )
    if framework != source:
        findings.assumed.append(
            "The target model has the same names, and its framework's own layers."
        )
    keeps_counters = framework == "torch"
    return [x for x in weights if keeps_counters or not x.names[0].endswith(BATCH_COUNTER)]


def _orientation(layer: Layer, framework: str) -> str | None:
    if layer in LINEAR:
        return "in-out" if layer == "in-out" or framework == "paddle" else "out-in"
    return None if layer in _UNSURE else "as it is"


def _orient(checkpoint: Checkpoint, placed: Sequence[Placed], request: Request) -> None:
    """Shapes settle a non-square matrix. They also show whether conventions settle a square one."""
    framework, squares = request.framework, []
    usual = "in-out" if framework == "paddle" else "out-in"
    irregular = any(each.target.layer == "in-out" and framework != "paddle" for each in placed)
    for each in placed:
        saved, shape = checkpoint.weights[each.name or ""], each.target.array.shape
        ours = _orientation(checkpoint.tensors[each.name or ""].layer, "torch")
        theirs = _orientation(each.target.layer, framework)
        if saved.shape == shape and not (saved.ndim == 2 and shape[0] == shape[1] > 1):
            each.evidence = "its shape" if saved.ndim == 2 else ""
        elif saved.ndim == 2 and saved.shape == shape[::-1] != shape:
            each.transposed, each.evidence = True, "its shape"
        elif saved.shape == shape:
            squares.append((each, ours, theirs))
            continue
        elif each.target.layer != "embedding" and same_kernel(saved.shape, shape):
            continue
        else:
            raise CheckpointError(
                f"{each.target.keys[0]!r} must have shape {shape}, but the checkpoint's has "
                f"{saved.shape}. Use the same model as --template, or pair the tensors with "
                "--rename."
            )
        if (
            saved.ndim == 2
            and shape[0] != shape[1]
            and {ours, theirs} & {"in-out", "out-in"}
            and "as it is" not in (ours, theirs)
        ):
            irregular |= each.transposed != ((ours or "out-in") != (theirs or usual))

    without_paddle = "paddle" not in (framework, checkpoint.framework)
    none_turned = not any(each.transposed for each in placed)
    unclear = []
    for each, ours, theirs in squares:
        layers = checkpoint.tensors[each.name or ""].layer, each.target.layer
        each.evidence = each.target.evidence or "the kind of layer"
        if "as it is" in (ours, theirs):
            unclear += [each] if LINEAR.intersection(layers) and "plain" not in layers else []
        elif ours and theirs:
            each.transposed = ours != theirs
        elif framework == checkpoint.framework == "paddle":
            each.transposed, each.evidence = ours == "out-in", "the same framework"
        elif without_paddle and none_turned and "in-out" not in layers[: not irregular]:
            each.evidence = "no other matrix is transposed"
        elif theirs and layers[0] == "unstated" and not irregular:
            each.transposed = theirs != "out-in"
        elif ours and framework != "paddle" and not irregular:
            each.transposed = ours != usual
        else:
            unclear.append(each)
    if unclear:
        names = [each.name or "" for each in unclear]
        layer = names[0].rpartition(".")[0] or names[0]
        raise CheckpointError(
            f"{listing(names)} is square, and the files do not show which way round both models "
            "store it. State the kind of layer (linear, in-out, embedding or plain), as in "
            f"--layer {layer!r}=linear for the source and --target-layer {layer!r}=linear for the "
            "target."
        )


def _wanted_projections(
    checkpoint: Checkpoint, framework: str, packed: Collection[str]
) -> Collection[str]:
    """Paddle's attention layer keeps its projections apart, and the others' pack them."""
    if framework != "paddle":
        return packed
    prefixes = [
        x.removesuffix("out_proj.weight")
        for x in checkpoint.weights
        if x.endswith("out_proj.weight")
    ]
    return {
        f"{each}{x}_proj.{part}" for each in prefixes for x in "qkv" for part in ("weight", "bias")
    }


def _skipping(
    checkpoint: Checkpoint, keys: Mapping[str, str], request: Request, findings: Findings
) -> tuple[Checkpoint, set[Weight]]:
    """Return the checkpoint without what --skip names, and the template's tensors that it names."""
    if not request.skip:
        return checkpoint, set()
    known = spellings(request.template or ())
    for name, info in checkpoint.tensors.items():
        known[name] = (*known.get(name, ()), name, keys.get(name, name), *info.aliases)
    chosen = set(select(request.skip, known, "--skip"))
    if trained := [x for group in checkpoint.groups for x in group.parameters if x in chosen]:
        raise CheckpointError(
            f"--skip matches {listing(trained)}, which the optimizer trains. Narrow the pattern."
        )
    kept = [each for each in request.template or () if each.names[0] in chosen]
    if lost := [name for name in checkpoint.tensors if name in chosen]:
        findings.dropped.append(f"{listing(lost)}, as asked.")
    if kept:
        findings.synthesized.append(
            f"{listing(each.keys[0] for each in kept)} has the template's values, as asked."
        )
    weights = {name: x for name, x in checkpoint.weights.items() if name not in chosen}
    tensors = {name: x for name, x in checkpoint.tensors.items() if name not in chosen}
    return replace(checkpoint, weights=weights, tensors=tensors), set(kept)


def place(
    checkpoint: Checkpoint,
    keys: Mapping[str, str],
    earlier: Earlier,
    request: Request,
    findings: Findings,
) -> tuple[Checkpoint, list[Placed]]:
    """Return the checkpoint cut to fit the target, and each of the target's tensors.

    `keys` has the source's own spelling of each name.
    """
    checkpoint, skipped = _skipping(checkpoint, keys, request, findings)
    template = request.template
    names = [x for name, info in checkpoint.tensors.items() for x in (name, *info.aliases)]
    wanted = {name for each in template or () for name in each.names}
    by_pattern = _renamer(request.rename, names)

    def rename(name: str) -> str:
        # What looked like a norm's `gamma` may be a model's own, and called so in the target too.
        own = by_pattern(keys.get(name, name))
        return own if by_pattern(name) not in wanted and own in wanted else by_pattern(name)

    original = {rename(name): name for name in checkpoint.tensors}
    checkpoint = renamed(checkpoint, rename)
    present = set(map(rename, names))
    for weight in template or ():
        if present.isdisjoint(weight.names) and weight.keys[0] in present:
            weight.names = list(weight.keys)

    def apply(recuts: Sequence[Recut]) -> Checkpoint:
        changed, inexact = recut(checkpoint, recuts, request.classes, _join, request.approximate)
        findings.inexact += inexact
        return changed

    projections = (
        wanted if template else _wanted_projections(checkpoint, request.framework, earlier.packed)
    )
    recuts = attention_recuts(checkpoint, projections)
    checkpoint = apply(recuts)
    cuts = {name: (each, at) for each in recuts for at, name in enumerate(each.results)}

    weights = template or _inferred(checkpoint, request, earlier, findings)
    model = [
        ModelTensor(tuple(x.names), x, x.spec, "parameter", x.layer)
        for x in weights
        if x not in skipped
    ]
    matches, counters = pair(
        checkpoint, model, "--rename OLD=NEW. --skip PATTERN passes over untrained ones"
    )
    found = {id(target.tensor): name for target, name in matches}
    placed = [Placed(each, found.get(id(each))) for each in weights]
    for weight in weights:
        if weight.names[0].endswith(BATCH_COUNTER) and not (
            id(weight) in found or weight in skipped
        ):
            weight.array = hollow(weight.spec)
    if lost := [name for name in counters if name in checkpoint.tensors]:
        findings.dropped.append(
            f"BatchNorm's batch counts, which only torch keeps: {listing(lost)}."
        )
    if made := [name for name in counters if name not in checkpoint.tensors]:
        findings.synthesized.append(f"BatchNorm's batch counts are 0: {listing(made)}.")

    moved = [each for each in placed if each.name]
    _orient(checkpoint, moved, request)
    reshapes = []
    for each in moved:
        name, shape = each.name or "", each.target.array.shape
        check_digits(each.target.keys[0], checkpoint.weights[name], each.target.spec.dtype)
        change, at = cuts.get(name, (Recut((name,), (name,)), 0))
        each.sources, each.part = (
            tuple(original[x] for x in change.sources),
            (at, len(change.results)),
        )
        if len(shape) != checkpoint.weights[name].ndim:
            reshapes.append(Recut((name,), (name,), shape))
        elif each.transposed and request.framework != "paddle":
            # Only Paddle's optimizer can be told to look at a matrix the other way round.
            reshapes.append(Recut((name,), (name,), transpose=True))
    return apply(reshapes), placed
