"""What a trace shows about a rule's mathematics."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polyopt.compiler.ir import (
    DECOMPOSITIONS,
    PRODUCTS,
    REDUCTIONS,
    RESHAPING,
    UNIT,
    VIEWS,
    NotFusableError,
    Program,
    parameter_axes,
    shape_of,
)
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.step import Update
from polyopt.compiler.tape import Reads
from polyopt.compiler.trace import Trace, trace
from polyopt.model.arrays import Spec
from polyopt.model.layout import NUMPY, first_state, state_layout, without_lr
from polyopt.rule import Rule

# Past any warm-up in which a rule might behave more simply. One with a schedule may end sooner.
_LATE_STEPS = (10**6, 10**4, 500, 50)
_DECOMPOSING = 10  # A decomposition takes about as long as this many products of its size.


class Traits(NamedTuple):
    """A rule that cannot be traced is assumed to be oriented and not elementwise."""

    elementwise: bool  # each element's update depends on that element alone
    oriented: bool  # transposing or reshaping the parameter may change the result
    reads_shape: bool = True
    decomposes: bool = False  # It uses eigh, qr or svd, whose vectors are each library's choice.
    reads_rank: bool = True  # It may treat a vector otherwise than a matrix.
    keeps_axes: bool = True  # A reduction or a state array has some of the axes, but not all.
    products: int = 0  # about how many multiplications a step's linear algebra takes


def traits(rule: Rule, param: Spec) -> Traits:
    """Return the traits of `rule` on such a parameter."""
    return _traits(without_lr(rule)._for_trial_on(param.shape), param)


def _trace_at(step: int, rule: Rule, param: Spec, changing: Sequence[str] | None = None) -> Trace:
    layout = state_layout(rule, param)
    scalars = dict.fromkeys(layout.scalars, 0.5)
    return trace(Update(rule, step, scalars), param, param.dtype, layout.arrays, changing=changing)


@functools.lru_cache(maxsize=1024)
def late_step(rule: Rule, param: Spec) -> int:
    """Return a late step that the rule can take."""
    for step in _LATE_STEPS:
        with contextlib.suppress(ArithmeticError, ValueError):
            with contextlib.suppress(NotFusableError):
                _trace_at(step, rule, param)
            break
    return step


def _traces(rule: Rule, param: Spec) -> list[Trace]:
    traces = [_trace_at(step, rule, param) for step in (1, 2, late_step(rule, param))]
    # With symbols a trace takes both ways at each `cond`, also one that those steps miss.
    with contextlib.suppress(Exception):
        if (both := _trace_at(1, rule, param, changing=("lr",))).selects:
            return [both, *traces]
    return traces


def _outline(program: Program) -> object:
    """With linear algebra, the shape may choose among routes that give the same result."""
    ops = [each.op for each in program.operations]
    return set(ops) - VIEWS - RESHAPING if program.has_linear_algebra else ops


@functools.lru_cache(maxsize=1024)
def operations(rule: Rule, param: Spec) -> object:
    """Return a value that is equal for the shapes that a rule treats alike."""
    try:
        keys = list(state_layout(rule, param).arrays)
        return keys, [_outline(each.program) for each in _traces(rule, param)]
    except (NotFusableError, ValueError) as error:
        return type(error)


@functools.lru_cache(maxsize=1024)
def _traits(rule: Rule, param: Spec) -> Traits:
    layout = state_layout(rule, param)
    try:
        traces = _traces(rule, param)
    except NotFusableError:
        size, longest = math.prod(param.shape), max((1, *param.shape))
        return Traits(elementwise=False, oriented=True, products=size * size // longest)
    oriented = any(each.reads >= Reads.AXES for each in traces)
    reductions = [x for each in traces for x in each.program.operations if x.op in REDUCTIONS]
    foreign_state = [spec.shape for spec in layout.arrays.values() if spec.shape != param.shape]
    keeps_axes = any(set(each.labels) - {UNIT} for each in reductions) or any(
        set(shape) - {1} for shape in foreign_state
    )
    reads_shape = any(each.reads == Reads.SHAPE for each in traces)
    decomposes = any(each.program.uses(DECOMPOSITIONS) for each in traces)
    reads_rank = any(each.reads >= Reads.RANK for each in traces)
    elementwise = not (oriented or reductions or foreign_state)
    products = _multiplications(traces[-1]) or max(map(_multiplications, traces))
    return Traits(elementwise, oriented, reads_shape, decomposes, reads_rank, keeps_axes, products)


def _multiplications(traced: Trace) -> int:
    operations, total = traced.program.operations, 0
    for op, arguments, _, labels, _ in map(operations.__getitem__, traced.program.needed()):
        if op in PRODUCTS or op in DECOMPOSITIONS or op == "solve":
            first = shape_of(operations[arguments[0]].labels, traced.extents)
            result = shape_of(labels, traced.extents) if op in PRODUCTS else (_DECOMPOSING, *first)
            total += math.prod(result) * first[-1]
    return total


def has_elementwise_init(rule: Rule, rank: int) -> bool:
    """Whether a piece of a parameter with so many axes can start its own state. A trial tells."""
    return _has_elementwise_init(without_lr(rule._for_trial_on((1,) * rank)), rank)


@functools.lru_cache(maxsize=1024)
def _has_elementwise_init(rule: Rule, rank: int) -> bool:
    whole, piece = np.random.default_rng(0).uniform(1, 2, (3,) * rank), (slice(1, None),) * rank
    with np.errstate(all="ignore"):
        arrays, scalars = first_state(rule, NUMPY, whole)
        own_arrays, own_scalars = first_state(rule, NUMPY, np.asarray(whole[piece]))
    return scalars == own_scalars and all(
        np.shape(x) == whole.shape and np.array_equal(x[piece], own_arrays.get(key, ()))
        for key, x in arrays.items()
    )


def state_axes(rule: Rule, param: Spec) -> dict[str, tuple[int | None, ...]]:
    """Return the parameter's axis that each axis of each state array follows, None if it is 1 long.

    Raise `NotFusableError` unless kernels can step such a parameter.
    """
    return _state_axes(without_lr(rule), param)


@functools.lru_cache(maxsize=1024)
def _state_axes(rule: Rule, param: Spec) -> dict[str, tuple[int | None, ...]]:
    for each in _traces(rule, param):
        if each.obstacle:
            raise NotFusableError(each.obstacle)
        loop_nest(each.program)
    axis_of, operations = parameter_axes(each.program), each.program.operations
    specs = state_layout(rule, param).arrays
    state = [x for x in operations if x.op == "input" and x.detail[0].role == "state"]
    axes = {x.detail[0].key: tuple(map(axis_of.get, x.labels)) for x in state}
    for key, spec in specs.items():
        if spec.shape != tuple(1 if at is None else param.shape[at] for at in axes[key]):
            raise NotFusableError("one of its arrays has an axis that the parameter lacks")
    return axes


def has_elementwise_terms(rule: Rule, param: Spec, names: Sequence[str]) -> bool:
    """Whether the shards of a parameter can each sum their own part of a rule's shared terms."""
    layout = state_layout(rule, param)
    if any(spec.shape != param.shape for spec in layout.arrays.values()):
        return False
    scalars, totals = dict.fromkeys(layout.scalars, 0.5), dict.fromkeys(names, param.dtype)
    for step in (1, 2, late_step(without_lr(rule), param)):
        update = Update(without_lr(rule), step, scalars, method="shared_terms")
        try:
            traced = trace(update, param, param.dtype, layout.arrays, totals=totals)
        except NotFusableError:
            return False
        reductions = sum(each.op in REDUCTIONS for each in traced.program.operations)
        if traced.reads >= Reads.AXES or reductions > len(names):
            return False
    return True
