"""The table: each rule's options, and the reference that it must follow with them."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import polyopt
from conformance import drop_in_cases as drop_ins
from conformance.problem import MATRICES, PARAMETER, Problem
from polyopt import (
    ADOPT,
    LARS,
    MARS,
    SOAP,
    AdaBelief,
    Adan,
    AdEMAMix,
    Lion,
    Muon,
    NorMuon,
    Prodigy,
    ScheduleFreeAdamW,
    ScheduleFreeSGD,
    Shampoo,
)
from polyopt.frameworks.codec import native_layout
from polyopt.model.arrays import Spec
from polyopt.model.entries import Count, Scalar, Stacked

TRANSCRIPTION = "a float64 transcription"  # this project's own, where nothing else exists
EXACT = 1e-11


class Case(NamedTuple):
    rule: polyopt.Rule
    source: str
    reference: Callable  # from the lab and a problem to a run, under the rule's own names
    problem: Problem
    accuracy: float = EXACT  # of the reference
    norms: tuple = ()  # each step's `global_norm`
    only: tuple = ()  # the types that the reference holds for, unless it holds for all

    @property
    def coarse(self):
        return getattr(self.rule, "ns_dtype", None) == "bfloat16"


def _under_our_names(run, dialect, rule, problem):
    found = {key: each for key, each in run.items() if key[0] == PARAMETER}
    for at, weight in enumerate(problem.weights()):
        spec = Spec(weight.shape, "float64")
        for entry, _, sources in native_layout(rule, dialect, spec, False, Count("")).fields:
            if isinstance(entry, Scalar):
                found[entry.state, at] = run[entry.key, at].reshape(problem.steps, -1)[:, 0]
            for index, name in enumerate(sources):
                values = run[entry.key, at]
                found[name, at] = values[:, index] if isinstance(entry, Stacked) else values
    return found


# The widest type in which each framework's classes run, and how good they are in it. Most of
# Paddle's kernels take their options as float32.
_NATIVE = {"torch": ("float64", EXACT), "paddle": ("float64", 1e-6), "mindspore": ("float32", 1e-5)}


def native(setting, dtype=None, **more):
    framework, dialect = setting.native
    rule, (widest, accuracy) = setting.native.rule(setting.arguments), _NATIVE[framework]

    def reference(lab, problem):
        if setting.fault:
            run = lab.once(framework, "references.mindspore_transcriptions:run", setting, problem)
        else:
            lab.need(setting.native.path.partition(".")[0])
            run = lab.once(framework, f"natives.{framework}:run", setting, problem, dtype or widest)
        return _under_our_names(run, dialect, rule, problem)

    source = TRANSCRIPTION if setting.fault else f"`{setting.native.path}`"
    accuracy = EXACT if setting.fault else accuracy
    return Case(rule, source, reference, setting.problem, accuracy, **more)


def _torch_cases():
    for setting in drop_ins.SETTINGS["torch"]:
        if setting.name == "torch.Adafactor" and "eps" not in setting.arguments:
            # Its default epsilon is that of the type.
            yield from (native(setting, each, only=(each,)) for each in ("float64", "float32"))
        elif "warmup_init" in setting.arguments:  # Its first rates are near 1e-6.
            yield native(setting)._replace(problem=setting.problem.but(size=0.0))
        elif setting.name not in ("torch.Muon", "torch.SparseAdam"):
            yield native(setting)


def paddle(name, **arguments):
    return native(drop_ins.paddle_setting(name, {"learning_rate": 0.05} | arguments))


def mindspore(name, fault="", **arguments):
    return native(drop_ins.mindspore_setting(name, arguments, fault))


def onnx(rule, op_type, **attributes):
    """Attributes are float32, so their values must be exact there."""

    def reference(lab, problem):
        lab.need("onnx")
        return lab.once("numpy", "references.onnx:run", op_type, attributes, rule.lr, problem)

    return Case(rule, f"ONNX's `{op_type}`", reference, Problem(decayed=bool(rule.weight_decay)))


PACKAGES = ("torch", "lion_pytorch", "prodigyopt", "pytorch_optimizer", "schedulefree", "timm")
_SOURCES = {Lion: "lion_pytorch", ScheduleFreeAdamW: "schedulefree"}
_SOURCES |= {ADOPT: "timm", MARS: "timm", Prodigy: "prodigyopt", ScheduleFreeSGD: "schedulefree"}


def muon_source(rule):
    """Name the first package that has a rule's options."""
    if isinstance(rule, NorMuon):
        return "pytorch_optimizer"
    return "timm" if rule.adjust_lr_fn in ("rms_to_rms", "constant") else "torch.optim"


