"""The optimizers of `mindspore.nn`, `experimental.optim` and `mint.optim`.

A key that is not shared is the prefix of a parameter's name.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from polyopt import rules
from polyopt.frameworks.torch.optimizers import DIALECTS as TORCH
from polyopt.frameworks.torch.optimizers import RELATIVE_DEFAULTS, RELATIVE_LR
from polyopt.model.dialect import WARNS, Bug, Dialect, Values, index, native_for, same
from polyopt.model.entries import (
    Count,
    Derived,
    FirstStepFlag,
    Power,
    Scalar,
    Stored,
    beta1,
    beta2,
)
from polyopt.rule import Rule, differences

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
_USUAL_BETAS: Values = {"beta1": 0.9, "beta2": 0.999}
_USUAL = _USUAL_BETAS | {"learning_rate": 0.001, "eps": 1e-8}
_USUAL |= {"use_nesterov": False, "use_amsgrad": False}
_UNPENALIZED = {"learning_rate": 0.001, "l1": 0.0, "l2": 0.0}
SET_BY_FIRST_STEP = ("step_size.", "eta_")  # Rprop and ASGD start these from the learning rate.
NO_KERNEL = ("Lamb",)  # Their step raises on the CPU.


def _powers(*shape: int) -> tuple[Power, Power]:
    return (
        Power("beta1_power", beta1, shape=shape, shared=True),
        Power("beta2_power", beta2, shape=shape, shared=True),
    )


def _adafactor_options(options: Values) -> Values:
    changes = {"beta2_decay": -options["beta2_decay"], "beta1": options["beta1"] or None}
    return changes | ({"lr": RELATIVE_LR} if options["relative_step"] else {})


NN = index(
    Dialect(
        "SGD",
        rules.SGD,
        _COMMON | same("momentum", "dampening", "nesterov"),
        (STEP, _MOMENTUM, *_SGD_ENTRIES),
        accepts=TORCH["SGD"].accepts,
        defaults={"learning_rate": 0.1, "momentum": 0.0, "dampening": 0.0, "nesterov": False},
    ),
    Dialect(
        "Momentum",
        rules.SGD,
        _COMMON | same("momentum") | _NESTEROV,
        (STEP, _MOMENTUM, Stored("moments.", "gradient_trace", placeholder="param")),
        fixed={"keep_buffer": True},
        mishandled={"use_nesterov": False},
        defaults={"use_nesterov": False},
    ),
    Dialect(
        "Adagrad",
        rules.Adagrad,
        _COMMON | {"accum": "initial_accumulator_value"},
        (STEP, _ACCUMULATOR),
        fixed={"eps": 1e-8, "eps_inside_root": True},
        mishandled={"update_slots": True},
        defaults={"learning_rate": 0.001, "accum": 0.1},
    ),
    Dialect(
        "Adadelta",
        rules.Adadelta,
        _COMMON | {"rho": "rho", "epsilon": "eps"},
        (STEP, *_ADADELTA_ENTRIES),
        defaults={"learning_rate": 1.0, "rho": 0.9, "epsilon": 1e-6},
    ),
    Dialect(
        "Adam",
        rules.Adam,
        _ADAM | _NESTEROV | {"use_amsgrad": "amsgrad"},
        (STEP, *_powers(), *_MOMENTS, Stored("vhat.", "max_second_moment", optional=True)),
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
        defaults=_USUAL | {"eps": 1e-6},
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
            Stored("mean_grad.", "gradient_average", optional=True),
            Stored("mean_square.", "square_average"),
            Stored("moment.", "update_trace", placeholder="param"),
        ),
        fixed={"eps_inside_root": True, "lr_in_momentum": True, "initial_accumulator_value": 1.0},
        mishandled={"centered": True},
        defaults={"learning_rate": 0.1, "decay": 0.9, "momentum": 0.0, "epsilon": 1e-10}
        | {"centered": False},
    ),
    Dialect(
        "Lamb",
        rules.Lamb,
        _ADAM,
        (STEP, Stored("lamb_m.", "first_moment"), Stored("lamb_v.", "second_moment")),
        fixed={"always_adapt": True},
        defaults=_USUAL_BETAS | {"eps": 1e-6},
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
            Stored("exp_avg.", "update_average", optional=True),
            Stored("exp_avg_sq_row_", "row_squares", drop_axis=-1, placeholder=(1,)),
            Stored("exp_avg_sq_col_", "column_squares", drop_axis=-2, placeholder=(1,)),
            Stored("exp_avg_sq_", "square_average", placeholder=(1,)),
        ),
        fixed={"eps_added_to_squares": True, "scale_weight_decay": True},
        to_options=_adafactor_options,
        to_arguments=lambda x: {"decay_rate": -x["decay_rate"], "beta1": x["beta1"] or 0.0},
        accepts=lambda rule: rule.eps[0] is not None,
        mishandled={"loss_scale": 1.0},
        defaults=RELATIVE_DEFAULTS | {"learning_rate": None, "decay_rate": 0.8, "beta1": 0.9},
        per_group=(),
    ),
    Dialect(
        "FTRL",
        rules.FTRL,
        _COMMON | {"initial_accum": "initial_accumulator_value"} | same("lr_power", "l1", "l2"),
        (STEP, Stored("moments.", "square_sum"), Stored("linear.", "linear_term")),
        mishandled={"l1": 0.0},
        defaults=_UNPENALIZED | {"initial_accum": 0.1, "lr_power": -0.5},
        per_group=("weight_decay",),
    ),
    Dialect(
        "ASGD",
        rules.ASGD,
        _COMMON | same("lambd", "alpha", "t0"),
        (STEP, *_ASGD_SCALARS, Stored("ax_.", "param_average")),
        defaults={"learning_rate": 0.1, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6},
    ),
    Dialect(
        "Rprop",
        rules.Rprop,
        _COMMON | same("etas", "step_sizes"),
        (STEP, *_RPROP_ENTRIES),
        defaults={"learning_rate": 0.1, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50.0)},
    ),
    Dialect(
        "ProximalAdagrad",
        rules.ProximalAdagrad,
        _COMMON | {"accum": "initial_accumulator_value"} | same("l1", "l2"),
        (STEP, _ACCUMULATOR),
        defaults=_UNPENALIZED | {"accum": 0.1},
    ),
    module="mindspore.nn",
    defaults=_USUAL,
    immaterial=("use_locking", "use_offload", "compression"),
    per_group=("lr", "weight_decay"),
    one_count=True,
)


def _like_torch(name: str, *entries: Any, lacks: tuple[str, ...] = (), **more: Any) -> Dialect:
    model = TORCH[name.partition(".")[2]]
    absent = {"decoupled_weight_decay", *lacks}
    arguments = {key: option for key, option in model.arguments.items() if key not in absent}
    defaults = {k: x for k, x in model.defaults.items() if (model.name, k) != ("SGD", "lr")}
    if any(isinstance(entry, Scalar) for entry in entries):
        more["obstacle"] = lambda rule, param: "it does not load all of its state"
    return Dialect(name, model.rule, arguments, entries, defaults=defaults, one_count=True, **more)


_STEP_T = Count("step_t", dtype="int32", shared=True)
_AVERAGES = (Stored("exp_avg.", "first_moment"), Stored("exp_avg_sq.", "second_moment"))
_ADAM_ENTRIES = (
    Count("state_step", dtype="int32", shared=True),
    *_AVERAGES,
    Stored("max_exp_avg_sq.", "max_second_moment", placeholder="param"),
)

EXPERIMENTAL = index(
    _like_torch("experimental.SGD", *_SGD_ENTRIES, accepts=TORCH["SGD"].accepts),
    _like_torch(
        "experimental.Adam",
        *_ADAM_ENTRIES,
        fixed={"eps_before_correction": True},
        mishandled={"amsgrad": False},
    ),
    _like_torch("experimental.AdamW", *_ADAM_ENTRIES),
    _like_torch("experimental.Adamax", _STEP_T, _AVERAGES[0], Stored("exp_inf.", "infinity_norm")),
    _like_torch(
        "experimental.NAdam",
        _STEP_T,
        *_AVERAGES,
        Scalar("mu_product_", "momentum_product"),
        lacks=("maximize",),
    ),
    _like_torch("experimental.RAdam", _STEP_T, *_AVERAGES, lacks=("maximize",)),
    _like_torch("experimental.Adagrad", _STEP_T, _ACCUMULATOR),
    _like_torch("experimental.Adadelta", *_ADADELTA_ENTRIES),
    _like_torch(
        "experimental.RMSprop",
        Stored("mean_grad.", "gradient_average", placeholder="param"),
        Stored("mean_square.", "square_average"),
        Stored("moment.", "update_trace", placeholder="param"),
    ),
    _like_torch("experimental.ASGD", _STEP_T, *_ASGD_SCALARS, Stored("ax.", "param_average")),
    _like_torch("experimental.Rprop", _STEP_T, *_RPROP_ENTRIES),
    module="mindspore.experimental.optim",
)

# `FusedAdamW` has the keys of `AdamW`.
_MINT_STATE = (*_AVERAGES, Stored("max_exp_avg_sq.", "max_second_moment", optional=True))
MINT = index(
    # It never stores the maximum, so with `amsgrad` it is plain Adam.
    _like_torch(
        "mint.Adam",
        Count("state_step", shape=(1,), shared=True),
        *_MINT_STATE,
        accepts=lambda rule: not rule.amsgrad,
        mishandled={"amsgrad": False},
    ),
    _like_torch("mint.AdamW", Count("state_step", -1, shape=(1,), shared=True), *_MINT_STATE),
    _like_torch(
        "mint.SGD",
        _STEP_T,
        Stored("momentum_buf.", "gradient_trace", placeholder="param"),
        accepts=TORCH["SGD"].accepts,
    ),
    module="mindspore.mint.optim",
    avoided="it is made for Ascend alone",
    has_drop_in=False,
)

DIALECTS = NN | EXPERIMENTAL | MINT

_FORMERS = _COMMON | same("betas", "eps")
FORMERS = index(
    # It has the keys of `AdamWeightDecay`, and unlike that corrects the bias.
    Dialect("mindformers.AdamW", rules.AdamW, _FORMERS, NN["AdamWeightDecay"].entries),
    Dialect(
        "mindformers.FusedAdamW",
        rules.AdamW,
        _FORMERS | same("amsgrad", "maximize"),
        (replace(STEP, offset=-1), *_MINT_STATE),
    ),
    module="mindformers.core.optim",
    defaults={"learning_rate": 0.001, "betas": (0.9, 0.999), "eps": 1e-8}
    | {"amsgrad": False, "maximize": False},
    immaterial=("swap", "use_fused"),
    per_group=("lr", "weight_decay"),
    one_count=True,
    half_state="float32",
    library=True,
    has_drop_in=False,
)


def own_dialect(rules: Sequence[Rule]) -> Dialect | None:
    """Return the class under whose keys `polyopt_mindspore.Optimizer` saves these groups."""
    uniform = {name for rule in rules for name in differences(rule, rules[0])} <= {"weight_decay"}
    return native_for(NN | EXPERIMENTAL if uniform else EXPERIMENTAL, *rules)


# Each key names the conformance test that fails once the framework fixes the bug.
BUGS = {
    "nesterov": Bug(("Momentum",), "`use_nesterov=True` gives plain momentum.", WARNS),
    "two_epsilons": Bug(
        ("RMSProp",),
        "Unless `centered=True`, most elements get epsilon outside the square root, and the "
        "last few get it inside.",
        "Epsilon is inside, as documented. " + WARNS,
    ),
    "negative_l1": Bug(
        ("FTRL",), "With `l1 > 0` it takes the sign of a negative linear term for +1.", WARNS
    ),
    "nesterov_with_amsgrad": Bug(("Adam",), "`use_amsgrad=True` turns `use_nesterov` off."),
    "loss_scale": Bug(("AdaFactor",), "It ignores `loss_scale`.", WARNS),
    "group_decay": Bug(("AdaFactor",), "It ignores a group's `weight_decay`."),
    "half_state": Bug(
        ("AdaFactor",),
        "Its state for a float16 parameter is float16, which underflows for small gradients.",
        "`Optimizer` keeps float32 state. The drop-in keeps the native type.",
    ),
    "centralization": Bug(
        ("AdamWeightDecay", "AdaFactor", "Adam"),
        "It ignores `grad_centralization` (`Adam` only with `use_offload=True`).",
    ),
    "update_slots": Bug(
        ("Adagrad",), "It ignores `update_slots=False`.", "The drop-in refuses that value."
    ),
    "repeated_rows": Bug(
        ("LazyAdam",),
        'A row repeated in a sparse gradient is summed only after `target = "CPU"`.',
    ),
    "amsgrad": Bug(("experimental.Adam",), "It ignores `amsgrad=True`.", WARNS),
    "unsaved_scalars": Bug(
        ("experimental.NAdam", "experimental.ASGD"),
        "Its checkpoint lacks the scalar state, so a run resumes wrongly.",
        "Such a file is refused; `export` reads the live state.",
    ),
}
