"""Run an update on stand-in arrays, to learn what it computes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from polyopt.compiler.stand_in import STAND_IN, current_tape
from polyopt.compiler.tape import UNIT, Labels, Reads, Record, Tape, Traced
from polyopt.dtypes import working_dtype
from polyopt.state import Spec
from polyopt.update import Scalars, Update, current_weights

# An update's arrays are numbered: the parameter, its gradient, the state in order, and last the
# half-precision parameter if the first is its master copy.
PARAM, GRAD, FIRST_STATE = 0, 1, 2


class Program(NamedTuple):
    """The structure of an update. It holds no option's value, so it is the key of its kernel."""

    records: tuple[Record, ...]
    results: tuple[tuple[int, int], ...]  # the node of an input, and the node that replaces it
    ties: tuple[tuple[int, int], ...]
    broadcasts: tuple[Labels, ...]
    rank: int


class Trace(NamedTuple):
    """A program, with its arguments and what is known of it."""

    program: Program
    numbers: list[float]
    scalars: Scalars
    reads: Reads
    obstacle: str | None
    has_matmul: bool


def trace(
    update: Update,
    param: Spec,
    grad_dtype: str,
    state: Mapping[str, Spec],
    rounded_dtype: str | None = None,
) -> Trace:
    """Trace `update` for arrays stored with these shapes and types."""
    tape = Tape(param.shape)
    full = tuple([UNIT if size == 1 else axis for axis, size in enumerate(param.shape)])
    inputs = []
    for number, spec in enumerate([param, Spec(param.shape, grad_dtype), *state.values()]):
        labels = full if spec.shape == param.shape else ()
        if spec.shape not in (param.shape, ()):
            labels = tape.fresh_labels(spec.shape)
        detail = (number, spec.dtype)
        inputs.append(tape.record("input", (), working_dtype(spec.dtype), labels, detail))

    arrays = dict(zip(state, inputs[FIRST_STATE:], strict=True))
    grad = tape.operand(inputs[GRAD], inputs[PARAM].dtype)
    token = current_tape.set(tape)
    try:
        weights = inputs[PARAM]
        if rounded_dtype is not None:
            half = tape.record("input", (), "float32", full, (len(inputs), rounded_dtype))
            rounded = tape.record(f"round_{rounded_dtype}", (weights.node,), "float32", full)
            weights = current_weights(STAND_IN, weights, rounded, half)
        new_param, new_arrays, scalars = update.apply(STAND_IN, weights, grad, arrays)
    finally:
        current_tape.reset(token)

    results = [_result(update, "the parameter", inputs[PARAM], new_param)]
    results += [_result(update, f"state {key!r}", arrays[key], new_arrays[key]) for key in arrays]
    if rounded_dtype is not None:
        results.append((half.node, new_param.node))
    program = Program(
        tuple(tape.records), tuple(results), tuple(tape.ties), tuple(tape.broadcasts), len(full)
    )
    return Trace(program, tape.numbers, scalars, tape.reads, tape.obstacle, tape.has_matmul)


def _result(update: Update, what: str, old: Traced, new: Any) -> tuple[int, int]:
    tape = old.tape
    if type(new) is not Traced or new.labels != old.labels or new.dtype != old.dtype:
        found = Spec(tape.shape_of(new.labels), new.dtype) if type(new) is Traced else None
        update.check_result(what, Spec(tape.shape_of(old.labels), old.dtype), found)
        tape.broadcast(old.labels, new.labels)
    return old.node, new.node
