"""Write a run as another framework's own files, or as a trainer's folder."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from polyopt.advice import advising, advising_only
from polyopt.checkpoint import file
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.description import describe
from polyopt.checkpoint.findings import OMITTABLE, Findings
from polyopt.checkpoint.fit import Rename, TargetModel, fit
from polyopt.checkpoint.orientation import unconfirmed_linears
from polyopt.checkpoint.reshape import Change
from polyopt.conversion.assembly import provenance_of, source_of
from polyopt.conversion.folder import check_output, replacing, write_together
from polyopt.conversion.framework_files import FrameworkDestination, average_file
from polyopt.conversion.load import model_of, read_files
from polyopt.conversion.report import report_of, target_of, tensor_rows
from polyopt.conversion.target import narrowed, optimizer_for
from polyopt.conversion.training import RESTATABLE, restated
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Named
from polyopt.formats.blocks import Progress
from polyopt.formats.output import sync
from polyopt.formats.refusals import needing_memory
from polyopt.formats.schema import to_json
from polyopt.frameworks.catalogue import FRAMEWORKS, check_has_files, find_class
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
    after_load,
    check_count,
    checked_types,
    prepared,
    reading,
)
from polyopt.frameworks.report_file import REPORT, ReportedTarget, ReportedTensor
from polyopt.frameworks.snippet import resuming_code, script
from polyopt.model.groups import NO_PREPROCESSING, PREPROCESSING_FIELDS, global_norm
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN
from polyopt.schedules import Schedule
from polyopt.trainers.catalogue import WRITERS
from polyopt.trainers.destination import JSON, TEXT, Destination, File, Request, Result, Template

TARGETS = (*FRAMEWORKS, *WRITERS, "polyopt")


class _Options(TypedDict, total=False):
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


class _Output(NamedTuple):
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
    checkpoint: Checkpoint, destination: Destination, options: _Options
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


def _native_files(
    checkpoint: Checkpoint, to: str, destination: Destination, options: _Options
) -> _Output:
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
    return _Output(
        checkpoint=result.checkpoint if is_scheduled else without_schedule(result.checkpoint),
        writers={name: partial(_write, each) for name, each in files.items()},
        total_bytes=sum(_size(each.tree, set()) for each in files.values()),
        target=target,
        tensors=tensor_rows(result.placed, provenance_of(checkpoint)),
        changes=changes,
        code=script(destination.code(result)),
    )


def _own_file(checkpoint: Checkpoint, request: Request, options: _Options) -> _Output:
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
    return _Output(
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


@advising(after_load({"to", "approximate", "force", *_Options.__annotations__, *RESTATABLE}))
def convert(
    checkpoint: Checkpoint,
    to: str,
    output: StrPath,
    *,
    template: StrPath | None = None,
    rename: Rename | None = None,
    accept_pairing: bool = False,
    skip: str | None = None,
    target_layer: Mapping[str, str] | None = None,
    target_optimizer: str | None = None,
    approximate: bool = False,
    without: Collection[str] = (),
    force: bool = False,
    rules: Iterable[type[Rule]] = (),
    progress: Callable[[int, int], None] | None = None,
    qkv_blocks: int | None = None,
    steps_per_epoch: int | None = None,
    layout: str | None = None,
    layer: Mapping[str, str] | None = None,
    schedule: Schedule | str | None = None,
    step: int | None = None,
) -> dict[str, Any]:
    """Write a checkpoint into a new folder as another framework's or a trainer's own files.

    The folder appears whole, or not at all. Each keyword but `progress` is the option of
    `polyopt convert` with the same name.

    Args:
        checkpoint: The run, as from `polyopt.load` or an adapter's `export`.
        to: A framework, a trainer, or "polyopt" for polyopt's own file.
        output: The folder to write.
        template: A file or folder with the fresh weights of the target model, which give its
            names, shapes and types. Without it, the model is taken to have the same names.
        rename: Patterns from the checkpoint's names to the target's, or a function of a name.
        accept_pairing: Take as an assumption a pairing of layers that only their order suggests.
        skip: Patterns of untrained tensors to leave out, with commas between them.
        target_layer: The kind of layer, by pattern, where the target's files cannot tell it.
        target_optimizer: The class to write the state for, as "paddle.AdamW".
        approximate: Accept a result whose later updates differ from the saved run's.
        without: The kinds of omission to accept, as "schedule" or "clipping".
        force: Replace the result of an earlier conversion in `output`.
        rules: The classes of your own rules that the run used.
        progress: A function that is told the bytes just written, and the total.
        qkv_blocks: In how many blocks q, k and v take turns, where one matrix holds all three.
        steps_per_epoch: The length of an epoch, for a target whose schedule counts steps.
        layout: Which of a trainer's layouts to write.
        layer: The kind of the source's layers, by pattern, if `load` was not told.
        schedule: The schedule's function, likewise.
        step: The number of steps taken, likewise.

    Returns:
        The report, as the folder's report.json has it. Its "code" resumes the run.

    Raises:
        CheckpointError: The target cannot go on with the run. Nothing was written.

    Examples:
        >>> import polyopt, torch
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(3)).sum().backward()
        >>> optimizer.step()
        >>> torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        >>> report = polyopt.convert(polyopt.load("run.pt"), "paddle", "for_paddle")
        >>> report["verdict"], report["files"]
        ('equivalent', ['model.pdparams', 'optimizer.pdopt'])
    """
    if to not in TARGETS:
        check_has_files(str(to))
        raise CheckpointError(f"The target must be one of {listing(TARGETS)}, not {to!r}.")
    given = {
        "template": template,
        "rename": rename,
        "accept_pairing": accept_pairing,
        "skip": skip,
        "target_layer": target_layer,
        "target_optimizer": target_optimizer,
        "without": without,
        "rules": rules,
        "qkv_blocks": qkv_blocks,
        "steps_per_epoch": steps_per_epoch,
        "layout": layout,
    }
    options: _Options = checked_types(given, _Options)
    check_count("--qkv-blocks", qkv_blocks)
    check_count("--steps-per-epoch", steps_per_epoch)
    if not set(without) <= set(OMITTABLE):
        raise CheckpointError(
            f"Give {listing(OMITTABLE, 12)} to --without, not {listing(without)}."
        )
    provenance, folder = provenance_of(checkpoint), Path(output)
    check_output(folder, [*provenance.paths, *([Path(template)] if template else [])], force)
    framework, cls = WRITERS.get(to) or (FRAMEWORKS.get(to), FrameworkDestination)
    if layout is not None and layout not in cls.layouts:
        raise CheckpointError(
            f"The layouts of {to} are {listing(cls.layouts)}, not {layout!r}. Leave out --layout."
        )

    findings = copy.deepcopy(provenance.findings)
    checkpoint = restated(
        checkpoint, prepared({"layer": layer, "schedule": schedule, "step": step})
    )
    if schedule is not None:
        findings.retract("schedule")
    request = Request(folder, findings, approximate, steps_per_epoch, layout)
    if framework is None:
        ready = _own_file(checkpoint, request, options)
    else:
        ready = _native_files(checkpoint, to, cls(framework, request), options)
    if ready.checkpoint.groups:
        findings.check_omissions(without, approximate)
    report = report_of(
        ready.checkpoint,
        provenance,
        findings,
        target=ready.target,
        tensors=ready.tensors,
        changes=ready.changes,
        files=ready.writers,
        code=ready.code,
    )
    text = to_json(report, indent=1)

    def advance(count: int) -> None:
        if progress:
            progress(count, ready.total_bytes)

    with needing_memory(f"writing {str(folder)!r}"), replacing(folder, force) as new:
        write_together(new, ready.writers, advance)
        (new / REPORT).write_text(text)
        sync(new / REPORT)
    return dict(json.loads(text))
