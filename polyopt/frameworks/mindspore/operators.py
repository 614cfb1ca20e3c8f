"""MindSpore's optimizer operators, each with the rules whose update it implements on a device.

The CPU kernels were run against the rules. What is said of other devices comes from MindSpore's
documentation and source.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from polyopt import rules, scalar
from polyopt.rule import Array, Namespace, Rule, State, options_of

PARAM, GRAD, STEP = "param", "grad", "step"
_MOMENTS = (PARAM, "first_moment", "second_moment")
_POWERS = ("beta1_power", "beta2_power")
_BETAS = ("beta1", "beta2", "eps")
_NEED_AXES = ("ApplyAdamWithAmsgradV2", "ApplyAdaMax", "ApplyFtrl", "ApplyProximalAdagrad")
# From here up, the 1e-8 that only the CPU adds to Adagrad's sum changes a step by under 1e-6.
_LARGE_ACCUMULATOR = 0.01


class Operator(NamedTuple):
    """One call for each parameter, which writes it and its state.

    An input is a constant, or it names a tensor: the parameter, the gradient with any coupled decay
    added, the step, the rule's state, an entry of the checkpoint, or else one of `values`.
    """

    name: str
    inputs: tuple[Any, ...]
    values: Callable[[Any, Any], Mapping[str, Any]]  # of the rule and the step
    attributes: tuple[Any, ...] = ()

    def value_names(self, known: Collection[str]) -> tuple[str, ...]:
        """Name the inputs that come from `values`, given the names of the tensors at hand."""
        nested = [each if isinstance(each, tuple) else (each,) for each in self.inputs]
        names = [name for each in nested for name in each if isinstance(name, str)]
        return tuple(dict.fromkeys(x for x in names if x not in known and x not in (GRAD, STEP)))

    def as_rules(self, rule: Rule, names: tuple[str, ...]) -> tuple[Rule, Rule]:
        """Return the arithmetic before a call as two rules, so that a graph can print it.

        The first gives the operator's gradient as its new parameter. The second gives the values
        `names` as its new state.
        """
        gradient, values = _rule_classes(type(rule), self.values, names)
        return gradient(**options_of(rule)), values(**options_of(rule))


@functools.cache
def _rule_classes(cls: type[Rule], values: Any, names: tuple[str, ...]) -> tuple[Any, Any]:
    class Gradient(cls):  # type: ignore[valid-type, misc]
        def init(self, xp: Namespace, param: Array) -> State:
            return {}

        def update(self, xp: Namespace, param: Array, grad: Array, state: State, step: int) -> Any:
            return _operator_gradient(self, param, grad), {}

    class Values(cls):  # type: ignore[valid-type, misc]
        def init(self, xp: Namespace, param: Array) -> State:
            return dict.fromkeys(names, 0.0)

        def update(self, xp: Namespace, param: Array, grad: Array, state: State, step: int) -> Any:
            found = values(self, step)
            return param, {name: found[name] for name in names}

    return Gradient, Values


class Setup(NamedTuple):
    """Where an operator would run."""

    on_cpu: bool
    on_ascend: bool
    native: bool  # a drop-in, which keeps to the arguments and the counters of its class
    has_axes: bool  # the parameter is not 0-d
    entries: Collection[str]  # the keys of the checkpoint's entries


def _options(rule: Any, step: Any) -> dict[str, Any]:
    """Give options as they are."""
    values = dict(vars(rule)) | {"zero": 0.0}
    return values | dict(zip(("beta1", "beta2"), getattr(rule, "betas", ()), strict=False))


def _correction(beta: float, step: Any) -> Any:
    # A kernel weighs the gradient by 1 - beta in float32, so this must start from the same beta.
    return 1 - float(np.float32(beta)) ** step


def _adam_values(rule: Any, step: Any) -> dict[str, Any]:
    """Fold the bias corrections into the learning rate, epsilon and the decay."""
    values = _options(rule, step)
    if not rule.bias_correction:
        return values
    root = scalar.sqrt(_correction(rule.betas[1], step))
    factor = root / _correction(rule.betas[0], step)
    eps = rule.eps if rule.eps_before_correction else rule.eps * root
    return values | {"lr": rule.lr * factor, "eps": eps, "weight_decay": rule.weight_decay / factor}


def _adam(rule: Any, setup: Setup) -> Operator | None:
    if rule.post_decay or (rule.amsgrad and rule.nesterov):
        return None
    stored = setup.native and _POWERS[0] in setup.entries
    if rule.decoupled_weight_decay and not (stored or rule.amsgrad or rule.nesterov):
        inputs = (*_MOMENTS, "lr", *_BETAS, "weight_decay", GRAD)
        return Operator("AdamWeightDecay", inputs, _adam_values)
    if rule.decoupled_weight_decay and rule.weight_decay:
        return None
    powers, values = (_POWERS, _options) if stored else (("zero", "zero"), _adam_values)
    last = (*powers, "lr", *_BETAS, GRAD)
    if rule.amsgrad:
        return Operator("ApplyAdamWithAmsgradV2", (*_MOMENTS, "max_second_moment", *last), values)
    return Operator("Adam", (*_MOMENTS, *last), values, (False, rule.nesterov))


def _adamax_values(rule: Any, step: Any) -> dict[str, Any]:
    return _options(rule, step) | {"lr": rule.lr / _correction(rule.betas[0], step)}


def _adamax(rule: Any, setup: Setup) -> Operator | None:
    if rule.eps_added_to != "divisor":
        return None
    power, values = (_POWERS[0], _options) if setup.native else ("zero", _adamax_values)
    inputs = (PARAM, "first_moment", "infinity_norm", power, "lr", *_BETAS, GRAD)
    return Operator("ApplyAdaMax", inputs, values)


def _sgd(rule: Any, setup: Setup) -> Operator | None:
    if not (rule.momentum or rule.keep_buffer):
        return Operator("ApplyGradientDescent", (PARAM, "lr", GRAD), _options)
    if "stat." in setup.entries and rule.momentum and not (rule.nesterov and rule.dampening):
        inputs = (PARAM, GRAD, "lr", "gradient_trace", "momentum", "stat.")
        return Operator("SGD", inputs, _options, (rule.dampening, 0.0, rule.nesterov))
    if rule.dampening or (rule.nesterov and setup.on_cpu):  # The bug "nesterov".
        return None
    arguments = (PARAM, "gradient_trace", "lr", GRAD, "momentum")
    return Operator("ApplyMomentum", arguments, _options, (rule.nesterov,))


def _adagrad(rule: Any, setup: Setup) -> Operator | None:
    if rule.lr_decay or (rule.eps, rule.eps_inside_root) != (1e-8, True):
        return None
    if not setup.on_cpu and rule.initial_accumulator_value < _LARGE_ACCUMULATOR:
        return None
    return Operator("ApplyAdagrad", (PARAM, "square_sum", "lr", GRAD), _options)


def _adadelta(rule: Any, setup: Setup) -> Operator | None:
    inputs = (PARAM, "square_average", "delta_average", "lr", "rho", "eps", GRAD)
    return Operator("ApplyAdadelta", inputs, _options)


def _rmsprop(rule: Any, setup: Setup) -> Operator | None:
    if not (rule.eps_inside_root and rule.lr_in_momentum):
        return None
    state = ("square_average", "update_trace")
    if rule.centered:
        inputs = (PARAM, "gradient_average", *state, GRAD, "lr", "alpha", "momentum", "eps")
        return Operator("ApplyCenteredRMSProp", inputs, _options)
    if setup.on_cpu or not setup.native:  # The bug "two_epsilons".
        return None
    constants = (rule.alpha, rule.momentum, rule.eps)  # It takes no tensors for these.
    return Operator("ApplyRMSProp", (PARAM, *state, "lr", GRAD, *constants), _options)


def _ftrl(rule: Any, setup: Setup) -> Operator | None:
    # It divides by the learning rate, which only the class keeps above zero. On the CPU it has the
    # bug "negative_l1".
    if not (setup.native and rule.lr) or (rule.l1 and setup.on_cpu):
        return None
    inputs = (PARAM, "square_sum", "linear_term", GRAD, "lr", "l1", "l2", "lr_power")
    return Operator("ApplyFtrl", inputs, _options)


def _proximal_adagrad(rule: Any, setup: Setup) -> Operator | None:
    inputs = (PARAM, "square_sum", "lr", "l1", "l2", GRAD)
    return Operator("ApplyProximalAdagrad", inputs, _options) if setup.native else None


def _lamb(rule: Any, setup: Setup) -> Operator | None:
    # The CPU has no kernel, and the GPU's has another trust ratio.
    inputs = (*_MOMENTS, "lr", *_BETAS, "weight_decay", STEP, GRAD)
    return Operator("Lamb", inputs, _options) if setup.native and setup.on_ascend else None


def _adafactor_values(rule: Any, step: Any) -> dict[str, Any]:
    lr = rule.lr / 10_000 * step if rule.warmup_init else rule.lr
    return _options(rule, step) | {
        "lr": scalar.minimum(lr, 1 / scalar.sqrt(step)) if rule.relative_step else lr,
        "beta1": rule.beta1 or 0.0,
        "beta2": 1 - step**rule.beta2_decay,
        "eps1": rule.eps[0],
        "eps2": rule.eps[1],
    }


def _adafactor(rule: Any, setup: Setup) -> Operator | None:
    if not (setup.native and setup.on_cpu) or rule.global_norm != 1:
        return None
    averages = rule.beta1 is not None
    numbers = (("eps1", "eps2"), "d", "beta1", "beta2", "weight_decay", "lr")
    squares = ("exp_avg_sq_row_", "exp_avg_sq_col_", "exp_avg_sq_")
    inputs = (*numbers, GRAD, PARAM, "exp_avg." if averages else "zero", *squares)
    switches = (rule.scale_parameter, averages, bool(rule.weight_decay))
    return Operator("FusedAdaFactor", inputs, _adafactor_values, switches)


_CHOICES: dict[type[Rule], Callable[[Any, Setup], Operator | None]] = {
    rules.Adam: _adam,
    rules.AdamW: _adam,
    rules.Adamax: _adamax,
    rules.SGD: _sgd,
    rules.Adagrad: _adagrad,
    rules.Adadelta: _adadelta,
    rules.RMSprop: _rmsprop,
    rules.FTRL: _ftrl,
    rules.ProximalAdagrad: _proximal_adagrad,
    rules.Lamb: _lamb,
    rules.Adafactor: _adafactor,
}


def operator_for(rule: Rule, setup: Setup) -> Operator | None:
    """Return the operator that takes a rule's step on float32 tensors, if there is one."""
    choose = None if getattr(rule, "cautious", False) else _CHOICES.get(type(rule))
    operator = choose(rule, setup) if choose else None
    return None if operator and not setup.has_axes and operator.name in _NEED_AXES else operator


def _operator_gradient(rule: Any, param: Any, grad: Any) -> Any:
    """Return the gradient that a rule's operator takes."""
    grad = -grad if getattr(rule, "maximize", False) else grad
    decoupled = getattr(rule, "decoupled_weight_decay", False)
    if decoupled or isinstance(rule, rules.Lamb | rules.Adafactor) or not rule.weight_decay:
        return grad
    return grad + rule.weight_decay * param
