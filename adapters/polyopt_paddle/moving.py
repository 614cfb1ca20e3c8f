"""Move a run out of Paddle, or into it."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau
from typing_extensions import Unpack

from polyopt.adapter import transfer
from polyopt.adapter.drop_in import dialect_of
from polyopt.adapter.transfer import Arrival, Options, Rate, Run
from polyopt.checkpoint.contents import Checkpoint, Clipping
from polyopt.dialects.codec import ParameterState
from polyopt.dialects.paddle import DIALECTS
from polyopt.engines.dispatch import Engine
from polyopt.errors import CheckpointError
from polyopt.optimizer import Batch
from polyopt.slot import Slot
from polyopt.treatment import Treatment
from polyopt_paddle import state_dicts
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.base import Fused
from polyopt_paddle.drop_ins import native_stepper
from polyopt_paddle.groups import Groups, NativeGroups, RuleGroups
from polyopt_paddle.layers import model_tensors
from polyopt_paddle.optimizer import Optimizer

_FRAMEWORK = "paddle"
_NATIVES = {getattr(paddle.optimizer, name): dialect for name, dialect in DIALECTS.items()}
# Each kind's class, and its attributes in the constructor's order.
_CLIPS: dict[Any, tuple[Any, tuple[str, ...]]] = {
    "value": (paddle.nn.ClipGradByValue, ("max", "min")),
    "norm": (paddle.nn.ClipGradByNorm, ("clip_norm",)),
    "global_norm": (paddle.nn.ClipGradByGlobalNorm, ("clip_norm",)),
}


def _wound_forward(scheduler: Any, position: int | None, rate: float) -> Any:
    """Return a copy of a scheduler at a position. Only stepping sets every kind's inner state."""
    moved = copy.deepcopy(scheduler)
    if position is None:
        return moved
    if isinstance(moved, ReduceOnPlateau):
        moved.last_epoch, moved.last_lr = position, rate
        return moved
    if moved.last_epoch > position:
        raise CheckpointError(
            f"The scheduler is at position {moved.last_epoch}, past the saved run's {position}, "
            "and cannot be wound back. Pass a new one."
        )
    for _ in range(position - moved.last_epoch):
        moved.step()
    return moved


class _PaddleRun(Run):
    def __init__(self, optimizer: Any, groups: Groups) -> None:
        self._optimizer, self._groups = optimizer, groups
        self.batches = groups.batches()
        self._parts = {slots[0]: part for part, slots in groups.parts().items()}
        self.position = None if groups.scheduler is None else groups.scheduler.last_epoch

    def base_rate(self, batch: Batch) -> float:
        part, scheduler = self._parts[batch.slots[0]], self._groups.scheduler
        if scheduler is None or part.group in self._groups.own_rates:
            return batch.rule.lr
        warms_up = isinstance(scheduler, paddle.optimizer.lr.LinearWarmup)
        return float(part.multiplier * (scheduler.end_lr if warms_up else scheduler.base_lr))

    def clipping(self, batch: Batch) -> Clipping | None:
        for scope, (clip, slots) in enumerate(self._groups.clips):
            if batch.slots[0] not in slots:
                continue
            kind = next((kind for kind, (cls, _) in _CLIPS.items() if type(clip) is cls), None)
            if kind is None:
                raise CheckpointError(
                    f"A checkpoint can record Paddle's three ClipGradBy classes, but not "
                    f"{type(clip).__name__}. Use one of those, or clip in the training loop."
                )
            return Clipping(
                kind, tuple(float(getattr(clip, name)) for name in _CLIPS[kind][1]), scope
            )
        return None

    def plan(
        self, rates: Sequence[Rate | None], position: int | None, steps: Mapping[Slot, int]
    ) -> Callable[[], None]:
        groups, scheduler = self._groups, self._groups.scheduler
        parts = [self._parts[batch.slots[0]] for batch in self.batches]
        wanted: dict[int | None, list[float]] = defaultdict(list)
        for part, rate in zip(parts, rates, strict=True):
            if rate and part.multiplier:
                owner = part.group if part.group in groups.own_rates else None
                wanted[owner].append(rate.current / part.multiplier)
        following = wanted.pop(None, [])
        own_rates = {number: transfer.one_rate(each, "a group") for number, each in wanted.items()}
        if scheduler is None:
            shared = transfer.one_rate(following, "this optimizer")
            transfer.warn_unscheduled(position, "Give the optimizer a scheduler as learning_rate=.")
        else:
            moved = _wound_forward(scheduler, position, next(iter(following), scheduler.last_lr))
            if isinstance(scheduler, ReduceOnPlateau):
                transfer.warn(
                    "ReduceOnPlateau goes on from the saved rate, but forgets its best metric."
                )

        def finish() -> None:
            groups.own_rates.update(own_rates)  # type: ignore[arg-type]
            if scheduler is not None:
                vars(scheduler).update(vars(moved))
            elif shared is not None:
                self._optimizer.set_lr(shared)
            transfer.check_schedule(rates, [batch.rule.lr for batch in groups.batches()], position)

        return finish


