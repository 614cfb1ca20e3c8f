"""A learning rate that is a tensor, which the kernels read where it lies."""

import functools
from dataclasses import replace

import numpy as np
import torch

from polyopt import Rule
from polyopt.adapter import FRUGAL_NUMPY, ParamGroup, Shape, first_state, with_options
from polyopt_torch.groups import GroupDict, ignores_rate


def device_rate(group: GroupDict) -> torch.Tensor | None:
    """Return a group's rate, unless the host is the one to read it."""
    rate = group["lr"]
    if not isinstance(rate, torch.Tensor) or rate.numel() != 1 or ignores_rate(group):
        return None
    beside = group.get("capturable") and all(param.is_cpu for param in group["params"])
    return rate if beside or not rate.is_cpu else None


def is_blank(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


@functools.lru_cache(maxsize=1024)
def _starts_from_rate(rule: Rule, shape: Shape) -> bool:
    param = np.broadcast_to(np.float32(1), shape)
    rules = rule, with_options(rule, {"lr": rule.lr / 2})
    with np.errstate(all="ignore"):
        first, second = (repr(first_state(each, FRUGAL_NUMPY, param)) for each in rules)
    return first != second


def ready_to_start(batch: ParamGroup, grads: list[torch.Tensor | None]) -> ParamGroup:
    """Read the rate if new state begins with it, as Rprop's step sizes do."""
    pairs = zip(batch.parameters, grads, strict=True)
    shapes = {tuple(s.param.shape) for s, grad in pairs if grad is not None and not s.started}
    if is_blank(batch.lr_tensor) or not any(_starts_from_rate(batch.rule, each) for each in shapes):
        return batch
    return replace(batch, rule=with_options(batch.rule, {"lr": batch.lr_tensor.item()}))
