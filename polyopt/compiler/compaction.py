"""Which of a rule's state can be kept in fewer bytes, found by a short trial in float64."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.traits import late_step, operations
from polyopt.model.arrays import NumpyArray, Shape, Spec
from polyopt.model.layout import NUMPY, first_state, state_layout, without_lr
from polyopt.model.precision import StateDtype
from polyopt.rule import Rule, State

SMALLEST = 4096  # elements. Smaller tensors would save next to nothing.
_LARGEST_TRIAL = 2**20  # elements
_FIRST_STEPS = 100  # A rule may copy the weights at the first, or at every so many.
_STEPS, _NUDGE = 12, 1e-7
# An average collects the rounding errors of all the steps that it remembers. Where each step keeps
# more than this share of it, they reach a third of its own size.
_MOST_KEPT = {"bfloat16": 0.99998, "int8": 0.998}


class _Behaviour(NamedTuple):
    """How one state array behaved."""

    holds_weights: bool
    signed: bool
    kept: float  # the share of an error that outlasts a step
    collects: bool  # It never forgets, and takes in the errors of other state.


class _Trial:
    def __init__(self, rule: Rule, shape: Shape, late: int) -> None:
        self._rule, self._late, random = rule, late, np.random.default_rng(0)
        self._grads = random.normal(size=(2 * _STEPS, *shape))
        self._grads[_STEPS:] *= 10.0 ** random.uniform(-2, 0.5, shape)  # Some averages now shrink.
        self._nudge = _NUDGE * random.choice([-1.0, 1.0], shape)
        self._sizes = 10.0 ** random.uniform(-3, 3, (8, *shape))
        self._param = random.normal(size=shape)
        self._first, self._other = (self._start(x) for x in (self._param, 2 * self._param))
        self.keys = [key for key, x in self._first.items() if np.shape(x) == shape]
        self._warm = self._run(self._param, self._first, self._grads[:_STEPS], late - 2 * _STEPS)

    def _start(self, param: NumpyArray) -> State:
        arrays, scalars = first_state(self._rule, NUMPY, param)
        return arrays | scalars

    def _run(
        self, param: NumpyArray, state: State, grads: Any, step: int | None = None
    ) -> tuple[NumpyArray, State]:
        for at, grad in enumerate(grads, step or self._late - _STEPS):
            param, new = self._rule.update(NUMPY, param, grad, dict(state), at)
            state = state | new  # Shared state stays at its first values.
        return param, state

    def _response(self, nudged: str, steps: int) -> dict[str | None, NumpyArray]:
        """Return by how much the state, and under None the weights, follow a change of an input."""
        (param, state), grads = self._warm, self._grads[_STEPS:][:steps]
        before = self._run(param, state, grads)
        after = self._run(
            param + self._nudge * (nudged == "param"),
            state | {key: state[key] + self._nudge for key in self.keys if f".{key}" == nudged},
            grads + self._nudge * (nudged == "grad"),
        )
        changes: dict[str | None, Any] = {key: after[1][key] - before[1][key] for key in self.keys}
        changes[None] = after[0] - before[0]
        return {key: abs(x) / _NUDGE for key, x in changes.items()}

    def _early_steps(self) -> tuple[set[str], set[str]]:
        """Return the state that follows the weights at some step, and that which turns negative."""
        param, state, copies, signed = self._param, self._first, set[str](), set[str]()
        for step in range(1, min(_FIRST_STEPS, self._late) + 1):
            grad = self._grads[step % _STEPS]
            _, by_param = self._run(param + self._nudge, state, [grad], step)
            _, by_grad = self._run(param, state, [grad + self._nudge], step)
            param, state = self._run(param, state, [grad], step)
            for key in self.keys:
                first, second = (abs(x[key] - state[key]).mean() for x in (by_param, by_grad))
                # Weight decay brings the weights in too, but more weakly than the gradient.
                copies |= {key} if first > second + 1e-6 * _NUDGE else set()
                signed |= {key} if (state[key] < 0).any() else set()
        return copies, signed

    @functools.cached_property
    def behaviours(self) -> dict[str, _Behaviour]:
        to_param, to_grad = self._response("param", 1), self._response("grad", 1)
        copies, signed = self._early_steps()
        to_state = {key: self._response(f".{key}", _STEPS) for key in self.keys}
        zeros = self._first | dict.fromkeys(self.keys, 0 * self._param)
        states = [self._warm[1]] + [
            self._run(self._param, start, [self._grads[0] * self._sizes[0]] * steps, step)[1]
            for start in (self._first, zeros)
            for steps, step in ((1, 1), (2, None))
        ]
        found = {}
        for key in self.keys:
            own, others = to_state[key][key], [to_state[x][key] for x in self.keys if x != key]
            found[key] = _Behaviour(
                holds_weights=key in copies
                or not np.array_equal(self._first[key], self._other[key])
                or bool(np.median(to_param[key]) > np.median(to_grad[key]) + 1e-6),
                signed=key in signed or any((each[key] < 0).any() for each in states),
                kept=float(np.median(own)) ** (1 / _STEPS),
                collects=bool(own.max() > 0.9999)
                and any(((x > 1e-3) & (x < 2)).any() for x in others),
            )
        return found

    @functools.cached_property
    def obstacle(self) -> str | None:
        """What no rounding of the state is fit for."""
        if np.median(self._response("param", 1)[None]) < 0.5:
            return "it computes the weights anew from its state, whose errors they would take on"
        param, state = self._warm
        free = [key for key, each in self.behaviours.items() if not each.holds_weights]
        apart = {key: state[key] * self._sizes[at % 8] for at, key in enumerate(free)}
        if np.isnan(self._run(param, state | apart, self._grads[-1:])[0]).any():
            return "its arrays depend on each other, and give NaN once each is rounded alone"
        return None


@functools.lru_cache(maxsize=256)
def _tried(rule: Rule, shape: Shape, late: int) -> tuple[dict[str, _Behaviour], str | None]:
    with np.errstate(all="ignore"):
        trial = _Trial(rule, shape, late)
        return trial.behaviours, trial.obstacle


def _halved(size: int, longest: int) -> int:
    return size if size <= longest or size % 2 else _halved(size // 2, longest)


def _trial_shape(rule: Rule, param: Spec) -> Shape | None:
    """Return a small shape that the rule treats as it does the parameter's, if there is one."""
    longest = 128 if len(param.shape) == 1 else 16 if len(param.shape) == 2 else 4
    while True:
        shape = tuple(min(size, longest << axis % 2) for axis, size in enumerate(param.shape))
        if math.prod(shape) > _LARGEST_TRIAL:
            return None
        # A rule that divides an axis into parts may need the factors of its length.
        for each in (shape, tuple(_halved(size, longest) for size in param.shape)):
            is_small = math.prod(each) <= _LARGEST_TRIAL
            if is_small and operations(rule, Spec(each, param.dtype)) == operations(rule, param):
                return each
        longest *= 2


