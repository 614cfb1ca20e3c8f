"""Record a MindSpore run. A compiled graph calls `construct` itself, and so sees none of this."""

from collections.abc import Callable, Sequence
from typing import Any

from polyopt.adapter.recorder import InterceptingRecorder
from polyopt_mindspore.transfer import TRANSFER


class _Recorder(InterceptingRecorder):
    transfer = TRANSFER
    step_methods = ("__call__",)

    def around_step(
        self, optimizer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        grads = next(iter([*given, *more.values()]), ())
        found = dict(zip(map(id, optimizer.parameters), grads, strict=False))
        self.before_step(optimizer, lambda param: found.get(id(param)))
        result = call(*given, **more)
        self.after_step(optimizer)
        return result

    def group_lrs(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        return [(optimizer.parameters, None)]  # Asking for it may advance a schedule.


record = _Recorder.record
"""Write a run's first steps to a folder, for `polyopt diff`. See `Recorder.record`."""
