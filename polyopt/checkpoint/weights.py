"""A model's tensors, how each framework's layers name and store them, and what a file tells."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast, get_args

from polyopt.checkpoint.info import Fusion, Layer, Role
from polyopt.checkpoint.parametrizations import magnitudes, weight_names
from polyopt.checkpoint.patterns import select
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import hollow
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Shape, Spec, dtype_name
from polyopt.rule import Array

STATISTICS = ("running_mean", "running_var")
BATCH_COUNTER = "num_batches_tracked"
LINEAR = frozenset({"linear", "in-out"})
NORMS = ("norm", "instance-norm")
UNSURE = ("unknown", "unstated")
STATABLE_LAYERS = tuple(each for each in get_args(Layer) if each not in UNSURE)
STATED = "transposed="  # the evidence for a layout that the caller gave for a live model
GENERATED = "its generated name"  # how the evidence of such a name begins


@dataclass(frozen=True, kw_only=True)
class Naming:
    """Where a framework's layers differ from the checkpoint's names and layouts."""

    framework: str = ""
    # For a kind of layer: the checkpoint's name of a tensor -> the framework's.
    spellings: Mapping[Layer, Mapping[str, str]] = field(default_factory=dict)
    # The layers inside its Transformer layers: the checkpoint's name -> the framework's.
    transformer_parts: Mapping[str, str] = field(default_factory=dict)
    wrappers: Collection[str] = ()  # segments of a key that are no layer of the user's
    # Given all keys, it names the tensors that a layer lists twice, by the key that is reliable.
    listed_twice: Callable[[Collection[str]], Mapping[str, str]] = lambda keys: {}
    generated: Mapping[str, Layer] = field(default_factory=dict)  # what such names' patterns tell
    in_out: bool = False  # A Linear stores (in, out), and our optimizer can see it transposed.
    flat_conv1d: bool = False  # A Conv1d's kernel is (out, in, 1, length).
    flat_scales: bool = False  # A LayerNorm's tensors and weight_norm's magnitude have one axis.
    bilinear_row: bool = False  # A Bilinear's bias is (1, out).
    always_affine: bool = False  # A norm with `affine=False` has untrained ones and zeros.
    # Code for the layers of `model`, and the attribute that tells if one gives sparse gradients.
    sparse_flag: tuple[str, str] | None = None
    splits_attention: bool = False  # Queries, keys and values have a Linear each.
    counts_batches: bool = False  # A BatchNorm keeps `BATCH_COUNTER`.

    def neutral(self, layer: Layer) -> dict[str, str]:
        """Return the checkpoint's word for each that such a layer spells its own way."""
        return {theirs: ours for ours, theirs in self.spellings.get(layer, {}).items()}


@dataclass(eq=False)
class Weight:
    """One tensor of a model. It has several keys if it is tied; `names` are the checkpoint's."""

    keys: list[str]
    names: list[str]
    array: NumpyArray  # of a live tensor, only the shape and the type
    layer: Layer = "unstated"
    transposed: bool = False  # a Linear's matrix that is stored as (in, out), and seen transposed
    evidence: str = ""
    generated: str | None = None  # the framework's own name for it, if that keys its state
    role: Role | None = None  # Only a live model knows it.
    tensor: Array = None
    fusion: Fusion | None = None
    average: NumpyArray | None = None  # its running average, laid out as it is
    optional: bool = False  # A target has it only if the checkpoint does.
    # For a live tensor that is stored flat: the shape that it has beside its layer's others.
    full_shape: Shape | None = None
    sparse: bool | None = None  # whether its gradients are, if its live layer tells

    @classmethod
    def live(
        cls,
        name: str,
        tensor: Array,
        spec: Spec,
        role: Role,
        layer: Layer,
        transposed: bool = False,
    ) -> "Weight":
        return cls([name], [name], hollow(spec), layer, transposed, role=role, tensor=tensor)

    @property
    def spec(self) -> Spec:
        return Spec(self.array.shape, dtype_name(self.array.dtype))

    @property
    def may_train(self) -> bool:
        if self.spec.dtype not in FLOAT_SIZES or self.role == "buffer":
            return False
        leaf = self.names[0].rpartition(".")[2]
        return bool(self.role) or leaf not in (*STATISTICS, BATCH_COUNTER)

    def set_layer(self, naming: Naming, layer: Layer, evidence: str) -> None:
        self.transposed = naming.in_out and layer in LINEAR and self.array.ndim == 2
        self.layer, self.evidence = "linear" if self.transposed else layer, evidence


