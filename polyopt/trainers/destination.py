"""What `convert` asks of a target, and what the writers of all trainers' folders share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.orientation import Placed
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import hollow
from polyopt.frameworks.group_schedules import in_steps
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.run import OptimizerState, StoredGroup
from polyopt.model.arrays import Shape, Spec
from polyopt.model.dialect import NativeClass
from polyopt.rule import differences, with_options
from polyopt.schedules import Constant, Plateau
from polyopt.trainers.inputs import CONFIG
from polyopt.trainers.model_comparison import ModelComparison, library_of
from polyopt.trainers.model_settings import Library

JSON, TEXT = "json", "text"


class File(NamedTuple):
    """`kind` is a framework, "safetensors", `JSON` or `TEXT`."""

    kind: str
    tree: Any
    metadata: dict[str, str] | None = None


class Request(NamedTuple):
    folder: Path
    findings: Findings
    approximate: bool
    steps_per_epoch: int | None
    layout: str | None


class Template(NamedTuple):
    weights: list[Weight]
    config: dict[str, Any] | None
    ordered: bool


class Result(NamedTuple):
    """A run as the target's model and optimizer hold it."""

    checkpoint: Checkpoint
    placed: Sequence[Placed]
    optimizer: OptimizerState | None

    @property
    def weights(self) -> list[Weight]:
        return [each.target for each in self.placed]

    def values(self, of: Callable[[Placed, Checkpoint], Any] = Placed.values) -> dict[str, Any]:
        found = [(each.target, of(each, self.checkpoint)) for each in self.placed]
        return {key: array for weight, array in found for key in weight.keys}

    def frozen(self) -> list[Weight]:
        trained = (
            {each.param for each in self.optimizer.param_states} if self.optimizer else self.weights
        )
        roles = self.checkpoint.tensors
        return [
            x.target
            for x in self.placed
            if x.name and roles[x.name].role != "buffer" and x.target not in trained
        ]


