"""MindSpore's and MindFormers' schedule cells as schedules, and the code for a loss scaler."""

import math
from collections.abc import Mapping
from typing import Any

from polyopt import schedules as s
from polyopt.checkpoint.info import Scaler
from polyopt.frameworks.group_schedules import UNRECOGNIZED, held, warmed
from polyopt.frameworks.raw import scaler_state
from polyopt.frameworks.snippet import call
from polyopt.frameworks.torch import schedulers as torch_schedulers
from polyopt.model.arrays import intended

SCALER_KEYS = {"scale": "scale_value", "growth": "scale_factor", "interval": "scale_window"}
EXPERIMENTAL = "mindspore.experimental.optim.lr_scheduler"
_OWN, _FORMERS = "mindspore.nn.learning_rate_schedule", "mindformers.core.lr.lr_schedule"


def _own(x: Any, name: str, base: float) -> s.Schedule:
    match name:
        case "ExponentialDecayLR" if x.is_stair:
            return s.Step(every=x.decay_steps, gamma=x.decay_rate)
        case "ExponentialDecayLR":
            return s.Exponential(gamma=x.decay_rate ** (1 / x.decay_steps))
        case "NaturalExpDecayLR" if x.is_stair:
            return s.Step(every=x.decay_steps, gamma=math.exp(-x.decay_rate * x.decay_steps))
        case "NaturalExpDecayLR":
            return s.Exponential(gamma=math.exp(-x.decay_rate))
        case "CosineDecayLR":
            return held(s.Cosine(length=x.decay_steps, end=x.min_lr / base), x.decay_steps)
        case "PolynomialDecayLR" if not x.update_decay_steps:
            return s.Polynomial(length=x.decay_steps, power=x.power, end=x.end_learning_rate / base)
        case "WarmUpLR":
            return s.Warmup(length=x.warmup_steps)
    raise LookupError


def formers_schedule(name: str, given: Mapping[str, Any]) -> s.Schedule:
    """Return what a class of MindFormers follows with these arguments, or raise `LookupError`."""
    x = {key: value for key, value in given.items() if value is not None}
    base, total = float(x["learning_rate"]), x.get("total_steps", -1)

    def steps(what: str, otherwise: int) -> int:
        ratio = x.get(f"{what}_ratio")
        return int(x.get(f"{what}_steps", otherwise) if ratio is None else total * ratio)

    warmup = steps("warmup", 0)
    end = float(x.get("lr_end", 0 if name.startswith("Cosine") else 1e-7)) / base
    level = name == "ConstantWarmUpLR" or (name == "CosineWithWarmUpLR" and end == 1)
    if total < 0 and (not level or x.get("warmup_ratio")):
        raise LookupError("the total number of steps is not known")
    if total < 0:
        return warmed(warmup, s.Constant(), float(x.get("warmup_lr_init", 0)) / base)
    if name != "CosineWithWarmUpLR":  # The other classes take this argument and never read it.
        x.pop("decay_ratio", None)
    length = max(total - warmup, 1)
    then: s.Schedule
    match name:
        case "ConstantWarmUpLR":
            then = s.Constant()
        case "LinearWithWarmUpLR":
            then = s.Linear(length=length)
        case "CosineWithWarmUpLR":
            then = s.Cosine(length=length / 2 / x.get("num_cycles", 0.5), end=end)
        case "CosineWithRestartsAndWarmUpLR":
            then = s.Restarts(length=length, cycles=x.get("num_cycles", 1), end=end)
        case "PolynomialWithWarmUpLR":
            if steps("decay", length) < length:
                raise LookupError("after decay_steps, its learning rate falls on below lr_end")
            then = s.Polynomial(length=steps("decay", length), power=x.get("power", 1), end=end)
        case "WarmUpStableDecayLR":
            stable = steps("decay_start", total) - warmup
            then = s.WarmupStableDecay(warmup=0, stable=stable, decay=length - stable, end=end)
        case _:
            raise LookupError
    whole = warmed(warmup, then, float(x.get("warmup_lr_init", 0)) / base)
    return held(whole, steps("decay", total), end) if name.startswith("Cosine") else whole


def _formers(cell: Any, name: str, base: float) -> s.Schedule:
    """These keep most of their arguments as float32 tensors."""
    x = {
        key: intended(value.asnumpy()) if hasattr(value, "asnumpy") else value
        for key, value in vars(cell).items()
        if key.endswith("_steps")
        or key in ("learning_rate", "lr_end", "warmup_lr_init", "num_cycles", "power")
    }
    rest = x.get("cosine_steps") or x.get("decay_steps", 0)
    return formers_schedule(
        name, {"total_steps": x.get("decay_start_steps", x["warmup_steps"]) + rest} | x
    )


def recognize(cell: Any, base: float) -> s.Schedule | None:
    try:
        return {_OWN: _own, _FORMERS: _formers}[type(cell).__module__](
            cell, type(cell).__name__, base
        )
    except UNRECOGNIZED:
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    number = intended(value.asnumpy()) if hasattr(value, "asnumpy") else value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def like_torch(scheduler: Any, number: int, base: float) -> s.Schedule | None:
    """The schedulers of `experimental.optim` have the names and attributes of torch's."""
    name = type(scheduler).__name__
    if type(scheduler).__module__ != EXPERIMENTAL or name not in torch_schedulers.CLASSES:
        return None
    own = {key: _plain(x) for key, x in vars(scheduler).items() if key != "optimizer"}
    own["num_bad_epochs"] = own.get("wait")
    if name == "LambdaLR":
        return (
            own["lr_lambdas"][number] if isinstance(own["lr_lambdas"][number], s.Schedule) else None
        )
    state = {key: own.get(key) for key in torch_schedulers.CLASSES[name][0].split()}
    return torch_schedulers.recognize(state, {}, number, base)


def scaler_arguments(scaler: Scaler) -> dict[str, Any]:
    """It takes a whole factor, and shrinks by the same."""
    found = {"scale_factor": 2, "scale_window": 2000} | scaler_state(scaler, SCALER_KEYS)
    return found | {"scale_factor": round(found["scale_factor"])}


def scaler_code(scaler: Scaler) -> list[str]:
    return [
        f"scaler = {call('mindspore.amp.DynamicLossScaler', scaler_arguments(scaler))}",
        f"scaler.counter.set_data(mindspore.Tensor({scaler.good or 0}, mindspore.int32))",
    ]
