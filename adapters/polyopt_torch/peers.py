"""A process group, as the runtime sends messages through it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def check_group(name: str, group: Any) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"{name} must be a ProcessGroup that this rank is in, or None, not {group!r}. Pass "
            "what torch.distributed.new_group returned, or group.WORLD."
        )


@dataclasses.dataclass(frozen=True)
class GroupPeers:
    """The ranks of a process group."""

    group: Any
    rank: int
    count: int

    @classmethod
    def of(cls, group: Any) -> "GroupPeers":
        """None stands for the default group."""
        group = dist.group.WORLD if group is None else group
        return cls(group, group.rank(), group.size())

    @property
    def global_ranks(self) -> set[int]:
        return set(dist.get_process_group_ranks(self.group))

    def add_up(self, tensor: Tensor) -> None:
        with self._receiving(tensor) as message:
            dist.all_reduce(message, group=self.group)

    def broadcast(self, tensor: Tensor, sender: int) -> None:
        with self._receiving(tensor) as message:
            dist.broadcast(message, dist.get_global_rank(self.group, sender), self.group)

    def exchange(
        self, sent: Tensor, sent_sizes: list[int], received: Tensor, received_sizes: list[int]
    ) -> None:
        with self._receiving(received) as message:
            sent = sent.to(message.device)
            dist.all_to_all_single(message, sent, received_sizes, sent_sizes, self.group)

    @contextlib.contextmanager
    def _receiving(self, tensor: Tensor) -> Iterator[Tensor]:
        """Under CPU offload, a tensor travels by way of the device that the group serves."""
        served = [each.partition(":")[0] for each in dist.get_backend_config(self.group).split(",")]
        message = tensor if tensor.device.type in served else tensor.to(served[0])
        yield message
        if message is not tensor:
            tensor.copy_(message)