def unwrapped(keys: Iterable[str], wrappers: Collection[str]) -> dict[str, str]:
    """Return each key without the segments that compilers and parallel wrappers add."""
    paths = {key: [part for part in key.split(".") if part not in wrappers] for key in keys}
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


def merge_tied(weights: Iterable[Weight]) -> list[Weight]:
    """Return each live tensor once, with all its names."""
    merged: dict[int, Weight] = {}
    for each in weights:
        if (first := merged.setdefault(id(each.tensor), each)) is not each:
            first.keys, first.names = first.keys + each.keys, first.names + each.names
            first.sparse = first.sparse and bool(each.sparse)  # With a dense one, the sum is dense.
    return list(merged.values())


def state_layers(
    naming: Naming, weights: Sequence[Weight], stated: Mapping[str, str], option: str
) -> None:
    """Apply the user's word, which overrides the file's evidence."""
    by_name = {weight.names[0]: weight for weight in weights}
    scales = magnitudes(by_name)
    for pattern, layer in stated.items():
        if layer not in STATABLE_LAYERS:
            raise CheckpointError(
                f"{option} takes one of {listing(STATABLE_LAYERS, 12)} as the kind, not {layer!r}."
            )
        for weight in (by_name[name] for name in select(pattern, spellings(weights), option)):
            is_matrix = weight.array.ndim == 2 and weight.names[0] not in scales
            if is_matrix or layer not in (*LINEAR, "embedding"):
                weight.set_layer(naming, cast(Layer, layer), option)


