"""polyopt for PaddlePaddle: any rule as an optimizer, drop-in classes, and moving a run."""

from polyopt_paddle.drop_ins import (
    ASGD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lamb,
    Momentum,
    NAdam,
    RAdam,
    RMSProp,
    Rprop,
)
from polyopt_paddle.hooks import step_in_backward
from polyopt_paddle.model import muon_groups
from polyopt_paddle.optimizer import Optimizer
from polyopt_paddle.recorder import record
from polyopt_paddle.transfer import export, restore, resume

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Momentum",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSProp",
    "Rprop",
    "export",
    "muon_groups",
    "record",
    "restore",
    "resume",
    "step_in_backward",
]
