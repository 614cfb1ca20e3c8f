"""The public path of the classes that a framework's `Optimizer` is built on."""

from polyopt.runtime.batch import Batch
from polyopt.runtime.controls import Controls, Group, group_rule, is_lazy
from polyopt.runtime.stepper import Stepper

__all__ = ["Batch", "Controls", "Group", "Stepper", "group_rule", "is_lazy"]
