"""One optimizer for PyTorch, PaddlePaddle, MindSpore and plain arrays."""

import importlib
from typing import TYPE_CHECKING

from polyopt import functional, old_pickles, onnx, scalar, schedules
from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.errors import CheckpointError, FallbackWarning, MigrationWarning
from polyopt.rule import Rule
from polyopt.rules import (
    ADOPT,
    ASGD,
    FTRL,
    LARS,
    MARS,
    SAG,
    SGD,
    SOAP,
    AdaBelief,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Adan,
    AdEMAMix,
    Lamb,
    Lion,
    Muon,
    NAdam,
    NorMuon,
    Prodigy,
    ProximalAdagrad,
    RAdam,
    RMSprop,
    Rprop,
    ScheduleFreeAdamW,
    ScheduleFreeSGD,
    Shampoo,
    create,
)
from polyopt.runtime.optimizer import Optimizer

__version__ = "0.2.0"

old_pickles.install_finder()

if TYPE_CHECKING:
    from polyopt.conversion.load import load
    from polyopt.conversion.write import convert
else:

    def __getattr__(name: str) -> object:
        """A script that only trains need not load the file readers."""
        homes = {"convert": "write", "load": "load"}
        if name not in homes:
            raise AttributeError(f"module 'polyopt' has no attribute {name!r}")
        return getattr(importlib.import_module(f"polyopt.conversion.{homes[name]}"), name)


__all__ = [
    "ADOPT",
    "ASGD",
    "FTRL",
    "LARS",
    "MARS",
    "SAG",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "AdaBelief",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Checkpoint",
    "CheckpointError",
    "FallbackWarning",
    "Lamb",
    "Lion",
    "MigrationWarning",
    "Muon",
    "NAdam",
    "NorMuon",
    "Optimizer",
    "Prodigy",
    "ProximalAdagrad",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Shampoo",
    "convert",
    "create",
    "functional",
    "load",
    "onnx",
    "scalar",
    "schedules",
]
