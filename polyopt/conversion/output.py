"""Prepare the files that a conversion writes. Nothing is written yet."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from polyopt.advice import advising_only
from polyopt.checkpoint import file
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.description import describe
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import Rename, TargetModel, fit
from polyopt.checkpoint.orientation import unconfirmed_linears
from polyopt.checkpoint.reshape import Change
from polyopt.conversion.assembly import provenance_of, source_of
from polyopt.conversion.framework_files import average_file
from polyopt.conversion.load import model_of, read_files
from polyopt.conversion.report import target_of, tensor_rows
from polyopt.conversion.target import narrowed, optimizer_for
from polyopt.conversion.training import restated
from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Named
from polyopt.formats.blocks import Progress
from polyopt.formats.schema import to_json
from polyopt.frameworks.catalogue import find_class
from polyopt.frameworks.files import write
from polyopt.frameworks.group_schedules import (
    at_updates,
    has_schedule,
    list_lost_momentum,
    without_schedule,
)
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.load_options import (
    StrPath,
    reading,
)
from polyopt.frameworks.report_file import ReportedTarget, ReportedTensor
from polyopt.frameworks.snippet import resuming_code, script
from polyopt.model.groups import NO_PREPROCESSING, PREPROCESSING_FIELDS, global_norm
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN
from polyopt.trainers.destination import JSON, TEXT, Destination, File, Request, Result, Template


class ConvertOptions(TypedDict, total=False):
    """The arguments of `convert` that were given, once their types are checked."""

    template: StrPath
    rename: Rename
    accept_pairing: bool
    skip: str
    target_layer: Mapping[str, str]
    target_optimizer: str
    without: Collection[str]
    rules: Iterable[type[Rule]]
    qkv_blocks: int
    steps_per_epoch: int
    layout: str


class Output(NamedTuple):
    """A conversion that is ready to be written. `checkpoint` is the run as the files hold it."""

    checkpoint: Checkpoint
    writers: dict[str, Callable[..., None]]  # by file name; each takes a path and `progress`
    total_bytes: int
    # The rest is for the report.
    target: ReportedTarget
    tensors: list[ReportedTensor]
    changes: list[Change]
    code: str


def _without(checkpoint: Checkpoint, without: Collection[str], findings: Findings) -> Checkpoint:
    """Refuse preprocessing of gradients that the files cannot hold, unless --without accepts it."""
    groups = checkpoint.groups
    used = {"clipping": [group.clipping.describe() for group in groups if group.clipping]}
    for what, names in PREPROCESSING_FIELDS.items():
        given = [(name, getattr(group.preprocessing, name)) for group in groups for name in names]
        used[what] = [f"{name}={x}" for name, x in given if x != getattr(NO_PREPROCESSING, name)]
    for what, values in used.items():
        if what == "clipping" and what not in without and global_norm(x.clipping for x in groups):
            continue
        if values and what not in without:
            raise CheckpointError(
                f"The run used {what} ({values[0]}), which these files cannot hold. Convert --to "
                f"polyopt and resume, or see to it yourself and pass --without {what}."
            )
        if values:
            findings.omit(what, f"The run's {what} ({values[0]}), as asked.")
    if "clipping" in without:
        checkpoint = replace(checkpoint, groups=[replace(x, clipping=None) for x in groups])
    if "schedule" in without:
        if has_schedule(checkpoint):
            findings.omit("schedule", "The schedule, as asked. The learning rate stays as it is.")
        checkpoint = without_schedule(checkpoint)
    return checkpoint


def _template(path: Path, framework: Framework, layers: Mapping[str, str]) -> Template:
    alone = "For the template, save a fresh model's weights alone."
    with reading([path]), advising_only(("template", "target_layer"), alone):
        saved = read_files([path], {"drop_optimizer": True, "layer": layers}, framework)
        if saved.framework is not framework or not saved.contents.weights:
            raise CheckpointError(
                f"--template must hold the weights of the {framework.name} model, but "
                f"{str(path)!r} has {len(saved.contents.weights)} of {saved.framework.name}. "
                "Save a fresh target model, and pass that."
            )
        return Template(
            model_of(saved, "--target-layer"), saved.contents.config, saved.contents.ordered
        )


def _size(tree: Any, seen: set[int]) -> int:
    if isinstance(tree, dict | Named):
        return sum(
            _size(each, seen) for each in (tree.values() if isinstance(tree, dict) else tree)
        )
    size = 0 if id(tree) in seen else getattr(tree, "nbytes", 0)
    seen.add(id(tree))
    return size


def _write(file: File, path: Path, progress: Progress) -> None:
    if file.kind in (JSON, TEXT):
        path.write_text(to_json(file.tree, indent=1) if file.kind == JSON else file.tree, "utf-8")
    else:
        write(file.kind, path, file.tree, file.metadata, progress)


def _fitted(
    checkpoint: Checkpoint, destination: Destination, options: ConvertOptions
) -> tuple[Result, list[Change]]:
    """Return the run as the destination's model and optimizer hold it, and what that changed."""
    provenance, source = provenance_of(checkpoint), source_of(checkpoint)
    framework, findings = destination.framework, destination.findings
    checkpoint = _without(at_updates(checkpoint), options.get("without", ()), findings)
    checkpoint = destination.prepare(checkpoint)
    if checkpoint.probe:
        findings.dropped.append("The probe, which only polyopt's own file can hold.")
    cycles = framework.cycles_momentum and not destination.is_trainer
    if cycles and checkpoint.schedule_position is not None:
        findings.retract("momentum_cycle")  # The code has a line for the user's own scheduler.
    list_lost_momentum(checkpoint, findings, cycles)

    layers, path = options.get("target_layer", {}), options.get("template")
    template = _template(Path(path), framework, layers) if path else None
    with reading(["config.json"]):
        checkpoint, model = destination.model(checkpoint, template)
    if template and model is not template.weights:
        template = None  # It only gave a trainer its configuration.
    target = TargetModel(
        naming=framework.naming,
        model=model,
        classes=(*options.get("rules", ()), *provenance.options.get("rules", ()), *BUILT_IN),
        rename=options.get("rename"),
        skip=options.get("skip"),
        layers=layers,
        approximate=destination.request.approximate,
        qkv_blocks=options.get("qkv_blocks"),
        ordered=template is None or template.ordered,
        keeps_types=template is None,
        accept_pairing=options.get("accept_pairing", False),
    )
    fitted, placed, changes = fit(checkpoint, source, target, findings)
    if framework.name != checkpoint.framework:
        findings.assumed += unconfirmed_linears(provenance.weights.values())
    if provenance.earlier.half_state and provenance.earlier.framework == framework.name:
        fitted = narrowed(fitted)

    named = options.get("target_optimizer")
    if named and (destination.is_trainer or not fitted.groups):
        raise CheckpointError(
            "There is no optimizer to choose with --target-optimizer. Leave it out."
        )
    demanded = find_class(named) if named else None
    if demanded and demanded.dialect.library:
        raise CheckpointError(f"{demanded} is read, and not written. Leave --target-optimizer out.")
    if not fitted.groups:
        return Result(fitted, placed, None), changes
    optimizer = optimizer_for(fitted, placed, target, demanded, destination)
    if not optimizer.schedules:
        fitted = replace(fitted, groups=[replace(x, schedule=None) for x in fitted.groups])
    return Result(fitted, placed, optimizer), changes