def published(rule, **problem):
    def reference(lab, problem):
        lab.need(*PACKAGES)
        return lab.once("torch", "references.packages:run", rule, problem)

    # Muon refuses vectors, and the package's LARS exempts them.
    shapes = {"shapes": MATRICES} if isinstance(rule, Muon | LARS) else {}
    source = _SOURCES.get(type(rule), "pytorch_optimizer")
    source = "timm" if getattr(rule, "cautious", False) else source
    source = muon_source(rule) if isinstance(rule, Muon) else source
    return Case(rule, f"`{source}`", reference, Problem(**shapes | problem))


def decomposing(rule, shapes=((6, 6), (5, 4), (3, 4, 5), (7,))):
    """Eigenvectors are settled only in float64, and where the eigenvalues are well apart."""
    case = published(rule, shapes=shapes, steps=40, extremes=False, even=True)
    return case._replace(only=("float64",), accuracy=1e-9)


def _prodigy(**options):
    """The gradients' trend is endless, and so is the growth of d."""
    return published(Prodigy(**options), steps=30, extremes=False)


def in_optax(rule, **problem):
    def reference(lab, problem):
        lab.need("optax")
        return lab.once("jax", f"references.optax:run_{rule.name.lower()}", rule, problem)

    return Case(rule, "`optax`", reference, Problem(**problem))


def optax_muon(**options):
    rule = Muon(lr=0.02, eps=1e-8, eps_added_to_norm=True, bias_correction=True, **options)
    return in_optax(rule, shapes=MATRICES, steps=30)


def on_shapes(rule, *shapes):
    """For options that do not take every shape."""
    return published(rule, shapes=shapes, steps=30, extremes=False)


def rounded_muon(**options):
    shapes = (16, 16), (8, 24), (40, 12)
    rule = Muon(lr=0.02, ns_dtype="bfloat16", **options)
    return published(rule, shapes=shapes, size=0.0, restarts=True)._replace(only=("float32",))


_NORMS = (0.25, 7.0, 0.0, 1.0, 300.0) * 4  # It is a plain divisor, and zero stands for one.


def operator(norms, scaled, first_moment, decayed, eps=(1e-12, 0.3), zero_steps=()):
    rule = polyopt.Adafactor(
        lr=0.05,
        eps=eps,  # Both epsilons and the clip take effect.
        d=0.8,
        scale_parameter=scaled,
        beta1=0.9 if first_moment else None,
        weight_decay=0.1 if decayed else 0.0,
        relative_step=False,
        eps_added_to_squares=True,
        scale_weight_decay=True,
    )
    shapes = (*Problem().shapes, (3, 5, 4))
    return Case(
        rule,
        f"`mindspore.ops.FusedAdaFactor{'WithGlobalNorm' * bool(norms)}`",
        lambda lab, each: lab.once(
            "mindspore", "references.fused_adafactor:run", rule, norms, each
        ),
        Problem(shapes, len(_NORMS), zero_steps=zero_steps),
        1e-5,
        norms,
    )


