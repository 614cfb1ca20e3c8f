"""The named tensors of one parameter's step, checked, and the cases that one trace can serve."""

import itertools
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from typing import NamedTuple, TypeVar

from polyopt.compiler.ir import GRAD, HALF, INDEX, LR, PARAM, PLACE, STEP_COUNT, Operand
from polyopt.compiler.lower import Signature, Storage, signature
from polyopt.compiler.traits import state_axes
from polyopt.model.arrays import FLOAT_SIZES, Shape, Spec, contiguous_strides, working_dtype
from polyopt.model.partition import Sharding
from polyopt.model.quantize import BLOCK, coded_shape
from polyopt.model.state import COUNT, ParamState
from polyopt.rule import Array, Rule
from polyopt.runtime.backend import Backend, View
from polyopt.runtime.memory import overlaps_itself, walk

EXACT = 2  # the level of likeness at which parameters have one shape
_serial = itertools.count()

T = TypeVar("T")
Kinds = dict[Hashable, tuple[Signature, int]]  # by the layouts of a parameter's tensors


class Operands(NamedTuple):
    """All that one parameter's step reads and writes, by name.

    The views are oriented as the rule sees them, and the tensors as they are stored. A gradient is
    new at every step, so it has a view and no tensor. Neither has what only kernels see.
    """

    position: int  # among the parameters that were checked together
    state: ParamState
    views: dict[Operand, View]
    tensors: Mapping[Operand, Array] = {}
    storages: Signature = {}  # noqa: RUF012
    # Those that are rounded stochastically, as `with_rounding` takes them.
    rounded: tuple[tuple[Operand, Storage], ...] = ()
    sharding: Sharding | None = None
    kind: Hashable = None  # If given, it is equal only where all but the addresses is.

    @property
    def spec(self) -> Spec:
        """The weights that the rule sees, which for a shard are those of the whole."""
        view = self.views[PARAM]
        return Spec(self.sharding.shape if self.sharding else view.shape, view.dtype)

    @property
    def arrays(self) -> dict[Operand, View]:
        """The views of the parameter, its gradient and its state."""
        return {operand: view for operand, view in self.views.items() if operand.is_array}

    @property
    def counters(self) -> dict[Operand, View]:
        """The inputs of the prologue, if the device computes that."""
        roles = "count", "option", "scalar"
        return {operand: view for operand, view in self.views.items() if operand.role in roles}

    @property
    def stream(self) -> tuple[int, Shape]:
        """The place of the first element in the stream of random bits, and the strides there."""
        index = self.views.get(INDEX)
        return (index.address, index.strides) if index else (0, ())

    def with_views(self, views: Mapping[Operand, View]) -> "Operands":
        """Add the operands through which the stages of a program meet."""
        return self._replace(views={**self.views, **views}, kind=None)

    def with_places(self) -> "Operands":
        """Add each element's place in the whole parameter, from which `xp.random` draws."""
        return self.with_views({PLACE: _index_of(self.state, self.views[PARAM], 0)})


def by_kind(function: Callable[[Operands], T], params: Iterable[Operands]) -> Iterator[T]:
    """Like `map`, for a function that ignores addresses. It is called once for each kind."""
    known: dict[Hashable, T] = {}
    for param in params:
        if param.kind is None or param.kind not in known:
            known[param.kind] = function(param)
        yield known[param.kind]


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _describe(operand: Operand, state: ParamState) -> str:
    if operand.role in ("state", "scalar"):
        return f"state {operand.key!r}"
    names = {GRAD: "gradient", HALF: "value", STEP_COUNT: "step count", LR: "learning rate"}
    return names.get(operand, "value" if state.master is None else "master copy")


def check_like_parameter(
    state: ParamState, what: str | Operand, found: View, shape: Shape, device: str
) -> None:
    """Raise unless a gradient or a state tensor can be used with its parameter."""
    if found.shape != shape:
        problem = f"must have shape {shape}, but has {found.shape}. Check that it belongs there"
    elif found.device != device:
        problem = f"must be on {device} with it, but is on {found.device}. Move it there"
    elif found.dtype not in FLOAT_SIZES:
        problem = f"must be one of {', '.join(FLOAT_SIZES)}, but is {found.dtype}. Cast it"
    else:
        return
    what = what if isinstance(what, str) else _describe(what, state)
    raise ValueError(f"The {what} of parameter {state.name!r} {problem}. Nothing was updated.")


