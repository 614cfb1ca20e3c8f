"""The program that a trace gives, and that every printer reads.

Every axis longer than 1 carries a label. A parameter's axes are labelled by their position; other
axes get fresh labels, which broadcasting ties to the parameter's. That is how the row and the
column statistics of a square matrix are told apart.
"""

import itertools
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from polyopt.model.arrays import Shape

UNIT = -1  # the label of an axis of length 1
Labels: TypeAlias = tuple[int, ...]


class Operand(NamedTuple):
    """The name of an array that a step reads or writes. `key` tells those of one role apart."""

    role: Literal[
        "param",  # the weights that the rule updates, which are the master weights if there are any
        "grad",
        "state",
        "half",  # the half-precision parameter beside master weights
        "factor",  # by which clipping multiplies the gradient
        "count",  # This and the next two are operands where the device does the scalar arithmetic.
        "option",
        "scalar",
        "total",  # a sum over the parameter, which a stage leaves for all parameters to share
        "link",  # a value that one stage of a program hands to the next
        "index",  # each element's place in its stream of random bits or, as `PLACE`, in the whole
        "scale",  # those of the blocks of int8 state
    ]
    key: str = ""

    @property
    def is_array(self) -> bool:
        """Whether it is the parameter, its gradient or its state, and not one of their helpers."""
        return self.role in ("param", "grad", "state", "half")


PARAM, GRAD, HALF, FACTOR = Operand("param"), Operand("grad"), Operand("half"), Operand("factor")
STEP_COUNT, LR, INDEX = Operand("count"), Operand("option", "lr"), Operand("index")
PLACE = Operand("index", "place")
PARAM_NODE = 0  # Every program begins with the input `PARAM`, whose axes its loops follow.

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
REDUCTIONS = frozenset({"sum", "mean", "max", "min"})
VIEWS = frozenset({"permute", "view"})  # These reorder axes, or add and drop those of length 1.
PRODUCTS = frozenset({"matmul", "addmm"})
DECOMPOSITIONS = frozenset(
    {"eigh", "qr", "svd"}
)  # Each gives several arrays, and "part" picks one.
# Their arguments are the parts of a seed. "noise" has the parameter's axes, so kernels can draw it.
RANDOM = frozenset({"noise", "random"})
# The framework computes these.
LINEAR_ALGEBRA = (
    PRODUCTS | DECOMPOSITIONS | {"part", "solve", "eye", "triu", "argsort", "take", "random"}
)
RESHAPING = frozenset({"reshape", "slice", "concat"})  # Their results have axes of their own.
# Element by element, the result of any other operation lines up with its broadcast arguments.
REARRANGING = REDUCTIONS | VIEWS | LINEAR_ALGEBRA | RESHAPING | RANDOM


class NotFusableError(Exception):
    """An update is valid but cannot run as a kernel. The message completes 'because ...'."""


class Operation(NamedTuple):
    """One node. Its arguments are earlier nodes.

    The detail of an "input" is its `Operand` and its stored type, of a "number" its place among
    the prologue's, of a reduction its axes, of "permute" the new order, of "take" and "concat"
    their axis, of "slice" its starts, of "argsort" its axis and whether it descends, of "triu" its
    diagonal, of "svd" whether its matrices are full, and of random numbers their distribution.
    """

    op: str
    arguments: tuple[int, ...]
    dtype: str
    labels: Labels
    detail: Any = None


class Program(NamedTuple):
    """The structure of an update. It holds no option's value, so it is the key of its kernel."""

    operations: tuple[Operation, ...]
    results: tuple[tuple[int, int], ...]  # the node of an input, and the node that replaces it
    rank: int

    @property
    def param_labels(self) -> Labels:
        return self.operations[PARAM_NODE].labels

    def operand(self, node: int) -> Operand:
        """Return the name of an input."""
        operand: Operand = self.operations[node].detail[0]
        return operand

    def inputs(self) -> dict[Operand, int]:
        """Return the node of each input that is read or written."""
        needed = (node for node in self.needed() if self.operations[node].op == "input")
        return {self.operand(node): node for node in needed}

    @property
    def changes(self) -> list[tuple[int, int]]:
        """The results that are not simply their input."""
        return [(old, new) for old, new in self.results if old != new]

    @property
    def has_linear_algebra(self) -> bool:
        return self.uses(LINEAR_ALGEBRA)

    def uses(self, ops: Container[str]) -> bool:
        return any(self.operations[node].op in ops for node in self.needed())

    def needed(self, nodes: Iterable[int] | None = None) -> list[int]:
        """Return, in order, these nodes or else the changed ones, and all that they depend on."""
        found = set(itertools.chain(*self.changes) if nodes is None else nodes)
        for node in reversed(range(len(self.operations))):
            if node in found:
                found.update(self.operations[node].arguments)
        return sorted(found)


def shape_of(labels: Labels, extents: Sequence[int]) -> Shape:
    return tuple([1 if label == UNIT else extents[label] for label in labels])


def renumbered(operation: Operation, nodes: Mapping[int, int] | Sequence[int]) -> Operation:
    """Return a operation for another program, in which its arguments are `nodes[argument]`."""
    return operation._replace(arguments=tuple([nodes[each] for each in operation.arguments]))


def parameter_axes(program: Program) -> dict[int, int]:
    """Map each label to the parameter axis that broadcasting tied it to."""
    operations = program.operations
    lined_up = [each for each in operations if each.op not in REARRANGING]
    meetings = [(each, operations[argument]) for each in lined_up for argument in each.arguments]
    meetings += [(operations[old], operations[new]) for old, new in program.results]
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
