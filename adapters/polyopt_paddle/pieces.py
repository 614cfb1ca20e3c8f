"""The state of a parameter that has a `partition`, and so is stepped as a piece of a whole.

State with an element for each of the parameter's has the shape of the tensor that the optimizer
lists, padding included, as Paddle's savers expect. Other state lies as the runtime divides it.

Under `tensor_fusion`, an elementwise drop-in keeps the native class's state for the fused buffers,
while `Optimizer` and `Lamb` keep state for each parameter.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polyopt import Rule
from polyopt.adapter import (
    CODES,
    FRUGAL_NUMPY,
    Array,
    Dialect,
    NativeLayout,
    ParamState,
    Partition,
    Spec,
    Stacked,
    Stepper,
    Work,
    divide_array,
    first_state,
    is_half,
    numpy_dtype,
    trainable_spec,
    whole_state_specs,
    working_dtype,
)
from polyopt.frameworks.paddle import state_dict as codec
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND


class StoredArray(NamedTuple):
    """How this rank keeps its piece of a state array."""

    partition: Partition
    spec: Spec
    is_like_param: bool


def whole_spec(state: ParamState) -> Spec:
    """Return the shape and type that a parameter has in one process."""
    spec = trainable_spec(BACKEND, state)
    return Spec(state.partition.shape, spec.dtype) if state.partition else spec


def stored_arrays(
    state: ParamState, rule: Rule, state_follows_param: bool = False
) -> dict[str, StoredArray]:
    whole, found = whole_spec(state), {}
    for key, spec in whole_state_specs(rule, state, whole, state_follows_param).items():
        partition, local = divide_array(rule, state, key, spec)
        is_like_param = spec.shape == whole.shape and spec.dtype not in CODES
        shape = tuple(state.param.shape) if is_like_param else local.shape
        found[key] = StoredArray(partition, Spec(shape, local.dtype), is_like_param)
    return found


def layout_of_piece(state: ParamState, rule: Rule, dialect: Dialect | None) -> NativeLayout:
    """Return the keys of the whole parameter, with the shapes that this rank has under them."""
    whole, own = whole_spec(state), tuple(state.param.shape)
    layout = codec.layout_of(rule, dialect, whole, state.transposed)
    arrays = {key: each.spec for key, each in stored_arrays(state, rule).items()}
    fields = []
    for each in layout.fields:
        spec, entry = each.spec, each.entry
        if isinstance(entry, Stacked):
            spec = spec._replace(shape=(spec.shape[0], *own))
        elif each.sources:
            spec = arrays[each.sources[0]]
        elif "param" in (getattr(entry, "shape", None), getattr(entry, "placeholder", None)):
            spec = spec._replace(shape=own)
        fields.append(each._replace(spec=spec))
    return layout._replace(state=layout.state._replace(arrays=arrays), fields=fields)


def _zeros(spec: Spec, like: Array) -> Array:
    tensor = BACKEND.empty(spec, like)
    BACKEND.write(tensor, 0)
    return tensor


def _elements(tensor: Array, partition: Partition) -> Array:
    """Return a view of a padded flat slice in the form that the runtime takes."""
    return BACKEND.split(tensor, [partition.local_shape])[0]


def _allocate(stepper: Stepper, state: ParamState, rule: Rule) -> dict[str, StoredArray]:
    stored = stored_arrays(state, rule, stepper.state_follows_param and not stepper.master_weights)
    state.arrays = {key: _zeros(each.spec, state.param) for key, each in stored.items()}
    return stored


def prepare_piece(stepper: Stepper, state: ParamState, rule: Rule) -> None:
    """Give a piece the tensors that a state dict shows. A step would start them anew.

    No rank has all the weights, so first values that follow from those are NaN.
    """
    whole = whole_spec(state)
    if stepper.master_weights and is_half(whole.dtype) and state.master is None:
        state.master = state.param.detach().astype("float32")
    if state.started:
        return
    seen = state.seen(whole).shape
    unknown = np.broadcast_to(np.array(np.nan, numpy_dtype(working_dtype(whole.dtype))), seen)
    with np.errstate(all="ignore"):
        first, state.scalars = first_state(rule, FRUGAL_NUMPY, unknown)
    for key, (partition, spec, _) in _allocate(stepper, state, rule).items():
        if spec.dtype in CODES or partition.box is None or 0 in spec.shape:
            continue
        values = first[key].T if state.transposed and first[key].shape == seen else first[key]
        index = tuple(slice(each.start, each.stop) for each in partition.box)
        values = values.flat[index[0]] if partition.is_flat else values[index]
        flat = BACKEND.xp.reshape(state.arrays[key], (-1,))
        BACKEND.write(private.slice_view(flat, 0, values.size), values.ravel())
    state.step, state.started = 0, True


def install_piece(
    stepper: Stepper, state: ParamState, rule: Rule, saved: ParamState | None
) -> None:
    """Copy checked state into a piece's own. That of a run which never stepped it is left out."""
    stepper.invalidate_plan()
    state.reset()
    if saved is None or not saved.step:
        return
    for key in _allocate(stepper, state, rule).keys() & saved.arrays.keys():
        BACKEND.write(state.arrays[key], saved.arrays[key])
    if saved.master is not None:
        state.master = BACKEND.empty(Spec(tuple(state.param.shape), "float32"), state.param)
        BACKEND.write(state.master, saved.master)
    state.step, state.started, state.scalars = saved.step, True, saved.scalars
    state.stream = saved.stream or state.stream


