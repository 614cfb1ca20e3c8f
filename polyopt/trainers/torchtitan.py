"""torchtitan's distributed checkpoint: weights at the top, beside the state of its components.

Averaged weights are kept if there is one set, and the data loader's position is dropped. Moments in
bfloat16 and the balancing of experts cannot be carried.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from typing_extensions import NotRequired, TypedDict

from polyopt.errors import listing
from polyopt.formats.schema import Count, validated
from polyopt.frameworks.metadata import KEY
from polyopt.frameworks.raw import RunContents, averages, tensors_of
from polyopt.frameworks.search import is_scheduler
from polyopt.frameworks.torch.state_dict import saved_parts
from polyopt.trainers.inputs import Inputs, RawRun, unknown_layout
from polyopt.trainers.unsaved import omit_unsaved, take_stated_limit

NAME = "torchtitan"
_COMPONENTS = ("train_state", "lr_scheduler", "dataloader", "ema")
_AVERAGE = ".ema_params."


class _TrainState(TypedDict):
    step: Count


class _Scheduler(TypedDict):
    last_epoch: Count


class _File(TypedDict):
    """The entries that are read here."""

    train_state: _TrainState
    lr_scheduler: NotRequired[_Scheduler]
    ema: NotRequired[dict[str, Any]]


def _is_its_own(tree: Mapping[str, Any]) -> bool:
    match tree:
        case {"train_state": {"step": _}, "optimizer": dict() as optimizer}:
            return any(str(key).startswith("param_groups.") for key in optimizer)
    return False


def _entries(tree: Mapping[str, Any]) -> _File:
    step = tree["train_state"].get("step")
    if isinstance(step, np.ndarray) and step.size == 1:  # Earlier releases saved a tensor.
        step = step.item()
    entries: _File = validated(_File, {**tree, "train_state": {"step": step}})
    return entries


def _take_average(contents: RunContents, ema: Mapping[str, Any]) -> bool:
    """Take the averaged weights if there is one set. Its keys are `state.NAME.ema_params.KIND`."""
    parts = {key: key.removeprefix("state.").rpartition(_AVERAGE) for key in ema}
    if len({kind for *_, kind in parts.values()}) == 1:
        by_name = {parts[key][0]: x for key, x in ema.items()}
        contents.average = averages(by_name, contents.weights)
    return bool(contents.average)


def _check_update(saved: RawRun) -> None:
    """Name what torchtitan does in a step beyond the optimizer that the state dict shows."""
    weights, findings = saved.contents.weights, saved.context.findings
    groups, entries = saved_parts(saved.contents.optimizer)
    if any("ns_steps" in group and KEY not in group for group in groups):
        raise unknown_layout(
            NAME,
            "its DistMuon may orthogonalize parts of a matrix, and the files do not say which",
            "Pass --drop-optimizer to move the weights",
        )
    narrow = [
        name
        for name, entry in entries.items()
        if name in weights
        and "exp_avg" in tensors_of(entry)
        and entry["exp_avg"].dtype.itemsize < weights[name].dtype.itemsize
    ]
    if narrow and not any(KEY in group for group in groups):
        what = f"The rounding to bfloat16 of the moments of {listing(narrow, 3)}."
        findings.omit("trainer_settings", what, "state_dtype='bfloat16' keeps them as small.")
    if biases := [key for key in weights if key.rpartition(".")[2].startswith("expert_bias")]:
        what = f"The balancing of experts, which changes {listing(biases, 3)} at every step."
        findings.omit("trainer_settings", what, "Set it again where the run goes on.")


def read(inputs: Inputs) -> RawRun | None:
    file, tree = inputs.only_tree()
    if not (inputs.contents[file].kind == "distributed" and _is_its_own(tree)):
        return None
    entries, limit = _entries(tree), take_stated_limit(inputs)
    own = {key: x for key, x in tree.items() if key not in _COMPONENTS}
    if is_scheduler(tree.get("lr_scheduler", {})):  # Earlier releases saved all of its state.
        own["lr_scheduler"] = tree["lr_scheduler"]
    saved = inputs.rearranged(own)
    contents, findings = saved.contents, saved.context.findings
    contents.loose = set()
    contents.training = replace(
        contents.training, trainer=NAME, step=entries["train_state"]["step"]
    )
    if "dataloader" in tree:
        findings.dropped.append("The data loader's position.")
    if "ema" in entries and not _take_average(contents, entries["ema"]):
        findings.dropped.append(
            "The averaged weights in 'ema', which are not one copy of the model."
        )
    if contents.optimizer is not None:
        _check_update(saved)
        contents.trainer.strict_step = True
        if "lr_scheduler" in entries:
            contents.trainer.position = entries["lr_scheduler"]["last_epoch"]
    omit_unsaved(saved, "torchtitan's folder", "max_norm", limit)
    return saved
