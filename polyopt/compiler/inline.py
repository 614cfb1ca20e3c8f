"""Turn a prologue into nodes of its program, so that the scalar arithmetic runs on the device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polyopt.compiler.ir import COMPARISONS, Program, renumbered
from polyopt.compiler.prologue import Prologue
from polyopt.compiler.stand_in import STAND_IN
from polyopt.compiler.tape import Tape, Traced
from polyopt.compiler.trace import Trace
from polyopt.model.arrays import working_dtype

_LOGIC = ("and", "or", "not")


class Inlined(NamedTuple):
    """A program whose numbers are constants. The prologue's inputs are its last arrays, all 0-d."""

    program: Program
    numbers: tuple[float, ...]


class _Scalars:
    """A prologue's nodes as 0-d arrays."""

    def __init__(self, tape: Tape, complements: bool) -> None:
        self._tape = tape
        # 1 - x for some nodes. Subtracting, float32 would lose half the digits of 1 - 0.999**step.
        self._complements: dict[int, Traced] | None = {} if complements else None

    def values(self, prologue: Prologue, inputs: Sequence[Traced]) -> list[Any]:
        values: list[Any] = []
        for op, arguments in prologue.nodes:
            if op in ("input", "constant"):
                given: Sequence[Any] = inputs if op == "input" else prologue.constants
                values.append(given[arguments[0]])
            else:
                values.append(self._apply(op, *(values[each] for each in arguments)))
        return values

    def _apply(self, op: str, *values: Any) -> Traced:
        tape = self._tape
        if op == "where":
            condition, *choices = values
            choices = [tape.operand(each, tape.dtype) for each in choices]
            return tape.elementwise(op, *choices, condition=tape.operand(condition, "bool"))
        if op in _LOGIC:
            return tape.elementwise(op, *values)
        # Python does arithmetic on booleans, as in `(step > 5) * rate`.
        x, *others = [tape.operand(v, tape.dtype) if type(v) is Traced else v for v in values]
        if op in COMPARISONS or not others:
            return tape.elementwise(op, x, *others)
        return self._arithmetic(op, x, others[0])

    def _arithmetic(self, op: str, x: Any, y: Any) -> Traced:
        tape, complements = self._tape, self._complements
        if op in ("floor_divide", "remainder"):
            quotient = tape.elementwise("floor", x / y)
            return quotient if op == "floor_divide" else x - quotient * y
        if complements is not None and type(x) is not Traced:
            if op == "subtract" and x == 1:
                if y.node not in complements:
                    complements[y.node] = 1 - y
                    complements[complements[y.node].node] = y
                return complements[y.node]
            if op == "pow" and 0 < x < 1:
                logarithm = y * math.log(x)
                power = tape.elementwise("exp", logarithm)
                complements[power.node] = -tape.elementwise("expm1", logarithm)
                return power
        return x**y if op == "pow" else tape.elementwise(op, x, y)


def inline(
    traced: Trace, stored: Sequence[str], dtype: str, *, counts: bool, complements: bool = False
) -> Inlined:
    """Compute the prologue in `dtype`, from inputs that are stored with these types.

    With `counts`, the first input holds the steps taken so far, and the program advances it.
    Otherwise it holds this step. `complements` needs the operation "expm1", which kernels lack.
    """
    program, prologue, tape = traced.program, traced.prologue, Tape(STAND_IN, (), dtype)
    nodes: dict[int, int] = {}
    for node, record in enumerate(program.records):  # These keep their places.
        if record.op == "input":
            nodes[node] = tape.record(*record).node
    arrays = [
        tape.record("input", (), working_dtype(each), (), (number, each))
        for number, each in enumerate(stored, program.array_count)
    ]
    inputs = [tape.operand(each, dtype) for each in arrays]
    if counts:
        inputs[0] = inputs[0] + 1
    values = _Scalars(tape, complements).values(prologue, inputs)

    for node, record in enumerate(program.records):
        if record.op == "number":
            nodes[node] = tape.operand(values[prologue.numbers[record.detail]], record.dtype).node
        elif record.op != "input":
            nodes[node] = tape.record(*renumbered(record, nodes)).node
    results = [(nodes[old], nodes[new]) for old, new in program.results]
    kept = list(zip(arrays[::-1], [values[each] for each in prologue.scalars[::-1]], strict=False))
    for old, new in [*[(arrays[0], inputs[0])] * counts, *kept[::-1]]:
        results.append((old.node, tape.operand(new, old.dtype).node))
    inlined = Program(tuple(tape.records), tuple(results), program.rank)
    return Inlined(inlined, tuple(map(float, tape.numbers)))
