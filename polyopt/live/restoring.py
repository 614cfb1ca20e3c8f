"""Restore a checkpoint into a live model and its optimizer."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from polyopt.checkpoint.contents import Checkpoint, Clipping, SavedGroup
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fitting import Rename, Target, fit
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.weights import Weight, state_layouts
from polyopt.compiler.traits import traits
from polyopt.core.preprocessing import PREPROCESSING_FIELDS, Preprocessing
from polyopt.engines.batch import Batch
from polyopt.engines.slot import Slot, trainable_spec
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.hints import checked_types
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.outline import Member
from polyopt.frameworks.record import check_same_rule
from polyopt.live.rates import Rate, one_rate
from polyopt.live.run import Run, outline_of, warn_of
from polyopt.live.storage import check_master
from polyopt.migration.assembly import Origin, origin_of, source_of
from polyopt.migration.target import complete_state
from polyopt.rule import Rule, from_record
from polyopt.rules import BUILT_IN


class Options(TypedDict, total=False):
    """The keyword arguments of every adapter's `resume` and `restore`."""

    rules: Iterable[type[Rule]]  # classes of your own rules
    rename: Rename  # the checkpoint's names -> the model's
    transposed: Mapping[str, bool]  # whether the model stores a matrix as (in, out)
    without: Collection[str]  # "clipping", "loss_scale", "penalties" or "centralization"


@dataclass
class RestoredGroup:
    """A saved group, with its rule rebuilt and its parameters found in the model."""

    saved: SavedGroup
    rule: Rule
    placed: list[Placed]
    preprocessing: Preprocessing
    clipping: Clipping | None

    @property
    def rate(self) -> Rate:
        return Rate(self.saved.base_lr, self.rule.lr)

    def dictionary(self) -> dict[str, Any]:
        """Return the group as every adapter's `Optimizer` takes it."""
        sparse = {"sparse": "lazy"} if self.saved.lazy else {}
        return {"params": [each.target.tensor for each in self.placed], "rule": self.rule, **sparse}


