"""Split or join the matrices that hold q, k and v, or gate and up, as the target has them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Fusion
from polyopt.checkpoint.layer_names import (
    GATE_UP,
    QKV,
    Tensor,
    layers_of,
    tensors_in,
    tensors_of_model,
    unmatched,
    words_of,
)
from polyopt.checkpoint.reshape import Reshaping
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError

Layers = Mapping[str, Mapping[str, Tensor]]
# Libraries that use these names put one whole part after another. Under others they disagree.
_CONSECUTIVE = re.compile(r"qkv|to_qkv|c_attn|in_proj|W_pack|.*(gate_up|up_gate).*")


def _leaf(layer: str) -> str:
    return layer.rpartition(".")[2]


def _matrices(layers: Layers) -> Layers:
    return {k: x for k, x in layers.items() if "weight" in x and len(x["weight"].shape) == 2}


def _fused(layers: Layers, known: Mapping[str, Fusion], parts: Sequence[str]) -> list[str]:
    def is_fused(name: str, fusion: Fusion | None) -> bool:
        return (
            len(fusion.sizes) == len(parts) if fusion else "".join(parts) in words_of(_leaf(name))
        )

    return [k for k, x in layers.items() if is_fused(k, known.get(x["weight"].names[0]))]


def _apart(layers: Layers, parts: Sequence[str]) -> list[list[str]]:
    """Return each set of siblings that has every part once."""
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in layers:
        parent = name.rpartition(".")[0]
        for part in (words_of(name) - words_of(parent)).intersection(parts):
            families[parent][part].append(name)
    complete = [x for x in families.values() if all(len(x[part]) == 1 for part in parts)]
    return [[each[part][0] for part in parts] for each in complete]


def _agreed(fusions: set[Fusion | None], name: str) -> Fusion | None:
    if len(fusions) > 1:
        raise CheckpointError(
            f"{name!r} must be split or joined, but the model's blocks differ in the sizes of "
            "those layers. Use a model that stores them as the saved run's did."
        )
    return fusions.pop()


def _unknown_order(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name!r} holds q, k and v in one matrix, and nothing tells in what order. Pass "
        "--qkv-blocks 1 if it has all of q, then k, then v, or the number of key heads if "
        "each of them is followed by the next with its own q, k and v."
    )


class _Fuser:
    def __init__(
        self, checkpoint: Checkpoint, model: Sequence[Weight], blocks: int | None, stated: Findings
    ) -> None:
        self._blocks, self._findings = blocks, stated
        self._sides = tensors_in(checkpoint), tensors_of_model(model)
        self._ours = {name: x.fusion for name, x in checkpoint.tensors.items() if x.fusion}
        self._theirs = {x.names[0]: x.fusion for x in model if x.fusion}

    def _fusion(self, name: str, sizes: tuple[int, ...], known: Fusion | None) -> Fusion:
        stated = self._blocks if len(sizes) == len(QKV) else None
        if known is None and stated is None and not _CONSECUTIVE.fullmatch(_leaf(name)):
            raise _unknown_order(name)
        sentence = f"A layer called {_leaf(name)!r} holds one whole part after another."
        if not (known or stated or sentence in self._findings.assumed):
            self._findings.assumed.append(sentence)
        fusion = Fusion(sizes, known.blocks if known else stated or 1)
        if fusion.blocks < 1 or any(each % fusion.blocks for each in sizes):
            raise CheckpointError(
                f"{name!r} has parts of {sizes} rows, which do not make {fusion.blocks} blocks. "
                "Check --qkv-blocks and the model's configuration."
            )
        return fusion

    def _reordered(
        self, name: str, known: Fusion | None, partner: str, other: Fusion | None
    ) -> Fusion | None:
        """Return the sizes of a fused layer's parts, if its partner has them in another order."""
        if sized := other or known:
            own = known or self._fusion(name, sized.sizes, None)
            return None if own == (other or self._fusion(partner, sized.sizes, None)) else sized
        unclear = [x for x in (name, partner) if not _CONSECUTIVE.fullmatch(_leaf(x))]
        if _leaf(name) == _leaf(partner) or not unclear or self._blocks == 1:
            return None
        if self._blocks is None:
            raise _unknown_order(unclear[0])
        if len(unclear) == 1:
            raise CheckpointError(
                f"{name!r} and {partner!r} hold q, k and v in different orders, and nothing tells "
                "the size of each. Go by way of a model that has them apart."
            )
        return None

    def _changes(
        self, layers: Sequence[Mapping[str, Tensor]], results: Sequence[str], fusion: Fusion
    ) -> Iterator[Reshaping]:
        for leaf in layers[0]:
            sources = tuple(each[leaf].names[0] for each in layers)
            yield Reshaping(sources, tuple(f"{x}.{leaf}" for x in results), fusion=fusion)

    def splits(self, parts: Sequence[str]) -> Iterator[Reshaping]:
        """A fused layer is split if the target's is apart, or fused in another order."""
        ours, theirs = (_matrices(layers_of(each)) for each in self._sides)
        fused, apart = _fused(theirs, self._theirs, parts), _apart(theirs, parts)
        for name in _fused(ours, self._ours, parts):
            matrix = ours[name]["weight"]
            known = self._ours.get(matrix.names[0])
            is_stated = known or (self._blocks and parts == QKV)
            if name in theirs:  # A namesake has the same order, unless both orders are known.
                own = self._theirs.get(theirs[name]["weight"].names[0])
                if not is_stated or own in (known, None):
                    continue
            if fused:
                other = _agreed(
                    {self._theirs.get(theirs[x]["weight"].names[0]) for x in fused}, name
                )
                shape = sorted(matrix.shape)
                alike = [x for x in fused if sorted(theirs[x]["weight"].shape) == shape]
                partner = min(alike, key=lambda x: (x != name, x in ours), default=None)
                sized = self._reordered(name, known, partner, other) if partner else None
            elif apart:
                rows = {tuple(_rows(theirs[x]["weight"], matrix) for x in each) for each in apart}
                sized = _agreed(
                    {Fusion(x) for x in rows if sum(x) == matrix.shape[0]} or {None}, name
                )
            else:
                sized = None
            if sized and sum(sized.sizes) == matrix.shape[0]:
                results = [f"{name.removesuffix(_leaf(name))}{part}_proj" for part in parts]
                yield from self._changes(
                    [ours[name]], results, self._fusion(name, sized.sizes, known)
                )

    def joins(self, parts: Sequence[str]) -> Iterator[Reshaping]:
        ours, theirs = map(_matrices, unmatched(*self._sides))
        fused = _fused(theirs, self._theirs, parts)
        for family in _apart(ours, parts) if fused else ():
            layers = [ours[name] for name in family]
            if all(each.keys() == layers[0].keys() for each in layers):
                known = _agreed(
                    {self._theirs.get(theirs[x]["weight"].names[0]) for x in fused}, fused[0]
                )
                sizes = tuple(each["weight"].shape[0] for each in layers)
                result = family[0].removesuffix(_leaf(family[0])) + _leaf(fused[0])
                if len({each["weight"].shape[1] for each in layers}) == 1:
                    yield from self._changes(layers, [result], self._fusion(fused[0], sizes, known))


def _rows(part: Tensor, whole: Tensor) -> int:
    """A file may not tell which way round a part is stored, but it has the whole's columns."""
    return part.shape[0] if part.shape[1] == whole.shape[1] else part.shape[1]


def fusing_steps(
    checkpoint: Checkpoint,
    model: Sequence[Weight],
    join: bool,
    blocks: int | None,
    stated: Findings,
) -> list[Reshaping]:
    """Return the splits, or else the joins, that the target calls for."""
    fuser = _Fuser(checkpoint, model, blocks, stated)
    return [x for parts in (QKV, GATE_UP) for x in (fuser.joins if join else fuser.splits)(parts)]
