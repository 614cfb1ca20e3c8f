"""The built-in algorithms, one family a file."""

from polyopt.rule import Rule
from polyopt.rules.adabelief import AdaBelief
from polyopt.rules.adafactor import Adafactor
from polyopt.rules.adagrad import FTRL, Adagrad, ProximalAdagrad
from polyopt.rules.adam import Adam, AdamW
from polyopt.rules.adam_relatives import Adamax, NAdam, RAdam
from polyopt.rules.adan import Adan
from polyopt.rules.ademamix import AdEMAMix
from polyopt.rules.averaging import ASGD, SAG
from polyopt.rules.lamb import Lamb
from polyopt.rules.lars import LARS
from polyopt.rules.lion import Lion
from polyopt.rules.muon import Muon
from polyopt.rules.rmsprop import Adadelta, RMSprop
from polyopt.rules.rprop import Rprop
from polyopt.rules.schedule_free import ScheduleFreeAdamW
from polyopt.rules.sgd import SGD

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
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "ProximalAdagrad",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
]

BUILT_IN: tuple[type[Rule], ...] = tuple(globals()[name] for name in __all__)

_COUPLED = (
    SGD,
    Adagrad,
    Adadelta,
    Adam,
    Adamax,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    ASGD,
    SAG,
    FTRL,
    ProximalAdagrad,
)


def has_coupled_decay(rule: Rule) -> bool:
    """Whether a rule is known to add `weight_decay * param` to the gradient before all else."""
    known = any(type(rule).update is cls.update for cls in _COUPLED)
    return known and not getattr(rule, "decoupled_weight_decay", False)
