"""One optimizer for PyTorch, PaddlePaddle, MindSpore and plain arrays."""

from polyopt import onnx, scalar
from polyopt.arrays import Optimizer
from polyopt.checkpoint.contents import Checkpoint
from polyopt.checkpoint.file import load
from polyopt.errors import CheckpointError, FallbackWarning, MigrationWarning
from polyopt.rule import Rule
from polyopt.rules import (
    ASGD,
    FTRL,
    LARS,
    SAG,
    SGD,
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
    ProximalAdagrad,
    RAdam,
    RMSprop,
    Rprop,
    ScheduleFreeAdamW,
)

__all__ = [
    "ASGD",
    "FTRL",
    "LARS",
    "SAG",
    "SGD",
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
    "Optimizer",
    "ProximalAdagrad",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "ScheduleFreeAdamW",
    "load",
    "onnx",
    "scalar",
]
