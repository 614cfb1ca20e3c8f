"""The separate matrices in one parameter: experts, the layers of a fused one, or heads."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polyopt.model.arrays import Shape
from polyopt.rule import Array, Namespace


def _period(sizes: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """Return the shortest run of proportions that repeats to give the sizes, and how often."""
    sizes, count = tuple(each // math.gcd(*sizes) for each in sizes), len(sizes)
    length = next(n for n in range(1, count + 1) if sizes == sizes[:n] * (count // n))
    return sizes[:length], count // length


def split_options(sizes: Sequence[int], interleave: int = 1) -> dict[str, Any]:
    """Return Muon's options for layers with so many outputs each, in their shortest spelling."""
    period, repeats = _period(sizes)
    split = repeats if len(period) == 1 else period * repeats
    return {"output_split": split, "output_interleave": interleave}


def _reshaped(xp: Namespace, x: Array, shape: Shape) -> Array:
    return x if tuple(x.shape) == shape else xp.reshape(x, shape)


def _swapped(xp: Namespace, x: Array, shape: tuple[int, int, int, int]) -> Array:
    """See an array with four axes, and exchange the middle two. The caller reshapes the result."""
    return x if 1 in shape[1:3] else xp.permute_dims(xp.reshape(x, shape), (0, 2, 1, 3))


class Split(NamedTuple):
    """How each (out, in) matrix of a stack is divided. Parts of one shape stay in one stack."""

    outputs: int | tuple[int, ...]  # the number of equal parts, or their proportions
    interleave: int  # The rows are so many runs, each with an equal share of every part.
    inputs: int

    @property
    def divides(self) -> bool:
        return self.outputs != 1 or self.inputs != 1

    def _proportions(self) -> tuple[tuple[int, ...], int]:
        return ((1,), self.outputs) if isinstance(self.outputs, int) else _period(self.outputs)

    @property
    def fewest_rows(self) -> int:
        """The number of rows must be a multiple of this."""
        period, repeats = self._proportions()
        return sum(period) * repeats * self.interleave

    def parts(self, xp: Namespace, x: Array) -> list[Array]:
        """Return stacks with three axes, given any number of matrices."""
        *stack, rows, columns = x.shape
        (period, repeats), unit = self._proportions(), rows // self.fewest_rows
        count, width = math.prod(stack) * repeats, columns // self.inputs
        x = _reshaped(xp, x, (count * self.interleave, unit * sum(period), columns))
        parts, start = [], 0
        for share in (unit * each for each in period):
            part = x[:, start : start + share, :] if len(period) > 1 else x
            part = _swapped(xp, part, (count // repeats, self.interleave, repeats, share * columns))
            part = _swapped(xp, part, (count, share * self.interleave, self.inputs, width))
            parts.append(_reshaped(xp, part, (count * self.inputs, share * self.interleave, width)))
            start += share
        return parts

    def joined(self, xp: Namespace, parts: Sequence[Array], shape: Shape) -> Array:
        """Undo `parts`."""
        repeats, columns, pieces = self._proportions()[1], shape[-1], []
        for part in parts:
            count, rows, width = part.shape
            count, share = count // self.inputs, rows // self.interleave
            part = _swapped(xp, part, (count, self.inputs, rows, width))
            part = _swapped(xp, part, (count // repeats, repeats, self.interleave, share * columns))
            pieces.append(_reshaped(xp, part, (count * self.interleave, share, columns)))
        return _reshaped(xp, xp.concat(pieces, axis=1) if len(pieces) > 1 else pieces[0], shape)
