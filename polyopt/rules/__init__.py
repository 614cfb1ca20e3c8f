"""The built-in algorithms, one family a file."""

from polyopt.rule import Rule
from polyopt.rules.adagrad import Adagrad
from polyopt.rules.adam import Adam, AdamW
from polyopt.rules.sgd import SGD

__all__ = ["SGD", "Adagrad", "Adam", "AdamW"]

BUILT_IN: tuple[type[Rule], ...] = tuple(globals()[name] for name in __all__)
