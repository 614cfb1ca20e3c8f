"""The wrappers that Accelerate, Lightning and Fabric hand out for optimizers and schedulers."""

from typing import Any

from polyopt_torch.private import FABRIC_WRAPPER

_NAMES = ("AcceleratedOptimizer", "AcceleratedScheduler", "LightningOptimizer", FABRIC_WRAPPER)


def unwrapped(value: Any, attribute: str) -> Any:
    """Return what lies inside. `attribute` is "optimizer" or "scheduler"."""
    while any(cls.__name__ in _NAMES for cls in type(value).__mro__):
        value = getattr(value, attribute)
    return value


def is_accumulating(optimizer: Any) -> bool:
    """Whether this is Accelerate's wrapper, in a pass after which its `step` does nothing."""
    return hasattr(optimizer, "gradient_state") and not optimizer.gradient_state.sync_gradients
