"""polyopt for PyTorch: any rule as an optimizer, drop-in classes, and moving a run."""

from polyopt_torch import private as private  # First, since it checks torch's version.
from polyopt_torch import transformers
from polyopt_torch.drop_ins import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
)
from polyopt_torch.hooks import step_in_backward
from polyopt_torch.model import muon_groups
from polyopt_torch.optimizer import Optimizer
from polyopt_torch.recorder import record
from polyopt_torch.transfer import export, restore, resume

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "export",
    "muon_groups",
    "record",
    "restore",
    "resume",
    "step_in_backward",
    "transformers",
]
