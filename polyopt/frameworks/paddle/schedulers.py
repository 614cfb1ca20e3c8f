"""The classes of `paddle.optimizer.lr` as schedules, and back. Also Paddle's loss scaler.

Their state dicts hold a position and a learning rate, so only a live scheduler tells its function.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polyopt import schedules as s
from polyopt.checkpoint.info import Scaler
from polyopt.frameworks.group_schedules import UNRECOGNIZED, warmed
from polyopt.frameworks.raw import scaler_state
from polyopt.frameworks.run import OptimizerState
from polyopt.frameworks.snippet import Construction, call

MODULE = "paddle.optimizer.lr"
SCALER_KEYS = {"scale": "scale", "growth": "incr_ratio", "backoff": "decr_ratio"}
SCALER_KEYS |= {"interval": "incr_every_n_steps", "good": "incr_count"}
_PLATEAU = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr")
_MEMORY = {"best": "best", "bad": "num_bad_epochs", "cooling": "cooldown_counter"}


def base_lr(scheduler: Any) -> float:
    warms_up = hasattr(scheduler, "start_lr") and hasattr(scheduler, "end_lr")
    return float(scheduler.end_lr if warms_up else scheduler.base_lr)


def _scaled(schedule: s.Schedule, factor: float) -> s.Schedule:
    same = math.isclose(factor, 1, rel_tol=1e-12)
    return schedule if same else s.Product(parts=(s.Constant(factor=factor), schedule))


def remembering(plateau: s.Plateau, saved: Mapping[str, Any]) -> s.Plateau:
    """Return the schedule with the memory that a scheduler's state dict holds."""
    found = {name: saved.get(key) for name, key in _MEMORY.items()}
    return replace(plateau, **{k: None if x is None else float(x) for k, x in found.items()})  # type: ignore[arg-type]


def _read(x: Any) -> s.Schedule:
    base = base_lr(x)
    match type(x).__name__ if type(x).__module__ == MODULE else None:
        case "StepDecay":
            return s.Step(every=x.step_size, gamma=x.gamma)
        case "MultiStepDecay":
            return s.MultiStep(milestones=x.milestones, gamma=x.gamma)
        case "ExponentialDecay":
            return s.Exponential(gamma=x.gamma)
        case "NaturalExpDecay":
            return s.Exponential(gamma=math.exp(-x.gamma))
        case "CosineAnnealingDecay":
            return s.Cosine(length=x.T_max, end=x.eta_min / base)
        case "CosineAnnealingWarmRestarts":
            return s.Restarts(length=x.T_0, growth=x.T_mult, end=x.eta_min / base)
        case "LinearLR":
            return s.Linear(length=x.total_steps, start=x.start_factor, end=x.end_factor)
        case "PolynomialDecay" if not x.cycle:
            return s.Polynomial(length=x.decay_steps, power=x.power, end=x.end_lr / base)
        case "PiecewiseDecay":
            levels = [s.Constant(factor=each / base) for each in x.values]
            parts = (*levels[: len(x.boundaries)], levels[-1])
            return s.Sequence(parts=parts, milestones=x.boundaries)
        case "NoamDecay":
            rising = warmed(x.warmup_steps, s.InverseSqrt(timescale=x.warmup_steps))
            return _scaled(rising, (x.d_model * x.warmup_steps) ** -0.5)
        case "LinearWarmup" if isinstance(x.learning_rate, int | float):
            return warmed(
                x.warmup_steps, s.Constant(factor=x.learning_rate / base), x.start_lr / base
            )
        case "LinearWarmup":
            then = _scaled(_read(x.learning_rate), base_lr(x.learning_rate) / base)
            return warmed(x.warmup_steps, then, x.start_lr / base)
        case "OneCycleLR":
            ends, lrs = vars(x)["_step_config"], vars(x)["_lr_config"]
            return s.OneCycle(
                length=x.total_steps,
                peak=lrs[1] / base,
                end=lrs[-1] / base,
                rise=(ends[1] + 1) / x.total_steps,
                curve="cosine" if "cos" in x.anneal_func.__name__ else "linear",
                three_phase=len(lrs) == 4,
            )
        case "ReduceOnPlateau":
            plateau = s.Plateau(**{name: getattr(x, name) for name in _PLATEAU}, eps=x.epsilon)
            return remembering(plateau, vars(x))
        case "LambdaDecay" if isinstance(x.lr_lambda, s.Schedule):
            return x.lr_lambda
    raise LookupError


