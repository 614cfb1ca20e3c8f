"""The slices of parameters that sharding stage 3 steps.

It wraps each anew for every step, and takes them away while the whole parameters are gathered.
Native state outlives all that because it is kept by name.
"""

from collections.abc import Iterable
from typing import Any

import paddle

from polyopt.adapter import Array
from polyopt_paddle import private

_PREFIX = "slice@"


def is_slice(name: str) -> bool:
    return name.startswith(_PREFIX)


class Slices:
    def __init__(self, params: Iterable[Array]) -> None:
        self._wholes = {_PREFIX + param.name: param for param in params}
        self._layouts: dict[str, tuple[list[int], Any]] = {}
        self._stand_ins: dict[str, Array] = {}

    def whole(self, param: Array) -> Array:
        return self._wholes.get(param.name, param)

    def present(self, param: Array) -> Array:
        """Given a parameter or any of its slices, return the tensor that now stands for it."""
        name = param.name if is_slice(param.name) else _PREFIX + param.name
        part = private.stepped_slice.get(self._wholes.get(name))
        if part is not None:
            self._layouts[name] = list(part.shape), part.dtype
            self._stand_ins.pop(name, None)
            return part
        if name in self._layouts and name not in self._stand_ins:
            stand_in = self._stand_ins[name] = paddle.zeros(*self._layouts[name])
            stand_in.name, stand_in.stop_gradient = name, False
        return self._stand_ins.get(name, param)
