"""The tensors that `weight_norm` and `spectral_norm` put in the place of a layer's weight."""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

from polyopt.model.arrays import Shape

# What a layer calls the tensor that is laid out as its weight.
WEIGHT_NAMES = ("weight", "weight_v", "weight_orig")
# Each tensor's ending in the short form, and in that of torch.nn.utils.parametrizations.
_ENDINGS = {
    "magnitude": ("_g", ".original0"),
    "direction": ("_v", ".original1"),
    "original": ("_orig", ".original"),
    "left": ("_u", ".0._u"),
    "right": ("_v", ".0._v"),
}
_SETS = ("magnitude", "direction"), ("original", "left", "right")
_LONG = re.compile(r"(?<![^.])parametrizations\.(?=\w+$)")


class Part(NamedTuple):
    """One of the tensors from which a layer computes `weight`."""

    weight: str
    role: str

    @property
    def short_name(self) -> str:
        return self.weight + _ENDINGS[self.role][0]


def parts_among(names: Collection[str]) -> dict[str, Part]:
    """Return those of the names that belong to a complete set, in either form."""
    found: dict[str, Part] = {}
    for roles in _SETS:
        for endings in zip(*(_ENDINGS[role] for role in roles), strict=True):
            for stem in (x.removesuffix(endings[0]) for x in names if x.endswith(endings[0])):
                parts = [Part(_LONG.sub("", stem), role) for role in roles]
                if all(stem + each in names for each in endings):
                    found |= zip((stem + each for each in endings), parts, strict=True)
    return found


def weight_names(names: Collection[str]) -> dict[str, str]:
    """Return the weight for which each tensor stands that is laid out as it is."""
    parts = parts_among(names).items()
    return {name: x.weight for name, x in parts if x.role in ("direction", "original")}


def magnitudes(names: Collection[str]) -> dict[str, str]:
    """Return the direction that belongs to each of weight_norm's magnitudes."""
    named = {part: name for name, part in parts_among(names).items()}
    return {
        name: named[Part(part.weight, "direction")]
        for part, name in named.items()
        if part.role == "magnitude"
    }


def possible_axes(magnitude: Shape, direction: Shape) -> list[int]:
    """Return what weight_norm's `dim` can be. A flat magnitude tells only that axis's length."""
    length, is_flat = math.prod(magnitude), len(magnitude) != len(direction)
    return [at for at, n in enumerate(direction) if n == length and (is_flat or magnitude[at] == n)]
