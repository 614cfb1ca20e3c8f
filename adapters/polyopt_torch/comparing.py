"""Compare containers of tensors at the speed of `==`, which every step does to notice edits."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode, has_torch_function

_PROBE = (torch.empty(0, device="cpu"),)


class _ByIdentity(TorchFunctionMode):
    """Lists and dicts call `Tensor.__eq__` only for two objects, so the answer is always no."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> bool:
        return False


def unchanged(now: object, before: object) -> bool:
    """Whether two nests of lists and dicts hold equal values and the very same tensors."""
    with _ByIdentity():
        try:  # A tensor subclass can switch modes off, and an array's `==` has no truth value.
            return has_torch_function(_PROBE) and bool(now == before)
        except (TypeError, ValueError):
            return False


def changed_at(now: list[Any], before: list[Any]) -> list[int]:
    """Return the positions at which two lists of one length are not `unchanged`."""
    with _ByIdentity():
        try:
            if has_torch_function(_PROBE):
                return [at for at, each in enumerate(now) if each != before[at]]
        except (TypeError, ValueError):
            pass
    return list(range(len(now)))
