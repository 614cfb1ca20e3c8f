"""Distributed parameters, as FSDP2 and tensor parallelism make them.

A parameter's `ParamState` holds DTensors, so that it is saved and resharded like the native
classes' state. The runtime steps a local one, which holds this rank's shards and their partitions.
"""

import functools
import math
from typing import Any

import torch

from polyopt import Rule
from polyopt.adapter import (
    CODES,
    Grid,
    ParamState,
    Partition,
    Shape,
    Stepper,
    followed_axes,
    stored_layout,
    traits,
)
from polyopt_torch import private
from polyopt_torch.backend import BACKEND
from polyopt_torch.namespace import is_distributed
from polyopt_torch.peers import GroupPeers


def sharded_dims(tensor: Any) -> list[int]:
    """Return the dimensions of its mesh along which a tensor is not simply repeated."""
    placements = tensor.placements if is_distributed(tensor) else ()
    return [dim for dim, each in enumerate(placements) if not each.is_replicate()]


def grid_of(param: Any) -> Grid:
    dims = [dim for dim in sharded_dims(param) if param.device_mesh.size(dim) > 1]
    return tuple(GroupPeers.of(param.device_mesh.get_group(dim)) for dim in dims)


_along_axes = functools.lru_cache(maxsize=1024)(Partition.along_axes)


def _partition(tensor: Any, param: Any, grid: Grid) -> Partition | None:
    """Describe a parameter or its state, or return None if the shards are no plain slices."""
    dims = [dim for dim in sharded_dims(param) if param.device_mesh.size(dim) > 1]
    placements = [tensor.placements[dim] for dim in dims]
    if any(each.is_partial() for each in placements):
        return None
    axes = tuple(None if each.is_replicate() else each.dim % tensor.ndim for each in placements)
    # FSDP2 marks its shards as strided where tensor parallelism has cut the same axis before it.
    strided = [at for at, each in enumerate(placements) if hasattr(each, "split_factor")]
    for at in strided:
        later = [grid[x].count for x in range(at + 1, len(grid)) if axes[x] == axes[at]]
        if placements[at].split_factor != math.prod(later):
            return None
    order = (*(at for at in range(len(grid)) if at not in strided), *reversed(strided))
    shape: Shape = BACKEND.spec(tensor).shape
    partition = _along_axes(shape, grid, axes, order)
    if partition.local_shape != BACKEND.spec(tensor.to_local()).shape:
        raise ValueError(
            f"A DTensor of shape {shape} with {tensor.placements} must have a shard of shape "
            f"{partition.local_shape} on this rank, but has {tuple(tensor.to_local().shape)}. "
            "Shard it with distribute_tensor or fully_shard. Nothing was updated."
        )
    return partition


def _follow_parameter(stepper: Stepper, state: ParamState, rule: Rule, cut: Partition) -> None:
    """Shard the state that follows one of the parameter's sharded axes, such as row statistics."""
    param, dtensor = state.param, torch.distributed.tensor
    if not stepper.engine_choice.fuses_on(param.to_local()):
        return
    axes = followed_axes(rule, BACKEND.spec(param), cut.axes or ())
    if axes is None:
        return
    for key, spec in stored_layout(BACKEND, state, rule).arrays.items():
        array, own, wanted = state.arrays[key], axes[key], list[Any]()
        if BACKEND.spec(array).dtype in CODES:
            continue
        for placement in param.placements:
            if placement.is_replicate() or placement.dim not in own:
                wanted.append(dtensor.Replicate())
                continue
            axis = own.index(placement.dim)
            if array.shape[: axis + 1] != spec.shape[: axis + 1]:
                axis -= 1  # A native layout drops an axis of length 1.
            wanted.append(placement if axis == placement.dim else dtensor.Shard(axis))
        if list(array.placements) != wanted:
            moved = array.redistribute(placements=wanted)  # An uneven shard may come as a view.
            state.arrays[key] = moved.to(param.device).clone(memory_format=torch.contiguous_format)
            stepper.invalidate_plan()


def local_state(stepper: Stepper, state: ParamState, rule: Rule) -> ParamState:
    """Give a distributed parameter its state, and return that of this rank's shard."""
    from torch.distributed.tensor.experimental import implicit_replication

    param, grid = state.param, grid_of(state.param)
    partition = _partition(param, param, grid) if grid else None
    stepper.follow_cast(state)
    is_elementwise = traits(rule, BACKEND.spec(param)).elementwise
    needs_places = not is_elementwise or rule.init_shared() or state.precision.is_compact
    if grid and partition is None and needs_places:
        raise ValueError(
            f"{rule.name} must know where each element of parameter {state.name!r} lies, but "
            f"{param.placements} are no plain slices. Use Shard and Replicate, or an elementwise "
            "rule such as AdamW with float32 state. Nothing was updated."
        )
    with implicit_replication():  # A rule's `init` may make plain tensors, as with `eye`.
        stepper.prepare_state(state, rule)
    if partition and not is_elementwise:
        _follow_parameter(stepper, state, rule, partition)

    local = state.blank()
    local.param, local.started = private.local_tensor(param), True
    local.arrays = {key: array.to_local() for key, array in state.arrays.items()}
    local.master = None if state.master is None else state.master.to_local()
    local.partition, local.peers = partition, grid
    if partition:
        found = {key: _partition(array, param, grid) for key, array in state.arrays.items()}
        local.state_partitions = {key: each for key, each in found.items() if each}
    return local
