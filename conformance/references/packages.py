"""The rules that come from papers, as packages for PyTorch have them."""

import contextlib

import lion_pytorch
import numpy as np
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

import polyopt
from conformance.natives.torch import follow
from conformance.problem import Problem
from conformance.references import muon, preconditioned, timm
from polyopt.rule import options_of
from problems import drift


def _schedule_free(params, **options):
    optimizer = schedulefree.AdamWScheduleFree(params, **options)
    optimizer.train()
    return optimizer


def _schedule_free_sgd(params, **options):
    optimizer = schedulefree.SGDScheduleFree(params, **options)
    optimizer.train()
    return optimizer


def _lion(params, cautious, **options):
    if cautious:
        return timm.optimizer_class("lion", "Lion")(params, caution=True, **options)
    return lion_pytorch.Lion(params, **options)


def _cautious_adamw(params, lr, betas, eps, weight_decay, **others):
    cls = timm.optimizer_class("adamw", "AdamWLegacy")
    return cls(params, lr, betas, eps, weight_decay, caution=True)


def _adopt(params, clip_exponent, decoupled_weight_decay, **options):
    cls = timm.optimizer_class("adopt", "Adopt")
    return cls(params, clip_exp=clip_exponent, decoupled=decoupled_weight_decay, **options)


def _mars(params, **options):
    return timm.optimizer_class("mars", "Mars")(params, **options)


def _prodigy(params, decoupled_weight_decay, bias_correction, **options):
    renamed = {"decouple": decoupled_weight_decay, "use_bias_correction": bias_correction}
    return prodigyopt.Prodigy(params, **renamed, **options)


def _ademamix(params, alpha_warmup, beta3_warmup, **options):
    cls = pytorch_optimizer.AdEMAMix
    optimizer = cls(params, **options, t_alpha_beta3=beta3_warmup, weight_decouple=True)
    # The package has one length for both warm-ups.
    optimizer.schedule_alpha = lambda _, step, alpha: cls.schedule_alpha(alpha_warmup, step, alpha)
    return optimizer


def _adan(params, no_prox, **options):
    return pytorch_optimizer.Adan(params, weight_decouple=no_prox, **options)


def _adabelief(params, decoupled_weight_decay, **options):
    return pytorch_optimizer.AdaBelief(params, weight_decouple=decoupled_weight_decay, **options)


# Each rule's constructor, and its state's keys in the package's state or group.
_MOMENTS = {"first_moment": "exp_avg", "second_moment": "exp_avg_sq"}
_AVERAGING = {"base_iterate": "z", "largest_rate": "lr_max", "weight_sum": "weight_sum"}
_PACKAGES = {
    "AdamW": (_cautious_adamw, _MOMENTS),
    "ADOPT": (_adopt, _MOMENTS),
    "MARS": (_mars, _MOMENTS | {"previous_gradient": "last_grad"}),
    "Prodigy": (
        _prodigy,
        _MOMENTS
        | {"gradient_sum": "s", "start": "p0", "d": "d", "largest_d": "d_max"}
        | {"numerator": "d_numerator", "shared_step": "k", "count": "k"},
    ),
    "ScheduleFreeSGD": (_schedule_free_sgd, _AVERAGING),
    "Lion": (_lion, {"gradient_average": "exp_avg"}),
    "Muon": (None, {"gradient_average": "momentum_buffer"}),
    "NorMuon": (
        None,
        {"gradient_average": "momentum_buffer", "neuron_squares": "second_momentum_buffer"},
    ),
    "ScheduleFreeAdamW": (_schedule_free, _AVERAGING | {"second_moment": "exp_avg_sq"}),
    "AdEMAMix": (
        _ademamix,
        {"fast_average": "exp_avg", "slow_average": "exp_avg_slow", "second_moment": "exp_avg_sq"},
    ),
    "Adan": (
        _adan,
        {
            "gradient_average": "exp_avg",
            "change_average": "exp_avg_diff",
            "lookahead_moment": "exp_avg_sq",
            "previous_gradient": "previous_grad",
        },
    ),
    "AdaBelief": (_adabelief, {"gradient_average": "exp_avg", "gradient_spread": "exp_avg_var"}),
    "LARS": (pytorch_optimizer.LARS, {"scaled_gradient_trace": "momentum_buffer"}),
}


def optimizer_for(rule, params):
    if isinstance(rule, polyopt.Muon):
        return muon.ByMatrix(rule, params)
    return _PACKAGES[rule.name][0](params, **options_of(rule))


def run(rule, problem):
    if rule.name in preconditioned.RUNS:
        return preconditioned.RUNS[rule.name](rule, problem)
    _, keys = _PACKAGES[rule.name]

    def states(optimizer):
        (group,) = optimizer.param_groups
        found = [group | optimizer.state[param] for param in group["params"]]
        return [{ours: each[theirs] for ours, theirs in keys.items()} for each in found]

    coarse = getattr(rule, "ns_dtype", None) == "bfloat16"
    unrounded = isinstance(rule, polyopt.Muon) and not coarse
    with muon.iterating_in(torch.float64) if unrounded else contextlib.nullcontext():
        dtype = "float32" if coarse else "float64"
        found = follow(lambda params: optimizer_for(rule, params), states, problem, dtype)
    for at, weight in enumerate(problem.weights()):
        if rule.name == "Adan":  # Its package keeps the negative.
            found["previous_gradient", at] *= -1
        elif rule.name == "MARS" and weight.ndim < 2 and not rule.optimize_1d:  # never read
            del found["previous_gradient", at]
        elif rule.name == "Prodigy":
            found["previous_d", at] = np.append(rule.d0, found["d", at][:-1])
    return found


def check_eval_and_train(engine):
    rule, problem = polyopt.ScheduleFreeAdamW(lr=0.02, weight_decay=0.1, warmup_steps=5), Problem()
    start, params = problem.weights(), problem.weights()
    tensors = list(map(torch.tensor, start))
    ours = polyopt.Optimizer(params, rule, engine=engine)
    theirs = _schedule_free(tensors, **options_of(rule))
    for number, grads in enumerate(problem.gradients(), 1):
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        ours.step(grads)
        theirs.step()
        for switch in ("eval", "train") if number in (40, 100) else ():
            before = params[0].copy()
            getattr(ours, switch)()
            getattr(theirs, switch)()
            assert drift(params[:1], [before], start[:1]) > 0.01
            for param, tensor, first in zip(params, tensors, start, strict=True):
                assert drift([param], [tensor.numpy()], [first]) < 1e-11, (number, switch)
