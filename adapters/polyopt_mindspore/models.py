"""MindSpore's models, as probes and records see them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mindspore import Tensor, get_rng_state, set_rng_state

from polyopt.adapter import Models, Weight
from polyopt.frameworks.mindspore import FRAMEWORK
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.layers import model_tensors


class _Models(Models):
    framework, backend = FRAMEWORK, BACKEND

    def tensors(self, model: Any) -> list[Weight]:
        return model_tensors(model)

    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        return [(name, each) for name, each in model.cells_and_names() if name]

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        return layer.register_forward_pre_hook(before), layer.register_forward_hook(after)

    @contextlib.contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        modes = [(each, each.training) for _, each in model.cells_and_names()]
        random = get_rng_state()
        try:
            model.set_train(False)
            yield
        finally:
            set_rng_state(random)
            for cell, training in modes:  # Outer cells come first.
                if cell.training != training:
                    cell.set_train(training)

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)


MODELS = _Models()
