"""Optimizer state dicts that were saved with `flatten_optimizer_state_dict=True`.

Their keys are `state.<parameter>.<entry>` and `param_groups.<parameter>.<option>`, in the order of
the groups. Where one group ends and the next begins is not saved.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Deferred
from polyopt.formats.refusals import quoted
from polyopt.formats.schema import FieldError, validated
from polyopt.frameworks.metadata import KEY, read_metadata

_STATE, _GROUPS = "state.", "param_groups."


def _options_by_parameter(tree: Mapping[Any, Any]) -> dict[str, dict[str, Any]]:
    """Return nothing for any other dictionary, such as weights with a layer of that name."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in tree.items():
        if isinstance(key, str) and key.startswith(_GROUPS):
            name, _, option = key.removeprefix(_GROUPS).rpartition(".")
            found.setdefault(name, {})[option] = value
    values = (value for options in found.values() for value in options.values())
    if "" in found or all(isinstance(each, np.ndarray | Deferred) for each in values):
        return {}
    return {} if any("params" in options for options in found.values()) else found


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_equal(x, second[k]) for k, x in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return first is second or bool(first == second)


def _stated_size(options: Mapping[str, Any]) -> int | None:
    """Return the number of a group's parameters, where one of its options lists them."""
    if KEY in options and (rules := read_metadata(options[KEY]).rules):
        return len(rules)
    names = validated(list[Any] | None, options.get("param_names"), "param_names")
    return len(names) if names else None


def _groups(by_parameter: Mapping[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Neighbours with equal options form a group, until that has its stated size."""
    groups: list[tuple[dict[str, Any], list[str], int | None]] = []
    for name, options in by_parameter.items():
        if not groups or len(groups[-1][1]) == groups[-1][2] or not _equal(groups[-1][0], options):
            groups.append((options, [], _stated_size(options)))
        groups[-1][1].append(name)
    for options, names, size in groups:
        if KEY in options and size not in (None, len(names)):  # That entry goes by position.
            raise CheckpointError(
                f"The flattened optimizer state has {len(names)} parameters in the group of "
                f"{names[0]!r}, but its {KEY!r} entry lists {size}. Save the dictionary whole, "
                "with its keys in their order."
            )
    return [options | {"params": names} for options, names, _ in groups]


def _nested(tree: Mapping[Any, Any], by_parameter: Mapping[str, dict[str, Any]]) -> dict[Any, Any]:
    state: dict[str, dict[str, Any]] = {}
    others = {}
    for key, value in tree.items():
        if isinstance(key, str) and key.startswith(_STATE):
            # A parameter's name has dots, and so has the key of a dictionary inside its state.
            parts = key.removeprefix(_STATE).split(".")
            ends = (at for at in range(1, len(parts)) if ".".join(parts[:at]) in by_parameter)
            if (end := max(ends, default=None)) is None:
                raise CheckpointError(
                    f"The flattened optimizer state has {key!r}, but no 'param_groups.' keys for "
                    "that parameter. Save the dictionary whole."
                )
            entries = state.setdefault(".".join(parts[:end]), {})
            for part in parts[end:-1]:
                entries = entries.setdefault(part, {})
                if not isinstance(entries, dict):
                    raise FieldError(f"{quoted(key)} lies inside an entry that is no dictionary")
            entries[parts[-1]] = value
        elif not (isinstance(key, str) and key.startswith(_GROUPS)):
            others[key] = value
    return others | {"state": state, "param_groups": _groups(by_parameter)}


def unflattened(tree: Any, depth: int = 4) -> Any:
    """Return a file's tree with each flattened state dict in the usual form, keyed by name."""
    if isinstance(tree, Mapping):
        if by_parameter := _options_by_parameter(tree):
            return _nested(tree, by_parameter)
        inner = {key: unflattened(each, depth - 1) for key, each in tree.items() if depth}
        return tree if all(each is tree[key] for key, each in inner.items()) else inner
    if isinstance(tree, list | tuple) and depth:
        items = [unflattened(each, depth - 1) for each in tree]
        return tree if all(new is old for new, old in zip(items, tree, strict=True)) else items
    return tree
