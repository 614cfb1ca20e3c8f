"""Print an elementwise program as operations on lists of tensors.

An operation works in place where its first operand dies, and a product joins the sum that takes it.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from polyopt.compiler.ir import Program
from polyopt.compiler.products import scaled, use_counts

_UNARY = frozenset({"negative", "abs", "sign", "sqrt", "exp", "log", "tanh"})
_COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum"})
_BINARY = _COMMUTATIVE | {"subtract", "divide", "pow"}
_JOINED = {"multiply": "add_product", "divide": "add_quotient"}


class ListCall(NamedTuple):
    """The operation that makes node `result`. Beside the program's own, with s = sign * factors[0]:

    "add_scaled" is x + s * y, "add_product" x + s * y * z, "add_quotient" x + s * y / z, and
    "blend" factors[1] * x + s * y. A factor is a number's node, or None for 1.
    """

    op: str
    result: int
    operands: tuple[int, ...]
    factors: tuple[int | None, ...] = ()
    sign: float = 1.0
    in_place: bool = False
    dying: tuple[int, ...] = ()  # nodes that nothing later reads


class ListProgram(NamedTuple):
    """Calls, then copies from nodes to the inputs that did not get their results in place."""

    calls: tuple[ListCall, ...]
    copies: tuple[tuple[int, int], ...]
    temporaries: int  # the most lists that exist at once, besides the inputs
    singles: tuple[int, ...]  # nodes that are one number for each tensor, and are given
    uniform: tuple[int, ...]  # the numbers that cannot differ between the tensors of a call


class _Joiner:
    def __init__(self, program: Program, full: set[int]) -> None:
        self._program, self._full, self._uses = program, full, use_counts(program)

    def _term(self, node: int) -> tuple[str, tuple[int, ...], int | None]:
        factor, base = scaled(self._program, self._uses, node)
        op, arguments, *_ = self._program.operations[base]
        if op in _JOINED and self._uses[base] == 1 and self._full.issuperset(arguments):
            return _JOINED[op], arguments, factor
        return "add_scaled", (base,), factor

    def call(self, node: int) -> ListCall:
        op, arguments, *_ = self._program.operations[node]
        if op not in ("add", "subtract") or not self._full.issuperset(arguments):
            swap = op in _COMMUTATIVE and arguments[0] not in self._full
            return ListCall(op, node, arguments[::-1] if swap else arguments)
        x, y = arguments
        if op == "add" and self._term(y)[1] == (y,) and self._term(x)[1] != (x,):
            x, y = y, x
        joined, operands, factor = self._term(y)
        sign, (own, base) = 1.0 if op == "add" else -1.0, scaled(self._program, self._uses, x)
        if joined == "add_scaled" and None not in (own, factor):
            return ListCall("blend", node, (base, *operands), (factor, own), sign)
        return ListCall(joined, node, (x, *operands), (factor,), sign)


def _path(calls: dict[int, ListCall], node: int) -> Iterator[int]:
    """Yield a node, its first operand, the first operand of that, and so on."""
    yield node
    if node in calls:
        yield from _path(calls, calls[node].operands[0])


@functools.lru_cache(maxsize=1024)
def print_lists(program: Program) -> ListProgram | None:
    """Return None if an operation has no list form."""
    operations, full = program.operations, set[int]()
    for node in program.needed():
        op, arguments, _, _, detail = operations[node]
        is_array = op == "input" and detail[0].is_array
        if is_array or op == "broadcast" or full & set(arguments):
            full.add(node)
    changes = [(old, new) for old, new in program.changes if old in full]
    if any(operations[node].op not in _UNARY | _BINARY | {"input"} for node in full):
        return None

    joiner, calls = _Joiner(program, full), {}
    last_use = {new: len(operations) for _, new in changes}
    for node in sorted(full, reverse=True):
        if node in last_use and operations[node].op != "input":
            calls[node] = joiner.call(node)
            last_use = dict.fromkeys(calls[node].operands, node) | last_use
    # An input may be overwritten only on the way to its own result.
    leads_to = {old: set(_path(calls, new)) for old, new in changes}
    home = {node: node for node in full if operations[node].op == "input"}
    ordered, alive, most = [], set(), 0
    for node, call in sorted(calls.items()):
        first, dying = call.operands[0], {n for n in call.operands if last_use[n] == node}
        free = first in alive or node in leads_to.get(home.get(first, -1), ())
        in_place = first in dying and free and (call.op != "blend" or call.operands[1] != first)
        if in_place and first in home:
            home[node] = home[first]
        else:
            alive.add(node)
        most = max(most, len(alive) - (in_place and first in alive) + 2 * (call.op == "sign"))
        alive -= dying
        ordered.append(call._replace(in_place=in_place, dying=tuple(dying & full)))
    copies = tuple((old, new) for old, new in changes if home.get(new) != old)
    # A copy's source must outlast the earlier copies.
    if any(home.get(new) in dict(copies) for _, new in copies):
        return None
    singles = sorted(n for n in last_use if n not in full and operations[n].op != "number")
    shared = [new for _, new in copies] + [call.operands[0] for call in ordered]
    if len(changes) < len(program.changes):  # Counters are computed for all tensors at once.
        shared = program.needed()
    uniform = sorted(
        {operations[node].detail for node in shared if operations[node].op == "number"}
    )
    return ListProgram(tuple(ordered), copies, most, tuple(singles), tuple(uniform))
