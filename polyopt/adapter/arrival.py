"""Restore a checkpoint into a live model and its optimizer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from polyopt.adapter.record import check_same_rule
from polyopt.adapter.recuts import fitted
from polyopt.adapter.storage import check_master
from polyopt.adapter.transfer import Rate, Run, like_weight, members_of, one_rate, reoriented, warn
from polyopt.backend import Backend
from polyopt.checkpoint.contents import Checkpoint, Clipping, SavedGroup
from polyopt.checkpoint.matching import ModelTensor, match, renamed, with_stated_layouts
from polyopt.dialects.codec import ParameterState
from polyopt.dtypes import FLOAT_SIZES
from polyopt.errors import CheckpointError, listing
from polyopt.optimizer import Batch, Stepper
from polyopt.rule import Array, Rule, from_record
from polyopt.rules import BUILT_IN
from polyopt.slot import Slot, stored_layout
from polyopt.state import Spec, state_layout
from polyopt.treatment import TREATMENTS, Treatment


class Options(TypedDict, total=False):
    """The keyword arguments of every adapter's `resume` and `restore`."""

    rules: Iterable[type[Rule]]  # classes of your own rules
    rename: Mapping[str, str] | Callable[[str], str]  # the checkpoint's names -> the model's
    transposed: Mapping[str, bool]  # whether the model stores a matrix as (in, out)
    without: Collection[str]  # "clipping", "loss_scale", "penalties" or "centralization"


@dataclass
class ArrivingGroup:
    """A saved group, with its rule rebuilt and its parameters found in the model."""

    saved: SavedGroup
    rule: Rule
    tensors: list[ModelTensor]
    treatment: Treatment
    clipping: Clipping | None

    @property
    def rate(self) -> Rate:
        return Rate(self.saved.base_lr, self.rule.lr)

    def dictionary(self) -> dict[str, Any]:
        """Return the group as every adapter's `Optimizer` takes it."""
        sparse = {"sparse": "lazy"} if self.saved.lazy else {}
        return {"params": [each.tensor for each in self.tensors], "rule": self.rule, **sparse}


def _check_shared_norms(
    run: Run, members: Mapping[Slot, ModelTensor], group_of: Mapping[int, ArrivingGroup]
) -> None:
    """Raise unless each global norm is taken over the same parameters as in the saved run."""
    first_then: dict[int, Slot] = {}
    first_now: dict[int, Slot] = {}
    for batch in run.batches:
        now = run.clipping(batch)
        for slot in batch.slots if now and now.kind == "global_norm" else ():
            group = group_of.get(id(slot.param))
            if now and group and group.clipping and slot in members:
                firsts = {
                    first_then.setdefault(group.clipping.scope, slot),
                    first_now.setdefault(now.scope, slot),
                }
                if len(firsts) > 1:
                    names = sorted(members[each].names[0] for each in firsts | {slot})
                    raise CheckpointError(
                        f"{listing(names)} are clipped by one global norm in only one of the saved "
                        "run and this optimizer. Let `resume` build the optimizer."
                    )


