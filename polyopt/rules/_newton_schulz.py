"""The Newton-Schulz iteration, which pushes a matrix's singular values towards 1."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from polyopt.rule import Array, Namespace
from polyopt.rules._shared import norm

Table: TypeAlias = Sequence[tuple[float, float, float]]  # a, b and c for each iteration

# Iterating on the Gram matrix saves work from an aspect ratio of 1.5 on, but takes more calls.
_LEAST_ASPECT, _SHORTEST_SIDE = 2, 32
# Iterations multiply a small singular value by their a's, and the Gram matrix's rounding errors by
# the square of that. These limits on the product keep the error near that of the usual iteration.
# The first run may be longer: its matrix has norm 1, and so has smaller errors than the later ones.
_FIRST_GROWTH, _LATER_GROWTH = 42.0, 14.0


def _runs(table: Table) -> list[Table]:
    """Divide the iterations into runs, each of which computes the Gram matrix anew."""
    runs: list[list[tuple[float, float, float]]] = []
    growth = 0.0
    for row in table:
        growth *= max(abs(row[0]), 1.0)
        if not runs or growth > (_LATER_GROWTH if len(runs) > 1 else _FIRST_GROWTH):
            runs.append([])
            growth = max(abs(row[0]), 1.0)
        runs[-1].append(row)
    return list(runs)


def _run(xp: Namespace, x: Array, table: Table) -> Array:
    """Take several iterations with two products of X's size. For one, it is the usual formula.

    Each multiplies X by a I + Z, where Z is a polynomial in the Gram matrix R. So R can be updated
    without X, and the factors can be collected as `diagonal` * I + `rest`.
    """
    is_tall = x.shape[-2] > x.shape[-1]
    gram = xp.matrix_transpose(x) @ x if is_tall else x @ xp.matrix_transpose(x)
    for at, (a, b, c) in enumerate(table):
        z = b * gram + c * (gram @ gram)
        if at == 0:
            diagonal, rest = a, z
        else:
            diagonal, rest = diagonal * a, (diagonal * z + a * rest) + rest @ z
        if at + 1 < len(table):
            half = a * gram + gram @ z
            gram = a * half + z @ half
    return diagonal * x + (x @ rest if is_tall else rest @ x)


def iterate(xp: Namespace, x: Array, table: Table) -> Array:
    """Iterate on a matrix or a stack, in its own type."""
    short, long = sorted(x.shape[-2:])
    pays = short >= _SHORTEST_SIDE and long >= _LEAST_ASPECT * short
    for run in _runs(table) if pays else [[row] for row in table]:
        x = _run(xp, x, run)
    return x


def _has_addmm(xp: Namespace) -> bool:
    """A bfloat16 kernel accumulates in float32 and rounds a product with its addend once.

    The standard has no such function, so elsewhere only the results are rounded.
    """
    return hasattr(xp, "addmm")


def _rounded(xp: Namespace, x: Array) -> Array:
    return xp.astype(xp.astype(x, xp.bfloat16), x.dtype)


def normalized(
    xp: Namespace, x: Array, eps: float, adds_eps: bool, in_bfloat16: bool, **over: Any
) -> Array:
    """Divide by the norm, which is at least `eps` or has that added."""

    def bounded(length: Array) -> Array:
        return length + eps if adds_eps else xp.maximum(length, eps)

    if not in_bfloat16:
        return x / bounded(norm(xp, x, **over))
    if _has_addmm(xp):
        x = xp.astype(x, xp.bfloat16)
        return x / bounded(xp.linalg.vector_norm(x, **over))
    x = _rounded(xp, xp.astype(x, xp.float32))
    return _rounded(xp, x / _rounded(xp, bounded(norm(xp, x, **over))))


def iterate_in_bfloat16(xp: Namespace, x: Array, table: Table) -> Array:
    """Take the usual iteration, and round each intermediate matrix where torch's class does."""
    if x.shape[-2] > x.shape[-1]:  # The result is the same either way, and X X^T is smaller.
        return xp.matrix_transpose(iterate_in_bfloat16(xp, xp.matrix_transpose(x), table))
    for a, b, c in table:
        gram = x @ xp.matrix_transpose(x)
        if _has_addmm(xp) and x.ndim == 2:
            x = xp.addmm(x, xp.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        else:
            gram = _rounded(xp, gram)
            x = _rounded(xp, a * x + _rounded(xp, b * gram + c * (gram @ gram)) @ x)
    return x
