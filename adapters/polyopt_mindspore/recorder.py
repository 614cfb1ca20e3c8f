"""Record a MindSpore run. A compiled graph calls `construct` itself, and so sees none of this."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from mindspore import nn

from polyopt.adapter import Run
from polyopt.adapter.recorder import InterceptingRecorder
from polyopt_mindspore.model import MODELS
from polyopt_mindspore.transfer import runs_of


class _Recorder(InterceptingRecorder):
    models = MODELS
    step_methods = ("__call__",)

    def around_step(
        self, optimizer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        grads = next(iter([*given, *more.values()]), ())
        found = dict(zip(map(id, optimizer.parameters), grads, strict=False))
        self.before(optimizer, lambda param: found.get(id(param)))
        result = call(*given, **more)
        self.after(optimizer)
        return result

    def run_of(self, optimizer: Any) -> contextlib.AbstractContextManager[Sequence[Run]]:
        return runs_of(optimizer, None, exporting=True)

    def rates(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        return [(optimizer.parameters, None)]  # Asking for a rate may advance its schedule.


def record(
    model: nn.Cell, optimizer: Any, path: str | os.PathLike[str], *, steps: int = 20
) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the first `steps` steps are written to a folder.

    `polyopt diff` compares two such records. The optimizer may be of any class, or a list of
    several. The run itself is not changed.
    """
    return _Recorder(model, optimizer, path, steps)
