"""Each rule as a class with Paddle's usual constructor.

A name that paddle.optimizer already has is the drop-in instead. `__init__.pyi` has the signatures.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

import polyopt
from polyopt import Rule
from polyopt.adapter import RuleClass, class_for, take_rule
from polyopt_paddle import private
from polyopt_paddle.optimizer import Optimizer


class RuleOptimizer(RuleClass, Optimizer):
    """{description}

    The other keywords are those of `Optimizer`, such as `state_dtype` and `max_grad_norm`.

    Args:
        learning_rate: A number or a scheduler.
        parameters: Tensors, or groups of them. A group may override any option.{options}
        apply_decay_param_fun: It is given each parameter's name, and says whether that decays.
        multi_precision: Paddle's name for `master_weights`.
        name: It is accepted as by Paddle's classes, and has no effect.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: A value is out of range, or the rule cannot keep its state as `state_dtype`.

    Examples:
        >>> import paddle, polyopt_paddle
        >>> model = paddle.nn.Linear(4, 2, bias_attr=False)
        >>> optimizer = polyopt_paddle.{name}(learning_rate=1e-3, parameters=model.parameters())
        >>> model(paddle.ones([1, 4])).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler | None = None,
        parameters: Iterable[paddle.Tensor] | Iterable[Mapping[str, Any]] | None = None,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        **keywords: Any,
    ) -> None:
        rule = take_rule(self, keywords)
        if multi_precision:
            keywords["master_weights"] = True
        private.decay_filter.set(self, apply_decay_param_fun)
        super().__init__(parameters, rule, learning_rate=learning_rate, **keywords)


def optimizer_class(rule: type[Rule]) -> Callable[..., Optimizer]:
    """Make an optimizer class from a rule of your own, like those of the built-in rules.

    Args:
        rule: A subclass of `polyopt.Rule`.

    Returns:
        A subclass of `Optimizer`, which takes `learning_rate`, `parameters`, the rule's options
        and the keywords of `Optimizer`. An option hides a keyword of the same name.

    Raises:
        TypeError: `rule` is no such class.

    Examples:
        >>> import paddle, polyopt, polyopt_paddle
        >>> class Sign(polyopt.Rule):
        ...     def update(self, xp, param, grad, state, step):
        ...         return param - self.lr * xp.sign(grad), state
        >>> SignSGD = polyopt_paddle.optimizer_class(Sign)
        >>> SignSGD(0.1, parameters=paddle.nn.Linear(4, 2).parameters()).rule
        Sign(lr=0.1)
    """
    return class_for(RuleOptimizer, rule)


AdaBelief = optimizer_class(polyopt.AdaBelief)
Adafactor = optimizer_class(polyopt.Adafactor)
Adan = optimizer_class(polyopt.Adan)
AdEMAMix = optimizer_class(polyopt.AdEMAMix)
ADOPT = optimizer_class(polyopt.ADOPT)
FTRL = optimizer_class(polyopt.FTRL)
LARS = optimizer_class(polyopt.LARS)
Lion = optimizer_class(polyopt.Lion)
MARS = optimizer_class(polyopt.MARS)
Muon = optimizer_class(polyopt.Muon)
NorMuon = optimizer_class(polyopt.NorMuon)
Prodigy = optimizer_class(polyopt.Prodigy)
ProximalAdagrad = optimizer_class(polyopt.ProximalAdagrad)
RMSprop = optimizer_class(polyopt.RMSprop)
SAG = optimizer_class(polyopt.SAG)
ScheduleFreeAdamW = optimizer_class(polyopt.ScheduleFreeAdamW)
ScheduleFreeSGD = optimizer_class(polyopt.ScheduleFreeSGD)
Shampoo = optimizer_class(polyopt.Shampoo)
SOAP = optimizer_class(polyopt.SOAP)
