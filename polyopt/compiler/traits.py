"""What a trace shows about a rule's mathematics."""

import functools
from typing import NamedTuple

from polyopt.compiler.program import FIRST_STATE, REDUCTIONS, NotFusableError, parameter_axes
from polyopt.compiler.sweeps import schedule
from polyopt.compiler.tape import Reads
from polyopt.compiler.trace import Trace, trace
from polyopt.compiler.update import Update
from polyopt.core.state import Spec, state_layout, without_rate
from polyopt.rule import Rule

_LATE_STEP = 10**6  # past any warm-up in which a rule might behave more simply


class Traits(NamedTuple):
    """A rule that cannot be traced is assumed to be oriented and not elementwise."""

    elementwise: bool  # each element's update depends on that element alone
    oriented: bool  # transposing or reshaping the parameter may change the result
    reads_shape: bool = True


def traits(rule: Rule, param: Spec) -> Traits:
    """Return the traits of `rule` on such a parameter."""
    return _traits(without_rate(rule), param)


def _traces(rule: Rule, param: Spec) -> list[Trace]:
    layout = state_layout(rule, param)
    scalars = tuple((name, 0.5) for name in layout.scalars)
    updates = [Update(rule, step, scalars) for step in (1, 2, _LATE_STEP)]
    return [trace(update, param, param.dtype, layout.arrays) for update in updates]


@functools.lru_cache(maxsize=1024)
def _traits(rule: Rule, param: Spec) -> Traits:
    layout = state_layout(rule, param)
    try:
        traces = _traces(rule, param)
    except NotFusableError:
        return Traits(elementwise=False, oriented=True)
    oriented = any(each.reads >= Reads.AXES for each in traces)
    reduces = any(record.op in REDUCTIONS for each in traces for record in each.program.records)
    shared_state = any(spec.shape != param.shape for spec in layout.arrays.values())
    reads_shape = any(each.reads == Reads.SHAPE for each in traces)
    return Traits(not (oriented or reduces or shared_state), oriented, reads_shape)


def state_axes(rule: Rule, param: Spec) -> dict[str, tuple[int | None, ...]]:
    """Return the parameter's axis that each axis of each state array follows, None if it is 1 long.

    Raise `NotFusableError` unless kernels can step such a parameter.
    """
    return _state_axes(without_rate(rule), param)


@functools.lru_cache(maxsize=1024)
def _state_axes(rule: Rule, param: Spec) -> dict[str, tuple[int | None, ...]]:
    for each in _traces(rule, param):
        if each.obstacle:
            raise NotFusableError(each.obstacle)
        schedule(each.program)
    axis_of, records = parameter_axes(each.program), each.program.records[FIRST_STATE:]
    specs = state_layout(rule, param).arrays
    axes = {key: tuple(map(axis_of.get, r.labels)) for key, r in zip(specs, records, strict=False)}
    for key, spec in specs.items():
        if spec.shape != tuple(1 if at is None else param.shape[at] for at in axes[key]):
            raise NotFusableError("one of its arrays has an axis that the parameter lacks")
    return axes
