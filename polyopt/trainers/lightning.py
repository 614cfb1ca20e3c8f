"""Lightning's checkpoint file."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import NotRequired, TypedDict

from polyopt.checkpoint.info import Training
from polyopt.formats.refusals import quoted
from polyopt.formats.schema import Count, NonNegative, validated
from polyopt.trainers.inputs import Inputs, RawRun

NAME = "lightning"
VERSION = "pytorch-lightning_version"
# Callbacks that change later updates, by a key of their saved state.
_CALLBACKS = {
    "latest_update_epoch": "replaces the schedule",
    "internal_optimizer_metadata": "unfreezes layers",
}


class _Batches(TypedDict):
    processed: Count


class _Progress(TypedDict):
    total: _Batches
    current: _Batches
    is_last_batch: NotRequired[bool]


_FitLoop = TypedDict("_FitLoop", {"epoch_loop.batch_progress": NotRequired[_Progress | None]})


class _Loops(TypedDict, total=False):
    fit_loop: _FitLoop


class _File(TypedDict, total=False):
    """The entries that are read here."""

    global_step: Count
    epoch: NonNegative | None
    optimizer_states: list[Any]
    loops: _Loops
    averaging_state: dict[Any, Any]
    callbacks: dict[Any, Any]


def _steps_per_epoch(loop: Mapping[str, Any], step: int, epoch: float | None) -> int | None:
    progress = loop.get("epoch_loop.batch_progress")
    if not progress:
        return None
    total, current = progress["total"]["processed"], progress["current"]["processed"]
    at_end = progress.get("is_last_batch") and current
    in_earlier_epochs = (total - current) // epoch if epoch else 0
    batches = current if at_end else in_earlier_epochs
    if step and batches and total and step * batches % total == 0:
        return int(step * batches // total)
    return None


def add_progress(saved: RawRun, tree: Mapping[str, Any]) -> None:
    """Add the counters and the callbacks, which Lightning also puts into DeepSpeed's model file."""
    validated(_File, tree)
    loop, known = tree.get("loops", {}).get("fit_loop", {}), saved.contents.training
    # `global_step` counts each optimizer's steps separately.
    step = tree.get("global_step", 0) // max(len(tree.get("optimizer_states", ())), 1)
    count = tree.get("averaging_state", {}).get("n_averaged", known.average_count)
    found = {"trainer": NAME, "step": step, "epoch": tree.get("epoch"), "average_count": count}
    found["steps_per_epoch"] = _steps_per_epoch(loop, step, tree.get("epoch"))
    saved.contents.training = validated(Training, found | {"precision": known.precision})
    for name, state in tree.get("callbacks", {}).items():
        for key in _CALLBACKS.keys() & (state if isinstance(state, Mapping) else ()):
            what = f"The callback {quoted(name)}, which {_CALLBACKS[key]}."
            saved.context.findings.omit("trainer_settings", what)


def read(inputs: Inputs) -> RawRun | None:
    _, tree = inputs.only_tree()
    if VERSION not in tree:
        return None
    own = {key: x for key, x in tree.items() if key not in (VERSION, "loops", "averaging_state")}
    if "current_model_state" in own:  # `WeightAveraging` puts the average in the model's place.
        own["average"] = own.get("state_dict")
        own["state_dict"] = own.pop("current_model_state")
    saved = inputs.rearranged(own)
    add_progress(saved, tree)
    return saved
