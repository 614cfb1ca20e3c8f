"""Record a Paddle run."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from polyopt.adapter.recorder import (
    InterceptingRecorder,
    Settings,
    attributes,
    batch_norm_settings,
    replaced,
)
from polyopt_paddle import private
from polyopt_paddle.base import gradients, untraced
from polyopt_paddle.transfer import TRANSFER


class _Recorder(InterceptingRecorder):
    transfer = TRANSFER
    step_methods = ("step", "minimize")

    def attach(self, hooks: contextlib.ExitStack) -> None:
        super().attach(hooks)
        plain = private.TENSOR.backward

        @untraced
        @functools.wraps(plain)
        def backward(loss: Any, *others: Any, **keywords: Any) -> Any:
            self.before_backward(loss)
            return plain(loss, *others, **keywords)

        hooks.enter_context(replaced(private.TENSOR, "backward", backward))

    def is_eager(self) -> bool:
        return bool(paddle.in_dynamic_mode()) and not private.is_simulating()

    def is_opaque(self, layer: Any) -> bool:
        return isinstance(layer.forward, private.STATIC_FUNCTION)

    def watch_gradient(self, tensor: Any, hook: Callable[[Any], None]) -> bool:
        if not tensor.is_leaf and not tensor.stop_gradient:
            tensor.register_hook(hook)
        return not tensor.stop_gradient

    def own_settings(self, layer: Any) -> Settings:
        own = attributes(layer)
        if isinstance(layer, paddle.nn.BatchNorm | private.BATCH_NORM):
            uses_batch = layer.training and not own["use_global_stats"]
            return batch_norm_settings(
                1 - own["momentum"], uses_batch, weighs_old=True, unbiased=False
            )
        if isinstance(layer, paddle.nn.Embedding):
            index = own["padding_idx"]
            row = None if index is None else index % own["num_embeddings"]
            return {"padding_idx": row, "zeroes_padding": row is not None}
        return {}

    @untraced
    def around_step(
        self, optimizer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        if not paddle.in_dynamic_mode():
            return call(*given, **more)
        self.before_step(optimizer, lambda param: gradients([param])[0])
        result = call(*given, **more)
        self.after_step(optimizer)
        return result

    def group_lrs(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        listed, lr = private.parameter_list(optimizer), float(optimizer.get_lr())
        params = [x for each in listed for x in (each["params"] if type(each) is dict else [each])]
        factors = [getattr(x, "optimize_attr", {}).get("learning_rate", 1.0) for x in params]
        return [
            ([x for x, own in zip(params, factors, strict=True) if own == factor], lr * factor)
            for factor in dict.fromkeys(factors)
        ]


record = _Recorder.record
"""Record a run's first steps. See [record][polyopt.adapter.recorder.Recorder.record]."""
