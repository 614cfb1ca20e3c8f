"""The optimizers of `mindspore.nn` and `mindspore.experimental.optim`.

A key that is not shared is the prefix of a parameter's name.
"""

from typing import Any

from polyopt import rules
from polyopt.dialects.dialect import Dialect, Values, index, same
from polyopt.dialects.entries import (
    Count,
    Derived,
    FirstStepFlag,
    Power,
    Scalar,
    Stored,
    beta1,
    beta2,
)
from polyopt.dialects.torch import DIALECTS as TORCH
from polyopt.dialects.torch import RELATIVE_RATE

STEP = Count("global_step", shape=(1,), dtype="int32", shared=True)

_COMMON = {"learning_rate": "lr"} | same("weight_decay")
_ADAM = _COMMON | {"beta1": "betas.0", "beta2": "betas.1", "eps": "eps"}
_NESTEROV = {"use_nesterov": "nesterov"}
_MOMENTS = (Stored("moment1.", "first_moment"), Stored("moment2.", "second_moment"))
_SGD_ENTRIES = (
    Stored("accum.", "gradient_trace", placeholder="param"),
    FirstStepFlag("stat.", shape="param", dtype=None),
)
_MOMENTUM = Derived("momentum", lambda rule, step: rule.momentum, shared=True)
_ADADELTA_ENTRIES = (Stored("accum.", "square_average"), Stored("accum_update.", "delta_average"))
_RPROP_ENTRIES = (Stored("prev.", "last_gradient"), Stored("step_size.", "step_length"))
_ASGD_SCALARS = (Scalar("mu_", "next_weight"), Scalar("eta_", "next_rate"))
_ACCUMULATOR = Stored("accum.", "square_sum")


def _powers(*shape: int) -> tuple[Power, Power]:
    return (
        Power("beta1_power", beta1, shape=shape, shared=True),
        Power("beta2_power", beta2, shape=shape, shared=True),
    )


def _adafactor_options(options: Values) -> Values:
    changes = {"beta2_decay": -options["beta2_decay"], "beta1": options["beta1"] or None}
    return changes | ({"lr": RELATIVE_RATE} if options["relative_step"] else {})


NN = index(
    Dialect(
        "SGD",
        rules.SGD,
        _COMMON | same("momentum", "dampening", "nesterov"),
        (STEP, _MOMENTUM, *_SGD_ENTRIES),
        accepts=TORCH["SGD"].accepts,
    ),
    Dialect(
        "Momentum",
        rules.SGD,
        _COMMON | same("momentum") | _NESTEROV,
        (STEP, _MOMENTUM, Stored("moments.", "gradient_trace", placeholder="param")),
        fixed={"keep_buffer": True},
        mishandled={"use_nesterov": False},
    ),
    Dialect(
        "Adagrad",
        rules.Adagrad,
        _COMMON | {"accum": "initial_accumulator_value"},
        (STEP, _ACCUMULATOR),
        fixed={"eps": 1e-8, "eps_inside_root": True},
        mishandled={"update_slots": True},
    ),
    Dialect(
        "Adadelta",
        rules.Adadelta,
        _COMMON | {"rho": "rho", "epsilon": "eps"},
        (STEP, *_ADADELTA_ENTRIES),
    ),
    Dialect(
        "Adam",
        rules.Adam,
        _ADAM | _NESTEROV | {"use_amsgrad": "amsgrad"},
        (STEP, *_powers(), *_MOMENTS, Stored("vhat.", "max_second_moment")),
        fixed={"eps_before_correction": True},
    ),
    Dialect(
        "LazyAdam",
        rules.Adam,
        _ADAM | _NESTEROV,
        (STEP, *_powers(1), *_MOMENTS),
        fixed={"eps_before_correction": True},
        lazy=True,
    ),
    Dialect(
        "AdamWeightDecay",
        rules.AdamW,
        _ADAM,
        (STEP, Stored("adam_m.", "first_moment"), Stored("adam_v.", "second_moment")),
        fixed={"bias_correction": False},
    ),
    Dialect(
        "AdaMax",
        rules.Adamax,
        _ADAM,
        (STEP, _powers(1)[0], _MOMENTS[0], Stored("moment2.", "infinity_norm")),
        fixed={"eps_added_to": "divisor"},
    ),
    Dialect(
        "RMSProp",
        rules.RMSprop,
        _COMMON | {"decay": "alpha", "epsilon": "eps"} | same("momentum", "centered"),
        (
            STEP,
            Stored("mean_grad.", "gradient_average"),
            Stored("mean_square.", "square_average"),
            Stored("moment.", "update_trace", placeholder="param"),
        ),
        fixed={"eps_inside_root": True, "lr_in_momentum": True, "initial_accumulator_value": 1.0},
        mishandled={"centered": True},
    ),
    Dialect(
        "Lamb",
        rules.Lamb,
        _ADAM,
        (STEP, Stored("lamb_m.", "first_moment"), Stored("lamb_v.", "second_moment")),
        fixed={"always_adapt": True},
    ),
    Dialect(
        "AdaFactor",
        rules.Adafactor,
        _COMMON
        | {"clip_threshold": "d", "decay_rate": "beta2_decay"}
        | same("eps", "beta1", "scale_parameter", "relative_step", "warmup_init"),
        (
            STEP,
            Count("afactor_step", shape=(1,), shared=True),
            Stored("exp_avg.", "update_average"),
            Stored("exp_avg_sq_row_", "row_squares", drop_axis=-1, placeholder=(1,)),
            Stored("exp_avg_sq_col_", "column_squares", drop_axis=-2, placeholder=(1,)),
            Stored("exp_avg_sq_", "square_average", placeholder=(1,)),
        ),
        fixed={"eps_added_to_squares": True, "scale_weight_decay": True},
        to_options=_adafactor_options,
        to_arguments=lambda arguments: {"decay_rate": -arguments["decay_rate"]},
        accepts=lambda rule: rule.eps[0] is not None,
        mishandled={"loss_scale": 1.0},
    ),
    Dialect(
        "FTRL",
        rules.FTRL,
        _COMMON | {"initial_accum": "initial_accumulator_value"} | same("lr_power", "l1", "l2"),
        (STEP, Stored("moments.", "square_sum"), Stored("linear.", "linear_term")),
        mishandled={"l1": 0.0},
    ),
    Dialect(
        "ASGD",
        rules.ASGD,
        _COMMON | same("lambd", "alpha", "t0"),
        (STEP, *_ASGD_SCALARS, Stored("ax_.", "param_average")),
    ),
    Dialect("Rprop", rules.Rprop, _COMMON | same("etas", "step_sizes"), (STEP, *_RPROP_ENTRIES)),
    Dialect(
        "ProximalAdagrad",
        rules.ProximalAdagrad,
        _COMMON | {"accum": "initial_accumulator_value"} | same("l1", "l2"),
        (STEP, _ACCUMULATOR),
    ),
)