def _check_shared_norms(
    run: Run, members: Mapping[Slot, Member], group_of: Mapping[int, RestoredGroup]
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
                    names = sorted(members[each].key for each in firsts | {slot})
                    raise CheckpointError(
                        f"{listing(names)} are clipped by one global norm in only one of the saved "
                        "run and this optimizer. Let `resume` build the optimizer."
                    )


def _unsaid(origin: Origin) -> Findings:
    """`export` warns of what it finds, but `load` does not."""
    found = origin.findings if origin.paths else Findings()
    notes = list(found.notes)
    if assumed := [
        f"{name}={x!r}" for name, x in found.assumed_settings().items() if name != "step"
    ]:
        notes.append(
            f"The files do not tell these, so they are assumed: {', '.join(assumed)}. State them "
            "to `load` with set=."
        )
    return Findings(dropped=list(found.dropped), notes=notes)


class Restorer:
    """A checkpoint fitted to a model. Nothing is written until `restore` has checked it all."""

    def __init__(
        self, framework: Framework, checkpoint: Checkpoint, model: list[Weight], options: Options
    ) -> None:
        origin, options = origin_of(checkpoint), checked_types(options, Options)
        self._without = without = set(options.get("without", ()))
        if not without <= {"clipping", *PREPROCESSING_FIELDS}:
            raise ValueError(
                f"without= takes a list of {listing(['clipping', *PREPROCESSING_FIELDS])}, not "
                f"{options['without']!r}."
            )
        state_layouts(model, options.get("transposed"))
        classes = (*options.get("rules", ()), *origin.hints.get("rules", ()), *BUILT_IN)
        self._findings = _unsaid(origin)
        target = Target(framework.naming, model, classes, options.get("rename"))
        checkpoint, placed = fit(checkpoint, source_of(checkpoint), target, self._findings)
        self.checkpoint, self._model = checkpoint, model
        self._placed = {each.target: each for each in placed if each.name is not None}
        targets = {each.name: each for each in self._placed.values()}
        self._dropped = {
            field: getattr(Preprocessing, field)
            for name in without - {"clipping"}
            for field in PREPROCESSING_FIELDS[name]
        }
        self.groups = [
            RestoredGroup(
                saved,
                from_record(saved.rule, classes),
                [targets[name] for name in saved.parameters if name in targets],
                replace(saved.treatment, **self._dropped),
                None if "clipping" in without else saved.clipping,
            )
            for saved in checkpoint.groups
        ]
        if not any(group.placed for group in self.groups):
            raise CheckpointError("The checkpoint has no parameter to train. Export the run again.")
        self.master_weights = any(state.master is not None for state in checkpoint.state.values())

    def restore(self, run: Run) -> None:
        """Fill the model and the optimizer."""
        outline, members = outline_of(run, self._model)
        group_of = {id(x.target.tensor): group for group in self.groups for x in group.placed}
        self._check_membership(outline.members, group_of)
        rates: list[Rate | None] = []
        for batch in run.batches:
            groups = {}
            for slot in filter(members.__contains__, batch.slots):
                member = members[slot]
                member.state = None
                if group := group_of.get(id(slot.param)):
                    if id(group) not in groups:
                        self._check_alike(run, batch, group, member.key)
                    groups[id(group)] = group.rate
                    self._give_state(run, batch, slot, member)
            current = one_rate((rate.current for rate in groups.values()), "a group")
            rates.append(None if current is None else next(iter(groups.values())))
        if "clipping" not in self._without:
            _check_shared_norms(run, members, group_of)
        complete_state(outline, self._findings)
        states = {
            slot: members[slot].state if slot in members else None
            for batch in run.batches
            for slot in batch.slots
        }
        steps = {slot: state.step if state else 0 for slot, state in states.items()}
        finish = run.plan(rates, self.checkpoint.schedule_position, steps)
        warn_of(self._findings)

        backend = run.stepper.backend
        with backend.stepping():
            for weight, each in self._placed.items():
                backend.write(weight.tensor, np.asarray(each.values(self.checkpoint)))
            backend.mark_written([weight.tensor for weight in self._placed])
            for batch in run.batches:
                for slot in batch.slots:
                    run.store(batch, slot, states[slot])
        run.stepper.evaluating = self.checkpoint.evaluating
        finish()

    def _check_membership(
        self, members: Iterable[Member], group_of: Mapping[int, RestoredGroup]
    ) -> None:
        held = {id(each.weight.tensor) for each in members}
        tensors, state = self.checkpoint.tensors, self.checkpoint.state
        added, dropped, changed = [], [], []
        for target, each in self._placed.items():
            key, name, trains = id(target.tensor), each.name or "", target.role == "parameter"
            if key in held and key not in group_of and trains:
                added.append(target.keys[0])
            elif (
                key in group_of
                and key not in held
                and (name in state or (trains and tensors[name].role == "parameter"))
            ):
                dropped.append(target.keys[0])
            elif key in group_of and trains != (tensors[name].role == "parameter"):
                changed.append(target.keys[0])
        if added or dropped:
            raise CheckpointError(
                "The optimizer must train what the saved run trained. Only here: "
                f"{listing(added)}. Only in the saved run: {listing(dropped)}. Let `resume` build "
                "the optimizer."
            )
        if changed:
            self._findings.notes.append(
                f"{listing(changed)} is frozen in only one of the saved run and this model."
            )

    def _check_alike(self, run: Run, batch: Batch, group: RestoredGroup, name: str) -> None:
        check_same_rule(group.rule, batch.rule, name, run.scheduled_options(batch))
        preprocessing = replace(batch.preprocessing, **self._dropped)
        clipping = None if "clipping" in self._without else run.clipping(batch)
        settings: dict[str, tuple[Any, Any]] = {
            what: tuple(
                {field: getattr(each, field) for field in fields}
                for each in (group.preprocessing, preprocessing)
            )
            for what, fields in PREPROCESSING_FIELDS.items()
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

    def _give_state(self, run: Run, batch: Batch, slot: Slot, member: Member) -> None:
        each = self._placed[member.weight]
        if each.viewed != slot.transposed and traits(batch.rule, member.weight.spec).oriented:
            raise CheckpointError(
                f"{batch.rule.name} depends on the orientation of {member.key!r}, and the "
                "optimizer and the model disagree about it. State it with transposed=."
            )
        member.state, member.dtype = each.state(self.checkpoint), run.state_dtype(slot)
        if member.state is not None:
            trainable_spec(run.stepper.backend, slot)
            check_master(run.stepper, slot, member.state.master)
