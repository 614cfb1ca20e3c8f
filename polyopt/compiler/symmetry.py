"""Find the matrix products whose results are symmetric, so that half of each is enough."""

import functools

from polyopt.compiler.ir import PRODUCTS, UNIT, Program


def _is_transpose(program: Program, node: int, of: int) -> bool:
    op, arguments, _, labels, order = program.operations[node]
    rank = len(labels)
    return (op, arguments, order) == ("permute", (of,), (*range(rank - 2), rank - 1, rank - 2))


def _is_constant_along(program: Program, node: int, axes: slice) -> bool:
    return set(program.operations[node].labels[axes]) <= {UNIT}


def _is_gram(program: Program, left: int, right: int) -> bool:
    """Whether a product is X X^T or X^T X, or X D X^T with a diagonal D."""
    if _is_transpose(program, left, right) or _is_transpose(program, right, left):
        return True
    op, arguments, *_ = program.operations[left]
    return op == "multiply" and any(
        _is_transpose(program, right, x) and _is_constant_along(program, scale, slice(-2, -1))
        for x, scale in (arguments, arguments[::-1])
    )


@functools.lru_cache(maxsize=1024)
def symmetric_products(program: Program) -> frozenset[int]:
    """Return the nodes "matmul" and "addmm" whose first two arguments have a symmetric product.

    Those are the Gram matrices, and the products of two polynomials in one Gram matrix, which
    commute.
    """
    found = set()
    variable: dict[int, int] = {}  # for each such polynomial, its Gram matrix
    for node in program.needed():
        op, arguments, *_ = program.operations[node]
        terms = [x for x in arguments if not _is_constant_along(program, x, slice(-2, None))]
        if op in PRODUCTS:
            left, right, *addend = arguments[:3]
            if left in variable and variable[left] == variable.get(right):
                found.add(node)
                if all(variable.get(each) == variable[left] for each in addend):
                    variable[node] = variable[left]
            elif _is_gram(program, left, right):
                found.add(node)
                if not addend:
                    variable[node] = node
        elif (op, len(terms)) in (("add", 2), ("subtract", 2), ("multiply", 1), ("negative", 1)):
            grams = {variable.get(each, -1) for each in terms}
            if len(grams) == 1 and -1 not in grams:
                variable[node] = grams.pop()
    return frozenset(found)
