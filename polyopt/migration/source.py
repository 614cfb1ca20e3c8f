"""From a framework's own files to a checkpoint."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from polyopt.checkpoint import file
from polyopt.checkpoint.contents import Checkpoint, Layer, Role, SavedGroup, TensorInfo
from polyopt.checkpoint.matching import LINEAR
from polyopt.dialects.catalogue import find_class, mishandled
from polyopt.dialects.codec import ParameterState
from polyopt.dialects.entries import Count, Power
from polyopt.errors import CheckpointError, listing
from polyopt.migration import from_mindspore, from_paddle, from_torch
from polyopt.migration.gathering import Parts, different_steps, gather
from polyopt.migration.hints import STATABLE_LAYERS, Findings, Hints, Setting, check_apply, reading
from polyopt.migration.hugging_face import Describe, describing
from polyopt.migration.outline import Group, Member, Outline, hollow, layout_of
from polyopt.migration.placement import Earlier
from polyopt.migration.weights import Weight, frozen_names, read_weights, state_layers
from polyopt.rule import to_record

StrPath = str | os.PathLike[str]


@dataclass
class Origin:
    """How a checkpoint was read, for the report and for `verify`."""

    paths: list[Path]
    hints: Hints
    findings: Findings
    weights: dict[str, Weight] = field(default_factory=dict)
    transposed: set[str] = field(default_factory=set)  # the names of those that were turned
    outline: Outline | None = None
    earlier: Earlier = field(default_factory=Earlier)


@dataclass(repr=False)
class Loaded(Checkpoint):
    """A checkpoint that knows its files."""

    origin: Origin | None = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"origin": None}


def _our_report(parts: Parts) -> Any:
    report = parts.report
    ours = isinstance(report, dict) and report.get("polyopt_report") == 1
    return report if ours and report["target"]["framework"] == parts.framework else None


def model_of(
    parts: Parts, stated: Mapping[str, str], option: str, describe: Describe = list
) -> list[Weight]:
    """Return the model's tensors, with all that the files and the user tell of them."""
    if not parts.weights:
        raise CheckpointError(
            f"{listing(map(str, parts.files))} holds no weights. Pass the model's file too."
        )
    weights = read_weights(parts.framework, parts.weights, parts.generated)
    by_key = {key: each for each in weights for key in each.keys}
    for row in (_our_report(parts) or {}).get("tensors", ()):
        tied = [
            by_key[key] for key in (row["destination"], *row.get("aliases", ())) if key in by_key
        ]
        for copy in tied[1:]:  # MindSpore's files cannot share an array.
            if copy is not tied[0] and np.array_equal(copy.array, tied[0].array):
                tied[0].keys, tied[0].names = tied[0].keys + copy.keys, tied[0].names + copy.names
                weights.remove(copy)
        if row["destination"] in by_key and row["layer"] in STATABLE_LAYERS:
            weight = by_key[row["destination"]]
            weight.layer, weight.evidence = row["layer"], "report.json"
    described = describe() if parts.framework == "torch" else []
    if described and all(by_key.keys() & names for names, _ in described):
        ordered: dict[Weight, None] = {}
        for names, layer in described:
            present = [by_key[name] for name in names if name in by_key]
            ordered |= dict.fromkeys(present)
            if len(set(present)) == 1:
                present[0].keys, present[0].names = list(names), list(names)
            if layer != "unstated":
                present[0].layer, present[0].evidence = layer, "config.json"
        weights, parts.ordered = list(ordered | dict.fromkeys(weights)), True
    state_layers(weights, stated, option)
    return weights


def _read_optimizer(
    parts: Parts, weights: Sequence[Weight], hints: Hints, findings: Findings
) -> Outline:
    report, step = _our_report(parts), hints.get("step", parts.counted)
    if report and step is None:
        step = report["target"]["step"]
    if parts.framework == "torch":
        guess = parts.position if step is None else step
        return from_torch.read_optimizer(
            parts.optimizer, weights, parts.ordered, parts.position, guess, hints, findings
        )
    reader = from_paddle if parts.framework == "paddle" else from_mindspore
    outline: Outline = reader.read_optimizer(
        parts.optimizer, weights, report, step, hints, findings
    )
    if report and "optimizer" not in hints and parts.framework == "mindspore":
        then = report["target"]["schedule_position"]
        outline.position = None if then is None else then + max(outline.steps) - step
    return outline


