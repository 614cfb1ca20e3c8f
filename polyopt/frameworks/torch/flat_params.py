"""The state dicts of an optimizer under FSDP1, where each rank has ranges of flattened parameters.

They have indices and vectors, and neither names nor shapes. With `use_orig_params`, an index is one
parameter. Without it, an index is all parameters of one wrapped module, end to end and padded.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.checkpoint.findings import Findings
from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Joined
from polyopt.formats.blocks import Tensor, same_values
from polyopt.frameworks.metadata import KEY
from polyopt.frameworks.torch.detect import candidates
from polyopt.frameworks.torch.rank_files import joined_ranks
from polyopt.frameworks.torch.shards import Share
from polyopt.frameworks.torch.state_dict import saved_parts
from polyopt.model.arrays import NumpyArray

_BLOCK = re.compile(r"((?:.*?\.)??)\d+\.")  # the outermost numbered layer, and its list
_MOST_LISTS = 8
# Any other update may have depended on which elements lay together.
_ELEMENTWISE = {"Adam", "AdamW", "SGD"}

Entry = Mapping[str, Any]
Units = list[tuple[str, ...]]  # the parameters behind each index


def is_flat(tree: Any) -> bool:
    """Whether a rank's optimizer state has vectors, and no other tensors but single numbers."""
    state = tree.get("state") if isinstance(tree, Mapping) and "param_groups" in tree else None
    entries = state.values() if isinstance(state, Mapping) else ()
    values = [x for each in entries if isinstance(each, Mapping) for x in each.values()]
    axes = [x.ndim for x in values if isinstance(x, np.ndarray)]
    return max(axes, default=0) == 1 and not any(isinstance(x, Share) for x in values)


def _unread(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{str(path)!r} holds FSDP1's flat optimizer state, {cause}. Load it where it was made and "
        "save FSDP.optim_state_dict(model, optimizer), or pass --drop-optimizer."
    )


def _vectors(entry: Entry) -> dict[str, NumpyArray]:
    return {key: x for key, x in entry.items() if isinstance(x, np.ndarray) and x.ndim}


def _shard_count(ranks: Sequence[Sequence[Entry]]) -> int:
    """Under hybrid sharding, the ranks after the first group repeat it."""

    def repeats(one: Sequence[Entry], other: Sequence[Entry]) -> bool:
        pairs = zip(map(_vectors, one), map(_vectors, other), strict=True)
        return all(
            a.keys() == b.keys() and all(same_values(a[k], b[k]) for k in a) for a, b in pairs
        )

    return next(
        count
        for count in range(1, len(ranks) + 1)
        if len(ranks) % count == 0 and all(map(repeats, ranks, ranks[count:]))
    )


