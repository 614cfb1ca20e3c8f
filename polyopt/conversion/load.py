"""From a framework's own files to a checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from typing_extensions import Unpack

from polyopt.checkpoint import file
from polyopt.checkpoint.checkpoint import Checkpoint, read_checkpoint
from polyopt.checkpoint.findings import Findings, Setting, SettingOrigin
from polyopt.checkpoint.fit import EarlierConversion
from polyopt.checkpoint.info import Layer
from polyopt.checkpoint.lazy_rows import stated_gradients
from polyopt.checkpoint.weights import (
    BATCH_COUNTER,
    STATABLE_LAYERS,
    STATISTICS,
    Weight,
    read_weights,
    state_layers,
)
from polyopt.conversion.assembly import Provenance, assemble, detach, source_of
from polyopt.conversion.report import inherit
from polyopt.conversion.training import RESTATABLE, add_training_settings, restated
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred
from polyopt.formats.blocks import same_values
from polyopt.formats.refusals import needing_memory
from polyopt.frameworks.catalogue import CLASSES, USUAL
from polyopt.frameworks.files import read_report
from polyopt.frameworks.group_schedules import infer_units
from polyopt.frameworks.interface import Framework
from polyopt.frameworks.load_options import LoadOptions, ReadContext, StrPath, prepared, reading
from polyopt.frameworks.raw import RunContents, different_steps
from polyopt.frameworks.report_file import REPORT, Report
from polyopt.frameworks.run import OptimizerState, StoredParam
from polyopt.model.dialect import mishandled
from polyopt.model.entries import Count, Power
from polyopt.trainers.catalogue import READERS
from polyopt.trainers.inputs import Inputs, RawRun


def read_files(paths: Sequence[Path], options: LoadOptions, usual: Framework = USUAL) -> RawRun:
    """Read the files, and folders of them. They are `usual`'s if their format does not tell."""
    inputs = Inputs(paths, options, usual)
    return next(filter(None, (read(inputs) for read in READERS)), None) or inputs.saved()


def model_of(saved: RawRun, option: str = "--layer") -> list[Weight]:
    """Return the model's tensors, with all that the files and the user tell of them."""
    (_, contents, context), naming = saved, saved.framework.naming
    rows = context.report["tensors"] if context.report else []
    if absent := sorted({row["destination"] for row in rows} - contents.weights.keys()):
        raise CheckpointError(
            f"{REPORT} lists {listing(absent)}, which the files lack. One of them is cut short, or "
            "another run's: convert again, or name the files without the report."
        )
    keys = [(row["destination"], *row.get("aliases", ())) for row in rows]
    known = dict(contents.names)
    for row_keys, row in zip(keys, rows, strict=True):
        known |= zip(row_keys, row.get("names", ()), strict=False)
    if isinstance(names := context.options.get("names"), Mapping):
        contents.generated |= names
    for first, *others in keys:  # Some formats cannot share an array.
        tied = [
            key
            for key in others
            if same_values(
                contents.weights.get(key, contents.weights[first]), contents.weights[first]
            )
        ]
        contents.weights |= dict.fromkeys(tied, contents.weights[first])
    weights = read_weights(naming, contents.weights, contents.generated, known)
    by_key = {key: each for each in weights for key in each.keys}
    for key, weight in by_key.items():
        weight.fusion = weight.fusion or contents.fusions.get(key)
        weight.average = contents.average.get(key, weight.average)
        if key in contents.layers and key == weight.keys[0]:
            weight.set_layer(naming, contents.layers[key], "the trainer's model")
    for row in rows:
        weight = by_key[row["destination"]]
        weight.fusion, weight.sparse = row.get("fusion") or weight.fusion, row.get("sparse")
        if row["layer"] in STATABLE_LAYERS:
            weight.set_layer(naming, cast(Layer, row["layer"]), REPORT)
    state_layers(naming, weights, context.options.get("layer", {}), option)
    return weights


