"""Build and step Paddle optimizers for `verify`, `compare` and the conformance suite."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from polyopt import Rule
from polyopt.adapter import Array, Named, NumpyArray
from polyopt.adapter.driver import Driver, NoKernelError
from polyopt_paddle import private
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.optimizer import Optimizer
from polyopt_paddle.transfer import TRANSFER


class PaddleDriver(Driver):
    backend, transfer = BACKEND, TRANSFER

    def choose_accelerator(self) -> None:
        self.device = paddle.get_device()

    def _tensor(self, array: NumpyArray) -> Any:
        bits = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        return paddle.to_tensor(np.array(bits, order="C"), place=self.device)

    def _tensors(self, tree: Any) -> Any:
        if isinstance(tree, Mapping):
            return {key: self._tensors(value) for key, value in tree.items()}
        if isinstance(tree, Named):
            tensor = self._tensor(tree.array)
            tensor.name = tree.name
            return tensor
        return self._tensor(tree) if isinstance(tree, np.ndarray) else tree

    def parameter(self, name: str, array: NumpyArray) -> Array:
        # Accumulators are numbered by a counter that outlives them. These must end in _0.
        paddle.utils.unique_name.switch()
        return private.PARAMETER.from_tensor(self._tensor(array), name=name)

    def construct(
        self, cls: Any, groups: list[dict[str, Any]], arguments: Mapping[str, Any]
    ) -> Any:
        plain = len(groups) == 1 and groups[0].keys() == {"params"}
        return cls(parameters=groups[0]["params"] if plain else groups, **arguments)

    def load(self, optimizer: Any, tree: Mapping[Any, Any]) -> None:
        optimizer.set_state_dict(self._tensors(tree))

    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        for param, grad in zip(params, grads, strict=True):
            param.clear_gradient(set_to_zero=False)
            param.backward(self._tensor(grad))
        try:
            optimizer.step()
        except RuntimeError as error:
            if "is not registered" in str(error):
                raise NoKernelError(str(error).strip().splitlines()[0]) from None
            raise

    def own(self, params: Sequence[Array], rule: Rule, **options: Any) -> Any:
        return Optimizer([{"params": list(params), "transposed": False}], rule, **options)

    def gradients(self, loss: Callable[[], Array], params: Sequence[Array]) -> list[Array | None]:
        for param in params:
            param.clear_gradient(set_to_zero=False)
        loss().backward()
        return [None if each.grad is None else each.grad for each in params]

    def lr_scaler(self, optimizer: Any) -> Callable[[float], None]:
        lr = optimizer.get_lr()
        return lambda factor: optimizer.set_lr(lr * factor)

    def reload(self, optimizer: Any, fresh: Any, folder: Path) -> None:
        paddle.save(optimizer.state_dict(), str(folder / "optimizer.pdopt"))
        fresh.set_state_dict(paddle.load(str(folder / "optimizer.pdopt")))
