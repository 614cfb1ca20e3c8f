"""DeepSpeed's own schedulers as schedules.

They save one number, and their arguments are in the configuration. That number is one less than
the steps taken, so a warm-up begins one position late.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from polyopt import schedules as s
from polyopt.errors import CheckpointError
from polyopt.frameworks.group_schedules import MOMENTUM_LOST, STATE_SCHEDULE, UNSUPPORTED, held
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.torch.schedulers import CLASSES
from polyopt.frameworks.torch.state_dict import plain_value
from polyopt.options import Count, Fraction, NonNegative, Positive, PositiveCount
from polyopt.trainers.settings import REQUIRED, Settings

POSITION = "last_batch_iteration"
_LONGEST_TABLE = 10**6
_WARMUP = ("warmup_num_steps", "warmup_type", POSITION)
_BETWEEN = (*_WARMUP, "warmup_min_lr", "warmup_max_lr")
_CYCLE = (
    "first_step_size",
    "second_step_size",
    "min_lr",
    "max_lr",
    "momentum",
    "min_mom",
    "max_mom",
)
# Those of OneCycle's arguments whose effect no schedule has, and those that then have none.
_UNREAD = ("cycle_first_stair_count", "cycle_second_stair_count", "decay_lr_rate")
_IDLE = ("decay_step_size", "decay_mom_rate", POSITION)
_ARGUMENTS = {
    "WarmupLR": _BETWEEN,
    "WarmupDecayLR": (*_BETWEEN, "total_num_steps"),
    "WarmupCosineLR": (*_WARMUP, "total_num_steps", "warmup_min_ratio", "cos_min_ratio"),
    "OneCycle": (*(f"cycle_{each}" for each in _CYCLE), *_UNREAD, *_IDLE),
}


def _of_group(given: Settings, key: str, number: int, default: Any) -> Any:
    """Return a learning rate that is stated once, or for each group."""
    if isinstance(given.raw(key), list | tuple):
        return given.get(key, tuple[NonNegative, ...])[number]
    return given.get(key, NonNegative, default)


def _warmed(given: Settings, kind: str, low: float) -> s.Schedule:
    length = max(2, given.get("warmup_num_steps", PositiveCount, 1000))
    rise: s.Schedule = s.Linear(length=length, start=low, end=1)
    if given.get("warmup_type", Literal["log", "linear"], "log") == "log":
        if length > _LONGEST_TABLE:
            raise LookupError
        rise = s.Table.sample(lambda t: low + (1 - low) * math.log(t + 1, length), length)
    then: s.Schedule = s.Constant()
    if kind != "WarmupLR":
        decay = given.get("total_num_steps", Count, REQUIRED) - length
        then = s.Linear(length=decay, end=low)
    if kind == "WarmupCosineLR":
        cosine = s.Cosine(length=decay, end=given.get("cos_min_ratio", Fraction, 1e-4))
        then = s.Rescaled(inner=held(cosine, decay), shift=1)
    return s.Rescaled(inner=s.Sequence(parts=(rise, then), milestones=(length,)), shift=-1)


def _one_cycle(given: Settings, low: float) -> s.Schedule:
    if any(given.raw(key) for key in _UNREAD):
        raise LookupError
    up = given.get("cycle_first_step_size", PositiveCount, 2000)
    down = given.get("cycle_second_step_size", Positive, up)
    return s.Warmup(length=up, start=low, then=s.Linear(length=down, end=low))


def _schedule(
    config: Settings, kind: str, number: int, lr: float, position: int
) -> tuple[float, s.Schedule]:
    """Return a group's base learning rate and its schedule."""
    given = config.section("scheduler").section("params")
    if kind == "OneCycle":
        base = _of_group(given, "cycle_max_lr", number, REQUIRED)
        return base, _one_cycle(given, _of_group(given, "cycle_min_lr", number, REQUIRED) / base)
    if kind == "WarmupCosineLR":
        low = given.get("warmup_min_ratio", Fraction, 0.0)
        schedule = _warmed(given, kind, low)
    else:
        base = _of_group(given, "warmup_max_lr", number, 1e-3 if kind == "WarmupDecayLR" else None)
        floor = _of_group(given, "warmup_min_lr", number, 0.0)
        schedule = _warmed(given, kind, floor and floor / (base or 0))
        if base is not None:
            return base, schedule
    # The base is the learning rate that the group was built with, which nothing saves.
    if factor := schedule(position):
        return float(f"{lr / factor:.14g}"), schedule
    first = config.section("optimizer").section("params").get("lr", Positive)
    if first is None or number:
        raise LookupError
    return first, schedule


def read_schedules(
    config: Settings, groups: Sequence[dict[str, Any]], position: int, context: ReadContext
) -> Mapping[float, s.Schedule]:
    """Give each group its "initial_lr", and return the schedule for each of those, if known."""
    section = config.section("scheduler")
    kind, given = section.get("type", str), section.section("params")
    if kind in _ARGUMENTS:
        given.check_keys(_ARGUMENTS[kind], context)
    if kind == "OneCycle" and given.get("cycle_momentum", bool, True):
        context.findings.omit("momentum_cycle", *MOMENTUM_LOST)
    try:
        if kind not in _ARGUMENTS:
            raise LookupError
        lrs = [plain_value(group.get("lr")) for group in groups]
        if not all(isinstance(each, int | float) for each in lrs):
            raise LookupError
        found = [_schedule(config, kind, at, lr, position) for at, lr in enumerate(lrs)]
        if len(set(found)) > len(dict(found)):
            raise LookupError
    except UNSUPPORTED as error:
        if isinstance(error, CheckpointError):
            raise
        source = section.quoted("type") if kind else "a scheduler whose arguments were not saved"
        remedy = STATE_SCHEDULE if config else "Name DeepSpeed's configuration file too."
        context.findings.omit("schedule", f"The schedule of {source}.", remedy)
        return {}
    for group, (base, _) in zip(groups, found, strict=True):
        group["initial_lr"] = base
    return dict(found)


def without_leftovers(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state of one of torch's schedulers, which keeps whatever it has loaded.

    A folder of ours has the keys of a `LambdaLR` and of DeepSpeed's schedulers together.
    """
    others = (keys for name, (keys, _) in CLASSES.items() if name != "LambdaLR")
    is_other = any(state.keys() >= set(keys.split()) for keys in others)
    leftovers = (POSITION, "lr_lambdas") if is_other else (POSITION,)
    return {key: x for key, x in state.items() if key not in leftovers}
