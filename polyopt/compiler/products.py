"""Matrix products, which go to the framework, and the kernels on either side of them."""

import functools
from collections import Counter
from typing import NamedTuple

from polyopt.compiler.program import PRODUCTS, UNIT, VIEWS, Program, Record
from polyopt.compiler.stages import Link, cut

_UNFUSED = PRODUCTS | {"reshape", "remainder", "floor_divide"}


def use_counts(program: Program) -> Counter[int]:
    """Count how often each node is an argument or a result."""
    uses = Counter(new for _, new in program.changes)
    uses.update(each for node in program.needed() for each in program.records[node].arguments)
    return uses


def scaled(program: Program, uses: Counter[int], node: int) -> tuple[int | None, int]:
    """Return a number's node and the node that it multiplies, if that is all that `node` is for."""
    op, arguments, *_ = program.records[node]
    if op == "multiply" and uses[node] == 1:
        for factor, other in (arguments, arguments[::-1]):
            if program.records[factor].op == "number" != program.records[other].op:
                return factor, other
    return None, node


def is_narrow(program: Program, node: int) -> bool:
    """Whether a float32 node is known to hold only values that bfloat16 has."""
    op, arguments, _, _, detail = program.records[node]
    if op in VIEWS or op == "reshape":
        return is_narrow(program, arguments[0])
    return op == "round_bfloat16" or (op == "input" and detail[1] == "bfloat16")


@functools.lru_cache(maxsize=1024)
def join_products(program: Program) -> Program:
    """Turn `b * z + a * (x @ y)` into the node "addmm".

    Its arguments are x, y, z, and its detail the nodes of a and b, or None for 1.
    """
    records, uses = list(program.records), use_counts(program)
    for node, record in enumerate(program.records):
        for term, rest in (record.arguments, record.arguments[::-1]) if record.op == "add" else ():
            (a, product), (b, z) = scaled(program, uses, term), scaled(program, uses, rest)
            operands = (*records[product].arguments, z)
            matrices = all(len(records[each].labels) == 2 for each in (*operands, node))
            spans = UNIT not in records[product].labels
            if records[product].op == "matmul" and uses[product] == 1 and matrices and spans:
                factors = [each for each in (a, b) if each is not None]
                arguments = (*operands, *factors)
                records[node] = Record("addmm", arguments, record.dtype, record.labels, (a, b))
                break
    return program._replace(records=tuple(records))


class Stages(NamedTuple):
    """A program in three parts. Only the last writes to the user's arrays."""

    before: Program  # writes `operands`
    middle: Program  # from the first product to the last; it reads those, and writes `products`
    after: Program
    operands: tuple[Link, ...]
    products: tuple[Link, ...]


def _middle(program: Program) -> set[int]:
    """Return the nodes that no kernel can compute, and all that lie between two of them."""
    records, live = program.records, program.needed()
    unfused = {
        node
        for node in live
        if records[node].op in _UNFUSED
        or "bfloat16" in [records[each].dtype for each in (node, *records[node].arguments)]
    }
    earlier, later, middle = set(program.needed(unfused)), set(unfused), set(unfused)
    for node in live:
        op, arguments, *_ = records[node]
        if later.intersection(arguments):
            later.add(node)
            # A product rounds its own result, and the copy that follows can transpose it.
            finishes = (op in VIEWS or op == "round_bfloat16") and arguments[0] in middle
            if node in earlier or finishes:
                middle.add(node)
    return middle


@functools.lru_cache(maxsize=1024)
def split_at_products(program: Program, narrow: bool) -> Stages:
    """Return the parts of a program. With `narrow`, they pass rounded values as bfloat16."""
    program = join_products(program)
    records, live, middle = program.records, program.needed(), _middle(program)
    entering = {each for node in middle for each in records[node].arguments} - middle
    used = [each for node in live if node not in middle for each in records[node].arguments]
    leaving = middle.intersection([*used, *(new for _, new in program.changes)])

    def source(node: int) -> int:  # A kernel writes an array once, whatever its views.
        return source(records[node].arguments[0]) if records[node].op in VIEWS else node

    def stored(node: int) -> str:
        if narrow and is_narrow(program, node):
            return "bfloat16"
        return "float64" if records[node].dtype == "float64" else "float32"

    operands = sorted({source(n) for n in entering if records[source(n)].op != "number"})
    links = [
        Link(node, number, stored(node))
        for number, node in enumerate([*operands, *sorted(leaving)], program.array_count)
    ]
    given, made = tuple(links[: len(operands)]), tuple(links[len(operands) :])
    # To a kernel the axes inside the middle mean nothing, so their nodes must tie no labels.
    inert = [each._replace(op="reshape") if n in middle else each for n, each in enumerate(records)]
    outer = program._replace(records=tuple(inert))
    return Stages(
        cut(outer, (), given, final=False),
        cut(program, given, made, final=False, axes_from=outer),
        cut(outer, made, (), final=True),
        given,
        made,
    )
