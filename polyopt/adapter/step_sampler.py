"""Sample a live run's weights, buffers, gradients and optimizer state, a step at a time."""

import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.adapter.export import in_own_scope
from polyopt.adapter.live import LiveModel
from polyopt.adapter.transfer import Transfer
from polyopt.checkpoint import run_record
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.match import without_tensors
from polyopt.checkpoint.run_record import RunRecord, Snapshot, buffers_of
from polyopt.checkpoint.samples import norm, sample
from polyopt.checkpoint.weights import BATCH_COUNTER, Weight
from polyopt.conversion.assembly import Provenance, assemble
from polyopt.errors import CheckpointError
from polyopt.frameworks.run import OptimizerState
from polyopt.model.arrays import NumpyArray, Shape, working_dtype
from polyopt.model.groups import SavedGroup
from polyopt.model.state import ParamState

GroupLrs = Callable[[Any], list[tuple[Sequence[Any], float | None]]]


class StepSampler:
    """Call `begin` once. For each step, call `take_gradients` before it and `take` after it."""

    def __init__(
        self, transfer: Transfer, model: LiveModel, optimizers: list[Any], group_lrs: GroupLrs
    ) -> None:
        self.transfer, self.model, self.optimizers = transfer, model, optimizers
        self.group_lrs = group_lrs
        self._step: Snapshot | None = None
        self._last: dict[str, NumpyArray] = {}
        self._first_buffers: dict[str, tuple[Shape, NumpyArray, float]] = {}

    @property
    def has_gradients(self) -> bool:
        return self._step is not None

    def _is_buffer(self, weight: Weight) -> bool:
        """Whether a tensor is a buffer that can be sampled. Only torch counts a norm's batches."""
        return (
            weight.role == "buffer"
            and self.model.is_tensor(weight.tensor)
            and not weight.spec.dtype.startswith("complex")
            and not weight.names[0].endswith(BATCH_COUNTER)
        )

    def take_first_buffers(self) -> None:
        """Sample the buffers before the first forward pass changes them."""
        for each in filter(self._is_buffer, self.model.weights()):
            array = self.model.backend.borrow(each.tensor)
            self._first_buffers[each.names[0]] = each.spec.shape, sample(array), norm(array)

    def _is_recorded(self, weight: Weight) -> bool:
        first = self._first_buffers.get(weight.names[0])
        return weight.may_train or bool(first and first[0] == weight.spec.shape)

    def _assembled(
        self, weights: Sequence[Weight], optimizers: Sequence[Any], with_state: bool
    ) -> tuple[Checkpoint, dict[str, str]]:
        """Return the run over borrowed arrays, and the class that holds each tensor."""
        known, unknown, classes = list[OptimizerState](), list[SavedGroup](), dict[str, str]()
        names = {id(each.tensor): each.names[0] for each in weights if each.may_train}
        for optimizer in optimizers:
            try:
                with self.transfer.open(optimizer) as (live,):
                    live.copies = False
                    if with_state:
                        stored = live.read_state(weights)
                    else:
                        stored = live.stored_form(weights).optimizer
            except CheckpointError:
                for tensors, lr in self.group_lrs(optimizer):
                    held = tuple({names[id(x)]: None for x in tensors if id(x) in names})
                    name = run_record.NO_LR if lr is None else run_record.UNKNOWN
                    rule = {"name": name, "version": 1, "options": {"lr": lr or 0.0}}
                    unknown.append(SavedGroup(rule, held))
                    classes |= dict.fromkeys(held, type(optimizer).__name__)
                continue
            known.append(replace(stored, position=None))
            classes |= {x.param.names[0]: stored.name for g in stored.groups for x in g.parameters}
        origin = Provenance([], {}, Findings(), OptimizerState.joined(known) if known else None)
        found = assemble(self.model.framework.naming, weights, origin)
        found.groups += unknown
        idle = {each.names[0] for each in weights if not self._is_recorded(each)}
        return without_tensors(found, idle), classes

    def _snapshot(self) -> tuple[Snapshot, dict[str, Shape], dict[str, str]]:
        """Return the samples, each tensor's whole shape, and the class that holds it."""
        weights = self.model.weights()
        for weight in filter(self._is_recorded, weights):
            weight.array = self.model.backend.borrow(weight.tensor)
        whole, classes = self._assembled(weights, self.optimizers, with_state=True)
        shapes, state = {name: each.shape for name, each in whole.weights.items()}, {}
        for name, each in whole.state.items():
            arrays = {key: sample(x, shapes[name]) for key, x in each.arrays.items()}
            master = None if each.master is None else sample(each.master)
            state[name] = ParamState.saved(each.step, arrays, dict(each.scalars), master)
        run = replace(whole, weights={k: sample(x) for k, x in whole.weights.items()}, state=state)
        snapshot = Snapshot(run, {name: norm(each) for name, each in whole.weights.items()})
        return snapshot, shapes, classes

    def begin(self, folder: Path) -> RunRecord:
        """Return a record that starts here, just before the first step."""
        start, shapes, classes = self._snapshot()
        for name in buffers_of(start.run):
            _, start.run.weights[name], start.weight_norms[name] = self._first_buffers[name]
        self._first_buffers = {k: x for k, x in self._first_buffers.items() if k in shapes}
        self._last = start.run.weights
        return RunRecord(folder, secrets.token_hex(8), shapes, classes, start)

    def _dense(self, grad: Any, weight: Weight) -> NumpyArray:
        backend = self.model.backend
        if not backend.sparse([grad])[0]:
            return backend.borrow(grad)
        rows, values = backend.rows(grad)
        dense = np.zeros(weight.array.shape, working_dtype(weight.spec.dtype))
        index = tuple(map(backend.borrow, rows if isinstance(rows, tuple) else (rows,)))
        dense[index] = backend.borrow(values)
        return dense

    def take_gradients(
        self, optimizer: Any, gradient_of: Callable[[Any], Any], scale: float, order: int | None
    ) -> None:
        """`order` counts the optimizers that have stepped before it, or is None if it has too."""
        weights, found = self.model.weights(), []
        held = {id(x) for tensors, _ in self.group_lrs(optimizer) for x in tensors}
        for each in (x for x in weights if x.may_train and id(x.tensor) in held):
            if (grad := gradient_of(each.tensor)) is not None:
                each.array = self._dense(grad, each)  # So it is laid out as its weight would be.
                found.append(each.names[0])
        run, _ = self._assembled(weights, [optimizer], with_state=False)
        step = self._step = self._step or Snapshot(replace(run, groups=[]), {})
        if order is not None:
            kept = [x for x in step.run.groups if set(x.parameters).isdisjoint(found)]
            step.run.groups = kept + [
                replace(x, clipping=in_own_scope(x.clipping, order))
                for x in run.groups
                if x not in kept
            ]
        for name in found:
            values = sample(run.weights[name])
            step.gradients[name] = values if scale == 1 else values / np.float32(scale)
            step.gradient_norms[name] = norm(run.weights[name]) / scale

    def take(self) -> Snapshot | None:
        """Return the step that has ended, or None if a loss scaler skipped it."""
        (now, _, _), step, self._step = self._snapshot(), self._step, None
        assert step
        overflowed = not all(map(math.isfinite, step.gradient_norms.values()))
        trained = now.run.weights.keys() - buffers_of(now.run)
        if overflowed and all(np.array_equal(now.run.weights[x], self._last[x]) for x in trained):
            return None  # Other scalers skip a step without calling the optimizer.
        run, self._last = replace(now.run, groups=step.run.groups), now.run.weights
        return replace(step, run=run, weight_norms=now.weight_norms)
