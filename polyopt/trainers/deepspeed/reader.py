"""Read a DeepSpeed checkpoint as the weights and the state dict that one process would save."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyopt.checkpoint.info import Training
from polyopt.compiler.traits import traits
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Joined, as_type
from polyopt.formats.refusals import blaming
from polyopt.formats.schema import Count, validated
from polyopt.frameworks.files import read_dict
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY
from polyopt.frameworks.raw import RunContents, different_steps, tensors_of
from polyopt.frameworks.torch import FRAMEWORK
from polyopt.frameworks.torch.state_dict import MASTER, plain_value, saved_parts
from polyopt.model.arrays import Spec, dtype_name, is_half
from polyopt.trainers import lightning
from polyopt.trainers.deepspeed import muon, settings
from polyopt.trainers.deepspeed.folder import RESAVE, TITLE, Folder, find_tag, mismatch
from polyopt.trainers.deepspeed.own_state import join_pieces, metadata_by_parameter
from polyopt.trainers.deepspeed.partitions import WholeState, frozen_weights, read_partitions
from polyopt.trainers.deepspeed.schedulers import POSITION, read_schedules, without_leftovers
from polyopt.trainers.deepspeed.universal import read_universal
from polyopt.trainers.inputs import Inputs, RawRun, unknown_layout
from polyopt.trainers.settings import Settings

NAME = "deepspeed"
_SCHEDULER_FILES = ("scheduler.pt", "scheduler.bin")  # the Trainer's, and Accelerate's
_SAMPLE = 4096  # elements of each piece
_WEIGHTS_ALONE = "Pass --drop-optimizer to move the weights"
# What an engine saves beside the entries of `ModelFile`.
_BOOKKEEPING = {"global_samples", "sparse_tensor_module_names", "data_sampler"}
_BOOKKEEPING |= {"random_ltd", "universal_checkpoint_info", "checkpoint_parallel_dimensions"}


def _agrees(master: Any, weight: Any) -> bool:
    """Stages 1 and 2 save the weights whole too, which shows a file of another step or rank."""
    start, flat = 0, weight.reshape(-1)
    # Some kernels truncate where others round, so a last digit may differ.
    slack = 2**-7 if weight.dtype != master.dtype else 0
    for part in master.parts if isinstance(master, Joined) else [np.asarray(master).reshape(-1)]:
        sample = part[:_SAMPLE].astype(np.float64)
        own = flat[start : start + len(sample)].astype(np.float64)
        if not np.allclose(sample, own, slack, slack * 2**-17, equal_nan=True):
            return False
        start += len(part)
    return True


def _disagreement(folder: Folder, name: str) -> CheckpointError:
    if not folder.is_universal:
        return different_steps(f"{name!r} is not what the ranks' optimizer files hold of it")
    return CheckpointError(
        f"In {str(folder.path)!r}, {name!r} differs between the model file and its own folder. "
        "DeepSpeed's converter mixes up a run with round_robin_gradients. Name the ZeRO folder "
        "from which this one was made, or pass --mixed-steps to go on regardless."
    )


def _weights(folder: Folder, whole: WholeState | None, context: ReadContext) -> dict[str, Any]:
    """Return the model's state dict. DeepSpeed loads a trained weight from its master."""
    model = folder.model
    weights = tensors_of(model.module or {})
    if others := (model.module or {}).keys() - weights.keys():
        context.findings.dropped.append(f"The model's extra state {listing(sorted(others))}.")
    if folder.is_stage_3:
        weights |= frozen_weights(folder)
    for name, master in whole.masters.items() if whole else ():
        saved = weights.get(name)
        shapes = (
            [master.shape, (0,)] if folder.is_stage_3 or folder.is_universal else [master.shape]
        )
        if saved is None or saved.shape not in shapes:
            raise mismatch(folder.model_path, f"it has no {name!r} of shape {master.shape}")
        if folder.is_stage_3 or saved.shape != master.shape or context.options.get("mixed_steps"):
            weights[name] = as_type(master, dtype_name(saved.dtype))
        elif not _agrees(master, saved):
            raise _disagreement(folder, name)
    for alias, name in (model.shared_params or {}).items():
        if alias in weights and name in weights and weights[name].size:
            weights[alias] = weights[name]
    if folder.is_stage_3 and model.frozen_param_shapes is None:
        context.findings.notes.append("DeepSpeed was told to leave any frozen parameters out.")
    known = {*(model.buffer_names or ()), *(whole.masters if whole else ())}
    lost = [key for key, x in weights.items() if x.shape == (0,) and key not in known]
    if folder.is_stage_3 and lost:
        context.findings.dropped.append(
            f"{listing(lost)}, which stage 3 did not save: it was neither frozen nor optimized."
        )
        return {key: x for key, x in weights.items() if key not in lost}
    return weights


def _state_dict(folder: Folder, whole: WholeState) -> dict[str, Any]:
    """Return the optimizer's state dict, keyed by name."""
    shapes, groups = folder.model.param_shapes or [], list[dict[str, Any]]()
    for saved in whole.groups:
        partitions = [shapes[number] for number in saved["params"]]
        group = saved | {"params": [name for each in partitions for name in each]}
        if KEY in saved:
            first = sum(len(each["params"]) for each in groups)
            group[KEY] = metadata_by_parameter(saved[KEY], list(map(len, partitions)), first)
        groups.append(group)
    return {"state": whole.entries, "param_groups": groups}