def _by_index(like: View, dtype: str, address: int) -> View:
    """Return a view that advances by one with each element, in the order of the indices."""
    return View(like.shape, dtype, like.device, address, contiguous_strides(like.shape))


def _index_of(state: ParamState, weights: View, stream: int) -> View:
    """Return each element's place in a stream of random bits, as in the whole parameter."""
    index, first, partition = _by_index(weights, "index", 0), 0, state.partition
    if partition and partition.box is not None and partition.is_flat:
        first = partition.box[0].start
    elif partition and partition.box is not None:
        seen = partition.transposed() if state.transposed else partition
        index = index._replace(strides=contiguous_strides(seen.shape))
        first = sum(x.start * n for x, n in zip(seen.box or (), index.strides, strict=True))
    # Only the low 32 bits count, and no address may be 0.
    return index._replace(address=2**32 + (stream + first) % 2**32)


def _check_codes(state: ParamState, key: str, codes: View, weights: View) -> None:
    shape = coded_shape(weights.shape)
    if (codes.shape, codes.device) != (shape, weights.device) or (
        codes.addressable and walk(codes)
    ):
        raise ValueError(
            f"The int8 state {key!r} of parameter {state.name!r} must be contiguous, of shape "
            f"{shape} and on {weights.device}, but has {codes.shape} on {codes.device}. Check "
            "that it belongs there. Nothing was updated."
        )


def _checked_storages(
    rule: Rule, state: ParamState, views: Mapping[Operand, View], sharding: Sharding | None
) -> Signature:
    """Check the arrays of a parameter's step as they are stored, and say how to load them."""
    master, param = (views[PARAM], views[HALF]) if HALF in views else (None, views[PARAM])
    if overlaps_itself(param):
        raise ValueError(
            f"Parameter {state.name!r} is broadcast or a view of overlapping windows, so several "
            "of its elements share memory and cannot be updated. Give the optimizer a copy."
        )
    for operand in (PARAM, GRAD):
        check_like_parameter(state, operand, views[operand], param.shape, param.device)
    storages = signature(
        rule,
        param.spec,
        views[GRAD].dtype,
        {operand.key: view.spec for operand, view in views.items() if operand.role == "state"},
        master=master and master.spec,
        transposed=state.transposed,
        precision=state.precision,
        whole=sharding and sharding.shape,
    )
    weights = views[PARAM].transposed() if state.transposed else views[PARAM]
    for operand, storage in storages.items():
        if operand.role != "state":
            continue
        if storage.is_coded and state.precision.is_compact:
            _check_codes(state, operand.key, views[operand], weights)
            continue
        shape = param.shape if storage.transposed else storage.seen.shape
        if sharding and not storage.transposed:
            axes = state_axes(rule, Spec(sharding.shape, weights.dtype))[operand.key]
            shape = tuple(1 if axis is None else weights.shape[axis] for axis in axes)
        _check_fits(state, operand, views[operand], shape, param, exactly=storage.transposed)
    return storages


@cache
def _state_operand(key: str) -> Operand:
    return Operand("state", key)


