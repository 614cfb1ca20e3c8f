"""Bring the pieces of many tensors to their owners and back, in one all-to-all a mesh dimension.

An owner may also broadcast tensors to its replicas. They travel as bytes, so that their types take
no further collectives.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyopt.model.arrays import Spec, numpy_dtype
from polyopt.model.partition import Box, Grid, Partition, Peers, ReplicaPeers, own_place, size_of
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.buckets import fill

_ALIGNMENT = 16  # bytes, for the widest loads of a kernel

_Size = Callable[[int, int], int]  # the bytes that one place sends to another


class Shipment(NamedTuple):
    """One array, as this process's piece and, on its owner, as a contiguous whole."""

    owner: int  # a place in the grid
    partition: Partition
    dtype: str
    piece: Array
    whole: Array = None


class _Parcel(NamedTuple):
    place: int  # of the process at the other end
    tensor: Array
    spec: Spec


def padded_bytes(size: int, dtype: str) -> int:
    return -(-size * numpy_dtype(dtype).itemsize // _ALIGNMENT) * _ALIGNMENT


def empty_bytes(backend: Backend, size: int, like: Array) -> Array:
    return backend.empty(Spec((size,), "uint8"), like)


def carved(backend: Backend, buffer: Array, specs: Iterable[Spec]) -> list[Array]:
    """Return tensors that lie one after another in a buffer of bytes."""
    tensors, start = [], 0
    for spec in specs:
        tensors.append(backend.carve(buffer, start, spec))
        start += padded_bytes(math.prod(spec.shape), spec.dtype)
    return tensors


def gather(backend: Backend, grid: Grid, like: Array, shipments: Sequence[Shipment]) -> None:
    """Fill each whole from its pieces. Every process of the grid calls this."""
    boxes = [each.partition.distinct_boxes for each in shipments]
    pieces, wholes, size = _parcels(backend, grid, shipments, boxes)
    _send(backend, grid, like, pieces, wholes, size)


def scatter(backend: Backend, grid: Grid, like: Array, shipments: Sequence[Shipment]) -> None:
    """Fill the pieces from each whole."""
    boxes = [each.partition.boxes for each in shipments]
    pieces, wholes, size = _parcels(backend, grid, shipments, boxes)
    _send(backend, grid, like, wholes, pieces, lambda owner, holder: size(holder, owner))


def broadcast(
    backend: Backend, peers: ReplicaPeers, sender: int, tensors: Sequence[Array], limit: int
) -> None:
    """Overwrite tensors of one device with the sender's, in messages of about `limit` bytes."""
    specs = list(map(backend.spec, tensors))
    sizes = [padded_bytes(math.prod(shape), dtype) for shape, dtype in specs]
    for bucket in fill([(min(size, limit),) for size in sizes], limit):
        places = [each.place for each in bucket]
        buffer = empty_bytes(backend, sum(sizes[at] for at in places), tensors[0])
        slots = carved(backend, buffer, (specs[at] for at in places))
        own = [tensors[at] for at in places]
        if peers.rank == sender:
            backend.assign_all(slots, own)
        peers.broadcast(buffer, sender)
        if peers.rank != sender:
            backend.assign_all(own, slots)


def from_every_rank(
    backend: Backend, peers: Peers, values: Sequence[float], like: Array
) -> list[list[float]]:
    """Return the numbers that each rank has given. Each adds its bytes to a row of zeros."""
    own = np.array(values, np.float64).view(np.int32)
    rows = np.zeros((peers.count, own.size), np.int32)
    rows[peers.rank] = own
    message = backend.upload(rows, like)
    peers.add_up(message)
    found: list[list[float]] = backend.read(message).view(np.float64).tolist()
    return found


def _parcels(
    backend: Backend, grid: Grid, shipments: Sequence[Shipment], boxes: Sequence[Mapping[int, Box]]
) -> tuple[list[_Parcel], list[_Parcel], _Size]:
    """Return this process's pieces, the parts of its wholes, and the bytes of holder and owner."""
    here, pieces, wholes = own_place(grid), [], []
    by_owner: dict[int, list[tuple[Mapping[int, Box], str]]] = defaultdict(list)
    for (owner, partition, dtype, piece, whole), held in zip(shipments, boxes, strict=True):
        by_owner[owner].append((held, dtype))
        if here in held and size_of(held[here]):
            pieces.append(_Parcel(owner, piece, Spec(tuple(piece.shape), dtype)))
        if owner != here:
            continue
        whole = backend.xp.reshape(whole, (-1,)) if partition.is_flat else whole
        for place, box in held.items():
            if size_of(box):
                part = backend.piece(whole, tuple(slice(x.start, x.stop) for x in box))
                wholes.append(_Parcel(place, part, Spec(tuple(map(len, box)), dtype)))

    def size(holder: int, owner: int) -> int:
        owned = by_owner.get(owner, ())
        return sum(padded_bytes(size_of(x[holder]), dtype) for x, dtype in owned if holder in x)

    by_place = operator.attrgetter("place")
    return sorted(pieces, key=by_place), sorted(wholes, key=by_place), size


def _send(
    backend: Backend,
    grid: Grid,
    like: Array,
    outgoing: Sequence[_Parcel],
    incoming: Sequence[_Parcel],
    size: _Size,
) -> None:
    total = sum(padded_bytes(math.prod(x.spec.shape), x.spec.dtype) for x in outgoing)
    buffer = empty_bytes(backend, total, like)
    if outgoing:
        slots = carved(backend, buffer, (each.spec for each in outgoing))
        backend.assign_all(slots, [each.tensor for each in outgoing])
        del slots
    buffer = _all_to_all(backend, grid, buffer, size)
    if incoming:
        slots = carved(backend, buffer, (each.spec for each in incoming))
        backend.assign_all([each.tensor for each in incoming], slots)


def _all_to_all(backend: Backend, grid: Grid, buffer: Array, size: _Size) -> Array:
    """Turn a buffer that is ordered by receiver into one that is ordered by sender.

    A mesh has no process group over several of its dimensions, and making one would be a collective
    of the whole job. So a message moves along one dimension after the other.
    """
    counts, here = [peers.count for peers in grid], [peers.rank for peers in grid]
    places: Any = np.arange(math.prod(counts)).reshape(counts)

    def held_before(dim: int) -> list[tuple[int, int]]:
        """Return the sender and receiver of each message that is here before that dimension."""
        senders, receivers = places[(..., *here[dim:])], places[(*here[:dim], ...)]
        return list(itertools.product(senders.ravel().tolist(), receivers.ravel().tolist()))

    held = held_before(0)
    for dim, peers in enumerate(grid):
        stride, sizes = math.prod(counts[dim + 1 :]), {each: size(*each) for each in held}
        leaving: list[list[tuple[int, int]]] = [[] for _ in range(peers.count)]
        coming: list[list[tuple[int, int]]] = [[] for _ in range(peers.count)]
        for sender, receiver in held_before(dim):
            leaving[receiver // stride % peers.count].append((sender, receiver))
        for sender, receiver in held_before(dim + 1):
            coming[sender // stride % peers.count].append((sender, receiver))
        buffer = _reordered(backend, buffer, sizes, list(itertools.chain(*leaving)))
        expected = [sum(itertools.starmap(size, each)) for each in coming]
        received = empty_bytes(backend, sum(expected), buffer)
        peers.exchange(
            buffer, [sum(map(sizes.__getitem__, x)) for x in leaving], received, expected
        )
        buffer, held = received, list(itertools.chain(*coming))
    return _reordered(backend, buffer, {each: size(*each) for each in held}, sorted(held))


def _reordered(
    backend: Backend,
    buffer: Array,
    sizes: Mapping[tuple[int, int], int],
    order: list[tuple[int, int]],
) -> Array:
    """Return the messages of a buffer, which lie in the order of `sizes`, in another order."""
    if list(sizes) == order or not any(sizes.values()):
        return buffer
    starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    parts = [buffer[starts[each] : starts[each] + sizes[each]] for each in order if sizes[each]]
    return backend.bits.concat(parts)
