"""Run a step on arrays that have no values yet, such as those that `jax.jit` traces."""

import functools
from collections.abc import Mapping
from typing import Any

from polyopt.compiler.graph import untraceable
from polyopt.compiler.inline import SymbolicStep, symbolic_step
from polyopt.compiler.ir import FACTOR, LR, PARAM, STEP_COUNT, NotFusableError, Operand, Operation
from polyopt.compiler.lower import Access, Signature, Storage
from polyopt.compiler.prologue import NeedsNumbersError
from polyopt.compiler.step import Method, Update
from polyopt.model.groups import Preprocessing
from polyopt.model.layout import without_lr
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.foreach.evaluation import Evaluator


class _LazyEvaluator(Evaluator):
    """Keeps `//` and `%` exact. XLA divides by a reciprocal, so floor(7 / 7) could be 0."""

    def _compute(self, node: int, operation: Operation, held: dict[int, Any]) -> tuple[Array, str]:
        argument = self._operations[operation.arguments[0]]
        if operation.op == "floor" and argument.op == "divide":
            operation = argument._replace(op="floor_divide")
        return super()._compute(node, operation, held)


@functools.lru_cache(maxsize=1024)
def _traced(
    rule: Rule,
    scalars: tuple[str, ...],
    preprocessing: Preprocessing,
    method: Method,
    storages: tuple[tuple[Operand, Storage], ...],
) -> SymbolicStep:
    update = Update(rule, 1, dict.fromkeys(scalars, 0.0), preprocessing, method)
    try:
        return symbolic_step(update, dict(storages), clipped=FACTOR in dict(storages))
    except (NotFusableError, NeedsNumbersError) as reason:
        raise untraceable(reason) from None


def step_lazily(
    backend: Backend,
    update: Update,
    lr: Any,
    storages: Signature,
    arrays: Mapping[Operand, Array],
    stream: int,
) -> tuple[dict[Operand, Array], dict[str, Array]]:
    """Return what `step_arrays` does. The update's step and scalar state, and `lr`, are arrays."""
    xp, (shape, dtype) = backend.xp, storages[PARAM].seen
    if 0 in shape:
        return {operand: x for operand, x in arrays.items() if operand != FACTOR}, update.scalars
    rule, keys = without_lr(update.rule), tuple(update.scalars)
    program, numbers, extents, _ = _traced(
        rule, keys, update.preprocessing, update.method, tuple(storages.items())
    )
    access = Access(xp, backend.bits)
    singles = {STEP_COUNT: update.step, LR: lr}
    singles |= {Operand("scalar", key): value for key, value in update.scalars.items()}

    def load(operand: Operand) -> Array:
        if operand in singles:
            return xp.asarray(singles[operand], dtype=getattr(xp, dtype))
        return access.load(storages[operand], arrays[operand])

    evaluator = _LazyEvaluator(backend, program, extents, None)
    values = evaluator.lazily(tuple(new for _, new in program.changes), load, numbers)
    random = None
    if update.method == "update" and any(x.noise is not None for x in storages.values()):
        random = access.random_bits([stream], shape, update.step, None)
    results, scalars = {}, dict(update.scalars)
    for (old, _), value in zip(program.changes, values, strict=True):
        operand = program.operand(old)
        if operand.role == "scalar":
            scalars[operand.key] = value
        else:
            results[operand] = access.store(storages[operand], value, random)
    return results, scalars
