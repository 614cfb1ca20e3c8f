"""A rule as two pure functions, for any library of the array API standard.

Nothing is written in place. With JAX's arrays the step count and the learning rate are arrays too,
so both functions can be compiled by `jax.jit`.
"""

import copy
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import is_jax_array

from polyopt.compiler.compaction import compact_dtypes
from polyopt.compiler.ir import FACTOR, GRAD, HALF, PARAM, Operand
from polyopt.compiler.lower import Storage, signature
from polyopt.compiler.step import Method, Update, clipping_factor, gradient_norm
from polyopt.errors import listing
from polyopt.model.arrays import FLOAT_SIZES, Spec, is_half, working_dtype
from polyopt.model.groups import NO_PREPROCESSING, Preprocessing
from polyopt.model.layout import (
    SHARED_STEP,
    first_shared,
    first_state,
    state_layout,
    without_lr,
)
from polyopt.model.namespace import SUBSET, restrict
from polyopt.model.precision import Precision, Rounding, StateDtype
from polyopt.model.quantize import BLOCK, CODES, HALFWAY, Bits, coded_shape, pack
from polyopt.model.shared_state import advanced, exact_sum, term_names
from polyopt.rule import Array, Namespace, Rule, has_two_sets_of_weights, with_options
from polyopt.runtime.arrays import LazyBackend, backend_for
from polyopt.runtime.backend import Backend
from polyopt.runtime.executors.eager import step_arrays
from polyopt.runtime.executors.foreach.evaluation import cast
from polyopt.runtime.executors.lazy import step_lazily
from polyopt.runtime.norm import checked_max_norm

__all__ = ["State", "eval_params", "init", "update"]

Tree: TypeAlias = Any  # an array, or dictionaries, lists and tuples of them
_Path: TypeAlias = tuple[Any, ...]


class State(NamedTuple):
    """One parameter's optimizer state. The state of a tree of parameters is the same tree of these.

    Attributes:
        step: How often the parameter has been updated.
        values: The rule's state, under its own names. int8 state is in blocks of bytes.
        master: The float32 weights behind a half-precision parameter, or None.

    Examples:
        >>> import numpy as np, polyopt
        >>> polyopt.functional.init(polyopt.Lion(), np.ones(2))
        State(step=0, values={'gradient_average': array([0., 0.])}, master=None)
    """

    step: Any
    values: dict[str, Any]
    master: Array = None


def init(
    rule: Rule,
    params: Tree,
    *,
    learning_rate: Any = None,
    state_dtype: StateDtype = "float32",
    master_weights: bool = False,
) -> Tree:
    """Return the state before the first step.

    Args:
        rule: The algorithm, such as `polyopt.AdamW()`.
        params: Arrays, in any nesting of dictionaries, lists and tuples. A rule takes a matrix for
            (out, in), as torch stores it.
        learning_rate: The first step's, if it is not the rule's `lr`. Some state starts from it,
            as in `Rprop` and `ASGD`.
        state_dtype: "float32", or "bfloat16" or "int8" for compact state.
        master_weights: Whether to keep float32 copies of half-precision parameters.

    Returns:
        The nesting of `params`, with a `State` in the place of each array.

    Raises:
        TypeError: `params` holds something other than floating-point arrays.
        ValueError: `state_dtype` is unknown, or the rule refuses it or a parameter's shape.

    Examples:
        >>> import numpy as np, polyopt
        >>> state = polyopt.functional.init(polyopt.AdamW(), {"weight": np.ones(2)})
        >>> list(state["weight"].values)
        ['first_moment', 'second_moment']
    """
    precision, lr = Precision(state_dtype), rule.lr if learning_rate is None else learning_rate
    states = {
        path: _first_state(rule, lr, _name(path), param, precision, master_weights)
        for path, param in _leaves(params)
    }
    return _filled(params, states)


