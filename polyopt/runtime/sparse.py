"""Gradients that hold some rows of a table only."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from operator import attrgetter

from polyopt.compiler.traits import traits
from polyopt.model.arrays import Spec
from polyopt.model.groups import ParamGroup, Preprocessing
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.rows import row_jobs
from polyopt.runtime.jobs import Draft, StepContext
from polyopt.runtime.operands import check_like_parameter
from polyopt.runtime.plan import CheckedTensors, PlanKey
from polyopt.runtime.state import check_divisible

_WORTH_POOLING = 2**14  # elements


def add_sparse_jobs(
    context: StepContext,
    draft: Draft,
    groups: list[ParamGroup],
    grads: list[Array],
    sparse: list[bool],
    turn: Hashable,
) -> list[Array]:
    """Add the jobs of the gradients that stay rows, and return the others as dense tensors.

    `sparse` has a flag for each gradient that is not None. Rows are updated where they lie if a
    kernel can do that, and are otherwise copied out and back.
    """
    flags, lazy = iter(sparse), [group.lazy for group in groups for _ in group.parameters]
    as_rows = [x is not None and next(flags) and y for x, y in zip(grads, lazy, strict=True)]
    if any(as_rows) and context.choice.engine in ("auto", "fused"):
        jobs, draft.conflict = row_jobs(context, turn, groups, grads, as_rows)
        if jobs or draft.conflict:
            draft.jobs += jobs
            stepped = (state for job in jobs for each in job.progress for state in each.states)
            draft.written += [state.param for state in stepped]
            grads = [None if taken else x for x, taken in zip(grads, as_rows, strict=True)]
    remaining, dense = iter(grads), list[Array]()
    for group in groups:
        given = list(itertools.islice(remaining, len(group.parameters)))
        if group.lazy:
            given = _add_excerpts(context, draft, group, given)
        dense += densify(context.plan.backend, group, given)
    return dense


def _rows(backend: Backend, state: ParamState, grad: Array) -> tuple[Array, Array]:
    rows, values = backend.rows(grad)
    param, found = backend.view(state.param), backend.view(values)
    # torch can also pick single elements, which leaves fewer axes.
    shape = (*found.shape[:1], *param.shape[len(param.shape) - len(found.shape) + 1 :])
    check_like_parameter(state, "sparse gradient's rows", found, shape, param.device)
    return rows, values


def _sparse_places(backend: Backend, grads: Sequence[Array]) -> list[int]:
    places = [at for at, grad in enumerate(grads) if grad is not None]
    return list(itertools.compress(places, backend.sparse([grads[at] for at in places])))


def densify(backend: Backend, group: ParamGroup, grads: Sequence[Array]) -> list[Array]:
    """Return a group's gradients, with zeros in the rows that sparse ones leave out."""
    dense = list(grads)
    for at in _sparse_places(backend, grads):
        state = group.parameters[at]
        rows, values = _rows(backend, state, grads[at])
        spec = Spec(backend.spec(state.param).shape, backend.spec(values).dtype)
        dense[at] = backend.empty(spec, values)
        backend.assign(dense[at], backend.xp.zeros((), dtype=backend.xp.float32))
        backend.put_rows(dense[at], rows, values)
    return dense


def _add_excerpts(
    context: StepContext, draft: Draft, group: ParamGroup, grads: Sequence[Array]
) -> list[Array]:
    """Step copies of the rows that sparse gradients name. Return the dense gradients."""
    backend, others, taken = context.plan.backend, list(grads), []
    for at in _sparse_places(backend, grads):
        context.prepare(group.parameters[at], group)
        taken.append(_excerpt(backend, group.rule, group.parameters[at], grads[at]))
        others[at] = None
    if taken:
        states, rows, hand_back = _pool(backend, [x[0] for x in taken], [x[1] for x in taken])
        # Excerpts are new at every step, so the plan keeps nothing of them.
        groups = [group.like(group.rule, states)]
        checked = CheckedTensors(context.plan, PlanKey(None, context.clipped), groups, rows)
        found = checked.locate(rows)
        assert found
        draft.add_tasks(context, groups, checked, found, checked.tasks(groups, found.present))
        draft.afterwards[:0] = [hand_back, *(put_back for _, _, put_back in taken)]
    return others


