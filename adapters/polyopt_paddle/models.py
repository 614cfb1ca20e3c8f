"""Paddle's models, as probes and records see them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import paddle

from polyopt.adapter import Models, Weight
from polyopt.frameworks.paddle import FRAMEWORK
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.layers import model_tensors


class _Models(Models):
    framework, backend = FRAMEWORK, BACKEND

    def tensors(self, model: Any) -> list[Weight]:
        return model_tensors(model)

    def layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        return [(name, each) for name, each in model.named_sublayers() if name]

    def hook(self, layer: Any, before: Callable[..., None], after: Callable[..., None]) -> Any:
        return layer.register_forward_pre_hook(before), layer.register_forward_post_hook(after)

    @contextlib.contextmanager
    def evaluating(self, model: Any) -> Iterator[None]:
        # Its eval() would also switch the mode of the whole process.
        modes = [(each, each.training) for each in model.sublayers(include_self=True)]
        random = paddle.get_rng_state()
        try:
            for layer, _ in modes:
                layer.training = False
            yield
        finally:
            paddle.set_rng_state(random)
            for layer, training in modes:
                layer.training = training

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor) and BACKEND.is_plain(value)


MODELS = _Models()