def _without_loose(
    weights: list[Weight], optimizer: OptimizerState | None, saved: RawRun
) -> list[Weight]:
    """Drop tensors that were saved beside the weights, unless trained or named by --frozen."""
    held = {each.param for each in optimizer.param_states} if optimizer else set()
    frozen = saved.context.frozen(weights)
    loose = {
        each
        for each in weights
        if each.keys[0] in saved.contents.loose
        and not (each in held or each.names[0] in (*frozen, *STATISTICS, BATCH_COUNTER))
        and (optimizer or each.array.size == 1 or each.array.dtype == np.uint8)
    }
    if loose:
        saved.context.findings.dropped.append(
            f"Tensors saved beside the weights: {listing(sorted(x.keys[0] for x in loose))}. If "
            "one is part of the model, name it with --frozen."
        )
    return [each for each in weights if each not in loose]


def _check_trainer_step(contents: RunContents, taken: int) -> None:
    """Raise unless the optimizer has taken the trainer's steps, less any that a scaler skipped."""
    total, skips = (
        contents.training.step,
        contents.scaler or contents.training.precision == "float16",
    )
    # float32 stops counting at 2^24.
    if total is not None and (total < taken or (taken < min(total, 2**24) and not skips)):
        raise different_steps(f"the Trainer is at step {total} and the optimizer at {taken}")


def _note_step(optimizer: OptimizerState, contents: RunContents, context: ReadContext) -> None:
    """Check the step count against what else tells it, and say how it was found."""
    options, step = context.options, max(optimizer.steps)
    if options.get("step", step) != step:
        raise CheckpointError(
            f"--step is {options['step']}, but the state shows {step} steps. Leave it out."
        )
    dialects = [group.dialect for group in optimizer.groups]
    entries = [entry for dialect in dialects if dialect for entry in dialect.entries]
    how: SettingOrigin
    if None in dialects or any(isinstance(each, Count) for each in entries):
        how = "read"
    elif any(isinstance(each, Power) for each in entries):
        how = "derived"
    else:
        how = "supplied" if "step" in options else "assumed"
    if (
        contents.trainer.strict_step
        and how in ("read", "derived")
        and not options.get("mixed_steps")
    ):
        _check_trainer_step(contents, step)
    context.findings.settings.append(
        Setting("step", step, how if optimizer.optimizers[0].native else "read")
    )


def _check_master(param_state: StoredParam, compares: bool) -> None:
    master, weight = param_state.master, param_state.param.array
    if not isinstance(master, np.ndarray | Deferred):
        return
    if master.shape != weight.shape or master.dtype != np.float32:
        raise CheckpointError(
            f"The master weights of {param_state.name!r} must be float32 of shape {weight.shape}, "
            f"but are {master.dtype} of shape {master.shape}. Pass the files of one run."
        )
    if not compares:
        return
    # Some kernels truncate where others round, so a last digit may differ.
    upcast = np.asarray(weight, np.float32)
    close = np.isclose(np.asarray(master), upcast, rtol=2**-7, atol=2**-24, equal_nan=True)
    if not close.all():
        raise different_steps(f"{param_state.name!r} is not its master copy, rounded")


def _check(
    optimizer: OptimizerState,
    weights: Sequence[Weight],
    contents: RunContents,
    context: ReadContext,
) -> None:
    findings = context.findings
    if not optimizer.param_states:
        raise CheckpointError(
            "The optimizer's state belongs to none of the weights. Pass the files of one run."
        )
    _note_step(optimizer, contents, context)
    frozen = context.frozen(weights)
    if held := [each.name for each in optimizer.param_states if each.param.names[0] in frozen]:
        raise CheckpointError(
            f"--frozen matches {listing(held)}, which the optimizer holds. Narrow the pattern."
        )
    for each in optimizer.optimizers:
        for name in mishandled(each.native.dialect, each.rules) if each.native else ():
            findings.notes.append(
                f"{each.native} mishandles this value of {name} on CPU. The result does what was "
                "asked for, so it may take another course than a run on CPU did."
            )
    if optimizer.position is not None:
        findings.settings.append(Setting("schedule position", optimizer.position, "read"))
    compares = not (contents.masters_agree or context.options.get("mixed_steps"))
    for param_state in optimizer.param_states:
        _check_master(param_state, compares)


