"""The classes of `torch.optim.lr_scheduler` as schedules, and back. Also its loss scaler."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polyopt import schedules as s
from polyopt.checkpoint.info import Scaler
from polyopt.formats.schema import validated
from polyopt.frameworks.group_schedules import UNRECOGNIZED, held, warmed
from polyopt.frameworks.metadata import KEY
from polyopt.frameworks.raw import scaler_state
from polyopt.frameworks.snippet import Code, Construction, literal

MODULE = "torch.optim.lr_scheduler"
SCALER_KEYS = {"scale": "scale", "growth": "growth_factor", "backoff": "backoff_factor"}
SCALER_KEYS |= {"interval": "growth_interval", "good": "_growth_tracker"}
_LONGEST_WINDING = 10**6  # Most classes reach a position only by stepping to it.
_BOOKKEEPING = {"base_lrs", "last_epoch", "_step_count", "_last_lr", "verbose", "_is_initial"}
_BOOKKEEPING |= {"_get_lr_called_within_step", "use_beta1", "default_min_lr"}

State = Mapping[str, Any]


class _Group(dict[str, Any]):
    """A parameter group's settings, its number and its base learning rate."""

    def __init__(self, settings: State, number: int, base: float) -> None:
        super().__init__(settings)
        self.number, self.base = number, base

    def share(self, lr: Any) -> float:
        return float(lr) / self.base if self.base else 0.0


def _function(x: State, group: _Group) -> s.Schedule:
    saved = x["lr_lambdas"][group.number]
    schedule: s.Schedule = s.from_record({**json.loads(saved[KEY])})
    return schedule


def _one_cycle(x: State, group: _Group) -> s.Schedule:
    phases = x["_schedule_phases"]
    return s.OneCycle(
        length=x["total_steps"],
        peak=group.share(group["max_lr"]),
        end=group.share(group["min_lr"]),
        rise=(phases[0]["end_step"] + 1) / x["total_steps"],
        curve="cosine" if x["_anneal_func_type"] == "cos" else "linear",
        three_phase=len(phases) == 3,
        momentum=(group["base_momentum"], group["max_momentum"]) if x["cycle_momentum"] else None,
    )


def _restarts(x: State, group: _Group) -> s.Schedule:
    if isinstance(x["T_cur"], float):  # It is told fractions of an epoch, as in its own example.
        raise LookupError
    return s.Restarts(length=x["T_0"], growth=x["T_mult"], end=group.share(x["eta_min"]))


def _plateau(x: State, group: _Group) -> s.Schedule:
    same = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
    return s.Plateau(
        **{name: x[name] for name in same},
        min_lr=float(x["min_lrs"][group.number]),
        best=float(x["best"]) if math.isfinite(x["best"]) else None,
        bad=x["num_bad_epochs"],
        cooling=x["cooldown_counter"],
    )


def _sequence(x: State, group: _Group) -> s.Schedule:
    parts, milestones = [_read(each, group) for each in x["_schedulers"]], x["_milestones"]
    first = parts[0]
    rises = isinstance(first, s.Linear) and first.end == 1 and [first.length] == list(milestones)
    if rises and isinstance(first, s.Linear):
        return warmed(milestones[0], parts[1], first.start)
    return s.Sequence(parts=tuple(parts), milestones=milestones)


def _chain(x: State, group: _Group) -> s.Schedule:
    """Each link scales the learning rate that it finds, unless it sets one or has a floor."""
    parts = [_read(each, group) for each in x["_schedulers"]]
    setting = {"lr_lambdas", "T_0", "total_steps", "_schedulers"}
    if any(each.get("eta_min") or setting & each.keys() for each in x["_schedulers"]):
        raise LookupError
    return s.Product(parts=tuple(parts))


# By class: the keys that only it saves, and its schedule for one group.
CLASSES: dict[str, tuple[str, Callable[[State, _Group], s.Schedule]]] = {
    "StepLR": ("step_size gamma", lambda x, _: s.Step(every=x["step_size"], gamma=x["gamma"])),
    "MultiStepLR": (
        "milestones gamma",
        lambda x, _: s.MultiStep(
            milestones=tuple(
                at for at, n in sorted(x["milestones"].items()) for _ in range(min(n, 99))
            ),
            gamma=x["gamma"],
        ),
    ),
    "ExponentialLR": ("gamma", lambda x, _: s.Exponential(gamma=x["gamma"])),
    "CosineAnnealingLR": (
        "T_max eta_min",
        lambda x, group: s.Cosine(length=x["T_max"], end=group.share(x["eta_min"])),
    ),
    "CosineAnnealingWarmRestarts": ("T_0 T_i T_mult T_cur eta_min", _restarts),
    "LinearLR": (
        "start_factor end_factor total_iters",
        lambda x, _: s.Linear(
            length=x["total_iters"], start=x["start_factor"], end=x["end_factor"]
        ),
    ),
    "ConstantLR": (
        "factor total_iters",
        lambda x, _: held(s.Constant(factor=x["factor"]), x["total_iters"], 1.0),
    ),
    "PolynomialLR": (
        "total_iters power",
        lambda x, _: s.Polynomial(length=x["total_iters"], power=x["power"]),
    ),
    "LambdaLR": ("lr_lambdas", _function),
    "OneCycleLR": ("total_steps _schedule_phases _anneal_func_type cycle_momentum", _one_cycle),
    "ReduceLROnPlateau": (
        "factor min_lrs patience cooldown eps mode threshold threshold_mode mode_worse best "
        "cooldown_counter num_bad_epochs",
        _plateau,
    ),
    "SequentialLR": ("_schedulers _milestones", _sequence),
    "ChainedScheduler": ("_schedulers", _chain),
}
_BY_KEYS = {frozenset(keys.split()): read for keys, read in CLASSES.values()}


