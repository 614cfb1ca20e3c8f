"""Write a record while a run trains. An adapter tells it of each pass and each step."""

import abc
import contextlib
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from typing_extensions import Self

from polyopt.adapter.interception import Hook, intercepted, replaced
from polyopt.adapter.layer_sampler import LayerSampler, OnGradient
from polyopt.adapter.layer_settings import (
    attributes,
    batch_norm_settings,
    named_layers,
    training_settings,
)
from polyopt.adapter.step_sampler import StepSampler
from polyopt.adapter.transfer import Transfer
from polyopt.checkpoint import run_record
from polyopt.checkpoint.layer_samples import MODEL, LayerInfo, Settings
from polyopt.checkpoint.run_record import Pass, RunRecord
from polyopt.checkpoint.samples import norm
from polyopt.errors import CheckpointError

__all__ = [
    "Hook",
    "InterceptingRecorder",
    "Recorder",
    "Settings",
    "attributes",
    "batch_norm_settings",
    "intercepted",
    "replaced",
]

_MOST_PASSES = 256  # Only so many forward passes between two steps are kept.
_MOST_STEPS = 999_999


class Recorder(abc.ABC):
    """The context that `record` returns. It only reads the run, and its errors only end the record.

    An adapter sets `transfer`, and implements `attach` and `group_lrs`. For the record to see
    inside the model, it also implements `watch_gradient`, and has `before_backward` called.
    """

    transfer: ClassVar[Transfer]

    @classmethod
    def record(
        cls, model: Any, optimizer: Any, path: str | os.PathLike[str], *, steps: int = 20
    ) -> contextlib.AbstractContextManager[Any]:
        """Write a run's first steps to a folder, for `polyopt diff` to compare with another's.

        It changes no bit of the run, and draws no random number. If recording fails, as when the
        disk fills, it warns and the run goes on. It also warns if it saw no step. A record holds
        samples of your weights, activations and labels, so share it as you would share those.

        Args:
            model: The model that is trained.
            optimizer: An optimizer of any class, or a list of several. In PyTorch, None stands for
                the first that steps the model, as when a trainer builds it.
            path: The folder to write. An earlier record in it is replaced after the first step.
                Give each process of a distributed run its own folder.
            steps: How many steps to record.

        Returns:
            A context manager in which to train.

        Raises:
            CheckpointError: A parameter is sharded, or the folder holds other files.
            ValueError: `steps` is not from 1 to 999,999, or the optimizer is None outside PyTorch.

        Examples:
            The call is the same in each adapter. In PyTorch:

            >>> import os, polyopt_torch, torch
            >>> model = torch.nn.Linear(4, 1)
            >>> optimizer = torch.optim.AdamW(model.parameters())
            >>> with polyopt_torch.record(model, optimizer, "record"):
            ...     model(torch.ones(4)).backward()
            ...     optimizer.step()
            >>> sorted(os.listdir("record"))
            ['step-000000.safetensors', 'step-000001.safetensors']
        """
        return cls(model, optimizer, path, steps)

    def __init__(self, model: Any, optimizer: Any, path: str | os.PathLike[str], steps: int):
        if type(steps) is not int or not 1 <= steps <= _MOST_STEPS:
            raise ValueError(
                f"steps must be a whole number from 1 to {_MOST_STEPS}, not {steps!r}."
            )
        self.model = self.transfer.live_model(model)
        self.optimizers = self.transfer.unwrap_all(optimizer, "optimizer")
        self._folder, self._steps_left = Path(path).absolute(), steps
        self._passes = deque[Pass](maxlen=_MOST_PASSES)
        self._tensors = StepSampler(self.transfer, self.model, self.optimizers, self.group_lrs)
        self._activations = LayerSampler(self.model, self._watch)
        self._record: RunRecord | None = None
        self._stepped = set[int]()
        self._layers = named_layers(self.model) | {MODEL: self.model.module}
        self._hooked = dict[int, str]()
        self._hooks, self._layer_hooks = contextlib.ExitStack(), contextlib.ExitStack()

    @abc.abstractmethod
    def attach(self, hooks: contextlib.ExitStack) -> None:
        """Have `before_forward`, `before_step` and `after_step` called until the stack closes."""

    @abc.abstractmethod
    def group_lrs(self, optimizer: Any) -> list[tuple[Sequence[Any], float | None]]:
        """Return the tensors of each group, and its learning rate if that can be read.

        This must work for an optimizer of any class, even one that cannot be exported.
        """

    def is_eager(self) -> bool:
        """Whether tensors now have values, which they lack while a compiler traces the model."""
        return True

    def is_opaque(self, layer: Any) -> bool:
        """Whether hooks on a layer or inside it would now fail, or change what it computes."""
        return False

    def hook_layers(self, layers: Sequence[Any], hooks: contextlib.ExitStack) -> None:
        """Have `before_layer` and `after_layer` called around layers until the stack closes."""
        before, after = (
            Hook(self.before_layer, self.is_eager),
            Hook(self.after_layer, self.is_eager),
        )
        for layer in layers:
            for handle in self.model.hook(layer, before, after):
                hooks.callback(handle.remove)

    def watch_gradient(self, tensor: Any, hook: Callable[[Any], None]) -> bool:
        """Have `hook` called with a tensor's gradient, and return whether it can get one."""
        return False

    def own_settings(self, layer: Any) -> Settings:
        """Return the settings for which the framework has a convention of its own."""
        return {}

    def __enter__(self) -> Self:
        for each in self.model.weights():
            if each.may_train and not self.model.backend.is_plain(each.tensor):
                raise CheckpointError(
                    f"A record needs whole, dense tensors, and {each.keys[0]!r} is sharded or of "
                    "a special kind. Record the run in one process, or under plain data "
                    "parallelism."
                )
        run_record.prepare(self._folder)
        with contextlib.ExitStack() as hooks:
            self._tensors.take_first_buffers()
            self.attach(hooks)
            hooks.enter_context(self._layer_hooks)
            self._update_layer_hooks()
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, raised: object, *others: object) -> None:
        self._hooks.close()
        if self._steps_left and not (raised or (self._record and self._record.count)):
            warnings.warn(
                "No step was recorded. Either the optimizer took none, or it stepped inside a "
                "compiled graph, where nothing can watch it.",
                stacklevel=2,
            )

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            self._steps_left = 0
            warnings.warn(f"The record ends here, and the run goes on: {error!r}", stacklevel=2)

    def _update_layer_hooks(self) -> None:
        """Hook the layers again if others have become opaque. The model itself is always hooked."""
        opaque = tuple(x and f"{x}." for x, each in self._layers.items() if self.is_opaque(each))
        names = [x for x in self._layers if x == MODEL or not f"{x}.".startswith(opaque)]
        if (hooked := {id(self._layers[name]): name for name in names}) != self._hooked:
            self._layer_hooks.close()
            self._hooked = hooked
            self.hook_layers([self._layers[name] for name in names], self._layer_hooks)

    def before_forward(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """The model is about to be called."""
        with self._ending_on_error():
            self._update_layer_hooks()
            if self._steps_left:
                if not (self._record or self._passes):  # A trainer may have loaded a checkpoint.
                    self._tensors.take_first_buffers()
                self._activations.begin_pass(bool(self.model.module.training))
                named = [
                    each for name, each in keywords.items() if name.startswith(("input", "pixel"))
                ]
                first = next(self.model.tensors_in([arguments, named, keywords]), None)
                x = np.empty(0) if first is None else self.model.backend.borrow(first)
                total = float(x.sum(dtype=np.float64))
                self._passes.append(Pass(bool(self.model.module.training), x.size, total, norm(x)))

    def before_layer(self, layer: Any, inputs: Any) -> None:
        if self._steps_left and id(layer) in self._hooked:
            with self._ending_on_error():
                self._activations.before(self._hooked[id(layer)], layer, inputs)

    def after_layer(self, layer: Any, inputs: Any, output: Any) -> None:
        if self._steps_left and id(layer) in self._hooked:
            with self._ending_on_error():
                self._activations.after(self._hooked[id(layer)], output)

    def _watch(self, tensor: Any, on_gradient: OnGradient) -> bool:
        def hook(gradient: Any) -> None:
            if self._steps_left:
                with self._ending_on_error():
                    on_gradient(gradient)

        return self.watch_gradient(tensor, hook)

    def before_backward(self, loss: Any) -> None:
        """A backward pass is about to start from this loss."""
        if self._steps_left and self.is_eager():
            with self._ending_on_error():
                self._activations.add_loss(loss)

    def before_step(
        self, optimizer: Any, gradient_of: Callable[[Any], Any], scale: float = 1
    ) -> None:
        """An optimizer is about to step. Its gradients are `scale` times too large."""
        if self._steps_left:
            with self._ending_on_error():
                self._record = self._record or self._tensors.begin(self._folder)
                order = None if id(optimizer) in self._stepped else len(self._stepped)
                self._tensors.take_gradients(optimizer, gradient_of, scale, order)

    def after_step(self, optimizer: Any) -> None:
        """An optimizer has stepped. The step is written once all of them have."""
        if self._steps_left and self._tensors.has_gradients:
            self._stepped.add(id(optimizer))
            if len(self._stepped) == len(self.optimizers):
                self._stepped = set()
                with self._ending_on_error():
                    self._finish()

    def _layer_info(self, layer: Any) -> LayerInfo:
        settings = training_settings(self.model, layer) | self.own_settings(layer)
        return LayerInfo(type(layer).__name__, settings)

    def _finish(self) -> None:
        assert self._record
        if (step := self._tensors.take()) is None:
            return
        step.passes, step.model = list(self._passes), self._activations.take()
        if not self._record.count:
            step.model.layers = {name: self._layer_info(x) for name, x in self._layers.items()}
        run_record.append(self._record, step)
        self._steps_left -= 1
        self._passes.clear()


class InterceptingRecorder(Recorder):
    """For a framework without hooks: it wraps the model's call and the `step_methods`."""

    step_methods: Sequence[str]

    def attach(self, hooks: contextlib.ExitStack) -> None:
        if not self.optimizers:
            raise ValueError("Pass the optimizer. Have a trainer create its own first.")
        hooks.enter_context(intercepted([self.model.module], ["__call__"], self._around_forward))
        hooks.enter_context(intercepted(self.optimizers, self.step_methods, self.around_step))

    def _around_forward(
        self, model: Any, call: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        if self.is_eager():
            self.before_forward(arguments, keywords)
        return call(*arguments, **keywords)

    @abc.abstractmethod
    def around_step(
        self, optimizer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        """Make the call, between `before_step` and `after_step`."""
