"""A rule's step as operations of a static program, with its state in persistable variables.

The step is made of ordinary PIR operations, with no float64 for float32 parameters. The variables
have the rule's own names. They name the algorithm but not its options, and cannot be exchanged with
a native class's.
"""

import functools
import math
import operator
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
    first_constants,
    first_scalars,
    first_state,
    own_entries,
    print_clipping,
    print_update,
    restrict,
    stored_layout,
    working_dtype,
)
from polyopt.frameworks.paddle.optimizers import STEP
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.groups import Groups
from polyopt_paddle.namespace import NAMESPACE
from polyopt_paddle.state import to_numpy


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axes, keepdims: function(x, axis=list(axes), keepdim=keepdims)


def _slice(x: Array, starts: Sequence[int], shape: Sequence[int]) -> Array:
    ends = [start + size for start, size in zip(starts, shape, strict=True)]
    return paddle.slice(x, list(range(len(shape))), list(starts), ends)


def _arange(length: int, dtype: Any) -> Array:
    """Given numbers, Paddle would put them into the graph as float64, which some devices lack."""
    start, stop, step = (paddle.full([1], each, dtype) for each in (0, length, 1))
    return paddle.arange(start, stop, step, dtype)


_OPERATIONS = (
    {name: getattr(paddle, name, None) for name in OPERATIONS}
    | {
        f"reduce_{name}": _reduction(getattr(paddle, name))
        for name in ("sum", "mean", "max", "min")
    }
    | {name: getattr(NAMESPACE, name) for name in ("reshape", "broadcast_to", "permute_dims")}
    | {"negative": paddle.neg, "astype": paddle.cast, "boolean": paddle.bool, "slice": _slice}
    | {"svd": paddle.linalg.svd, "pick": operator.getitem, "arange": _arange}
)


def _drawn_on_host(sample: Callable[..., Any]) -> Callable[..., Array]:
    """A static graph would round the integers by which `xp.random` multiplies to float32."""

    def constant(seed: Any, like: Array, shape: Any = None) -> Array:
        numbers = sample(seed, np.float32(0), like.shape if shape is None else shape)
        return paddle.assign(numbers).astype(like.dtype)

    return constant