def _obstacle(found: dict[str, _Behaviour], state_dtype: StateDtype) -> str | None:
    for key, each in found.items():
        if each.signed and each.kept > _MOST_KEPT[state_dtype]:
            return f"its {key!r} forgets so slowly that rounding errors would outgrow it"
        if each.collects and state_dtype == "int8":
            return f"its {key!r} would keep the rounding errors of its other state for good"
    return None


def compact_dtypes(rule: Rule, param: Spec, state_dtype: StateDtype, name: str) -> dict[str, str]:
    """Return the type of each state array that is to be compact, or raise if the rule cannot be.

    "uint8" is for int8 state that is never negative. `param` is as the rule sees it.
    """
    if state_dtype == "float32" or math.prod(param.shape) < SMALLEST:
        return {}
    keys = [key for key, x in state_layout(rule, param).arrays.items() if x.shape == param.shape]
    if not keys:
        return {}
    rule = without_lr(rule)
    if (shape := _trial_shape(rule, param)) is None:
        raise ValueError(
            f"{rule.name} treats parameter {name!r} like no smaller one, so no trial can tell "
            f"whether it bears {state_dtype} state. Give its group state_dtype='float32'."
        )
    found, obstacle = _tried(rule, shape, late_step(rule, param))
    found = {key: x for key, x in found.items() if key in keys and not x.holds_weights}
    if found and (reason := obstacle or _obstacle(found, state_dtype)):
        other = "float32" if obstacle or _obstacle(found, "bfloat16") else "bfloat16"
        raise ValueError(
            f"With these options {rule.name} cannot keep the state of parameter {name!r} as "
            f"{state_dtype}: {reason}. Give its group state_dtype={other!r}."
        )
    unsigned = "uint8" if state_dtype == "int8" else state_dtype
    return {key: state_dtype if each.signed else unsigned for key, each in found.items()}
