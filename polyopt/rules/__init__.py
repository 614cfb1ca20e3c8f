"""The built-in algorithms, one family a file."""

import difflib
from typing import Any

from polyopt.errors import listing
from polyopt.rule import Rule
from polyopt.rules.adabelief import AdaBelief
from polyopt.rules.adafactor import Adafactor
from polyopt.rules.adagrad import FTRL, Adagrad, ProximalAdagrad
from polyopt.rules.adam import Adam, AdamW
from polyopt.rules.adam_relatives import Adamax, NAdam, RAdam
from polyopt.rules.adan import Adan
from polyopt.rules.ademamix import AdEMAMix
from polyopt.rules.adopt import ADOPT
from polyopt.rules.averaging import ASGD, SAG
from polyopt.rules.lamb import Lamb
from polyopt.rules.lars import LARS
from polyopt.rules.lion import Lion
from polyopt.rules.mars import MARS
from polyopt.rules.muon import Muon, NorMuon
from polyopt.rules.prodigy import Prodigy
from polyopt.rules.rmsprop import Adadelta, RMSprop
from polyopt.rules.rprop import Rprop
from polyopt.rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from polyopt.rules.sgd import SGD
from polyopt.rules.shampoo import Shampoo
from polyopt.rules.soap import SOAP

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
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "Prodigy",
    "ProximalAdagrad",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "ScheduleFreeSGD",
    "Shampoo",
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


def create(name: str, /, **options: Any) -> Rule:
    """Return a built-in rule by its name, as a configuration file gives it.

    Args:
        name: The rule's name. Letter case, "_" and "-" make no difference.
        **options: The rule's options.

    Returns:
        The rule with those options.

    Raises:
        TypeError: `name` is not a string, or an option's name is unknown.
        ValueError: No rule has that name, or an option is out of its range.

    Examples:
        >>> import polyopt
        >>> polyopt.create("schedule_free_sgd", lr=0.5) == polyopt.ScheduleFreeSGD(lr=0.5)
        True
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string such as 'adamw', not {name!r}.")
    classes = {cls.name.lower(): cls for cls in BUILT_IN}
    key = name.lower().replace("_", "").replace("-", "")
    if key not in classes:
        close = [classes[each].name for each in difflib.get_close_matches(key, classes, n=1)]
        names = sorted((cls.name for cls in BUILT_IN), key=str.lower)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"No rule is called {name!r}.{hint} There are {listing(names, 99)}.")
    return classes[key](**options)


def has_coupled_decay(rule: Rule) -> bool:
    """Whether a rule is known to add `weight_decay * param` to the gradient before all else."""
    known = any(type(rule).update is cls.update for cls in _COUPLED)
    return known and not getattr(rule, "decoupled_weight_decay", False)