def _earlier(report: Report, weights: Sequence[Weight]) -> EarlierConversion:
    rows = report["tensors"]
    in_out = {row["destination"] for row in rows if row.get("source_layer") == "in-out"}
    native = CLASSES.get(report["source"]["optimizer"] or "")
    return EarlierConversion(
        report["source"]["framework"],
        {name for row in rows for name in row["neutral_names"] if "_proj_" in name},
        {each.names[0] for each in weights if each.keys[0] in in_out}
        | {name for row in rows if row["destination"] in in_out for name in row["neutral_names"]},
        native is not None and native.dialect.half_state == "weight",
        report.get("changes", ()),
    )


def _read_optimizer(saved: RawRun, weights: Sequence[Weight], label: str) -> OptimizerState | None:
    framework, contents, context = saved
    if context.options.get("drop_optimizer"):
        context.findings.dropped.append("The optimizer, as asked.")
        return None
    if contents.optimizer is None and context.stated and not context.stated.dialect.entries:
        contents.optimizers = [{}]
        context.findings.assumed.append(
            f"The run had no schedule: {context.stated} then saves no file."
        )
    if contents.optimizer is None:
        raise CheckpointError(
            f"{label} holds no optimizer state. Pass the optimizer's file too, or --drop-optimizer "
            "to go without."
        )
    optimizer = (contents.trainer.describe or framework.describe)(contents, weights, context)
    reported = context.report and context.report["target"]["step"]
    guesses = context.options.get("step"), contents.training.step, reported, optimizer.position
    step = next((each for each in guesses if each is not None), None)
    for tree, each in zip(contents.optimizers, optimizer.optimizers, strict=True):
        framework.read_state(tree, each, step, context)
        optimizer.evaluating |= each.evaluating
    if optimizer.param_states:
        add_training_settings(optimizer, contents, context)
    _check(optimizer, weights, contents, context)
    return optimizer


def _open_own_file(path: Path, file: Path, options: LoadOptions) -> Checkpoint:
    """`path` is what the user named: the file, or its folder."""
    if idle := options.keys() - {"rules", "sparse_gradients", *RESTATABLE}:
        raise CheckpointError(
            f"A polyopt checkpoint says all that {listing(sorted(idle))} could. Leave that out."
        )
    findings = Findings()
    if (path / REPORT).exists() and (report := read_report(path / REPORT)):
        inherit(findings, report)
    checkpoint = read_checkpoint(file)
    checkpoint.provenance = Provenance([path], options, findings)
    infer_units(checkpoint)
    return restated(checkpoint, options)


def _open_native_files(paths: list[Path], options: LoadOptions, label: str) -> Checkpoint:
    saved = read_files(paths, options)
    framework, contents, context = saved
    if not contents.weights:
        raise CheckpointError(f"{label} holds no weights. Pass the model's file too.")
    weights = model_of(saved)
    try:
        optimizer = _read_optimizer(saved, weights, label)
    except CheckpointError as refusal:
        raise CheckpointError(f"{refusal} {context.remark}".strip()) from None
    provenance = Provenance(paths, options, context.findings, optimizer)
    if context.report:
        provenance.earlier = _earlier(context.report, weights)
        inherit(provenance.findings, context.report)
    weights = _without_loose(weights, optimizer, saved)
    checkpoint = assemble(
        framework.naming, weights, provenance, scaler=contents.scaler, training=contents.training
    )
    checkpoint.config, checkpoint.lora = contents.config, contents.lora
    return checkpoint


