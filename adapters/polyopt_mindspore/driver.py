"""Build and step MindSpore optimizers for `verify`, `compare` and the conformance suite."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor

from polyopt.dtypes import NumpyArray
from polyopt.rule import Array
from polyopt.testing.driver import Driver, NoKernelError
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.backend import device as start

_NO_KERNEL = re.compile(r"Unsupported op|kernel \w+ unregistered|Select CPU operator|not support")


class MindSporeDriver(Driver):
    backend = BACKEND

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        if device != "cpu":
            mindspore.set_device({"gpu": "GPU", "ascend": "Ascend"}[device.lower()])
        start()

    def _tensor(self, array: NumpyArray) -> Tensor:
        if array.dtype.name == "bfloat16":
            return mindspore.ops.cast(Tensor(array.astype(np.float32)), mindspore.bfloat16)
        return Tensor(np.array(array, order="C"))

    def parameter(self, name: str, array: NumpyArray) -> Array:
        return Parameter(self._tensor(array), name=name)

    def load(self, optimizer: Any, tree: Mapping[Any, Any]) -> None:
        state = {
            key: self.parameter(key, x) for key, x in tree.items() if isinstance(x, np.ndarray)
        }
        mindspore.load_param_into_net(optimizer, state, strict_load=True)

    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        given = {id(param): grad for param, grad in zip(params, grads, strict=True)}
        try:
            optimizer(tuple(self._tensor(given[id(each)]) for each in optimizer.parameters))
            params[-1].asnumpy()  # Operations are queued, and so are their errors.
        except (RuntimeError, TypeError) as error:
            if found := _NO_KERNEL.search(str(error)):
                raise NoKernelError(str(error)[found.start() :].splitlines()[0]) from None
            raise
