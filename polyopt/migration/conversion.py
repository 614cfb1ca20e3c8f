"""Write a run as another framework's own files."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from polyopt.checkpoint import file
from polyopt.checkpoint.contents import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fitting import Rename, Target, fit
from polyopt.checkpoint.formats.arrays import Named
from polyopt.checkpoint.weights import Weight
from polyopt.core.preprocessing import NO_PREPROCESSING, PREPROCESSING_FIELDS
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.catalogue import FRAMEWORKS, find_class
from polyopt.frameworks.code import REPORT, resuming_code, script
from polyopt.frameworks.hints import StrPath, checked_types, reading
from polyopt.frameworks.interface import Framework
from polyopt.migration.assembly import origin_of, source_of
from polyopt.migration.files import write
from polyopt.migration.folder import check_output, replacing, write_together
from polyopt.migration.report import report_of, target_of, tensor_rows
from polyopt.migration.source import model_of, read_files
from polyopt.migration.target import narrowed, outline_for
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN
from polyopt.trainers.hugging_face import describing

TARGETS = (*FRAMEWORKS, "polyopt")


class _Arguments(TypedDict):
    template: StrPath
    rename: Rename
    skip: str
    target_layer: Mapping[str, str]
    target_optimizer: str
    without: Collection[str]
    rules: Iterable[type[Rule]]


def _check_surroundings(
    checkpoint: Checkpoint, without: Collection[str], findings: Findings
) -> None:
    """A framework's files have no place for what happens to a gradient before the rule."""
    groups, choices = checkpoint.groups, ["clipping", *PREPROCESSING_FIELDS]
    if not set(without) <= set(choices):
        raise CheckpointError(f"--without takes {listing(choices)}, not {listing(without)}.")
    used = {"clipping": [group.clipping.describe() for group in groups if group.clipping]}
    for what, names in PREPROCESSING_FIELDS.items():
        given = [(name, getattr(group.treatment, name)) for group in groups for name in names]
        used[what] = [f"{name}={x}" for name, x in given if x != getattr(NO_PREPROCESSING, name)]
    for what, values in used.items():
        if values and what not in without:
            raise CheckpointError(
                f"The run used {what} ({values[0]}), which these files cannot hold. Convert --to "
                f"polyopt and resume, or see to it yourself and pass --without {what}."
            )
        findings.dropped += [f"The run's {what} ({values[0]}), as asked."] if values else []


def _template(path: Path, framework: Framework, layers: Mapping[str, str]) -> list[Weight]:
    with reading([path]), describing([path]) as describe:
        saved = read_files([path], {"drop_optimizer": True, "layer": layers}, framework)
        if saved.framework is not framework or not saved.parts.weights:
            raise CheckpointError(
                f"--template must hold the weights of the {framework.name} model, but "
                f"{str(path)!r} has {len(saved.parts.weights)} of {saved.framework.name}. Save a "
                "fresh target model, and pass that."
            )
        return model_of(saved, "--target-layer", describe)


def _size(tree: Any, seen: set[int]) -> int:
    if isinstance(tree, dict | Named):
        return sum(
            _size(each, seen) for each in (tree.values() if isinstance(tree, dict) else tree)
        )
    size = 0 if id(tree) in seen else getattr(tree, "nbytes", 0)
    seen.add(id(tree))
    return size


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
) -> dict[str, Any]:
    """Write a checkpoint into a new folder as `to`'s own files, and return the report.

    Each keyword is the option of `polyopt convert` with the same name. `rules` supplies classes of
    your own, and `progress` is told the bytes just written and the total.
    """
    if to not in TARGETS:
        raise CheckpointError(f"The target must be one of {listing(TARGETS)}, not {to!r}.")
    given = locals()
    checked = checked_types({name: given[name] for name in _Arguments.__annotations__}, _Arguments)
    origin, folder = origin_of(checkpoint), Path(output)
    findings = copy.deepcopy(origin.findings)
    check_output(folder, [*origin.paths, *([Path(template)] if template else [])], force)

    writers: dict[str, Callable[..., None]]
    if to == "polyopt":
        if template or rename or skip or target_layer or target_optimizer or without:
            raise CheckpointError(
                "polyopt's own file fits any model, so it takes no --template, --rename, --skip, "
                "--without or --target option. Give those to `resume`."
            )
        step = max((state.step for state in checkpoint.state.values()), default=0)
        target, rows = {"framework": to, "optimizer": "polyopt", "step": step}, []
        code = resuming_code(folder / file.FILE_NAME)
        writers = {file.FILE_NAME: partial(file.write, checkpoint)}
        total = _size(
            {"": checkpoint.weights} | {k: vars(v) for k, v in checkpoint.state.items()}, set()
        )
    else:
        _check_surroundings(checkpoint, without, findings)
        framework, layers = FRAMEWORKS[to], target_layer or {}
        classes = (*checked["rules"], *origin.hints.get("rules", ()), *BUILT_IN)
        model = _template(Path(template), framework, layers) if template else None
        wanted = Target(framework.naming, model, classes, rename, skip, layers, approximate)
        fitted, placed = fit(checkpoint, source_of(checkpoint), wanted, findings)
        if origin.earlier.half_state and origin.earlier.framework == to:
            fitted = narrowed(fitted)
        if target_optimizer and not fitted.groups:
            raise CheckpointError("There is no optimizer for --target-optimizer. Leave it out.")
        demanded = find_class(target_optimizer) if target_optimizer else None
        outline = outline_for(fitted, placed, wanted, demanded, findings) if fitted.groups else None
        values = {
            key: x for each in placed for x in [each.values(fitted)] for key in each.target.keys
        }
        trees = framework.state_dicts(values, [each.target for each in placed], outline)
        target, rows = target_of(to, outline), tensor_rows(placed, origin)
        first, second = framework.file_names
        code = script(framework.resume_code(outline, folder / first, folder / second))
        writers = {
            name: partial(write, to, tree=tree)
            for name, tree in zip(framework.file_names, trees, strict=False)
        }
        total = sum(_size(tree, set()) for tree in trees)

    whole = report_of(checkpoint, origin, target, rows, findings, code, writers)
    text = json.dumps(
        whole, indent=1, default=lambda x: x.tolist() if hasattr(x, "tolist") else list(x)
    )

    def advance(count: int) -> None:
        if progress:
            progress(count, total)

    with replacing(folder, force) as new:
        write_together(new, writers, advance)
        (new / REPORT).write_text(text)
        file.sync(new / REPORT)
    report: dict[str, Any] = json.loads(text)
    return report
