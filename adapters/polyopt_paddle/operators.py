"""Paddle's own optimizer operators, for devices on which no kernel of ours runs.

They are called as the native classes call them. What a kernel computes depends on the device, so
an operator is used only once it has passed a self-check on scratch tensors.

That check takes two steps for each device, set of types and set of options, and waits for the
device once. Ascend's Adam and AdamW add epsilon before the bias correction. Where the check finds
that, they are given the epsilon that makes up for it.

A drop-in issues no more operations than its native class, and takes the merged operator with
`use_multi_tensor`. With `max_grad_norm`, each gradient is also measured, and multiplied into a
temporary. Sparse gradients cost more than natively, since they are made dense or their rows are
gathered. A drop-in takes the foreach engine, which copies each tensor three times under an
elementwise rule:

- where the operator fails the check, or has no kernel for the device and types, as for ASGD and
  Rprop with master weights, whose state is float32 here;
- for NAdam after step 2,139 in float32, where the operator's momentum schedule starts to freeze;
- for a parameter that is not contiguous, and for half-precision gradients with `max_grad_norm`.
"""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from polyopt import Rule
from polyopt.adapter import (
    NO_PREPROCESSING,
    NUMPY,
    Array,
    Dialect,
    Field,
    NumpyArray,
    ParamState,
    Power,
    Preprocessing,
    Stacked,
    Stored,
    Update,
    entry_value,
    first_state,
    has_coupled_decay,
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
from polyopt_paddle.namespace import NAMESPACE
from polyopt_paddle.state import layout_of

_HOST = paddle.CPUPlace()
_ROWS_PER_THREAD = 1000  # for sparse gradients, which never come here
_EXTRAS = "polyopt_kept"


class Constants:
    """Tensors that operators only read. A learning rate that stays the same costs no operation."""

    def __init__(self, like: Array) -> None:
        self._place = like.place
        self._own = BACKEND.spec(like).dtype
        self.number = functools.lru_cache(maxsize=4096)(self._number)
        self.pair = functools.lru_cache(maxsize=4096)(self._pair)

    def _number(self, value: float) -> Array:
        return private.full([1], value, getattr(paddle, working_dtype(self._own)), self._place)

    def _pair(self, values: tuple[float, float]) -> Array:
        return paddle.concat(list(map(self.number, values))).astype(getattr(paddle, self._own))


class _Call(NamedTuple):
    """The arguments that all parameters of one update have in common."""

    rule: Any
    step: int
    constants: Constants
    lr: Array
    eps: float
    rescale: float
    masters: bool


# The functions below order an operator's arguments. Each tensor there stands for a list of them,
# one for each parameter.
_Entries = dict[str, Any]  # by the native class's keys
_Arguments = tuple[Any, ...]


def _sgd(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    return param, call.lr, grad, master, call.masters


def _momentum(
    call: _Call, param: Array, grad: Array, entries: _Entries, master: Array
) -> _Arguments:
    rule = call.rule
    tensors = param, grad, entries["velocity"], call.lr, master
    decay = "l2_decay" if rule.weight_decay else "", rule.weight_decay
    return *tensors, rule.momentum, rule.nesterov, *decay, call.masters, call.rescale


def _merged_momentum(
    call: _Call, params: Array, grads: Array, entries: _Entries, masters: Array
) -> _Arguments:
    rule, count = call.rule, len(params)
    tensors = params, grads, entries["velocity"], [call.lr] * count, masters
    decay = ["l2_decay" if rule.weight_decay else ""] * count, [rule.weight_decay] * count
    return *tensors, rule.momentum, rule.nesterov, *decay, call.masters, call.rescale


def _adagrad(
    call: _Call, param: Array, grad: Array, entries: _Entries, master: Array
) -> _Arguments:
    return param, grad, entries["moment"], call.lr, master, call.eps, call.masters


def _adadelta(
    call: _Call, param: Array, grad: Array, entries: _Entries, master: Array
) -> _Arguments:
    averages = entries["_avg_squared_grad"], entries["_avg_squared_update"]
    return param, grad, *averages, call.lr, master, call.rule.rho, call.eps, call.masters


def _adam_state(entries: _Entries) -> _Arguments:
    moments = entries["moment1"], entries["moment2"], entries.get("moment2_max")
    return *moments, entries["beta1_pow_acc"], entries["beta2_pow_acc"]


def _adam(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    tensors = param, grad, call.lr, *_adam_state(entries), master, None
    flags = False, _ROWS_PER_THREAD, call.masters, False, call.rule.amsgrad
    return *tensors, *call.rule.betas, call.eps, *flags


def _merged_adam(
    call: _Call, params: Array, grads: Array, entries: _Entries, masters: Array
) -> _Arguments:
    tensors = params, grads, [call.lr] * len(params), *_adam_state(entries), masters
    return *tensors, *call.rule.betas, call.eps, call.masters, False, call.rule.amsgrad


def _adamw(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    tensors = param, grad, call.lr, *_adam_state(entries), master, None
    decay = 1.0, call.rule.weight_decay, bool(call.rule.weight_decay)
    flags = False, _ROWS_PER_THREAD, call.masters, False, call.rule.amsgrad
    return *tensors, *call.rule.betas, call.eps, *decay, *flags


def _adamax(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    power = call.constants.number(call.rule.betas[0] ** call.step)
    tensors = param, grad, call.lr, entries["moment"], entries["inf_norm"], power, master
    return *tensors, *call.rule.betas, call.eps, call.masters


def _rmsprop(
    call: _Call, param: Array, grad: Array, entries: _Entries, master: Array
) -> _Arguments:
    rule = call.rule
    tensors = (
        param,
        entries["mean_square"],
        grad,
        entries["momentum"],
        call.lr,
        entries["mean_grad"],
    )
    return *tensors, master, call.eps, rule.alpha, rule.momentum, rule.centered, call.masters


def _lamb(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    rule, powers = call.rule, (entries["beta1_pow_acc"], entries["beta2_pow_acc"])
    tensors = param, grad, call.lr, entries["moment1"], entries["moment2"], *powers, master, None
    return *tensors, rule.weight_decay, *rule.betas, call.eps, rule.always_adapt, call.masters


def _nadam(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    numbers = entries["momentum_decay_pow"], entries["beta2_pow"], entries["mu_product"]
    tensors = param, grad, call.lr, *numbers, entries["moment1"], entries["moment2"], master
    return *tensors, *call.rule.betas, call.eps, call.rule.momentum_decay, call.masters


def _radam(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    numbers = entries["beta1_pow"], entries["beta2_pow"], entries["rho"]
    tensors = param, grad, call.lr, *numbers, entries["moment1"], entries["moment2"], master
    return *tensors, *call.rule.betas, call.eps, call.masters


def _asgd(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    count = call.constants.number(min(call.step, call.rule.batches))
    return param, grad, call.lr, entries["d"], entries["y"], count, master, call.masters


def _rprop(call: _Call, param: Array, grad: Array, entries: _Entries, master: Array) -> _Arguments:
    limits = map(call.constants.pair, (call.rule.step_sizes, call.rule.etas))
    return param, grad, entries["prevs"], entries["learning_rates"], master, *limits, call.masters


class Operator(NamedTuple):
    """One way to take a class's step."""

    name: str
    arguments: Callable[..., _Arguments]
    keeps_numbers: bool = False  # it advances the dialect's powers, or wants its placeholders
    decays: bool = False  # it adds coupled weight decay itself
    rescales: bool = False  # it divides by the loss scale itself
    eps_before_correction: bool = False  # as Ascend's Adam and AdamW have it

    @property
    def merged(self) -> bool:
        return self.name.startswith("merged_")


def _both_ways(flag: str, *operators: Operator) -> list[Operator]:
    """Return each operator as it is, and then with the opposite value of a flag."""
    return [
        each._replace(**{flag: value})  # type: ignore[arg-type]
        for each in operators
        for value in (getattr(each, flag), not getattr(each, flag))
    ]


# In order of preference. The first that passes the self-check is used.
OPERATORS = {
    "SGD": [Operator("sgd", _sgd)],
    "Momentum": _both_ways(
        "rescales",
        Operator("merged_momentum", _merged_momentum, decays=True, rescales=True),
        Operator("momentum", _momentum, decays=True, rescales=True),
    ),
    "Adagrad": [Operator("adagrad", _adagrad)],
    "Adadelta": [Operator("adadelta", _adadelta)],
    "Adam": _both_ways(
        "eps_before_correction",
        Operator("merged_adam", _merged_adam, keeps_numbers=True),
        Operator("adam", _adam, keeps_numbers=True),
    ),
    "AdamW": _both_ways("eps_before_correction", Operator("adamw", _adamw, keeps_numbers=True)),
    "Adamax": [Operator("adamax", _adamax)],
    "RMSProp": [Operator("rmsprop", _rmsprop, keeps_numbers=True)],
    "Lamb": [Operator("lamb", _lamb, keeps_numbers=True)],
    "NAdam": [Operator("nadam", _nadam, keeps_numbers=True)],
    "RAdam": [Operator("radam", _radam, keeps_numbers=True)],
    "ASGD": [Operator("asgd", _asgd)],
    "Rprop": [Operator("rprop", _rprop)],
}
_function = functools.cache(private.operator)


class _ExtraEntries:
    """The entries of the native state that a `ParamState` does not hold, as of `step`.

    They hang on one of its state tensors, so that they go when it is replaced.
    """

    def __init__(self, fields: list[Field], update: Update, param: Array) -> None:
        self.step, self.betas = update.step - 1, getattr(update.rule, "betas", None)
        self.tensors = {}
        for each in fields:
            value = entry_value(each, update.rule, self.step, dict(update.scalars))
            # The kernels read single powers on the host.
            place = _HOST if getattr(each.entry, "shape", None) == (1,) else param.place
            shape, dtype = each.spec
            self.tensors[each.entry.key] = private.full(
                list(shape), value, getattr(paddle, dtype), place
            )


def _extra_entries(
    dialect: Dialect, update: Update, states: Sequence[ParamState]
) -> list[_ExtraEntries]:
    found, betas = [], getattr(update.rule, "betas", None)
    for state in states:
        holder = next(iter(state.arrays.values()))
        extras = getattr(holder, _EXTRAS, None)
        if extras is None or extras.step != update.step - 1 or extras.betas != betas:
            fields = layout_of(state, update.rule, dialect).fields
            extras = _ExtraEntries(
                [each for each in fields if not each.sources], update, state.param
            )
            setattr(holder, _EXTRAS, extras)
        found.append(extras)
    return found


def _release(states: Sequence[ParamState]) -> None:
    """Free what an operator kept for parameters that it will step no more."""
    for state in states:
        vars(next(iter(state.arrays.values()))).pop(_EXTRAS, None)


def _sources(dialect: Dialect, update: Update, state: ParamState) -> list[tuple[str, str]]:
    """Pair native keys with the names of the state arrays that this step uses."""
    rule: Any = update.rule
    pairs = []
    for entry in dialect.entries:
        if isinstance(entry, Stacked):
            pairs.append((entry.key, f"{entry.prefix}{(update.step - 1) % rule.batches}"))
        elif isinstance(entry, Stored):
            # An option may have been turned off since the state was made.
            used = entry.key != "moment2_max" or rule.amsgrad
            if entry.state in state.arrays and used:
                pairs.append((entry.key, entry.state))
    return pairs


def _prepare(
    operator: Operator,
    dialect: Dialect,
    constants: Constants,
    update: Update,
    states: Sequence[ParamState],
    grads: Sequence[Array],
    factor: Array = None,
) -> Callable[[], None]:
    """Return what steps these parameters, which are alike in their types and their device."""
    rule: Any = update.rule
    preprocessing, rescale, eps = update.preprocessing, 1.0, getattr(rule, "eps", 0.0)
    if has_coupled_decay(rule) and rule.weight_decay and not operator.decays:
        preprocessing = replace(preprocessing, l2=preprocessing.l2 + rule.weight_decay)
    if operator.rescales and preprocessing.loss_scale != 1:
        preprocessing, rescale = (
            replace(preprocessing, loss_scale=1.0),
            1 / preprocessing.loss_scale,
        )
    if operator.eps_before_correction:
        eps *= math.sqrt(1 - rule.betas[1] ** update.step)
    masters = states[0].master is not None
    shared = _Call(rule, update.step, constants, constants.number(rule.lr), eps, rescale, masters)
    extras = _extra_entries(dialect, update, states) if operator.keeps_numbers else []
    entries = (
        {key: [each.tensors[key] for each in extras] for key in extras[0].tensors} if extras else {}
    )
    for key, name in _sources(dialect, update, states[0]):
        entries[key] = [state.arrays[name] for state in states]
    params = [state.param for state in states]
    master_weights = [state.master for state in states] if masters else None
    given: Iterable[Array] = list(grads)
    if preprocessing != NO_PREPROCESSING or factor is not None:
        # One at a time, so that each is freed before the next is made.
        weights = (
            master_weights
            if master_weights and grads[0].dtype == master_weights[0].dtype
            else params
        )
        given = map(
            functools.partial(preprocessing.apply, NAMESPACE, factor=factor), weights, grads
        )

    def write() -> None:
        function = _function(operator.name)
        if operator.merged:
            function(*operator.arguments(shared, params, list(given), entries, master_weights))
        else:
            arguments = operator.arguments(shared, params, given, entries, master_weights)
            columns = [x if type(x) in (list, map) else itertools.repeat(x) for x in arguments]
            deque(map(function, *columns), maxlen=0)
        for each in extras:
            each.step += 1

    return write


Step = Callable[[Update, Sequence[ParamState], Sequence[Array], Array], Callable[[], None]]

_MOST_KNOWN = 4096
# Values at which every term of a formula shows, even in half precision.
_CHECK_OPTIONS = {"lr": 0.5, "betas": (0.75, 0.875), "eps": 1.0, "weight_decay": 0.5}
_CHECK_OPTIONS |= {"momentum": 0.5, "alpha": 0.75, "rho": 0.75, "momentum_decay": 0.125}
_CHECK_OPTIONS |= {"etas": (0.5, 1.5), "step_sizes": (0.5, 1.5)}
_CHECK_STEPS = (8, 9)  # RAdam has begun to adapt, and the corrections are still large.
# Paddle cannot be asked whether it has a kernel for a device and types. It raises one of these.
_MISSING_KERNEL_ERRORS = (OSError, RuntimeError, TypeError, ValueError)
_FALLBACK = "FLAGS_enable_api_kernel_fallback"
# Their operators want arrays of the parameter's size that the rules do without.
_WASTEFUL = ("NAdam", "RAdam", "RMSProp")


def _check_case(update: Update) -> tuple[Rule, Preprocessing]:
    """Return the self-check's options. Updates that differ only in their numbers share them."""
    rule, preprocessing = without_lr(update.rule), update.preprocessing
    options = options_of(rule)
    changes = {name: value for name, value in _CHECK_OPTIONS.items() if options.get(name)}
    return with_options(rule, changes), Preprocessing(
        loss_scale=1.0 if preprocessing.loss_scale == 1 else 0.5,
        l1=0.5 if preprocessing.l1 else 0.0,
        l2=0.5 if preprocessing.l2 else 0.0,
    )


def _lossless_dialect(update: Update, dtype: str) -> Dialect | None:
    """Return the class whose operator takes this update at no cost in precision or memory."""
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


def _passes_self_check(
    step: Step, case: tuple[Rule, Preprocessing], like: ParamState, grad: Array
) -> bool:
    """Whether `step` has a kernel that follows the rule, for the types and device of these."""
    rule, preprocessing = case
    random, shape = np.random.default_rng(0), (4, 16)

    def values(low: float, high: float) -> NumpyArray:
        return np.round(random.uniform(low, high, shape) * 64) / 64  # exact in every type

    def tensor(array: NumpyArray, typed: Array) -> Array:
        return BACKEND.upload(array.astype(numpy_dtype(BACKEND.spec(typed).dtype)), typed)

    param = values(-0.5, 0.5)
    names, scalars = first_state(rule, NUMPY, param)
    # RMSprop's mean must stay below the root of its mean square.
    arrays = {key: values(0.75, 1.25) / (2 if key == "gradient_average" else 1) for key in names}
    state = ParamState(tensor(param, like.param), like.name, started=True)
    state.arrays = {key: tensor(array, like.arrays[key]) for key, array in arrays.items()}
    state.master = None if like.master is None else tensor(param, like.master)
    before, progress = [param, *arrays.values()], scalars
    for count in _CHECK_STEPS:
        update, given = Update(rule, count, progress, preprocessing), values(-2, 2)
        try:
            write = step(update, [state], [tensor(given, grad)], None)
            with _on_this_device():
                write()
        except _MISSING_KERNEL_ERRORS:
            return False
        param, arrays, progress = update.apply(NUMPY, param, given, arrays)

    after = [param, *(arrays[key] for key in state.arrays)]
    compared = list(zip([state.param, *state.arrays.values()], before, after, strict=True))
    if state.master is not None:
        compared.append((state.master, before[0], param))
    dtype = BACKEND.spec(like.param).dtype
    limit = 1e-4 if dtype == working_dtype(dtype) else 3e-2
    return all(
        np.linalg.norm(BACKEND.read(found).astype(np.float64) - new)
        <= limit * np.linalg.norm(new - old)
        for found, old, new in compared
    )


def _schedule_frozen(update: Update, param: Array) -> bool:
    """NAdam's kernel goes wrong once the power behind its momentum schedule underflows."""
    power, dtype = DIALECTS["NAdam"].entries[0], working_dtype(BACKEND.spec(param).dtype)
    assert isinstance(power, Power)
    return power.value(update.rule, update.step, dtype) < float(np.finfo(dtype).tiny)


class OperatorChoice:
    """The stepper's `engine_choice.operator`, which returns a step or None.

    A drop-in names its dialect, and takes what the native class would. Any other optimizer takes
    an operator only where that costs neither precision nor memory.
    """

    def __init__(self, dialect: Dialect | None = None, merged: bool = False) -> None:
        self._native, self._merged = dialect and dialect.name, merged
        self._checked: dict[object, Step | None] = {}  # by the form of the update
        self._known: dict[object, Step | None] = {}  # by its numbers too, which is quicker
        self._constants: dict[object, Constants] = {}

    def __call__(
        self,
        update: Update,
        states: Sequence[ParamState],
        grads: Sequence[Array],
        factor: Array = None,
    ) -> Callable[[], None] | None:
        # The parameters of one call are alike in their device and in every type.
        first, param = states[0], states[0].param
        if update.method != "update" or not all(s.param.is_contiguous() for s in states):
            return None
        # An operator would get its clipped gradient in another type, or rounded.
        rounds = factor is not None and factor.dtype != grads[0].dtype
        if rounds or (self._native == "NAdam" and _schedule_frozen(update, param)):
            _release(states)
            return None
        dtypes = [each.dtype for each in (param, grads[0], *first.arrays.values())]
        kind = private.place_name(param), first.master is None, *dtypes
        key = structure(update.rule), update.preprocessing, kind
        if key not in self._known:
            if len(self._known) > _MOST_KNOWN:  # An option follows a schedule.
                self._known.clear()
            self._known[key] = self._choose(update, kind, first, grads[0])
        step = self._known[key]
        return None if step is None else step(update, states, grads, factor)

    def _choose(self, update: Update, kind: object, state: ParamState, grad: Array) -> Step | None:
        dtype = BACKEND.spec(state.param).dtype
        dialect = DIALECTS[self._native] if self._native else _lossless_dialect(update, dtype)
        if dialect is None:
            return None
        case = _check_case(update)
        if (case, kind) not in self._checked:
            owner = private.place_name(state.param), dtype
            constants = self._constants.setdefault(owner, Constants(state.param))
            steps = (
                functools.partial(_prepare, operator, dialect, constants)
                for operator in OPERATORS[dialect.name]
                if self._merged or not operator.merged
            )
            passing = (step for step in steps if _passes_self_check(step, case, state, grad))
            self._checked[case, kind] = next(passing, None)
        return self._checked[case, kind]
