"""Compute a program's nodes with a framework's array operations, one operation a node."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from polyopt.compiler.ir import (
    LINEAR_ALGEBRA,
    PRODUCTS,
    RANDOM,
    REDUCTIONS,
    VIEWS,
    Operand,
    Operation,
    Program,
    shape_of,
)
from polyopt.compiler.products import is_narrow, use_counts
from polyopt.compiler.symmetry import symmetric_products
from polyopt.model.arrays import FLOAT_SIZES, Shape, Spec
from polyopt.model.random_numbers import draw, host_keys, keys_of
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.foreach import symmetric

_OPERATORS: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "pow": operator.pow,
    "negative": operator.neg,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "floor": lambda x: x - x % 1,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_BY_LIBRARY = LINEAR_ALGEBRA - PRODUCTS
_SHARING = VIEWS | {"reshape", "broadcast", "slice"}  # It may share its argument's memory.


def cast(backend: Backend, x: Array, source: str, target: str) -> Array:
    """Convert between stored types, some of which `xp` has no name for."""
    if source == target:
        return x
    if hasattr(backend.xp, target):
        return backend.xp.astype(x, getattr(backend.xp, target))
    result = backend.empty(Spec(tuple(x.shape), target), x)
    backend.assign(result, x)
    return result


_Steps = list[tuple[int, list[int]]]


@functools.lru_cache(maxsize=1024)
def _steps(program: Program, *turns: tuple[int, ...]) -> list[_Steps]:
    """For each turn, return the nodes to compute, each with those not needed after it."""
    turn_of: dict[int, int] = {}
    for at, wanted in enumerate(turns):
        turn_of |= {node: at for node in program.needed(wanted) if node not in turn_of}
    last_use = {each: node for node in turn_of for each in program.operations[node].arguments}
    dying: dict[int, list[int]] = {node: [] for node in turn_of}
    for node in last_use.keys() - set().union(*turns):
        dying[last_use[node]].append(node)
    return [[pair for pair in dying.items() if turn_of[pair[0]] == at] for at in range(len(turns))]


def peak_bytes(program: Program, extents: Sequence[int] | None) -> int:
    """Return the most memory that the nodes hold at once: for one element, without `extents`."""
    alive: dict[int, int] = {}
    peak = 0
    for node, dying in _steps(program, tuple(new for _, new in program.changes))[0]:
        op, _, dtype, labels, _ = program.operations[node]
        size = math.prod(shape_of(labels, extents)) if extents else op != "number"
        alive[node] = size * FLOAT_SIZES.get(dtype, 1)
        peak = max(peak, sum(alive.values()) + alive[node])  # An operation may need a copy.
        for each in dying:
            del alive[each]
    return peak


def is_borrowed(program: Program, node: int) -> bool:
    """Whether a node's value may lie in an input's memory."""
    op, arguments, *_ = program.operations[node]
    return op == "input" or (op in _SHARING and is_borrowed(program, arguments[0]))


@functools.lru_cache(maxsize=1024)
def _conditionals(program: Program) -> dict[int, list[int]]:
    """Find the `where` nodes that choose between costly branches, each with its companions."""
    operations, by_condition = program.operations, defaultdict(list)
    for node in program.needed():
        op, arguments, *_ = operations[node]
        if op == "where" and not operations[arguments[0]].labels:
            by_condition[arguments[0]].append(node)
    found: dict[int, list[int]] = {}
    for nodes in by_condition.values():
        sides = [[operations[node].arguments[side] for node in nodes] for side in (1, 2)]
        one, other = (set(program.needed(side)) for side in sides)
        if any(operations[node].op in LINEAR_ALGEBRA for node in one ^ other):
            found |= dict.fromkeys(nodes, nodes)
    return found


class Evaluator:
    """Without `extents` all arrays have one shape, and the program is elementwise.

    With `stacked`, every array has a first axis that the program does not know of.
    """

    def __init__(
        self,
        backend: Backend,
        program: Program,
        extents: Sequence[int] | None,
        like: Array,
        stacked: bool = False,
    ) -> None:
        self._backend, self._xp, self._program = backend, backend.xp, program
        self._operations, self._extents, self._lead = program.operations, extents, int(stacked)
        self._like, self._device = like, getattr(like, "device", None)
        # Products of bfloat16 values whose results are rounded at once. They can stay narrow.
        self._narrow: set[int] = set()
        multiplies = any(each.op in PRODUCTS for each in self._operations)
        self._keeps_narrow = multiplies and backend.multiplies_bfloat16(like)
        rounded = [r.arguments[0] for r in self._operations if r.op == "round_bfloat16"]
        if self._keeps_narrow:
            uses = use_counts(program)
            self._narrow = {n for n in rounded if uses[n] == 1 and self._has_narrow_operands(n)}
        # Rounding to bfloat16 would magnify a change in the order of a sum, so those stay whole.
        self._halved: set[int] = set()
        if multiplies and extents and backend.multiplies_in_panels(like):
            for node in symmetric_products(program).difference(rounded):
                left = self._operations[self._operations[node].arguments[0]]
                if symmetric.pays(*shape_of(left.labels, extents)[-2:]):
                    self._halved.add(node)

    def _has_narrow_operands(self, node: int) -> bool:
        op, arguments, *_ = self._operations[node]
        return op in PRODUCTS and all(is_narrow(self._program, each) for each in arguments[:3])

    def __call__(
        self, wanted: tuple[int, ...], load: Callable[[Operand], Array], numbers: Sequence[float]
    ) -> list[tuple[Array, str]]:
        """Return each wanted node's value, and the type in which it is held.

        `load` is given an operand, and returns it in its stored type.
        """
        return next(self.in_turns([wanted], load, numbers))

    def in_turns(
        self,
        turns: Sequence[tuple[int, ...]],
        load: Callable[[Operand], Array],
        numbers: Sequence[float],
    ) -> Iterator[list[tuple[Array, str]]]:
        """Yield the values of each list of nodes. An array is loaded when first needed."""
        held: dict[int, tuple[Any, str]] = {}
        for wanted, steps in zip(turns, _steps(self._program, *turns), strict=True):
            for node, dying in steps:
                held[node] = self._value(node, held, load, numbers)
                for each in dying:
                    del held[each]
            yield [(self._array(*held[node]), held[node][1]) for node in wanted]

    def lazily(
        self,
        wanted: tuple[int, ...],
        load: Callable[[Operand], Array],
        numbers: Sequence[float],
        known: Mapping[int, tuple[Any, str]] = {},
    ) -> list[Array]:
        """Return the wanted nodes' values, and leave the choice of costly branches to the backend.

        Such a branch is what only one side of a `where` needs, if that has linear algebra.
        """
        held, conditionals = dict(known), _conditionals(self._program)
        needed = set(wanted)
        for node in reversed(range(len(self._operations))):
            if node in needed and node not in held:
                arguments = self._operations[node].arguments
                needed.update(arguments[:1] if node in conditionals else arguments)
        for node in sorted(needed):
            if node in held:
                continue
            if node not in conditionals:
                held[node] = self._value(node, held, load, numbers)
                continue
            together = [each for each in conditionals[node] if each in needed]
            choices = zip(*(self._operations[each].arguments for each in together), strict=True)
            (condition, *_), if_true, if_false = choices
            values = self._backend.cond(
                self._array(*held[condition]),
                functools.partial(self.lazily, if_true, load, numbers, held),
                functools.partial(self.lazily, if_false, load, numbers, held),
            )
            held |= {
                x: (y, self._operations[x].dtype) for x, y in zip(together, values, strict=True)
            }
        return [self._spread(node, *held[node]) for node in wanted]

    def _spread(self, node: int, value: Any, dtype: str) -> Array:
        shape = shape_of(self._operations[node].labels, self._extents or ())
        return self._xp.broadcast_to(self._array(value, dtype), shape)

    def _value(
        self,
        node: int,
        held: dict[int, tuple[Any, str]],
        load: Callable[[Operand], Array],
        numbers: Sequence[float],
    ) -> tuple[Any, str]:
        operation = self._operations[node]
        if operation.op == "input":
            operand, stored = operation.detail
            dtype = stored if self._keeps_narrow else operation.dtype
            return cast(self._backend, load(operand), stored, dtype), dtype
        if operation.op == "number":
            return numbers[operation.detail], operation.dtype
        if operation.op in RANDOM:
            return self._drawn(operation, held), operation.dtype
        if operation.op in _BY_LIBRARY:
            return self._by_library(operation, held), operation.dtype
        return self._compute(node, operation, held)

    def _drawn(self, operation: Operation, held: dict[int, Any]) -> Array:
        """A stack is drawn once, unless the device holds a seed for each of its layers."""
        _, arguments, _, labels, distribution = operation
        xp, bits, seed = self._xp, self._backend.bits, [held[each] for each in arguments]
        if all(type(part) is float for part, _ in seed):
            keys = host_keys(distribution, [int(part) for part, _ in seed])
        else:
            parts = [bits.convert(xp.reshape(self._array(*x), (-1, 1)), "int32") for x in seed]
            keys = keys_of(bits, distribution, parts)
        shape = shape_of(labels, self._extents or ())
        places = xp.reshape(bits.count(math.prod(shape), self._like), (1, -1))
        numbers = draw(bits, distribution, places, keys)
        return xp.reshape(numbers, (*numbers.shape[: self._lead], *shape))

    def _by_library(self, operation: Operation, held: dict[int, Any]) -> Any:
        op, arguments, dtype, labels, detail = operation
        xp, lead = self._xp, self._lead
        if op == "part":
            return held[arguments[0]][0][detail]
        if op == "eye":
            shape = shape_of(labels, self._extents or ())
            eye = xp.eye(shape[0], dtype=getattr(xp, dtype), device=self._device)
            return xp.reshape(eye, (1,) * lead + shape)
        x, *others = [
            cast(self._backend, held[n][0], held[n][1], self._operations[n].dtype)
            for n in arguments
        ]
        if op == "take" and lead:  # Each layer has its own indices, unless all share one.
            layers = list(map(self._backend.unstack, (x, *others)))
            pairs = itertools.islice(
                zip(*map(itertools.cycle, layers), strict=True), max(map(len, layers))
            )
            return self._backend.stack([xp.take(*each, axis=detail) for each in pairs])
        if op == "take":
            return xp.take(x, *others, axis=detail)
        if op == "argsort":
            return xp.argsort(x, axis=lead + detail[0], descending=detail[1])
        if op == "triu":
            return xp.triu(x, k=detail)
        if op == "svd":
            return xp.linalg.svd(x, full_matrices=detail)
        return getattr(xp.linalg, op)(x, *others)

    def _array(self, value: Any, dtype: str) -> Array:
        if type(value) is not float:
            return value
        xp, fill = self._xp, bool(value) if dtype == "bool" else value
        return xp.full((1,) * self._lead, fill, dtype=getattr(xp, dtype), device=self._device)

    def _reshaped(self, x: Array, shape: Shape) -> Array:
        shape = (*x.shape[: self._lead], *shape)
        return x if tuple(x.shape) == shape else self._xp.reshape(x, shape)

    def _lined_up(self, x: Any, rank: int) -> Any:
        """Broadcasting would pad the missing axes in front of the stack's."""
        if not self._lead or type(x) is float:
            return x
        return self._reshaped(x, (1,) * (rank + 1 - len(x.shape)) + tuple(x.shape[1:]))

    def _compute(self, node: int, operation: Operation, held: dict[int, Any]) -> tuple[Array, str]:
        op, arguments, dtype, labels, detail = operation
        xp, lead, (x, kept) = self._xp, self._lead, held[arguments[0]]
        if op in _SHARING:
            x = self._array(x, kept)
            if op == "permute":
                return xp.permute_dims(x, (*range(lead), *(lead + each for each in detail))), kept
            if self._extents is None:  # Whatever uses the value broadcasts it.
                return x, kept
            shape = shape_of(labels, self._extents)
            if op == "slice":
                ranges = (slice(at, at + size) for at, size in zip(detail, shape, strict=True))
                return x[(*[slice(None)] * lead, *ranges)], kept
            if op != "broadcast":
                return self._reshaped(x, shape), kept
            return xp.broadcast_to(self._lined_up(x, len(shape)), (*x.shape[:lead], *shape)), kept
        if op == "convert" or op.startswith("round_"):
            target = dtype if op == "convert" else op.removeprefix("round_")
            x = cast(self._backend, self._array(x, kept), kept, target)
            if self._keeps_narrow:
                return x, target
            return cast(self._backend, x, target, dtype), dtype

        def operand(each: int) -> Any:
            value, kept = held[each]
            if type(value) is float:
                return self._array(value, kept) if kept == "bool" else value
            wanted = "bfloat16" if node in self._narrow else self._operations[each].dtype
            if wanted != kept:  # Later uses will most likely want it so too.
                held[each] = cast(self._backend, value, kept, wanted), wanted
            return held[each][0]

        values = list(map(operand, arguments))
        if all(type(each) is float for each in values[op == "where" :]):
            values[-1] = self._array(values[-1], self._operations[arguments[-1]].dtype)
        if op in REDUCTIONS:
            keepdims = len(labels) == len(self._operations[arguments[0]].labels)
            axes = tuple(lead + each for each in detail)
            return getattr(xp, op)(values[0], axis=axes, keepdims=keepdims), dtype
        values = [self._lined_up(each, len(labels)) for each in values]
        # All operands of a halved product have one stack, so that it can be summed in place.
        halves = node in self._halved and len({x.shape[:-2] for x in values[:3]}) == 1
        if op == "addmm":
            (x, y, z, *_), (a, b) = values, (1.0 if n is None else held[n][0] for n in detail)
            if halves and z.shape[-2:] == (x.shape[-2], y.shape[-1]):
                result = symmetric.symmetric_product(self._backend, x, y, dtype, a, b * z)
            else:
                result = self._backend.add_product(z, x, y, b, a)
        elif halves:
            result = symmetric.symmetric_product(self._backend, values[0], values[1], dtype)
        elif op == "concat":  # A part that is the same for a whole stack is held once.
            stack = max(tuple(each.shape[:lead]) for each in values)
            spread = [xp.broadcast_to(each, (*stack, *each.shape[lead:])) for each in values]
            result = xp.concat(spread, axis=lead + detail)
        elif op == "matmul":
            result = values[0] @ values[1]
        else:
            name = f"logical_{op}" if op in ("and", "or", "not") else op
            result = (_OPERATORS.get(op) or getattr(xp, name))(*values)
        return result, "bfloat16" if node in self._narrow else dtype
