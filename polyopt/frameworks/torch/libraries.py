"""The optimizers of other packages for torch that have a rule here.

They are read, and never written. Arguments are group keys.

An option that no rule implements is refused. timm's `caution=True` is `cautious` for `Lion` and
`AdamWLegacy` alone. pytorch_optimizer's `AdaBelief` and `ScheduleFreeAdamW` add 1e-15 under the
root, which no rule does. These packages' Muon and Adafactor are not read, nor is
pytorch_optimizer's Lamb.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polyopt import rules
from polyopt.checkpoint.findings import Findings, Setting
from polyopt.errors import CheckpointError
from polyopt.frameworks.muon_tables import TIMM, rows_of, table_options
from polyopt.frameworks.torch import bitsandbytes
from polyopt.model.dialect import Dialect, same
from polyopt.model.entries import Count, Entry, Scalar, Stored
from polyopt.rule import Rule

Settings = Mapping[str, Any]
USE_MUON, MUON_HEADS = "use_muon", "muon_num_heads"


@dataclass(frozen=True)
class Library:
    """A class, and how its state dict differs from those of torch's own."""

    dialect: Dialect
    marks: Collection[str] | None = ()  # keys that tell it from others. None: nothing does.
    only: Settings = field(default_factory=dict)  # the one value of a key that the rule follows
    only_with_decay: Settings = field(default_factory=dict)
    unsaved: Settings = field(default_factory=dict)  # the same, for arguments that leave no key
    idle: Collection[str] = ()
    twin: str = ""  # a class with another update that saves just the same keys
    lost: str = ""  # what it does that the rule does not
    shared: Mapping[str, str] = field(default_factory=dict)  # a group's key -> each parameter's
    negated: str = ""  # an entry that has the opposite sign of the rule's state
    clips: bool = False  # by a group's "max_grad_norm"
    # Whether it treats a tensor with so many axes as SGD without decay does.
    plain: Callable[[Settings, int], bool] = lambda group, axes: False
    rest: "Library | None" = None  # what steps the groups in which "use_muon" is false

    def of(self, group: Settings) -> "Library":
        return self.rest if self.rest and not group.get(USE_MUON) else self

    @property
    def keys(self) -> set[str]:
        own = (self.dialect.arguments, self.only, self.only_with_decay, self.idle, self.shared)
        usual = self.rest.keys if self.rest else ["foreach", "capturable"]
        return set[str]().union(*own, ["max_grad_norm"] * self.clips, usual)

    def check(self, group: Settings, findings: Findings) -> None:
        required = {**self.only, **(self.only_with_decay if group["weight_decay"] else {})}
        for key, value in required.items():
            if group.get(key, value) != value:
                raise CheckpointError(
                    f"{self.dialect.name} with {key}={group[key]!r} computes what no rule here "
                    f"does; only {value!r} is known. Pass --drop-optimizer to move the weights."
                )
        if self.lost:
            findings.omit("formula_term", self.lost)
        for name, value in self.unsaved.items():
            if (setting := Setting(name, value, "assumed")) not in findings.settings:
                findings.settings.append(setting)

    def entries(self, group: Settings, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return a parameter's state with what its group keeps for it."""
        found = {key: np.negative(x) if key == self.negated else x for key, x in saved.items()}
        return found and found | {own: group[key] for key, own in self.shared.items()}


def _class(name: str, rule: type[Rule], arguments: Any, *entries: Entry, **more: Any) -> Dialect:
    package = name.partition(".")[0]
    module = f"{package}.optim" if package in ("timm", "bitsandbytes") else package
    given = same("lr", "weight_decay") | arguments
    made = Dialect(
        name, rule, given, entries, module=module, library=True, has_drop_in=False, **more
    )
    return replace(made, defaults={**made.nearest_arguments(rule(**made.fixed)), **made.defaults})


_STEP = Count("step", dtype="int")
_ADAM = same("betas", "eps")
_MOMENTS = (_STEP, Stored("exp_avg", "first_moment"), Stored("exp_avg_sq", "second_moment"))
_AVERAGE = Stored("exp_avg", "gradient_average")
_BELIEF = (_STEP, _AVERAGE, Stored("exp_avg_var", "gradient_spread"))
_ADAN = (
    _STEP,
    _AVERAGE,
    Stored("exp_avg_diff", "change_average"),
    Stored("exp_avg_sq", "lookahead_moment"),
)
_LARS = same("momentum", "nesterov")
_TRACE = Stored("momentum_buffer", "scaled_gradient_trace")
_FREE = _ADAM | same("r", "warmup_steps", "weight_lr_power")
_FREE_STATE = (_STEP, Stored("z", "base_iterate"), _MOMENTS[2])
_FREE_SCALARS = [Scalar("lr_max", "largest_rate", dtype="float64")]
_FREE_SCALARS += [Scalar("weight_sum", "weight_sum", dtype="float64")]
_CAUTION = {"caution": "cautious"}
_CAUTIOUS_TIMM: Settings = {"corrected_weight_decay": False, "clipping_threshold": None}
_TIMM: Settings = {"caution": False, **_CAUTIOUS_TIMM}
_FLOOR = "The 1e-15 that this class adds under its root. It shows for gradients below 1e-5."
_SNAPSHOT = ("max_lr_snapshot",)


def _collected(dialect: Dialect, **more: Any) -> Library:
    """Every class of pytorch_optimizer counts steps in its groups, and saves no `maximize`."""
    usual = {"marks": ("step",), "shared": same("step"), "only_with_decay": {}, "unsaved": {}}
    options: dict[str, Any] = usual | more
    options["only_with_decay"] |= {"fixed_decay": False}
    options["unsaved"] |= {"maximize": False}
    return Library(dialect, **options)


def _of_deepspeed(
    name: str, rule: type[Rule], arguments: Any, *entries: Entry, **more: Any
) -> Library:
    """Its fused and its CPU class save the same state. Only DeepSpeed's folders tell of them."""
    dialect = _class(f"deepspeed.{name}", rule, arguments, *entries, avoided="it must be compiled")
    return Library(dialect, marks=None, **more)


def _heads(split: Any) -> int | None:
    return split if isinstance(split, int) and split > 1 else None


def _timm_muon(options: dict[str, Any]) -> dict[str, Any]:
    """Its last row serves all later iterations, and no `adjust_lr_fn` means no scale."""
    rows, steps = rows_of(options["ns_coefficients"], TIMM), options["ns_steps"]
    scale = options["adjust_lr_fn"] or "constant"
    return table_options((rows + rows[-1:] * steps)[:steps]) | {"adjust_lr_fn": scale}


_DEEPSPEED_ADAM = _of_deepspeed(
    "Adam",
    rules.Adam,
    _ADAM | same("bias_correction") | {"adam_w_mode": "decoupled_weight_decay"},
    *_MOMENTS,
    only={"maximize": False},
    idle=("amsgrad", "decoupled_weight_decay"),
)
_MUON_STATE = Stored("momentum_buffer", "gradient_average")
_MUON: Settings = {"lr": 0.02, "weight_decay": 0.0, "momentum": 0.95}
_DECOUPLED = {"weight_decouple": "decoupled_weight_decay"}
_ALL = (
    Library(
        _class(
            "bitsandbytes.AdamW8bit",
            rules.AdamW,
            _ADAM,
            _STEP,
            Stored("state1", "first_moment"),
            Stored("state2", "second_moment"),
            quantizes=True,
        ),
        only={"alpha": 0.0},
        idle=bitsandbytes.MARKS,
        unsaved={"percentile_clipping": 100, "skip_zeros": False},
    ),
    _DEEPSPEED_ADAM,
    Library(
        _class(
            "deepspeed.Muon",
            rules.Muon,
            same("momentum") | {MUON_HEADS: "output_split"},
            _MUON_STATE,
            fixed={"eps_added_to_norm": True},
            to_options=lambda options: {"output_split": options["output_split"] or 1},
            to_arguments=lambda x: {MUON_HEADS: _heads(x[MUON_HEADS])},
            defaults={**_MUON, MUON_HEADS: None},
            avoided="only DeepSpeed's engine builds it",
        ),
        marks=None,
        idle=(USE_MUON, "ns_method"),
        rest=_DEEPSPEED_ADAM,
    ),
    _of_deepspeed(
        "Lion",
        rules.Lion,
        same("betas"),
        _STEP,
        _AVERAGE,
        lost="The step that DeepSpeed's Lion takes where the gradient and the momentum are zero.",
    ),
    _of_deepspeed(
        "Adagrad",
        rules.Adagrad,
        same("eps"),
        _STEP,
        Stored("exp_avg_sq", "square_sum"),
        idle=("amsgrad",),
    ),
    Library(
        _class("lion_pytorch.Lion", rules.Lion, same("betas"), _AVERAGE),
        unsaved={"decoupled_weight_decay": False},
    ),
    Library(
        _class(
            "schedulefree.AdamWScheduleFree",
            rules.ScheduleFreeAdamW,
            _FREE,
            *_FREE_STATE,
            *_FREE_SCALARS,
        ),
        marks=("k", "train_mode"),
        idle=("train_mode", "scheduled_lr"),
        shared={"k": "step"} | same("lr_max", "weight_sum"),
    ),
    Library(
        _class(
            "schedulefree.SGDScheduleFree",
            rules.ScheduleFreeSGD,
            same("momentum", "r", "warmup_steps", "weight_lr_power"),
            *_FREE_STATE[:2],
            *_FREE_SCALARS,
        ),
        marks=("k", "train_mode"),
        idle=("train_mode", "scheduled_lr"),
        shared={"k": "step"} | same("lr_max", "weight_sum"),
    ),
    Library(
        _class(
            "timm.Adopt",
            rules.ADOPT,
            _ADAM | {"clip_exp": "clip_exponent", "decoupled": "decoupled_weight_decay"},
            *_MOMENTS,
        ),
        only={**_TIMM, "maximize": False, "differentiable": False},
        idle=_SNAPSHOT,
    ),
    Library(
        _class(
            "timm.Mars",
            rules.MARS,
            _ADAM | same("gamma", "optimize_1d", "betas_1d", "lr_1d_factor"),
            *_MOMENTS,
            Stored("last_grad", "previous_gradient"),
        ),
        only={**_TIMM, "mars_type": "adamw"},
    ),
    Library(  # It can be compared. Its checkpoints are not recognized.
        _class(
            "timm.Muon",
            rules.Muon,
            same("momentum", "nesterov", "ns_steps", "ns_coefficients", "eps", "adjust_lr_fn"),
            _MUON_STATE,
            fixed={"ns_dtype": "bfloat16"},
            to_options=_timm_muon,
            to_arguments=lambda x: {
                "adjust_lr_fn": {None: "original", "constant": None}.get(
                    x["adjust_lr_fn"], x["adjust_lr_fn"]
                )
            },
            defaults={**_MUON, "nesterov": False, "ns_coefficients": "quintic"}
            | {"adjust_lr_fn": "match_rms_adamw"},
            unsupported={"scale_eps": "scales epsilon by the matrix's shape"},
        ),
        marks=None,
    ),
    Library(
        _class("timm.Lion", rules.Lion, same("betas") | _CAUTION, _AVERAGE),
        marks=("maximize",),
        only={**_CAUTIOUS_TIMM, "maximize": False},
        idle=_SNAPSHOT,
    ),
    Library(
        _class(
            "timm.AdamWLegacy",
            rules.AdamW,
            _ADAM | same("amsgrad", "maximize") | _CAUTION,
            *_MOMENTS,
            Stored("max_exp_avg_sq", "max_second_moment"),
        ),
        marks=("caution",),
        only=_CAUTIOUS_TIMM,
        idle=_SNAPSHOT,
    ),
    Library(
        _class(
            "timm.NAdamW",
            rules.AdamW,
            _ADAM | same("maximize"),
            *_MOMENTS,
            fixed={"nesterov": True},
        ),
        marks=("capturable",),
        only=_TIMM,
        idle=_SNAPSHOT,
    ),
    Library(
        _class(
            "timm.NAdamLegacy",
            rules.NAdam,
            _ADAM | {"schedule_decay": "momentum_decay"},
            *_MOMENTS,
            Scalar("m_schedule", "momentum_product", dtype="float64"),
        )
    ),
    Library(
        _class(
            "timm.RAdamLegacy",
            rules.RAdam,
            _ADAM,
            *_MOMENTS,
            fixed={"decoupled_weight_decay": True},
        ),
        marks=None,
    ),
    Library(
        _class(
            "timm.AdaBelief",
            rules.AdaBelief,
            _ADAM | same("rectify") | {"decoupled_decay": "decoupled_weight_decay"},
            *_BELIEF,
        ),
        only={"amsgrad": False, "degenerated_to_sgd": True},
        only_with_decay={"fixed_decay": False},
        idle=("buffer",),
    ),
    Library(
        _class(
            "timm.Adan",
            rules.Adan,
            _ADAM | same("no_prox"),
            *_ADAN,
            Stored("neg_pre_grad", "previous_gradient"),
        ),
        only=_TIMM,
        shared=same("step"),
        negated="neg_pre_grad",
    ),
    Library(
        _class("timm.Lamb", rules.Lamb, _ADAM | same("always_adapt"), *_MOMENTS),
        marks=("trust_clip",),
        only={**_TIMM, "bias_correction": True, "grad_averaging": True, "trust_clip": False},
        only_with_decay={"decoupled_decay": False},
        idle=_SNAPSHOT,
        shared=same("step"),
        clips=True,
    ),
    Library(
        _class(
            "timm.Lars",
            rules.LARS,
            _LARS | {"trust_coeff": "trust_coefficient", "eps": "eps"},
            _TRACE,
        ),
        only={"dampening": 0, "trust_clip": False},
        idle=("always_adapt",),
        plain=lambda group, axes: not (group["weight_decay"] or group["always_adapt"]),
    ),
    Library(
        _class(
            "timm.RMSpropTF",
            rules.RMSprop,
            same("alpha", "eps", "momentum", "centered", "lr_in_momentum"),
            _STEP,
            Stored("square_avg", "square_average"),
            Stored("momentum_buffer", "update_trace"),
            Stored("grad_avg", "gradient_average"),
            fixed={"eps_inside_root": True, "initial_accumulator_value": 1.0},
            to_options=lambda x: {"lr_in_momentum": x["lr_in_momentum"] and x["momentum"] > 0},
        ),
        only=_TIMM,
        only_with_decay={"decoupled_decay": False},
        idle=_SNAPSHOT,
    ),
    _collected(
        _class("pytorch_optimizer.Lion", rules.Lion, same("betas"), _STEP, _AVERAGE),
        only_with_decay={"weight_decouple": True},
    ),
    _collected(
        _class(
            "pytorch_optimizer.AdaBelief",
            rules.AdaBelief,
            _ADAM | same("rectify") | _DECOUPLED,
            *_BELIEF,
        ),
        only={"ams_bound": False},
        twin="pytorch_optimizer.Aida",
        lost=_FLOOR,
        unsaved={"n_sma_threshold": 5, "degenerated_to_sgd": True},
    ),
    _collected(
        _class(
            "pytorch_optimizer.AdaMax",
            rules.Adamax,
            _ADAM,
            *_MOMENTS[:2],
            Stored("exp_inf", "infinity_norm"),
        ),
        only_with_decay={"weight_decouple": False},
    ),
    _collected(
        _class(
            "pytorch_optimizer.Adan",
            rules.Adan,
            _ADAM | {"weight_decouple": "no_prox"},
            *_ADAN,
            Stored("previous_grad", "previous_gradient"),
        ),
        marks=("step", "max_grad_norm"),
        negated="previous_grad",
        clips=True,
    ),
    _collected(
        _class(
            "pytorch_optimizer.AdEMAMix",
            rules.AdEMAMix,
            _ADAM | {"alpha": "alpha", "t_alpha_beta3": "alpha_warmup"},
            _STEP,
            Stored("exp_avg", "fast_average"),
            Stored("exp_avg_slow", "slow_average"),
            _MOMENTS[2],
            to_options=lambda options: {"beta3_warmup": options["alpha_warmup"]},
        ),
        only_with_decay={"weight_decouple": True},
    ),
    _collected(
        _class(
            "pytorch_optimizer.LARS", rules.LARS, _LARS | same("trust_coefficient"), _STEP, _TRACE
        ),
        only={"dampening": 0},
        plain=lambda group, axes: axes < 2,
    ),
    _collected(
        _class(
            "pytorch_optimizer.RAdam",
            rules.RAdam,
            _ADAM,
            *_MOMENTS,
            fixed={"decoupled_weight_decay": True},
        ),
        marks=("step", "weight_decouple", "fixed_decay"),
        twin="pytorch_optimizer.ADOPT, Ano or EXAdam",
        only_with_decay={"weight_decouple": True},
        unsaved={"n_sma_threshold": 5},
    ),
    _collected(
        _class(
            "pytorch_optimizer.ScheduleFreeAdamW",
            rules.ScheduleFreeAdamW,
            _FREE,
            *_FREE_STATE,
            *_FREE_SCALARS,
        ),
        only={"decoupling_c": 0, "ams_bound": False, "use_palm": False},
        idle=("train_mode",),
        lost=_FLOOR,
        shared=same("step", "lr_max", "weight_sum"),
    ),
)
LIBRARIES = {each.dialect.name: each for each in _ALL}
# What LARS does to a tensor whose learning rate it does not adapt.
PLAIN_SGD = Dialect(
    "SGD",
    rules.SGD,
    same("lr", "weight_decay", "momentum", "nesterov"),
    (Stored("momentum_buffer", "gradient_trace"),),
)
