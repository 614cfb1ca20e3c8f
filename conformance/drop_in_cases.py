"""Each class that has a drop-in, with settings that between them use every argument."""

import pkgutil
from typing import NamedTuple

import numpy as np

from conformance.problem import MATRICES, Problem
from polyopt.frameworks.catalogue import CLASSES
from polyopt.frameworks.paddle.optimizers import DIALECTS as PADDLE_DIALECTS
from polyopt.rules import has_coupled_decay


class Made(NamedTuple):
    """An object of a framework, to be made in that framework's process."""

    constructor: str
    arguments: tuple


def made(constructor, *arguments):
    return Made(constructor, arguments)


def resolved(arguments):
    return {
        name: pkgutil.resolve_name(x.constructor)(*x.arguments) if isinstance(x, Made) else x
        for name, x in arguments.items()
    }


class Setting(NamedTuple):
    """A native class and its arguments. The rate among them changes at each step, if it can."""

    name: str  # as in "paddle.AdamW"
    arguments: dict
    scheduled: bool = True
    # Why the native class cannot be the reference, if it cannot: a bug's key, or "no kernel".
    fault: str = ""

    @property
    def native(self):
        return CLASSES[self.name]

    @property
    def problem(self):
        shapes = {"shapes": MATRICES} if self.name == "torch.Muon" else {}
        coupled = has_coupled_decay(self.native.dialect.rule())
        coupled &= not self.arguments.get("decoupled_weight_decay")
        return Problem(
            scheduled=self.scheduled,
            decayed=coupled and bool(self.arguments.get("weight_decay")),
            extremes=not self._is_unsettled_by_extremes(),
            **shapes,
        )

    def _is_unsettled_by_extremes(self):
        return (
            self.name == "paddle.RAdam"  # Its kernel rectifies 2e-5 off at first.
            or "GlobalNorm" in repr(self.arguments)  # The large tensor would take the whole norm.
            # With decay as its only gradient, long steps take a weight to zero.
            or (self.name == "mindspore.Rprop" and self.arguments["step_sizes"][1] > 0.01)
        )


