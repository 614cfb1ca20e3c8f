"""Paddle's optimizer operators, called with a slot's state as the native classes call them."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import paddle

from polyopt.adapter import (
    NO_PREPROCESSING,
    Array,
    Dialect,
    Field,
    ParamState,
    Stacked,
    Stored,
    Update,
    has_coupled_decay,
    number,
    working_dtype,
)
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.namespace import NAMESPACE
from polyopt_paddle.state_dicts import layout_of

_HOST = paddle.CPUPlace()
_ROWS_PER_THREAD = 1000  # for sparse gradients, which never come here
_KEPT = "polyopt_kept"


class Constants:
    """Tensors that operators only read. A rate that stays the same costs no operation."""

    def __init__(self, like: Array) -> None:
        self._place = like.place
        self._own = BACKEND.spec(like).dtype
        self.number = functools.lru_cache(maxsize=4096)(self._number)
        self.pair = functools.lru_cache(maxsize=4096)(self._pair)

    def _number(self, value: float) -> Array:
        return private.full([1], value, getattr(paddle, working_dtype(self._own)), self._place)

    def _pair(self, values: tuple[float, float]) -> Array:
        return paddle.concat(list(map(self.number, values))).astype(getattr(paddle, self._own))


class _Shared(NamedTuple):
    """What the calls of one update have in common."""

    rule: Any
    step: int
    constants: Constants
    rate: Array
    eps: float
    rescale: float
    masters: bool


# The functions below order an operator's arguments. Each tensor there stands for a list of them,
# one for each slot.
_State = dict[str, Any]  # by the native class's keys
_Arguments = tuple[Any, ...]


def _sgd(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    return param, of.rate, grad, master, of.masters


def _momentum(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    rule = of.rule
    tensors = param, grad, state["velocity"], of.rate, master
    decay = "l2_decay" if rule.weight_decay else "", rule.weight_decay
    return *tensors, rule.momentum, rule.nesterov, *decay, of.masters, of.rescale


def _merged_momentum(
    of: _Shared, params: Array, grads: Array, state: _State, masters: Array
) -> _Arguments:
    rule, count = of.rule, len(params)
    tensors = params, grads, state["velocity"], [of.rate] * count, masters
    decay = ["l2_decay" if rule.weight_decay else ""] * count, [rule.weight_decay] * count
    return *tensors, rule.momentum, rule.nesterov, *decay, of.masters, of.rescale


def _adagrad(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    return param, grad, state["moment"], of.rate, master, of.eps, of.masters


def _adadelta(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    averages = state["_avg_squared_grad"], state["_avg_squared_update"]
    return param, grad, *averages, of.rate, master, of.rule.rho, of.eps, of.masters


def _adam_state(state: _State) -> _Arguments:
    moments = state["moment1"], state["moment2"], state.get("moment2_max")
    return *moments, state["beta1_pow_acc"], state["beta2_pow_acc"]


def _adam(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    tensors = param, grad, of.rate, *_adam_state(state), master, None
    flags = False, _ROWS_PER_THREAD, of.masters, False, of.rule.amsgrad
    return *tensors, *of.rule.betas, of.eps, *flags


def _merged_adam(
    of: _Shared, params: Array, grads: Array, state: _State, masters: Array
) -> _Arguments:
    tensors = params, grads, [of.rate] * len(params), *_adam_state(state), masters
    return *tensors, *of.rule.betas, of.eps, of.masters, False, of.rule.amsgrad


def _adamw(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    tensors = param, grad, of.rate, *_adam_state(state), master, None
    decay = 1.0, of.rule.weight_decay, bool(of.rule.weight_decay)
    flags = False, _ROWS_PER_THREAD, of.masters, False, of.rule.amsgrad
    return *tensors, *of.rule.betas, of.eps, *decay, *flags


def _adamax(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    power = of.constants.number(of.rule.betas[0] ** of.step)
    tensors = param, grad, of.rate, state["moment"], state["inf_norm"], power, master
    return *tensors, *of.rule.betas, of.eps, of.masters


def _rmsprop(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    rule = of.rule
    tensors = param, state["mean_square"], grad, state["momentum"], of.rate, state["mean_grad"]
    return *tensors, master, of.eps, rule.alpha, rule.momentum, rule.centered, of.masters


def _lamb(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    rule, powers = of.rule, (state["beta1_pow_acc"], state["beta2_pow_acc"])
    tensors = param, grad, of.rate, state["moment1"], state["moment2"], *powers, master, None
    return *tensors, rule.weight_decay, *rule.betas, of.eps, rule.always_adapt, of.masters


def _nadam(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    numbers = state["momentum_decay_pow"], state["beta2_pow"], state["mu_product"]
    tensors = param, grad, of.rate, *numbers, state["moment1"], state["moment2"], master
    return *tensors, *of.rule.betas, of.eps, of.rule.momentum_decay, of.masters


def _radam(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    numbers = state["beta1_pow"], state["beta2_pow"], state["rho"]
    tensors = param, grad, of.rate, *numbers, state["moment1"], state["moment2"], master
    return *tensors, *of.rule.betas, of.eps, of.masters


def _asgd(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    count = of.constants.number(min(of.step, of.rule.batches))
    return param, grad, of.rate, state["d"], state["y"], count, master, of.masters


def _rprop(of: _Shared, param: Array, grad: Array, state: _State, master: Array) -> _Arguments:
    limits = map(of.constants.pair, (of.rule.step_sizes, of.rule.etas))
    return param, grad, state["prevs"], state["learning_rates"], master, *limits, of.masters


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


def _either(flag: str, *operators: Operator) -> list[Operator]:
    return [
        each._replace(**{flag: value})  # type: ignore[arg-type]
        for each in operators
        for value in (getattr(each, flag), not getattr(each, flag))
    ]


# In order of preference. What a kernel computes depends on the device, so each is tried first.
OPERATORS = {
    "SGD": [Operator("sgd", _sgd)],
    "Momentum": _either(
        "rescales",
        Operator("merged_momentum", _merged_momentum, decays=True, rescales=True),
        Operator("momentum", _momentum, decays=True, rescales=True),
    ),
    "Adagrad": [Operator("adagrad", _adagrad)],
    "Adadelta": [Operator("adadelta", _adadelta)],
    "Adam": _either(
        "eps_before_correction",
        Operator("merged_adam", _merged_adam, keeps_numbers=True),
        Operator("adam", _adam, keeps_numbers=True),
    ),
    "AdamW": _either("eps_before_correction", Operator("adamw", _adamw, keeps_numbers=True)),
    "Adamax": [Operator("adamax", _adamax)],
    "RMSProp": [Operator("rmsprop", _rmsprop, keeps_numbers=True)],
    "Lamb": [Operator("lamb", _lamb, keeps_numbers=True)],
    "NAdam": [Operator("nadam", _nadam, keeps_numbers=True)],
    "RAdam": [Operator("radam", _radam, keeps_numbers=True)],
    "ASGD": [Operator("asgd", _asgd)],
    "Rprop": [Operator("rprop", _rprop)],
}
_function = functools.cache(private.operator)


class _Kept:
    """The entries of the native state that a slot does not hold, as of `step`.

    They hang on one of the slot's state tensors, so that they go when it is replaced.
    """

    def __init__(self, fields: list[Field], update: Update, param: Array) -> None:
        self.step, self.betas = update.step - 1, getattr(update.rule, "betas", None)
        self.tensors = {}
        for each in fields:
            value = number(each, update.rule, self.step, dict(update.scalars))
            # The kernels read single powers on the host.
            place = _HOST if getattr(each.entry, "shape", None) == (1,) else param.place
            shape, dtype = each.spec
            self.tensors[each.entry.key] = private.full(
                list(shape), value, getattr(paddle, dtype), place
            )


def _kept(dialect: Dialect, update: Update, slots: Sequence[ParamState]) -> list[_Kept]:
    found, betas = [], getattr(update.rule, "betas", None)
    for slot in slots:
        holder = next(iter(slot.arrays.values()))
        kept = getattr(holder, _KEPT, None)
        if kept is None or kept.step != update.step - 1 or kept.betas != betas:
            fields = layout_of(slot, update.rule, dialect).fields
            kept = _Kept([each for each in fields if not each.sources], update, slot.param)
            setattr(holder, _KEPT, kept)
        found.append(kept)
    return found


def release(slots: Sequence[ParamState]) -> None:
    """Free what an operator kept for slots that it will step no more."""
    for slot in slots:
        vars(next(iter(slot.arrays.values()))).pop(_KEPT, None)


def _sources(dialect: Dialect, update: Update, slot: ParamState) -> list[tuple[str, str]]:
    """Pair native keys with the names of the state arrays that this step uses."""
    rule: Any = update.rule
    pairs = []
    for entry in dialect.entries:
        if isinstance(entry, Stacked):
            pairs.append((entry.key, f"{entry.prefix}{(update.step - 1) % rule.batches}"))
        elif isinstance(entry, Stored):
            # An option may have been turned off since the state was made.
            used = entry.key != "moment2_max" or rule.amsgrad
            if entry.state in slot.arrays and used:
                pairs.append((entry.key, entry.state))
    return pairs


def prepare(
    operator: Operator,
    dialect: Dialect,
    constants: Constants,
    update: Update,
    slots: Sequence[ParamState],
    grads: Sequence[Array],
    factor: Array = None,
) -> Callable[[], None]:
    """Return what steps these slots, which are alike in their types and their device."""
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
    masters = slots[0].master is not None
    shared = _Shared(rule, update.step, constants, constants.number(rule.lr), eps, rescale, masters)
    kept = _kept(dialect, update, slots) if operator.keeps_numbers else []
    state = {key: [each.tensors[key] for each in kept] for key in kept[0].tensors} if kept else {}
    for key, name in _sources(dialect, update, slots[0]):
        state[key] = [slot.arrays[name] for slot in slots]
    params = [slot.param for slot in slots]
    wide = [slot.master for slot in slots] if masters else None
    given: Iterable[Array] = list(grads)
    if preprocessing != NO_PREPROCESSING or factor is not None:
        # One at a time, so that each is freed before the next is made.
        weights = wide if wide and grads[0].dtype == wide[0].dtype else params
        given = map(
            functools.partial(preprocessing.apply, NAMESPACE, factor=factor), weights, grads
        )

    def write() -> None:
        function = _function(operator.name)
        if operator.merged:
            function(*operator.arguments(shared, params, list(given), state, wide))
        else:
            arguments = operator.arguments(shared, params, given, state, wide)
            columns = [x if type(x) in (list, map) else itertools.repeat(x) for x in arguments]
            deque(map(function, *columns), maxlen=0)
        for each in kept:
            each.step += 1

    return write
