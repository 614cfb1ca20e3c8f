"""What polyopt's own optimizers save under ZeRO beside flat vectors, as each parameter's own."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.formats.arrays import Joined
from polyopt.formats.refusals import quoted
from polyopt.formats.schema import FieldError
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY, read_metadata
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.frameworks.torch.optimizers import own_dialect
from polyopt.frameworks.torch.state_dict import PIECES, counter_names, layout_of, plain_value
from polyopt.model.arrays import Shape, Spec, dtype_name
from polyopt.model.groups import ParamGroup
from polyopt.model.quantize import CODES, coded_shape
from polyopt.rule import from_record


def metadata_by_parameter(text: Any, counts: Sequence[int], first: int) -> str:
    """Repeat each flat partition's row in a group's entry, for each of its parameters.

    `first` is the place of the group's first parameter among all, which chose its random bits.
    """
    progress = read_metadata(text).progress
    if progress.keys() != set(map(str, range(len(counts)))):
        raise FieldError(f"a group's {KEY!r} entry must list its {len(counts)} flat partitions")
    entry, rows = json.loads(text), list[Any]()
    for label in (str(at) for at, count in enumerate(counts) for _ in range(count)):
        row, precision = entry["parameters"][label], progress[label].precision
        rows.append([*row[:4], precision.stream(first + len(rows))] if precision.is_random else row)
    return json.dumps(entry | {"parameters": dict(enumerate(rows))})


def _group(saved: Mapping[str, Any], tree: Any, context: ReadContext) -> ParamGroup[Any]:
    """Return enough of a group to tell the keys and shapes of its state."""
    if KEY in saved:
        written = next(iter(read_metadata(saved[KEY]).rules.values()))
        rule = from_record({**written, "options": {**written["options"], "lr": 1}}, context.classes)
        return ParamGroup(rule, [], dialect=own_dialect(rule, False))
    for native in [context.stated] if context.stated else FRAMEWORK.candidates(tree):
        given = {key: plain_value(x) for key, x in saved.items() if key in native.dialect.arguments}
        return ParamGroup(native.rule(given), [], dialect=native.dialect)
    raise FieldError(f"the state has {PIECES!r}, which only polyopt's optimizers save")


def _whole(place: str, pieces: Sequence[Any], shape: Shape) -> Joined:
    """Each holder has the next range of a tensor's elements, or a single number whole."""
    types = {dtype_name(x.dtype) if isinstance(x, np.ndarray) else None for x in pieces}
    if len(types) != 1 or None in types:
        raise FieldError(f"the ranks' pieces of {place} must be tensors of one type")
    shape = coded_shape(shape) if types <= set(CODES) else shape
    parts = [each.reshape(-1) for each in (pieces[:1] if math.prod(shape) == 1 else pieces)]
    if sum(map(len, parts)) != math.prod(shape):
        raise FieldError(f"the ranks' pieces of {place} must add up to the shape {shape}")
    return Joined(shape, parts[0].dtype, parts)


def _entries(
    name: str, held: Sequence[Mapping[str, Any]], group: ParamGroup[Any], shape: Shape
) -> Iterator[tuple[str, Any]]:
    """`held` has each holder's pieces, under the rule's names for its state."""
    layout = layout_of(group, Spec(shape, "float32"))
    fields = {each.sources[0]: each for each in layout.fields if each.sources}
    scalars = {state: key for key, state in counter_names(layout).items()}
    for state in sorted(set[str]().union(*held)):
        place = f"{quoted(state)} of {quoted(name)}"
        if state in fields:
            pieces = [each.get(state) for each in held]
            yield fields[state].entry.key, _whole(place, pieces, fields[state].spec.shape)
        elif state not in scalars:
            raise FieldError(f"{place} is no state of {group.rule.name}")
        elif state in held[0]:  # The partition's own entry has it otherwise.
            yield scalars[state], held[0][state]


def join_pieces(
    tree: Any,
    pieces: Mapping[str, Sequence[Mapping[str, Any]]],
    weights: Mapping[str, Any],
    context: ReadContext,
) -> None:
    """Complete a state dict that is keyed by name with the state that was not flat."""
    for saved in tree["param_groups"]:
        if names := [name for name in saved["params"] if name in pieces]:
            group = _group(saved, tree, context)
            for name in names:
                tree["state"][name].update(_entries(name, pieces[name], group, weights[name].shape))
