"""What shapes and names prove about which layer is which, and the best guess for the rest.

Order proves nothing, nor does a shifted number, nor that the other layers of a shape are taken.
"""

import itertools
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from polyopt.checkpoint.layer_names import QKV, Tensor, contradict, fits, words_of

Layers = Mapping[str, Mapping[str, Tensor]]
# A block's number is a whole segment of a name, or ends one that is not the last.
INDEX = re.compile(r"(?<![^.])\d{1,9}(?![^.])|(?<!\d)\d{1,9}(?=\.)")
_MOST_SERIES = 1000  # that are compared one with another
_ATTENTION_OUTPUT = re.compile(r"(c_|linear_)?proj(ection)?|dense")
# The words that tell how early in a block a layer runs. The first that a name has counts.
_STAGES = {
    "norm": {"mlp": 3, "postattn": 2, "attn": 1, "before": 0, "input": 0}
    | dict.fromkeys(("after", "final", "out"), 3),
    "matrix": {"intermediate": 0, "up": 0, "out": 1, "down": 1},
}


def indices(name: str) -> tuple[int, ...]:
    return tuple(map(int, INDEX.findall(name)))


def kinds(leaves: Mapping[str, Tensor]) -> frozenset[object]:
    """Return all that decides which layers this one fits."""
    return frozenset((leaf, each.shape, each.layer) for leaf, each in leaves.items())


def _shape(leaves: Mapping[str, Tensor]) -> tuple[int, ...]:
    """Return a layer's shape, whichever way round it is stored."""
    return tuple(sorted((leaves.get("weight") or next(iter(leaves.values()))).shape))


def _numbered(name: str) -> tuple[str, str, int] | None:
    """Return the parent, the stem and the number of a layer such as `mlp.fc2`."""
    parent, _, own = name.rpartition(".")
    found = re.fullmatch(r"(.*?)_?(\d{1,9})", own)
    return (parent, found[1], int(found[2])) if found else None


def _in_block(name: str) -> tuple[str, str]:
    """Return the innermost block that holds a layer, and the layer's name there."""
    end = max((each.end() for each in INDEX.finditer(name)), default=0)
    return name[:end], name[end:]


def _stage(kind: str, name: str) -> int | None:
    words = words_of(_in_block(name)[1])
    return next((stage for word, stage in _STAGES[kind].items() if word in words), None)


def _places(layers: Layers) -> Iterator[tuple[str, str]]:
    """Say which of a block's two norms is the first, and which of its two MLP matrices.

    All libraries mean the same by `norm1`, `layernorm_before` and `input_layernorm`.
    """
    words = {name: words_of(_in_block(name)[1]) for name in layers}
    attending = {_in_block(name)[0] for name in layers if "attn" in words[name]}
    alike: dict[tuple[str, str, tuple[int, ...]], list[str]] = defaultdict(list)
    for name, leaves in layers.items():
        block, shape = _in_block(name)[0], _shape(leaves)
        if len(shape) == 1 and "norm" in words[name] and words[name].isdisjoint(QKV):
            alike[block, "norm", shape].append(name)
        elif len(shape) == 2 and block in attending and "attn" not in words[name]:
            alike[block, "matrix", shape].append(name)
    for (_, kind, _), names in alike.items():
        if len(names) != 2:
            continue
        one, other = map(_numbered, names)
        stages = [_stage(kind, name) for name in names]
        if one and other and one[:2] == other[:2] and {one[2], other[2]} == {1, 2}:
            stages = [one[2], other[2]]
        if None not in stages and stages[0] != stages[1]:
            first, second = (name for _, name in sorted(zip(stages, names, strict=True)))
            yield from ((first, f"first {kind}"), (second, f"second {kind}"))


