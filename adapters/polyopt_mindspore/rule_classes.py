"""Each rule as a class with MindSpore's usual constructor.

A name that mindspore.nn already has is the drop-in instead. `__init__.pyi` has the signatures.

`Adafactor(eps_added_to_squares=True, scale_weight_decay=True, relative_step=False, ...)` is
MindSpore's FusedAdaFactor operator, and `set(global_norm=norm)` before a step makes it
FusedAdaFactorWithGlobalNorm.
"""

from collections.abc import Callable
from typing import Any

import polyopt
from polyopt import Rule
from polyopt.adapter import RuleClass, class_for, take_rule
from polyopt_mindspore.drop_ins import LearningRate, Params
from polyopt_mindspore.optimizer import Optimizer


class RuleOptimizer(RuleClass, Optimizer):
    """{description}

    The other keywords are those of `Optimizer`, such as `state_dtype` and `max_grad_norm`.

    Args:
        params: Parameters, or group dictionaries. A group may override any option.
        learning_rate: A number, a list, a tensor or a schedule cell.{options}

    Raises:
        TypeError: An option's name is unknown.
        ValueError: A value is out of range, or the rule cannot keep its state as `state_dtype`.

    Examples:
        >>> import polyopt_mindspore
        >>> from mindspore import nn, ops
        >>> params = nn.Dense(4, 2, has_bias=False).trainable_params()
        >>> optimizer = polyopt_mindspore.{name}(params, learning_rate=1e-3)
        >>> optimizer(tuple(ops.ones_like(param) for param in params))
        True
    """

    def __init__(
        self, params: Params, learning_rate: LearningRate | None = None, **keywords: Any
    ) -> None:
        rule = take_rule(self, keywords)
        super().__init__(params, rule, learning_rate=learning_rate, **keywords)


def optimizer_class(rule: type[Rule]) -> Callable[..., Optimizer]:
    """Make an optimizer class from a rule of your own, like those of the built-in rules.

    Args:
        rule: A subclass of `polyopt.Rule`.

    Returns:
        A subclass of `Optimizer`, which takes `params`, `learning_rate`, the rule's options
        and the keywords of `Optimizer`. An option hides a keyword of the same name.

    Raises:
        TypeError: `rule` is no such class.

    Examples:
        >>> import mindspore, polyopt, polyopt_mindspore
        >>> class Sign(polyopt.Rule):
        ...     def update(self, xp, param, grad, state, step):
        ...         return param - self.lr * xp.sign(grad), state
        >>> SignSGD = polyopt_mindspore.optimizer_class(Sign)
        >>> SignSGD(mindspore.nn.Dense(4, 2).trainable_params(), learning_rate=0.1).rule
        Sign(lr=0.1)
    """
    return class_for(RuleOptimizer, rule)


AdaBelief = optimizer_class(polyopt.AdaBelief)
Adafactor = optimizer_class(polyopt.Adafactor)
Adamax = optimizer_class(polyopt.Adamax)
AdamW = optimizer_class(polyopt.AdamW)
Adan = optimizer_class(polyopt.Adan)
AdEMAMix = optimizer_class(polyopt.AdEMAMix)
ADOPT = optimizer_class(polyopt.ADOPT)
LARS = optimizer_class(polyopt.LARS)
Lion = optimizer_class(polyopt.Lion)
MARS = optimizer_class(polyopt.MARS)
Muon = optimizer_class(polyopt.Muon)
NAdam = optimizer_class(polyopt.NAdam)
NorMuon = optimizer_class(polyopt.NorMuon)
Prodigy = optimizer_class(polyopt.Prodigy)
RAdam = optimizer_class(polyopt.RAdam)
RMSprop = optimizer_class(polyopt.RMSprop)
SAG = optimizer_class(polyopt.SAG)
ScheduleFreeAdamW = optimizer_class(polyopt.ScheduleFreeAdamW)
ScheduleFreeSGD = optimizer_class(polyopt.ScheduleFreeSGD)
Shampoo = optimizer_class(polyopt.Shampoo)
SOAP = optimizer_class(polyopt.SOAP)
