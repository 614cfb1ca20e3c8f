"""Build and step torch optimizers for `verify`, `compare` and the conformance suite."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from polyopt.dtypes import NumpyArray
from polyopt.rule import Array
from polyopt.testing.driver import Driver
from polyopt_torch.backend import BACKEND


class TorchDriver(Driver):
    backend = BACKEND

    def _tensor(self, array: NumpyArray) -> torch.Tensor:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        BACKEND.write(tensor, array)
        return tensor.to(self.device)

    def _tensors(self, tree: Any) -> Any:
        if isinstance(tree, Mapping):
            return {key: self._tensors(value) for key, value in tree.items()}
        if isinstance(tree, list):
            return list(map(self._tensors, tree))
        return self._tensor(tree) if isinstance(tree, np.ndarray) else tree

    def parameter(self, name: str, array: NumpyArray) -> Array:
        return torch.nn.Parameter(self._tensor(array))

    def load(self, optimizer: Any, tree: Mapping[Any, Any]) -> None:
        optimizer.load_state_dict(self._tensors(tree))

    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        sparse = isinstance(optimizer, torch.optim.SparseAdam)
        for param, grad in zip(params, grads, strict=True):
            param.grad = self._tensor(grad).to_sparse(1) if sparse else self._tensor(grad)
        optimizer.step()
