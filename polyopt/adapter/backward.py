"""Take a step a bucket at a time, while the backward pass is still making gradients."""

import contextlib
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from polyopt.model.groups import ParamGroup
from polyopt.rule import Array, Rule
from polyopt.runtime.stepper import Stepper

BUCKET_BYTES = 16 * 2**20  # A step of fewer would be mostly overhead.
_AFTERWARDS = "Call backward() and step() one after the other instead."
_SCALER = "a loss scaler must see all of them, to unscale them or to skip the step"
_active: dict[Stepper, "GradientBuckets"] = {}
# The steppers whose last step was taken in backward, each with the ids of its parameters.
_finished: weakref.WeakKeyDictionary[Stepper, set[int]] = weakref.WeakKeyDictionary()


def backward_step_error(because: str) -> RuntimeError:
    """Return the error for something that cannot work with `step_in_backward`.

    Args:
        because: The clause that follows "but". In it, "them" stands for the gradients.
    """
    return RuntimeError(
        f"step_in_backward applies each gradient before the others exist, but {because}. "
        f"{_AFTERWARDS}"
    )


def check_backward_step(
    optimizer: object,
    groups: Iterable[ParamGroup],
    *,
    clips: bool,
    scales: bool = False,
    processes: int = 1,
) -> None:
    """Raise unless an optimizer can take its step during the backward pass.

    Args:
        optimizer: An adapter's optimizer, or one of a subclass.
        groups: Its groups.
        clips: Whether the gradients are clipped by a global norm.
        scales: Whether a loss scaler is in use.
        processes: The number of processes that average their gradients after the pass.
    """
    cls: Any = type(optimizer)
    if clips:
        raise backward_step_error("clipping by a global norm needs all of them first")
    if not inspect.unwrap(cls.step).__module__.startswith("polyopt_"):
        raise backward_step_error(f"{cls.__name__} has a step() of its own, which would miss most")
    for group in groups:
        if group.rule.init_shared():
            raise backward_step_error(f"{group.rule.name} sums over all of them first")
    if scales:
        raise backward_step_error(_SCALER)
    if processes > 1:
        raise backward_step_error(
            f"data parallelism averages them over the {processes} processes only afterwards"
        )


@contextlib.contextmanager
def refusing_scalers(cls: Any, is_enabled: Callable[[Any], bool]) -> Iterator[None]:
    """Make a loss scaler's `scale` raise inside `step_in_backward`.

    An optimizer does not know of a scaler until that steps it, which would be too late.

    Args:
        cls: The framework's class of loss scalers.
        is_enabled: Tells whether one of them scales at all.
    """
    scale = cls.scale

    def refuse(scaler: Any, *arguments: Any, **keywords: Any) -> Any:
        if _active and is_enabled(scaler):
            raise backward_step_error(_SCALER)
        return scale(scaler, *arguments, **keywords)

    cls.scale = refuse
    try:
        yield
    finally:
        cls.scale = scale


@contextlib.contextmanager
def _finishing(buckets: "GradientBuckets") -> Iterator[None]:
    if buckets.has_stepped:
        raise RuntimeError(
            "optimizer.step() was called twice inside one step_in_backward, which would step "
            "only some parameters again. Remove the calls: it takes the step by itself."
        )
    buckets.check_untouched()
    yield
    buckets.has_stepped = True


