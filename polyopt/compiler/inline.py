"""Turn a prologue into nodes of its program, so that the scalar arithmetic runs on the device."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from polyopt.compiler.ir import COMPARISONS, HALF, PARAM, STEP_COUNT, Operand, Program, renumbered
from polyopt.compiler.lower import Signature
from polyopt.compiler.prologue import Prologue
from polyopt.compiler.stand_in import STAND_IN
from polyopt.compiler.step import Update
from polyopt.compiler.tape import Tape, Traced
from polyopt.compiler.trace import Trace, trace
from polyopt.model.arrays import working_dtype
from polyopt.model.random_numbers import checked_seed

_LOGIC = ("and", "or", "not")


class Inlined(NamedTuple):
    """A program whose numbers are constants. The prologue's inputs are 0-d operands."""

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

    def _apply(self, op: str, *values: Any) -> Any:
        tape = self._tape
        if op == "seed":
            return values[0] if type(values[0]) is Traced else checked_seed(values[0])
        if op == "where":
            condition, *choices = values
            choices = [tape.operand(each, tape.dtype) for each in choices]
            return tape.elementwise(op, *choices, condition=tape.operand(condition, "bool"))
        if op in _LOGIC:
            return tape.elementwise(op, *values)
        # Python does arithmetic on booleans, as in `(step > 5) * lr`.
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
    traced: Trace,
    stored: Mapping[Operand, str],
    dtype: str,
    *,
    counts: bool,
    complements: bool = False,
) -> Inlined:
    """Compute the prologue in `dtype`, from operands that are stored with these types.

    They are the prologue's inputs, in order. With `counts`, `STEP_COUNT` holds the steps taken so
    far, and the program advances it. Otherwise it holds this step. `complements` needs the
    operation "expm1", which kernels lack.
    """
    program, prologue, tape = traced.program, traced.prologue, Tape(STAND_IN, (), dtype)
    nodes: dict[int, int] = {}
    for node, operation in enumerate(program.operations):  # These keep their places.
        if operation.op == "input":
            nodes[node] = tape.record(*operation).node
    arrays = [
        tape.record("input", (), working_dtype(each), (), (operand, each))
        for operand, each in stored.items()
    ]
    inputs = [tape.operand(each, dtype) for each in arrays]
    if counts:
        inputs[0] = inputs[0] + 1
    values = _Scalars(tape, complements).values(prologue, inputs)

    for node, operation in enumerate(program.operations):
        if operation.op == "number":
            nodes[node] = tape.operand(
                values[prologue.numbers[operation.detail]], operation.dtype
            ).node
        elif operation.op != "input":
            nodes[node] = tape.record(*renumbered(operation, nodes)).node
    results = [(nodes[old], nodes[new]) for old, new in program.results]
    kept = [(arrays[0], inputs[0])] if counts else []
    scalars = [x for x, operand in zip(arrays, stored, strict=True) if operand.role == "scalar"]
    kept += zip(scalars, [values[node] for node in prologue.scalars], strict=True)
    results += [(old.node, tape.operand(new, old.dtype).node) for old, new in kept]
    inlined = Program(tuple(tape.operations), tuple(results), program.rank)
    return Inlined(inlined, tuple(map(float, tape.numbers)))


class SymbolicStep(NamedTuple):
    """A step that needs no number from Python, for a graph or a just-in-time compiler."""

    program: Program
    numbers: tuple[float, ...]  # all that follows from the options that do not change
    extents: tuple[int, ...]
    selects: bool  # It takes both ways at some `cond`.


def symbolic_step(
    update: Update,
    storages: Signature,
    *,
    clipped: bool,
    changing: Sequence[str] = ("lr",),
    nonzero: Collection[str] = (),
) -> SymbolicStep:
    """Trace a step whose count, scalar state and `changing` options are operands.

    The program takes and gives values as the rule sees them, so `Access` must load and store them.
    """
    param = storages[PARAM].seen
    traced = trace(
        update,
        param,
        param.dtype,
        {x.key: each.seen for x, each in storages.items() if x.role == "state"},
        storages[HALF].stored.dtype if HALF in storages else None,
        clipped=clipped,
        totals={x.key: each.seen.dtype for x, each in storages.items() if x.role == "total"},
        changing=changing,
        nonzero=nonzero,
        default_dtype=param.dtype,
    )
    options = [Operand("option", name) for name in changing]
    scalars = [Operand("scalar", key) for key in update.scalars]
    stored = dict.fromkeys([STEP_COUNT, *options, *scalars], param.dtype)
    inlined = inline(traced, stored, param.dtype, counts=False, complements=True)
    return SymbolicStep(*inlined, traced.extents, traced.selects)