def _read(state: State, group: _Group) -> s.Schedule:
    return _BY_KEYS[frozenset(state.keys() - _BOOKKEEPING)](state, group)


def recognize(state: State, settings: State, number: int, base: float) -> s.Schedule | None:
    """Return one group's schedule, if the state dict has exactly the keys of a known class."""
    try:
        found = _read(state, _Group(settings, number, base))
    except (*UNRECOGNIZED, RecursionError):
        return None
    return found if "lr_lambdas" in state else replace(found, unit=None)


def position_of(scheduler: State) -> int | None:
    """A chain has no count of its own, and a plateau schedule's tells nothing of its lr."""
    if "last_epoch" not in scheduler:
        chain = validated(list[dict[Any, Any]], scheduler.get("_schedulers", []), "_schedulers")
        return position_of(chain[0]) if chain else None
    epoch, counts = scheduler["last_epoch"], "num_bad_epochs" not in scheduler
    return int(epoch) if counts and isinstance(epoch, int | float) and 0 <= epoch < 2**62 else None


def _class(name: str, **arguments: Any) -> Construction:
    return Construction(f"{MODULE}.{name}", {"optimizer": Code("optimizer"), **arguments})


def _simple(schedule: s.Schedule, base: float) -> Construction | None:
    length = int(whole) if (whole := getattr(schedule, "length", 0.5)) % 1 == 0 else None
    match schedule:
        case s.Step(every=every, gamma=gamma):
            return _class("StepLR", step_size=every, gamma=gamma)
        case s.MultiStep(milestones=milestones, gamma=gamma):
            return _class("MultiStepLR", milestones=list(milestones), gamma=gamma)
        case s.Exponential(gamma=gamma):
            return _class("ExponentialLR", gamma=gamma)
        case s.Cosine(start=1, end=end) if length:
            return _class("CosineAnnealingLR", T_max=length, eta_min=_rate(end, base))
        case s.Restarts(cycles=1, growth=growth, end=end) if length:
            floor = _rate(end, base)
            return _class("CosineAnnealingWarmRestarts", T_0=length, T_mult=growth, eta_min=floor)
        case s.Linear(start=start, end=end) if length and 0 < start <= 1 and end <= 1:
            return _class("LinearLR", start_factor=start, end_factor=end, total_iters=length)
        case s.Polynomial(start=1, end=0, power=power) if length:
            return _class("PolynomialLR", total_iters=length, power=power)
    return None


def _rate(share: float, base: float) -> float:
    """Undo the rounding of a division by the base, so that groups agree on an absolute lr."""
    return float(f"{share * base:.14g}")


def _native(schedule: s.Schedule, base: float) -> Construction | None:
    if isinstance(schedule, s.Warmup):
        rising = s.Linear(length=schedule.length, start=schedule.start, end=1)
        schedule = s.Sequence(parts=(rising, schedule.then), milestones=(schedule.length,))
    if not isinstance(schedule, s.Sequence):
        return _simple(schedule, base)
    parts, milestones = [_simple(each, base) for each in schedule.parts], schedule.milestones
    usable = all(parts) and 0 not in milestones and len(set(milestones)) == len(milestones)
    return _class("SequentialLR", schedulers=parts, milestones=list(milestones)) if usable else None


def construction(
    found: Sequence[s.Schedule], bases: Sequence[float], position: int
) -> Construction:
    """Return the scheduler for groups at their base lrs: a class of its own, or a `LambdaLR`."""
    first, pairs = found[0], list(zip(found, bases, strict=True))
    if isinstance(first, s.Plateau):
        same = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "eps")
        floors = [getattr(each, "min_lr", 0.0) for each in found]
        return _class("ReduceLROnPlateau", **{k: getattr(first, k) for k in same}, min_lr=floors)
    if isinstance(first, s.OneCycle) and first.end and position < first.length:
        ends = dict(zip(("base_momentum", "max_momentum"), first.momentum or (), strict=False))
        cycle = _class(
            "OneCycleLR",
            max_lr=[first.peak * base for base in bases],
            total_steps=first.length,
            pct_start=first.rise,
            anneal_strategy="cos" if first.curve == "cosine" else "linear",
            cycle_momentum=bool(ends),
            div_factor=first.peak,
            final_div_factor=1 / first.end,
            three_phase=first.three_phase,
            **ends,
        )
        probes = (0, first.length // 3, first.length - 1)
        if all(math.isclose(each(at), first(at)) for each in found for at in probes):
            return cycle
    native, *others = [_native(*each) for each in pairs]
    if native and all(each == native for each in others) and position <= _LONGEST_WINDING:
        return native
    return _class("LambdaLR", lr_lambda=first if len(set(found)) == 1 else list(found))


def memory(plateau: s.Plateau) -> dict[str, Any]:
    """Return the attributes of a `ReduceLROnPlateau` that its constructor does not take."""
    best = {} if plateau.best is None else {"best": plateau.best}
    return best | {"num_bad_epochs": plateau.bad, "cooldown_counter": plateau.cooling}


def scaler_code(scaler: Scaler) -> list[str]:
    return [
        "scaler = torch.amp.GradScaler(next(model.parameters()).device.type)",
        "scaler.load_state_dict(scaler.state_dict() | "
        f"{literal(scaler_state(scaler, SCALER_KEYS))})",
    ]
