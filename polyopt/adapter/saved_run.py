"""A checkpoint fitted to a live model: the first half of `restore` and `resume`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypedDict

from polyopt.adapter.export import average_count, pair_with_average
from polyopt.adapter.live import LiveModel
from polyopt.adapter.probe_check import confirmed_pairing
from polyopt.advice import advising
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import OMITTABLE, Findings
from polyopt.checkpoint.fit import Rename, TargetModel, fit
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.weights import Weight, state_layouts
from polyopt.conversion.assembly import Provenance, provenance_of, source_of, with_layers
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.group_schedules import (
    at_updates,
    in_steps,
    list_lost_momentum,
    without_schedule,
)
from polyopt.frameworks.load_options import after_load, check_count, checked_types
from polyopt.model.arrays import is_half
from polyopt.model.groups import PREPROCESSING_FIELDS, ParamGroup, Preprocessing, global_norm
from polyopt.model.precision import Rounding, StateDtype, own_settings, shared_arguments
from polyopt.rule import Rule, from_record
from polyopt.rules import BUILT_IN
from polyopt.runtime.select import Engine
from polyopt.schedules import Schedule


class RestoreOptions(TypedDict, total=False):
    """The keyword arguments of `restore`, whose docstring describes them."""

    rules: Iterable[type[Rule]]
    rename: Rename
    accept_pairing: bool
    skip: str
    layer: Mapping[str, str]
    transposed: Mapping[str, bool]
    without: Collection[str]
    approximate: bool
    average: Any
    scaler: Any
    steps_per_epoch: int
    qkv_blocks: int


class ResumeOptions(RestoreOptions, total=False):
    """The keyword arguments of `resume`: those of `restore`, and these for the new optimizer."""

    state_dtype: StateDtype | None
    rounding: Rounding | None
    engine: Engine
    threads: int | None


RESTORING = after_load(ResumeOptions.__annotations__)

# A saved group, with its rule rebuilt and its parameters found in the model.
PlacedGroup: TypeAlias = ParamGroup[list[Placed]]


class SavedRun:
    """A checkpoint whose tensors have been found in a live model. The model is as it was.

    Args:
        checkpoint: The saved run.
        model: The model that it is to fill.
        options: The user's `RestoreOptions`.
        builds_schedule: Whether the caller will rebuild the saved schedule, which then has to
            count in the framework's unit.

    Attributes:
        checkpoint: The checkpoint, with tensors split or joined as the model has them.
        groups: The saved groups, over the model's tensors.
        findings: What the user is to be warned of.
    """

    @advising(RESTORING)
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: LiveModel,
        options: Mapping[str, Any],
        builds_schedule: bool = False,
    ) -> None:
        origin, source = provenance_of(checkpoint), source_of(checkpoint)
        given: RestoreOptions = checked_types(options, RestoreOptions)
        self.model, self.weights = model, model.weights()
        check_count("steps_per_epoch=", given.get("steps_per_epoch"))
        check_count("qkv_blocks=", given.get("qkv_blocks"))
        self.without, self.approximate = _checked_without(given), given.get("approximate", False)
        state_layouts(self.weights, given.get("transposed"))
        self.findings = _findings_of_load(origin)

        in_framework_steps = builds_schedule and model.framework.counts_steps
        checkpoint = self._fit_schedule(checkpoint, given, in_framework_steps)
        checkpoint = with_layers(checkpoint, given.get("layer", {}))
        classes = (*given.get("rules", ()), *origin.options.get("rules", ()), *BUILT_IN)
        target = TargetModel(
            model.framework.naming,
            # Beside LoRA adapters, the base model is the user's to load.
            [each for each in self.weights if each.role == "parameter" or not checkpoint.lora],
            classes,
            given.get("rename"),
            given.get("skip"),
            approximate=self.approximate,
            read=lambda weight: model.backend.read(weight.tensor),
            qkv_blocks=given.get("qkv_blocks"),
            accept_pairing=given.get("accept_pairing", False),
        )
        if checkpoint.probe and "probe" not in self.without:
            pairing = confirmed_pairing(model, checkpoint, checkpoint.probe, target)
            target = target._replace(revise=lambda _: pairing)
        self.checkpoint, placed, _ = fit(checkpoint, source, target, self.findings)
        self.placed = {each.target: each for each in placed if each.name is not None}

        self._note_unmatched("average", self.checkpoint.average, given)
        self._note_unmatched("scaler", self.checkpoint.scaler, given)
        self.scaler = given.get("scaler")
        self.averages: dict[Weight, Weight] = {}
        self.average_count: Weight | None = None
        if self.checkpoint.average and "average" in given:
            average = type(model)(given["average"]).weights()
            self.averages = pair_with_average(self.weights, average) if average else {}
            self.average_count = average_count(average)

        self.groups = self._placed_groups(classes)
        self._group_of = {id(x.target.tensor): g for g in self.groups for x in g.parameters}
        if not self._group_of:
            raise CheckpointError("The checkpoint has no parameter to train. Export the run again.")

    def _fit_schedule(
        self, checkpoint: Checkpoint, options: RestoreOptions, count_steps: bool
    ) -> Checkpoint:
        checkpoint = at_updates(checkpoint)
        if "schedule" in self.without:
            checkpoint = without_schedule(checkpoint)
        if count_steps:
            checkpoint = in_steps(checkpoint, options.get("steps_per_epoch"), self.findings)
            self.findings.notes += [
                f"An epoch is taken to have {x.value} steps. steps_per_epoch= says otherwise."
                for x in self.findings.settings
            ]
        list_lost_momentum(checkpoint, self.findings, cycles=False)
        return checkpoint

    def _note_unmatched(self, name: str, saved: object, options: RestoreOptions) -> None:
        """Note an average or a scaler that only the checkpoint has, or only the caller."""
        if name in options and not saved:
            self.findings.notes.append(f"The checkpoint has no {name}, so that starts anew.")
        elif saved and name not in options:
            self.findings.dropped.append(f"The saved {name}. Pass {name}= to have it filled.")

    def _placed_groups(self, classes: Sequence[type[Rule]]) -> list[PlacedGroup]:
        by_name = {each.name: each for each in self.placed.values()}
        return [
            ParamGroup(
                from_record(saved.rule, classes),
                [by_name[name] for name in saved.parameters if name in by_name],
                self.wanted_preprocessing(saved.preprocessing),
                saved.lazy,
                precision=saved.precision,
                base_lr=saved.base_lr,
                schedule=saved.schedule,
                clipping=None if "clipping" in self.without else saved.clipping,
            )
            for saved in self.checkpoint.groups
        ]

    def wanted_preprocessing(self, preprocessing: Preprocessing) -> Preprocessing:
        """Turn off whatever `without=` names."""
        names = self.without & PREPROCESSING_FIELDS.keys()
        fields = [field for name in names for field in PREPROCESSING_FIELDS[name]]
        return replace(preprocessing, **{each: getattr(Preprocessing, each) for each in fields})

    def group_of(self, tensor: Any) -> PlacedGroup | None:
        """Return the saved group of one of the model's tensors."""
        return self._group_of.get(id(tensor))

    @property
    def position(self) -> int | None:
        """How far the saved schedule had come."""
        return self.checkpoint.schedule_position

    @property
    def schedules(self) -> list[Schedule] | None:
        """Each group's schedule, if all are known."""
        found = [group.schedule for group in self.groups if group.schedule]
        return found if len(found) == len(self.groups) else None

    @property
    def max_grad_norm(self) -> float | None:
        """The limit, if all groups were clipped by one norm."""
        return global_norm(group.clipping for group in self.groups)

    @property
    def master_weights(self) -> bool:
        return any(state.master is not None for state in self.checkpoint.state.values())

    @property
    def rounding(self) -> Rounding | None:
        """How half-precision weights were rounded, or None if there were none."""
        groups, weights = self.checkpoint.groups, self.checkpoint.weights
        if any(group.precision.rounding == "stochastic" for group in groups):
            return "stochastic"
        dtypes = {weights[name].dtype.name for group in groups for name in group.parameters}
        return "nearest" if self.master_weights or any(map(is_half, dtypes)) else None

    def optimizer_arguments(
        self, options: ResumeOptions
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Return the groups and the keywords with which an adapter's `Optimizer` goes on.

        Learning rates and schedules are left to the adapter.
        """
        asked = {"state_dtype": options.get("state_dtype"), "rounding": options.get("rounding")}
        changes: dict[str, Any] = {name: x for name, x in asked.items() if x is not None}
        precisions = [replace(group.precision, **changes) for group in self.groups]
        shared = shared_arguments(precisions)
        groups = []
        for group, precision in zip(self.groups, precisions, strict=True):
            params = [each.target.tensor for each in group.parameters]
            groups.append({"params": params, "rule": group.rule, **own_settings(precision, shared)})
            if group.lazy:
                groups[-1]["sparse"] = "lazy"
        return groups, shared | {
            # With None the optimizer follows the saved run, and may fall back on master weights.
            "rounding": options.get("rounding"),
            "master_weights": self.master_weights,
            "max_grad_norm": self.max_grad_norm,
            "engine": options.get("engine", "auto"),
            "threads": options.get("threads"),
        }


def _checked_without(options: RestoreOptions) -> set[str]:
    without, choices = set(options.get("without", ())), [*OMITTABLE, "probe"]
    if not without.issubset(choices):
        raise ValueError(
            f"without= takes a list of {listing(choices, 12)}, not {options['without']!r}."
        )
    return without


def _findings_of_load(origin: Provenance) -> Findings:
    """Return what the user has not been told yet: `export` warns, but `load` does not."""
    found = origin.findings if origin.paths else Findings()
    notes = list(found.notes)
    assumed = [f"{name}={x!r}" for name, x in found.assumed_settings().items() if name != "step"]
    if assumed:
        notes.append(
            f"The files do not tell these, so they are assumed: {', '.join(assumed)}. State them "
            "with --set."
        )
    return Findings(
        dropped=list(found.dropped),
        notes=notes,
        guessed=list(found.guessed),
        omissions=list(origin.findings.omissions),
    )