_FOR_INIT = restrict(
    NAMESPACE, random={name: _drawn_on_host(x) for name, x in vars(FRUGAL_NUMPY.random).items()}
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


def _state_variables(
    rule: Rule, state: ParamState, count: Array
) -> tuple[dict[str, Array], list[Array]]:
    """Make a parameter's state variables. Return them, and the values that a step reads."""
    layout = stored_layout(BACKEND, state, rule)
    dtype = working_dtype(BACKEND.spec(state.param).dtype)
    constants = first_scalars(BACKEND, state, rule)
    for key, value in first_constants(BACKEND, state, rule).items():
        if math.prod(layout.arrays[key].shape) > 1:  # One element may be a function of the weights.
            constants[key] = value
    specs = layout.arrays | dict.fromkeys(layout.scalars, Spec((), dtype))
    variables = {
        key: _variable(f"{state.name}_{entry.key}", specs[key], constants.get(key, 0.0))
        for key, entry in zip(specs, own_entries(layout, STEP)[1:], strict=True)
    }

    # Weights are often loaded after the startup program, so what depends on them waits for the
    # first step.
    values = dict(variables)
    if waiting := [key for key in variables if key not in constants]:
        weights = state.param.astype(dtype)
        seen = weights.T if state.transposed else weights
        first, _ = first_state(rule, _FOR_INIT, seen)
        for key in waiting:
            transposed = state.transposed and first[key].shape == seen.shape
            value = first[key].T if transposed else first[key]
            values[key] = paddle.where(count.reshape([]) == 0, value, values[key])
    return variables, list(values.values())


class _Variables(NamedTuple):
    """The names of a parameter's variables: its count, and its state under the rule's keys."""

    rule: Rule
    state: ParamState
    counter: str
    names: dict[str, str]


class ProgramStep:
    """What one `minimize` added to the main program: variables, the printed step, and writes."""

    def __init__(self, groups: Groups, pairs: Mapping[str, tuple[Array, Array]]) -> None:
        """`pairs` has each parameter with its gradient, by name."""
        optimizer, stepper, subgroups = groups.optimizer, groups.stepper, groups.subgroups()
        self._number = functools.cache(lambda value, dtype: paddle.full([], value, dtype))
        self._variables: list[_Variables] = []
        self._mode: str | None = None  # the variable that says whether `eval` was called
        self._norm: str | None = None  # the variable with the last run's gradient norm
        self._factor: Array = None  # what clips the gradients
        self._skip = private.get_auxiliary(optimizer, "found_inf")
        if any(type(group.rule).to_eval is not Rule.to_eval for group in subgroups):
            self._refuse_eval_mode()

        pairs = dict(pairs)
        for clip, states in groups.clips():
            clipped = clip([pairs[state.name] for state in states if state.name in pairs])
            pairs |= {param.name: (param, grad) for param, grad in clipped}
        if stepper.max_grad_norm is not None and pairs:
            self._add_clipping(subgroups, pairs, stepper.max_grad_norm)
        private.create_lr_variable(optimizer)
        for group in subgroups:
            if group.number in groups.own_lrs:
                lr = paddle.full([], group.rule.lr, private.lr_variable(optimizer).dtype)
            else:
                lr = private.lr_variable(optimizer) * float(group.lr_multiplier)
            to_nearest = groups.dictionaries[group.number].get("rounding") == "nearest"
            masters = stepper.master_weights or (stepper.chooses_rounding and not to_nearest)
            for state in group.parameters:
                if state.name in pairs:
                    param, grad = pairs[state.name]
                    self._add_update(group, replace(state, param=param), grad, lr, masters)

    def _add_clipping(
        self,
        groups: Sequence[ParamGroup],
        pairs: Mapping[str, tuple[Array, Array]],
        max_norm: float,
    ) -> None:
        dtypes = {BACKEND.spec(grad).dtype for _, grad in pairs.values()}
        dtype = "float64" if "float64" in dtypes else "float32"
        squares, loss_scales = [], []
        for group in groups:
            if grads := [_dense(*pairs[x.name]) for x in group.parameters if x.name in pairs]:
                squares.append(BACKEND.sum_of_squares([grad.astype(dtype) for grad in grads]))
                loss_scales.append(group.preprocessing.loss_scale)
        graph = print_clipping(loss_scales, dtype)
        norm, self._factor = graph.function(_OPERATIONS)(
            [self._number(max_norm, dtype), *squares],
            [self._number(each, dtype) for each in graph.numbers],
        )
        variable = _variable("polyopt_grad_norm", Spec((), dtype), -1.0)
        paddle.assign(norm, variable)
        self._norm = variable.name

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

    def _add_update(
        self, group: ParamGroup, state: ParamState, grad: Array, lr: Array, masters: bool
    ) -> None:
        param, spec = state.param, BACKEND.spec(state.param)
        dtype = working_dtype(spec.dtype)
        if grad.is_selected_row_type() and group.lazy:
            raise ValueError(
                f"A static graph cannot update {state.name!r} lazily. Remove 'sparse' from its "
                "group, or train in dynamic mode."
            )
        grad = _dense(param, grad)
        # The name keeps one algorithm's saved state out of another that keeps the same arrays.
        algorithm = next(cls for cls in type(group.rule).__mro__ if "update" in vars(cls))
        count = _variable(f"{state.name}_{algorithm.__name__}_{STEP.key}", Spec((1,), "int64"), 0)
        variables, values = _state_variables(group.rule, state, count)
        if masters and dtype != spec.dtype:
            # A master that does not round to its parameter takes the parameter's value.
            variables[MASTER] = _variable(f"{state.name}_fp32_master", Spec(spec.shape, dtype), 0.0)
            values.append(variables[MASTER])
        graph = print_update(
            group.rule,
            spec,
            {key: BACKEND.spec(each) for key, each in variables.items()},
            grad_dtype=BACKEND.spec(grad).dtype,
            preprocessing=group.preprocessing,
            transposed=state.transposed,
            clipped=self._factor is not None,
        )
        advanced = count + 1
        results = graph.function(_OPERATIONS)(
            param,
            grad,
            advanced.reshape([]).astype(dtype),
            [each.astype(dtype) for each in (lr, self._factor) if each is not None],
            [self._number(each, dtype) for each in graph.numbers],
            values,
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
        self._variables.append(_Variables(group.rule, state, count.name, names))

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
        for rule, state, counter, names in self._variables:
            arrays = {key: read(name) for key, name in names.items()}
            master = arrays.pop(MASTER, None)
            scalar_keys = stored_layout(BACKEND, state, rule).scalars
            scalars = {key: float(arrays.pop(key)) for key in scalar_keys}
            on_host = replace(state, param=read(state.name))
            on_host.take(
                ParamState.saved(int(read(counter)[0]), arrays, scalars, master, state.stream)
            )
            stepper = Stepper(ArrayBackend(on_host.param))
            stepper.switch([], evaluating=bool(mode[0]))  # It starts in the scope's mode.
            stepper.switch([ParamGroup(rule, [on_host])], evaluating)
            write(state.name, on_host.param)
            if master is not None:
                write(names[MASTER], on_host.master)
        write(self._mode, np.full_like(mode, evaluating))
