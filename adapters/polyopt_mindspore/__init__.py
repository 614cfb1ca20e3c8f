"""polyopt for MindSpore: any rule as an optimizer, drop-in classes, and moving a run."""

from polyopt_mindspore import import_order, private  # noqa: F401
from polyopt_mindspore.drop_ins import (
    ASGD,
    FTRL,
    SGD,
    Adadelta,
    AdaFactor,
    Adagrad,
    Adam,
    AdaMax,
    AdamWeightDecay,
    Lamb,
    LazyAdam,
    Momentum,
    ProximalAdagrad,
    RMSProp,
    Rprop,
)
from polyopt_mindspore.model import muon_groups
from polyopt_mindspore.optimizer import Optimizer
from polyopt_mindspore.recorder import record
from polyopt_mindspore.schedules import ScheduledRate
from polyopt_mindspore.transfer import export, restore, resume

__all__ = [
    "ASGD",
    "FTRL",
    "SGD",
    "AdaFactor",
    "AdaMax",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamWeightDecay",
    "Lamb",
    "LazyAdam",
    "Momentum",
    "Optimizer",
    "ProximalAdagrad",
    "RMSProp",
    "Rprop",
    "ScheduledRate",
    "export",
    "muon_groups",
    "record",
    "restore",
    "resume",
]
