"""What state a rule keeps for a parameter, found without allocating it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import array_api_compat.numpy as compat
import numpy as np

from polyopt.model.arrays import NumpyArray, Spec, numpy_dtype, working_dtype
from polyopt.model.namespace import restrict, with_bfloat16
from polyopt.rule import Array, Namespace, Rule, State, with_options

SHARED_STEP = "shared_step"  # how many steps a copy of the shared state has seen


class StateLayout(NamedTuple):
    """A parameter's state arrays, and the names of its scalar state."""

    arrays: dict[str, Spec]
    scalars: tuple[str, ...]


def _full(shape: Any, fill_value: float, *, dtype: Any = None, device: Any = None) -> NumpyArray:
    return np.broadcast_to(np.asarray(fill_value, dtype or np.float64), shape)


def _full_like(x: Array, /, fill_value: float, *, dtype: Any = None, device: Any = None) -> Array:
    return _full(x.shape, fill_value, dtype=dtype or x.dtype)


NUMPY = with_bfloat16(restrict(compat))
# Constant arrays are broadcast from one element, so `init` costs no memory until it is stored.
FRUGAL_NUMPY = with_bfloat16(
    restrict(
        compat,
        full=_full,
        zeros=functools.partial(_full, fill_value=0.0),
        ones=functools.partial(_full, fill_value=1.0),
        full_like=_full_like,
        zeros_like=functools.partial(_full_like, fill_value=0.0),
        ones_like=functools.partial(_full_like, fill_value=1.0),
    )
)


def first_shared(rule: Rule) -> dict[str, float]:
    """Return the shared state, if any. Each parameter keeps a copy among its scalar state."""
    shared = {key: float(value) for key, value in rule.init_shared().items()}
    return shared and shared | {SHARED_STEP: 0.0}


def first_state(rule: Rule, xp: Namespace, param: Array) -> tuple[State, dict[str, float]]:
    """Run `init`, and return its arrays and its scalars apart."""
    state = rule.init(xp, param)
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise TypeError(f"{rule.name}.init must return a dict with string keys, not {state!r}.")
    state = state | first_shared(rule)
    scalars = {key: float(value) for key, value in state.items() if type(value) in (int, float)}
    return {key: value for key, value in state.items() if key not in scalars}, scalars


@dataclasses.dataclass(eq=False)
class _Unread:
    """Stands for weights, of which `init` can learn only the shape and the type."""

    shape: tuple[int, ...]
    dtype: Any
    ndim: int
    device: str = "cpu"

    def _refuse(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError("The weights have no values here.")

    __array__ = __bool__ = __eq__ = __ne__ = _refuse  # Any object would answer these.


@functools.lru_cache(maxsize=4096)
def scalars_beside_zeros(rule: Rule, param: Spec) -> dict[str, float] | None:
    """Return the first scalar state if all arrays start as zeros whatever the weights, or None."""
    weights = _Unread(param.shape, numpy_dtype(working_dtype(param.dtype)), len(param.shape))
    try:
        arrays, scalars = first_state(rule, FRUGAL_NUMPY, weights)
        constant = all(type(x) is np.ndarray and not any(x.strides) for x in arrays.values())
        zeros = constant and not any(any(x.flat[:1].tobytes()) for x in arrays.values())
    except Exception:  # It reads the weights. A fault of its own shows again with them.
        return None
    return scalars if zeros else None


_latest = [(Rule(), Rule())]


def without_lr(rule: Rule) -> Rule:
    """Return `rule` at a fixed `lr`: a key for whatever does not follow the schedule."""
    given, result = _latest[0]  # A loop over parameters asks about one rule again and again.
    if given is not rule:
        result = with_options(rule, {"lr": _stand_in_lr(type(rule))})
        _latest[0] = rule, result
    return result


@functools.cache
def _stand_in_lr(cls: type[Rule]) -> float:
    # A rule may limit its learning rate, but its own default is within those limits.
    default = next(field.default for field in dataclasses.fields(cls) if field.name == "lr")
    return default if isinstance(default, float) and default else 0.5


def state_layout(rule: Rule, param: Spec, transposed: bool = False) -> StateLayout:
    """Return the state that `rule` keeps for such a parameter.

    If the rule sees it `transposed`, state of the parameter's shape is stored as the parameter is.
    """
    seen = param._replace(shape=param.shape[::-1]) if transposed else param
    layout = _layout(without_lr(rule), seen)
    if not transposed:
        return layout
    arrays = {
        key: spec._replace(shape=param.shape) if spec.shape == seen.shape else spec
        for key, spec in layout.arrays.items()
    }
    return layout._replace(arrays=arrays)


@functools.lru_cache(maxsize=4096)
def _layout(rule: Rule, param: Spec) -> StateLayout:
    stand_in = _full(param.shape, 1.0, dtype=numpy_dtype(working_dtype(param.dtype)))
    with np.errstate(all="ignore"):
        arrays, scalars = first_state(rule, FRUGAL_NUMPY, stand_in)
    for key, value in arrays.items():
        found = getattr(value, "dtype", type(value).__name__)
        if found not in (np.float32, np.float64):
            raise TypeError(
                f"{rule.name}.init: state {key!r} must be a float32 or float64 array or a "
                f"Python float, not {found}. Give it dtype=param.dtype."
            )
    specs = {key: Spec(value.shape, value.dtype.name) for key, value in arrays.items()}
    return StateLayout(specs, tuple(scalars))
