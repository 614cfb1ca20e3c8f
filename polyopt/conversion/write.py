"""Write a run as another framework's own files, or as a trainer's folder."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from polyopt.checkpoint import file
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.description import describe
from polyopt.checkpoint.findings import OMITTABLE, Findings
from polyopt.checkpoint.fit import Rename, Target, fit
from polyopt.checkpoint.history import Change
from polyopt.checkpoint.output import sync
from polyopt.conversion.assembly import origin_of, source_of
from polyopt.conversion.folder import check_output, replacing, write_together
from polyopt.conversion.load import model_of, read_files
from polyopt.conversion.report import report_of, target_of, tensor_rows
from polyopt.conversion.target import narrowed, outline_for
from polyopt.conversion.training import with_told_recipe
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Named
from polyopt.formats.blocks import Progress
from polyopt.formats.refusals import needing_memory
from polyopt.formats.schema import to_json
from polyopt.frameworks.catalogue import FRAMEWORKS, find_class
from polyopt.frameworks.files import write
from polyopt.frameworks.group_schedules import (
    at_updates,
    has_schedule,
    list_lost_momentum,
    without_schedule,
)
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.load_options import StrPath, check_count, checked_types, reading
from polyopt.frameworks.report_file import REPORT, ReportedTarget
from polyopt.frameworks.snippet import resuming_code, script
from polyopt.model.groups import NO_PREPROCESSING, PREPROCESSING_FIELDS, global_norm
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN
from polyopt.trainers.catalogue import WRITERS
from polyopt.trainers.destination import JSON, TEXT, Destination, File, Request, Result, Template

TARGETS = (*FRAMEWORKS, *WRITERS, "polyopt")


class _Arguments(TypedDict):
    template: StrPath
    rename: Rename
    skip: str
    target_layer: Mapping[str, str]
    target_optimizer: str
    without: Collection[str]
    rules: Iterable[type[Rule]]
    qkv_blocks: int
    steps_per_epoch: int
    layout: str


def _without(checkpoint: Checkpoint, without: Collection[str], findings: Findings) -> Checkpoint:
    """Of what happens to a gradient before the rule, the code does only clipping by one norm."""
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
            findings.omit("schedule", "The schedule, as asked. The rate stays as it is now.")
        checkpoint = without_schedule(checkpoint)
    return checkpoint


def _template(path: Path, framework: Framework, layers: Mapping[str, str]) -> Template:
    with reading([path]):
        saved = read_files([path], {"drop_optimizer": True, "layer": layers}, framework)
        if saved.framework is not framework or not saved.parts.weights:
            raise CheckpointError(
                f"--template must hold the weights of the {framework.name} model, but "
                f"{str(path)!r} has {len(saved.parts.weights)} of {saved.framework.name}. Save a "
                "fresh target model, and pass that."
            )
        return Template(model_of(saved, "--target-layer"), saved.parts.config, saved.parts.ordered)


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


def _moved(
    checkpoint: Checkpoint, destination: Destination, given: Mapping[str, Any]
) -> tuple[Result, list[Change]]:
    """Return the run in the destination's terms. `given` has the arguments of `convert`."""
    origin, source, framework = origin_of(checkpoint), source_of(checkpoint), destination.framework
    findings, layers = destination.findings, given.get("target_layer", {})
    checkpoint = destination.prepare(_without(at_updates(checkpoint), given["without"], findings))
    if checkpoint.probe:
        findings.dropped.append("The probe, which only polyopt's own file can hold.")
    cycles = framework.cycles_momentum and not destination.title
    if cycles and checkpoint.schedule_position is not None:
        findings.retract("momentum_cycle")  # The code has a line for the user's own scheduler.
    list_lost_momentum(checkpoint, findings, cycles)
    template = (
        _template(Path(given["template"]), framework, layers) if given.get("template") else None
    )
    with reading(["config.json"]):
        checkpoint, model = destination.model(checkpoint, template)
    wanted = Target(
        framework.naming,
        model,
        (*given["rules"], *origin.hints.get("rules", ()), *BUILT_IN),
        *(given.get("rename"), given.get("skip"), layers, destination.request.approximate),
        given.get("qkv_blocks"),
        ordered=not template or template.ordered or model is not template.weights,
        keeps_types=not template or model is not template.weights,
    )
    fitted, placed, changes = fit(checkpoint, source, wanted, findings)
    if origin.earlier.half_state and origin.earlier.framework == framework.name:
        fitted = narrowed(fitted)
    if (named := given.get("target_optimizer")) and (destination.title or not fitted.groups):
        raise CheckpointError(
            "There is no optimizer to choose with --target-optimizer. Leave it out."
        )
    demanded = find_class(named) if named else None
    if demanded and demanded.dialect.library:
        raise CheckpointError(f"{demanded} is read, and not written. Leave --target-optimizer out.")
    outline = outline_for(fitted, placed, wanted, demanded, destination) if fitted.groups else None
    if outline and not outline.schedules:
        fitted = replace(fitted, groups=[replace(x, schedule=None) for x in fitted.groups])
    return Result(fitted, placed, outline), changes


