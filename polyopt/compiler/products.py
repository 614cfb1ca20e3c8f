"""Linear algebra, which goes to the framework, and the kernels around and between it.

The framework computes it for all parameters of one shape at once. It also takes whatever has an
axis that the parameter lacks, such as a covariance in the state, and any reshapes, slices and
bfloat16. Elementwise work on the parameter's axes is fused before it, after it, and in between
wherever there are three operations or more.
"""

import functools
from collections import Counter, defaultdict
from typing import NamedTuple

from polyopt.compiler.ir import (
    LINEAR_ALGEBRA,
    RESHAPING,
    UNIT,
    VIEWS,
    Operation,
    Program,
    parameter_axes,
)
from polyopt.compiler.stages import Link, cut
from polyopt.compiler.tape import INDICES

_UNFUSED = LINEAR_ALGEBRA | RESHAPING | {"remainder", "floor_divide"}
_FEWEST_FUSED = 3  # operations. For fewer, copying to a kernel and back would cost more.


def use_counts(program: Program) -> Counter[int]:
    """Count how often each node is an argument or a result."""
    uses = Counter(new for _, new in program.changes)
    uses.update(each for node in program.needed() for each in program.operations[node].arguments)
    return uses


def scaled(program: Program, uses: Counter[int], node: int) -> tuple[int | None, int]:
    """Return a number's node and the node that it multiplies, if that is all that `node` is for."""
    op, arguments, *_ = program.operations[node]
    if op == "multiply" and uses[node] == 1:
        for factor, other in (arguments, arguments[::-1]):
            if program.operations[factor].op == "number" != program.operations[other].op:
                return factor, other
    return None, node


def is_narrow(program: Program, node: int) -> bool:
    """Whether a float32 node is known to hold only values that bfloat16 has."""
    op, arguments, _, _, detail = program.operations[node]
    if op in VIEWS or op == "reshape":
        return is_narrow(program, arguments[0])
    return op == "round_bfloat16" or (op == "input" and detail[1] == "bfloat16")


@functools.lru_cache(maxsize=1024)
def join_products(program: Program) -> Program:
    """Turn `b * z + a * (x @ y)` into the node "addmm".

    Its arguments are x, y, z, and its detail the nodes of a and b, or None for 1.
    """
    operations, uses = list(program.operations), use_counts(program)
    for node, operation in enumerate(program.operations):
        for term, rest in (
            (operation.arguments, operation.arguments[::-1]) if operation.op == "add" else ()
        ):
            (a, product), (b, z) = scaled(program, uses, term), scaled(program, uses, rest)
            operands = (*operations[product].arguments, z)
            matrices = len({len(operations[each].labels) for each in (*operands, node)}) == 1
            spans = UNIT not in operations[product].labels
            if operations[product].op == "matmul" and uses[product] == 1 and matrices and spans:
                factors = [each for each in (a, b) if each is not None]
                arguments = (*operands, *factors)
                operations[node] = Operation(
                    "addmm", arguments, operation.dtype, operation.labels, (a, b)
                )
                break
    return program._replace(operations=tuple(operations))


class Stages(NamedTuple):
    """Kernels that take turns with the framework. Only the last writes to the user's arrays.

    The framework's results are the `products` of each turn, and then any state with axes that the
    parameter lacks. It reads such state itself.
    """

    kernels: tuple[Program, ...]
    framework: Program
    products: tuple[tuple[Link, ...], ...]  # what follows each kernel but the last
    links: tuple[Link, ...]  # those, and what the kernels leave for the framework


def _outside(program: Program, framework: set[int]) -> Program:
    """To a kernel the framework's axes mean nothing, so its nodes must tie no labels."""
    operations = enumerate(program.operations)
    return program._replace(
        operations=tuple(x._replace(op="reshape") if n in framework else x for n, x in operations)
    )


