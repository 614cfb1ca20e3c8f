"""The clipping and the schedule of a trainer that always has both, and saves neither's settings."""

import math

from polyopt.errors import CheckpointError
from polyopt.frameworks.group_schedules import STATE_SCHEDULE
from polyopt.options import Limit, UnfitError, conform
from polyopt.trainers.inputs import Inputs, RawRun

_LIMIT = "max_grad_norm"


def take_stated_limit(inputs: Inputs) -> float | None:
    """Return `--set max_grad_norm`, and hide it from the optimizer, whose argument it is not."""
    others = dict(inputs.options.get("set", {}))
    if _LIMIT not in others:
        return None
    stated = others.pop(_LIMIT)
    inputs.options = {**inputs.options, "set": others}
    try:
        limit: float = conform(stated, Limit)
    except UnfitError:
        raise CheckpointError(
            f"--set {_LIMIT}=N takes the norm at which the run clipped, or 0 if it did not clip, "
            f"and not {stated!r}."
        ) from None
    return limit


def omit_unsaved(saved: RawRun, files: str, option: str, limit: float | None) -> None:
    """List both as omitted, unless the user states them. `option` is the limit's name there."""
    facts, findings = saved.contents.trainer, saved.context.findings
    if saved.contents.optimizer is None:
        return
    facts.max_grad_norm = limit if limit and limit < math.inf else None
    facts.limit_origin = "supplied"
    what = f"The schedule, of which {files} has only the position."
    findings.omit("schedule", what, STATE_SCHEDULE)
    if limit is None:
        remedy = f"State the run's {option}, as in --set {_LIMIT}=1.0 for its default."
        findings.omit("clipping", f"The clipping, whose limit is not in {files}.", remedy)
