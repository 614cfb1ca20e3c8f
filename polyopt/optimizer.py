"""The public path of the classes that a framework's `Optimizer` is built on."""

from polyopt.model.groups import ParamGroup
from polyopt.runtime.controls import Controls, Group, group_rule, is_lazy
from polyopt.runtime.stepper import Stepper

__all__ = ["Controls", "Group", "ParamGroup", "Stepper", "group_rule", "is_lazy"]
