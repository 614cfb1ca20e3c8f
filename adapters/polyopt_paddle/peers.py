"""A process group, as the runtime sends messages through it."""

import dataclasses
from typing import Any

import numpy as np
import paddle.distributed as dist

from polyopt.adapter import Array, Grid, Spec
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND


@dataclasses.dataclass(frozen=True)
class GroupPeers:
    """The ranks of a process group."""

    group: Any
    rank: int
    count: int

    @classmethod
    def of(cls, group: Any) -> "GroupPeers":
        return cls(group, group.rank, group.nranks)

    def add_up(self, tensor: Array) -> None:
        dist.all_reduce(tensor, group=self.group)

    def broadcast(self, tensor: Array, sender: int) -> None:
        dist.broadcast(tensor, self.group.ranks[sender], self.group)

    def exchange(
        self, sent: Array, sent_sizes: list[int], received: Array, received_sizes: list[int]
    ) -> None:
        if self.group.backend.lower() == "gloo":
            self._exchange_by_broadcasts(sent, sent_sizes, received)
            return
        dist.alltoall_single(
            out_tensor=received,
            in_tensor=sent,
            in_split_sizes=sent_sizes,
            out_split_sizes=received_sizes,
            group=self.group,
        )

    def _exchange_by_broadcasts(self, sent: Array, sent_sizes: list[int], received: Array) -> None:
        """Paddle's gloo has no all-to-all, so each rank shows all that it sends to all."""
        table = np.zeros((self.count, self.count), np.int64)
        table[self.rank] = sent_sizes
        message = BACKEND.upload(table, sent)
        self.add_up(message)
        filled = 0
        for sender, sizes in enumerate(message.tolist()):
            if not any(sizes):
                continue
            shown = (
                sent if sender == self.rank else BACKEND.empty(Spec((sum(sizes),), "uint8"), sent)
            )
            self.broadcast(shown, sender)
            if size := sizes[self.rank]:
                start = sum(sizes[: self.rank])
                part = private.slice_view(shown, start, start + size)
                BACKEND.assign(private.slice_view(received, filled, filled + size), part)
                filled += size


def grid_of(group: Any) -> Grid:
    """Return a grid of one dimension, or an empty one if this process is alone in the group."""
    return (GroupPeers.of(group),) if group is not None and group.nranks > 1 else ()


class _Nobody:
    """A sum over no process, which is zero."""

    rank, count = 0, 1

    def add_up(self, tensor: Array) -> None:
        BACKEND.write(tensor, 0)

    def exchange(
        self, sent: Array, sent_sizes: list[int], received: Array, received_sizes: list[int]
    ) -> None:
        raise NotImplementedError("No tensor is divided among nobody.")


UNCOUNTED: Grid = (_Nobody(),)  # the `peers` of a copy whose original another rank counts
