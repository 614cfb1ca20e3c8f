"""Run a step on the framework's own operations, one parameter at a time."""

from collections.abc import Mapping

import numpy as np

from polyopt.compiler.ir import GRAD, HALF, PARAM, Operand
from polyopt.compiler.lower import Access, Signature
from polyopt.compiler.step import Update, step
from polyopt.model.arrays import Shape, Spec
from polyopt.model.state import Scalars
from polyopt.rule import Array
from polyopt.runtime.backend import Backend
from polyopt.runtime.operands import Operands

# NumPy 1 computes in float64 when a Python float meets a float32 scalar.
_SCALARS_WIDEN = np.lib.NumpyVersion(np.__version__) < "2.0.0"


def step_arrays(
    backend: Backend,
    update: Update,
    storages: Signature,
    tensors: Mapping[Operand, Array],
    stream: int,
    strides: Shape = (),
) -> tuple[dict[Operand, Array], Scalars]:
    """Load, step and store, without writing. Return what changes, and the new scalar state."""
    access = Access(backend.xp, backend.bits)
    values = {
        operand: backend.for_rule(access.load(storages[operand], backend.operand(tensor)))
        for operand, tensor in tensors.items()
    }

    def to_half(_: Array) -> Array:
        """Some libraries' namespaces have no half-precision types, but their tensors do."""
        half = backend.empty(storages[HALF].stored, tensors[HALF])
        backend.assign(half, tensors[PARAM])
        return access.load(storages[HALF], backend.operand(half))

    results, scalars = step(backend.xp, update, values, to_half)
    random, shape = None, storages[PARAM].seen.shape
    rounds = any(storage.noise is not None for storage in storages.values())
    if rounds and update.method == "update" and 0 not in shape:
        random = access.random_bits([stream], shape, update.step, values[PARAM], strides)
    overwritten = backend.addresses([tensors[operand] for operand in results])
    stored = {}
    # State comes first, since it may be a view of any part of the old parameter.
    for operand, new in sorted(results.items(), key=lambda each: each[0].role != "state"):
        if new is values[operand]:
            continue  # What the rule hands back as it was must not be coded again.
        storage = storages[operand]
        if _SCALARS_WIDEN and isinstance(new, np.floating):
            new = new.astype(storage.seen.dtype)
        found: Spec | None = backend.spec(new) if hasattr(new, "dtype") else None
        update.check_result(operand, storage.seen, found)
        # A rule may hand back an input, or a view of one, which an earlier write would spoil.
        if backend.addresses([new])[0] in overwritten:
            new = new * 1.0
        stored[operand] = access.store(storage, new, random)
    return stored, scalars


def run_eagerly(backend: Backend, update: Update, param: Operands, grad: Array) -> Scalars:
    """Update one parameter in place, and return its new scalar state."""
    tensors = {**param.tensors, GRAD: grad}
    stored, scalars = step_arrays(backend, update, param.storages, tensors, *param.stream)
    for operand, value in stored.items():
        backend.assign(tensors[operand], value)
    return scalars
