"""Restore a checkpoint into a live model and its optimizer."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypedDict

import numpy as np

from polyopt.adapter.export import Run, average_count, outline_of, paired_with_average, warn_of
from polyopt.adapter.learning_rates import LearningRate, one_rate
from polyopt.adapter.probe import Models, run_probe
from polyopt.adapter.probe_comparison import difference, layer_names
from polyopt.adapter.state import check_master
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import OMITTABLE, Findings
from polyopt.checkpoint.fit import Rename, Target, fit
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.probe import Probe
from polyopt.checkpoint.weights import Weight, state_layouts
from polyopt.compiler.traits import traits
from polyopt.conversion.assembly import Origin, origin_of, source_of
from polyopt.conversion.target import complete_state
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.group_schedules import (
    at_updates,
    in_steps,
    list_lost_momentum,
    without_schedule,
)
from polyopt.frameworks.load_options import check_count, checked_types
from polyopt.frameworks.metadata import check_same_rule
from polyopt.frameworks.run import OptimizerState, StoredParam
from polyopt.model.arrays import is_half, working_dtype
from polyopt.model.groups import (
    PREPROCESSING_FIELDS,
    ParamGroup,
    Preprocessing,
    global_norm,
)
from polyopt.model.precision import Rounding, StateDtype, own_settings, shared_arguments
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record
from polyopt.rules import BUILT_IN
from polyopt.runtime.backend import Backend
from polyopt.runtime.state import trainable_spec
from polyopt.schedules import Schedule


class Options(TypedDict, total=False):
    """The keyword arguments of every adapter's `resume` and `restore`."""

    rules: Iterable[type[Rule]]  # classes of your own rules
    rename: Rename  # the checkpoint's names -> the model's
    transposed: Mapping[str, bool]  # whether the model stores a matrix as (in, out)
    without: Collection[str]  # "probe", or what `convert` takes for --without
    approximate: bool  # accept that later updates differ from the saved run's
    average: Any  # a copy of the model, to be filled with the averaged weights
    scaler: Any  # a loss scaler of the framework's own, to be given the saved state
    steps_per_epoch: int  # for a schedule that counts epochs, where the framework counts steps
    qkv_blocks: int  # how often q, k and v take turns in a matrix that has all three


# A saved group, with its rule rebuilt and its parameters found in the model.
PlacedGroup: TypeAlias = ParamGroup[list[Placed]]


def lr_of(group: PlacedGroup) -> LearningRate:
    return LearningRate(group.base_lr, group.rule.lr, group.schedule)


def _check_shared_norms(
    run: Run, members: Mapping[ParamState, StoredParam], group_of: Mapping[int, PlacedGroup]
) -> None:
    """Raise unless each global norm is taken over the same parameters as in the saved run."""
    first_then: dict[int, ParamState] = {}
    first_now: dict[int, ParamState] = {}
    for batch in run.batches:
        now = run.clipping(batch)
        for slot in batch.parameters if now and now.kind == "global_norm" else ():
            group = group_of.get(id(slot.param))
            if now and group and group.clipping and slot in members:
                firsts = {
                    first_then.setdefault(group.clipping.scope, slot),
                    first_now.setdefault(now.scope, slot),
                }
                if len(firsts) > 1:
                    names = sorted(members[each].name for each in firsts | {slot})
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
    return Findings(
        dropped=list(found.dropped), notes=notes, omissions=list(origin.findings.omissions)
    )


