"""Build and step torch optimizers for `verify`, `compare` and the conformance suite."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from polyopt.adapter import Array, Deferred, NumpyArray
from polyopt.adapter.driver import Driver
from polyopt_torch.backend import BACKEND
from polyopt_torch.transfer import TRANSFER


class TorchDriver(Driver):
    backend, transfer = BACKEND, TRANSFER

    def choose_accelerator(self) -> None:
        if torch.accelerator.is_available():
            self.device = str(torch.accelerator.current_accelerator())

    def device_name(self) -> str:
        name = getattr(torch.get_device_module(self.device), "get_device_name", None)
        return str(name(self.device)) if name else self.device

    def _tensor(self, array: NumpyArray) -> torch.Tensor:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        BACKEND.write(tensor, array)
        return tensor.to(self.device)

    def _tensors(self, tree: Any) -> Any:
        if isinstance(tree, Mapping):
            return {key: self._tensors(value) for key, value in tree.items()}
        if isinstance(tree, list):
            return list(map(self._tensors, tree))
        return self._tensor(np.asarray(tree)) if isinstance(tree, np.ndarray | Deferred) else tree

    def parameter(self, name: str, array: NumpyArray) -> Array:
        return torch.nn.Parameter(tensor := self._tensor(array), tensor.is_floating_point())

    def load(self, optimizer: Any, tree: Mapping[Any, Any]) -> None:
        built = [dict(group) for group in optimizer.param_groups]
        optimizer.load_state_dict(self._tensors(tree))
        for group, settings in zip(optimizer.param_groups, built, strict=True):
            group.update(settings)  # Saved settings have replaced those that it was built with.

    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        for param, grad in zip(params, grads, strict=True):
            tensor = self._tensor(grad)
            if isinstance(optimizer, torch.optim.SparseAdam):  # Every row is there, zero or not.
                rows = torch.arange(len(tensor), device=tensor.device)[None]
                tensor = torch.sparse_coo_tensor(rows, tensor, tensor.shape, check_invariants=True)
            param.grad = tensor
        optimizer.step()

    def gradients(self, loss: Callable[[], Array], params: Sequence[Array]) -> list[Array | None]:
        grads = torch.autograd.grad(loss(), params, materialize_grads=True)
        return [grad.to_dense() for grad in grads]

    def lr_scaler(self, optimizer: Any) -> Callable[[float], None]:
        lrs = [group["lr"] for group in optimizer.param_groups]

        def scale(factor: float) -> None:
            for group, lr in zip(optimizer.param_groups, lrs, strict=True):
                group["lr"] = None if lr is None else lr * factor

        return scale

    def reload(self, optimizer: Any, fresh: Any, folder: Path) -> None:
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        fresh.load_state_dict(torch.load(folder / "optimizer.pt"))
