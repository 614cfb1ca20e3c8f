"""The options with which Muon orthogonalizes the same parts after matrices are cut or joined."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polyopt.model.arrays import NumpyArray
from polyopt.rules import Muon
from polyopt.rules._matrices import split_options

WHOLE = {"output_split": 1, "output_interleave": 1, "scale_by_last_part": False}


def _part_of_each_row(rows: int, output_split: Any, output_interleave: int) -> NumpyArray:
    shares = np.array((1,) * output_split if isinstance(output_split, int) else output_split)
    run = np.repeat(np.arange(len(shares)), shares * rows // (shares.sum() * output_interleave))
    return np.tile(run, output_interleave)


def _options_for(parts: NumpyArray) -> dict[str, Any] | None:
    """Return the split that puts the rows into these parts, if there is one."""
    numbers = {part: at for at, part in enumerate(dict.fromkeys(parts.tolist()))}
    parts = np.array([numbers[each] for each in parts.tolist()])
    runs = 1 + int(np.sum(np.diff(parts) < 0))
    options = split_options(np.bincount(parts).tolist(), runs)
    return options if np.array_equal(_part_of_each_row(len(parts), **options), parts) else None


def rearranged(
    rules: Sequence[Muon], rows: Sequence[int], move: Callable[[list[Any]], list[Any]]
) -> list[dict[str, Any]] | None:
    """Return the options of each matrix that `move` makes from matrices with so many rows.

    There are none if a part would be divided, or if no split describes the result.
    """
    sources: list[NumpyArray] = []
    for rule, count in zip(rules, rows, strict=True):
        parts = _part_of_each_row(count, rule.output_split, rule.output_interleave)
        if rule.inputs_first or (rule.scale_by_last_part and np.ptp(np.bincount(parts))):
            return None
        sources.append(parts + sum(map(len, sources)))
    results = list(map(np.asarray, move(sources)))
    if sum(len(np.unique(x)) for x in results) != sum(len(np.unique(x)) for x in sources):
        return None
    found = [WHOLE | options for options in map(_options_for, results) if options]
    return found if len(found) == len(results) else None
