"""The array namespace that a rule sees while it is printed."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from polyopt.compiler.python.symbols import Script, Symbol
from polyopt.dtypes import numpy_dtype
from polyopt.namespace import Axis, Composites, normalize_axes, restrict

_ELEMENTWISE = ("abs", "sign", "sqrt", "exp", "log", "tanh", "maximum", "minimum")
_LOGIC = ("logical_and", "logical_or", "logical_not")


def _hollow(x: Symbol) -> Any:
    """Return an array without memory, from which NumPy works out shapes."""
    return np.broadcast_to(False, x.shape)


class _Printing(Composites):
    float32, float64, bfloat16, bool = "float32", "float64", "bfloat16", "bool"

    def __init__(self, script: Script) -> None:
        super().__init__()
        self._script = script
        for name in _ELEMENTWISE + _LOGIC:
            setattr(self, name, functools.partial(script.elementwise, name))
        for name in ("sum", "mean", "max", "min"):
            setattr(self, name, functools.partial(self._reduce, name))

    def _reduce(
        self,
        name: str,
        x: Symbol,
        /,
        *,
        axis: Axis = None,
        keepdims: Any = False,
        dtype: Any = None,
    ) -> Symbol:
        x = self._script.operand(x, dtype or x.dtype)
        axes = normalize_axes(axis, x.ndim)
        if not axes:  # Frameworks take no axes to mean all.
            return x
        shape = [
            1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes
        ]
        return self._script.call(f"reduce_{name}", tuple(shape), x.dtype, x, axes, bool(keepdims))

    def where(self, condition: Symbol, x: Any, y: Any, /) -> Symbol:
        return self._script.elementwise("where", x, y, condition=condition)

    def finfo(self, of: Any, /) -> Any:
        return ml_dtypes.finfo(numpy_dtype(of))  # type: ignore[no-untyped-call, unused-ignore]

    def asarray(self, x: Any, /, *, dtype: Any = None, **placement: Any) -> Symbol:
        own = getattr(x, "dtype", "bool" if type(x) is bool else self._script.dtype)
        return self._script.operand(x, dtype or own)

    def astype(self, x: Symbol, dtype: str, /, *, copy: Any = True) -> Symbol:
        return self._script.operand(x, dtype)

    def full(self, shape: Any, fill_value: Any, **placement: Any) -> Symbol:
        return self.broadcast_to(self.asarray(fill_value, **placement), shape)

    def full_like(self, x: Symbol, /, fill_value: Any, *, dtype: Any = None, **_: Any) -> Symbol:
        return self.full(x.shape, fill_value, dtype=dtype or x.dtype)

    def _shaped(self, function: str, x: Symbol, like: Any) -> Symbol:
        if like.shape == x.shape:
            return x
        return self._script.call(function, like.shape, x.dtype, x, like.shape)

    def broadcast_to(self, x: Symbol, /, shape: Any) -> Symbol:
        return self._shaped("broadcast_to", x, np.broadcast_to(_hollow(x), shape))

    def reshape(self, x: Symbol, /, shape: Any, *, copy: Any = None) -> Symbol:
        return self._shaped("reshape", x, _hollow(x).reshape(shape))

    def expand_dims(self, x: Symbol, /, axis: int = 0) -> Symbol:
        return self._shaped("reshape", x, np.expand_dims(_hollow(x), axis))

    def squeeze(self, x: Symbol, /, axis: Axis) -> Symbol:
        return self._shaped("reshape", x, np.squeeze(_hollow(x), axis))

    def permute_dims(self, x: Symbol, /, axes: tuple[int, ...]) -> Symbol:
        order = normalize_axes(axes, x.ndim)
        if order == tuple(range(x.ndim)):
            return x
        return self._script.call(
            "permute_dims", _hollow(x).transpose(order).shape, x.dtype, x, order
        )


def new_script(dtype: str) -> Script:
    """Return an empty script whose numbers are of `dtype`, with its `xp`."""
    script = Script(dtype)
    script.xp = restrict(_Printing(script))
    return script
