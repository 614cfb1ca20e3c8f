"""Record a Paddle run."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from polyopt.adapter import Run
from polyopt.adapter.recorder import InterceptingRecorder
from polyopt_paddle import private
from polyopt_paddle.model import MODELS
from polyopt_paddle.optimizer import gradients, untraced
from polyopt_paddle.transfer import runs_of


class _Recorder(InterceptingRecorder):
    models = MODELS
    step_methods = ("step", "minimize")

    def around_pass(self, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if paddle.in_dynamic_mode():
            self.passing(arguments, keywords)
        return call(*arguments, **keywords)

    @untraced
    def around_step(
        self, optimizer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        if not paddle.in_dynamic_mode():
            return call(*given, **more)
        self.before(optimizer, lambda param: gradients([param])[0])
        result = call(*given, **more)
        self.after(optimizer)
        return result

    def run_of(self, optimizer: Any) -> contextlib.AbstractContextManager[Sequence[Run]]:
        return runs_of(optimizer)

    def rates(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        listed, rate = private.parameter_list(optimizer), float(optimizer.get_lr())
        params = [x for each in listed for x in (each["params"] if type(each) is dict else [each])]
        factors = [getattr(x, "optimize_attr", {}).get("learning_rate", 1.0) for x in params]
        return [
            ([x for x, own in zip(params, factors, strict=True) if own == factor], rate * factor)
            for factor in dict.fromkeys(factors)
        ]


def record(
    model: paddle.nn.Layer, optimizer: Any, path: str | os.PathLike[str], *, steps: int = 20
) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the first `steps` steps are written to a folder.

    `polyopt diff` compares two such records. The optimizer may be of any class, or a list of
    several. The run itself is not changed.
    """
    return _Recorder(model, optimizer, path, steps)
