"""The care that unusual parameters need: complex ones, and those that are listed twice."""

from polyopt import Rule
from polyopt.adapter import ParamState, skipping_zeros, traits
from polyopt_torch.backend import BACKEND
from polyopt_torch.shards import Work


def check_complex(rule: Rule, slot: ParamState) -> None:
    """Raise if a rule would misread a complex parameter."""
    if slot.precision.is_compact:
        raise RuntimeError(
            f"Parameter {slot.name!r} is complex, and compact state is real. Give it a group with "
            "state_dtype='float32'."
        )
    if traits(rule, BACKEND.spec(slot.param)).oriented:
        raise RuntimeError(
            f"{rule.name} does not support complex parameters such as {slot.name!r}: it would "
            "take their two parts for an axis. Give them a group with another rule."
        )


def in_rounds(work: Work, any_rounding_bits: bool) -> list[Work]:
    """Rows are read before a step writes, so a second listing's need a step of their own."""
    if not any(
        grad is not None and grad.is_sparse and skipping_zeros(batch, any_rounding_bits).lazy
        for batch, grads in work
        for grad in grads
    ):
        return [work]
    rounds: list[Work] = [[]]
    seen: set[int] = set()
    for batch, grads in work:
        params = {id(slot.param) for slot in batch.parameters}
        if seen & params:
            rounds.append([(batch, grads)])
        else:
            rounds[0].append((batch, grads))
        seen |= params
    return rounds