class Restorer:
    """A checkpoint fitted to a model. Nothing is written until `restore` has checked it all."""

    def __init__(
        self,
        models: Models,
        checkpoint: Checkpoint,
        model: Any,
        options: Options,
        builds_schedule: bool = False,
    ) -> None:
        origin, source = origin_of(checkpoint), source_of(checkpoint)
        framework, tensors_of = models.framework, models.tensors
        options, weights = checked_types(options, Options), tensors_of(model)
        check_count("steps_per_epoch=", options.get("steps_per_epoch"))
        check_count("qkv_blocks=", options.get("qkv_blocks"))
        self._without = without = set(options.get("without", ()))
        if not without <= set(choices := [*OMITTABLE, "probe"]):
            raise ValueError(
                f"without= takes a list of {listing(choices, 10)}, not {options['without']!r}."
            )
        state_layouts(weights, options.get("transposed"))
        classes = (*options.get("rules", ()), *origin.hints.get("rules", ()), *BUILT_IN)
        self._findings, self._approximate = _unsaid(origin), options.get("approximate", False)
        checkpoint = at_updates(checkpoint)
        checkpoint = without_schedule(checkpoint) if "schedule" in without else checkpoint
        if builds_schedule and framework.counts_steps:
            checkpoint = in_steps(checkpoint, options.get("steps_per_epoch"), self._findings)
            self._findings.notes += [
                f"An epoch is taken to have {x.value} steps. steps_per_epoch= says otherwise."
                for x in self._findings.settings
            ]
        list_lost_momentum(checkpoint, self._findings, cycles=False)
        # Beside adapters, the base model is the user's to load.
        offered = [each for each in weights if each.role == "parameter" or not checkpoint.lora]
        target = Target(
            framework.naming,
            offered,
            classes,
            options.get("rename"),
            approximate=self._approximate,
            qkv_blocks=options.get("qkv_blocks"),
        )
        checkpoint, placed, _ = fit(checkpoint, source, target, self._findings)
        self.checkpoint, self._model = checkpoint, weights
        self._probe = None if "probe" in without else checkpoint.probe
        self._run_probe = partial(run_probe, models, model)
        self.scaler = options.get("scaler") if checkpoint.scaler else None
        self._average = self._checked_average(tensors_of, options)
        self._placed = {each.target: each for each in placed if each.name is not None}
        targets = {each.name: each for each in self._placed.values()}
        self._dropped = {
            each: getattr(Preprocessing, each)
            for name in without & PREPROCESSING_FIELDS.keys()
            for each in PREPROCESSING_FIELDS[name]
        }
        self.groups = [
            ParamGroup(
                from_record(saved.rule, classes),
                [targets[name] for name in saved.parameters if name in targets],
                replace(saved.preprocessing, **self._dropped),
                saved.lazy,
                precision=saved.precision,
                base_lr=saved.base_lr,
                schedule=saved.schedule,
                clipping=None if "clipping" in without else saved.clipping,
            )
            for saved in checkpoint.groups
        ]
        if not any(group.parameters for group in self.groups):
            raise CheckpointError("The checkpoint has no parameter to train. Export the run again.")
        self._settings: dict[int, dict[str, Any]] = {}
        self.master_weights = any(state.master is not None for state in checkpoint.state.values())

    def precision(
        self, state_dtype: StateDtype | None, rounding: Rounding | None
    ) -> dict[str, Any]:
        """Return `Optimizer`'s arguments for the saved precision, or the one that is asked for.

        Groups that differ from it will say so in their `dictionary`.
        """
        asked = {"state_dtype": state_dtype, "rounding": rounding}
        changes: dict[str, Any] = {name: x for name, x in asked.items() if x is not None}
        precisions = [replace(group.precision, **changes) for group in self.groups]
        arguments = shared_arguments(precisions)
        for group, precision in zip(self.groups, precisions, strict=True):
            self._settings[id(group)] = own_settings(precision, arguments)
        # Without this argument the optimizer follows the saved run, and may fall back on masters.
        return arguments | {"rounding": rounding}

    def dictionary(self, group: PlacedGroup) -> dict[str, Any]:
        """Return a group as every adapter's `Optimizer` takes it."""
        settings = self._settings.get(id(group), {}) | ({"sparse": "lazy"} if group.lazy else {})
        params = [each.target.tensor for each in group.parameters]
        return {"params": params, "rule": group.rule, **settings}

    @property
    def max_grad_norm(self) -> float | None:
        return global_norm(group.clipping for group in self.groups)

    @property
    def schedules(self) -> list[Schedule] | None:
        """Each group's, if all are known."""
        found = [group.schedule for group in self.groups if group.schedule]
        return found if len(found) == len(self.groups) else None

    def _checked_average(
        self, tensors_of: Callable[[Any], list[Weight]], options: Options
    ) -> list[Weight]:
        saved = {"average": self.checkpoint.average, "scaler": self.checkpoint.scaler}
        for name, held in saved.items():
            if name in options and not held:
                self._findings.notes.append(f"The checkpoint has no {name}, so that starts anew.")
            elif held and name not in options:
                self._findings.dropped.append(f"The saved {name}. Pass {name}= to have it filled.")
        average = (
            tensors_of(options["average"]) if saved["average"] and "average" in options else []
        )
        self._copies = paired_with_average(self._model, average) if average else {}
        return average

    def restore(self, *runs: Run) -> None:
        """Fill the model and its optimizers."""
        group_of = {id(x.target.tensor): group for group in self.groups for x in group.parameters}
        outlines = [outline_of(run, self._model) for run in runs]
        self._check_membership([x for each, _ in outlines for x in each.members], group_of)
        writes = [
            self._planned(run, *each, group_of) for run, each in zip(runs, outlines, strict=True)
        ]
        self._check_omissions(runs)
        self._findings.notes += self._findings.inexact
        warn_of(self._findings)

        backend, checkpoint = runs[0].stepper.backend, self.checkpoint
        if self._probe:
            self._check_outputs(self._probe, backend)
        with backend.stepping():
            for weight, each in self._placed.items():
                backend.write(weight.tensor, np.asarray(each.values(checkpoint)))
                if copy := self._copies.get(weight):
                    backend.write(copy.tensor, np.asarray(each.average(checkpoint)))
            backend.mark_written([x.tensor for x in (*self._placed, *self._copies.values())])
            if count := average_count(self._average):
                # While its count is 0, an average takes the model's weights for its own.
                backend.write(count.tensor, checkpoint.training.average_count or 1)
        for write in writes:
            write()

    def _check_omissions(self, runs: Sequence[Run]) -> None:
        """The user's own scheduler stands in for a function that the checkpoint does not hold."""
        scheduled = all(run.position is not None for run in runs)
        if scheduled and self.checkpoint.schedule_position is not None:
            self._findings.retract("schedule")
            if any(run.scheduled_options(batch) for run in runs for batch in run.batches):
                self._findings.retract("momentum_cycle")
        # Without a saved position, the script may set the learning rate or load its own scheduler.
        left_to_script = {"schedule"} if self.checkpoint.schedule_position is None else set()
        self._findings.check_omissions(self._without | left_to_script, self._approximate, live=True)

    def _check_outputs(self, probe: Probe, backend: Backend) -> None:
        """Try the saved weights in the model, and put its own back."""
        own = {weight: backend.read(weight.tensor) for weight in self._placed}
        try:
            with backend.stepping():
                for weight, each in self._placed.items():
                    backend.write(weight.tensor, np.asarray(each.values(self.checkpoint)))
            calls = self._run_probe(probe)
        except Exception as error:
            raise CheckpointError(
                f"The model cannot run the checkpoint's probe ({error!r:.300}). Give it the saved "
                "model's arguments, or pass without=['probe']."
            ) from error
        finally:
            with backend.stepping():
                for weight, array in own.items():
                    backend.write(weight.tensor, array)
        names = layer_names(
            (each.lineage, weight.names[0])
            for weight, each in self._placed.items()
            if isinstance(each.lineage, str)
        )
        if found := difference(probe.calls, calls, names):
            raise CheckpointError(f"{found} Mend the model, or pass without=['probe'].")

    def _planned(
        self,
        run: Run,
        outline: OptimizerState,
        members: Mapping[ParamState, StoredParam],
        group_of: Mapping[int, PlacedGroup],
    ) -> Callable[[], None]:
        """Check one optimizer, and return what fills it."""
        rates: list[LearningRate | None] = []
        for batch in run.batches:
            groups = {}
            for slot in filter(members.__contains__, batch.parameters):
                member = members[slot]
                member.take(None)
                if group := group_of.get(id(slot.param)):
                    if id(group) not in groups:
                        self._check_alike(run, batch, group, member.name)
                    groups[id(group)] = lr_of(group)
                    self._give_state(run, batch, slot, member)
            current = one_rate((rate.current for rate in groups.values()), "a group")
            rates.append(None if current is None else next(iter(groups.values())))
        if "clipping" not in self._without:
            _check_shared_norms(run, members, group_of)
        saved = {x: group_of.get(id(slot.param)) for slot, x in members.items()}
        rounded = {x for x, group in saved.items() if group and group.precision.is_random}
        complete_state(outline, self._findings, rounded)
        self._list_rounding(members, group_of, run.stepper.chooses_rounding)
        states = {
            slot: members[slot] if slot in members and members[slot].started else None
            for batch in run.batches
            for slot in batch.parameters
        }
        steps = {slot: state.step if state else 0 for slot, state in states.items()}
        finish = run.plan(rates, self.checkpoint.schedule_position, steps)

        def write() -> None:
            if rounding := self.saved_rounding():
                run.stepper.follow_saved_run(rounding, self.master_weights)
            with run.stepper.backend.stepping():
                for batch in run.batches:
                    for slot in batch.parameters:
                        run.store(batch, slot, states[slot])
            run.stepper.evaluating = self.checkpoint.evaluating
            finish()

        return write

    def saved_rounding(self) -> Rounding | None:
        """Return None if the saved run had no half-precision weights to round."""
        groups, weights = self.checkpoint.groups, self.checkpoint.weights
        if any(group.precision.rounding == "stochastic" for group in groups):
            return "stochastic"
        dtypes = {weights[name].dtype.name for group in groups for name in group.parameters}
        return "nearest" if self.master_weights or any(map(is_half, dtypes)) else None

    def _list_rounding(
        self,
        members: Mapping[ParamState, StoredParam],
        group_of: Mapping[int, PlacedGroup],
        follows: bool,
    ) -> None:
        """An optimizer that `follows` takes the saved run's rounding."""
        nearest, turned = [], []
        for slot, member in members.items():
            if (group := group_of.get(id(slot.param))) is None:
                continue
            then, now, dtype = group.precision, slot.precision, member.param.spec.dtype
            bare = working_dtype(dtype) != dtype and member.master is None
            if bare and not follows and (then.rounding, now.rounding) == ("stochastic", "nearest"):
                nearest.append(member.name)
            each = self._placed[member.param]
            if then.is_random and now.is_random and each.transposed != slot.transposed:
                turned.append(member.name)
        if nearest:
            self._findings.notes.append(
                f"The saved run rounded {listing(nearest)} stochastically. This optimizer rounds "
                "to nearest, which loses small steps, unless it keeps master weights."
            )
        if turned:
            self._findings.notes.append(
                f"This optimizer sees {listing(turned)} the other way round than the saved run "
                "did, so it draws other random bits."
            )

    def _check_membership(
        self, members: Iterable[StoredParam], group_of: Mapping[int, PlacedGroup]
    ) -> None:
        held = {id(each.param.tensor) for each in members}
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

    def _check_alike(self, run: Run, batch: ParamGroup, group: PlacedGroup, name: str) -> None:
        check_same_rule(group.rule, batch.rule, name, run.scheduled_options(batch))
        preprocessing = replace(batch.preprocessing, **self._dropped)
        clipping = None if "clipping" in self._without else run.clipping(batch)
        settings: dict[str, tuple[Any, Any]] = {
            what: tuple(
                {name: getattr(each, name) for name in fields}
                for each in (group.preprocessing, preprocessing)
            )
            for what, fields in PREPROCESSING_FIELDS.items()
        }
        settings["clipping"] = (
            group.clipping and group.clipping.describe(),
            clipping and clipping.describe(),
        )
        if self.checkpoint.training.trainer and self.max_grad_norm and clipping is None:
            del settings["clipping"]  # It was the loop's, and may be again.
            note = (
                f"The saved run's trainer clipped by one norm to {self.max_grad_norm}, and this "
                "optimizer does not."
            )
            self._findings.notes += [note] * (note not in self._findings.notes)
        for what, (then, now) in settings.items():
            if then != now:
                raise CheckpointError(
                    f"The saved run and this optimizer differ in {what} for parameter {name!r}: "
                    f"{then} then, {now} now. Build an optimizer that agrees or, if your training "
                    f"loop sees to it, pass without=[{what!r}]."
                )
        if group.lazy != batch.lazy:
            raise CheckpointError(
                f"Only one of the saved run and this optimizer updates parameter {name!r} lazily "
                "from sparse gradients. Let `resume` build the optimizer."
            )

    def _give_state(
        self, run: Run, batch: ParamGroup, slot: ParamState, member: StoredParam
    ) -> None:
        each = self._placed[member.param]
        if (
            each.stored_transposed != slot.transposed
            and traits(batch.rule, member.param.spec).oriented
        ):
            raise CheckpointError(
                f"{batch.rule.name} depends on the orientation of {member.name!r}, and the "
                "optimizer and the model disagree about it. State it with transposed=."
            )
        member.take(each.state(self.checkpoint))
        member.native_dtype = run.state_dtype(slot)
        if member.started:
            trainable_spec(run.stepper.backend, slot)
            check_master(run.stepper, slot, member.master)
