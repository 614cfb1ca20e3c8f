"""optax's own optimizers, for `compare` and `explain`. No checkpoint is read or written."""

from polyopt import rules
from polyopt.frameworks.constructor import Constructor
from polyopt.frameworks.interface import FrameworkWithoutFiles
from polyopt.frameworks.muon_tables import OPTAX, rows_of, table_options
from polyopt.frameworks.snippet import call
from polyopt.model.dialect import Dialect, NativeClass, Values, index, same
from polyopt.rule import Rule

_LR = {"learning_rate": "lr"}
_BETAS = _LR | {"b1": "betas.0", "b2": "betas.1"}
_ADAM: Values = {"b1": 0.9, "b2": 0.999, "eps": 1e-8}

_EPS_ROOT = {"eps_root": "adds a second epsilon under the root"}
_MASK = {"mask": "exempts some parameters from weight decay"}
_MU_DTYPE = {"mu_dtype": "rounds the stored average to nearest"}
_NESTEROV = {"nesterov": "looks ahead with the next step's bias correction"}


def _momentum_as_option(options: Values) -> Values:
    return {"momentum": options["momentum"] or 0.0}


def _momentum_as_argument(arguments: Values) -> Values:
    return {"momentum": arguments["momentum"] or None}


def _muon_options(options: Values) -> Values:
    """A table has one iteration for each row, however many more `ns_steps` allows."""
    given, steps, rms = options["ns_coefficients"], options["ns_steps"], options["extra_scale"]
    rows = rows_of(given, OPTAX)
    if isinstance(OPTAX.get(given, given)[0] if isinstance(given, str) else given[0], float | int):
        rows *= steps
    if len(rows) > steps:
        raise ValueError(f"ns_coeffs has {len(rows)} rows, and ns_steps allows {steps}.")
    if rms is None:
        return table_options(rows) | {"extra_scale": 1.0}
    scale = {"adjust_lr_fn": "match_rms_adamw", "extra_scale": round(rms / 0.2, 12)}
    return table_options(rows) | scale


def _muon_arguments(arguments: Values) -> Values:
    extra = arguments["consistent_rms"]
    return {"consistent_rms": None if extra == 1 else round(0.2 * extra, 12)}


DIALECTS = index(
    Dialect(
        "sgd",
        rules.SGD,
        _LR | same("momentum", "nesterov"),
        (),
        to_options=_momentum_as_option,
        to_arguments=_momentum_as_argument,
        defaults={"momentum": None, "nesterov": False},
        unsupported={"accumulator_dtype": "rounds the momentum buffer to nearest"},
    ),
    Dialect(
        "adam",
        rules.Adam,
        _BETAS | same("eps"),
        (),
        defaults=_ADAM,
        unsupported=_EPS_ROOT | _MU_DTYPE | _NESTEROV,
    ),
    Dialect(
        "adamw",
        rules.AdamW,
        _BETAS | same("eps", "weight_decay"),
        (),
        defaults=_ADAM | {"weight_decay": 1e-4},
        unsupported=_EPS_ROOT | _MU_DTYPE | _MASK | _NESTEROV,
    ),
    Dialect(
        "rmsprop",
        rules.RMSprop,
        _LR
        | {"decay": "alpha", "initial_scale": "initial_accumulator_value"}
        | {"eps_in_sqrt": "eps_inside_root"}
        | same("eps", "centered", "momentum"),
        (),
        fixed={"lr_in_momentum": True},
        to_options=_momentum_as_option,
        to_arguments=_momentum_as_argument,
        defaults={
            "decay": 0.9,
            "eps": 1e-8,
            "initial_scale": 0.0,
            "eps_in_sqrt": True,
            "centered": False,
            "momentum": None,
        },
        unsupported={
            "nesterov": "looks ahead along the momentum buffer",
            "bias_correction": "corrects the averages as Adam does",
        },
    ),
    Dialect(
        "adagrad",
        rules.Adagrad,
        _LR | same("initial_accumulator_value", "eps"),
        (),
        fixed={"eps_inside_root": True},
        defaults={"initial_accumulator_value": 0.1, "eps": 1e-7},
    ),
    Dialect(
        "lion",
        rules.Lion,
        _BETAS | same("weight_decay"),
        (),
        defaults={"b1": 0.9, "b2": 0.99, "weight_decay": 1e-3},
        unsupported=_MU_DTYPE | _MASK,
    ),
    Dialect(
        "lamb",
        rules.Lamb,
        _BETAS | same("eps", "weight_decay"),
        (),
        fixed={"always_adapt": True},
        defaults=_ADAM | {"eps": 1e-6},
        unsupported=_EPS_ROOT | _MASK,
    ),
    Dialect(
        "contrib.muon",
        rules.Muon,
        _LR
        | {"ns_coeffs": "ns_coefficients", "beta": "momentum", "consistent_rms": "extra_scale"}
        | same("ns_steps", "eps", "weight_decay", "nesterov"),
        (),
        fixed={"eps_added_to_norm": True, "bias_correction": True, "inputs_first": True},
        to_options=_muon_options,
        to_arguments=_muon_arguments,
        module="optax.contrib",
        defaults={"ns_coeffs": OPTAX["standard"], "ns_steps": 5, "beta": 0.95, "eps": 1e-8}
        | {"nesterov": True, "consistent_rms": None},
        unsupported=_MU_DTYPE
        | {
            "adaptive": "scales each step by its product with the momentum",
            "weight_decay_mask": _MASK["mask"],
        },
    ),
    module="optax",
    has_drop_in=False,
)


def _constructor(rule: Rule, native: NativeClass | None) -> Constructor:
    if native is None:
        return Constructor("polyopt_optax.transform", [{}], {"rule": rule})
    arguments, defaults = native.dialect.from_rule(rule) or {}, native.defaults
    changed = {key: x for key, x in arguments.items() if key not in defaults or x != defaults[key]}
    return Constructor(native.path, [{}], changed)


FRAMEWORK = FrameworkWithoutFiles(
    name="optax",
    dialects=DIALECTS,
    constructor=_constructor,
    example_call=lambda constructor: call(constructor.constructor, constructor.arguments),
)