def open_run(paths: Sequence[StrPath], given: Mapping[str, Any]) -> Checkpoint:
    """Like `load`, but large arrays stay in their files, which must not change meanwhile."""
    options, files = prepared(given), [Path(each).absolute() for each in paths]
    if len(files) == 1 and (own := file.find(files[0])):
        checkpoint = _open_own_file(files[0], own, options)
    else:
        with reading(paths):
            checkpoint = _open_native_files(files, options, listing(map(str, paths)))
    if "sparse_gradients" in options:
        patterns, keys = options["sparse_gradients"], source_of(checkpoint).keys
        checkpoint.sparse_gradients = stated_gradients(checkpoint, patterns, keys)
    return checkpoint


def load(path: StrPath, *more: StrPath, **options: Unpack[LoadOptions]) -> Checkpoint:
    """Read a run into memory, from polyopt's file or from a framework's own files or folder.

    Nothing in the files is run or imported, and no framework is needed. The keywords state what a
    framework's files leave open, and a refusal names the one that is needed. Each is the option of
    `polyopt convert` with the same name, and one that has no meaning for the files is refused. A
    pattern names tensors or layers, with `*` for any text and commas between alternatives.

    Args:
        path: A file, or a folder of them, such as a trainer's checkpoint.
        *more: Other files of the same run, such as the optimizer's and the scheduler's.

    Keyword Args:
        optimizer: The class that wrote the state, as in "paddle.AdamW". Its defaults apply to
            whatever `set` leaves out. Paddle's and MindSpore's files do not tell it, and those from
            before torch 2.6 do not tell Adam from AdamW.
        set: The class's arguments under its own names, as in `{"learning_rate": 3e-4}`. Under a
            schedule, that is the base learning rate, and the file gives the present one.
        group: For Paddle and MindSpore, maps patterns to the arguments of those parameters, as in
            `{"*.bias,*norm*": {"weight_decay": 0}}`. The first match counts. Here `lr` is the
            group's present learning rate, and Paddle's `learning_rate` is a multiplier.
        step: The number of steps taken, where the state does not show it.
        schedule: The schedule's function, where the files hold only its position. It is a value of
            `polyopt.schedules`, or its text, as in "Cosine(length=900)".
        steps_per_epoch: The length of an epoch if the schedule counts epochs, or 1 if it counts
            steps.
        layer: Maps patterns to the kind of layer, where that decides a tensor's orientation or
            name. The kinds are "linear", "in-out" (GPT-2's Conv1D), "embedding", "norm",
            "instance-norm", "conv1d", "bilinear", "prelu" and "plain".
        names: For torch, the names of the optimizer's parameters by index. For Paddle, a dictionary
            from the model's keys to the generated names. It may also be a file with one name on
            each line, or with JSON or a Python list, in UTF-8 or UTF-16.
        order: For torch, the names as `named_parameters()` lists them, or a file of those.
        members: For torch, maps the index of a saved group to the pattern of its parameters.
        frozen: The pattern of the tensors that the optimizer does not hold.
        sparse_gradients: Under a lazy optimizer, the pattern of the parameters that had sparse
            gradients, or "none". A move to another framework needs it if the files do not say.
        ignore: Patterns of unknown keys, in a group or in the state, that do not change the update.
        model_key: Which of several models in a file to take, as in "ema" or "nets.generator".
        optimizer_key: Which of several optimizers in a file to take.
        drop_optimizer: Whether to read the weights alone.
        mixed_steps: Whether to accept weights and state from different steps.
        rules: The classes of your own rules that the run used.

    Returns:
        The run, in arrays of its own. The files may change afterwards.

    Raises:
        CheckpointError: A file is damaged, the files do not fit together, or a keyword is needed or
            has a wrong value.
        MemoryError: The run does not fit into memory.
        TypeError: A keyword is unknown.

    Examples:
        >>> import polyopt, torch
        >>> model = torch.nn.Linear(3, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(3)).sum().backward()
        >>> optimizer.step()
        >>> torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run.pt")
        >>> polyopt.load("run.pt", optimizer="torch.AdamW")
        <Checkpoint from 'torch': 2 tensors, ['AdamW'], step 1>
    """
    with needing_memory(f"loading {str(path)!r}"):
        return detach(open_run([path, *more], options), np.array)
