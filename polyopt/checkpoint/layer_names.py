"""A model's tensors as layers: the words of their names, and those that have no namesake."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.weights import BATCH_COUNTER, LINEAR, Weight
from polyopt.model.arrays import Shape

QKV, GATE_UP = ("q", "k", "v"), ("gate", "up")
# A layer that has one word of such a set is not the layer that has another.
_OPPOSITES = [
    {*QKV, "qkv", "out"},
    {*GATE_UP, "gateup", "down"},
    {"word", "position", "type"},
    {"encoder", "decoder"},
    {"selfattn", "cross"},
    {"attn", "mlp"},
]
_PHRASES = {
    r"query_key_value|c_attn|w_pack|in_proj|wqkv": "qkv",
    r"gate_up|up_gate": "gateup",
    r"(post|after)_?att(n|ention)?": "postattn",
    r"self_?att(n|ention)?": "selfattn_attn",
    r"(cross|x)_?att(n|ention)": "cross_attn",
    r"token_type|segment": "type",
    r"embed_tokens|tok(en)?_embeddings?|wte": "word_embedding",
    r"wpe": "position_embedding",
    r"down_sample": "downsample",
    r"layer_?norm|rms_?norm|batch_?norm": "norm",
    r"lm_head|output_layer": "head",
    r"ln_f|norm_f": "final_norm",
    # Only in a layer of this name do all libraries number the three matrices alike.
    r"feed_forward_w1": "mlp_gate",
    r"feed_forward_w2": "mlp_down",
    r"feed_forward_w3": "mlp_up",
    r"feed_forward": "mlp",
}
_SYNONYMS = {
    "q": "query queries wq",
    "k": "key keys wk",
    "v": "value values wv",
    "out": "o wo output",
    "gate": "gating",
    "attn": "attention att mha",
    "mlp": "ffn ff",
    "norm": "ln bn normalization",
    "conv": "convolution",
    "embedding": "embeddings embed emb",
    "position": "positions positional pos",
    "word": "words token tok",
    "encoder": "enc",
    "decoder": "dec",
    "head": "classifier",
    "downsample": "shortcut",
    "": "proj linear dense fc layer layers block blocks self model weight bias to w c",
}
_MEANINGS = {word: meant for meant, words in _SYNONYMS.items() for word in words.split()}


@functools.lru_cache(maxsize=2**16)
def words_of(name: str) -> frozenset[str]:
    text = "_".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])[0-9]*", name)).lower()
    for phrase, meant in _PHRASES.items():
        text = re.sub(rf"(?<![a-z])({phrase})(?![a-z])", meant, text)
    return frozenset(_MEANINGS.get(word, word) for word in re.findall("[a-z]+", text)) - {""}


def contradict(one: frozenset[str], other: frozenset[str]) -> bool:
    return any(one & each and other & each and not one & other & each for each in _OPPOSITES)


def split_name(name: str) -> tuple[str, str]:
    """Return a tensor's layer, and its name in it. A tensor of no known kind is a layer itself."""
    if adapter := re.fullmatch(r"(.*)\.(lora_[AB])(\.\w+)?\.weight", name):
        return f"{adapter[1]}_lora", adapter[2]
    if packed := re.fullmatch(r"(.*in_proj)_(weight|bias)", name):
        return packed[1], packed[2]
    layer, _, leaf = name.rpartition(".")
    return (layer, leaf) if leaf in _LEAVES else (name, "weight")


_LEAVES = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}


class Tensor(NamedTuple):
    """A Linear's `shape` is (out, in), however it is stored."""

    names: Sequence[str]
    shape: Shape
    layer: Layer
    optional: bool = False


def _as_out_in(shape: Shape, is_in_out: bool) -> Shape:
    return shape[::-1] if is_in_out else shape


def tensors_in(checkpoint: Checkpoint) -> list[Tensor]:
    tensors = []
    for name, info in checkpoint.tensors.items():
        shape = _as_out_in(checkpoint.weights[name].shape, info.layer == "in-out")
        tensors.append(Tensor((name, *info.aliases), shape, info.layer))
    return tensors


def tensors_of_model(model: Iterable[Weight]) -> list[Tensor]:
    tensors = []
    for weight in model:
        shape = _as_out_in(weight.array.shape, weight.transposed or weight.layer == "in-out")
        tensors.append(Tensor(weight.names, shape, weight.layer, weight.optional))
    return tensors


def layers_of(tensors: Iterable[Tensor]) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for each in tensors:
        layer, leaf = split_name(each.names[0])
        if leaf in layers[layer]:  # as with two adapters on one layer
            layer = each.names[0]
        if leaf != BATCH_COUNTER:
            layers[layer][leaf] = each
    return {name: each for name, each in layers.items() if each}


def alike(one: Tensor, other: Tensor) -> bool:
    layers, shapes = {one.layer, other.layer}, (one.shape, other.shape)
    if layers & LINEAR and layers & {"embedding", "norm"}:
        return False
    if len(one.shape) == 2 and not (layers <= LINEAR or "embedding" in layers):
        return sorted(one.shape) == sorted(other.shape)
    short, long = sorted(shapes, key=len)
    return short == long or (len(short) == 3 and long == (*short[:2], 1, short[2]))


def fits(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    """Whether two layers have the same tensors, by their shapes and kinds."""
    return one.keys() == other.keys() and all(alike(one[leaf], other[leaf]) for leaf in one)


def _family(tensor: Tensor) -> str:
    return re.sub(r"\d+", "#", split_name(tensor.names[0])[0])


def _renumbered(own: Sequence[Tensor], lone: Sequence[Tensor], rest: Sequence[Tensor]) -> set[str]:
    """Return the numbered families of one side that the other side may number differently.

    Such a family has a `lone` member, and a member that fits one of the other side's `rest`.
    """
    families = {_family(x) for x in lone if not x.optional}
    kinds = {(x.shape, x.layer): x for x in rest if not x.optional}.values()
    members = [x for x in own if "#" in _family(x) and _family(x) in families]
    return {_family(x) for x in members if any(alike(x, each) for each in kinds)}


def unmatched(
    ours: Sequence[Tensor], theirs: Sequence[Tensor]
) -> tuple[dict[str, dict[str, Tensor]], ...]:
    """Return each side's layers that have no namesake on the other, or have one by chance.

    That is how `fc1` and `fc2` of `fc1, fc2, fc3` have theirs in `fc0, fc1, fc2`.
    """
    lone = []
    for own, other in ((ours, theirs), (theirs, ours)):
        known = {name for each in other for name in each.names}
        found = [x for x in own if known.isdisjoint(x.names)]
        lone.append([x for x in found if not x.names[0].endswith(BATCH_COUNTER)])
    shifted = _renumbered(ours, lone[0], lone[1]) | _renumbered(theirs, lone[1], lone[0])
    if all(lone):  # A namesake of another size shows a shift too.
        sizes = {x.names[0]: math.prod(x.shape) for x in theirs}
        misfits = (x for x in ours if sizes.get(x.names[0]) not in (None, math.prod(x.shape)))
        shifted |= {family for family in map(_family, misfits) if "#" in family}
    names = [{x.names[0] for x in each} for each in lone]
    return tuple(
        layers_of(x for x in own if x.names[0] in chosen or _family(x) in shifted)
        for own, chosen in zip((ours, theirs), names, strict=True)
    )
