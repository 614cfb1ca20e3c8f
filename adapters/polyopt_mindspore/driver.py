"""Build and step MindSpore optimizers for `verify`, `compare` and the conformance suite."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor

from polyopt.adapter import HOST, Array, NumpyArray
from polyopt.adapter.driver import Driver, NoKernelError
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.backend import device as start
from polyopt_mindspore.base import BaseOptimizer
from polyopt_mindspore.groups import Hyperparameter
from polyopt_mindspore.optimizer import Optimizer
from polyopt_mindspore.transfer import TRANSFER

_NO_KERNEL = re.compile(r"Unsupported op|kernel \w+ unregistered|Select CPU operator|not support")


class _Compiled:
    def __init__(self, optimizer: Any) -> None:
        def step(*grads: Tensor) -> Any:
            return optimizer(grads)

        self.parameters, self._step = optimizer.parameters, mindspore.jit(step, fullgraph=True)

    def __call__(self, grads: tuple[Tensor, ...]) -> None:
        self._step(*grads)  # As one tuple, they would be compiled in as a constant.


class MindSporeDriver(Driver):
    backend, transfer = BACKEND, TRANSFER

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
        if array.dtype.name != "bfloat16":
            return Parameter(self._tensor(array), name=name)
        param = self.parameter(name, array.astype(np.float32))  # NumPy 2 rules out the direct way.
        param.set_dtype(mindspore.bfloat16)
        return param

    def load(self, optimizer: Any, tree: Mapping[Any, Any]) -> None:
        state = {
            key: self.parameter(key, x) for key, x in tree.items() if isinstance(x, np.ndarray)
        }
        if isinstance(optimizer, Optimizer):  # Its state may have another form than the file's.
            optimizer.load_state_dict(state, strict=False)
        else:
            mindspore.load_param_into_net(optimizer, state, strict_load=True)

    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        if start() == HOST and type(optimizer).__module__.startswith("mindspore.mint."):
            raise NoKernelError("On the CPU, mint's optimizers raise or leave the weights alone.")
        given = {id(param): grad for param, grad in zip(params, grads, strict=True)}
        try:
            optimizer(tuple(self._tensor(given[id(each)]) for each in optimizer.parameters))
            BACKEND.view(params[-1])  # This waits for the queued operations, and their errors.
        except (RuntimeError, TypeError) as error:
            if found := _NO_KERNEL.search(str(error)):
                raise NoKernelError(str(error)[found.start() :].splitlines()[0]) from None
            raise

    def device_name(self) -> str:
        return start()

    def repeated_step(
        self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]
    ) -> Callable[[], object]:
        tensors = tuple(map(self._tensor, grads))
        return lambda: optimizer(tensors)

    def in_graph(self, optimizer: Any) -> Any:
        return _Compiled(optimizer)

    def gradients(self, loss: Callable[[], Array], params: Sequence[Array]) -> list[Array | None]:
        return list(mindspore.grad(loss, None, mindspore.ParameterTuple(params))())

    def lr_scaler(self, optimizer: Any) -> Callable[[float], None]:
        if isinstance(optimizer, BaseOptimizer):  # Ours keep all the digits of an lr that is set.
            held = dict.fromkeys(group.lr for group in optimizer._step_cell.groups.resolved)
        elif hasattr(optimizer, "param_groups"):
            held = dict.fromkeys(Hyperparameter(group["lr"]) for group in optimizer.param_groups)
        else:
            sources = optimizer.group_lr if optimizer.is_group_lr else [optimizer.learning_rate]
            held = dict.fromkeys(Hyperparameter(each) for each in sources if each is not None)
        lrs = {
            each: each.at(0) for each in held if each.source is not None and not each.is_scheduled
        }

        def scale(factor: float) -> None:
            for setting, lr in lrs.items():
                setting.assign(lr * factor)

        return scale

    def reload(self, optimizer: Any, fresh: Any, folder: Path) -> None:
        file = str(folder / "optimizer.ckpt")
        mindspore.save_checkpoint(optimizer, file)
        mindspore.load_param_into_net(fresh, mindspore.load_checkpoint(file), strict_load=True)