def update(
    rule: Rule,
    params: Tree,
    grads: Tree,
    state: Tree,
    *,
    learning_rate: Any = None,
    max_grad_norm: Any = None,
    loss_scale: float = 1.0,
    rounding: Rounding = "stochastic",
    seed: int = 0,
) -> tuple[Tree, Tree]:
    """Take one step.

    Args:
        rule: The algorithm. Its options may differ from step to step, if they need the same state.
        params: The arrays, nested as for `init`.
        grads: Their gradients, nested alike. None in the place of one skips its parameter.
        state: What `init` or the last `update` returned.
        learning_rate: A number or a 0-d array that takes the place of the rule's `lr`.
        max_grad_norm: Clips all gradients by one norm, as `torch.nn.utils.clip_grad_norm_` does.
            With JAX it may be a 0-d array.
        loss_scale: The factor by which the gradients are too large.
        rounding: "stochastic" or "nearest", for half-precision parameters without master weights.
        seed: Chooses the random bits of stochastic rounding and compact state.

    Returns:
        The new parameters and the new state.

    Raises:
        TypeError: A parameter is not a floating-point array, or its state is not a `State`.
        ValueError: The gradients or the state do not fit the parameters and the rule, or a keyword
            is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> rule, params = polyopt.SGD(lr=0.5), {"weight": np.ones(2)}
        >>> state = polyopt.functional.init(rule, params)
        >>> params, state = polyopt.functional.update(rule, params, {"weight": np.ones(2)}, state)
        >>> params["weight"].tolist(), state["weight"].step
        ([0.5, 0.5], 1)
    """
    precision = Precision("float32", rounding, seed)
    if not is_jax_array(max_grad_norm):
        max_grad_norm = checked_max_norm(max_grad_norm)
    if not 0 < loss_scale < float("inf"):
        raise ValueError(f"loss_scale must be a positive number, not {loss_scale!r}.")
    parameters = _parameters(rule, params, grads, state, precision)
    stepping = [each for each in parameters.values() if each.grad is not None]
    if stepping:
        lr = rule.lr if learning_rate is None else learning_rate
        call = _Call(rule, lr, Preprocessing(loss_scale=float(loss_scale)))
        if max_grad_norm is not None:
            call = call._replace(factor=_clipping_factor(stepping, max_grad_norm, loss_scale))
        if rule.init_shared():
            shared = _next_shared(call, stepping)
            for each in parameters.values():
                each.take({Operand("scalar", key): value for key, value in shared.items()})
        for each in stepping:
            each.take(each.run(call, "update"))
            each.state = each.state._replace(step=each.state.step + 1)
    new_params = _filled(params, {path: each.param for path, each in parameters.items()})
    return new_params, _filled(params, {path: each.state for path, each in parameters.items()})


def eval_params(rule: Rule, params: Tree, state: Tree) -> Tree:
    """Return the weights to evaluate with. They differ for a rule that keeps two sets.

    Args:
        rule: The algorithm, such as `polyopt.ScheduleFreeAdamW()`.
        params: The weights that are trained, which go on being so.
        state: What the last `update` returned.

    Returns:
        The evaluation weights, nested like `params`.

    Raises:
        ValueError: The state does not fit the parameters and the rule.

    Examples:
        >>> import numpy as np, polyopt
        >>> rule, params = polyopt.ScheduleFreeSGD(lr=0.5), np.ones(1)
        >>> state = polyopt.functional.init(rule, params)
        >>> for _ in range(2):
        ...     params, state = polyopt.functional.update(rule, params, np.ones(1), state)
        >>> polyopt.functional.eval_params(rule, params, state).round(3).tolist()
        [0.25]
    """
    parameters = _parameters(rule, params, params, state, Precision())
    for each in parameters.values() if has_two_sets_of_weights(rule) else ():
        if each.is_lazy or each.state.step:
            each.take(each.run(_Call(rule, rule.lr), "to_eval"))
    return _filled(params, {path: each.param for path, each in parameters.items()})


