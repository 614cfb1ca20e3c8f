"""The array API for rules, on torch's tensors.

It is array-api-compat's, but for the functions that would copy a number from the host, which waits
for a GPU and breaks a capture, or assign through a mask, which a DTensor refuses.
"""

import functools
from collections.abc import Callable
from typing import Any

import array_api_compat.torch as compat
import torch
from torch import Tensor

from polyopt.adapter import QR, Bits, restrict
from polyopt_torch import private

_WITH_LINEAR_ALGEBRA = ("cpu", "cuda", "meta")  # Other devices may lack it, or float64.


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Not every build of torch can import that class."""
    return hasattr(tensor, "device_mesh")


def beside(value: Tensor, like: Any) -> Tensor:
    """Make a tensor of which every rank has a copy usable together with `like`."""
    if is_distributed(value) or not is_distributed(like):
        return value
    return torch.distributed.tensor.DTensor.from_local(value, like.device_mesh)


def _on_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gather DTensors for a function that they lack, or refuse on an axis sharded unevenly."""

    def call(*values: Any, **keywords: Any) -> Any:
        like = next(filter(is_distributed, values), None)
        result = function(
            *(x.full_tensor() if is_distributed(x) else x for x in values), **keywords
        )
        if isinstance(result, Tensor):
            return beside(result, like)
        return type(result)(*(beside(each, like) for each in result))

    return call


def _decomposition(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*matrices: Tensor, **options: Any) -> Any:
        device = matrices[0].device
        if device.type in _WITH_LINEAR_ALGEBRA:
            return function(*matrices, **options)
        result = function(*(each.cpu() for each in matrices), **options)
        if isinstance(result, Tensor):
            return result.to(device)
        return type(result)(*(each.to(device) for each in result))

    return _on_whole(call)


def _qr(x: Tensor, /) -> QR:
    return QR(*torch.linalg.qr(x))


def _maximum(x: Any, y: Any, /) -> Any:
    x, y = (x, y) if isinstance(x, Tensor) else (y, x)
    return compat.maximum(x, y) if isinstance(y, Tensor) else torch.clamp(x, min=y)


def _minimum(x: Any, y: Any, /) -> Any:
    x, y = (x, y) if isinstance(x, Tensor) else (y, x)
    return compat.minimum(x, y) if isinstance(y, Tensor) else torch.clamp(x, max=y)


def _atan2(y: Any, x: Any, /) -> Tensor:
    like = y if isinstance(y, Tensor) else x
    y, x = (each if isinstance(each, Tensor) else torch.full_like(like, each) for each in (y, x))
    angle: Tensor = compat.atan2(y, x)
    return angle


def _sampler(sample: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda seed, like, shape=None: beside(sample(seed, like, shape), like)


def _clip(x: Tensor, /, min: Any = None, max: Any = None) -> Tensor:
    raised = x if min is None else _maximum(x, min)
    clipped: Tensor = raised if max is None else _minimum(raised, max)
    return clipped.to(x.dtype)


def _sign(x: Tensor, /) -> Tensor:
    """torch's sign of NaN is 0, which would hide a run that has diverged."""
    return torch.where(x != x, x, torch.sign(x))


def _asarray(value: Any, /, *, dtype: Any = None, device: Any = None, **how: Any) -> Any:
    if isinstance(value, int | float):
        return torch.full((), value, dtype=dtype, device=device)
    return compat.asarray(value, dtype=dtype, device=device, **how)


_PLAIN = restrict(compat)
XP = restrict(
    compat,
    Bits(compat),
    **{name: _on_whole(getattr(compat, name)) for name in ("reshape", "triu", "argsort", "take")},
    maximum=_maximum,
    minimum=_minimum,
    atan2=_atan2,
    clip=_clip,
    sign=_sign,
    asarray=_asarray,
    linalg={name: _decomposition(getattr(_PLAIN.linalg, name)) for name in ("eigh", "svd", "solve")}
    | {"qr": _decomposition(_qr)},
    random={name: _sampler(sample) for name, sample in vars(_PLAIN.random).items()},
    addmm=torch.addmm,
)


class _Size(int):
    """The standard's `size` is the number of elements, and torch's is a method. This is both."""

    method: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.method(*arguments, **keywords)


class _Standard:
    """Mixed into a class of tensors, whose results then have the standard's `size` too."""

    @property
    def size(self: Any) -> _Size:
        size = _Size(self.numel())
        size.method = functools.partial(Tensor.size, self)
        return size

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with private.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            for each in result if isinstance(result, tuple) else (result,):
                if isinstance(each, Tensor) and not any(each is given for given in args):
                    each.__class__ = _standard_class(type(each))
        return result


@functools.cache
def _standard_class(cls: type) -> type[Any]:
    if issubclass(cls, _Standard):
        return cls
    return type(cls.__name__, (_Standard, cls), {"__module__": cls.__module__})


def as_standard(tensor: Tensor) -> Tensor:
    """Return a view with the attributes of the array API standard."""
    view = tensor.detach()
    view.__class__ = _standard_class(type(view))
    return view
