"""The classes of `torch.optim`, and Hugging Face's Adafactor. Arguments are group keys."""

from dataclasses import replace
from typing import Any

from polyopt import rules
from polyopt.model.dialect import Bug, Dialect, Values, index, native_for, same
from polyopt.model.entries import Count, Scalar, Stored
from polyopt.rule import Rule, with_options

STEP = Count("step")

_COMMON = ("lr", "weight_decay", "maximize")
_ADAM = (*_COMMON, "betas", "eps", "decoupled_weight_decay")
_MOMENTS = (Stored("exp_avg", "first_moment"), Stored("exp_avg_sq", "second_moment"))
_ADAM_ENTRIES = (STEP, *_MOMENTS, Stored("max_exp_avg_sq", "max_second_moment"))

# The learning rate that Hugging Face and MindSpore build into their relative step.
RELATIVE_LR = 1e-2
RELATIVE_DEFAULTS: Values = {"eps": (1e-30, 1e-3), "clip_threshold": 1.0, "warmup_init": False}
RELATIVE_DEFAULTS |= {"scale_parameter": True, "relative_step": True}

# Group keys that only pick an implementation, with their defaults.
IMPLEMENTATION_FLAGS = {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
}
# Arguments that checkpoints from earlier releases of torch lack.
LATE_ARGUMENTS = frozenset(
    {"maximize", "decoupled_weight_decay", "initial_accumulator_value", "adjust_lr_fn"}
)


def _with_coarse_epsilon(rule: Any, dtype: str) -> Any:
    """Adafactor takes its default epsilon from each parameter's stored type."""
    coarse = {"float16": 2**-10, "bfloat16": 2**-7}.get(dtype)
    unstated = coarse and rule.eps[0] is None
    return with_options(rule, {"eps": (coarse, rule.eps[1])}) if unstated else rule


def _with_defaults(dialect: Dialect) -> Dialect:
    """The rules have torch's defaults."""
    own = dialect.from_rule(dialect.rule(**dialect.fixed))
    return replace(dialect, defaults=dialect.defaults or own or {})


