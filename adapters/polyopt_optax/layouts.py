"""How a Flax parameter's axes map to those of its torch twin, which is what a rule expects."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from polyopt import Rule
from polyopt.adapter import Spec, traits

# The stored axes in torch's order. The axes of an inner tuple are merged into one.
Axes: TypeAlias = Sequence[int | Sequence[int]]
Layouts: TypeAlias = str | Mapping[str, str | Axes] | None
# A masked parameter has a name, but no shape.
Shapes: TypeAlias = Mapping[str, tuple[int, ...] | None]

# These have "conv" in their names too, but other axes than a convolution.
_NO_CONVOLUTION = re.compile("transp|deconv|upconv|local|scan|vmap")


class Layout(NamedTuple):
    """A stored shape, and the stored axes that make up each axis that the rule sees."""

    shape: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    @property
    def order(self) -> list[int]:
        return [axis for group in self.groups for axis in group]

    def to_rule(self, x: Any) -> Any:
        sizes = [math.prod(self.shape[axis] for axis in group) for group in self.groups]
        return x.transpose(self.order).reshape(sizes)

    def to_stored(self, x: Any) -> Any:
        inverse = [self.order.index(axis) for axis in range(len(self.shape))]
        return x.reshape([self.shape[axis] for axis in self.order]).transpose(inverse)


def layouts_for(rule: Rule, shapes: Shapes, stated: Layouts) -> dict[str, Layout]:
    """Return each parameter's layout. Axes move only if the rule would notice."""
    patterns = {"*": stated} if isinstance(stated, str) else stated or {}
    for pattern in patterns:
        if shapes and not any(fnmatch.fnmatchcase(name, pattern) for name in shapes):
            raise ValueError(
                f"The pattern {pattern!r} in layouts matches no parameter. Their names are like "
                f"{list(shapes)[-1]!r}, and * is a wildcard."
            )
    layouts = {}
    for name, shape in shapes.items():
        if shape is None:
            continue
        as_stored = _layout(name, shape, "torch")
        given = next((x for key, x in patterns.items() if fnmatch.fnmatchcase(name, key)), None)
        axes = _flax_axes(name, shapes) if given is None else given
        layout = as_stored if axes is None else _layout(name, shape, axes)
        if len(shape) < 2:
            layouts[name] = as_stored
            continue
        found = traits(rule, Spec(shape, "float32"))
        if found.oriented and axes is None:
            raise ValueError(
                f"{rule.name} treats a parameter's axes differently, and the name of {name!r}, of "
                f"shape {shape}, does not tell which is which. Pass layouts={{{name!r}: 'flax'}} "
                "if it is stored as (spatial..., in, out), 'torch' if as (out, in, spatial...), "
                "or its axes in torch's order. * is a wildcard."
            )
        if getattr(rule, "inputs_first", False) and given is None and layout != as_stored:
            raise ValueError(
                f"{name!r} is transposed for {rule.name}, and inputs_first=True would undo that. "
                "Leave the option out, or pass layouts='torch'."
            )
        notices = found.oriented or (found.reads_rank and len(layout.groups) == 1)
        layouts[name] = layout if notices else as_stored
    return layouts


def _layout(name: str, shape: tuple[int, ...], axes: str | Axes) -> Layout:
    rank = len(shape)
    if axes == "flax" and rank > 1:
        axes = (rank - 1, rank - 2, *range(rank - 2))
    elif axes in ("flax", "torch"):
        axes = range(rank)
    if isinstance(axes, Sequence) and not isinstance(axes, str):
        layout = Layout(shape, tuple(tuple(x) if isinstance(x, Sequence) else (x,) for x in axes))
        if len(layout.order) == rank and set(layout.order) == set(range(rank)):
            return layout
    raise ValueError(
        f"The layout of {name!r}, of shape {shape}, must be 'flax', 'torch' or a tuple with each "
        f"of its {rank} axes once, not {axes!r}."
    )


def _flax_axes(name: str, shapes: Shapes) -> str | Axes | None:
    """Return the layout that Flax's names imply, or None if they leave it open."""
    *modules, leaf = name.split(".")
    rank = len(shapes[name] or ())
    if rank == 2 and leaf in ("embedding", "kernel"):
        return "torch" if leaf == "embedding" else "flax"
    if modules and _is_attention(modules[:-1], shapes):
        if modules[-1] in ("query", "key", "value"):
            return {("kernel", 3): ((1, 2), 0), ("bias", 2): ((0, 1),)}.get((leaf, rank))
        if (modules[-1], leaf, rank) == ("out", "kernel", 3):
            return (2, (0, 1))
    # By its shape, a convolution's kernel could be a transposed one's, or scanned Dense layers'.
    module = next((each.lower() for each in reversed(modules) if not each.isdigit()), "")
    is_convolution = "conv" in module and not _NO_CONVOLUTION.search(module)
    bias = shapes.get(".".join([*modules, "bias"])) or ()
    return "flax" if leaf == "kernel" and is_convolution and len(bias) < 2 else None


def _is_attention(modules: list[str], shapes: Shapes) -> bool:
    names = [".".join([*modules, each, "kernel"]) for each in ("query", "key", "value", "out")]
    if not all(name in shapes for name in names):
        return False
    query, out = shapes[names[0]], shapes[names[-1]]
    return query is None or out is None or query[1:] == out[:2]
