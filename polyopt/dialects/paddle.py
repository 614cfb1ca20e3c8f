"""The classes of `paddle.optimizer`. A key is the slot name in `<parameter>_<slot>_<n>`.

"weight_decay" stands for the L2 coefficient that reaches a parameter, however it was given.
"""

from typing import Any

import numpy as np

from polyopt import rules
from polyopt.dialects.dialect import Dialect, index, same
from polyopt.dialects.entries import Count, Derived, Power, Scalar, Stacked, Stored, beta1, beta2

STEP = Count("step", shape=(1,), dtype="int64")

_RATE = {"learning_rate": "lr"}
_COMMON = _RATE | same("weight_decay")
_BETAS = {"beta1": "betas.0", "beta2": "betas.1", "epsilon": "eps"}
_MOMENTS = (Stored("moment1", "first_moment"), Stored("moment2", "second_moment"))
# These hold the power that the next step will use.
_NEXT_POWERS = (
    Power("beta1_pow_acc", beta1, offset=1, shape=(1,), dtype=None),
    Power("beta2_pow_acc", beta2, offset=1, shape=(1,), dtype=None),
)
_ADAM_ENTRIES = (*_MOMENTS, Stored("moment2_max", "max_second_moment"), *_NEXT_POWERS)
_EACH_ELEMENT: dict[str, Any] = {"shape": "param", "dtype": None}


def _radam_rho(rule: Any, step: int) -> float:
    """The kernel carries this forward, with beta2 as float32 holds it."""
    base = float(np.float32(beta2(rule)))
    return step * base**step / (1 - base**step) if step and base < 1 else 1.0


DIALECTS = index(
    Dialect("SGD", rules.SGD, _COMMON, ()),
    Dialect(
        "Momentum",
        rules.SGD,
        _COMMON | {"momentum": "momentum", "use_nesterov": "nesterov"},
        (Stored("velocity", "gradient_trace", placeholder="param"),),
        fixed={"keep_buffer": True},
        mishandled={"rescale_grad": 1.0},
    ),
    Dialect(
        "Adagrad",
        rules.Adagrad,
        _COMMON | {"epsilon": "eps"} | same("initial_accumulator_value"),
        (Stored("moment", "square_sum"),),
    ),
    Dialect(
        "Adadelta",
        rules.Adadelta,
        _COMMON | {"epsilon": "eps", "rho": "rho"},
        (
            Stored("_avg_squared_grad", "square_average"),
            Stored("_avg_squared_update", "delta_average"),
        ),
    ),
    Dialect("Adam", rules.Adam, _COMMON | _BETAS | same("amsgrad"), _ADAM_ENTRIES),
    Dialect("AdamW", rules.AdamW, _COMMON | _BETAS | same("amsgrad"), _ADAM_ENTRIES),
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
    ),
    Dialect(
        "Lamb",
        rules.Lamb,
        _RATE | _BETAS | {"lamb_weight_decay": "weight_decay"} | same("always_adapt"),
        (*_MOMENTS, *_NEXT_POWERS),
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
    ),
    Dialect(
        "Rprop",
        rules.Rprop,
        _RATE | {"learning_rate_range": "step_sizes", "etas": "etas"},
        (Stored("prevs", "last_gradient"), Stored("learning_rates", "step_length")),
        accepts=lambda rule: rule.step_sizes[0] > 0,
    ),
)