def native_files(
    checkpoint: Checkpoint, to: str, destination: Destination, options: ConvertOptions
) -> Output:
    """Prepare a framework's own files, or a trainer's folder."""
    framework = destination.framework
    result, changes = _fitted(checkpoint, destination, options)
    files = destination.files(result) | average_file(framework, result, destination.findings)
    target = target_of(framework.name, result.optimizer)
    if destination.is_trainer:
        target["trainer"] = to
    if result.optimizer and (arguments := destination.trainer_arguments(result)):
        target["arguments"] = arguments
    # A trainer is given a constant schedule where the run has none, and that was not carried.
    is_scheduled = "schedule" not in options.get("without", ()) and all(
        group.schedule for group in checkpoint.groups
    )
    return Output(
        checkpoint=result.checkpoint if is_scheduled else without_schedule(result.checkpoint),
        writers={name: partial(_write, each) for name, each in files.items()},
        total_bytes=sum(_size(each.tree, set()) for each in files.values()),
        target=target,
        tensors=tensor_rows(result.placed, provenance_of(checkpoint)),
        changes=changes,
        code=script(destination.code(result)),
    )


def own_file(checkpoint: Checkpoint, request: Request, options: ConvertOptions) -> Output:
    """Prepare polyopt's own file, which holds the checkpoint as it is."""
    of_the_target = ("template", "rename", "skip", "target_layer", "target_optimizer", "qkv_blocks")
    held = set(options.get("without", ())) - {each.kind for each in request.findings.omissions}
    if held or any(map(options.get, (*of_the_target, "accept_pairing"))):
        raise CheckpointError(
            "polyopt's own file holds the whole run and fits any model. Leave out --template, "
            "--rename, --skip, --accept-pairing, --without, --qkv-blocks, --target-layer and "
            "--target-optimizer. `resume` takes what it needs of them."
        )
    classes = *options.get("rules", ()), *provenance_of(checkpoint).options.get("rules", ())
    length = request.steps_per_epoch
    checkpoint = restated(copy.copy(checkpoint), {"steps_per_epoch": length} if length else {})
    checkpoint.omissions = ()  # `convert` writes nothing unless the user has accepted them.
    step = max((state.step for state in checkpoint.state.values()), default=0)
    used = {group.rule["name"] for group in checkpoint.groups}
    lacks_schedule = checkpoint.schedule_position is not None and not all(
        group.schedule for group in checkpoint.groups
    )
    description, arrays = describe(checkpoint)
    return Output(
        checkpoint=checkpoint,
        writers={file.FILE_NAME: partial(file.write, description=description, arrays=arrays)},
        total_bytes=_size(arrays, set()),
        target={"framework": "polyopt", "optimizer": "polyopt", "step": step},
        tensors=[],
        changes=[],
        code=resuming_code(
            request.folder / file.FILE_NAME,
            [cls for cls in dict.fromkeys(classes) if cls.name in used],
            lacks_schedule,
        ),
    )
