"""Run an update on stand-in arrays, to learn what it computes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from polyopt.compiler.ir import FIRST_STATE, GRAD, PARAM, UNIT, Program
from polyopt.compiler.prologue import Prologue, Recorder, Symbol
from polyopt.compiler.stand_in import STAND_IN, recording
from polyopt.compiler.step import Update, current_weights
from polyopt.compiler.tape import Reads, Tape, Traced
from polyopt.model.arrays import Spec, working_dtype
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

    @cached_property
    def has_linear_algebra(self) -> bool:
        return self.program.has_linear_algebra

    @cached_property
    def _prologue(self) -> Any:
        return self.prologue.function()

    def evaluate(self, update: Update) -> tuple[tuple[float, ...], Scalars]:
        """Return the program's numbers and the new scalar state, where at most "lr" is a symbol."""
        scalars = update.scalars
        numbers, values = self._prologue((update.step, update.rule.lr, *scalars.values()))
        return numbers, scalars and dict(zip(scalars, values, strict=True))


def trace(
    update: Update,
    param: Spec,
    grad_dtype: str,
    state: Mapping[str, Spec],
    rounded_dtype: str | None = None,
    *,
    clipped: bool = False,
    with_step: bool = False,
    changing: Sequence[str] | None = None,
    nonzero: Collection[str] = (),
    default_dtype: str = "float64",
) -> Trace:
    """Trace `update` for arrays stored with these shapes and types.

    With `clipped`, the last array is the factor for the gradient, 0-d and of the working type.
    With `with_step`, the last number is the step.
    With `changing`, the step, the options that it names and the scalar state are symbols:
    "betas.0" is the first of a tuple. An `if` on one raises `NeedsNumbersError`, unless `nonzero`
    vouches that the branch for values other than zero will do.
    """
    tape = Tape(STAND_IN, param.shape, working_dtype(param.dtype), default_dtype)
    full = tuple([UNIT if size == 1 else axis for axis, size in enumerate(param.shape)])
    inputs = []
    for number, spec in enumerate([param, Spec(param.shape, grad_dtype), *state.values()]):
        labels = full if spec.shape == param.shape else ()
        if spec.shape not in (param.shape, ()):
            labels = tape.fresh_labels(spec.shape)
        detail = (number, spec.dtype)
        inputs.append(tape.record("input", (), working_dtype(spec.dtype), labels, detail))

    arrays = dict(zip(state, inputs[FIRST_STATE:], strict=True))
    scalars: dict[str, Any] = dict(update.scalars)
    call = update._replace(scalars={})
    if changing is not None:
        step: Any = tape.prologue.input()
        call = call._replace(
            step=step, rule=_with_symbols(call.rule, tape.prologue, changing, nonzero)
        )
        scalars = {key: tape.prologue.input() for key in scalars}
    grad = tape.operand(inputs[GRAD], inputs[PARAM].dtype)
    with recording(tape):
        weights = inputs[PARAM]
        if rounded_dtype is not None:
            half = tape.record("input", (), "float32", full, (len(inputs), rounded_dtype))
            rounded = tape.record(f"round_{rounded_dtype}", (weights.node,), "float32", full)
            weights = current_weights(STAND_IN, weights, rounded, half)
        factor = None
        if clipped:
            number = len(inputs) + (rounded_dtype is not None)
            factor = tape.record("input", (), tape.dtype, (), (number, tape.dtype))
        new_param, new, _ = call.apply(STAND_IN, weights, grad, arrays | scalars, factor)

    kept = [new[k] if type(new[k]) is Symbol else update.scalar(k, new[k]) for k in scalars]
    results = [_result(update, "the parameter", inputs[PARAM], new_param)]
    results += [_result(update, f"state {key!r}", arrays[key], new[key]) for key in arrays]
    if rounded_dtype is not None:
        results.append((half.node, new_param.node))
    return Trace(
        Program(tuple(tape.records), tuple(results), len(full)),
        tape.prologue.finish(tape.numbers + [call.step] * with_step, kept),
        tuple(tape.extents),
        tape.reads,
        tape.obstacle,
        tape.prologue.prefers_numbers,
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


def _result(update: Update, what: str, old: Traced, new: Any) -> tuple[int, int]:
    tape = old.tape
    if type(new) is not Traced or new.labels != old.labels or new.dtype != old.dtype:
        found = Spec(tape.shape_of(new.labels), new.dtype) if type(new) is Traced else None
        update.check_result(what, Spec(tape.shape_of(old.labels), old.dtype), found)
        tape.broadcast(old.labels, new.labels)
    return old.node, new.node