class _Call(NamedTuple):
    """What all parameters of one step have in common."""

    rule: Rule
    lr: Any
    preprocessing: Preprocessing = NO_PREPROCESSING
    factor: Array = None


class _Parameter:
    """One parameter on its way through a step. Its arrays are replaced, and never written."""

    def __init__(
        self, rule: Rule, name: str, param: Array, grad: Array, state: State, precision: Precision
    ) -> None:
        self.param, self.grad, self.state, self.stream = param, grad, state, 0
        self.backend = backend = backend_for(param)
        self.is_lazy = isinstance(backend, LazyBackend)
        spec = _trainable_spec(backend, name, param)
        layout = state_layout(rule, spec)
        self.scalars = layout.scalars
        if missing := {*layout.arrays, *layout.scalars} - state.values.keys():
            raise ValueError(
                f"{rule.name} needs the state {listing(sorted(missing))} for parameter {name!r}, "
                f"which has {listing(state.values)}. Pass what init returned for this rule."
            )
        given = spec if grad is None else backend.spec(grad)
        if given.shape != spec.shape or given.dtype not in FLOAT_SIZES:
            raise ValueError(
                f"The gradient of parameter {name!r} must have floats of shape {spec.shape}, but "
                f"has {given.dtype} of shape {given.shape}. Check that it belongs there."
            )
        specs = {key: backend.spec(state.values[key]) for key in layout.arrays}
        for key, (shape, dtype) in specs.items():
            wanted = layout.arrays[key].shape
            if shape != (coded_shape(wanted) if dtype in CODES else wanted):
                raise ValueError(
                    f"The state {key!r} of parameter {name!r} must have shape {wanted}, but has "
                    f"{shape}. Pass what init returned for these parameters."
                )
        # Only `state_dtype` gives state a narrower type, so any such state is compact.
        compact = Precision("int8", precision.rounding, precision.seed)
        master = None if state.master is None else backend.spec(state.master)
        self.storages = signature(rule, spec, given.dtype, specs, master=master, precision=compact)

    def run(self, call: _Call, method: Method) -> dict[Operand, Any]:
        """Return the new value of each operand that a method of the rule changes."""
        backend, state, storages = self.backend, self.state, dict(self.storages)
        dtype = storages[PARAM].seen.dtype
        arrays = {x: state.values[x.key] for x in storages if x.role == "state"}
        arrays |= {PARAM: self.param, GRAD: self.grad}
        if state.master is not None:
            arrays |= {PARAM: state.master, HALF: self.param}
        singles = {} if call.factor is None else {FACTOR: call.factor}
        if method == "shared_terms":
            names = term_names(without_lr(call.rule), len(storages[PARAM].seen.shape))
            zero = backend.xp.zeros((), dtype=getattr(backend.xp, backend.widest_float(self.param)))
            singles |= {Operand("total", name): zero for name in names}
        for operand, value in singles.items():
            stored = backend.spec(value)
            storages[operand] = Storage(stored, Spec((), dtype) if operand == FACTOR else stored)

        scalars = {key: state.values[key] for key in self.scalars}
        count = state.step + (method != "to_eval")
        update = Update(call.rule, count, scalars, call.preprocessing, method)
        if self.is_lazy:
            found = step_lazily(backend, update, call.lr, storages, arrays | singles, self.stream)
        else:
            update = update._replace(rule=_with_lr(call.rule, call.lr, False), step=int(count))
            with backend.stepping():
                found = step_arrays(backend, update, storages, arrays | singles, self.stream)
        results, scalars = found
        stored_results = {
            operand: cast(backend, x, backend.spec(x).dtype, storages[operand].stored.dtype)
            for operand, x in results.items()
        }
        return stored_results | {Operand("scalar", key): x for key, x in scalars.items()}

    def take(self, results: Mapping[Operand, Any]) -> None:
        values = {x.key: value for x, value in results.items() if x.role in ("state", "scalar")}
        if self.is_lazy:  # Shared state may have been computed in another parameter's type.
            old, xp = self.state.values, self.backend.xp
            values = {key: xp.asarray(x, dtype=old[key].dtype) for key, x in values.items()}
        self.state = self.state._replace(values=self.state.values | values)
        if self.state.master is None:
            self.param = results.get(PARAM, self.param)
        elif PARAM in results:
            self.param, self.state = results[HALF], self.state._replace(master=results[PARAM])


