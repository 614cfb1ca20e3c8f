"""The pieces of one run, as its files hold them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from polyopt.checkpoint.findings import SettingOrigin
from polyopt.checkpoint.info import Fusion, Layer, Lora, Scaler, Training
from polyopt.checkpoint.weights import Weight, unwrapped
from polyopt.errors import CheckpointError
from polyopt.formats.arrays import Deferred, Named
from polyopt.formats.schema import validated
from polyopt.model.dialect import NativeClass
from polyopt.schedules import Schedule

AVERAGE_FILE = "average"  # the stem of the file in which `convert` puts averaged weights
COUNTERS = ("global_step", "step", "iteration", "iter", "epoch", "step_num", "epoch_num")
SCORE = re.compile(r"((best|last|train|val|valid|test)_)*(loss|acc|accuracy|score|metric)")
AVERAGE_COUNTS = ("n_averaged", "num_updates", "optimization_step", "steps")


class FileContents(NamedTuple):
    """What a file holds. `kind` names its format."""

    kind: str
    tree: Any
    metadata: dict[str, str]


@dataclass
class TrainerFacts:
    """What a trainer's files and habits tell of its optimizer, where the state dict does not."""

    native: NativeClass | None = None  # the class that it builds
    arguments: dict[str, Any] = field(default_factory=dict)  # of that class
    max_grad_norm: float | None = None
    limit_origin: SettingOrigin = "read"  # how `max_grad_norm` is known
    strict_step: bool = False  # `training.step` counts this optimizer's steps, and nothing else.

    # Which parameters are in which group
    describe: Callable[..., Any] | None = None  # in place of the framework's
    undecayed: Callable[[Weight], bool] | None = None
    belongs: Callable[[int, Weight], bool] | None = None  # whether it can be in that group
    groups_in_order: bool = False  # Groups of one parameter each follow the model.
    untouched: Callable[[], tuple[set[str], str]] | None = None  # keys that never trained, and why

    # The schedule
    schedule: Callable[[float], Schedule | None] | None = None  # given a group's base learning rate
    position: int | None = None
    schedule_repeats: int = 1  # how often a scheduler may have stepped for each step


@dataclass
class RunContents:
    """What the files of one run hold, sorted by purpose but not yet interpreted."""

    # The model. Each dictionary is by the files' own keys.
    weights: dict[str, Any] = field(default_factory=dict)
    average: dict[str, Any] = field(default_factory=dict)
    loose: set[str] = field(default_factory=set)  # These are weights only if they are trained.
    ordered: bool = True  # whether the weights are in the model's order
    generated: dict[str, str] = field(default_factory=dict)  # the framework's own names
    names: dict[str, str] = field(default_factory=dict)  # the checkpoint's names
    layers: dict[str, Layer] = field(default_factory=dict)
    fusions: dict[str, Fusion] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    lora: Lora | None = None

    # Its training. Several optimizers' state dicts are each for other parameters of the model.
    optimizers: list[Any] = field(default_factory=list)
    schedulers: list[Any] = field(default_factory=list)  # those that are saved apart
    scaler: Scaler | None = None
    masters_agree: bool = False  # The reader has seen that the weights are their masters, rounded.
    training: Training = field(default_factory=Training)
    trainer: TrainerFacts = field(default_factory=TrainerFacts)

    @property
    def optimizer(self) -> Any:
        """The first optimizer's state dict, or None."""
        return self.optimizers[0] if self.optimizers else None


def tensors_of(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        key: x.array if isinstance(x, Named) else x
        for key, x in tree.items()
        if isinstance(key, str) and isinstance(x, np.ndarray | Named | Deferred)
    }


def different_steps(sign: str) -> CheckpointError:
    return CheckpointError(
        f"The weights and the optimizer's state seem to be from different steps: {sign}. Pass the "
        "files of one step, or --mixed-steps to go on regardless."
    )


def scaler_in(tree: Any, keys: Mapping[str, str]) -> Scaler | None:
    """Read a scaler's state dict, given its key for each field."""
    if not (isinstance(tree, Mapping) and tree.keys() >= set(keys.values())):
        return None
    values = {
        name: tree[key].array if isinstance(tree[key], Named) else tree[key]
        for name, key in keys.items()
    }
    numbers = {
        name: x.item() if isinstance(x, np.ndarray) and x.size == 1 else x
        for name, x in values.items()
    }
    return validated(Scaler, numbers, "scaler")


def scaler_state(scaler: Scaler, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return what is known of a scaler under those keys."""
    return {key: x for name, key in keys.items() if (x := getattr(scaler, name)) is not None}


def counters_in(tree: Any) -> tuple[Training, list[str]]:
    """Return the step and the epoch as a script saved them, and their keys."""
    found: dict[str, str] = {}
    for name, keys in (("step", COUNTERS[:4]), ("epoch", COUNTERS[4:5])):
        for key in keys if isinstance(tree, Mapping) else ():
            if type(tree.get(key)) is int and tree[key] >= 0:
                found.setdefault(name, key)
    return Training(**{name: tree[key] for name, key in found.items()}), list(found.values())


def averages(tree: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's copy by the model's own keys, or nothing if it is no copy."""
    keys = {bare: key for key, bare in unwrapped(weights, ()).items()}
    tensors = {k: x for k, x in tensors_of(tree).items() if k not in AVERAGE_COUNTS or k in keys}
    found = {keys.get(bare, ""): tensors[key] for key, bare in unwrapped(tensors, ()).items()}
    return found if all(k and x.shape == weights[k].shape for k, x in found.items()) else {}
