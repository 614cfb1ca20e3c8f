"""What a trace shows about a rule's mathematics."""

import functools
from typing import NamedTuple

from polyopt.compiler.program import REDUCTIONS, NotFusableError
from polyopt.compiler.tape import Reads
from polyopt.compiler.trace import trace
from polyopt.rule import Rule
from polyopt.state import Spec, state_layout, without_rate
from polyopt.update import Update

_LATE_STEP = 10**6  # past any warm-up in which a rule might behave more simply


class Traits(NamedTuple):
    """A rule that cannot be traced is assumed to be oriented and not elementwise."""

    elementwise: bool  # each element's update depends on that element alone
    oriented: bool  # transposing or reshaping the parameter may change the result


def traits(rule: Rule, param: Spec) -> Traits:
    """Return the traits of `rule` on such a parameter."""
    return _traits(without_rate(rule), param)


@functools.lru_cache(maxsize=1024)
def _traits(rule: Rule, param: Spec) -> Traits:
    layout = state_layout(rule, param)
    scalars = tuple((name, 0.5) for name in layout.scalars)
    try:
        traces = [
            trace(Update(rule, step, scalars), param, param.dtype, layout.arrays)
            for step in (1, 2, _LATE_STEP)
        ]
    except NotFusableError:
        return Traits(elementwise=False, oriented=True)
    oriented = any(each.reads >= Reads.AXES for each in traces)
    reduces = any(record.op in REDUCTIONS for each in traces for record in each.program.records)
    shared_state = any(spec.shape != param.shape for spec in layout.arrays.values())
    return Traits(not (oriented or reduces or shared_state), oriented)
