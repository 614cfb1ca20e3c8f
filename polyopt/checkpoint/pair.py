"""Pair layers whose names differ, by structure, shape, words and order, or refuse."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.weights import BATCH_COUNTER, LINEAR, Weight
from polyopt.errors import CheckpointError, listing
from polyopt.model.arrays import Shape

QKV, GATE_UP = ("q", "k", "v"), ("gate", "up")
# A layer that has one word of such a set is not the layer that has another.
_OPPOSITES = [
    {*QKV, "qkv", "out"},
    {*GATE_UP, "gateup", "down"},
    {"word", "position", "type"},
    {"encoder", "decoder"},
    {"selfattn", "cross"},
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
    r"layer_?norm|rms_?norm|batch_?norm": "norm",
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
    "norm": "ln bn",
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
    layer, _, leaf = name.rpartition(".")
    return (layer, leaf) if leaf in _LEAVES else (name, "weight")


_LEAVES = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}


_INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.])")
_MOST_LAYERS = 1000  # that are compared one with another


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


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", name)))


@dataclass(eq=False)
class _Series:
    """One layer in each of the blocks that repeat it. `name` has * for a block's number."""

    name: str
    layers: dict[str, dict[str, Tensor]]

    @cached_property
    def by_index(self) -> dict[tuple[int, ...], dict[str, Tensor]]:
        found = {tuple(map(int, _INDEX.findall(k))): x for k, x in self.layers.items()}
        return dict(sorted(found.items()))

    @cached_property
    def words(self) -> frozenset[str]:
        return words_of(self.name) | {f"in {self.name.count('*')} blocks"}

    @cached_property
    def first(self) -> Tensor:
        leaves = next(iter(self.layers.values()))
        return leaves.get("weight") or next(iter(leaves.values()))

    def partners(self, other: "_Series") -> list[tuple[dict[str, Tensor], dict[str, Tensor]]]:
        """Return each block's layer here and in the target's series, if all of them fit."""
        ours, theirs = self.by_index, other.by_index
        if other.first.optional:
            theirs = {index: theirs[index] for index in ours if index in theirs}
        if len(ours) != len(theirs) or contradict(self.words, other.words):
            return []
        pairs = list(zip(ours.values(), theirs.values(), strict=True))
        fit = all(x.keys() == y.keys() and all(_alike(x[k], y[k]) for k in x) for x, y in pairs)
        return pairs if fit else []


def _alike(one: Tensor, other: Tensor) -> bool:
    layers, shapes = {one.layer, other.layer}, (one.shape, other.shape)
    if layers & LINEAR and layers & {"embedding", "norm"}:
        return False
    if len(one.shape) == 2 and not (layers <= LINEAR or "embedding" in layers):
        return sorted(one.shape) == sorted(other.shape)
    short, long = sorted(shapes, key=len)
    return short == long or (len(short) == 3 and long == (*short[:2], 1, short[2]))


def _series(layers: dict[str, dict[str, Tensor]]) -> list[_Series]:
    found: dict[object, _Series] = {}
    for name, leaves in layers.items():
        pattern = _INDEX.sub("*", name)
        kind = frozenset((leaf, len(each.shape)) for leaf, each in leaves.items())
        found.setdefault((pattern, kind), _Series(pattern, {})).layers[name] = leaves
    return list(found.values())


def _rank(each: _Series) -> tuple[tuple[int, ...], bool]:
    """Siblings are numbered in order. Of a block's norms, the attention's comes first."""
    return _numbers(each.name), not each.words & {"attn", "input"}


def _side_by_side(alike: Sequence[_Series]) -> bool:
    """Whether two matrices lie in one attention layer or MLP, however deep each is wrapped."""
    (rows, columns), owners = alike[0].first.shape, []
    kinds = {"attn"} if rows == columns else {"attn", "mlp"}
    for each in alike:
        path = each.name.split(".")[:-1]
        ends = [at for at, part in enumerate(path, 1) if words_of(part) & kinds]
        owners += [tuple(path[: ends[-1]])] if ends else []
    return len(set(owners)) < len(owners)


def _in_sequence(alike: Sequence[_Series], ordered: bool) -> list[_Series] | None:
    """Return layers of one shape as the data passes through them, where that shows."""
    shape, siblings = alike[0].first.shape, defaultdict(list)
    for each in alike:
        siblings[each.name.rpartition(".")[0]].append(each)
    for family in siblings.values():
        # Matrices that are not square cannot follow one another, nor do an attention layer's.
        parallel = len(shape) == 2 and (shape[0] != shape[1] or family[0].words & {"attn", *QKV})
        ranks = {_rank(x) if len(shape) == 1 else _rank(x)[0] for x in family}
        if len(family) > 1 and (parallel or len(ranks) < len(family)):
            return None
    stems = {re.sub(r"\d+", "", each.name) for each in alike}
    words = frozenset[str]().union(*(each.words for each in alike))
    branches = len(stems) > 1 and (words.intersection(QKV) or words.issuperset(GATE_UP))
    if len(shape) == 2 and (branches or _side_by_side(alike)):
        return None
    pair_of_norms = len(shape) == 1 and len({x[1] for x in map(_rank, alike)}) == len(alike)
    if len(stems) == 1 or len(siblings) == 1:
        return sorted(alike, key=_rank)
    if pair_of_norms and all("*" in each.name for each in alike):
        return sorted(alike, key=lambda each: _rank(each)[1])
    return [x for each in siblings.values() for x in sorted(each, key=_rank)] if ordered else None


