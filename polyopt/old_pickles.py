"""Open the pickles that were written before pickles had a format version.

Those hold the internal objects of their day, from modules that no longer exist. When a pickle asks
for such a module, it gets inert stand-ins that only keep their attributes. The `upgrade_*`
functions turn these into the plain data of format 1.
"""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

State = dict[str, Any]

# Every internal name that such a pickle can hold. A module that still exists answers for itself,
# so it must keep these names, although their classes may change.
OLD_NAMES = {
    # Version 0.1.0.
    "polyopt.arrays": ["ArrayBackend", "CupyBackend", "Optimizer"],
    "polyopt.checkpoint.contents": [
        "Checkpoint",
        "Clipping",
        "Fusion",
        "Lora",
        "ParameterState",
        "SavedGroup",
        "Scaler",
        "TensorInfo",
        "Training",
    ],
    "polyopt.dialects.codec": ["ParameterState"],
    "polyopt.engines.dispatch": ["Dispatcher"],
    "polyopt.migration.source": ["Loaded"],
    "polyopt.optimizer": ["Batch", "Stepper"],
    "polyopt.slot": ["Slot"],
    "polyopt.treatment": ["Treatment"],
    "polyopt_torch.backend": ["BACKEND"],
    # The development versions after it.
    "polyopt.checkpoint.compact": ["Coded", "_values"],
    "polyopt.checkpoint.findings": ["Omission"],
    "polyopt.checkpoint.probe": ["Call", "Probe", "Sample"],
    "polyopt.core.precision": ["Precision"],
    "polyopt.core.preprocessing": ["Preprocessing"],
    "polyopt.engines.batch": ["Batch"],
    "polyopt.engines.exclusive": ["Exclusive"],
    "polyopt.engines.foreach.scratch": ["Scratch"],
    "polyopt.engines.routes": ["Router"],
    "polyopt.engines.rows": ["RowStepper"],
    "polyopt.engines.slot": ["Slot"],
    "polyopt.migration.assembly": ["Loaded"],
    "polyopt.stepping.arrays": ["ArrayBackend", "CupyBackend"],
    "polyopt.stepping.clipping": ["Clipping"],
    "polyopt.stepping.optimizer": ["Optimizer"],
    "polyopt.stepping.stepper": ["Stepper"],
    "polyopt_torch.recording": ["_Passes"],
}
# The classes whose `__setstate__` calls an upgrade, by their old names.
_PUBLIC = {"Checkpoint": "Checkpoint", "Loaded": "Checkpoint", "Optimizer": "Optimizer"}


