"""Pickled optimizers and checkpoints of version 0.1.0 name classes that have moved since."""

import pkgutil
from types import ModuleType

_MOVED = {
    "polyopt.arrays": {
        "ArrayBackend": "stepping.arrays:ArrayBackend",
        "CupyBackend": "stepping.arrays:CupyBackend",
        "Optimizer": "stepping.optimizer:Optimizer",
    },
    "polyopt.dialects": {},
    "polyopt.dialects.codec": {"ParameterState": "checkpoint.contents:ParameterState"},
    "polyopt.slot": {"Slot": "engines.slot:Slot"},
    "polyopt.treatment": {"Treatment": "core.preprocessing:Preprocessing"},
}


def modules() -> dict[str, ModuleType]:
    """Return the modules in which `pickle` will look for them."""
    found = {name: ModuleType(name) for name in _MOVED}
    for name, places in _MOVED.items():
        vars(found[name]).update(
            {old: pkgutil.resolve_name(f"polyopt.{new}") for old, new in places.items()}
        )
    return found