def convert(
    checkpoint: Checkpoint,
    to: str,
    output: StrPath,
    *,
    template: StrPath | None = None,
    rename: Rename | None = None,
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
) -> dict[str, Any]:
    """Write a checkpoint into a new folder as `to`'s own files, and return the report.

    Each keyword is the option of `polyopt convert` with the same name. `rules` supplies classes of
    your own, and `progress` is told the bytes just written and the total.
    """
    if to not in TARGETS:
        raise CheckpointError(f"The target must be one of {listing(TARGETS)}, not {to!r}.")
    given = locals()
    checked = checked_types({name: given[name] for name in _Arguments.__annotations__}, _Arguments)
    check_count("--qkv-blocks", qkv_blocks)
    check_count("--steps-per-epoch", steps_per_epoch)
    if not set(without) <= set(OMITTABLE):
        raise CheckpointError(f"--without takes {listing(OMITTABLE, 9)}, not {listing(without)}.")
    origin, folder = origin_of(checkpoint), Path(output)
    findings = copy.deepcopy(origin.findings)
    check_output(folder, [*origin.paths, *([Path(template)] if template else [])], force)

    framework, cls = WRITERS.get(to) or (FRAMEWORKS.get(to), Destination)
    if layout is not None and layout not in cls.layouts:
        raise CheckpointError(
            f"--layout takes {listing(cls.layouts)} for {to}, not {layout!r}. Leave it out."
        )

    writers: dict[str, Callable[..., None]]
    changes: list[Change] = []
    if framework is None:
        held = set(without) - {each.kind for each in findings.omissions}
        if template or rename or skip or target_layer or target_optimizer or held or qkv_blocks:
            raise CheckpointError(
                "polyopt's own file fits any model, so it takes no --template, --rename, --skip, "
                "--without or --target option. Give those to `resume`."
            )
        checkpoint = with_told_recipe(
            copy.copy(checkpoint), {"steps_per_epoch": steps_per_epoch} if steps_per_epoch else {}
        )
        checkpoint.omissions = ()  # They are accepted below, or nothing is written.
        step = max((state.step for state in checkpoint.state.values()), default=0)
        target: ReportedTarget = {"framework": to, "optimizer": "polyopt", "step": step}
        rows = []
        own = *rules, *origin.hints.get("rules", ())
        used = {group.rule["name"] for group in checkpoint.groups}
        code = resuming_code(
            folder / file.FILE_NAME,
            [x for x in dict.fromkeys(own) if x.name in used],
            checkpoint.schedule_position is not None
            and not all(group.schedule for group in checkpoint.groups),
        )
        description, arrays = describe(checkpoint)
        writers = {file.FILE_NAME: partial(file.write, description=description, arrays=arrays)}
        total = _size(arrays, set())
    else:
        destination = cls(
            framework, Request(folder, findings, approximate, steps_per_epoch, layout)
        )
        result, changes = _moved(checkpoint, destination, checked)
        files = destination.files(result) | destination.average_file(result)
        target = target_of(framework.name, result.outline)
        if cls.title:
            target["trainer"] = to
        if result.outline and (arguments := destination.trainer_arguments(result)):
            target["arguments"] = arguments
        # A trainer is given a level schedule where the run has none, and that was not carried.
        scheduled = "schedule" not in without and all(x.schedule for x in checkpoint.groups)
        checkpoint = result.checkpoint if scheduled else without_schedule(result.checkpoint)
        rows = tensor_rows(result.placed, origin)
        code = script(destination.code(result))
        writers = {name: partial(_write, each) for name, each in files.items()}
        total = sum(_size(each.tree, set()) for each in files.values())

    if checkpoint.groups:
        findings.check_omissions(without, approximate)
    text = to_json(
        report_of(checkpoint, origin, target, rows, findings, code, writers, changes), indent=1
    )

    def advance(count: int) -> None:
        if progress:
            progress(count, total)

    with needing_memory(f"writing {str(folder)!r}"), replacing(folder, force) as new:
        write_together(new, writers, advance)
        (new / REPORT).write_text(text)
        sync(new / REPORT)
    report: dict[str, Any] = json.loads(text)
    return report