def _marks(layers: Layers) -> dict[str, frozenset[str]]:
    """Return all that each layer's name says of it, but for the numbers of its blocks."""
    numbers, places = defaultdict(list), dict(_places(layers))
    for name, leaves in layers.items():
        if numbered := _numbered(name):
            numbers[numbered[:2], _shape(leaves)].append(numbered[2])
    found = {}
    for name, leaves in layers.items():
        parent, _, own = name.rpartition(".")
        marks, numbered = set(words_of(name)), _numbered(name)
        # One library says `shortcut.convolution`, and another `downsample.0`.
        if "running_mean" in leaves:
            marks.add("norm")
        elif len(_shape(leaves)) > 2 and all(x.names[0] != name for x in leaves.values()):
            marks.add("conv")
        if name in places:
            marks.add(places[name])
        if not indices(name):
            marks.discard("final")  # Outside the blocks, `norm` means the final one too.
        if _ATTENTION_OUTPUT.fullmatch(own) and "attn" in words_of(parent.rpartition(".")[2]):
            marks.add("out")
        elif numbered and numbered[1]:
            # A number means the same only among the same numbers.
            stem = "_".join(sorted(words_of(own))) or numbered[1]
            among = sorted(numbers[numbered[:2], _shape(leaves)])
            marks.add(f"{stem} {numbered[2]} of {len(among)} from {among[0]} to {among[-1]}")
        elif not (numbered or words_of(own)):
            marks.add(f"called {own}")
        found[name] = frozenset(marks)
    return found


@dataclass(eq=False)
class _Series:
    """Layers that differ only in the numbers of their blocks."""

    marks: frozenset[str]
    rare: frozenset[str]  # the marks without those that most of the model has, such as its prefix
    depth: int
    leaves: Mapping[str, Tensor]  # of one of them
    is_open: bool  # Otherwise each has a namesake, and is only a rival.
    names: list[str] = field(default_factory=list)


def _series(layers: Layers, open_names: Collection[str]) -> list[_Series]:
    marks, found = _marks(layers), dict[object, _Series]()
    counts = Counter(mark for each in marks.values() for mark in each)
    usual = {mark for mark, count in counts.items() if 2 * count > len(layers)}
    for name, leaves in layers.items():
        own, is_open = marks[name], name in open_names
        new = _Series(own, own - usual, len(indices(name)), leaves, is_open)
        found.setdefault((INDEX.sub("*", name), own, kinds(leaves), is_open), new).names.append(
            name
        )
    return list(found.values())


def _closest(one: _Series, others: Sequence[_Series]) -> _Series | None:
    scores = [
        (len(one.marks & x.marks), one.depth == x.depth, -len(one.marks ^ x.marks)) for x in others
    ]
    return others[scores.index(max(scores))] if scores and scores.count(max(scores)) == 1 else None


def _rules_out(one: _Series, other: _Series, rival: _Series) -> bool:
    """Whether the names show that `other` is `one`, and not the `rival` on `one`'s side."""
    shared, also = one.marks & other.marks, rival.marks & other.marks
    if not shared <= also:
        return also <= shared or len(also) < len(shared)
    # The rival has every word that the two share, so they must say nothing that the other does not.
    same = bool(shared) and one.rare | other.rare <= shared and one.depth == other.depth
    return same and (rival.depth != one.depth or bool(rival.rare - one.marks))


def _by_index(one: _Series, other: _Series) -> list[tuple[str, str]]:
    """Pair the layers of two series, if their blocks have the same numbers."""
    if len(one.names) == len(other.names) == 1:
        return [(one.names[0], other.names[0])]
    ours, theirs = ({indices(name): name for name in each.names} for each in (one, other))
    optional = all(each.optional for each in other.leaves.values())
    if ours.keys() == theirs.keys() or (optional and ours.keys() <= theirs.keys()):
        return [(name, theirs[index]) for index, name in ours.items()]
    return []


def _is_sorted(layers: Layers) -> bool:
    """Whether the tensors are in the order of their names, as safetensors leaves them."""
    if any(list(each)[:2] == ["weight", "bias"] for each in layers.values()):
        return False
    tensors = (next(iter(each.values())).names[0] for each in layers.values())
    return all(one < other for one, other in itertools.pairwise(tensors))


