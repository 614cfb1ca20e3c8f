"""Choose how the foreach engine runs a program: on lists, on joined buffers or on stacks."""

from collections.abc import Sequence

from polyopt.compiler.foreach import ListProgram, print_lists
from polyopt.compiler.ir import PARAM, Program
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.foreach.base import Executor, is_elementwise
from polyopt.runtime.executors.foreach.joined import JoinedExecutor
from polyopt.runtime.executors.foreach.lists import ListExecutor
from polyopt.runtime.executors.foreach.scratch import Scratch
from polyopt.runtime.executors.foreach.stacks import StackedExecutor
from polyopt.runtime.operands import Operands


def make_executor(
    backend: Backend,
    program: Program,
    extents: Sequence[int] | None,
    params: Sequence[Operands],
    scratch: Scratch,
    *,
    complete: bool,
    narrow: bool,
    stochastic: bool,
) -> Executor:
    """Return the executor for parameters, which have `extents` if `needs_shapes` said so.

    `complete` says that no parameter like them sits this step out. With `narrow`, lists of bfloat16
    are computed in that type. `stochastic` is as for `with_rounding`.
    """
    if extents is not None:
        return StackedExecutor(backend, program, params, extents, scratch, stochastic)
    if printed := as_lists(backend, program, params[0], narrow):
        return ListExecutor(backend, program, params, printed)
    return JoinedExecutor(backend, program, params, scratch, complete)


def as_lists(
    backend: Backend, program: Program, param: Operands, narrow: bool
) -> ListProgram | None:
    """Return the list operations that compute a program from the tensors as they are stored."""
    (dtype, *others) = {view.dtype for view in param.arrays.values()}
    exact = dtype in ("float32", "float64") or (narrow and dtype == "bfloat16")
    if others or not exact or type(backend).apply_to_lists is Backend.apply_to_lists:
        return None
    return print_lists(program)


def needs_shapes(
    backend: Backend, program: Program, param: Operands, scratch: Scratch, narrow: bool
) -> bool:
    """Whether a program must be traced for each shape, and run on stacks."""
    if param.rounded or not is_elementwise(program):
        return True
    if as_lists(backend, program, param, narrow):
        return False
    return bool(param.counters) or not scratch.has_views(backend, param.tensors[PARAM])
