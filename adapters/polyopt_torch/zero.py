"""DeepSpeed's ZeRO: what its flat partitions hold, and how a step can see all of them at once.

ZeRO calls the optimizer once for each partition, and hides the others meanwhile. A rule with sums
over the model needs them together, so such calls only note their gradient. The last call takes the
step, and copies the earlier partitions to the model as ZeRO did too soon. DeepSpeed has no
interface for any of this, so this file uses the attributes of its optimizers.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from polyopt.adapter import Partition
from polyopt_torch.flat import FLAT_BUFFERS, FlatBuffer, Piece
from polyopt_torch.groups import GroupDict
from polyopt_torch.peers import GroupPeers

# The modules of DeepSpeed's optimizers, and the attributes that hold their float32 partitions.
PARTITIONS = {
    "deepspeed.runtime.zero.stage_1_and_2": "single_partition_of_fp32_groups",
    "deepspeed.runtime.zero.stage3": "fp32_partitioned_groups_flat",
    "deepspeed.runtime.bf16_optimizer": "fp32_groups_flat_partition",
}
_STAGE_2, _STAGE_3, _BFLOAT16 = PARTITIONS
# Under these settings a partition may lie on a disk, or be skipped by itself.
_OBSTACLES = {
    "swap_optimizer": "offload_optimizer to nvme",
    "torch_autocast_gradscaler": "torch_autocast with float16",
}


class Zero:
    """One of DeepSpeed's optimizers, as the optimizer inside it sees it."""

    def __init__(self, wrapper: Any, module: str, optimizer: torch.optim.Optimizer) -> None:
        self._wrapper, self._module = weakref.ref(wrapper), module
        # An optimizer in between may pass on only some partitions, so none can wait for the last.
        self.is_indirect = wrapper.optimizer is not optimizer and module != _BFLOAT16
        self.partitions: list[torch.Tensor] = list(getattr(wrapper, PARTITIONS[module]))
        self.steps_together = False  # Once one partition has had to wait, all do.
        self._has_stepped = False
        # The partitions that ZeRO has handed over in this step, each with its group.
        self._groups: dict[int, GroupDict] = {}
        self._gradients: dict[int, torch.Tensor | None] = {}  # of those that are waiting

    @property
    def wrapper(self) -> Any:
        """DeepSpeed's optimizer, or None if it no longer exists."""
        return self._wrapper()

    @property
    def obstacle(self) -> str | None:
        """The setting that keeps us from stepping the partitions together."""
        return next((x for key, x in _OBSTACLES.items() if getattr(self.wrapper, key, None)), None)

    @property
    def model_parameters(self) -> list[list[Any]]:
        """The parameters of each partition, in the order in which the optimizer was given them."""
        name = {_STAGE_2: "bit16_groups", _STAGE_3: "fp16_groups", _BFLOAT16: "bf16_groups"}
        return list(getattr(self.wrapper, name[self._module]))

    @property
    def is_model_parallel(self) -> bool:
        """Whether other groups of ranks hold other slices or stages of the model."""
        size = getattr(getattr(self.wrapper, "mpu", None), "get_model_parallel_world_size", None)
        return (size() if size else getattr(self.wrapper, "model_parallel_world_size", 1)) > 1

    def describe_partitions(self) -> None:
        """Record which pieces each partition holds."""
        describe = self._each_cut if self._module == _STAGE_3 else self._cut_together
        for number, params in enumerate(self.model_parameters):
            FLAT_BUFFERS[self.partitions[number]] = describe(number, params)

    def _cut_together(self, number: int, params: Sequence[Any]) -> FlatBuffer:
        """Stages 1 and 2 join a group's parameters, and cut that buffer evenly."""
        wrapper, length = self.wrapper, self.partitions[number].numel()
        peers, laid = GroupPeers.of(wrapper.real_dp_process_group[number]), params
        if self._module == _STAGE_2:
            laid = wrapper.round_robin_bit16_groups[number]
        starts = list(itertools.accumulate((each.numel() for each in laid), initial=0))
        if hasattr(wrapper, "round_robin_bit16_offsets"):  # It may align each parameter.
            starts = wrapper.round_robin_bit16_offsets[number]
        start_of, pieces = dict(zip(map(id, laid), starts, strict=False)), []
        for param in params:
            partition = Partition.in_flat_buffer(
                tuple(param.shape), peers, start_of[id(param)], length
            )
            start = max(start_of[id(param)] - peers.rank * length, 0)
            pieces.append(Piece(wrapper.param_names[param], partition, start))
        return FlatBuffer((peers,), tuple(pieces))

    def _each_cut(self, number: int, params: Sequence[Any]) -> FlatBuffer:
        """Stage 3 cuts each parameter evenly, and joins a rank's pieces."""
        wrapper, start, pieces = self.wrapper, 0, []
        groups = getattr(wrapper, "sub_group_process_groups", None)
        peers = GroupPeers.of(groups[number] if groups else wrapper.dp_process_group)
        # Older versions of this stage have no `param_names`.
        names = {id(param): name for name, param in wrapper.module.named_parameters()}
        for param in params:
            length = param.partition_numel()
            partition = Partition.in_flat_buffer(tuple(param.ds_shape), peers, 0, length)
            pieces.append(Piece(names[id(param)], partition, start))
            start += length
        return FlatBuffer((peers,), tuple(pieces))

    def handed_over(self, optimizer: torch.optim.Optimizer) -> tuple[int, GroupDict] | None:
        """Return the one partition that ZeRO wants stepped now, and its group."""
        given = [(x, group) for group in optimizer.param_groups for x in group["params"]]
        if self._module == _BFLOAT16 or self.is_indirect or len(given) != 1:
            return None
        numbers = (at for at, each in enumerate(self.partitions) if each is given[0][0])
        number = next(numbers, None)
        if number == 0:  # An earlier step may have failed halfway.
            self._groups, self._gradients = {}, {}
        if number is None:
            return None
        self._groups[number] = given[0][1]
        return number, given[0][1]

    def wait(self, number: int) -> bool:
        """Keep a partition's gradient for later. Return whether that was the last."""
        self.steps_together = True
        self._gradients[number] = self.partitions[number].grad
        return number == len(self.partitions) - 1

    @contextlib.contextmanager
    def with_waiting_gradients(self, optimizer: torch.optim.Optimizer) -> Iterator[set[int]]:
        """Show an optimizer all partitions, and yield the ids of those that it is to step."""
        waiting, self._gradients = self._gradients, {}
        before = {number: self.partitions[number].grad for number in waiting}
        try:
            for number, grad in waiting.items():
                self.partitions[number].grad = grad
            with self.all_groups(optimizer):
                yield {id(self.partitions[number]) for number in waiting}
        finally:
            for number, grad in before.items():
                self.partitions[number].grad = grad
        for number in list(waiting)[:-1]:
            self._copy_to_model(number)
        if not self._has_stepped and self._module == _STAGE_2:
            # ZeRO looked for the state too soon. `safe_get_full_optimizer_state` needs it to again.
            self.wrapper._hp_optimizer_states_linked = False
        self._has_stepped = True

    @contextlib.contextmanager
    def all_groups(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Give an optimizer all its groups, each with all its partitions."""
        before, groups = optimizer.param_groups, self.wrapper.optimizer.param_groups
        params = [group["params"] for group in groups]
        if self._module == _STAGE_3:
            for at, group in enumerate(groups):
                group_of = self.wrapper.sub_group_to_group_id
                group["params"] = [x for n, x in enumerate(self.partitions) if group_of[n] == at]
        elif len(groups) < len(self.partitions):
            optimizer.param_groups = [self._groups[at] for at in range(len(self.partitions))]
        try:
            yield
        finally:
            optimizer.param_groups = before
            for group, own in zip(groups, params, strict=True):
                group["params"] = own

    def _copy_to_model(self, number: int) -> None:
        wrapper, partition = self.wrapper, self.partitions[number]
        if self._module == _STAGE_3:
            wrapper._reassign_or_swap_out_partitioned_parameters(number)
        else:
            rank = FLAT_BUFFERS[partition].grid[0].rank
            wrapper.parallel_partitioned_bit16_groups[number][rank].data.copy_(partition.data)

    def update_model(self) -> None:
        """Give the model the weights of all partitions. Every rank must call this."""
        wrapper = self.wrapper
        if self._module != _STAGE_3:
            wrapper.update_lp_params()
            return
        wrapper._partition_all_parameters()
        for number in range(len(self.partitions)):
            self._copy_to_model(number)
        if wrapper.persistent_parameters:
            wrapper.persistent_parameters[0].all_gather(wrapper.persistent_parameters)
        wrapper.invalidate_secondary_tensor()
