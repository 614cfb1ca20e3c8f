"""Record a Paddle run."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle

from polyopt.adapter.recorder import InterceptingRecorder
from polyopt_paddle import private
from polyopt_paddle.base import gradients, untraced
from polyopt_paddle.transfer import TRANSFER


class _Recorder(InterceptingRecorder):
    transfer = TRANSFER
    step_methods = ("step", "minimize")

    def around_forward(self, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if paddle.in_dynamic_mode():
            self.before_forward(arguments, keywords)
        return call(*arguments, **keywords)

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
"""Write a run's first steps to a folder, for `polyopt diff`. See `Recorder.record`."""