def around_step(
    stepper: Stepper, has_gradients: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    """Wrap the body of `step()`. Inside step_in_backward, that takes what the pass has left."""
    if stepper in _active:
        return _finishing(_active[stepper])
    if _finished and _finished.pop(stepper, set()) and not has_gradients():
        raise RuntimeError(
            "step_in_backward has already taken this step and freed the gradients, so whatever "
            "was done to them since, such as clipping, had no effect. Remove this call of step(). "
            "To work on the gradients, leave out step_in_backward."
        )
    return contextlib.nullcontext()


def check_not_freed(params: Iterable[Array]) -> None:
    """Raise if `step_in_backward` freed the gradient of a parameter that is now being clipped."""
    if any(id(param) in stepped for param in params for stepped in _finished.values()):
        raise _late_clipping()


def check_not_clipped_late(params: Sequence[Array], has_gradient: Callable[[Array], bool]) -> None:
    """Raise if a script clips these parameters after `step_in_backward` has taken the step.

    The list may be empty, since a script may leave out the parameters that have no gradient.
    """
    for stepped in list(_finished.values()):
        own = [each for each in params if id(each) in stepped]
        if (own or not params) and not any(map(has_gradient, own)):
            raise _late_clipping()


def _late_clipping() -> RuntimeError:
    return backward_step_error(
        "they are being clipped afterwards, when the step has already been taken"
    )


class _Waiting(NamedTuple):
    param: Array
    name: str
    size: int
    version: object


class GradientBuckets:
    """A context that collects finished gradients, and has each full bucket of them applied.

    Args:
        stepper: The optimizer's.
        apply: Steps some parameters, and frees their gradients.
        version: Gives a value that changes whenever a parameter's gradient is written to.
        groups: Gives the optimizer's groups with their present rules.
    """

    def __init__(
        self,
        stepper: Stepper,
        apply: Callable[[list[Array]], None],
        version: Callable[[Array], object],
        groups: Callable[[], list[ParamGroup]],
    ) -> None:
        self._stepper, self._apply, self._version = stepper, apply, version
        self._groups = groups
        self._rules: list[Rule] | None = None  # those of the first bucket
        self._seen: set[int] = set()
        self._waiting: list[_Waiting] = []
        self._bytes = 0
        self.has_stepped = False  # whether the optimizer's step() has taken the rest

    def __enter__(self) -> "GradientBuckets":
        self._stepper.check_training()
        self._check_not_measured()
        if self._stepper in _active:
            raise RuntimeError("This optimizer is already inside step_in_backward.")
        _active[self._stepper], self._stepper.steps_in_backward = self, True
        _finished.pop(self._stepper, None)
        return self

    def __exit__(self, raised: object, *others: object) -> None:
        del _active[self._stepper]
        if self.has_stepped and self._seen:
            _finished[self._stepper] = self._seen
        if raised and not self.has_stepped and (stepped := len(self._seen) - len(self._waiting)):
            warnings.warn(
                f"The step was cut short after {stepped} parameters had taken it. The others have "
                "not. To go on exactly, load the last checkpoint.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _check_not_measured(self) -> None:
        if self._stepper.track_update_norm:
            raise backward_step_error("track_update_norm measures one step over all of them")

    def add(self, param: Array, name: str, size: int) -> None:
        """Note that a parameter's gradient, of `size` bytes, is complete."""
        if self.has_stepped:
            raise RuntimeError(
                f"Parameter {name!r} got a gradient after optimizer.step(), inside one "
                "step_in_backward. That takes one step by itself, so enter it anew for each."
            )
        if id(param) in self._seen:
            raise RuntimeError(
                f"Parameter {name!r} got a second gradient inside one step_in_backward. To "
                "accumulate, run all backward passes but the last before entering it. A weight "
                "that checkpointed segments share needs use_reentrant=False."
            )
        self._seen.add(id(param))
        self._waiting.append(_Waiting(param, name, size, self._version(param)))
        self._bytes += size
        if self._bytes >= BUCKET_BYTES and len(self._waiting) > 1:
            # The smallest stays to the end, to show whether the loop works on the gradients.
            smallest, *others = sorted(self._waiting, key=lambda each: each.size)
            self._waiting, self._bytes = [smallest], 0
            self._rules = self._rules or [each.rule for each in self._groups()]
            self._apply([each.param for each in others])

    @property
    def waiting(self) -> list[Array]:
        """The parameters whose gradients are complete, and not yet applied."""
        return [each.param for each in self._waiting]

    def check_untouched(self) -> None:
        """Raise if the loop has changed an option or a gradient since the pass."""
        self._check_not_measured()
        if self._rules and self._rules != [each.rule for each in self._groups()]:
            raise backward_step_error(
                "the learning rate or an option was changed after most had been applied"
            )
        for each in self._waiting:
            if self._version(each.param) != each.version:
                raise backward_step_error(
                    f"that of {each.name!r} was changed after the pass, as by clip_grad_norm_, "
                    "which would miss most"
                )