def _with_parameter_labels(program: Program) -> Program:
    """A part of the program may lack the results that tied some label to the parameter's."""
    axis_of = parameter_axes(program)
    operations = [
        each._replace(labels=tuple([axis_of.get(label, label) for label in each.labels]))
        for each in program.operations
    ]
    return program._replace(operations=tuple(operations))


def _with_foreign_axes(program: Program, framework: set[int]) -> set[int]:
    """Add every node that has or reads an axis which is not the parameter's."""
    operations, live = program.operations, program.needed()
    while True:
        known = {UNIT, *parameter_axes(_outside(program, framework))}
        foreign = {node for node in live if not known.issuperset(operations[node].labels)}
        more = {node for node in live if foreign.intersection([node, *operations[node].arguments])}
        if more <= framework:
            return framework
        framework = framework | more


def _turns(program: Program, framework: set[int]) -> dict[int, int]:
    """Count how often the framework must hand over to a kernel before each node is known."""
    turn: dict[int, int] = {}
    for node in program.needed():
        arguments, fused = program.operations[node].arguments, node not in framework
        turn[node] = max((turn[x] + (fused and x in framework) for x in arguments), default=0)
    return turn


def _framework_nodes(program: Program) -> set[int]:
    """Return the nodes that no kernel can compute, and those between that are not worth one."""
    operations, live = program.operations, program.needed()
    found = set()
    for node in live:
        op, arguments, *_ = operations[node]
        types = {operations[each].dtype for each in (node, *arguments)}
        # A product rounds its own result, and the copy that follows can transpose it.
        finishes = (op in VIEWS or op == "round_bfloat16") and arguments[0] in found
        if op in _UNFUSED or types & {"bfloat16", INDICES} or finishes:
            found.add(node)
    while True:
        found = _with_foreign_axes(program, found)
        turn, between = _turns(program, found), defaultdict(set)
        for node in set(program.needed(found)) - found:
            between[turn[node]].add(node)
        few = [
            nodes
            for at, nodes in between.items()
            if at and sum(operations[node].op not in VIEWS for node in nodes) < _FEWEST_FUSED
        ]
        if not few:
            return found
        found = found.union(*few)


@functools.lru_cache(maxsize=1024)
def split_at_products(program: Program, narrow: bool) -> Stages:
    """Return the parts of a program. With `narrow`, they pass rounded values as bfloat16."""
    program = join_products(program)
    operations, live, framework = program.operations, program.needed(), _framework_nodes(program)
    outer, turn = _outside(program, framework), _turns(program, framework)
    own = [(old, new) for old, new in program.changes if old in framework]
    others = [(old, new) for old, new in program.results if old not in framework]
    entering = {each for node in framework for each in operations[node].arguments} - framework
    used = [each for node in live if node not in framework for each in operations[node].arguments]
    leaving = framework.intersection([*used, *(new for _, new in others)])

    def source(node: int) -> int:  # A kernel writes an array once, whatever its views.
        return source(operations[node].arguments[0]) if operations[node].op in VIEWS else node

    def stored(node: int) -> str:
        if narrow and is_narrow(program, node):
            return "bfloat16"
        return "float64" if operations[node].dtype == "float64" else "float32"

    operands = sorted({source(n) for n in entering if operations[source(n)].op != "number"})
    nodes = [*operands, *sorted(leaving, key=lambda node: (turn[node], node))]
    links = [Link(node, number, stored(node)) for number, node in enumerate(nodes)]
    given, made = links[: len(operands)], links[len(operands) :]
    turns = range(1 + max(turn[node] for node in framework))
    fused = _with_parameter_labels(outer)
    kernels = [
        cut(fused, [x for x in made if turn[x.node] < at], [x for x in given if turn[x.node] == at])
        for at in turns
    ]
    return Stages(
        (*kernels, cut(fused, made, (), results=others)),
        cut(program, given, made, results=own, axes_from=outer),
        tuple(tuple(x for x in made if turn[x.node] == at) for at in turns),
        tuple(links),
    )
