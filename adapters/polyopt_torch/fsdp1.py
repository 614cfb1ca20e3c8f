"""FSDP1: what its flat buffers hold, and the state that its `optim_state_dict` can gather."""

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from polyopt.adapter import Grid, Partition, instances_of, listing
from polyopt_torch import private, unsafe
from polyopt_torch.flat import FLAT_BUFFERS, FlatBuffer, Piece, has_only_flat_state
from polyopt_torch.peers import GroupPeers
from polyopt_torch.state import Pair, layout_for

# The original parameters that FSDP1 leaves whole, as it does with NO_SHARD and on one rank.
_WHOLE: MutableMapping[torch.Tensor, None] = WeakIdKeyDictionary()


def is_undescribed(param: torch.Tensor) -> bool:
    """Whether FSDP1 has flattened a parameter, and we do not know what it holds."""
    return private.is_flattened(param) and param not in FLAT_BUFFERS and param not in _WHOLE


def describe_fsdp1(params: Iterable[torch.Tensor]) -> None:
    """Record which pieces these parameters hold, if FSDP1 has flattened any. This is slow."""
    if not any(map(is_undescribed, params)):
        return
    for handle in instances_of(private.fsdp1_handle_class()):
        if (flat := private.fsdp1_buffer(handle)) is None:
            continue
        peers, pieces = GroupPeers.of(handle.process_group), []
        grid: Grid = (peers,) if handle.uses_sharded_strategy else ()
        for name, shape, start, param in flat.params:
            if grid:
                partition = Partition.in_flat_buffer(shape, peers, start, flat.length)
                start = max(start - peers.rank * flat.length, 0)
            else:
                partition = Partition(shape, (), {0: (range(torch.Size(shape).numel()),)})
            pieces.append(Piece(name, partition, start))
            if param is not None and grid:  # With use_orig_params, each is its own piece.
                FLAT_BUFFERS[param] = FlatBuffer(grid, (Piece(name, partition, 0),))
            elif param is not None:
                _WHOLE[param] = None
        FLAT_BUFFERS[handle.flat_param] = FlatBuffer(grid, tuple(pieces))


def is_being_gathered(params: Iterable[torch.Tensor]) -> bool:
    """Whether FSDP1 has asked for the state dict of these parameters, to make it whole."""
    return any(map(private.is_flattened, params)) and unsafe.is_called_from(private.FSDP1_SAVERS)


def _array_keys(pairs: Iterable[Pair]) -> set[str]:
    return {x.entry.key for pair in pairs for x in layout_for(*pair).fields if x.sources}


def with_equal_keys(state: Mapping[Any, Any], pairs: Sequence[Pair]) -> dict[Any, Any]:
    """Return the state with zeros for the keys of other groups' rules, or raise if that is no help.

    FSDP1 gathers each key for a whole flat buffer, and so only state with a value for each element.
    """
    for group, param_state in pairs:
        if not has_only_flat_state(group, param_state):
            raise RuntimeError(
                f"FullyShardedDataParallel gathers only state with one value for each element, but "
                f"{group.rule.name} keeps other state for parameter {param_state.name!r}. Save "
                "each rank's own optimizer.state_dict(), or shard the model with fully_shard."
            )
    fields = (field for pair in pairs for field in layout_for(*pair).fields if field.sources)
    dtypes = {field.spec.dtype for field in fields}
    if len(dtypes) > 1 and any(each.precision.is_compact for _, each in pairs):
        raise RuntimeError(
            f"FullyShardedDataParallel gathers state of one type, but this has "
            f"{listing(sorted(dtypes))}. Save each rank's own optimizer.state_dict(), or shard the "
            "model with fully_shard."
        )
    keys, padded = _array_keys(pairs), dict(state)
    for _, param_state in pairs:
        if entry := state.get(param := param_state.param):
            like = next((x for key, x in entry.items() if key in keys), param)
            padded[param] = dict.fromkeys(keys, like.new_zeros(()).expand(param.shape)) | entry
    return padded


def padding_keys(pairs: Iterable[Pair]) -> set[str]:
    """Return the keys that `with_equal_keys` may have added to a saved entry."""
    return _array_keys(pair for pair in pairs if private.is_flattened(pair[1].param))