_ADAM = {"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
TORCH = {
    "SGD": [
        {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        {"lr": 0.05, "momentum": 0.8, "nesterov": True, "maximize": True},
        {"lr": 0.05},
    ],
    "Adam": [
        _ADAM | {"amsgrad": True},
        _ADAM | {"decoupled_weight_decay": True, "maximize": True},
        {"lr": 0.02},
    ],
    "AdamW": [_ADAM | {"amsgrad": True, "maximize": True}, {"lr": 0.02}],
    "Adamax": [_ADAM | {"maximize": True}, {"lr": 0.02}],
    "NAdam": [
        _ADAM | {"momentum_decay": 0.02},
        _ADAM | {"decoupled_weight_decay": True, "maximize": True},
        {"lr": 0.02},
    ],
    "RAdam": [_ADAM, _ADAM | {"decoupled_weight_decay": True, "maximize": True}, {"lr": 0.05}],
    "Adagrad": [
        {"lr": 0.1, "lr_decay": 0.02, "weight_decay": 0.1, "initial_accumulator_value": 0.2},
        {"lr": 0.1, "eps": 1e-6, "maximize": True},
    ],
    "Adadelta": [{"lr": 3.0, "rho": 0.8, "eps": 1e-4, "weight_decay": 0.1, "maximize": True}, {}],
    "RMSprop": [
        {"alpha": 0.9, "eps": 1e-6, "momentum": 0.7, "centered": True},
        {"weight_decay": 0.1, "maximize": True},
        {},
    ],
    "Rprop": [{"etas": (0.4, 1.3), "step_sizes": (1e-4, 0.05), "maximize": True}, {}],
    "ASGD": [
        {"lr": 0.05, "lambd": 0.1, "alpha": 0.5, "t0": 20, "weight_decay": 0.1, "maximize": True},
        {"lr": 0.05},
    ],
    "Adafactor": [
        {"lr": 0.2, "beta2_decay": -0.5, "eps": (1e-3, 0.3), "d": 1.2, "weight_decay": 0.1},
        {"lr": 0.03, "maximize": True},
    ],
    "Muon": [
        {"lr": 0.02, "momentum": 0.8, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"lr": 0.02, "weight_decay": 0, "ns_coefficients": (2, -1.5, 0.5), "ns_steps": 3, "eps": 9},
        {"lr": 0.02},
    ],
    "SparseAdam": [{"lr": 0.02, "betas": (0.8, 0.95), "eps": 1e-6, "maximize": True}, {"lr": 0.02}],
    "transformers.Adafactor": [
        {"lr": 0.03, "relative_step": False, "beta1": 0.8, "weight_decay": 0.1},
        {"lr": 0.03, "relative_step": False, "scale_parameter": False, "clip_threshold": 0.7},
        {"eps": (1e-8, 0.3), "decay_rate": -0.5},
        {"warmup_init": True},
    ],
}


def torch_setting(name, arguments):
    return Setting(f"torch.{name}", arguments, "lr" in arguments or "transformers" not in name)


def is_not_p1(name):
    return name != "p1"


def is_vector(param):
    return param.ndim == 1


PADDLE_BETAS = {"beta1": 0.75, "beta2": 0.9375, "epsilon": 1e-4}
DECAY = {"weight_decay": 0.05}
_L1, _L2 = ({"weight_decay": made(f"paddle.regularizer.{x}Decay", 0.05)} for x in ("L1", "L2"))


def _clip(kind, *limits):
    return {"grad_clip": made(f"paddle.nn.ClipGradBy{kind}", *limits)}


PADDLE = [
    ("SGD", DECAY),
    ("SGD", _L1 | _clip("Value", 0.3, -0.1)),
    ("Momentum", {"momentum": 0.7, "use_nesterov": True, **DECAY}),
    ("Momentum", {"momentum": 0.0, **_L1}),
    ("Momentum", {"use_multi_tensor": True, **_L2}),
    ("Adagrad", {"epsilon": 1e-3, "initial_accumulator_value": 0.2, **DECAY}),
    ("Adadelta", {"epsilon": 1e-2, "rho": 0.8, **DECAY}),
    ("Adam", {"amsgrad": True, "name": "mine", **PADDLE_BETAS, **DECAY}),
    ("Adam", {"use_multi_tensor": True, "multi_precision": True, "lazy_mode": True}),
    ("Adam", _L1 | _clip("GlobalNorm", 0.5)),
    ("Adam", _L2 | _clip("Norm", 0.5)),
    ("Adam", _clip("Value", 0.2)),
    ("AdamW", {"amsgrad": True, "weight_decay": 0.3, **PADDLE_BETAS}),
    ("AdamW", {"weight_decay": 0.3, "apply_decay_param_fun": is_not_p1}),
    ("Adamax", PADDLE_BETAS | DECAY),
    ("RMSProp", {"rho": 0.8, "epsilon": 1e-3, "momentum": 0.6, "centered": True, **DECAY}),
    ("Lamb", {"lamb_weight_decay": 0.1, **PADDLE_BETAS}),
    ("Lamb", {"exclude_from_weight_decay_fn": is_vector}),
    ("Lamb", {"lamb_weight_decay": 0.0, "always_adapt": True}),
    ("NAdam", {"momentum_decay": 0.05, **PADDLE_BETAS, **DECAY}),
    ("RAdam", PADDLE_BETAS | DECAY),
    ("ASGD", {"batch_num": 3, **DECAY}),
    ("Rprop", {"learning_rate_range": (1e-3, 0.05), "etas": (0.4, 1.5)}),
    *((name, {}) for name in PADDLE_DIALECTS),
]


def paddle_setting(name, arguments):
    common = {"learning_rate": 1.0 if name == "Adadelta" else 0.01}
    if "beta2" in PADDLE_DIALECTS[name].arguments:
        # The native kernels round 0.999 to float32, which alone moves their state by 1.3e-5.
        common["beta2"] = float(np.float32(0.999))
    return Setting(f"paddle.{name}", common | arguments, name != "Rprop")  # It takes no scheduler.


def mindspore_setting(name, arguments, fault=""):
    """The rate is a list, which starts from "rate", unless "learning_rate" fixes it."""
    scheduled = "rate" in arguments
    arguments = {("learning_rate" if key == "rate" else key): x for key, x in arguments.items()}
    return Setting(f"mindspore.{name}", arguments, scheduled, fault)


def with_rate_list(setting, problem):
    """Return a setting's arguments as MindSpore takes them."""
    if not problem.scheduled:
        return setting.arguments
    rate = setting.arguments["learning_rate"]
    rates = [rate * problem.factor(step) for step in range(problem.steps)]
    return setting.arguments | {"learning_rate": rates}


_LIST = {"rate": 0.05}
_DECAYED = _LIST | DECAY
_SCALED = _DECAYED | {"loss_scale": 3.0}
_MANUAL = {"relative_step": False}
MINDSPORE = [
    ("SGD", _SCALED | {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", _LIST),
    ("SGD", _DECAYED | {"momentum": 0.8, "nesterov": True}),
    ("Momentum", _SCALED | {"momentum": 0.9}),
    ("Adagrad", _LIST | {"accum": 0.0}),
    ("Adagrad", _SCALED),
    ("Adadelta", _SCALED | {"rate": 2.0, "rho": 0.8, "epsilon": 1e-4}),
    ("Adam", _LIST),
    ("Adam", _SCALED | {"beta1": 0.8, "beta2": 0.95, "eps": 1e-3, "use_amsgrad": True}),
    ("Adam", _DECAYED | {"use_nesterov": True, "use_lazy": True}),
    ("Adam", _DECAYED | {"use_offload": True}),
    ("LazyAdam", _SCALED | {"use_nesterov": True}),
    ("AdamWeightDecay", _DECAYED),
    ("AdaMax", _SCALED | {"eps": 1e-3}),
    ("RMSProp", _SCALED | {"centered": True, "momentum": 0.5, "epsilon": 1e-3}),
    ("AdaFactor", DECAY),
    (
        "AdaFactor",
        _DECAYED | _MANUAL | {"scale_parameter": False, "beta1": None, "decay_rate": 0.5},
    ),
    ("AdaFactor", _MANUAL | {"learning_rate": 0.05, "eps": (1e-8, 0.5), "clip_threshold": 0.7}),
    ("FTRL", DECAY | {"learning_rate": 0.05, "l2": 0.1, "loss_scale": 3.0}),
    ("FTRL", {"learning_rate": 0.05, "lr_power": -0.7, "initial_accum": 0.3}),
    ("ASGD", _DECAYED | {"t0": 20.0, "lambd": 0.01}),
    ("Rprop", _DECAYED | {"step_sizes": (1e-3, 0.1)}),
    ("ProximalAdagrad", _SCALED | {"l1": 0.001, "l2": 0.1}),
    ("Momentum", _DECAYED | {"momentum": 0.9, "use_nesterov": True}, "nesterov"),
    ("RMSProp", _LIST | {"momentum": 0.5, "epsilon": 1e-3}, "two_epsilons"),
    ("FTRL", {"learning_rate": 0.05, "l1": 0.1}, "negative_l1"),
    ("Adam", _LIST | {"use_nesterov": True, "use_amsgrad": True}, "nesterov_with_amsgrad"),
    ("AdaFactor", {"loss_scale": 1024.0, "eps": (1e-8, 1e-3)}, "loss_scale"),
    ("Lamb", _DECAYED, "no kernel"),
    ("Lamb", _LIST | {"beta2": 0.9, "eps": 1e-3}, "no kernel"),
]

SETTINGS = {
    "torch": [torch_setting(name, each) for name, rows in TORCH.items() for each in rows],
    "paddle": [paddle_setting(*row) for row in PADDLE],
    "mindspore": [mindspore_setting(*row) for row in MINDSPORE],
}


def numbered(names):
    """Return test names: each name with its number among its equals."""
    return [f"{name}-{names[:at].count(name)}" for at, name in enumerate(names)]