def _parameters(
    rule: Rule, params: Tree, grads: Tree, state: Tree, precision: Precision
) -> dict[_Path, _Parameter]:
    parameters = {}
    for position, (path, param) in enumerate(_leaves(params)):
        grad, own = _at(grads, path, "grads"), _at(state, path, "state")
        if not isinstance(own, State):
            raise TypeError(
                f"The state of parameter {_name(path)!r} must be a State, but is a "
                f"{type(own).__name__}. Pass what init or update returned."
            )
        each = parameters[path] = _Parameter(rule, _name(path), param, grad, own, precision)
        each.stream = precision.stream(position)
    return parameters


def _trainable_spec(backend: Backend, name: str, param: Array) -> Spec:
    spec = backend.spec(param)
    if spec.dtype not in FLOAT_SIZES:
        raise TypeError(
            f"Parameter {name!r} must be one of {', '.join(FLOAT_SIZES)}, but is {spec.dtype}. "
            "Cast it, or leave it out."
        )
    return spec


def _with_lr(rule: Rule, lr: Any, is_lazy: bool) -> Rule:
    if not is_lazy or isinstance(lr, int | float):
        return with_options(rule, {"lr": float(lr)})
    rule = copy.copy(rule)
    object.__setattr__(rule, "lr", lr)  # An array would not pass the checks of options.
    return rule


