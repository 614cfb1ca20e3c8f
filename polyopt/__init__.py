"""One optimizer for PyTorch, PaddlePaddle, MindSpore and plain arrays."""

from polyopt import scalar
from polyopt.arrays import Optimizer
from polyopt.errors import CheckpointError, FallbackWarning, MigrationWarning
from polyopt.rule import Rule
from polyopt.rules import SGD, Adagrad, Adam, AdamW

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CheckpointError",
    "FallbackWarning",
    "MigrationWarning",
    "Optimizer",
    "Rule",
    "scalar",
]
