"""Record a MindSpore run. A compiled graph calls `construct` itself, and so sees none of this."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from mindspore import mint, nn

from polyopt.adapter.recorder import (
    InterceptingRecorder,
    Settings,
    batch_norm_settings,
    intercepted,
)
from polyopt_mindspore import private
from polyopt_mindspore.transfer import TRANSFER


class _Recorder(InterceptingRecorder):
    transfer = TRANSFER
    step_methods = ("__call__",)

    def attach(self, hooks: contextlib.ExitStack) -> None:
        super().attach(hooks)
        outputs = deque[Any](maxlen=1)

        def around_forward(_: Any, call: Callable[..., Any], /, *given: Any, **more: Any) -> Any:
            outputs.append(given[1])  # It is what the function that is differentiated returned.
            return call(*given, **more)

        def around_backward(_: Any, call: Callable[..., Any], /, *given: Any, **more: Any) -> Any:
            self.before_backward(outputs.pop() if outputs else None)
            return call(*given, **more)

        hooks.enter_context(intercepted([private.EXECUTOR], ["end_graph"], around_forward))
        hooks.enter_context(intercepted([private.EXECUTOR], ["grad"], around_backward))

    def hook_layers(self, layers: Sequence[Any], hooks: contextlib.ExitStack) -> None:
        # The graph compiler would try to compile a cell's hooks.
        hooks.enter_context(intercepted(layers, ["__call__"], self._around_layer))

    def _around_layer(
        self, layer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        self.before_layer(layer, given)
        output = call(*given, **more)
        self.after_layer(layer, given, output)
        return output

    def watch_gradient(self, tensor: Any, hook: Callable[[Any], None]) -> bool:
        if is_watched := private.gets_gradient(tensor):
            tensor.register_hook(hook)
        return is_watched

    def own_settings(self, layer: Any) -> Settings:
        layer = layer.bn2d if isinstance(layer, nn.BatchNorm3d) else layer
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            # The cell keeps one minus its argument.
            stated = layer.use_batch_statistics
            uses_batch = layer.training if stated is None else stated
            found = batch_norm_settings(layer.momentum, uses_batch, weighs_old=True, unbiased=True)
            return found | {"epsilon": layer.eps}
        if isinstance(layer, private.MINT_NORM) and layer.track_running_stats:
            return batch_norm_settings(
                layer.momentum, layer.training, weighs_old=False, unbiased=True
            )
        if isinstance(layer, nn.Embedding):  # Its padding_idx only starts that row at zero.
            return {"padding_idx": None, "trains_padding": True}
        if isinstance(layer, mint.nn.Embedding):
            index = layer.padding_idx
            return {"padding_idx": None if index is None else index % layer.weight.shape[0]}
        if isinstance(layer, nn.Dropout) and layer.p is None:
            return {"dropout": round(1 - layer.keep_prob, 9) if layer.training else 0.0}
        return {}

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
"""Record a run's first steps. See [record][polyopt.adapter.recorder.Recorder.record]."""