def _check(outline: Outline, weights: Sequence[Weight], hints: Hints, findings: Findings) -> None:
    if not outline.members:
        raise CheckpointError(
            "The optimizer's state belongs to none of the weights. Pass the files of one run."
        )
    step, entries = (
        max(outline.steps),
        [x for g in outline.groups if g.dialect for x in g.dialect.entries],
    )
    if hints.get("step", step) != step:
        raise CheckpointError(
            f"--step is {hints['step']}, but the state shows {step} steps. Leave it out."
        )
    if outline.native is None or any(isinstance(each, Count) for each in entries):
        findings.settings.append(Setting("step", step, "read"))
    elif any(isinstance(each, Power) for each in entries):
        findings.settings.append(Setting("step", step, "derived"))
    else:
        findings.settings.append(
            Setting("step", step, "supplied" if "step" in hints else "assumed")
        )
    frozen = frozen_names(weights, hints)
    if held := [each.key for each in outline.members if each.weight.names[0] in frozen]:
        raise CheckpointError(
            f"--frozen matches {listing(held)}, which the optimizer holds. Narrow the pattern."
        )
    if native := outline.native:
        for name in mishandled(native.dialect, [group.rule for group in outline.groups]):
            findings.notes.append(
                f"{native} mishandles this value of {name} on CPU. The result does what was asked "
                "for, so it may take another course than a run on CPU did."
            )
    if outline.position is not None:
        findings.settings.append(Setting("schedule position", outline.position, "read"))
    for member in outline.members:
        master, weight = member.state and member.state.master, member.weight.array
        if master is None or not isinstance(master, np.ndarray):
            continue
        if master.shape != weight.shape or master.dtype != np.float32:
            raise CheckpointError(
                f"The master weights of {member.key!r} must be float32 of shape {weight.shape}, "
                f"but are {master.dtype} of shape {master.shape}. Pass the files of one run."
            )
        # Some kernels truncate where others round, so a last digit may differ.
        close = np.isclose(
            master, weight.astype(np.float32), rtol=2**-7, atol=2**-24, equal_nan=True
        )
        if not (close.all() or hints.get("mixed_steps")):
            raise different_steps(f"{member.key!r} is not its master copy, rounded")


def _neutral_state(
    framework: str, group: Group, member: Member, turn: Callable[[Any], Any]
) -> ParameterState:
    state, spec = member.state, member.weight.spec
    assert state is not None
    specs = layout_of(framework, group, spec, member.transposed).state.arrays
    arrays = {
        key: turn(x) if specs[key].shape == spec.shape else x for key, x in state.arrays.items()
    }
    return replace(
        state, arrays=arrays, master=None if state.master is None else turn(state.master)
    )


def _assemble(framework: str, weights: Sequence[Weight], origin: Origin) -> Loaded:
    outline = origin.outline
    groups = outline.groups if outline else []
    places = {member.weight: (group, member) for group in groups for member in group.members}
    # Beside layers that store (in, out), a matrix cannot be taken for the framework's usual one.
    irregular = framework == "paddle" or any(each.layer == "in-out" for each in weights)
    checkpoint = Loaded(
        framework,
        {},
        {},
        [],
        {},
        outline.position if outline else None,
        bool(outline and outline.evaluating),
        origin,
    )
    for weight in weights:
        name, layer, (group, member) = (
            weight.names[0],
            weight.layer,
            places.get(weight, (None, None)),
        )
        stored_in_out = framework == "paddle" and layer in LINEAR and weight.array.ndim == 2
        turned = member.transposed if member else stored_in_out
        if stored_in_out or turned:
            layer = "linear" if turned else "in-out"
        turn: Callable[[Any], Any] = (lambda array: array.T) if turned else (lambda array: array)
        role: Role = (
            "parameter"
            if member or (weight.may_train and not outline)
            else "frozen"
            if weight.may_train
            else "buffer"
        )
        unsure: Layer = "unknown" if irregular else "unstated"
        checkpoint.weights[name] = turn(weight.array)
        checkpoint.tensors[name] = TensorInfo(
            role, unsure if layer == "unstated" else layer, tuple(weight.names[1:])
        )
        origin.weights[name] = weight
        origin.transposed |= {name} if turned else set()
        if group and member and member.state and member.state.step:
            checkpoint.state[name] = _neutral_state(framework, group, member, turn)
    checkpoint.groups = [
        SavedGroup(
            tuple(x.weight.names[0] for x in group.members),
            to_record(group.rule),
            group.base_lr,
            group.lazy,
            group.treatment,
            None,
        )
        for group in groups
    ]
    frozen = [name for name, info in checkpoint.tensors.items() if info.role == "frozen"]
    if frozen:
        origin.findings.assumed.append(
            f"The optimizer does not hold {listing(frozen)}: frozen, unused or buffers."
        )
    return checkpoint


