"""The flat partitions that ZeRO's ranks save, as whole tensors that stay in their files.

Stages 1 and 2 join a group's parameters, and cut the result evenly. Stage 3 cuts each parameter on
its own, and a rank joins its pieces of one sub-group. Both pad with zeros.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from polyopt.errors import listing
from polyopt.formats.arrays import Joined
from polyopt.formats.refusals import blaming
from polyopt.formats.schema import Count, FieldError, PositiveCount, validated
from polyopt.frameworks.metadata import KEY, read_metadata
from polyopt.frameworks.torch.libraries import USE_MUON
from polyopt.frameworks.torch.state_dict import PIECES, plain_value, saved_parts
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Shape, dtype_name
from polyopt.trainers.deepspeed.folder import RESAVE, TITLE, Folder, mismatch
from polyopt.trainers.inputs import unknown_layout

INNER, MOMENTUM = "optimizer_state_dict", "momentum_buffer"


class WholeState(NamedTuple):
    """An optimizer's state by parameter name. A group's "params" numbers its flat partitions."""

    groups: list[dict[str, Any]]
    masters: dict[str, Any]
    entries: dict[str, dict[str, Any]]
    pieces: dict[str, list[dict[str, Any]]]  # the rest of our optimizers' state, by its holders
    wrapper: Mapping[str, Any]  # what ZeRO saves beside the optimizer's own state dict


class _Stage2(Struct):
    base_optimizer_state: Any
    single_partition_of_fp32_groups: list[Any]
    partition_count: list[PositiveCount] | PositiveCount
    param_alignment_paddings: list[list[Count]] | None = None


class _Stage3(Struct):
    optimizer_state_dict: Any
    fp32_flat_groups: list[Any]
    partition_count: PositiveCount


class _Rank(NamedTuple):
    path: Path
    groups: list[dict[str, Any]]
    masters: list[NumpyArray]
    entries: dict[Any, dict[str, Any]]
    gaps: list[list[int]] | None  # after each parameter of each group


class _Span(NamedTuple):
    """Some elements of one rank's flat partition."""

    rank: int
    start: int
    stop: int


