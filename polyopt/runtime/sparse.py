"""Gradients that hold some rows of a table only."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from polyopt.compiler.traits import traits
from polyopt.model.arrays import Spec
from polyopt.model.state import ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.operands import check_like_parameter
from polyopt.runtime.state import check_divisible

_WORTH_POOLING = 2**14  # elements


def _rows(backend: Backend, slot: ParamState, grad: Array) -> tuple[Array, Array]:
    rows, values = backend.rows(grad)
    param, found = backend.view(slot.param), backend.view(values)
    # torch can also pick single elements, which leaves fewer axes.
    shape = (*found.shape[:1], *param.shape[len(param.shape) - len(found.shape) + 1 :])
    check_like_parameter(slot, "sparse gradient's rows", found, shape, param.device)
    return rows, values


def densify(backend: Backend, slot: ParamState, grad: Array) -> Array:
    """Return the same gradient with zeros in the rows that it leaves out."""
    rows, values = _rows(backend, slot, grad)
    dense = backend.empty(Spec(backend.spec(slot.param).shape, backend.spec(values).dtype), values)
    backend.assign(dense, backend.xp.zeros((), dtype=backend.xp.float32))
    backend.put_rows(dense, rows, values)
    return dense


def excerpt(
    backend: Backend, rule: Rule, slot: ParamState, grad: Array
) -> tuple[ParamState, Array, Callable[[], None]]:
    """Return a slot of just the rows seen, their gradient, and a function that puts them back."""
    if not traits(rule, backend.spec(slot.param)).elementwise:
        raise ValueError(
            f"'sparse': 'lazy' needs an elementwise rule, but {rule.name} relates the rows of "
            f"parameter {slot.name!r} to each other. Remove the setting from its group."
        )
    rows, values = _rows(backend, slot, grad)
    if isinstance(rows, tuple) and slot.precision.state_dtype == "int8":
        raise ValueError(
            f"The sparse gradient of parameter {slot.name!r} has single elements, and int8 state "
            "is updated lazily by whole rows. Give its group state_dtype='bfloat16'."
        )
    check_divisible(backend, slot, "a lazy update takes some of its rows")
    part = replace(
        slot,
        is_part=True,
        param=backend.take_rows(slot.param, rows),
        arrays={key: backend.take_rows(array, rows) for key, array in slot.arrays.items()},
        master=None if slot.master is None else backend.take_rows(slot.master, rows),
    )

    def put_back() -> None:
        backend.put_rows(slot.param, rows, part.param)
        if slot.master is not None:
            backend.put_rows(slot.master, rows, part.master)
        for key, array in slot.arrays.items():
            backend.put_rows(array, rows, part.arrays[key])
        slot.step, slot.scalars = part.step, part.scalars

    return part, values, put_back


def pool(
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

    slots, values, followers = [], [], []
    for members in alike.values():
        group, columns = [part for part, _ in members], zip(*(t for _, t in members), strict=True)
        joined = list(filter(None, map(backend.join_rows, columns))) if len(group) > 1 else []
        if not joined:
            slots += group
            values += [tensors[0] for _, tensors in members]
            continue
        whole = replace(group[0])
        rows = zip(*((tensor, *views) for tensor, views in joined[1:]), strict=True)
        for slot, (param, *rest) in zip((whole, *group), rows, strict=True):
            slot.param, slot.arrays = param, dict(zip(slot.arrays, rest, strict=False))
            slot.master = None if slot.master is None else rest[-1]
        slots.append(whole)
        values.append(joined[0][0])
        followers += [(part, whole) for part in group]

    def hand_back() -> None:
        for part, whole in followers:
            part.step, part.scalars = whole.step, whole.scalars

    return slots, values, hand_back