def open_run(paths: Sequence[StrPath], hints: Hints) -> Loaded:
    """Like `load`, but large arrays stay in their files, which must not change meanwhile."""
    if unknown := hints.keys() - Hints.__annotations__.keys():
        raise TypeError(
            f"Unknown argument {listing(sorted(unknown))}. Expected "
            f"{listing(Hints.__annotations__, 20)}."
        )
    hints = hints | {"rules": tuple(hints.get("rules", ()))}
    origin = Origin([Path(each).absolute() for each in paths], hints, Findings())
    if len(paths) == 1 and (own := file.find(origin.paths[0])):
        if idle := hints.keys() - {"rules"}:
            raise CheckpointError(
                f"A polyopt checkpoint says all that {listing(sorted(idle))} could. Leave that out."
            )
        return Loaded(**vars(file.read(own)), origin=origin)
    stated_order = {"order", "names"} & hints.keys()
    with reading(paths), describing([] if stated_order else origin.paths) as describe:
        return _open_native(origin, describe)


def _earlier(report: Any, weights: Sequence[Weight]) -> Earlier:
    rows = report["tensors"]
    in_out = {row["destination"] for row in rows if row.get("source_layer") == "in-out"}
    return Earlier(
        report["source"]["framework"],
        {name for row in rows for name in row["neutral_names"] if "_proj_" in name},
        {each.names[0] for each in weights if each.keys[0] in in_out},
        re.fullmatch(r"torch\.\w+", report["source"]["optimizer"] or "") is not None,
    )


def _open_native(origin: Origin, describe: Describe) -> Loaded:
    hints, findings = origin.hints, origin.findings
    parts = gather(origin.paths, hints, findings)
    check_apply(hints, parts.framework)
    if isinstance(names := hints.get("names"), Mapping):
        parts.generated |= names
    weights = model_of(parts, hints.get("layer", {}), "--layer", describe)
    if any(each.evidence == "config.json" for each in weights):
        findings.assumed.append(
            "The model is the one that the installed transformers builds from config.json."
        )
    if report := _our_report(parts):
        origin.earlier = _earlier(report, weights)
    stated = str(find_class(hints["optimizer"])) if "optimizer" in hints else None
    if parts.optimizer is None and parts.framework == "paddle" and stated == "paddle.SGD":
        parts.optimizer = {}
        findings.assumed.append("The run had no schedule: Paddle's SGD then saves no file.")
    if hints.get("drop_optimizer"):
        findings.dropped.append("The optimizer, as asked.")
    elif parts.optimizer is None:
        raise CheckpointError(
            f"{listing(map(str, parts.files))} holds no optimizer state. Pass the optimizer's file "
            "too, or --drop-optimizer to go without."
        )
    else:
        origin.outline = _read_optimizer(parts, weights, hints, findings)
        _check(origin.outline, weights, hints, findings)
    return _assemble(parts.framework, weights, origin)


def load(path: StrPath, *more: StrPath, **hints: Unpack[Hints]) -> Checkpoint:
    """Read a run into memory, from polyopt's file or from a framework's own files or folder.

    Nothing in the files is run or imported. The keywords tell what a framework's files leave open;
    each is the option of `polyopt convert` with the same name, and errors ask for it by that name.
    """
    checkpoint = open_run([path, *more], hints)
    checkpoint.weights = {name: np.array(each) for name, each in checkpoint.weights.items()}
    for state in checkpoint.state.values():
        state.arrays = {key: np.array(each) for key, each in state.arrays.items()}
        state.master = None if state.master is None else np.array(state.master)
    origin = checkpoint.origin  # It must let go of the files too.
    assert origin is not None
    origin.outline = origin.outline and replace(origin.outline, groups=[], tree={})
    for weight in origin.weights.values():
        weight.array = hollow(weight.spec)
    return checkpoint
