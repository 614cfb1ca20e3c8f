"""Gradients that hold some rows of a table only."""

from collections.abc import Callable
from dataclasses import replace

from polyopt.backend import Backend
from polyopt.compiler.traits import traits
from polyopt.engines.roster import check_like_parameter
from polyopt.rule import Array, Rule
from polyopt.slot import Slot
from polyopt.state import Spec


def _rows(backend: Backend, slot: Slot, grad: Array) -> tuple[Array, Array]:
    rows, values = backend.rows(grad)
    param, found = backend.view(slot.param), backend.view(values)
    # torch can also pick single elements, which leaves fewer axes.
    shape = (*found.shape[:1], *param.shape[len(param.shape) - len(found.shape) + 1 :])
    check_like_parameter(slot, "sparse gradient's rows", found, shape, param.device)
    return rows, values


def densify(backend: Backend, slot: Slot, grad: Array) -> Array:
    """Return the same gradient with zeros in the rows that it leaves out."""
    rows, values = _rows(backend, slot, grad)
    dense = backend.empty(Spec(backend.spec(slot.param).shape, backend.spec(values).dtype), values)
    backend.assign(dense, backend.xp.zeros((), dtype=backend.xp.float32))
    backend.put_rows(dense, rows, values)
    return dense


def excerpt(
    backend: Backend, rule: Rule, slot: Slot, grad: Array
) -> tuple[Slot, Array, Callable[[], None]]:
    """Return a slot of just the rows seen, their gradient, and a function that puts them back."""
    if not traits(rule, backend.spec(slot.param)).elementwise:
        raise ValueError(
            f"'sparse': 'lazy' needs an elementwise rule, but {rule.name} relates the rows of "
            f"parameter {slot.name!r} to each other. Remove the setting from its group."
        )
    rows, values = _rows(backend, slot, grad)
    part = replace(
        slot,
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