@functools.cache
def _without_devices(xp: Namespace) -> Namespace:
    """Return a namespace that leaves the place of new arrays to the compiler.

    An array that is made on a named device is committed to it, so `jax.jit` would compile the
    second step anew. A sharded parameter's `device` does not even fit state of another shape.
    """

    def unplaced(create: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *arguments, device=None, **options: create(*arguments, **options)

    names = SUBSET & {"asarray", "eye", "full", "ones", "zeros"}
    bits = Bits(SimpleNamespace(**vars(xp) | {"arange": unplaced(xp.arange)}))
    return restrict(xp, bits, **{name: unplaced(getattr(xp, name)) for name in names})


def _first_state(
    rule: Rule, lr: Any, name: str, param: Array, precision: Precision, master_weights: bool
) -> State:
    backend = backend_for(param)
    xp, spec = backend.xp, _trainable_spec(backend, name, param)
    dtype, is_lazy = getattr(xp, working_dtype(spec.dtype)), isinstance(backend, LazyBackend)
    with backend.stepping():
        # A copy, since state may be the very array that `init` is given.
        weights = backend.for_rule(xp.astype(backend.operand(param), dtype, copy=True))
        namespace = _without_devices(xp) if is_lazy else xp
        values, scalars = first_state(_with_lr(rule, lr, is_lazy), namespace, weights)
        master = xp.astype(weights, dtype, copy=True) if is_half(spec.dtype) else None
    compact = (
        compact_dtypes(rule, spec, precision.state_dtype, name) if precision.is_compact else {}
    )
    for key, stored in compact.items():
        if stored in CODES:
            values[key] = _first_codes(backend, values[key], spec, stored)
        else:
            values[key] = cast(backend, values[key], working_dtype(spec.dtype), stored)
    step: Any = 0
    if is_lazy:
        # A compiled loop needs the same types at every step, so none may be weak.
        step = xp.zeros((), dtype=xp.int32)
        for key in state_layout(rule, spec).scalars:
            scalars[key] = xp.asarray((values | scalars)[key], dtype=dtype)
        for key, value in values.items():  # One buffer cannot be donated twice.
            if sum(value is other for other in values.values()) > 1:
                values[key] = xp.asarray(value, copy=True)
    return State(step, values | scalars, master if master_weights else None)


def _first_codes(backend: Backend, first: Array, spec: Spec, stored: str) -> Array:
    """Return int8 state for an array that is one number throughout, which may not be known yet."""
    xp, shape = backend.xp, coded_shape(spec.shape)
    with backend.stepping():
        value = xp.astype(xp.max(first), xp.float32)
        blocks = xp.broadcast_to(value, (1, BLOCK))
        halfway = backend.upload(np.full(1, HALFWAY, np.int32), first)
        row = pack(backend.bits, blocks, halfway, stored)
        # Flattening the copies makes them contiguous, as decoding needs.
        rows = xp.broadcast_to(row, (math.prod(shape[:-1]), shape[-1]))
        return xp.reshape(xp.reshape(rows, (-1,)), shape)


def _clipping_factor(parameters: list[_Parameter], max_norm: float, loss_scale: float) -> Array:
    backend, by_dtype = parameters[0].backend, defaultdict(list)
    for each in parameters:
        by_dtype[each.storages[GRAD].stored.dtype].append(each.grad)
    wide = "float64" if "float64" in by_dtype else backend.widest_float(parameters[0].grad)
    with backend.stepping():
        squares = [
            (cast(backend, backend.sum_of_squares(grads), working_dtype(dtype), wide), loss_scale)
            for dtype, grads in by_dtype.items()
        ]
        return clipping_factor(backend.xp, gradient_norm(backend.xp, squares), max_norm)


def _next_shared(call: _Call, parameters: list[_Parameter]) -> dict[str, Any]:
    """Return the shared state after this step. Every parameter has a copy of the present one."""
    rule, terms = _with_lr(call.rule, call.lr, parameters[0].is_lazy), defaultdict(list)
    shared = {key: parameters[0].state.values[key] for key in first_shared(rule)}
    for each in parameters:
        for operand, total in each.run(call, "shared_terms").items():
            if operand.role == "total":
                terms[operand.key].append(total)
    if not parameters[0].is_lazy:
        sums = {name: exact_sum(list(map(float, totals))) for name, totals in terms.items()}
        narrow = all(each.storages[PARAM].seen.dtype != "float64" for each in parameters)
        return advanced([rule], shared, sums, narrow)
    step = shared.pop(SHARED_STEP) + 1
    sums = {name: functools.reduce(operator.add, totals) for name, totals in terms.items()}
    return rule.update_shared(shared, sums, step) | {SHARED_STEP: step}


def _leaves(tree: Tree, path: _Path = ()) -> Iterator[tuple[_Path, Array]]:
    """Yield each array. Keys are sorted as JAX sorts them, so that compiling changes no order."""
    if isinstance(tree, Mapping | list | tuple):
        for key in sorted(tree) if isinstance(tree, Mapping) else range(len(tree)):
            yield from _leaves(tree[key], (*path, key))
    elif hasattr(tree, "dtype"):
        yield path, tree
    else:
        raise TypeError(
            f"params must hold arrays, in dictionaries, lists and tuples, but {_name(path)!r} is a "
            f"{type(tree).__name__}. Flatten it into a list first."
        )


def _at(tree: Tree, path: _Path, what: str) -> Any:
    try:
        return functools.reduce(operator.getitem, path, tree)
    except (LookupError, TypeError):
        raise ValueError(
            f"{what} must be nested like params, but has nothing for {_name(path)!r}."
        ) from None


def _filled(tree: Tree, leaves: Mapping[_Path, Any], path: _Path = ()) -> Tree:
    """Return the nesting of a tree, with other leaves."""
    if isinstance(tree, Mapping):
        return {key: _filled(each, leaves, (*path, key)) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_filled(each, leaves, (*path, at)) for at, each in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    return leaves[path]


def _name(path: _Path) -> str:
    return ".".join(map(str, path)) or "params"
