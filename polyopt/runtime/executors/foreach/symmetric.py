"""Compute a symmetric product's lower half, in panels of columns, and mirror it."""

from polyopt.model.arrays import Spec
from polyopt.rule import Array
from polyopt.runtime.backend import Backend

# On smaller matrices the calls cost more than they save, and for shorter sums the mirroring does.
_FEWEST_ROWS, _SHORTEST_SUM = 512, 256
_PANELS, _NARROWEST, _ALIGNMENT = 8, 96, 32


def pays(rows: int, inner: int) -> bool:
    """Whether halving is quicker for the product of a (rows, inner) matrix and another."""
    return rows >= _FEWEST_ROWS and inner >= _SHORTEST_SUM


def symmetric_product(
    backend: Backend, x: Array, y: Array, dtype: str, alpha: float = 1, start: Array = None
) -> Array:
    """Return `start + alpha * (x @ y)`. It overwrites `start`, which need not be symmetric."""
    size = x.shape[-2]
    width = max(_NARROWEST, size // _PANELS // _ALIGNMENT * _ALIGNMENT)
    result = backend.empty(Spec((*x.shape[:-1], size), dtype), x) if start is None else start
    for first in range(0, size, width):
        last = first + width
        panel = x[..., first:, :] @ y[..., first:last]
        if alpha != 1:
            panel *= alpha
        mirrored = backend.xp.matrix_transpose(panel[..., width:, :])
        places = result[..., first:, first:last], result[..., first:last, last:]
        for place, values in zip(places, (panel, mirrored), strict=True):
            if start is None:
                place[...] = values
            else:
                place += values
    return result