def recognize(scheduler: Any) -> s.Schedule | None:
    try:
        found = _read(scheduler)
    except UNRECOGNIZED:
        return None
    return found if hasattr(scheduler, "lr_lambda") else replace(found, unit=None)


def _class(name: str, **arguments: Any) -> Construction:
    return Construction(f"{MODULE}.{name}", arguments)


def construction(schedule: s.Schedule, base: float) -> Construction:
    """Return a class of its own that `step(position)` can set, or else a `LambdaDecay`."""
    length = int(whole) if (whole := getattr(schedule, "length", 0.5)) % 1 == 0 else None
    lr = {"learning_rate": base}
    match schedule:
        case s.Step(every=every, gamma=gamma) if gamma < 1:
            return _class("StepDecay", **lr, step_size=every, gamma=gamma)
        case s.MultiStep(milestones=at, gamma=gamma) if gamma < 1 and list(at) == sorted({*at}):
            return _class("MultiStepDecay", **lr, milestones=list(at), gamma=gamma)
        case s.Exponential(gamma=gamma) if 0 < gamma < 1:
            return _class("ExponentialDecay", **lr, gamma=gamma)
        case s.Cosine(start=1, end=end) if length:
            return _class("CosineAnnealingDecay", **lr, T_max=length, eta_min=end * base)
        case s.Restarts(cycles=1, growth=1 | 2 as growth, end=end) if length:
            options = {"T_0": length, "T_mult": growth, "eta_min": end * base}
            return _class("CosineAnnealingWarmRestarts", **lr, **options)
        case s.Linear(start=1, end=end) | s.Polynomial(start=1, end=end) if length and (
            power := getattr(schedule, "power", 1.0)
        ):
            options = {"decay_steps": length, "end_lr": end * base, "power": power}
            return _class("PolynomialDecay", **lr, **options)
        case s.Warmup(start=start, then=then) if start * base < base:
            inner = base if then == s.Constant() else construction(then, base)
            options = {"warmup_steps": schedule.length, "start_lr": start * base, "end_lr": base}
            if not isinstance(inner, Construction) or "lr_lambda" not in inner.arguments:
                return _class("LinearWarmup", learning_rate=inner, **options)
        case s.Plateau():
            same = {name: getattr(schedule, name) for name in _PLATEAU}
            return _class("ReduceOnPlateau", **lr, **same, epsilon=schedule.eps)
    return _class("LambdaDecay", **lr, lr_lambda=schedule)


def memory(plateau: s.Plateau) -> dict[str, Any]:
    """Return the attributes of a `ReduceOnPlateau` that its constructor does not take."""
    return {key: getattr(plateau, name) for name, key in _MEMORY.items()}


def obstacle(optimizer: OptimizerState) -> str | None:
    found = {replace(each, unit=None) for each in optimizer.schedules or ()}
    floors = {x.base_lr for x in optimizer.groups if getattr(x.schedule, "min_lr", 0)}
    if len(found) > 1 or len(floors) > 1:
        return (
            "the groups' learning rates do not stay in proportion, and Paddle has one schedule "
            "for all"
        )
    return None


def scaler_code(scaler: Scaler) -> list[str]:
    state = scaler_state(scaler, SCALER_KEYS)
    good = state.pop("incr_count", 0)
    made = call("paddle.amp.GradScaler", {"init_loss_scaling": state.pop("scale"), **state})
    return [
        f"scaler = {made}",
        f"scaler.load_state_dict(scaler.state_dict() | {{'incr_count': {good}}})",
    ]