class _NativeRun(_PaddleRun):
    """Paddle's own optimizer, whose state is in its accumulators or still waiting to be."""

    def __init__(self, optimizer: Any) -> None:
        self._dialect = dialect_of(optimizer, _NATIVES)
        self.stepper = native_stepper(optimizer, self._dialect)
        super().__init__(optimizer, NativeGroups(optimizer, self._dialect))
        self._saved: state_dicts.Saved | None = None

    def _read(self) -> state_dicts.Saved:
        optimizer = self._optimizer
        live = {
            tensor.name: tensor
            for each in optimizer._accumulators.values()
            for tensor in each.values()
        }
        keys = [entry.key for entry in self._dialect.entries]
        waiting = {k: v for k, v in optimizer._accumulators_holder.items() if k != "polyopt"}
        entries = state_dicts.split_keys(waiting, keys, optimizer._name)
        entries |= state_dicts.split_keys(live, keys, optimizer._name)
        transfer.warn_if_mishandled(
            self._dialect, {"rescale_grad": getattr(optimizer, "_rescale_grad", 1.0)}
        )
        return state_dicts.Saved(entries, optimizer._master_weights)

    def state(self, batch: Batch, slot: Slot) -> ParameterState | None:
        self._saved = self._saved or self._read()
        layout = state_dicts.layout_of(slot, batch.rule, self._dialect)
        known = ParameterState(max(self.position, 1)) if self.position else None
        return self._saved.read(slot.name, slot, batch.rule, layout, known)

    def store(self, batch: Batch, slot: Slot, state: ParameterState | None) -> None:
        optimizer = self._optimizer
        optimizer._accumulators_holder = {}
        if state is None and slot.name not in optimizer._already_create_accumulator:
            return
        super().store(batch, slot, state)
        self.stepper.prepare_state(slot, batch.rule)
        optimizer._create_accumulators(
            paddle.static.default_main_program().global_block(), [slot.param]
        )
        for key, tensor in state_dicts.native_entries(slot, batch.rule, self._dialect).items():
            BACKEND.write(
                optimizer._get_accumulator_master(key, slot.param), BACKEND.borrow(tensor)
            )
        if slot.master is not None:
            BACKEND.assign(optimizer._master_weights[slot.name], slot.master)
        slot.reset()


def _run_of(optimizer: Any) -> Run:
    if not isinstance(optimizer, Fused):
        return _NativeRun(optimizer)
    run = _PaddleRun(optimizer, optimizer._groups)
    run.stepper = optimizer._stepper
    run.stepper.master_weights = bool(optimizer._multi_precision)
    return run


def export(
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer,
    *,
    scheduler: LRScheduler | None = None,
    transposed: Mapping[str, bool] | None = None,
) -> Checkpoint:
    """Copy a run into a checkpoint. The optimizer may be polyopt's or Paddle's own.

    The optimizer knows its scheduler, so `scheduler` may be left out. `transposed` says of
    matrices outside Linear layers that they are stored as (in, out).
    """
    if scheduler is not None and scheduler is not optimizer._learning_rate:
        raise ValueError("The scheduler is not this optimizer's learning_rate. Leave it out.")
    return transfer.export(_FRAMEWORK, model_tensors(model), _run_of(optimizer), transposed)


def restore(
    checkpoint: Checkpoint,
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer,
    **options: Unpack[Options],
) -> None:
    """Fill a model and its optimizer, polyopt's or Paddle's own, and wind its scheduler forward."""
    Arrival(_FRAMEWORK, checkpoint, model_tensors(model), options).restore(_run_of(optimizer))


def resume(
    checkpoint: Checkpoint,
    model: paddle.nn.Layer,
    *,
    learning_rate: LRScheduler | float | None = None,
    engine: Engine = "auto",
    threads: int | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Fill a model, and return an optimizer that goes on where the checkpoint's stopped.

    A scheduler given as `learning_rate` is wound forward, and a number replaces the saved rate.
    Groups keep the ratios of their rates. Saved clipping and regularizers are applied.
    """
    arrival = Arrival(_FRAMEWORK, checkpoint, model_tensors(model), options)
    rates = [group.rate for group in arrival.groups]
    scheduled = isinstance(learning_rate, LRScheduler)
    now = (
        _wound_forward(learning_rate, checkpoint.schedule_position, rates[0].current)()
        if scheduled
        else None
    )
    leader, multipliers = transfer.rate_ratios(rates, now)

    optimizer = Optimizer(
        [
            group.dictionary()
            | {
                "learning_rate": multiplier,
                "transposed": [each.transposed for each in group.tensors],
            }
            for group, multiplier in zip(arrival.groups, multipliers, strict=True)
        ],
        arrival.groups[0].rule,
        learning_rate=learning_rate if scheduled else leader.current,
        master_weights=arrival.master_weights,
        engine=engine,
        threads=threads,
    )
    groups = optimizer._groups
    assert isinstance(groups, RuleGroups)
    groups.pin([Treatment(l1=each.treatment.l1, l2=each.treatment.l2) for each in arrival.groups])
    scopes = defaultdict(list)
    for group, slots in zip(arrival.groups, groups.slots, strict=True):
        if group.clipping:
            scopes[group.clipping] += slots
    groups.clips = [(_CLIPS[clip.kind][0](*clip.limits), slots) for clip, slots in scopes.items()]
    arrival.restore(_run_of(optimizer))
    if isinstance(learning_rate, int | float):
        optimizer.set_lr(learning_rate)
    return optimizer