def bind(
    backend: Backend,
    rule: Rule,
    position: int,
    state: ParamState,
    grad: Array,
    helpers: Mapping[Operand, Array],
    kinds: Kinds,
) -> Operands:
    """Check and name the tensors of a parameter's step.

    `helpers` has the 0-d tensors that are not the parameter's own: the clipping factor, any totals,
    and the learning rate if the device keeps the counts. `kinds` has what was found for the earlier
    parameters of this rule, so that those which differ in their addresses alone are checked once.
    """
    # Each shard sums its own part of the shared terms, so that stage need not know of the others.
    sums = helpers and any(operand.role == "total" for operand in helpers)
    sharding = None if sums else state.sharding
    given = {PARAM: state.param if state.master is None else state.master, GRAD: grad}
    for name, tensor in state.arrays.items():
        given[_state_operand(name)] = tensor
    if state.master is not None:
        given[HALF] = state.param
    stored = dict(zip(given, map(backend.view, given.values()), strict=True))
    # `state` holds the precision, which is slow to hash.
    layouts: list[object] = [state.transposed, id(state.precision), *given]
    layouts.append(position if sharding else None)
    for shape, dtype, device, address, strides in stored.values():
        layouts += shape, dtype, device, not address, strides
    if (known := kinds.get(key := tuple(layouts))) is None:
        known = kinds[key] = _checked_storages(rule, state, stored, sharding), next(_serial)
    storages, kind = known[0].copy() if helpers else known[0], list[object](known[1:])

    param, views, tensors = stored.get(HALF, stored[PARAM]), {}, {}
    weights = stored[PARAM].transposed() if state.transposed else stored[PARAM]
    for operand, storage in storages.items():
        view, tensors[operand] = stored[operand], given[operand]
        if storage.noise is not None and storage.is_coded:
            view = _by_index(weights, view.dtype, view.address)
        views[operand] = view.transposed() if storage.transposed else view
    del tensors[GRAD]

    singles = dict(helpers)
    if LR in helpers:  # These are in the order of the prologue's inputs.
        singles |= {STEP_COUNT: state.counters[COUNT]}
        singles[LR] = singles.pop(LR)
        singles |= {Operand("scalar", key): state.counters[key] for key in state.scalars}
    for operand, tensor in singles.items():
        view = views[operand] = backend.view(tensor)
        if operand.role in ("count", "scalar"):
            _check_fits(state, operand, view, (), param)
        tensors[operand] = tensor
        kind += operand, view.shape, view.dtype
        storages[operand] = Storage(view.spec, Spec((), working_dtype(view.dtype)))

    rounded = [
        (x, each.for_one_element()) for x, each in storages.items() if each.noise is not None
    ]
    if rounded:
        views[INDEX] = _index_of(state, weights, state.stream)
        kind.append(views[INDEX].strides)  # Those of a shard follow from the whole parameter.
    for operand, storage in rounded:
        if storage.is_coded:
            address = views[operand].address + BLOCK
            views[Operand("scale", operand.key)] = View(
                weights.shape, "scale", weights.device, address
            )
    return Operands(
        position, state, views, tensors, storages, tuple(rounded), sharding, tuple(kind)
    )


def _check_fits(
    state: ParamState,
    operand: Operand,
    view: View,
    shape: Shape,
    param: View,
    exactly: bool = False,
) -> None:
    """Native classes add and drop axes of length 1, so those count only where they must."""
    fits = not exactly and _long_axes(view.shape) == _long_axes(shape)
    check_like_parameter(state, operand, view, view.shape if fits else shape, param.device)


def likeness(param: Operands, level: int) -> object:
    """Return what parameters must share for one trace to serve both.

    Level 0 is enough for a trace that ignores axes, 1 for one that reads no length, 2 for any.
    """
    shape, sharding = param.spec.shape, param.sharding
    state = {x.key: each.seen.shape for x, each in param.storages.items() if x.role == "state"}
    if level == EXACT:
        return shape, *state.values()
    if level == 1:
        return tuple(tuple(size == 1 for size in each) for each in (shape, *state.values()))
    kinds = tuple((key, each == shape, each == ()) for key, each in state.items())
    dtypes = tuple((*operand, view.dtype) for operand, view in param.views.items())
    split = sharding and (sharding.cuts, tuple(map(id, sharding.grid)))
    rounded = tuple(operand.key for operand, _ in param.rounded)
    return param.views[PARAM].device, dtypes, min(math.prod(shape), 2), kinds, split, rounded


class Case:
    """Parameters of one group that are alike at some level of detail."""

    def __init__(self, params: list[Operands], level: int = -1, key: str = "") -> None:
        self.params, self.level = params, level
        self.key = sys.intern(key)  # equal for cases that one trace can serve
        self.positions = [param.position for param in params]
        self.states = [param.state for param in params]
        self.device = params[0].views[PARAM].device

    @cached_property
    def finer(self) -> list["Case"]:
        alike = defaultdict(list)
        keys = by_kind(partial(likeness, level=self.level + 1), self.params)
        for param, key in zip(self.params, keys, strict=True):
            alike[key].append(param)
        return [Case(each, self.level + 1, f"{self.key}{key}") for key, each in alike.items()]

    @cached_property
    def _finer_of(self) -> dict[int, "Case"]:
        return {position: case for case in self.finer for position in case.positions}

    def divide(self, chosen: list[int]) -> Iterable[tuple["Case", list[int]]]:
        """Sort some of the positions into the finer cases."""
        if chosen is self.positions:
            return [(case, case.positions) for case in self.finer]
        parts = defaultdict(list)
        for position in chosen:
            parts[self._finer_of[position]].append(position)
        return parts.items()