class _Search:
    """Takes the pairs that nothing else could be, one kind of evidence after another."""

    def __init__(self, ours: list[_Series], theirs: list[_Series], ordered: tuple[bool, bool]):
        self.choices = {x: [y for y in theirs if x.partners(y)] for x in ours}
        self._ordered = ordered

    def _suitors(self) -> dict[_Series, list[_Series]]:
        suitors = defaultdict(list)
        for one, choices in self.choices.items():
            for other in choices:
                suitors[other].append(one)
        return suitors

    def _alone(self) -> Iterator[tuple[_Series, _Series, str]]:
        suitors = self._suitors()
        for one, choices in self.choices.items():
            if len(choices) == 1 and len(suitors[choices[0]]) == 1:
                yield one, choices[0], "nothing else fits"

    def _by_words(self) -> Iterator[tuple[_Series, _Series, str]]:
        def closest(one: _Series, others: Sequence[_Series]) -> _Series | None:
            shared = [len(one.words & each.words) for each in others]
            return others[shared.index(max(shared))] if shared.count(max(shared)) == 1 else None

        best = {other: closest(other, each) for other, each in self._suitors().items()}
        for one, choices in self.choices.items():
            if choices and (other := closest(one, choices)) and best[other] is one:
                yield one, other, "the words of the names"

    def _by_order(self) -> Iterator[tuple[_Series, _Series, str]]:
        suitors = self._suitors()
        for choices in dict.fromkeys(map(tuple, filter(None, self.choices.values()))):
            ours = suitors[choices[0]]
            closed = all(suitors[x] == ours for x in choices) and len(ours) == len(choices)
            if closed and all(self.choices[x] == list(choices) for x in ours):
                one, other = map(_in_sequence, (ours, choices), self._ordered)
                yield from zip(one or (), other or (), itertools.repeat("their order"))

    def pairs(self) -> Iterator[tuple[_Series, _Series, str]]:
        while found := [*self._alone()] or [*self._by_words()] or [*self._by_order()]:
            yield from found
            ours, theirs, _ = map(set, zip(*found, strict=True))
            self.choices = {
                one: [each for each in choices if each not in theirs]
                for one, choices in self.choices.items()
                if one not in ours
            }


def _is_ordered(tensors: Sequence[Tensor]) -> bool:
    """safetensors sorts names, within each type. Order that sorting could explain tells nothing."""
    names = [each.names[0] for each in tensors]
    return any(one > other for one, other in itertools.pairwise(names))


def unmatched(
    ours: Sequence[Tensor], theirs: Sequence[Tensor]
) -> tuple[dict[str, dict[str, Tensor]], ...]:
    """Return each side's layers that have no namesake on the other."""
    sides = [(ours, theirs), (theirs, ours)]
    known = [{name for each in other for name in each.names} for _, other in sides]
    lone = [
        {x.names[0] for x in own if names.isdisjoint(x.names)}
        for (own, _), names in zip(sides, known, strict=True)
    ]
    # Where a Sequential numbers its layers differently, equal names are chance.
    shifted = set.intersection(*({_INDEX.sub("*", name) for name in each} for each in lone))
    return tuple(
        layers_of(x for x in own if x.names[0] in names or _INDEX.sub("*", x.names[0]) in shifted)
        for (own, _), names in zip(sides, lone, strict=True)
    )


def paired_names(
    checkpoint: Checkpoint, model: Sequence[Weight], remedy: str, findings: Findings
) -> dict[str, Sequence[str]]:
    """Return the model's names for those of the checkpoint's tensors that it calls otherwise."""
    sides = tensors_in(checkpoint), tensors_of_model(model)
    ours, theirs = unmatched(*sides)
    ordered, names = (_is_ordered(sides[0]), _is_ordered(sides[1])), dict[str, Sequence[str]]()
    for grouping in (_series, lambda layers: [_Series(k, {k: x}) for k, x in layers.items()]):
        candidates = grouping(ours), grouping(theirs)
        if not all(candidates) or max(map(len, candidates)) > _MOST_LAYERS:
            break
        search = _Search(*candidates, ordered)
        for one, other, evidence in search.pairs():
            if one.layers.keys() != other.layers.keys():
                findings.paired.append(f"{one.name} -> {other.name} ({evidence})")
            for own, wanted in one.partners(other):
                names |= {each.names[0]: wanted[leaf].names for leaf, each in own.items()}
                layer, new = (split_name(next(iter(x.values())).names[0])[0] for x in (own, wanted))
                names[f"{layer}.{BATCH_COUNTER}"] = [f"{new}.{BATCH_COUNTER}"]
            ours = {name: x for name, x in ours.items() if name not in one.layers}
            theirs = {name: x for name, x in theirs.items() if name not in other.layers}
        # Block by block, an order could be made up where the blocks as a whole show none.
        if doubts := {one: each for one, each in search.choices.items() if len(each) > 1}:
            one, choices = next(iter(doubts.items()))
            raise CheckpointError(
                f"The checkpoint's {one.name!r} could be the model's "
                f"{listing(each.name for each in choices)}, and neither shape, name nor order "
                f"tells which. Name its partner with {remedy}."
            )
    return {name: each for name, each in names.items() if name in checkpoint.tensors}
