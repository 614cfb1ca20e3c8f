"""Each rule as a class with torch's usual constructor.

A name that torch.optim already has is the drop-in instead. `__init__.pyi` has the signatures.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import polyopt
from polyopt import Rule
from polyopt.adapter import RuleClass, class_for, take_rule
from polyopt_torch.optimizer import Optimizer


class RuleOptimizer(RuleClass, Optimizer):
    """{description}

    The other keywords are those of `Optimizer`, such as `state_dtype` and `max_grad_norm`.

    Args:
        params: Parameters, named parameters or groups. A group may override any option.
        lr: The learning rate.{options}

    Raises:
        TypeError: An option's name is unknown.
        ValueError: A value is out of range, or the rule cannot keep its state as `state_dtype`.

    Examples:
        >>> import polyopt_torch, torch
        >>> model = torch.nn.Linear(4, 2, bias=False)
        >>> optimizer = polyopt_torch.{name}(model.parameters(), lr=1e-3)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self, params: ParamsT, lr: float | torch.Tensor | None = None, **keywords: Any
    ) -> None:
        rule = take_rule(self, keywords)
        super().__init__(params, rule, lr=rule.lr if lr is None else lr, **keywords)


def optimizer_class(rule: type[Rule]) -> Callable[..., Optimizer]:
    """Make an optimizer class from a rule of your own, like those of the built-in rules.

    Args:
        rule: A subclass of `polyopt.Rule`.

    Returns:
        A subclass of `Optimizer`, which takes `params`, `lr`, the rule's options
        and the keywords of `Optimizer`. An option hides a keyword of the same name.

    Raises:
        TypeError: `rule` is no such class.

    Examples:
        >>> import polyopt, polyopt_torch, torch
        >>> class Sign(polyopt.Rule):
        ...     def update(self, xp, param, grad, state, step):
        ...         return param - self.lr * xp.sign(grad), state
        >>> SignSGD = polyopt_torch.optimizer_class(Sign)
        >>> SignSGD(torch.nn.Linear(4, 2).parameters(), lr=0.1).rule
        Sign(lr=0.1)
    """
    return class_for(RuleOptimizer, rule)


AdaBelief = optimizer_class(polyopt.AdaBelief)
Adan = optimizer_class(polyopt.Adan)
AdEMAMix = optimizer_class(polyopt.AdEMAMix)
ADOPT = optimizer_class(polyopt.ADOPT)
FTRL = optimizer_class(polyopt.FTRL)
Lamb = optimizer_class(polyopt.Lamb)
LARS = optimizer_class(polyopt.LARS)
Lion = optimizer_class(polyopt.Lion)
MARS = optimizer_class(polyopt.MARS)
NorMuon = optimizer_class(polyopt.NorMuon)
Prodigy = optimizer_class(polyopt.Prodigy)
ProximalAdagrad = optimizer_class(polyopt.ProximalAdagrad)
SAG = optimizer_class(polyopt.SAG)
ScheduleFreeAdamW = optimizer_class(polyopt.ScheduleFreeAdamW)
ScheduleFreeSGD = optimizer_class(polyopt.ScheduleFreeSGD)
Shampoo = optimizer_class(polyopt.Shampoo)
SOAP = optimizer_class(polyopt.SOAP)
