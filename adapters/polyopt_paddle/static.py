"""A rule's step as operations of a static program, with its state in persistable variables."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle

from polyopt import Rule
from polyopt.adapter import (
    FRUGAL_NUMPY,
    MASTER,
    OPERATIONS,
    Array,
    ArrayBackend,
    ParamGroup,
    ParamState,
    Spec,
    Stepper,
    clipping_factor,
    first_state,
    gradient_norm,
    numpy_dtype,
    own_entries,
    print_update,
    stored_layout,
    working_dtype,
)
from polyopt.frameworks.paddle.optimizers import STEP
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import Groups
from polyopt_paddle.namespace import NAMESPACE
from polyopt_paddle.state_dicts import to_numpy


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes, keepdims: function(x, axis=list(axes), keepdim=keepdims)


_OPERATIONS = (
    {name: getattr(paddle, name, None) for name in OPERATIONS}
    | {
        f"reduce_{name}": _reduction(getattr(paddle, name))
        for name in ("sum", "mean", "max", "min")
    }
    | {name: getattr(NAMESPACE, name) for name in ("reshape", "broadcast_to", "permute_dims")}
    | {"negative": paddle.neg, "astype": paddle.cast, "boolean": paddle.bool}
)


def _variable(name: str, spec: Spec, value: float) -> Array:
    return private.persistable_value(
        spec.dtype,
        list(spec.shape),
        paddle.utils.unique_name.generate(name),
        initializer=paddle.nn.initializer.Constant(value),
    )


def _dense(param: Array, grad: Array) -> Array:
    return paddle.add_n([paddle.zeros_like(param), grad]) if grad.is_selected_row_type() else grad


def _in_scope(name: str) -> Any:
    variable = paddle.static.global_scope().find_var(name)
    if variable is None:
        raise RuntimeError(f"The scope has no variable {name!r}. Run the startup program first.")
    return variable.get_tensor()


class _Kept(NamedTuple):
    """A parameter's variables by name: its count, and its state under the rule's keys."""

    rule: Rule
    slot: ParamState
    counter: str
    state: dict[str, str]


class ProgramStep:
    """What one `minimize` added to the main program."""

    def __init__(
        self,
        groups: Groups,
        pairs: Mapping[str, tuple[Array, Array]],
        master_weights: Sequence[bool],  # for each group
        max_grad_norm: float | None,
    ) -> None:
        optimizer, batches = groups.optimizer, groups.batches()
        self._with_masters = {
            slot.name
            for slots, keeps in zip(groups.slots, master_weights, strict=True)
            for slot in slots
            if keeps
        }
        self._number = functools.cache(lambda value, dtype: paddle.full([], value, dtype))
        self._kept: list[_Kept] = []
        self._mode: str | None = None
        self._skip = private.get_auxiliary(optimizer, "found_inf")
        if any(type(batch.rule).to_eval is not Rule.to_eval for batch in batches):
            self._refuse_eval_mode()

        pairs = dict(pairs)
        for clip, slots in groups.clips():
            clipped = clip([pairs[slot.name] for slot in slots if slot.name in pairs])
            pairs |= {param.name: (param, grad) for param, grad in clipped}
        self._norm: str | None = None
        self._factor: Array = None
        if max_grad_norm is not None and pairs:
            self._measure(batches, pairs, max_grad_norm)
        private.create_rate_variable(optimizer)
        for part, batch in zip(groups.parts(), batches, strict=True):
            if part.group in groups.own_rates:
                rate = paddle.full([], batch.rule.lr, private.rate_variable(optimizer).dtype)
            else:
                rate = private.rate_variable(optimizer) * float(part.multiplier)
            for slot in batch.parameters:
                if slot.name in pairs:
                    param, grad = pairs[slot.name]
                    self._append(batch, replace(slot, param=param), grad, rate)

    def _measure(
        self, batches: list[ParamGroup], pairs: Mapping[str, tuple[Array, Array]], max_norm: float
    ) -> None:
        dtypes = {BACKEND.spec(grad).dtype for _, grad in pairs.values()}
        dtype, sums = "float64" if "float64" in dtypes else "float32", []
        for batch in batches:
            if grads := [_dense(*pairs[s.name]) for s in batch.parameters if s.name in pairs]:
                total = BACKEND.sum_of_squares([grad.astype(dtype) for grad in grads])
                sums.append((total, batch.preprocessing.loss_scale))
        norm = gradient_norm(NAMESPACE, sums)
        kept = _variable("polyopt_grad_norm", Spec((), dtype), -1.0)
        paddle.assign(norm, kept)
        self._norm, self._factor = kept.name, clipping_factor(NAMESPACE, norm, max_norm)

    def grad_norm(self) -> float | None:
        """Return the norm of the last run, if there was one."""
        ran = self._norm and paddle.static.global_scope().find_var(self._norm) is not None
        norm = float(np.array(_in_scope(self._norm))) if self._norm and ran else -1.0
        return None if norm < 0 else norm

    def _refuse_eval_mode(self) -> None:
        mode = _variable("polyopt_evaluating", Spec((1,), "int64"), 0)
        self._mode, evaluating = mode.name, mode != 0
        private.Assert(paddle.logical_not(evaluating), [mode])
        # Nothing orders that check before the writes.
        self._skip = evaluating if self._skip is None else paddle.logical_or(self._skip, evaluating)

    def _append(self, batch: ParamGroup, slot: ParamState, grad: Array, rate: Array) -> None:
        param, spec = slot.param, BACKEND.spec(slot.param)
        dtype = working_dtype(spec.dtype)
        if grad.is_selected_row_type() and batch.lazy:
            raise ValueError(
                f"A static graph cannot update {slot.name!r} lazily. Remove 'sparse' from its "
                "group, or train in dynamic mode."
            )
        grad = _dense(param, grad)
        # The name keeps one algorithm's saved state out of another that keeps the same arrays.
        algorithm = next(cls for cls in type(batch.rule).__mro__ if "update" in vars(cls))
        count = _variable(f"{slot.name}_{algorithm.__name__}_{STEP.key}", Spec((1,), "int64"), 0)
        variables, state = self._state(batch.rule, slot, count)
        graph = print_update(
            batch.rule,
            spec,
            {key: BACKEND.spec(each) for key, each in variables.items()},
            grad_dtype=BACKEND.spec(grad).dtype,
            preprocessing=batch.preprocessing,
            transposed=slot.transposed,
            clipped=self._factor is not None,
        )
        advanced = count + 1
        results = graph.function(_OPERATIONS)(
            param,
            grad,
            advanced.reshape([]).astype(dtype),
            [each.astype(dtype) for each in (rate, self._factor) if each is not None],
            [self._number(each, dtype) for each in graph.numbers],
            state,
        )
        targets = [param, *variables.values(), count]
        # A result may be one of the targets, which an earlier write would spoil.
        results = tuple(
            paddle.assign(new) if any(map(new.is_same, targets)) else new for new in results
        )
        for target, new in zip(targets, [*results, advanced], strict=True):
            if self._skip is not None:
                wide = working_dtype(BACKEND.spec(target).dtype)
                choice = paddle.where(self._skip.reshape([]), target.astype(wide), new.astype(wide))
                new = choice.astype(target.dtype)
            paddle.assign(new, target)
        names = {key: each.name for key, each in variables.items()}
        self._kept.append(_Kept(batch.rule, slot, count.name, names))

    def _state(
        self, rule: Rule, slot: ParamState, count: Array
    ) -> tuple[dict[str, Array], list[Array]]:
        """Make a parameter's variables. Return them, and the values that a step reads."""
        spec, layout = BACKEND.spec(slot.param), stored_layout(BACKEND, slot, rule)
        dtype = working_dtype(spec.dtype)
        unknown = np.broadcast_to(np.array(np.nan, numpy_dtype(dtype)), slot.seen(spec).shape)
        with np.errstate(all="ignore"):
            arrays, scalars = first_state(rule, FRUGAL_NUMPY, unknown)
        constants = scalars | {
            key: float(array.flat[0])
            for key, array in arrays.items()
            if array.size > 1 and not any(array.strides) and not np.isnan(array.flat[0])
        }
        specs = layout.arrays | dict.fromkeys(layout.scalars, Spec((), dtype))
        variables = {
            key: _variable(f"{slot.name}_{entry.key}", specs[key], constants.get(key, 0.0))
            for key, entry in zip(specs, own_entries(layout, STEP)[1:], strict=True)
        }

        # Weights are often loaded after the startup program, so what depends on them waits for
        # the first step.
        state = dict(variables)
        if waiting := [key for key in variables if key not in constants]:
            weights = slot.param.astype(dtype)
            first, _ = first_state(rule, NAMESPACE, weights.T if slot.transposed else weights)
            for key in waiting:
                turned = slot.transposed and arrays[key].shape == unknown.shape
                value = first[key].T if turned else first[key]
                state[key] = paddle.where(count.reshape([]) == 0, value, state[key])
        if slot.name in self._with_masters and dtype != spec.dtype:
            # A master that does not round to its parameter takes the parameter's value.
            master = _variable(f"{slot.name}_fp32_master", Spec(spec.shape, dtype), 0.0)
            variables[MASTER] = state[MASTER] = master
        return variables, list(state.values())

    def switch(self, evaluating: bool) -> None:
        """Put the weights for evaluation, or for training, into the global scope."""
        if self._mode is None:
            return

        def read(name: str) -> Any:
            return to_numpy(np.array(_in_scope(name)))

        def write(name: str, array: Any) -> None:
            bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
            private.set_variable(name, bits)

        mode = read(self._mode)
        for kept in self._kept:
            state = {key: read(name) for key, name in kept.state.items()}
            numbers = stored_layout(BACKEND, kept.slot, kept.rule).scalars
            slot = replace(
                kept.slot,
                param=read(kept.slot.name),
                step=int(read(kept.counter)[0]),
                started=True,
                master=state.pop(MASTER, None),
                scalars={key: float(state.pop(key)) for key in numbers},
                arrays=state,
            )
            stepper = Stepper(ArrayBackend(slot.param))
            stepper.evaluating = bool(mode[0])
            stepper.switch([ParamGroup(kept.rule, [slot])], evaluating)
            write(slot.name, slot.param)
            if slot.master is not None:
                write(kept.state[MASTER], slot.master)
        write(self._mode, np.full_like(mode, evaluating))
