"""Run an update on stand-in arrays, to learn what it computes.

One trace serves all parameters that are alike in what it reads: reading `shape` or `size` costs a
trace for each shape, and `ndim` one for each rank. Numbers become a kernel's arguments, so a new
learning rate or step compiles nothing. A trace also finds a broken contract before anything is
written. If it cannot finish, the eager engine checks the results one parameter at a time.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from polyopt.compiler.ir import FACTOR, GRAD, HALF, PARAM, UNIT, Operand, Program
from polyopt.compiler.prologue import Branch, Prologue, Recorder, Symbol
from polyopt.compiler.stand_in import STAND_IN, recording
from polyopt.compiler.step import Update, step
from polyopt.compiler.tape import Reads, Tape, Traced
from polyopt.model.arrays import Shape, Spec, working_dtype
from polyopt.model.state import Scalars
from polyopt.rule import Rule, options_of


@dataclass(frozen=True, eq=False)
class Trace:
    """A program, the prologue that gives its numbers, and what is known of both."""

    program: Program
    prologue: Prologue
    extents: tuple[int, ...]  # the length of each label's axis
    reads: Reads
    obstacle: str | None
    prefers_numbers: bool
    branches: tuple[Branch, ...] = ()  # the way that it took at each `polyopt.scalar.cond`
    selects: bool = False  # It took both ways at some `cond`, and selects one's results.

    @cached_property
    def has_linear_algebra(self) -> bool:
        return self.program.has_linear_algebra

    @cached_property
    def _prologue(self) -> Any:
        return self.prologue.function()

    def holds_for(self, update: Update) -> bool:
        """Whether an update would take the same branches."""
        inputs = _inputs(update)
        return all(branch.is_taken(inputs) for branch in self.branches)

    def evaluate(self, update: Update) -> tuple[tuple[float, ...], Scalars]:
        """Return the program's numbers and the new scalar state, where at most "lr" is a symbol."""
        numbers, values = self._prologue(_inputs(update))
        return numbers, update.scalars and dict(zip(update.scalars, values, strict=True))


def _inputs(update: Update) -> tuple[float, ...]:
    return update.step, update.rule.lr, *update.scalars.values()


def trace(
    update: Update,
    param: Spec,
    grad_dtype: str,
    state: Mapping[str, Spec],
    half_dtype: str | None = None,
    *,
    clipped: bool = False,
    totals: Mapping[str, str] = {},
    with_step: bool = False,
    changing: Sequence[str] | None = None,
    one_way: bool = False,
    nonzero: Collection[str] = (),
    default_dtype: str = "float64",
) -> Trace:
    """Trace a step for arrays that are stored with these shapes and types.

    Args:
        update: What to call.
        param: The weights that the rule updates.
        grad_dtype: The type of their gradient.
        state: The rule's state arrays.
        half_dtype: That of the parameter, if `param` is its master weights.
        clipped: Whether the step has the operand `FACTOR`.
        totals: For the method "shared_terms", the type of the sum of each term.
        with_step: Whether to add the step to the program's numbers, as the last.
        changing: If given, the step, the scalar state and these options are symbols. "betas.0" is
            the first of a tuple. An `if` on a symbol raises `NeedsNumbersError`.
        one_way: Whether a `cond` takes only the branch that `update` would, and not both. Then
            "lr" must be the one option that changes.
        nonzero: Options for which an `if` may take the branch for values other than zero.
        default_dtype: That of arrays that the rule makes without one.
    """
    tape = Tape(STAND_IN, param.shape, working_dtype(param.dtype), default_dtype)
    full = tuple([UNIT if size == 1 else axis for axis, size in enumerate(param.shape)])

    def array(operand: Operand, shape: Shape, dtype: str) -> Traced:
        labels = full if shape == param.shape else ()
        if shape not in (param.shape, ()):
            labels = tape.fresh_labels(shape)
        return tape.record("input", (), working_dtype(dtype), labels, (operand, dtype))

    specs = {PARAM: param, GRAD: Spec(param.shape, grad_dtype)}
    specs |= {Operand("state", key): spec for key, spec in state.items()}
    specs |= {Operand("total", key): Spec((), dtype) for key, dtype in totals.items()}
    if half_dtype is not None:
        specs[HALF] = Spec(param.shape, half_dtype)
    if clipped:
        specs[FACTOR] = Spec((), tape.dtype)
    inputs = {operand: array(operand, *spec) for operand, spec in specs.items()}

    call = update._replace(scalars={})
    scalars: dict[Operand, Any] = {Operand("scalar", k): x for k, x in update.scalars.items()}
    if changing is not None:
        prologue = tape.prologue
        prologue.known_inputs = _inputs(update) if one_way else None
        count: Any = prologue.input()
        call = call._replace(step=count, rule=_with_symbols(call.rule, prologue, changing, nonzero))
        scalars = {operand: prologue.input() for operand in scalars}

    def to_half(x: Traced) -> Traced:
        return tape.record(f"round_{half_dtype}", (x.node,), "float32", full)

    values = inputs | scalars | {GRAD: tape.operand(inputs[GRAD], inputs[PARAM].dtype)}
    with recording(tape):
        new = scalars | step(STAND_IN, call, values, to_half)[0]
    kept = [new[x] if type(new[x]) is Symbol else update.scalar(x.key, new[x]) for x in scalars]
    results = [_result(update, x, old, new[x]) for x, old in inputs.items() if x in new]
    return Trace(
        Program(tuple(tape.operations), tuple(results), len(full)),
        tape.prologue.finish([*tape.numbers, call.step] if with_step else tape.numbers, kept),
        tuple(tape.extents),
        tape.reads,
        tape.obstacle,
        tape.prologue.prefers_numbers,
        tuple(tape.prologue.branches),
        tape.prologue.selects,
    )


def _with_symbols(
    rule: Rule, prologue: Recorder, changing: Sequence[str], nonzero: Collection[str]
) -> Rule:
    options = options_of(rule)
    for target in changing:
        symbol = prologue.input()
        symbol.nonzero = target in nonzero
        name, indexed, index = target.partition(".")
        old, position = options[name], int(index or 0)
        options[name] = (*old[:position], symbol, *old[position + 1 :]) if indexed else symbol
    copy = object.__new__(type(rule))
    for name, value in options.items():
        object.__setattr__(copy, name, value)
    # Whatever a rule holds besides its options may have been derived from one that changes.
    if vars(rule).keys() - options.keys():
        prologue.prefers_numbers = True
        if hasattr(copy, "__post_init__"):
            copy.__post_init__()
    return copy


def _result(update: Update, operand: Operand, old: Traced, new: Any) -> tuple[int, int]:
    tape = old.tape
    if type(new) is not Traced or new.labels != old.labels or new.dtype != old.dtype:
        found = Spec(tape.shape_of(new.labels), new.dtype) if type(new) is Traced else None
        update.check_result(operand, Spec(tape.shape_of(old.labels), old.dtype), found)
        tape.broadcast(old.labels, new.labels)
    return old.node, new.node
