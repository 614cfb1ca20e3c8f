"""The optimizer for plain arrays."""

import contextlib
import ctypes
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import EntryPoints, entry_points
from typing import Any

import array_api_compat
import numpy as np

from polyopt.backend import HOST, Backend, View
from polyopt.dtypes import NumpyArray, Shape, numpy_dtype
from polyopt.engines.dispatch import Engine
from polyopt.namespace import restrict
from polyopt.optimizer import Batch, Controls, Stepper, group_rule, is_lazy
from polyopt.rule import Array, Rule, State
from polyopt.slot import Slot
from polyopt.state import NUMPY, Spec

# An older NumPy cannot ask another library to bring an array off its device.
_TO_HOST: dict[str, Any] = (
    {"device": "cpu"} if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else {}
)


class ArrayBackend(Backend):
    """NumPy, or another library of mutable arrays that follows the array API standard."""

    def __init__(self, example: Array) -> None:
        self._library = array_api_compat.array_namespace(example)
        self.xp = NUMPY if isinstance(example, np.ndarray) else restrict(self._library)
        self._example = example

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._example,)

    def view(self, tensor: Array) -> View:
        if isinstance(tensor, np.ndarray | np.generic):
            array = np.asarray(tensor)
            dtype = array.dtype.name if array.dtype.isnative else array.dtype.str
            return View(array.shape, dtype, HOST, array.ctypes.data, array.strides)
        device = f"{type(tensor).__module__.partition('.')[0]}:{tensor.device}"
        return View(tuple(tensor.shape), str(tensor.dtype).rpartition(".")[2], device)

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        # NumPy's C interface fixes the pointer just after the object's header. Asking for
        # `ctypes.data` instead would take most of a step on small tensors.
        read, header = ctypes.c_size_t.from_address, object.__basicsize__
        return [
            read(id(each) + header).value if issubclass(type(each), np.ndarray) else 0
            for each in tensors
        ]

    def layouts(self, tensors: Sequence[Array]) -> object:
        return [
            (each.shape, each.strides, each.dtype)
            if isinstance(each, np.ndarray)
            else self.view(each)
            for each in tensors
        ]

    def empty(self, spec: Spec, like: Array) -> Array:
        if not isinstance(like, np.ndarray):
            dtype = getattr(self._library, spec.dtype)
            return self._library.empty(spec.shape, dtype=dtype, device=like.device)
        order: Any = "K" if spec.shape == like.shape else "C"
        return np.empty_like(like, numpy_dtype(spec.dtype), order, subok=False, shape=spec.shape)

    def assign(self, target: Array, value: Array) -> None:
        target[...] = self._library.astype(self._library.asarray(value), target.dtype, copy=False)

    def download(self, tensor: Array) -> NumpyArray:
        return np.from_dlpack(tensor, **_TO_HOST).copy()

    def upload(self, array: NumpyArray, like: Array) -> Array:
        return self._library.asarray(array, device=like.device)

    def stepping(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")  # As in a kernel, infinities and NaN pass in silence.

    def split(self, flat: Array, shapes: Sequence[Shape]) -> Sequence[Array] | None:
        if not (isinstance(flat, np.ndarray) or array_api_compat.is_cupy_array(flat)):
            return None  # The standard promises no views.
        ends = itertools.accumulate(map(math.prod, shapes), initial=0)
        pairs = zip(itertools.pairwise(ends), shapes, strict=True)
        return [flat[start:stop].reshape(shape) for (start, stop), shape in pairs]

    def stack(self, tensors: Sequence[Array]) -> Array:
        return self._library.stack(tensors)


class CupyBackend(ArrayBackend):
    """CuPy, whose arrays the CUDA engine can reach."""

    def __init__(self, example: Array) -> None:
        super().__init__(example)
        self.xp = restrict(self._library, bfloat16=numpy_dtype("bfloat16"))

    def view(self, tensor: Array) -> View:
        if not isinstance(tensor, self._library.ndarray):
            return super().view(tensor)
        kind = "hip" if self._library.cuda.runtime.is_hip else "cuda"
        device = f"{kind}:{tensor.data.device_id}"
        return View(tensor.shape, tensor.dtype.name, device, tensor.data.ptr, tensor.strides)

    def addresses(self, tensors: Sequence[Array]) -> list[int]:
        ours = self._library.ndarray
        return [each.data.ptr if isinstance(each, ours) else 0 for each in tensors]

    def layouts(self, tensors: Sequence[Array]) -> object:
        ours = self._library.ndarray
        return [
            (each.shape, each.strides, each.dtype, each.data.device_id)
            if isinstance(each, ours)
            else self.view(each)
            for each in tensors
        ]

    def empty(self, spec: Spec, like: Array) -> Array:
        with like.device:
            if spec.shape == like.shape:
                return self._library.empty_like(like, dtype=numpy_dtype(spec.dtype))
            return self._library.empty(spec.shape, dtype=numpy_dtype(spec.dtype))

    def download(self, tensor: Array) -> NumpyArray:
        array: NumpyArray = tensor.get()
        return array

    def cuda_stream(self, index: int) -> int:
        return int(self._library.cuda.get_current_stream(index).ptr)


def _plain_backend(array: Array) -> Backend:
    return (CupyBackend if array_api_compat.is_cupy_array(array) else ArrayBackend)(array)


@functools.cache
def _adapters() -> EntryPoints:
    return entry_points(group="polyopt.adapters")


def backend_for(array: Array) -> Backend:
    """Return the backend of an array's library: its adapter's, or the one for plain arrays."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(array).__mro__}
    for adapter in _adapters():
        if adapter.name in libraries:
            backend: Backend = adapter.load()
            return backend
    return _plain_backend(array)


class Optimizer(Controls):
    """Updates NumPy or CuPy arrays, or other mutable array API arrays, in place.

    `params` holds arrays, or groups: dictionaries with the arrays under "params", and any of the
    rule's options or a "rule" of their own. `engine` is "auto", "fused", "foreach" or "eager".
    `threads` limits the fused engine, and never changes its results.
    """

    def __init__(
        self,
        params: Iterable[Array] | Iterable[Mapping[str, Any]],
        rule: Rule,
        *,
        engine: Engine = "auto",
        threads: int | None = None,
    ) -> None:
        if hasattr(params, "shape") or isinstance(params, Mapping):
            raise TypeError("params must be a list of arrays or of groups. Wrap it in a list.")
        items: list[Any] = list(params)
        groups = items if items and isinstance(items[0], Mapping) else [{"params": items}]
        self._slots: list[Slot] = []
        self._groups: list[Batch] = []
        for group in groups:
            arrays = [group["params"]] if hasattr(group["params"], "shape") else group["params"]
            slots = [Slot(array, str(at)) for at, array in enumerate(arrays, len(self._slots))]
            self._groups.append(Batch(group_rule(rule, group), slots, lazy=is_lazy(group)))
            self._slots += slots
        _check_parameters(self._slots)
        self._stepper = Stepper(_plain_backend(self._slots[0].param), engine, threads)

    def step(self, grads: Iterable[Array | None]) -> None:
        """Take one step. `grads` follows the parameters' order, and None skips a parameter."""
        given = [np.asarray(each) if isinstance(each, np.generic) else each for each in grads]
        if len(given) != len(self._slots):
            raise ValueError(
                f"Expected {len(self._slots)} gradients, one for each parameter, but got "
                f"{len(given)}. Pass None for a parameter that has none."
            )
        for slot, grad in zip(self._slots, given, strict=True):
            if grad is not None and not hasattr(grad, "dtype"):
                raise TypeError(
                    f"The gradient of parameter {slot.name!r} must be an array or None, not a "
                    f"{type(grad).__name__}."
                )
        remaining = iter(given)
        self._stepper.step(
            [(batch, [next(remaining) for _ in batch.slots]) for batch in self._groups]
        )

    @property
    def state(self) -> list[State]:
        """Each parameter's state under the rule's own names. The arrays are the live ones."""
        return [slot.arrays | dict(slot.scalars) for slot in self._slots]

    @property
    def steps(self) -> list[int]:
        """How often each parameter has been updated."""
        return [slot.step for slot in self._slots]

    def _batches(self) -> list[Batch]:
        return self._groups

    def _declared_rules(self) -> list[Rule]:
        return [batch.rule for batch in self._groups]

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for at, rule in changes.items():
            self._groups[at] = self._groups[at]._replace(rule=rule)


def _check_parameters(slots: Sequence[Slot]) -> None:
    if not slots:
        raise ValueError("params is empty. Pass at least one array.")
    seen = set()
    for slot in slots:
        param = slot.param
        if (
            not hasattr(param, "__setitem__")
            or not hasattr(param, "dtype")
            or (isinstance(param, np.ndarray) and not param.flags.writeable)
        ):
            raise TypeError(
                f"Parameter {slot.name!r} must be a writable array, but is a read-only or plain "
                f"{type(param).__name__}. Pass a copy made with np.array."
            )
        if id(param) in seen:
            raise ValueError(f"Parameter {slot.name!r} is listed twice. List each array once.")
        seen.add(id(param))