def _like_torch(name: str, *entries: Any, lacks: tuple[str, ...] = (), **more: Any) -> Dialect:
    model = TORCH[name]
    absent = {"decoupled_weight_decay", *lacks}
    arguments = {key: option for key, option in model.arguments.items() if key not in absent}
    return Dialect(f"experimental.{name}", model.rule, arguments, entries, **more)


_STEP_T = Count("step_t", dtype="int32", shared=True)
_AVERAGES = (Stored("exp_avg.", "first_moment"), Stored("exp_avg_sq.", "second_moment"))
_ADAM_ENTRIES = (
    Count("state_step", dtype="int32", shared=True),
    *_AVERAGES,
    Stored("max_exp_avg_sq.", "max_second_moment", placeholder="param"),
)

EXPERIMENTAL = index(
    _like_torch("SGD", *_SGD_ENTRIES, accepts=TORCH["SGD"].accepts),
    _like_torch(
        "Adam", *_ADAM_ENTRIES, fixed={"eps_before_correction": True}, mishandled={"amsgrad": False}
    ),
    _like_torch("AdamW", *_ADAM_ENTRIES),
    _like_torch("Adamax", _STEP_T, _AVERAGES[0], Stored("exp_inf.", "infinity_norm")),
    _like_torch(
        "NAdam", _STEP_T, *_AVERAGES, Scalar("mu_product_", "momentum_product"), lacks=("maximize",)
    ),
    _like_torch("RAdam", _STEP_T, *_AVERAGES, lacks=("maximize",)),
    _like_torch("Adagrad", _STEP_T, _ACCUMULATOR),
    _like_torch("Adadelta", *_ADADELTA_ENTRIES),
    _like_torch(
        "RMSprop",
        Stored("mean_grad.", "gradient_average", placeholder="param"),
        Stored("mean_square.", "square_average"),
        Stored("moment.", "update_trace", placeholder="param"),
    ),
    _like_torch("ASGD", _STEP_T, *_ASGD_SCALARS, Stored("ax.", "param_average")),
    _like_torch("Rprop", _STEP_T, *_RPROP_ENTRIES),
)

DIALECTS = NN | EXPERIMENTAL