def _is_vector(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1


def check_groups(path: Path, groups: Sequence[Mapping[str, Any]], folder: Folder) -> None:
    """Raise unless the groups hold each flat partition that the model file lists, in order."""
    found = [number for group in groups for number in group["params"]]
    if found != list(range(count := len(folder.model.param_shapes or ()))):
        raise mismatch(path, f"it has the partitions {listing(found)}, and the model file {count}")


def _rank(path: Path, tree: Mapping[str, Any], folder: Folder) -> _Rank:
    with blaming(path):
        wrapper = validated(dict[str, Any], tree.get(INNER), INNER)
        if ("fp32_flat_groups" in wrapper) != folder.is_stage_3:
            raise mismatch(path, "it is of another stage than the model file")
        if folder.is_stage_3:
            inner, masters, counts, gaps = *astuple(validated(_Stage3, wrapper, INNER)), None
        else:
            inner, masters, counts, gaps = astuple(validated(_Stage2, wrapper, INNER))
        if isinstance(inner, list):
            sign = f"{path.name!r} was saved with elastic_checkpoint, which leaves the settings out"
            raise unknown_layout(TITLE, sign, RESAVE)
        ranks = folder.model.dp_world_size
        for count in counts if isinstance(counts, list) else [counts]:
            if count != ranks:
                raise mismatch(path, f"it was saved by one of {count} ranks, and they by {ranks}")
        validated(list[Any], validated(dict[Any, Any], inner).get("param_groups"), "param_groups")
        groups, entries = saved_parts(inner)
        check_groups(path, groups, folder)
        are_floats = all(_is_vector(x) and dtype_name(x.dtype) in FLOAT_SIZES for x in masters)
        if not are_floats or len(masters) != len(entries):
            raise FieldError(f"the master weights must be {len(entries)} vectors of floats")
        return _Rank(path, groups, masters, entries, gaps)


def _settings(rank: _Rank) -> dict[str, str]:
    return {
        f"{key!r} of group {number}": repr(read_metadata(x).rules if key == KEY else plain_value(x))
        for number, group in enumerate(rank.groups)
        for key, x in group.items()
    }


def _state_summary(rank: _Rank, number: int) -> dict[str, str]:
    entry, place = rank.entries[number], f"of partition {number}"
    found = {f"type {place}": rank.masters[number].dtype.name}
    found[f"step {place}"] = repr(plain_value(entry.get("step")))
    for key, x in entry.items():
        if key != PIECES:
            found[f"{key!r} {place}"] = f"{x.size:,} of {x.dtype}" if _is_vector(x) else "a number"
    return found


def _check_alike(ranks: Sequence[_Rank], summary: Callable[[_Rank], dict[str, str]]) -> None:
    usual = summary(ranks[0])
    for rank in ranks[1:]:
        own = summary(rank)
        for what in usual | own:
            if own.get(what) != usual.get(what):
                sign = f"its {what} is {own.get(what)!s:.80}, and rank 0's {usual.get(what)!s:.80}"
                raise mismatch(rank.path, sign)


def _check_length(rank: _Rank, number: int, *expected: int) -> None:
    if (found := len(rank.masters[number])) not in expected:
        sign = f"its partition {number} has {found:,} elements, and the model needs {expected[0]:,}"
        raise mismatch(rank.path, sign)


def _cut_together(
    sizes: Sequence[int], ranks: Sequence[_Rank], number: int
) -> tuple[int, list[list[_Span]]]:
    """Return the length of each rank's partition, and where each parameter lies among them."""
    listed = ranks[0].gaps
    gaps = listed[number] if listed and number < len(listed) else [0] * len(sizes)
    if len(gaps) != len(sizes):
        raise mismatch(ranks[0].path, f"its group {number} has {len(gaps)} parameters")
    total = sum(sizes) + sum(gaps)
    length = 2 * -(-total // (2 * len(ranks)))
    for at, rank in enumerate(ranks):  # Only the bfloat16 optimizer saves its masters' padding.
        _check_length(rank, number, min(max(total - at * length, 0), length), length)
    spans, start = [], 0
    for size, gap in zip(sizes, gaps, strict=True):
        stop = start + size
        holders = range(start // length, (stop - 1) // length + 1) if size else ()
        spans.append(
            [_Span(x, max(start - x * length, 0), min(stop - x * length, length)) for x in holders]
        )
        start = stop + gap
    return length, spans


def _pieces(size: int, count: int, start: int) -> list[_Span]:
    each = -(-size // count)
    return [
        _Span(x, start, start + min(size - x * each, each)) for x in range(count) if x * each < size
    ]


def _cut_apart(
    sizes: Sequence[int], ranks: Sequence[_Rank], number: int
) -> tuple[int, list[list[_Span]]]:
    """Like `_cut_together`, for stage 3."""
    spans, length = [], 0
    for size in sizes:
        spans.append(_pieces(size, len(ranks), length))
        length += -(-size // len(ranks))
    for rank in ranks:
        _check_length(rank, number, length)
    return length, spans


def _joined(shape: Shape, vectors: Sequence[NumpyArray], spans: Sequence[_Span]) -> Joined:
    return Joined(shape, vectors[0].dtype, [vectors[x.rank][x.start : x.stop] for x in spans])


def _entry(
    ranks: Sequence[_Rank], number: int, length: int, shape: Shape, spans: Sequence[_Span]
) -> dict[str, Any]:
    """Return one parameter's share of the state of a partition."""
    entry, first = {}, ranks[spans[0].rank if spans else 0]
    for key, value in first.entries[number].items():
        if _is_vector(value) and len(value) == length:
            parts = [ranks[x.rank].entries[number][key][x.start : x.stop] for x in spans]
            entry[key] = Joined(shape, value.dtype, parts)
        elif isinstance(plain_value(value), int | float):
            entry[key] = value
        elif key != PIECES:
            sign = f"the state {key!r:.80} is neither a number nor a value for each element"
            raise unknown_layout(TITLE, sign, "Pass --drop-optimizer to move the weights")
    return entry


def _take_whole_momenta(
    ranks: Sequence[_Rank], number: int, shapes: Mapping[str, Shape], places: list[list[_Span]]
) -> dict[str, NumpyArray]:
    """Take Muon's momenta out of the ranks' entries, if these have them whole.

    At stages 1 and 2, a rank joins the whole momentum of each matrix of which it holds a part. With
    offload, and in the bfloat16 optimizer, it keeps its partition as for any other state.
    """
    found, taken = {}, dict[int, int]()
    for (name, shape), spans in zip(shapes.items(), places, strict=True):
        for at in (each.rank for each in spans):
            start, vector = taken.get(at, 0), ranks[at].entries[number].get(MOMENTUM, ())
            taken[at] = start + math.prod(shape)
            if not _is_vector(vector) or len(vector) < taken[at]:
                return {}
            found[name] = vector[start : taken[at]].reshape(shape)
    if any(len(ranks[at].entries[number][MOMENTUM]) != size for at, size in taken.items()):
        return {}
    for at in taken:
        del ranks[at].entries[number][MOMENTUM]
    return found


def _own_pieces(rank: _Rank, number: int) -> dict[str, dict[str, Any]]:
    with blaming(rank.path):
        return validated(dict[str, dict[str, Any]], rank.entries[number].get(PIECES, {}), PIECES)


def read_partitions(folder: Folder, with_state: bool) -> WholeState:
    """Return the state that the ranks' optimizer files hold between them."""
    trees = folder.optimizer_files()
    ranks = [_rank(path, tree, folder) for path, tree in trees.items()]
    _check_alike(ranks, _settings)
    whole = WholeState(ranks[0].groups, {}, {}, {}, trees[ranks[0].path][INNER])
    cut = _cut_apart if folder.is_stage_3 else _cut_together
    by_muon = {number for x in whole.groups if x.get(USE_MUON) for number in x["params"]}
    for number, shapes in enumerate(folder.model.param_shapes or ()):
        length, places = cut(list(map(math.prod, shapes.values())), ranks, number)
        may_be_whole = number in by_muon and not folder.is_stage_3
        momenta = _take_whole_momenta(ranks, number, shapes, places) if may_be_whole else {}
        # A rank that has only padding loses count when it loads a Universal checkpoint.
        holders = sorted({0, *(each.rank for spans in places for each in spans)})
        _check_alike([ranks[at] for at in holders], partial(_state_summary, number=number))
        masters = [each.masters[number] for each in ranks]
        pieces = [_own_pieces(each, number) for each in ranks]
        for (name, shape), spans in zip(shapes.items(), places, strict=True):
            whole.masters[name] = _joined(shape, masters, spans)
            whole.entries[name] = _entry(ranks, number, length, shape, spans) if with_state else {}
            whole.entries[name] |= {MOMENTUM: momenta[name]} if name in momenta else {}
            if any(held := [pieces[each.rank].get(name, {}) for each in spans]):
                whole.pieces[name] = held
    return whole


def frozen_weights(folder: Folder) -> dict[str, Joined]:
    """Return the parameters that stage 3 does not train, of which each model file has a piece."""
    shapes = folder.model.frozen_param_shapes
    if folder.is_universal and not shapes:
        return {}
    models, found = folder.model_files(), {}
    for name, shape in (shapes or {}).items():
        size, vectors = math.prod(shape), list[NumpyArray]()
        for path, model in models.items():
            piece: Any = (model.frozen_param_fragments or {}).get(name)
            fits = isinstance(piece, np.ndarray) and piece.size in (size, -(-size // len(models)))
            if not fits or (
                vectors and (piece.size, piece.dtype) != (vectors[0].size, vectors[0].dtype)
            ):
                raise mismatch(path, f"it has no piece of {name!r} that fits the shape {shape}")
            vectors.append(piece.reshape(-1))
        holders = 1 if vectors[0].size == size else len(vectors)
        found[name] = _joined(shape, vectors, _pieces(size, holders, 0))
    return found
