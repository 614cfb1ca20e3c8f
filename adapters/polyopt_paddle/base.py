"""What `Optimizer` and the drop-ins share: stepping, saving and loading."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import paddle
from paddle.optimizer.lr import LambdaDecay

from polyopt.adapter.record import KEY, check_same_rule, read_record, recorded_rule
from polyopt.adapter.storage import check_master, install
from polyopt.dialects.codec import ParameterState
from polyopt.errors import CheckpointError, MigrationWarning, listing
from polyopt.optimizer import Batch, Controls, Stepper
from polyopt.rule import Array, Rule
from polyopt.slot import Slot
from polyopt_paddle import state_dicts
from polyopt_paddle.groups import Groups
from polyopt_paddle.state_dicts import MASTER_SUFFIX, MASTERS, SCHEDULER, Saved


def _gradient(param: Array) -> Array:
    if param.stop_gradient:
        return None
    main = getattr(param, "main_grad", None)  # Distributed training accumulates there.
    return param._grad_ivar() if main is None else main


class Fused(Controls, paddle.optimizer.Optimizer):
    """Steps with polyopt's engines, and keeps its state in slots."""

    _groups: Groups
    _multi_precision: bool

    def _attach(self, stepper: Stepper, groups: Groups) -> None:
        self._stepper, self._groups = stepper, groups
        self._batches()

    def _batches(self) -> list[Batch]:
        self._stepper.master_weights = bool(self._multi_precision)  # `amp.decorate` sets it.
        return self._groups.batches()

    def _declared_rules(self) -> list[Rule]:
        return self._groups.declared_rules()

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        self._groups.change(changes, names)

    def _update(self, gradient: Callable[[Array], Array]) -> None:
        if not paddle.in_dynamic_mode():
            self._refuse_graphs()
        if self._get_auxiliary_var("found_inf"):
            return
        clipped: dict[int, Array] = {}
        for clip, slots in self._groups.clips:
            pairs = [(slot.param, gradient(slot.param)) for slot in slots]
            with paddle.no_grad():
                pairs = clip([pair for pair in pairs if pair[1] is not None])
            clipped |= {id(param): grad for param, grad in pairs}
        final = (lambda param: clipped.get(id(param), gradient(param))) if clipped else gradient
        self._stepper.step(
            [(batch, [final(slot.param) for slot in batch.slots]) for batch in self._batches()]
        )

    def step(self) -> None:
        """Take one step with the parameters' gradients."""
        self._update(_gradient)

    def minimize(
        self,
        loss: Array,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[list[Any], list[tuple[Array, Array]]]:
        """Take one step with the gradients that `loss.backward()` left, as Paddle does."""
        if not paddle.in_dynamic_mode():
            self._refuse_graphs()
        chosen = parameters or [slot.param for slots in self._groups.slots for slot in slots]
        pairs = [(param, grad) for param in chosen if (grad := _gradient(param)) is not None]
        self._apply_optimize(loss, startup_program, pairs)
        return [], pairs

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> None:
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        grads = {id(param): grad for param, grad in pairs}
        self._update(lambda param: grads.get(id(param)))

    def _refuse_graphs(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(
            "polyopt's Paddle optimizers step in dynamic mode only. Call step() outside the static graph."
        )

    # Inherited from a native class, these would quietly run its kernel on state of its own.
    _create_optimization_pass = _pir_create_optimization_pass = _refuse_graphs

    def _named_slots(self) -> list[tuple[Slot, Rule]]:
        pairs = [(slot, batch.rule) for batch in self._batches() for slot in batch.slots]
        for slot, _ in pairs:
            slot.name = slot.param.name
        names = Counter(slot.name for slot, _ in pairs)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise CheckpointError(
                f"A state dict is keyed by parameter name, but {listing(repeated)} names several "
                "parameters. Give each its own `name`."
            )
        return pairs

    def state_dict(self) -> dict[str, Any]:
        """Return the state in Paddle's layout. Its large tensors are the live ones."""
        return self._native_state(self._named_slots())

    def _native_state(self, pairs: list[tuple[Slot, Rule]]) -> dict[str, Any]:
        dialect = self._groups.dialect(dict.fromkeys(rule for _, rule in pairs))
        prefix = f"{self._name}_" if self._name else ""
        saved: dict[str, Any] = {}
        for slot, rule in pairs:
            if not slot.started:
                continue
            self._stepper.prepare_state(slot, rule)
            owner = slot.name
            if slot.master is not None:
                slot.master.name = owner = owner + MASTER_SUFFIX
                saved.setdefault(MASTERS, {})[slot.name] = slot.master
            for key, tensor in state_dicts.native_entries(slot, rule, dialect).items():
                tensor.name = f"{owner}_{prefix}{key}_0"
                saved[tensor.name] = tensor
        if self._groups.scheduler is not None:
            saved[SCHEDULER] = self._groups.scheduler.state_dict()
        return saved

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load our state or the native class's. If anything does not fit, nothing is changed."""
        tensors = dict(state_dict)
        tensors.pop("StructuredToParameterName@@", None)
        schedule, masters = tensors.pop(SCHEDULER, None), tensors.pop(MASTERS, {})
        record = (
            read_record(state_dicts.to_numpy(tensors.pop(KEY)).tobytes())
            if KEY in tensors
            else None
        )
        pairs = self._named_slots()
        dialect = self._groups.dialect(dict.fromkeys(rule for _, rule in pairs))
        layouts = {slot: state_dicts.layout_of(slot, rule, dialect) for slot, rule in pairs}
        keys = {each.entry.key for layout in layouts.values() for each in layout.fields}
        saved = Saved(state_dicts.split_keys(tensors, keys, self._name), masters)
        names = state_dicts.match_names(
            {*saved.entries, *masters, *(record.rules if record else ())},
            [slot.name for slot, _ in pairs],
        )

        # Without a count of its own, the schedule's position is the best sign of the step.
        position = schedule.get("last_epoch") if isinstance(schedule, Mapping) else None
        fallback = ParameterState(max(position, 1)) if isinstance(position, int) else None
        states = []
        for slot, rule in pairs:
            name = names.get(slot.name)
            known = fallback if name in saved.entries else None
            if record and name in record.rules:
                check_same_rule(recorded_rule(record.rules[name], rule, slot.name), rule, slot.name)
                known = record.progress[name]
            state = None if name is None else saved.read(name, slot, rule, layouts[slot], known)
            check_master(self._stepper, slot, state and state.master)
            states.append(state)
        self._check_schedule(schedule)

        for (slot, rule), state in zip(pairs, states, strict=True):
            install(self._stepper, slot, rule, state)
        self._stepper.evaluating = bool(record and record.evaluating)
        if schedule and self._groups.scheduler is not None:
            self._groups.scheduler.set_state_dict(schedule)

    load_state_dict = set_state_dict

    def _check_schedule(self, schedule: Any) -> None:
        scheduler = self._groups.scheduler
        if scheduler is not None and schedule:
            try:
                copy.deepcopy(scheduler).set_state_dict(schedule)
            except (KeyError, RuntimeError, TypeError) as error:
                raise CheckpointError(
                    f"The saved {SCHEDULER!r} does not fit {type(scheduler).__name__} ({error!r}). "
                    "Build the scheduler of the saved run."
                ) from None
        elif scheduler is not None and not isinstance(scheduler, LambdaDecay):
            raise CheckpointError(
                f"The optimizer has a scheduler, but the state dict has no {SCHEDULER!r}. Add "
                "scheduler.state_dict() under that key to start the schedule from where it is now."
            )
        elif scheduler is not None or schedule:
            message = (
                "Only one of this optimizer and the saved run has a schedule, so none was loaded."
            )
            warnings.warn(message, MigrationWarning, stacklevel=3)
