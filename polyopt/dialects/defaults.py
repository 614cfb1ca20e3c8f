"""The defaults of the native constructors, for where the framework may not be installed.

An argument that is absent has none. torch's are those of the rules, which follow it.
"""

from typing import Any

from polyopt.dialects.dialect import Dialect, Values
from polyopt.dialects.mindspore import EXPERIMENTAL
from polyopt.dialects.torch import DIALECTS as TORCH

_BETAS = {"beta1": 0.9, "beta2": 0.999}
_RATE = {"learning_rate": 0.001}
_PADDLE_ADAM = _RATE | _BETAS | {"epsilon": 1e-8, "amsgrad": False}
_MINDSPORE_ADAM = _RATE | _BETAS | {"eps": 1e-8, "use_nesterov": False, "use_amsgrad": False}
_RELATIVE = {"eps": (1e-30, 1e-3), "clip_threshold": 1.0, "warmup_init": False}
_RELATIVE |= {"scale_parameter": True, "relative_step": True}
_PENALTIES = {"l1": 0.0, "l2": 0.0}

_STATED: dict[str, dict[str, Any]] = {
    "torch.transformers.Adafactor": _RELATIVE | {"lr": None, "decay_rate": -0.8, "beta1": None},
    "paddle.SGD": _RATE,
    "paddle.Momentum": _RATE | {"momentum": 0.9, "use_nesterov": False},
    "paddle.Adagrad": {"epsilon": 1e-6, "initial_accumulator_value": 0.0},
    "paddle.Adadelta": _RATE | {"epsilon": 1e-6, "rho": 0.95},
    "paddle.Adam": _PADDLE_ADAM,
    "paddle.AdamW": _PADDLE_ADAM | {"weight_decay": 0.01},
    "paddle.Adamax": _PADDLE_ADAM,
    "paddle.RMSProp": {"rho": 0.95, "epsilon": 1e-6, "momentum": 0.0, "centered": False},
    "paddle.Lamb": _RATE
    | _BETAS
    | {"epsilon": 1e-6, "lamb_weight_decay": 0.01, "always_adapt": False},
    "paddle.NAdam": _PADDLE_ADAM | {"learning_rate": 0.002, "momentum_decay": 0.004},
    "paddle.RAdam": _PADDLE_ADAM,
    "paddle.ASGD": _RATE | {"batch_num": 1},
    "paddle.Rprop": _RATE | {"learning_rate_range": (1e-5, 50), "etas": (0.5, 1.2)},
    "mindspore.SGD": {"learning_rate": 0.1, "momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "mindspore.Momentum": {"use_nesterov": False},
    "mindspore.Adagrad": _RATE | {"accum": 0.1},
    "mindspore.Adadelta": {"learning_rate": 1.0, "rho": 0.9, "epsilon": 1e-6},
    "mindspore.Adam": _MINDSPORE_ADAM,
    "mindspore.LazyAdam": _MINDSPORE_ADAM,
    "mindspore.AdamWeightDecay": _MINDSPORE_ADAM | {"eps": 1e-6},
    "mindspore.AdaMax": _MINDSPORE_ADAM,
    "mindspore.RMSProp": {
        "learning_rate": 0.1,
        "decay": 0.9,
        "momentum": 0.0,
        "epsilon": 1e-10,
        "centered": False,
    },
    "mindspore.Lamb": _BETAS | {"eps": 1e-6},
    "mindspore.AdaFactor": _RELATIVE | {"learning_rate": None, "decay_rate": 0.8, "beta1": 0.9},
    "mindspore.FTRL": _RATE | _PENALTIES | {"initial_accum": 0.1, "lr_power": -0.5},
    "mindspore.ASGD": {"learning_rate": 0.1, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6},
    "mindspore.Rprop": {"learning_rate": 0.1, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0)},
    "mindspore.ProximalAdagrad": _RATE | _PENALTIES | {"accum": 0.1},
}


def defaults_of(framework: str, dialect: Dialect) -> Values:
    """Return the default of each of the dialect's arguments that has one."""
    stated = _STATED.get(f"{framework}.{dialect.name}")
    if stated is None:
        model = TORCH[dialect.name.removeprefix("experimental.")]
        stated = model.from_rule(model.rule(**model.fixed)) or {}
        if dialect is EXPERIMENTAL["experimental.SGD"]:
            del stated["lr"]
    stated = {"weight_decay": 0.0} | stated
    return {name: stated[name] for name in dialect.arguments if name in stated}
