"""Cut a program into stages, which hand values to each other in arrays of their own."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from polyopt.compiler.ir import (
    REDUCTIONS,
    UNIT,
    Labels,
    NotFusableError,
    Operand,
    Operation,
    Program,
    parameter_axes,
    renumbered,
)
from polyopt.model.arrays import working_dtype


class Link(NamedTuple):
    """The array that holds a node's value, with its long axes in the parameter's order."""

    node: int
    number: int  # among the program's links
    dtype: str

    @property
    def operand(self) -> Operand:
        return Operand("link", str(self.number))


def _ordered(labels: Labels, axis_of: Mapping[int, int]) -> Labels:
    if any(label != UNIT and label not in axis_of for label in labels):
        raise NotFusableError("one of its arrays has an axis that the parameter lacks")
    return tuple(sorted((label for label in labels if label != UNIT), key=axis_of.__getitem__))


def cut(
    program: Program,
    read: Sequence[Link],
    write: Sequence[Link],
    *,
    results: Sequence[tuple[int, int]] = (),
    axes_from: Program | None = None,
) -> Program:
    """Return the stage that takes some nodes from arrays, and leaves others in arrays.

    It also has `results`, which are among the program's own.
    """
    axis_of, links = parameter_axes(axes_from or program), {each.node: each for each in read}
    operations: list[Operation] = []

    def add(operation: Operation) -> int:
        operations.append(operation)
        return len(operations) - 1

    def array(link: Link) -> int:
        labels = _ordered(program.operations[link.node].labels, axis_of)
        return add(
            Operation("input", (), working_dtype(link.dtype), labels, (link.operand, link.dtype))
        )

    def arranged(node: int, like: Operation) -> int:
        dtype, labels = operations[node].dtype, operations[node].labels
        long, wanted = (tuple(n for n in each if n != UNIT) for each in (labels, like.labels))
        if long != wanted:
            node = add(Operation("view", (node,), dtype, long))
            node = add(Operation("permute", (node,), dtype, wanted, tuple(map(long.index, wanted))))
        if operations[node].labels != like.labels:
            node = add(Operation("view", (node,), dtype, like.labels))
        if dtype != like.dtype:
            node = add(Operation("convert", (node,), like.dtype, like.labels))
        return node

    nodes: list[int] = []
    for node, operation in enumerate(program.operations):
        if node in links:
            nodes.append(arranged(array(links[node]), operation))
            continue
        operation = renumbered(operation, nodes)
        if operation.op == "addmm":
            operation = operation._replace(
                detail=tuple(n if n is None else nodes[n] for n in operation.detail)
            )
        nodes.append(add(operation))
    pairs = []
    for link in write:
        target = array(link)
        pairs.append((target, arranged(nodes[link.node], operations[target])))
    pairs += [(nodes[old], nodes[new]) for old, new in results]
    return Program(tuple(operations), tuple(pairs), program.rank)


class Total(NamedTuple):
    """A reduction's result on one shard. It may be but a part of the whole's."""

    link: Link
    op: str
    over: tuple[int, ...]  # the dimensions of the grid along which the other parts lie


class Stage(NamedTuple):
    """A program that reads the totals of the earlier stages."""

    program: Program
    totals: tuple[Total, ...]


@functools.lru_cache(maxsize=1024)
def split_at_reductions(program: Program, cuts: tuple[frozenset[int], ...]) -> tuple[Stage, ...]:
    """Return the stages for a parameter of which each dimension of a grid cuts some axes.

    A mean over several shards is left as a sum, since only the whole knows by what to divide.
    """
    axis_of, operations = parameter_axes(program), list(program.operations)
    level: dict[int, int] = {}
    totals: list[Total] = []
    for node in program.needed():
        op, arguments, _, _, detail = operation = operations[node]
        level[node] = max((level[each] for each in arguments), default=0) + (op in REDUCTIONS)
        if op in REDUCTIONS:
            reduced = [axis_of.get(operations[arguments[0]].labels[at]) for at in detail]
            over = tuple(dim for dim, axes in enumerate(cuts) if axes.intersection(reduced))
            totals.append(Total(Link(node, len(totals), "float64"), op, over))
            operations[node] = operation._replace(op="sum" if over and op == "mean" else op)
    program, last = program._replace(operations=tuple(operations)), max(level.values(), default=0)
    stages = []
    for number in range(last + 1):
        read = [each.link for each in totals if level[each.link.node] <= number]
        made = tuple(each for each in totals if level[each.link.node] == number + 1)
        results = program.results if number == last else ()
        stages.append(Stage(cut(program, read, [t.link for t in made], results=results), made))
    return tuple(stages)