def _refuse_flat_updates(tree: Any, contents: RunContents, context: ReadContext) -> None:
    """A class that is not ours took each rank's partition for one tensor."""
    if all(KEY in group for group in tree["param_groups"]):
        return
    known, matrix = context.stated or contents.trainer.native, Spec((2, 2), "float32")
    for native in [known] if known else FRAMEWORK.candidates(tree):
        rule = native.dialect.rule(**native.dialect.fixed)
        # A class that takes no vectors can only have been our drop-in.
        takes_vectors = not native.dialect.obstacle(rule, Spec((4,), "float32"))
        if takes_vectors and not traits(rule, matrix).elementwise:
            raise CheckpointError(
                f"{native} needs whole tensors, but ZeRO gave it each rank's flat partition. No "
                f"optimizer goes on with that update elsewhere. {_WEIGHTS_ALONE}."
            )


def _check_step(folder: Folder, tree: Any) -> None:
    taken = folder.model.global_steps - folder.model.skipped_steps
    counts = [plain_value(x["step"]) for x in saved_parts(tree)[1].values() if "step" in x]
    most = max((each for each in counts if isinstance(each, int | float)), default=taken)
    if most != taken and most < 2**24:  # float32 stops counting there.
        raise different_steps(f"the engine has taken {taken} steps and the optimizer {most:g}")


def _add_schedule(saved: RawRun, folder: Folder, config: Settings, inputs: Inputs) -> None:
    """The engine saves the scheduler that it steps. A trainer may step one itself."""
    _, contents, context = saved
    own = validated(dict[str, Any] | None, folder.model.lr_scheduler, "lr_scheduler")
    if own and own.keys() == {POSITION}:
        position = validated(Count, validated(int, own[POSITION], POSITION) + 1, POSITION)
        found = read_schedules(config, contents.optimizer["param_groups"], position, context)
        contents.trainer.position, contents.trainer.schedule = position, found.get
    elif files := [inputs.named[name] for name in _SCHEDULER_FILES if name in inputs.named]:
        contents.schedulers = [read_dict(files[0])]
    else:
        listed = validated(
            list[dict[str, Any]], folder.tree.get("lr_schedulers", []), "lr_schedulers"
        )
        contents.schedulers = [own] if own else listed
    contents.schedulers = list(map(without_leftovers, contents.schedulers))


def _add_optimizer(saved: RawRun, folder: Folder, whole: WholeState | None, inputs: Inputs) -> None:
    _, contents, context = saved
    config, model = settings.read_config(folder, inputs), folder.model
    settings.refuse_other_engines(config)
    if whole:
        tree = _state_dict(folder, whole)
    elif isinstance(model.optimizer, Mapping) and "param_groups" in model.optimizer:
        groups, entries = saved_parts(model.optimizer)
        tree = {"state": entries, "param_groups": groups}
    elif model.optimizer is None:
        return
    else:
        raise unknown_layout(TITLE, "the run had master weights without ZeRO", _WEIGHTS_ALONE)
    contents.optimizers = [tree]
    contents.trainer.native = settings.own_class(
        tree["param_groups"], tree["state"], config, context
    )
    if by_muon := contents.trainer.native == muon.MUON:
        muon.complete(saved, folder, config, inputs)
    if whole:
        if whole.pieces:
            join_pieces(tree, whole.pieces, contents.weights, context)
        elif not by_muon:
            _refuse_flat_updates(tree, contents, context)
        for name, master in whole.masters.items():
            if master.dtype != contents.weights[name].dtype:
                whole.entries[name][MASTER] = master
    if not context.options.get("mixed_steps"):
        _check_step(folder, tree)
    wrapper = whole.wrapper if whole else {}
    contents.trainer.max_grad_norm = settings.max_grad_norm(folder, wrapper, config, context)
    if by_muon and whole and (limit := contents.trainer.max_grad_norm):
        contents.trainer.max_grad_norm = None
        context.findings.omit("clipping", f"The clipping at {limit:g}.", muon.CLIPS_UPDATES)
    contents.scaler = settings.loss_scaler(wrapper, context)
    _add_schedule(saved, folder, config, inputs)
    types = {dtype_name(contents.weights[name].dtype) for name in (whole.masters if whole else ())}
    batch_size, accumulation = settings.batches(config, model.dp_world_size)
    precision: Any = min(filter(is_half, types), default=None)
    contents.training = Training(
        NAME,
        model.global_steps,
        batch_size=batch_size,
        accumulation=accumulation,
        precision=precision,
    )
    if model.dp_world_size > 1:
        context.findings.notes.append(
            f"The run had {model.dp_world_size} ranks. On another number, change the batch size of "
            "each or the accumulation, so that a step sees as many examples."
        )


def read(inputs: Inputs) -> RawRun | None:
    """Return what the engine itself saved. A trainer's reader adds its own files to that."""
    if (path := find_tag(inputs)) is None:
        return None
    folder, context = Folder(path), inputs.context(FRAMEWORK)
    wanted = not inputs.options.get("drop_optimizer")
    whole = None
    if folder.model.param_shapes and folder.is_universal:
        whole = read_universal(folder)
    elif folder.model.param_shapes and (wanted or folder.is_stage_3):
        whole = read_partitions(folder, with_state=wanted)
    elif folder.is_stage_3:
        raise unknown_layout(TITLE, "stage 3 saved no trained weights without an optimizer", RESAVE)
    contents = RunContents(_weights(folder, whole, context), masters_agree=True)
    saved = RawRun(FRAMEWORK, contents, context)
    with blaming(folder.model_path):
        if wanted:
            _add_optimizer(saved, folder, whole, inputs)
        if lightning.VERSION in folder.tree:
            lightning.add_progress(saved, folder.tree)
        elif others := folder.tree.keys() - _BOOKKEEPING - set(folder.model.__struct_fields__):
            context.findings.dropped.append(
                f"The script's own entries {listing(sorted(others), 9)}."
            )
    return saved