class _StandIn:
    """Any old object. A named tuple's fields are in `items`."""

    __slots__ = ("__dict__", "items")
    items: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "_StandIn":
        self = super().__new__(cls)
        self.items = arguments
        return self

    def __setstate__(self, state: State | tuple[None, State]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # A tuple has slots.

    def __call__(self, *arguments: Any) -> None:
        """A model that was pickled inside `record` has a forward hook that does nothing."""


class _Finder:
    """The last entry of `sys.meta_path`, which is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_package = any(old.startswith(f"{name}.") for old in OLD_NAMES)
        if "." not in name or not (is_package or name in OLD_NAMES):
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=is_package)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        public = importlib.import_module("polyopt")
        for name in OLD_NAMES.get(module.__name__, ()):
            setattr(module, name, getattr(public, _PUBLIC[name]) if name in _PUBLIC else _StandIn)


def install_finder() -> None:
    """Let pickles import the old modules."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder())


def _fields(old: Any) -> Any:
    """Return an old record's attributes, or None for None."""
    return None if old is None else dict(vars(old))


def _without(state: Mapping[str, Any], *names: str) -> State:
    return {name: value for name, value in state.items() if name not in names}


def _precision(old: Any) -> State:
    return _fields(old.precision) if hasattr(old, "precision") else {}


def _param_state(old: Any) -> State:
    return {
        "param": old.param,
        "name": old.name,
        "transposed": old.transposed,
        "started": old.started,
        "step": old.step,
        "arrays": old.arrays,
        "scalars": dict(old.scalars),
        "master": old.master,
        "counters": getattr(old, "counters", {}),
        "precision": _precision(old),
        "stream": getattr(old, "stream", 0),
    }


def _run(stepper: Any, slots: list[Any]) -> State:
    old = vars(stepper)
    return {
        "format": 1,
        "engine": stepper.dispatcher.engine,
        "threads": stepper.dispatcher.threads,
        "max_grad_norm": old.get("max_grad_norm"),
        "master_weights": old.get("master_weights", False),
        "precision": _precision(stepper),
        "chooses_rounding": old.get("chooses_rounding", False),
        "keeps_nearest": old.get("_keeps_nearest", False),
        "state_follows_param": stepper.state_follows_param,
        "float32_scalars": stepper.float32_scalars,
        "evaluating": stepper.evaluating,
        "engines": old.get("engines", ()),
        "grad_norm": getattr(old.get("_clipping"), "norm", None),
        "parameters": [_param_state(slot) for slot in slots],
    }


def upgrade_optimizer(state: State) -> State:
    """Return the pickled state of a `polyopt.Optimizer` in the present format."""
    if "_stepper" not in state:
        return state
    groups = []
    for group in state["_groups"]:
        rule, slots, _, lazy, *_ = group.items
        groups.append({"rule": rule, "size": len(slots), "lazy": lazy})
    run = _run(state["_stepper"], state["_slots"]) | {"groups": groups}
    return _without(state, "_stepper", "_slots", "_groups") | {"polyopt": run}


def upgrade_torch_optimizer(state: State) -> State:
    """Return the pickled state of an optimizer of `polyopt_torch` in the present format."""
    if "_copied_slots" not in state:
        return state
    slots = state["_copied_slots"]
    keyed = {slot: (rule, native) for slot, rule, native in state.get("_copied_terms", ())}
    run = _run(state["_stepper"], slots) | {"keyed_as": [keyed.get(slot) for slot in slots]}
    return _without(state, "_stepper", "_copied_slots", "_copied_terms") | {"polyopt": run}


def _array(old: Any) -> Any:
    if not hasattr(old, "blocks"):
        return old
    return {"blocks": old.blocks, "shape": old.shape, "transposed": old.turned}


def _saved_state(old: Any) -> State:
    return {
        "step": old.step,
        "arrays": {key: _array(array) for key, array in old.arrays.items()},
        "scalars": old.scalars,
        "master": old.master,
        "stream": getattr(old, "stream", None),
    }


def _saved_group(old: Any) -> State:
    return {
        "rule": old.rule,
        "parameters": old.parameters,
        "preprocessing": _fields(old.treatment),
        "lazy": old.lazy,
        "precision": _precision(old),
        "base_lr": old.base_lr,
        "schedule": getattr(old, "schedule", None),
        "clipping": _fields(old.clipping),
    }


def _probe(old: Any) -> State:
    calls = [
        _fields(call) | {"given": _fields(call.given), "outputs": list(map(_fields, call.outputs))}
        for call in old.calls
    ]
    return {"arguments": old.arguments, "keywords": old.keywords, "calls": calls}


def upgrade_checkpoint(state: State) -> State:
    """Return the pickled state of a `Checkpoint` in the present format."""
    if "format" in state:
        return state
    return _without(state, "origin") | {
        "format": 1,
        "tensors": {
            name: _fields(info) | {"fusion": _fields(getattr(info, "fusion", None))}
            for name, info in state["tensors"].items()
        },
        "groups": [_saved_group(group) for group in state["groups"]],
        "state": {name: _saved_state(each) for name, each in state["state"].items()},
        "average": state.get("average", {}),
        "scaler": _fields(state.get("scaler")),
        "training": _fields(state.get("training")) or {},
        "config": state.get("config"),
        "lora": _fields(state.get("lora")),
        "probe": state.get("probe") and _probe(state["probe"]),
        "omissions": [_fields(each) for each in state.get("omissions", ())],
    }
