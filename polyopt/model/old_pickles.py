"""Pickled optimizers and checkpoints of version 0.1.0 name classes that have moved since."""

import pkgutil
from types import ModuleType

_MOVED = {
    "polyopt.arrays": {
        "ArrayBackend": "runtime.arrays:ArrayBackend",
        "CupyBackend": "runtime.arrays:CupyBackend",
        "Optimizer": "runtime.optimizer:Optimizer",
    },
    "polyopt.dialects": {},
    "polyopt.dialects.codec": {"ParameterState": "model.state:ParamState"},
    "polyopt.slot": {"Slot": "model.state:ParamState"},
    "polyopt.treatment": {"Treatment": "model.groups:Preprocessing"},
}


def modules() -> dict[str, ModuleType]:
    """Return the modules in which `pickle` will look for them."""
    found = {name: ModuleType(name) for name in _MOVED}
    for name, places in _MOVED.items():
        vars(found[name]).update(
            {old: pkgutil.resolve_name(f"polyopt.{new}") for old, new in places.items()}
        )
    return found