_CLASSES = (
    Dialect(
        "SGD",
        rules.SGD,
        same(*_COMMON, "momentum", "dampening", "nesterov"),
        (Stored("momentum_buffer", "gradient_trace"),),
        accepts=lambda rule: not rule.nesterov or (rule.momentum > 0 and not rule.dampening),
    ),
    Dialect("Adam", rules.Adam, same(*_ADAM, "amsgrad"), _ADAM_ENTRIES),
    Dialect(
        "AdamW",
        rules.AdamW,
        same(*_ADAM, "amsgrad"),
        _ADAM_ENTRIES,
        accepts=lambda rule: rule.decoupled_weight_decay,
    ),
    Dialect(
        "SparseAdam",
        rules.Adam,
        same("lr", "betas", "eps", "maximize"),
        (Count("step", dtype="int"), *_MOMENTS),
        fixed={"eps_before_correction": True},
        lazy=True,
        only_sparse=True,
        avoided="it takes no dense gradients",
    ),
    Dialect(
        "Adamax",
        rules.Adamax,
        same(*_COMMON, "betas", "eps"),
        (STEP, Stored("exp_avg", "first_moment"), Stored("exp_inf", "infinity_norm")),
    ),
    Dialect(
        "NAdam",
        rules.NAdam,
        same(*_ADAM, "momentum_decay"),
        (STEP, Scalar("mu_product", "momentum_product"), *_MOMENTS),
    ),
    Dialect("RAdam", rules.RAdam, same(*_ADAM), (STEP, *_MOMENTS)),
    Dialect(
        "Adagrad",
        rules.Adagrad,
        same(*_COMMON, "lr_decay", "initial_accumulator_value", "eps"),
        (STEP, Stored("sum", "square_sum")),
    ),
    Dialect(
        "Adadelta",
        rules.Adadelta,
        same(*_COMMON, "rho", "eps"),
        (STEP, Stored("square_avg", "square_average"), Stored("acc_delta", "delta_average")),
    ),
    Dialect(
        "RMSprop",
        rules.RMSprop,
        same(*_COMMON, "alpha", "eps", "momentum", "centered"),
        (
            STEP,
            Stored("square_avg", "square_average"),
            Stored("momentum_buffer", "update_trace"),
            Stored("grad_avg", "gradient_average"),
        ),
    ),
    Dialect(
        "Rprop",
        rules.Rprop,
        same("lr", "etas", "step_sizes", "maximize"),
        (STEP, Stored("prev", "last_gradient"), Stored("step_size", "step_length")),
    ),
    Dialect(
        "ASGD",
        rules.ASGD,
        same(*_COMMON, "lambd", "alpha", "t0"),
        (
            STEP,
            Scalar("eta", "next_rate"),
            Scalar("mu", "next_weight"),
            Stored("ax", "param_average"),
        ),
    ),
    Dialect(
        "Adafactor",
        rules.Adafactor,
        same(*_COMMON, "beta2_decay", "eps", "d"),
        (
            STEP,
            Stored("row_var", "row_squares"),
            Stored("col_var", "column_squares"),
            Stored("variance", "square_average"),
        ),
        accepts=lambda rule: rule.d >= 1,
        for_dtype=_with_coarse_epsilon,
    ),
    Dialect(
        "Muon",
        rules.Muon,
        same("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps")
        | same("adjust_lr_fn"),
        (Stored("momentum_buffer", "gradient_average"),),
        fixed={"ns_dtype": "bfloat16"},
        accepts=lambda rule: (
            rule.adjust_lr_fn in (None, "original", "match_rms_adamw")
            and rule.table == [rule.ns_coefficients] * rule.ns_steps
        ),
        obstacle=lambda rule, param: None if len(param.shape) == 2 else "it takes only matrices",
    ),
    Dialect(
        "transformers.Adafactor",
        rules.Adafactor,
        same(
            "lr", "eps", "beta1", "weight_decay", "scale_parameter", "relative_step", "warmup_init"
        )
        | {"clip_threshold": "d", "decay_rate": "beta2_decay"},
        (
            Count("step", dtype="int"),
            Stored("exp_avg", "update_average"),
            Stored("exp_avg_sq_row", "row_squares", drop_axis=-1),
            Stored("exp_avg_sq_col", "column_squares", drop_axis=-2),
            Stored("exp_avg_sq", "square_average"),
            Stored("RMS", "param_rms", placeholder=()),
        ),
        fixed={"eps_added_to_squares": True, "scale_weight_decay": True, "keep_rms": True},
        to_options=lambda options: {"lr": RELATIVE_LR} if options["relative_step"] else {},
        accepts=lambda rule: rule.eps[0] is not None,
        module="transformers",
        defaults=RELATIVE_DEFAULTS | {"lr": None, "decay_rate": -0.8, "beta1": None},
    ),
)
DIALECTS = index(
    *map(_with_defaults, _CLASSES),
    module="torch.optim",
    immaterial=tuple(IMPLEMENTATION_FLAGS),
    half_state="weight",
)


def own_dialect(rule: Rule, lazy: bool) -> Dialect | None:
    """Return the class under whose keys `polyopt_torch.Optimizer` saves a group."""
    sparse = DIALECTS["SparseAdam"]
    return sparse if lazy and sparse.from_rule(rule) else native_for(DIALECTS, rule)


# Each key names the conformance test that fails once the framework fixes the bug.
BUGS = {
    "fused_strides": Bug(
        ("Adam",),
        "With `fused=True` it pairs the wrong elements when a parameter's strides differ from "
        "its gradient's.",
    ),
    "fused_versions": Bug(
        ("Adam",), "With `fused=True` it does not advance the parameters' version counters."
    ),
    "muon_momentum": Bug(
        ("Muon",),
        "With `nesterov=False` it normalizes the momentum of a bfloat16 parameter in place.",
    ),
    "sharded_adafactor": Bug(("Adafactor",), "It raises under FSDP2."),
    "rounded_on_loading": Bug(
        ("NAdam", "transformers.Adafactor"),
        "Loading rounds float32 state to a half-precision parameter's type.",
    ),
}
