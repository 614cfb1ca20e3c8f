"""Choose the plan for a program and its members."""

from collections.abc import Sequence

from polyopt.compiler.foreach import ListProgram, print_lists
from polyopt.compiler.ir import PARAM, Program
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.foreach.plans import (
    JoinedPlan,
    ListPlan,
    Plan,
    StackedPlan,
    is_elementwise,
)
from polyopt.runtime.executors.foreach.rounded import RoundedPlan
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.operands import Member


def make_plan(
    backend: Backend,
    program: Program,
    extents: Sequence[int] | None,
    members: Sequence[Member],
    scratch: Scratch,
    *,
    complete: bool,
    narrow: bool,
    stochastic: bool,
) -> Plan:
    """Return the plan for members that `needs_shapes` has sorted, which then have `extents`.

    `complete` says that no member like them sits this step out. With `narrow`, lists
    of bfloat16 are computed in that type. `stochastic` is as for `with_rounding`.
    """
    if extents is not None and members[0].rounded and 0 not in members[0].spec.shape:
        return RoundedPlan(backend, program, members, extents, scratch, stochastic)
    if extents is not None:
        return StackedPlan(backend, program, members, extents)
    printed = as_lists(backend, program, members[0], narrow)
    if printed:
        return ListPlan(backend, program, members, printed)
    return JoinedPlan(backend, program, members, scratch, complete)


def as_lists(
    backend: Backend, program: Program, member: Member, narrow: bool
) -> ListProgram | None:
    """Return the list operations that compute a program from the tensors as they are stored."""
    (dtype, *others) = {view.dtype for view in member.views[: member.array_count]}
    exact = dtype in ("float32", "float64") or (narrow and dtype == "bfloat16")
    if others or not exact or type(backend).apply_to_lists is Backend.apply_to_lists:
        return None
    return print_lists(program, member.array_count)


def needs_shapes(
    backend: Backend, program: Program, member: Member, scratch: Scratch, narrow: bool
) -> bool:
    """Whether a program must be traced for each shape, and run on stacks."""
    if member.rounded or not is_elementwise(program, member.array_count):
        return True
    if as_lists(backend, program, member, narrow):
        return False
    return bool(member.counters) or not scratch.has_views(backend, member.tensors[PARAM])
