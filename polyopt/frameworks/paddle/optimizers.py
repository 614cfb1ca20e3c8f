"""The classes of `paddle.optimizer`. A key is the kind in `<owner>_<kind>_<counter>`.

"weight_decay" stands for the L2 coefficient that reaches a parameter, however it was given.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from polyopt import rules
from polyopt.model.arrays import Spec
from polyopt.model.dialect import WARNS, Bug, Dialect, Values, index, native_for, same
from polyopt.model.entries import Count, Derived, Power, Scalar, Stacked, Stored, beta1, beta2
from polyopt.rule import Rule

STEP = Count("step", shape=(1,), dtype="int64")

_LR = {"learning_rate": "lr"}
_COMMON = _LR | same("weight_decay")
_BETAS = {"beta1": "betas.0", "beta2": "betas.1", "epsilon": "eps"}
_MOMENTS = (Stored("moment1", "first_moment"), Stored("moment2", "second_moment"))
# These hold the power that the next step will use.
_NEXT_POWERS = (
    Power("beta1_pow_acc", beta1, offset=1, shape=(1,), dtype=None),
    Power("beta2_pow_acc", beta2, offset=1, shape=(1,), dtype=None),
)
_ADAM_ENTRIES = (
    *_MOMENTS,
    Stored("moment2_max", "max_second_moment", optional=True),
    *_NEXT_POWERS,
)
_EACH_ELEMENT: dict[str, Any] = {"shape": "param", "dtype": None}
_USUAL_LR: Values = {"learning_rate": 0.001}
_USUAL = _USUAL_LR | {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "amsgrad": False}
# These keep float32 state for half-precision parameters, even without master weights.
FLOAT32_STATE = ("Adam", "AdamW", "Adamax", "Lamb", "NAdam", "RAdam")


def _rprop_obstacle(rule: Any, param: Spec) -> str | None:
    low, high = rule.step_sizes
    return None if low <= rule.lr <= high else "its learning rate must lie among its step sizes"


def _radam_rho(rule: Any, step: int) -> float:
    """The kernel carries this forward, with beta2 as float32 holds it."""
    base = float(np.float32(beta2(rule)))
    return step * base**step / (1 - base**step) if step and base < 1 else 1.0


DIALECTS = index(
    Dialect("SGD", rules.SGD, _COMMON, (), defaults=_USUAL_LR),
    Dialect(
        "Momentum",
        rules.SGD,
        _COMMON | {"momentum": "momentum", "use_nesterov": "nesterov"},
        (Stored("velocity", "gradient_trace", placeholder="param"),),
        fixed={"keep_buffer": True},
        mishandled={"rescale_grad": 1.0},
        defaults=_USUAL_LR | {"momentum": 0.9, "use_nesterov": False},
    ),
    Dialect(
        "Adagrad",
        rules.Adagrad,
        _COMMON | {"epsilon": "eps"} | same("initial_accumulator_value"),
        (Stored("moment", "square_sum"),),
        defaults={"epsilon": 1e-6, "initial_accumulator_value": 0.0},
    ),
    Dialect(
        "Adadelta",
        rules.Adadelta,
        _COMMON | {"epsilon": "eps", "rho": "rho"},
        (
            Stored("_avg_squared_grad", "square_average"),
            Stored("_avg_squared_update", "delta_average"),
        ),
        defaults=_USUAL_LR | {"epsilon": 1e-6, "rho": 0.95},
    ),
    Dialect(
        "Adam", rules.Adam, _COMMON | _BETAS | same("amsgrad"), _ADAM_ENTRIES, half_state="float32"
    ),
    Dialect(
        "AdamW",
        rules.AdamW,
        _COMMON | _BETAS | same("amsgrad"),
        _ADAM_ENTRIES,
        defaults=_USUAL | {"weight_decay": 0.01},
        half_state="float32",
    ),
    Dialect(
        "Adamax",
        rules.Adamax,
        _COMMON | _BETAS,
        (Stored("moment", "first_moment"), Stored("inf_norm", "infinity_norm"), _NEXT_POWERS[0]),
        fixed={"eps_added_to": "norm"},
    ),
    Dialect(
        "RMSProp",
        rules.RMSprop,
        _COMMON | {"rho": "alpha", "epsilon": "eps"} | same("momentum", "centered"),
        (
            Stored("momentum", "update_trace", placeholder="param"),
            Stored("mean_square", "square_average"),
            Stored("mean_grad", "gradient_average", placeholder="param"),
        ),
        fixed={"eps_inside_root": True, "lr_in_momentum": True},
        defaults={"rho": 0.95, "epsilon": 1e-6, "momentum": 0.0, "centered": False},
    ),
    Dialect(
        "Lamb",
        rules.Lamb,
        _LR | _BETAS | {"lamb_weight_decay": "weight_decay"} | same("always_adapt"),
        (*_MOMENTS, *_NEXT_POWERS),
        defaults=_USUAL | {"epsilon": 1e-6, "lamb_weight_decay": 0.01, "always_adapt": False},
    ),
    Dialect(
        "NAdam",
        rules.NAdam,
        _COMMON | _BETAS | same("momentum_decay"),
        (
            Power("momentum_decay_pow", lambda rule: 0.96, **_EACH_ELEMENT),
            Power("beta2_pow", beta2, **_EACH_ELEMENT),
            Scalar("mu_product", "momentum_product", **_EACH_ELEMENT),
            *_MOMENTS,
        ),
        defaults=_USUAL | {"learning_rate": 0.002, "momentum_decay": 0.004},
    ),
    Dialect(
        "RAdam",
        rules.RAdam,
        _COMMON | _BETAS,
        (
            Power("beta1_pow", beta1, **_EACH_ELEMENT),
            Power("beta2_pow", beta2, **_EACH_ELEMENT),
            Derived("rho", _radam_rho, **_EACH_ELEMENT),
            *_MOMENTS,
        ),
    ),
    Dialect(
        "ASGD",
        rules.SAG,
        _COMMON | {"batch_num": "batches"},
        (
            Stored("d", "gradient_sum"),
            Stacked("y", "gradient_"),
            Count("m", shape=(1,), dtype="int64"),
        ),
        defaults=_USUAL_LR | {"batch_num": 1},
    ),
    Dialect(
        "Rprop",
        rules.Rprop,
        _LR | {"learning_rate_range": "step_sizes", "etas": "etas"},
        (Stored("prevs", "last_gradient"), Stored("learning_rates", "step_length")),
        accepts=lambda rule: rule.step_sizes[0] > 0,
        defaults=_USUAL_LR | {"learning_rate_range": (1e-5, 50), "etas": (0.5, 1.2)},
        per_group=(),
        obstacle=_rprop_obstacle,
    ),
    module="paddle.optimizer",
    defaults=_USUAL,
    immaterial=("multi_precision", "use_multi_tensor", "name"),
    per_group=("lr", "weight_decay"),
)


def own_dialect(rules: Sequence[Rule]) -> Dialect | None:
    """Return the class under whose keys `polyopt_paddle.Optimizer` saves these groups."""
    return native_for(DIALECTS, *rules)


# Each key names the conformance test that fails once the framework fixes the bug.
BUGS = {
    "rescale_grad": Bug(("Momentum",), "It ignores `rescale_grad`.", WARNS),
    "tensor_betas": Bug(
        ("Adam", "AdamW"),
        "Betas given as tensors start their powers at 0.9 and 0.999, whatever their values.",
    ),
    "sparse_correction": Bug(
        ("Adam",), "With a sparse gradient, bias correction is one step ahead."
    ),
    "mixed_types": Bug(("Adam",), "A mix of float32 and float64 parameters raises."),
    "frozen_schedule": Bug(
        ("NAdam",), "In float32 the momentum schedule freezes after about 2,500 steps."
    ),
    "skipped_step": Bug(
        ("Adamax",), "A step skipped for overflow still advances the power of beta1."
    ),
    "bfloat16_masters": Bug(
        ("SGD", "Rprop"), "The master weights of bfloat16 parameters are never updated."
    ),
    "group_multiplier": Bug(("Rprop",), "It ignores a group's `learning_rate`."),
    "lone_scalar": Bug(("Rprop",), "A lone 0-d parameter raises."),
    "no_grad_set": Bug((), "In dynamic mode `minimize` ignores `no_grad_set`."),
    "sparse_clipping": Bug((), "`ClipGradByValue` fails on a sparse gradient."),
}
