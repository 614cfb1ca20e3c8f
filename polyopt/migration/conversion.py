"""Write a run as another framework's own files."""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from polyopt.checkpoint import file
from polyopt.checkpoint.contents import Checkpoint
from polyopt.checkpoint.formats.arrays import Named
from polyopt.checkpoint.formats.writing import write
from polyopt.dialects.catalogue import find_class
from polyopt.errors import CheckpointError, listing
from polyopt.migration.folder import check_output, replacing
from polyopt.migration.gathering import REPORT, gather
from polyopt.migration.hints import Findings, reading
from polyopt.migration.hugging_face import describing
from polyopt.migration.placement import Request, place
from polyopt.migration.report import report_of, target_of, tensor_rows
from polyopt.migration.snippet import code_for, resuming_code
from polyopt.migration.source import Origin, StrPath, model_of
from polyopt.migration.target import narrowed, outline_for
from polyopt.migration.trees import FILES, model_tree, optimizer_tree
from polyopt.migration.weights import Weight
from polyopt.rule import Rule
from polyopt.rules import BUILT_IN
from polyopt.treatment import TREATMENTS, UNTREATED

TARGETS = (*FILES, "polyopt")


def _check_surroundings(
    checkpoint: Checkpoint, without: Collection[str], findings: Findings
) -> None:
    """A framework's files have no place for what happens to a gradient before the rule."""
    groups, choices = checkpoint.groups, ["clipping", *TREATMENTS]
    if not set(without) <= set(choices):
        raise CheckpointError(f"--without takes {listing(choices)}, not {listing(without)}.")
    used = {"clipping": [group.clipping.describe() for group in groups if group.clipping]}
    for what, names in TREATMENTS.items():
        given = [(name, getattr(group.treatment, name)) for group in groups for name in names]
        used[what] = [f"{name}={x}" for name, x in given if x != getattr(UNTREATED, name)]
    for what, values in used.items():
        if values and what not in without:
            raise CheckpointError(
                f"The run used {what} ({values[0]}), which these files cannot hold. Convert --to "
                f"polyopt and resume, or see to it yourself and pass --without {what}."
            )
        findings.dropped += [f"The run's {what} ({values[0]}), as asked."] if values else []


def _template(path: Path, framework: str, layers: Mapping[str, str]) -> list[Weight]:
    with reading([path]), describing([path]) as describe:
        parts = gather([path], {"drop_optimizer": True}, Findings(), framework)
        if parts.framework != framework:
            raise CheckpointError(
                f"--template must hold the weights of the {framework} model, but {str(path)!r} is "
                f"a file of {parts.framework}. Save a fresh target model, and pass that."
            )
        weights = model_of(parts, layers, "--target-layer", describe)
    for each in weights:
        each.generated = each.generated or each.keys[0]
    return weights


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
    rename: Mapping[str, str] | None = None,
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
    origin: Origin = getattr(checkpoint, "origin", None) or Origin([], {}, Findings())
    folder, findings = Path(output), copy.deepcopy(origin.findings)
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
        classes, layers = (*rules, *origin.hints.get("rules", ()), *BUILT_IN), target_layer or {}
        model = _template(Path(template), to, layers) if template else None
        request = Request(to, model, rename or {}, skip, layers, approximate, classes)
        keys = {name: weight.keys[0] for name, weight in origin.weights.items()}
        cut, placed = place(checkpoint, keys, origin.earlier, request, findings)
        cut = narrowed(cut) if to == "torch" and origin.earlier.half_state else cut
        trees, outline = [model_tree(to, cut, placed)], None
        if target_optimizer and not cut.groups:
            raise CheckpointError("There is no optimizer for --target-optimizer. Leave it out.")
        if cut.groups:
            demanded = find_class(target_optimizer) if target_optimizer else None
            outline = outline_for(cut, placed, to, demanded, approximate, classes, findings)
            trees.append(optimizer_tree(outline, trees[0]))
        target, rows, code = (
            target_of(to, outline),
            tensor_rows(placed, origin),
            code_for(to, outline, folder),
        )
        writers = {
            name: partial(write, to, tree=tree)
            for name, tree in zip(FILES[to], trees, strict=False)
        }
        total = sum(_size(tree, set()) for tree in trees)

    text = json.dumps(
        report_of(checkpoint, origin, target, rows, findings, code), indent=1, default=list
    )

    def advance(count: int) -> None:
        if progress:
            progress(count, total)

    with replacing(folder) as new:
        for name, writer in writers.items():
            writer(new / name, progress=advance)
        (new / REPORT).write_text(text)
    report: dict[str, Any] = json.loads(text)
    return report
