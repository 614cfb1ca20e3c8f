"""Follow the tensors that sharding stage 3 puts in the place of the optimizer's parameters."""

from collections.abc import Iterable
from typing import Any

import paddle

from polyopt.adapter import Array
from polyopt_paddle import private
from polyopt_paddle.engines import SLICE_PREFIX


def is_slice(name: str) -> bool:
    return name.startswith(SLICE_PREFIX)


class Slices:
    """The slices of parameters that sharding stage 3 steps.

    It wraps each anew for every step, and takes them away while the whole parameters are gathered.
    Native state outlives all that because it is kept by name.
    """

    def __init__(self, params: Iterable[Array]) -> None:
        self._wholes = {SLICE_PREFIX + param.name: param for param in params}
        self._layouts: dict[str, tuple[list[int], Any]] = {}
        self._stand_ins: dict[str, Array] = {}

    def whole(self, param: Array) -> Array:
        return self._wholes.get(param.name, param)

    def present(self, param: Array) -> Array:
        """Given a parameter or any of its slices, return the tensor that now stands for it."""
        name = param.name if is_slice(param.name) else SLICE_PREFIX + param.name
        part = private.stepped_slice.get(self._wholes.get(name))
        if part is not None:
            # Only the slice that is made for a step has these, and a forward pass makes another.
            part.name, part.stop_gradient = name, self._wholes[name].stop_gradient
            self._layouts[name] = list(part.shape), part.dtype
            self._stand_ins.pop(name, None)
            return part
        if name in self._layouts and name not in self._stand_ins:
            stand_in = self._stand_ins[name] = paddle.zeros(*self._layouts[name])
            stand_in.name, stand_in.stop_gradient = name, False
        return self._stand_ins.get(name, param)

    def check_present(self) -> None:
        """Raise if any slice is away, so that what is written to it would be lost."""
        if self._stand_ins:
            raise RuntimeError(
                "Sharding stage 3 has gathered the parameters, so the optimizer cannot reach their "
                "slices. Call its eval() or train() before get_all_parameters(), or after the next "
                "forward pass. Nothing was updated."
            )