def _copy_progress(source: ParamState, target: ParamState) -> None:
    target.started, target.step, target.scalars = source.started, source.step, source.scalars


def _survey(state: ParamState) -> object:
    """Return a value that changes whenever the views must be made anew."""
    tensors = [
        each for each in (state.param, state.master, *state.arrays.values()) if each is not None
    ]
    if state.partition is None or state.partition.box is None:
        tensors = []  # Its slice may have no memory.
    settings = state.partition, state.peers, state.precision, state.stream, state.transposed
    return settings, list(state.arrays), BACKEND.addresses(tensors), [x.dtype for x in tensors]


class _Unpadded(NamedTuple):
    """What the runtime steps in the place of a padded slice."""

    made_from: object
    state: ParamState
    tensors: dict[str | None, Array]  # those that it was given, with master weights under None


def _tensors(state: ParamState) -> dict[str | None, Array]:
    return dict([(None, state.master), *state.arrays.items()])


class FlatSlices:
    """Shows the runtime the padded flat slices of sharding V2 and stage 3 without their padding."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._known: dict[ParamState, _Unpadded] = {}

    def forget(self) -> None:
        """Let go of the views, and so of their memory."""
        if self._known:
            self._known = {}
            self._stepper.invalidate_plan()

    @contextlib.contextmanager
    def unpadded(self, work: Work) -> Iterator[Work]:
        """Yield the work on views, and then bring the slices' own state up to date."""
        local_work, stepped = [], []
        for group, given in work:
            states, grads = list(group.parameters), list(given)
            for at, live in enumerate(group.parameters):
                if not (live.partition and live.partition.is_flat):
                    continue
                states[at] = self._local(live, group.rule)
                if live.partition.box is None or given[at] is None:
                    grads[at] = None
                else:
                    grads[at] = _elements(given[at], live.partition)
                    stepped.append((live, group.rule))
            local_work.append((group.like(group.rule, states), grads))
        yield local_work
        for live, rule in stepped:
            self._publish(live, rule)

    def _local(self, live: ParamState, rule: Rule) -> ParamState:
        known, made_from = self._known.get(live), _survey(live)
        if known is None or known.made_from != made_from:
            local = self._views(live, rule)
            known = self._known[live] = _Unpadded(made_from, local, _tensors(local))
            self._stepper.invalidate_plan()
        _copy_progress(live, known.state)
        return known.state

    def _views(self, live: ParamState, rule: Rule) -> ParamState:
        local, partition = live.blank(), live.partition
        assert partition
        local.partition, local.peers = partition, live.peers
        if partition.box is None:
            local.param = private.empty([0], live.param.dtype, private.current_place())
            return local
        local.param = _elements(live.param, partition)
        local.master = None if live.master is None else _elements(live.master, partition)
        for key, tensor in live.arrays.items():
            padded = self._is_padded(live, rule, key, tensor)
            local.arrays[key] = _elements(tensor, partition) if padded else tensor
        return local

    @staticmethod
    def _is_padded(live: ParamState, rule: Rule, key: str, tensor: Array) -> bool:
        whole = whole_spec(live)
        spec = whole_state_specs(rule, live, whole, dtypes={}).get(key, whole)
        return spec.shape == whole.shape and BACKEND.spec(tensor).dtype not in CODES

    def _publish(self, live: ParamState, rule: Rule) -> None:
        _, local, given = self._known[live]
        _copy_progress(local, live)
        for key, tensor in _tensors(local).items():
            if tensor is given.get(key):
                continue
            if tensor is not None and (key is None or self._is_padded(live, rule, key, tensor)):
                spec = BACKEND.spec(tensor)
                tensor, made = _zeros(spec._replace(shape=tuple(live.param.shape)), tensor), tensor
                BACKEND.assign(BACKEND.split(tensor, [spec.shape])[0], made)
            if key is None:
                live.master = tensor
            else:
                live.arrays[key] = tensor
            if self._known.pop(live, None):
                self._stepper.invalidate_plan()