class Destination(ABC):
    """The steps of one conversion that depend on its target, in the order in which they run."""

    title = ""  # of a trainer
    is_trainer = False
    native: NativeClass | None = None  # the class that a trainer builds
    insists = False  # on that class
    layouts: Sequence[str] = ()

    def __init__(self, framework: Framework, request: Request) -> None:
        self.framework, self.request, self.findings = framework, request, request.findings

    @abstractmethod
    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the run with the schedule and the counters that the target can follow."""

    def model(
        self, checkpoint: Checkpoint, template: Template | None
    ) -> tuple[Checkpoint, list[Weight] | None]:
        """Return the target model's tensors if they are known, and the run that is meant for it."""
        if template and template.config and checkpoint.config:
            self.compared(checkpoint, library_of(template.config)).check(template.config)
        return checkpoint, template and template.weights

    def compared(self, checkpoint: Checkpoint, library: Library) -> ModelComparison:
        return ModelComparison(
            checkpoint, library, self.framework.name, self.request.approximate, self.findings
        )

    def note_uncompared(self, checkpoint: Checkpoint) -> None:
        if checkpoint.config:
            self.findings.assumed.append(
                f"The template's model has the settings of the run's {CONFIG}. It has no such file."
            )

    def own_class(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> NativeClass | None:
        """Return the trainer's class if that has several rules, and divide the groups so."""
        return None

    def arrange(self, optimizer: OptimizerState, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Change the groups into those that the target builds."""

    def trainer_arguments(self, result: Result) -> dict[str, Any]:
        """Return the `TrainingArguments` that go on with the run, if the target has such."""
        return {}

    @abstractmethod
    def files(self, result: Result) -> dict[str, File]:
        """Return the files to write, by name."""

    @abstractmethod
    def code(self, result: Result) -> list[str]:
        """Return the lines that resume the run from those files."""


_OTHER_DECAY = "another weight decay than the run did"


class TrainerDestination(Destination):
    """A trainer steps one schedule after every step, and clips by one norm."""

    is_trainer = True
    may_sum = False  # the gradients of accumulated batches, where others take their mean

    def prepare(self, checkpoint: Checkpoint) -> Checkpoint:
        groups, step = checkpoint.groups, checkpoint.training.step
        if not groups:
            return checkpoint
        found = [group.schedule for group in groups]
        if any(isinstance(each, Plateau) for each in found) or (
            None in found and checkpoint.schedule_position is not None
        ):
            raise CheckpointError(
                f"{self.title} needs the schedule as a function of the step, and the files do not "
                "give one. State it, as in --schedule 'Warmup(length=100, "
                "then=Linear(length=900))', or keep the present learning rate with --without "
                "schedule."
            )
        level = all(math.isclose(x.base_lr, x.rule["options"]["lr"], rel_tol=1e-6) for x in groups)
        if None in found and not level:
            raise CheckpointError(
                f"{self.title} needs the schedule. The run had one, but the files give no position "
                "for it. Pass the scheduler's file too, or keep the present learning rate with "
                "--without schedule."
            )
        training = checkpoint.training
        crosses = (training.trainer == "transformers") != self.may_sum
        if crosses and (training.accumulation or 1) > 1:
            self.findings.assumed.append(
                "Both trainers take the mean of the accumulated batches' gradients. Hugging Face's "
                "takes their sum where a model ignores num_items_in_batch, as BERT does in "
                "transformers 5."
            )
        if None in found:
            groups = [
                replace(x, schedule=Constant(), base_lr=x.rule["options"]["lr"]) for x in groups
            ]
            checkpoint = replace(checkpoint, groups=groups, schedule_position=step or 0)
            if step is None:
                raise CheckpointError(
                    f"{self.title} needs the number of steps taken. Give it: --step N."
                )
        shifts = self.framework.counts_steps
        return in_steps(checkpoint, self.request.steps_per_epoch, self.findings, shifts)

    def regrouped(
        self, optimizer: OptimizerState, order: Sequence[Weight], decays: Callable[[Weight], bool]
    ) -> str | None:
        """Make a group with decay and one without, as the trainer does, or say what forbids it."""
        first = optimizer.groups[0]
        for group in optimizer.groups:
            changes = differences(first.rule, group.rule).keys() - {
                "weight_decay",
                "decoupled_weight_decay",
            }
            if changes or (group.base_lr, group.schedule) != (first.base_lr, first.schedule):
                return f"its groups differ in {listing(sorted(changes) or ['lr'])}"
        found = {
            x.param: (x, getattr(group.rule, "weight_decay", 0)) for group, x in optimizer.pairs
        }
        decay = max(each for _, each in found.values())
        if odd := [x.keys[0] for x, (_, own) in found.items() if own != decay * decays(x)]:
            sentence = f"{self.title} gives {listing(odd)} {_OTHER_DECAY}"
            if not self.request.approximate:
                return sentence
            self.findings.inexact.append(f"{sentence}.")
        optimizer.groups = [
            StoredGroup(
                with_options(first.rule, {"weight_decay": decay * wanted}),
                [found[x][0] for x in order if x in found and decays(x) == wanted],
                dialect=first.dialect,
                base_lr=first.base_lr,
                clipping=first.clipping,
                schedule=first.schedule,
            )
            for wanted in (True, False)
        ]
        return None

    def refuse(self, obstacle: str) -> CheckpointError:
        accepting = " --approximate accepts the trainer's own choice of what decays."
        return CheckpointError(
            f"{self.title} cannot go on with this run: {obstacle}. Convert --to "
            f"{self.framework.name}, and hand the trainer the optimizer that the printed code "
            f"builds.{accepting if obstacle.endswith(_OTHER_DECAY) else ''}"
        )


def with_masters_as_weights(checkpoint: Checkpoint, findings: Findings) -> Checkpoint:
    """For a trainer that keeps float32 weights, and casts them for each pass."""
    masters = {name: x.master for name, x in checkpoint.state.items() if x.master is not None}
    if not masters:
        return checkpoint
    precision: Any = checkpoint.weights[next(iter(masters))].dtype.name
    findings.notes.append(f"The float32 master weights take the place of the {precision} ones.")
    return replace(
        checkpoint,
        weights=checkpoint.weights | masters,
        state={name: replace(each, master=None) for name, each in checkpoint.state.items()},
        training=replace(checkpoint.training, precision=precision),
    )


def planned(
    keys: Iterable[str], shape: Shape, layer: Layer, transposed: bool = False, **more: Any
) -> Weight:
    """Return a tensor of a model that is known from its configuration."""
    own = list(keys)
    return Weight(
        own,
        more.pop("names", own),
        hollow(Spec(shape, "float32")),
        layer,
        transposed,
        CONFIG,
        **more,
    )


def config_of(checkpoint: Checkpoint, template: Template | None, title: str) -> Mapping[str, Any]:
    config = (template and template.config) or checkpoint.config
    if not (config or template):
        raise CheckpointError(
            f"The files do not say what model {title} is to build. Name its config.json among "
            "them, or pass the folder of a fresh target model as --template."
        )
    return config or {}