def _excerpt(
    backend: Backend, rule: Rule, state: ParamState, grad: Array
) -> tuple[ParamState, Array, Callable[[], None]]:
    """Return the state of just the rows seen, their gradient, and what puts them back."""
    if not traits(rule, backend.spec(state.param)).elementwise:
        raise ValueError(
            f"'sparse': 'lazy' needs an elementwise rule, but {rule.name} relates the rows of "
            f"parameter {state.name!r} to each other. Remove the setting from its group."
        )
    rows, values = _rows(backend, state, grad)
    if isinstance(rows, tuple) and state.precision.state_dtype == "int8":
        raise ValueError(
            f"The sparse gradient of parameter {state.name!r} has single elements, and int8 state "
            "is updated lazily by whole rows. Give its group state_dtype='bfloat16'."
        )
    check_divisible(backend, state, "a lazy update takes some of its rows")
    part = replace(
        state,
        is_part=True,
        param=backend.take_rows(state.param, rows),
        arrays={key: backend.take_rows(array, rows) for key, array in state.arrays.items()},
        master=None if state.master is None else backend.take_rows(state.master, rows),
    )

    def put_back() -> None:
        backend.put_rows(state.param, rows, part.param)
        if state.master is not None:
            backend.put_rows(state.master, rows, part.master)
        for key, array in state.arrays.items():
            backend.put_rows(array, rows, part.arrays[key])
        state.step, state.scalars = part.step, part.scalars

    return part, values, put_back


def _pool(
    backend: Backend, parts: list[ParamState], grads: list[Array]
) -> tuple[list[ParamState], list[Array], Callable[[], None]]:
    """Join small excerpts that are alike: checking each would cost more than updating it.

    Their tensors become views of the pool's. The function returned hands back its progress.
    """
    alike = defaultdict(list)
    for part, grad in zip(parts, grads, strict=True):
        shape, _, device, *_ = backend.view(grad)
        masters = [] if part.master is None else [part.master]
        tensors = [grad, part.param, *part.arrays.values(), *masters]
        dtypes = [each.dtype for each in tensors]
        key = (part.step, tuple(part.scalars.items()), shape[1:], device, *part.arrays, *dtypes)
        pooled = math.prod(shape) < _WORTH_POOLING and not part.precision.is_random
        alike[key if pooled else part].append((part, tensors))

    states, values, followers = [], [], []
    for entries in alike.values():
        group, columns = [part for part, _ in entries], zip(*(t for _, t in entries), strict=True)
        joined = list(filter(None, map(backend.join_rows, columns))) if len(group) > 1 else []
        if not joined:
            states += group
            values += [tensors[0] for _, tensors in entries]
            continue
        whole = replace(group[0])
        rows = zip(*((tensor, *views) for tensor, views in joined[1:]), strict=True)
        for state, (param, *rest) in zip((whole, *group), rows, strict=True):
            state.param, state.arrays = param, dict(zip(state.arrays, rest, strict=False))
            state.master = None if state.master is None else rest[-1]
        states.append(whole)
        values.append(joined[0][0])
        followers += [(part, whole) for part in group]

    def hand_back() -> None:
        for part, whole in followers:
            part.step, part.scalars = whole.step, whole.scalars

    return states, values, hand_back


def skipping_zeros(group: ParamGroup, any_rounding_bits: bool = False) -> ParamGroup:
    """Return the group as lazy, if the rows that a sparse gradient lacks would not change.

    With `any_rounding_bits`, the weights need not be rounded as a dense step would round them.
    """
    untouched = group.preprocessing == Preprocessing(loss_scale=group.preprocessing.loss_scale)
    lazy = untouched and group.rule._ignores_zeros()
    # Rows that are taken out draw other random bits, and may not be whole blocks.
    obstacle = "precision.is_compact" if any_rounding_bits else "precision.is_random"
    lazy = lazy and not any(map(attrgetter(obstacle), group.parameters))
    return replace(group, lazy=True) if lazy else group