_DECAY = {"weight_decay": 0.05}
_PADDLE_BETAS = drop_ins.PADDLE_BETAS
_listed = partial(mindspore, rate=0.05, **_DECAY)
_small = partial(published, size=0.003)  # for the default rates
_QUINTIC = (  # timm's default, and PaddleFormers'
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
_BY_LAST_PART = {"scale_by_last_part": True, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}
_EVERY_SPLIT = {"output_split": (2, 1, 2, 1), "output_interleave": 2, "input_split": 2}
_EVERY_SPLIT |= {"stacked": True, "inputs_first": True}
_ONNX_DECAY = {"norm_coefficient": 0.125}

# The first case of each rule is the one that runs in every type, so it keeps most state.
CASES = [
    operator(_NORMS, True, True, True),
    *_torch_cases(),
    native(drop_ins.torch_setting("transformers.Adafactor", {"lr": 0.5, "relative_step": False})),
    onnx(
        polyopt.SGD(lr=0.05, momentum=0.875, dampening=0.75, nesterov=True, weight_decay=0.125),
        "Momentum",
        alpha=0.875,
        beta=0.25,
        mode="nesterov",
        **_ONNX_DECAY,
    ),
    onnx(
        polyopt.Adagrad(lr=0.1, lr_decay=0.25, eps=2**-10, weight_decay=0.125),
        "Adagrad",
        decay_factor=0.25,
        epsilon=2**-10,
        **_ONNX_DECAY,
    ),
    onnx(
        polyopt.Adam(
            lr=0.02, betas=(0.75, 0.9375), eps=2**-10, eps_before_correction=True, post_decay=2**-6
        ),
        "Adam",
        alpha=0.75,
        beta=0.9375,
        epsilon=2**-10,
        norm_coefficient_post=2**-6,
    ),
    paddle("Momentum", momentum=0.0, **_DECAY),
    paddle("Adamax", **_PADDLE_BETAS | _DECAY),
    paddle("RMSProp", rho=0.75, epsilon=1e-3, momentum=0.6, centered=True, **_DECAY),
    paddle("Lamb", lamb_weight_decay=0.1, **_PADDLE_BETAS),
    paddle("Lamb", lamb_weight_decay=0.0, always_adapt=True),
    paddle("Lamb", lamb_weight_decay=0.0),
    paddle("ASGD", batch_num=3, **_DECAY),
    _listed("Adagrad"),
    mindspore("Adagrad", rate=0.05, accum=0.0),
    _listed("Adam", use_nesterov=True, beta2=0.95),
    _listed("AdamWeightDecay", beta2=0.95),
    _listed("AdaMax", eps=1e-3),
    _listed("RMSProp", centered=True, momentum=0.5, epsilon=1e-3),
    _listed("Rprop", step_sizes=(1e-3, 0.01)),
    _listed("ProximalAdagrad", l1=0.001, l2=0.1),
    mindspore("AdaFactor", warmup_init=True)._replace(problem=Problem(size=0.0, scheduled=False)),
    mindspore("FTRL", "negative_l1", learning_rate=0.05, l1=0.1, l2=0.1, **_DECAY),
    mindspore("FTRL", learning_rate=0.05, l2=0.1, **_DECAY),
    mindspore("FTRL", learning_rate=0.05, lr_power=-0.7, initial_accum=0.3),
    *(
        operator(norms, *switches)
        for norms in ((), _NORMS)
        for switches in itertools.product([False, True], repeat=3)
        if not (norms and all(switches))
    ),
    *(
        operator(norms, True, True, False, eps, zero_steps=(0, 3))
        for norms in ((), _NORMS)
        for eps in ((1e-12, 0.3), (1e-30, 1e-3))
    ),
    # A rate above 1 / sqrt(t), so that the relative step takes effect.
    native(drop_ins.torch_setting("Adafactor", {"lr": 0.5, "eps": (1e-3, 0.3)})),
    published(Lion(lr=1e-2, betas=(0.83, 0.947), weight_decay=0.3)),
    _small(Lion()),
    published(
        Muon(lr=0.02, weight_decay=0, momentum=0.8, nesterov=False, adjust_lr_fn="match_rms_adamw")
    ),
    published(
        Muon(lr=0.02, ns_coefficients=(2, -1.5, 0.5), ns_steps=7, eps=1e-3, adjust_lr_fn="original")
    ),
    published(Muon(lr=0.02), shapes=((6, 3, 2, 5), (12, 2, 3))),
    published(Muon(lr=0.02, stacked=True), shapes=((3, 12, 7), (2, 2, 5, 9), (8, 8))),
    published(Muon(lr=0.02, stacked=True, inputs_first=True), shapes=((3, 12, 7), (5, 9))),
    _small(Muon()),
    rounded_muon(nesterov=True),
    rounded_muon(nesterov=False),
    on_shapes(Muon(lr=0.02), (32, 80), (70, 33)),  # These iterate on the Gram matrix.
    on_shapes(
        Muon(lr=0.02, ns_coefficients=_QUINTIC, adjust_lr_fn="rms_to_rms"), (12, 7), (32, 64)
    ),
    on_shapes(Muon(lr=0.02, adjust_lr_fn="constant"), (12, 7), (5, 9)),
    published(Muon(lr=0.02, weight_decay=2.0, cautious_decay=True), steps=12),
    optax_muon(inputs_first=True),
    optax_muon(
        nesterov=False, ns_coefficients=_QUINTIC, adjust_lr_fn="match_rms_adamw", extra_scale=1.5
    ),
    on_shapes(Muon(lr=0.02, output_split=2), (12, 5), (6, 3, 2, 2)),
    on_shapes(Muon(lr=0.02, output_split=(4, 1, 1), output_interleave=2), (36, 7), (36, 6)),
    on_shapes(Muon(lr=0.02, output_split=(2, 1), **_BY_LAST_PART), (24, 5)),
    on_shapes(Muon(lr=0.02, **_EVERY_SPLIT), (2, 6, 24), (12, 12)),
    published(NorMuon(lr=0.02, beta2=0.8, neuron_eps=1e-3), shapes=(*MATRICES, (6, 3, 2, 5))),
    _small(NorMuon()),
    on_shapes(NorMuon(lr=0.02, stacked=True, inputs_first=True), (3, 12, 7), (6, 6)),
    on_shapes(NorMuon(lr=0.02, ns_coefficients=_QUINTIC, **_EVERY_SPLIT), (2, 6, 24), (12, 12)),
    published(
        ScheduleFreeAdamW(lr=0.02, betas=(0.8, 0.95), eps=1e-4, weight_decay=0.2, warmup_steps=30)
    ),
    _small(ScheduleFreeAdamW()),
    _small(ScheduleFreeAdamW(r=0.5, weight_lr_power=1.0)),
    _small(AdEMAMix(beta3_warmup=60, alpha_warmup=30)),
    _small(AdEMAMix(betas=(0.8, 0.95, 0.99), alpha=6, eps=1e-4, weight_decay=0.2)),
    _small(AdEMAMix()),
    published(Adan(lr=0.02, betas=(0.9, 0.8, 0.95), eps=1e-4, weight_decay=0.3)),
    published(Adan(lr=0.02, weight_decay=0.3, no_prox=True)),
    _small(Adan()),
    _small(AdaBelief(betas=(0.8, 0.9), eps=1e-8, weight_decay=0.2)),
    _small(AdaBelief(betas=(0.8, 0.6))),  # never long enough to be rectified
    _small(AdaBelief(eps=1e-8, weight_decay=0.2, decoupled_weight_decay=False, rectify=False)),
    _small(AdaBelief()),
    published(LARS(lr=0.5, momentum=0.8, weight_decay=0.1, trust_coefficient=0.02, nesterov=True)),
    published(LARS(lr=0.1), size=0.0, steps=20, zero_steps=(0,)),  # Either norm may be zero.
    published(LARS()),
    in_optax(LARS(lr=0.5, trust_coefficient=0.02, eps=1e-7)),
    published(polyopt.AdamW(lr=0.02, betas=(0.8, 0.95), weight_decay=0.1, cautious=True)),
    published(Lion(lr=1e-2, weight_decay=0.3, cautious=True)),
    published(ADOPT(lr=0.02, betas=(0.8, 0.95), weight_decay=0.2, decoupled_weight_decay=True)),
    published(ADOPT(lr=0.02, eps=1e-2, weight_decay=0.05, clip_exponent=None), decayed=True),
    _small(ADOPT()),
    published(MARS(lr=0.02, eps=1e-4, weight_decay=0.2, gamma=0.1, lr_1d_factor=0.5)),
    _small(MARS(betas=(0.8, 0.9), optimize_1d=True)),
    _small(MARS()),
    published(ScheduleFreeSGD(lr=0.05, momentum=0.8, weight_decay=0.2, warmup_steps=30)),
    published(ScheduleFreeSGD(r=0.5, weight_lr_power=1.0)),
    _prodigy(betas=(0.8, 0.95), weight_decay=0.2, d0=1e-2, growth_rate=1.1, bias_correction=True),
    _prodigy(beta3=0.9, eps=1e-3, d0=1e-3, d_coef=0.7, safeguard_warmup=True),
    _prodigy(weight_decay=0.1, decoupled_weight_decay=False, d0=1e-3),
    published(Prodigy(), size=1e-6, steps=30, extremes=False),
    decomposing(SOAP(lr=0.02, betas=(0.8, 0.9), eps=1e-3, precondition_frequency=3)),
    decomposing(SOAP(shampoo_beta=0.7, weight_decay=0.3, max_precondition_dim=5)),
    decomposing(SOAP(precondition_1d=True), ((2,), (4, 4))),
    decomposing(Shampoo(lr=0.1, momentum=0.8, eps=0.1, weight_decay=0.2, precondition_frequency=3)),
    decomposing(Shampoo(max_precondition_dim=5)),
]
NAMED = dict(zip(drop_ins.numbered([case.rule.name for case in CASES]), CASES, strict=True))
FIRST = {case.rule.name: case for case in reversed(CASES)}