def _in_order(layers: Layers) -> dict[str, int]:
    """Return each layer's likely place in the model. Numbered siblings go by their numbers."""
    names = list(layers)
    if _is_sorted(layers):
        names.sort(key=lambda name: re.sub(r"\d+", lambda x: x[0].zfill(9), name))
    places, families = {name: at for at, name in enumerate(names)}, defaultdict(list)
    for name in names:
        if numbered := _numbered(name):
            families[numbered[:2]].append((numbered[2], name))
    for family in families.values():
        slots = [places[name] for _, name in family]
        places |= zip((name for _, name in sorted(family)), slots, strict=True)
    return places


class Candidates:
    """The layers of a checkpoint and of a model, and which of them have equal shapes.

    Those in `open_names` want a partner. The others have theirs by name.
    """

    def __init__(self, sides: Sequence[Layers], open_names: Sequence[Collection[str]]) -> None:
        self._sides, self._places = sides, list(map(_in_order, sides))
        ours, theirs = map(_series, sides, open_names)
        sizes = {math.prod(_shape(each.leaves)) for each in ours if each.is_open}
        ours, theirs = (
            [each for each in side if math.prod(_shape(each.leaves)) in sizes]
            for side in (ours, theirs)
        )
        if max(len(ours), len(theirs)) > _MOST_SERIES:
            ours = []
        self._ours = [each for each in ours if each.is_open]
        self._fitting: dict[_Series, list[_Series]] = defaultdict(list)
        for one, other in itertools.product(ours, theirs):
            if fits(one.leaves, other.leaves):
                self._fitting[one].append(other)
                self._fitting[other].append(one)

    def proven(self) -> Iterator[tuple[str, str, str]]:
        """Yield each pair of layers that nothing else could be, with the evidence."""
        closest = {one: _closest(one, others) for one, others in self._fitting.items()}
        for one in self._ours:
            other = closest.get(one)
            if not (other and other.is_open and closest[other] is one):
                continue
            if contradict(one.marks, other.marks):
                continue
            rivals = [(one, other, x) for x in self._fitting[other] if x is not one]
            rivals += [(other, one, x) for x in self._fitting[one] if x is not other]
            if all(itertools.starmap(_rules_out, rivals)):
                evidence = "the words of the names" if rivals else "their shapes"
                yield from ((*pair, evidence) for pair in _by_index(one, other))

    def guessed(self, partners: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        """Pair in their order the layers that are left, and heed words where they can be."""
        (our_places, their_places), taken = self._places, set(partners.values())
        waiting = {
            other: deque(sorted(set(other.names) - taken, key=their_places.__getitem__))
            for one in self._ours
            for other in self._fitting[one]
            if other.is_open
        }
        left = {name: one for one in self._ours for name in one.names if name not in partners}
        for name in sorted(left, key=our_places.__getitem__):
            ranks = {
                other: (contradict(left[name].marks, other.marks), their_places[waiting[other][0]])
                for other in self._fitting[left[name]]
                if waiting.get(other)
            }
            if ranks:
                yield name, waiting[min(ranks, key=ranks.__getitem__)].popleft()

    def shifted(self, partners: Mapping[str, str], guess: str) -> dict[str, str]:
        """Pair in their order a guess and the numbered namesakes that it jumps over.

        Order does not suggest that the `head` of `fc1, fc2, head` is the `fc` of `fc, fc1, fc2`.
        """
        (ours, theirs), other = self._sides, partners[guess]
        here, there = self._places
        jumped = [
            name
            for name, partner in partners.items()
            if name == partner
            and (here[name] < here[guess]) != (there[name] < there[other])
            and fits(ours[name], theirs[other])
        ]
        families = {re.sub(r"\d+", "#", name) for name in jumped}
        if len(families) != 1 or families & {*jumped} or any(map(_is_sorted, self._sides)):
            return {}
        layers = sorted([guess, *jumped], key=here.__getitem__)
        return dict(zip(layers, sorted([other, *jumped], key=there.__getitem__), strict=True))