def _ties(params: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the first name of each tensor outside the numbered layers that another repeats."""
    outside = [name for name in params if not _BLOCK.match(name)]
    ties: dict[str, str] = {}
    for first, later in itertools.combinations(outside, 2):
        if later not in ties and same_values(params[first], params[later]):
            ties[later] = first
    return ties


def _wrappings(names: Sequence[str]) -> Iterator[Units]:
    """Yield the units for each choice of the lists whose layers are wrapped. The root is first."""
    blocks = [_BLOCK.match(name) for name in names]
    lists = list(dict.fromkeys(each[1] for each in blocks if each))[:_MOST_LISTS]
    for count in range(len(lists) + 1):
        for wrapped in itertools.combinations(lists, count):
            units: dict[str, list[str]] = {"": []}
            for name, block in zip(names, blocks, strict=True):
                units.setdefault(block[0] if block and block[1] in wrapped else "", []).append(name)
            yield [tuple(each) for each in units.values() if each]


def _fitting_units(
    params: Mapping[str, Tensor], names: Sequence[str], lengths: Sequence[Sequence[int]]
) -> Iterator[Units]:
    """`lengths` has, for each index, the length of each rank's vectors."""
    sizes, count = [params[name].size for name in names], len(lengths[0])
    # A frozen parameter has no state.
    if len(sizes) == len(lengths) and all(
        sum(x) in (0, n) for x, n in zip(lengths, sizes, strict=True)
    ):
        yield [(name,) for name in names]
    for units in _wrappings(names):
        totals = [sum(params[name].size for name in unit) for unit in units]
        if [[-(-total // count)] * count for total in totals] == lengths:
            yield units


def _range(vectors: Sequence[NumpyArray], start: int, like: Tensor) -> Joined:
    """Return the elements from `start` on of vectors that lie end to end, in a tensor's shape."""
    parts = []
    for vector in vectors:
        parts.append(vector[max(start, 0) : max(start + like.size, 0)])
        start -= len(vector)
    return Joined(like.shape, vectors[0].dtype, [each for each in parts if each.size])


def _entries(
    paths: Sequence[Path], ranks: Sequence[Entry], index: Any, params: Mapping[str, Tensor]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the state of one index's parameters, from the ranks that hold some of it."""
    held = [at for at, entry in enumerate(ranks) if any(x.size for x in _vectors(entry).values())]
    if not held:
        return
    # In this comparison a vector stands for its type.
    outlines = [
        {**ranks[at], **{k: x.dtype.name for k, x in _vectors(ranks[at]).items()}} for at in held
    ]
    common, start = joined_ranks([paths[at] for at in held], outlines, f"state.{index}"), 0
    vectors = {key: [ranks[at][key] for at in held] for key in _vectors(ranks[held[0]])}
    if len({tuple(x.shape for x in each) for each in vectors.values()}) > 1:
        raise _unread(paths[0], f"in which the vectors of index {index} differ in length")
    for name, param in params.items():
        yield name, common | {key: _range(each, start, param) for key, each in vectors.items()}
        start += param.size


def by_parameter(
    paths: Sequence[Path], trees: Sequence[Any], params: Mapping[str, Tensor], findings: Findings
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the state dict by name, and the first name of each tied parameter.

    `params` are the model's parameters, in its order and under all their names.
    """
    outlines: list[Any] = [x | {"state": {}} if isinstance(x, dict) else x for x in trees]
    groups, _ = saved_parts(joined_ranks(paths, outlines))
    classes = {each.dialect.name for each in candidates(trees[0])}
    if len(groups) != 1 or KEY in groups[0] or not (classes and classes <= _ELEMENTWISE):
        raise _unread(paths[0], "which is read only for one group of torch's Adam, AdamW or SGD")
    ranks = [list(saved_parts(tree)[1].values()) for tree in trees]
    by_index = list(zip(*ranks[: _shard_count(ranks)], strict=True))
    lengths = [
        [max((x.size for x in _vectors(entry).values()), default=0) for entry in each]
        for each in by_index
    ]
    ties = _ties(params)
    choices = list(params), [name for name in params if name not in ties]
    fitting = {tuple(x) for names in choices for x in _fitting_units(params, names, lengths)}
    if len(fitting) != 1:
        raise _unread(
            paths[0],
            f"whose {len(lengths)} vectors are neither the model's parameters nor its numbered "
            "layers and the rest. Either LoRA or a size decided what was wrapped, or the files "
            "are not of one save",
        )
    (units,) = fitting
    state: dict[str, Any] = {}
    for index, unit, entries in zip(groups[0]["params"], units, by_index, strict=True):
        state.update(_entries(paths, entries, index, {name: params[name] for name in unit}))
    held = {name for unit in units for name in unit}
    findings.assumed.append(
        "FSDP1's flat optimizer state has the parameters in the model's order"
        + (", a numbered layer to each vector." if 1 < len(units) < len(held) else ".")
        + " All lengths fit that."
    )
    group = groups[0] | {"params": [name for name in params if name in held]}
    tied = {name: first for name, first in ties.items() if name not in held}
    return {"state": state, "param_groups": [group]}, tied
