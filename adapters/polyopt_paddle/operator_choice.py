"""Use Paddle's own operator where no kernel of ours runs, once it has passed a scratch step."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from polyopt import Rule
from polyopt.adapter import (
    NO_PREPROCESSING,
    NUMPY,
    Array,
    Dialect,
    NumpyArray,
    ParamState,
    Power,
    Preprocessing,
    Update,
    first_state,
    native_for,
    numpy_dtype,
    options_of,
    structure,
    with_options,
    without_lr,
    working_dtype,
)
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.operators import OPERATORS, Constants, prepare, release

Step = Callable[[Update, Sequence[ParamState], Sequence[Array], Array], Callable[[], None]]

_MOST_KNOWN = 4096
# Values at which every term of a formula shows, even in half precision.
_TELLING = {"lr": 0.5, "betas": (0.75, 0.875), "eps": 1.0, "weight_decay": 0.5}
_TELLING |= {"momentum": 0.5, "alpha": 0.75, "rho": 0.75, "momentum_decay": 0.125}
_TELLING |= {"etas": (0.5, 1.5), "step_sizes": (0.5, 1.5)}
_SCRATCH_STEPS = (8, 9)  # RAdam has begun to adapt, and the corrections are still large.
_FALLBACK = "FLAGS_enable_api_kernel_fallback"
# Their operators want arrays of the parameter's size that the rules do without.
_WASTEFUL = ("NAdam", "RAdam", "RMSProp")


def _scratch_case(update: Update) -> tuple[Rule, Preprocessing]:
    """Return a case with the same terms. All that differ in their numbers alone share it."""
    rule, preprocessing = without_lr(update.rule), update.preprocessing
    options = options_of(rule)
    changes = {name: value for name, value in _TELLING.items() if options.get(name)}
    return with_options(rule, changes), Preprocessing(
        loss_scale=1.0 if preprocessing.loss_scale == 1 else 0.5,
        l1=0.5 * bool(preprocessing.l1),
        l2=0.5 * bool(preprocessing.l2),
    )


def _frugal_dialect(update: Update, dtype: str) -> Dialect | None:
    if update.preprocessing != NO_PREPROCESSING or dtype != working_dtype(dtype):
        return None
    dialect = native_for(DIALECTS, without_lr(update.rule))
    return None if dialect is None or dialect.name in _WASTEFUL else dialect


@contextlib.contextmanager
def _on_this_device() -> Iterator[None]:
    """Without a kernel for a device, Paddle would copy everything to the CPU in silence."""
    before = paddle.get_flags(_FALLBACK)
    paddle.set_flags({_FALLBACK: False})
    try:
        yield
    finally:
        paddle.set_flags(before)


def _agrees(step: Step, case: tuple[Rule, Preprocessing], like: ParamState, grad: Array) -> bool:
    """Whether `step` follows the rule, on tensors with the types and the device of these."""
    rule, preprocessing = case
    random, shape = np.random.default_rng(0), (4, 16)

    def values(low: float, high: float) -> NumpyArray:
        return np.round(random.uniform(low, high, shape) * 64) / 64  # exact in every type

    def tensor(array: NumpyArray, typed: Array) -> Array:
        return BACKEND.upload(array.astype(numpy_dtype(BACKEND.spec(typed).dtype)), typed)

    param = values(-0.5, 0.5)
    names, scalars = first_state(rule, NUMPY, param)
    # RMSprop's mean must stay below the root of its mean square.
    arrays = {key: values(0.75, 1.25) / (1 + (key == "gradient_average")) for key in names}
    slot = ParamState(tensor(param, like.param), like.name, started=True)
    slot.arrays = {key: tensor(array, like.arrays[key]) for key, array in arrays.items()}
    slot.master = None if like.master is None else tensor(param, like.master)
    before, progress = [param, *arrays.values()], scalars
    for count in _SCRATCH_STEPS:
        update, given = Update(rule, count, progress, preprocessing), values(-2, 2)
        try:
            write = step(update, [slot], [tensor(given, grad)], None)
            with _on_this_device():
                write()
        except (OSError, RuntimeError, TypeError, ValueError):  # It has no kernel for these types.
            return False
        param, arrays, progress = update.apply(NUMPY, param, given, arrays)

    after = [param, *(arrays[key] for key in slot.arrays)]
    rows = list(zip([slot.param, *slot.arrays.values()], before, after, strict=True))
    if slot.master is not None:
        rows.append((slot.master, before[0], param))
    dtype = BACKEND.spec(like.param).dtype
    limit = 1e-4 if dtype == working_dtype(dtype) else 3e-2
    return all(
        np.linalg.norm(BACKEND.read(found).astype(np.float64) - new)
        <= limit * np.linalg.norm(new - old)
        for found, old, new in rows
    )


def _schedule_frozen(update: Update, param: Array) -> bool:
    """NAdam's kernel goes wrong once the power behind its momentum schedule underflows."""
    power, dtype = DIALECTS["NAdam"].entries[0], working_dtype(BACKEND.spec(param).dtype)
    assert isinstance(power, Power)
    return power.value(update.rule, update.step, dtype) < float(np.finfo(dtype).tiny)


class OperatorChoice:
    """The dispatcher's `operator`.

    A drop-in names its dialect, and takes what the native class would. Any other optimizer takes
    an operator only where that costs neither precision nor memory.
    """

    def __init__(self, dialect: Dialect | None = None, merged: bool = False) -> None:
        self._native, self._merged = dialect and dialect.name, merged
        self._checked: dict[object, Step | None] = {}  # by the terms of the formula
        self._known: dict[object, Step | None] = {}  # by their numbers too, which is quicker
        self._constants: dict[object, Constants] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_checked": {}, "_known": {}, "_constants": {}}

    def __call__(
        self,
        update: Update,
        slots: Sequence[ParamState],
        grads: Sequence[Array],
        factor: Array = None,
    ) -> Callable[[], None] | None:
        # The slots of one call are alike in their device and in every type.
        first, param = slots[0], slots[0].param
        if update.method != "update" or not all(s.param.is_contiguous() for s in slots):
            return None
        # An operator would get its clipped gradient in another type, or rounded.
        rounds = factor is not None and factor.dtype != grads[0].dtype
        if rounds or (self._native == "NAdam" and _schedule_frozen(update, param)):
            release(slots)
            return None
        dtypes = [each.dtype for each in (param, grads[0], *first.arrays.values())]
        kind = private.place_name(param), first.master is None, *dtypes
        key = structure(update.rule), update.preprocessing, kind
        if key not in self._known:
            if len(self._known) > _MOST_KNOWN:  # An option follows a schedule.
                self._known.clear()
            self._known[key] = self._choose(update, kind, first, grads[0])
        step = self._known[key]
        return None if step is None else step(update, slots, grads, factor)

    def _choose(self, update: Update, kind: object, slot: ParamState, grad: Array) -> Step | None:
        dtype = BACKEND.spec(slot.param).dtype
        dialect = DIALECTS[self._native] if self._native else _frugal_dialect(update, dtype)
        if dialect is None:
            return None
        case = _scratch_case(update)
        if (case, kind) not in self._checked:
            owner = private.place_name(slot.param), dtype
            constants = self._constants.setdefault(owner, Constants(slot.param))
            steps = (
                functools.partial(prepare, operator, dialect, constants)
                for operator in OPERATORS[dialect.name]
                if self._merged or not operator.merged
            )
            passing = (step for step in steps if _agrees(step, case, slot, grad))
            self._checked[case, kind] = next(passing, None)
        return self._checked[case, kind]