class Arrival:
    """A checkpoint matched to a model. Nothing is written until `restore` has checked it all."""

    def __init__(
        self, framework: str, checkpoint: Checkpoint, model: Sequence[ModelTensor], options: Options
    ) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(
                "Expected a checkpoint, as from polyopt.load(path), not a "
                f"{type(checkpoint).__name__}."
            )
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(
                f"Unknown argument {listing(sorted(unknown))}. Expected "
                f"{listing(Options.__annotations__)}."
            )
        self._without = without = set(options.get("without", ()))
        if not without <= {"clipping", *TREATMENTS}:
            raise ValueError(
                f"without= takes a list of {listing(['clipping', *TREATMENTS])}, not "
                f"{options['without']!r}."
            )
        stated = options.get("transposed", {})
        model = with_stated_layouts(model, stated)
        classes = (*options.get("rules", ()), *BUILT_IN)
        checkpoint = fitted(renamed(checkpoint, options.get("rename")), model, classes)
        self.checkpoint = checkpoint
        self._matches = match(checkpoint, model, framework, stated)
        self._model = [target for target, _ in self._matches]
        targets = {name: target for target, name in self._matches}
        self._names: dict[Array, str] = {id(target.tensor): name for target, name in self._matches}

        self._dropped = {
            field: getattr(Treatment, field)
            for name in without - {"clipping"}
            for field in TREATMENTS[name]
        }
        self.groups = [
            ArrivingGroup(
                saved,
                from_record(saved.rule, classes),
                [targets[name] for name in saved.parameters if name in targets],
                replace(saved.treatment, **self._dropped),
                None if "clipping" in without else saved.clipping,
            )
            for saved in checkpoint.groups
        ]
        if not any(group.tensors for group in self.groups):
            raise CheckpointError("The checkpoint has no parameter to train. Export the run again.")
        self.master_weights = any(state.master is not None for state in checkpoint.state.values())

    def has_state(self, tensor: ModelTensor) -> bool:
        return self._names[id(tensor.tensor)] in self.checkpoint.state

    def restore(self, run: Run) -> None:
        """Fill the model and the optimizer."""
        members = members_of(run, self._model)
        group_of = {id(each.tensor): group for group in self.groups for each in group.tensors}
        self._check_membership(members.values(), group_of)
        states: list[tuple[Batch, Slot, ParameterState | None]] = []
        rates: list[Rate | None] = []
        for batch in run.batches:
            groups = {}
            for slot in batch.slots:
                state, group = None, group_of.get(id(slot.param))
                if group is not None and slot in members:
                    if id(group) not in groups:
                        self._check_alike(run, batch, group, members[slot].names[0])
                    groups[id(group)] = group.rate
                    state = self._state(run.stepper, batch.rule, slot, members[slot], group.rule)
                states.append((batch, slot, state))
            current = one_rate((rate.current for rate in groups.values()), "a group")
            rates.append(None if current is None else next(iter(groups.values())))
        if "clipping" not in self._without:
            _check_shared_norms(run, members, group_of)
        steps = {slot: state.step if state else 0 for _, slot, state in states}
        finish = run.plan(rates, self.checkpoint.schedule_position, steps)

        backend: Backend = run.stepper.backend
        with backend.stepping():
            for target, name in self._matches:
                backend.write(target.tensor, target.from_neutral(self.checkpoint.weights[name]))
            backend.mark_written([target.tensor for target, _ in self._matches])
            for batch, slot, state in states:
                run.store(batch, slot, state)
        run.stepper.evaluating = self.checkpoint.evaluating
        finish()

    def _check_membership(
        self, members: Iterable[ModelTensor], group_of: Mapping[int, ArrivingGroup]
    ) -> None:
        held = {id(each.tensor): each for each in members}
        tensors, state = self.checkpoint.tensors, self.checkpoint.state
        added, dropped, changed = [], [], []
        for target, name in self._matches:
            key, trains = id(target.tensor), target.role == "parameter"
            if key in held and key not in group_of and trains:
                added.append(target.names[0])
            elif (
                key in group_of
                and key not in held
                and (name in state or (trains and tensors[name].role == "parameter"))
            ):
                dropped.append(target.names[0])
            elif key in group_of and trains != (tensors[name].role == "parameter"):
                changed.append(target.names[0])
        if added or dropped:
            raise CheckpointError(
                "The optimizer must train what the saved run trained. Only here: "
                f"{listing(added)}. Only in the saved run: {listing(dropped)}. Let `resume` build "
                "the optimizer."
            )
        if changed:
            warn(f"{listing(changed)} is frozen in only one of the saved run and this model.")

    def _check_alike(self, run: Run, batch: Batch, group: ArrivingGroup, name: str) -> None:
        check_same_rule(group.rule, batch.rule, name, run.scheduled_options(batch))
        treatment = replace(batch.treatment, **self._dropped)
        clipping = None if "clipping" in self._without else run.clipping(batch)
        settings: dict[str, tuple[Any, Any]] = {
            what: tuple(
                {field: getattr(each, field) for field in fields}
                for each in (group.treatment, treatment)
            )
            for what, fields in TREATMENTS.items()
        }
        settings["clipping"] = (
            group.clipping and group.clipping.describe(),
            clipping and clipping.describe(),
        )
        for what, (then, now) in settings.items():
            if then != now:
                raise CheckpointError(
                    f"The saved run and this optimizer differ in {what} for parameter {name!r}: "
                    f"{then} then, {now} now. Build an optimizer that agrees or, if your training "
                    f"loop sees to it, pass without=[{what!r}]."
                )
        if group.saved.lazy != batch.lazy:
            raise CheckpointError(
                f"Only one of the saved run and this optimizer updates parameter {name!r} lazily "
                "from sparse gradients. Let `resume` build the optimizer."
            )

    def _state(
        self, stepper: Stepper, rule: Rule, slot: Slot, target: ModelTensor, saved_rule: Rule
    ) -> ParameterState | None:
        name = self._names[id(slot.param)]
        shape, state = self.checkpoint.weights[name].shape, self.checkpoint.state.get(name)
        if len(shape) != len(target.spec.shape) and not target.padded:
            raise CheckpointError(
                f"{rule.name} depends on the axes of {name!r}, which has {len(shape)} in the "
                f"checkpoint and {len(target.spec.shape)} here. Use a layer with the same axes."
            )
        if state is None:
            return None
        stored_layout(stepper.backend, slot, rule)  # It raises for a parameter that cannot train.
        layout = state_layout(saved_rule, Spec(shape, target.spec.dtype))
        expected = {key: spec.shape for key, spec in layout.arrays.items()} | dict.fromkeys(
            layout.scalars, "number"
        )
        found = {
            key: array.shape if array.dtype.name in FLOAT_SIZES else array.dtype.name
            for key, array in state.arrays.items()
        } | dict.fromkeys(state.scalars, "number")
        if found != expected or (state.master is not None and np.shape(state.master) != shape):
            raise CheckpointError(
                f"{saved_rule.name} keeps the state {expected} for {name!r}, but the checkpoint "
                f"has {found}. Supply the class that the saved run used."
            )
        state = reoriented(
            state, like_weight(saved_rule, shape, target.spec.dtype), target.from_neutral
        )
        check_master(stepper, slot, state.master)
        return state
