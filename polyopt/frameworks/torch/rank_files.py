"""State dicts that every rank saved with `torch.save` for itself, joined into one.

Naming one rank's file names the others. Shards may be uneven or empty, replicated as in HSDP, or
strided as under FSDP with tensor parallelism.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.checkpoint.weights import STATISTICS
from polyopt.errors import CheckpointError
from polyopt.formats.blocks import Tensor, same_values
from polyopt.formats.mapped_files import map_file
from polyopt.formats.pieces import Piece, lazily_joined
from polyopt.formats.refusals import RefusalError, blaming, damaged, quoted
from polyopt.frameworks.torch.archive import ZIP_SIGNATURE, open_zip
from polyopt.frameworks.torch.shards import RESHARD, RankTree, Share
from polyopt.model.arrays import Shape

ONE_SAVE = "Copy all ranks' files of one save again"


def rank_paths(folder: Path, pattern: str, count: int) -> list[Path]:
    """Return each rank's file, or raise for the first that is missing. `{}` stands for the rank."""
    paths = []
    for rank in range(count):
        paths.append(folder / pattern.replace("{}", str(rank)))
        if not paths[-1].exists():
            raise CheckpointError(
                f"{str(paths[-1])!r} is missing, and each of the {count} ranks has a part of the "
                f"run. {ONE_SAVE}, from every node."
            )
    return paths


def read_ranks(paths: Sequence[Path]) -> list[Any]:
    """Return each rank's tree, in which a sharded tensor is a `Share`."""
    trees, stems = [], {path.stem for path in paths}
    for path in paths:
        with blaming(path):
            data = map_file(path)
            if data[:4] != ZIP_SIGNATURE:
                raise damaged("it is no archive of torch.save")
            archive = open_zip(data)
            if archive.name in stems - {path.stem}:
                raise RefusalError(f"was saved as {quoted(archive.name)}, another rank's", ONE_SAVE)
            trees.append(RankTree(archive.records, archive.size).build(archive.program.root))
    return trees


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return same_values(one, other)
    both_nan = isinstance(one, float) and isinstance(other, float) and math.isnan(one + other)
    return type(one) is type(other) and (
        bool(one == other) or (both_nan and str(one) == str(other))
    )


class _Join:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._tensors: dict[Any, Tensor] = {}  # by their pieces, so that tied ones stay one

    def _mismatch(self, rank: int, place: str, sign: str, first: int = 0) -> CheckpointError:
        return CheckpointError(
            f"{str(self._paths[rank])!r} does not belong with {self._paths[first].name!r}: "
            f"{quoted(place or 'the top level')} {sign}. {ONE_SAVE}."
        )

    def tree(self, values: Sequence[Any], place: str) -> Any:
        first = values[0]
        for rank, each in enumerate(values):
            if type(each) is not type(first):
                raise self._mismatch(rank, place, "is of another kind")
            if isinstance(first, Mapping) and (odd := each.keys() ^ first.keys()):
                raise self._mismatch(rank, _inside(place, min(odd, key=str)), "is in only one")
            if isinstance(first, list | tuple) and len(each) != len(first):
                raise self._mismatch(rank, place, "has another length")
        if isinstance(first, Mapping):
            return {key: self.tree([x[key] for x in values], _inside(place, key)) for key in first}
        if isinstance(first, list | tuple):
            items = enumerate(zip(*values, strict=True))
            return type(first)(self.tree(each, _inside(place, at)) for at, each in items)
        if isinstance(first, Share):
            return self._tensor(values, place)
        # Each rank's BatchNorm has seen other batches. DDP, too, goes on with the first rank's.
        for rank, each in enumerate(() if place.rpartition(".")[2] in STATISTICS else values):
            if rank and not _same(first, each):
                single = np.ndim(first) == np.ndim(each) == 0
                sign = f"is {each!s:.40} against {first!s:.40}" if single else "differs"
                raise self._mismatch(rank, place, sign)
        return first

    def _pieces(self, shares: Sequence[Share], name: str) -> list[Piece]:
        """Return each piece once, after comparing those that several ranks hold."""
        mesh = tuple(max(each) + 1 for each in zip(*(x.coordinate for x in shares), strict=True))
        found: dict[tuple[Shape, Shape], tuple[int, Piece]] = {}
        for rank, share in enumerate(shares):
            if (pieces := share.placed(mesh)) is None:
                raise CheckpointError(
                    f"{str(self._paths[rank])!r} holds {share.pieces[0][1].shape} of {name!r}, "
                    f"which is not its share of {share.shape} on the mesh {mesh} that the "
                    f"{len(shares)} files show. {ONE_SAVE}. If they are all there: {RESHARD}."
                )
            for offsets, array in pieces:
                owner, (_, kept) = found.setdefault(
                    (offsets, array.shape), (rank, (offsets, array))
                )
                if kept is not array and not same_values(kept, array):
                    raise self._mismatch(rank, name, "differs where both hold it", owner)
        return [piece for _, piece in found.values()]

    def _tensor(self, shares: Sequence[Share], name: str) -> Tensor:
        shape, cuts = shares[0].shape, shares[0].cuts
        dtypes = set()
        for rank, share in enumerate(shares):
            dtypes |= {array.dtype for _, array in share.pieces}
            if (share.shape, share.cuts) != (shape, cuts) or len(dtypes) > 1:
                raise self._mismatch(rank, name, "has another shape, type or placement")
        key = shape, cuts, *((at, id(x)) for share in shares for at, x in share.pieces if x.size)
        if key not in self._tensors or not all(shape):
            pieces = self._pieces(shares, name)
            if (held := sum(array.size for _, array in pieces)) < math.prod(shape):
                raise CheckpointError(
                    f"The {len(shares)} files from {str(self._paths[0])!r} on hold {held:,} of the "
                    f"{math.prod(shape):,} elements of {name!r}. {ONE_SAVE}, from every node."
                )
            with blaming(self._paths[0]):
                self._tensors[key] = lazily_joined(name, shape, pieces)
        return self._tensors[key]


def _inside(place: str, key: object) -> str:
    return f"{place}.{key}" if place else str(key)


def joined_ranks(paths: Sequence[Path], trees: Sequence[Any], place: str = "") -> Any:
    """Return the tree with whole tensors. All that is not sharded must be equal in every file."""
    return _Join(paths).tree(trees, place)