def state_layouts(weights: Iterable[Weight], transposed: Mapping[str, bool] | None) -> None:
    """Apply the caller's word on which of a live model's matrices are stored as (in, out)."""
    matrices = {name: each for each in weights if each.array.ndim == 2 for name in each.names}
    for name, in_out in (transposed or {}).items():
        if (weight := matrices.get(name)) is None:
            raise CheckpointError(
                f"`transposed` must name matrices of the model, but {name!r} is not one."
            )
        weight.layer, weight.transposed, weight.evidence = "linear", in_out, STATED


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
    known, plain = known or {}, unwrapped(arrays, naming.wrappers)
    twice = naming.listed_twice(set(plain.values()))
    merged: dict[object, Weight] = {}
    for key in sorted(arrays, key=lambda key: plain[key] in twice):
        array = arrays[key]
        identity = generated.get(key, id(array)) if array.size else key
        weight = merged.setdefault(identity, Weight([], [], array, generated=generated.get(key)))
        if weight.array.shape != array.shape:
            raise CheckpointError(
                f"{weight.keys[0]!r} and {key!r} have the same generated name, {identity!r}, but "
                "different shapes. Give each parameter its own name, and save the run again."
            )
        weight.keys.append(key)
    weights = list(merged.values())
    for weight in weights:
        reliable = [twice[plain[key]] for key in weight.keys if plain[key] in twice]
        weight.names = reliable or [known.get(key, plain[key]) for key in weight.keys]
    _respell(naming, weights, known)
    counts = Counter(name for each in weights for name in each.names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise CheckpointError(
            f"Several tensors stand for {listing(repeated)}. Save one model to a file."
        )
    shapes = {name: weight.array.shape for weight in weights for name in weight.names}
    # Such a Conv1d has the shape of a Conv2d that is one row high.
    kernels = [shape for shape in shapes.values() if len(shape) == 4 and naming.flat_conv1d]
    flat = all(each[2] == 1 for each in kernels) and any(each[3] > 1 for each in kernels)
    if any(_belies_its_name(naming, each, shapes) for each in weights if each.generated):
        # Some Linears store (out, in) under the same generated names, which then prove nothing.
        sure = {pattern: x for pattern, x in naming.generated.items() if x != "linear"}
        naming = replace(naming, generated=sure)
    stand_ins, scales = weight_names(shapes), magnitudes(shapes)
    for weight in (x for x in weights if x.layer == "unstated" and x.names[0] not in scales):
        name = stand_ins.get(weight.names[0], weight.names[0])
        if found := _layer_of(naming, weight, name, shapes, flat):
            weight.set_layer(naming, *found)
    return weights


def _belies_its_name(naming: Naming, weight: Weight, shapes: Mapping[str, Shape]) -> bool:
    """Whether a matrix has a Linear's generated name, and by its bias is stored as (out, in)."""
    shape, bias = weight.array.shape, shapes.get(weight.names[0].removesuffix("weight") + "bias")
    if not (len(shape) == 2 and shape[:1] == bias != shape[1:]):
        return False
    patterns = [pattern for pattern, layer in naming.generated.items() if layer == "linear"]
    return any(re.fullmatch(each, weight.generated or "") for each in patterns)


def _respell(naming: Naming, weights: list[Weight], known: Collection[str]) -> None:
    shapes = {name: weight.array.shape for weight in weights for name in weight.names}
    kinds = reversed(list(naming.spellings))  # A name that two kinds use stands for the first.
    leaves = {x: (kind, y) for kind in kinds for x, y in naming.neutral(kind).items()}
    for weight in (each for each in weights if each.keys[0] not in known):
        for at, name in enumerate(weight.names):
            leaf = name.rpartition(".")[2]
            prefix = name.removesuffix(leaf)
            if leaf not in leaves or prefix + leaves[leaf][1] in shapes:
                continue
            layer, ours = leaves[leaf]
            partnered = leaf not in _PARTNERS or prefix + _PARTNERS[leaf] in shapes
            ndim, is_matrix = weight.array.ndim, layer in ("embedding", "linear")
            # A LayerNorm over several axes has both tensors in that shape.
            both = {shapes.get(prefix + each) for each in (leaf, _PARTNERS.get(leaf, ""))}
            if partnered and (ndim == 2 if is_matrix else ndim == 1 or (ndim and len(both) == 1)):
                weight.names[at] = prefix + ours
                weight.set_layer(naming, layer, f"its name {leaf}")


def _layer_of(
    naming: Naming, weight: Weight, name: str, shapes: Mapping[str, Shape], flat: bool
) -> tuple[Layer, str] | None:
    """Return the kind of layer that a tensor's name and neighbours show, and that evidence."""
    shape = weight.array.shape
    leaf = name.rpartition(".")[2]
    prefix = name.removesuffix(leaf)
    bias, packed = shapes.get(prefix + "bias"), prefix.removesuffix("out_proj.")
    beside_packed = packed != prefix and any(
        packed + x + "_proj_weight" in shapes for x in ("in", "q")
    )
    if len(shape) == 2 and (beside_packed or re.fullmatch("(in|q|k|v)_proj_weight", leaf)):
        return "unknown" if naming.in_out else "linear", "an attention layer's name"
    for pattern, layer in naming.generated.items():
        if re.fullmatch(pattern, weight.generated or "") and (layer != "linear" or len(shape) == 2):
            return layer, f"{GENERATED} {weight.generated}"
    if _RECURRENT.fullmatch(leaf):
        return "plain", "a recurrent layer's name"
    if leaf in STATISTICS:
        return "norm", "its name"
    if leaf in ("weight", "bias") and bias and bias == shapes.get(prefix + "weight"):
        return "norm", "a weight and a bias of one shape"
    if leaf != "weight":
        return None
    if len(shape) == 2 and shape[0] != shape[1] and bias in (shape[:1], shape[1:]):
        other: Layer = "plain" if naming.in_out else "in-out"
        return "linear" if (bias == shape[1:]) == naming.in_out else other, "the length of its bias"
    return ("conv1d", "its shape") if len(shape) == 3 or (len(shape) == 4 and flat) else None
