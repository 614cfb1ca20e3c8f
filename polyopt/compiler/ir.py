"""The program that a trace gives, and that every printer reads.

Every axis longer than 1 carries a label. A parameter's axes are labelled by their position; other
axes get fresh labels, which broadcasting ties to the parameter's. That is how the row and the
column statistics of a square matrix are told apart.
"""

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from polyopt.model.arrays import Shape

UNIT = -1  # the label of an axis of length 1
Labels: TypeAlias = tuple[int, ...]

# An update's arrays are numbered: the parameter, its gradient, the state in order, the
# half-precision parameter if the first is its master copy, and the clipping factor if there is one.
# `inlining` and `storing` add theirs after these.
PARAM, GRAD, FIRST_STATE = 0, 1, 2

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
REDUCTIONS = frozenset({"sum", "mean", "max", "min"})
VIEWS = frozenset({"permute", "view"})  # These reorder axes, or add and drop those of length 1.
PRODUCTS = frozenset({"matmul", "addmm"})
# The framework computes these. "eigh" and "qr" give a pair, and "part" is one of the two.
LINEAR_ALGEBRA = PRODUCTS | {"eye", "eigh", "qr", "part", "argsort", "take"}
# Element by element, the result of any other operation lines up with its broadcast arguments.
REARRANGING = REDUCTIONS | VIEWS | LINEAR_ALGEBRA | {"reshape"}


class NotFusableError(Exception):
    """An update is valid but cannot run as a kernel. The message completes 'because ...'."""


class Node(NamedTuple):
    """One node. Its arguments are earlier nodes.

    The detail of an "input" is its array's number and stored type, of a "number" its place among
    the prologue's, of a reduction its axes, of "permute" the new order, of "take" its axis, and of
    "argsort" its axis and whether it descends.
    """

    op: str
    arguments: tuple[int, ...]
    dtype: str
    labels: Labels
    detail: Any = None


class Program(NamedTuple):
    """The structure of an update. It holds no option's value, so it is the key of its kernel."""

    records: tuple[Node, ...]
    results: tuple[tuple[int, int], ...]  # the node of an input, and the node that replaces it
    rank: int

    @property
    def array_count(self) -> int:
        return 1 + max(int(each.detail[0]) for each in self.records if each.op == "input")

    @property
    def changes(self) -> list[tuple[int, int]]:
        """The results that are not simply their input."""
        return [(old, new) for old, new in self.results if old != new]

    @property
    def has_linear_algebra(self) -> bool:
        return self.uses(LINEAR_ALGEBRA)

    def uses(self, ops: Container[str]) -> bool:
        return any(self.records[node].op in ops for node in self.needed())

    def needed(self, nodes: Iterable[int] | None = None) -> list[int]:
        """Return, in order, these nodes or else the changed ones, and all that they depend on."""
        found = set(itertools.chain(*self.changes) if nodes is None else nodes)
        for node in reversed(range(len(self.records))):
            if node in found:
                found.update(self.records[node].arguments)
        return sorted(found)


def shape_of(labels: Labels, extents: Sequence[int]) -> Shape:
    return tuple([1 if label == UNIT else extents[label] for label in labels])


def renumbered(record: Node, nodes: Mapping[int, int] | Sequence[int]) -> Node:
    """Return a record for another program, in which its arguments are `nodes[argument]`."""
    return record._replace(arguments=tuple([nodes[each] for each in record.arguments]))


def parameter_axes(program: Program) -> dict[int, int]:
    """Map each label to the parameter axis that broadcasting tied it to."""
    records = program.records
    lined_up = [each for each in records if each.op not in REARRANGING]
    meetings = [(each, records[argument]) for each in lined_up for argument in each.arguments]
    meetings += [(records[old], records[new]) for old, new in program.results]
    pairs = {
        pair[::order]
        for one, other in meetings
        for pair in zip(one.labels[::-1], other.labels[::-1], strict=False)
        for order in (1, -1)
        if UNIT not in pair
    }
    axis_of = {axis: axis for axis in range(program.rank)}
    while found := {
        new: axis_of[old] for old, new in pairs if old in axis_of and new not in axis_of
    }:
        axis_of |= found
    crossed = any(axis_of.get(one) != axis_of.get(other) for one, other in pairs)
    for each in lined_up:
        axes = [axis_of[label] for label in each.labels if label in axis_of]
        crossed |= len(set(axes)) < len(axes)
    if crossed:
        raise NotFusableError("it pairs one axis of the parameter with another")
    return axis_of
