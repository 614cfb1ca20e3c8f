"""Sample what passes through a model's layers while it trains, forwards and backwards."""

import re
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from polyopt.adapter.cross_entropy import Rows, fit_cross_entropy, fitted_rows
from polyopt.adapter.live import LiveModel
from polyopt.checkpoint.layer_samples import (
    Activation,
    CrossEntropy,
    Kink,
    LayerCall,
    LayerSamples,
    spread,
)
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray

SAMPLED_STEPS = 3  # Later steps keep only their losses and kinks.
_MOST_CALLS = 8  # Only so many calls of one layer are kept.
_MOST_KINKS = 20_000
_MOST_FITS = 4  # The logits are among the first tensors that get a gradient.
# These kinks leave no zeros in a gradient, so the layer's input must show them.
_KINKS: dict[str, Callable[[NumpyArray], NumpyArray]] = {
    "leakyrelu|prelu|selu": lambda x: x > 0,
    "h(ard)?swish": lambda x: np.abs(x) < 3,
}
OnGradient = Callable[[Any], None]


@dataclass(eq=False)
class _Pass:
    """The calls that one backward pass goes through."""

    calls: list[LayerCall] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    expects_gradients: bool = False
    has_gradients: bool = False
    fits: int = 0
    cross_entropy: CrossEntropy | None = None


class LayerSampler:
    """Collects a step's `LayerSamples`. A recorder calls `before` and `after` around each layer.

    Args:
        model: The model that is trained.
        watch: Has a function called with a tensor's gradient. It returns whether one may come.
    """

    def __init__(self, model: LiveModel, watch: Callable[[Any, OnGradient], bool]) -> None:
        self._model, self._watch = model, watch
        self._parameters = {id(each.tensor) for each in model.weights()}
        self._steps, self._training = 0, True
        self._samples, self._pass, self._finished = LayerSamples(), _Pass(), _Pass()
        self._given: dict[str, Activation | None] = {}

    def _first(self, tree: Any) -> Any:
        """Return the first floating-point tensor, passing over scalars such as a loss."""
        for tensor in self._model.tensors_in(tree):
            shape, dtype = self._model.backend.spec(tensor)
            if dtype in FLOAT_SIZES and 0 not in shape and shape not in ((), (1,)):
                return tensor
        return None

    def _is_sampled(self, name: str) -> bool:
        return self._steps < SAMPLED_STEPS and self._pass.counts[name] < _MOST_CALLS

    def begin_pass(self, training: bool) -> None:
        """The model is about to be called. Forget an evaluation, which gets no gradients."""
        last = self._pass
        if last.has_gradients or not last.expects_gradients or training != self._training:
            self._pass = _Pass()
        self._training = training

    def before(self, name: str, layer: Any, inputs: Any) -> None:
        """The input is sampled now, since the layer may overwrite it."""
        if self._pass.has_gradients or (tensor := self._first(inputs)) is None:
            return  # A call during the backward pass only computes an activation again.
        if self._is_sampled(name):
            self._given[name] = Activation.of(self._model.backend.borrow(tensor))
        for kinds, is_active in _KINKS.items():
            if re.fullmatch(kinds, type(layer).__name__.lower()):
                self._add_kink(name, is_active(self._model.backend.borrow(tensor)))

    def after(self, name: str, output: Any) -> None:
        given, current = self._given.pop(name, None), self._pass
        if current.has_gradients or (tensor := self._first(output)) is None:
            return
        call, rows = None, Rows()

        def on_gradient(gradient: Any) -> None:
            if self._model.is_tensor(gradient) and current in (self._pass, self._finished):
                self._take_gradient(current, name, self._model.backend.borrow(gradient), call, rows)

        watched = id(tensor) not in self._parameters and self._watch(tensor, on_gradient)
        current.expects_gradients |= watched
        # A trainer may evaluate by calling the layers, and never the model itself.
        if self._is_sampled(name) and (watched or self._model.module.training):
            array = self._model.backend.borrow(tensor)
            call = LayerCall(name, given, Activation.of(array))
            rows = fitted_rows(array) if watched and array.ndim > 1 else rows
            current.calls.append(call)
            current.counts[name] += 1

    def _take_gradient(
        self,
        current: _Pass,
        name: str,
        gradient: NumpyArray,
        call: LayerCall | None,
        rows: Rows,
    ) -> None:
        current.has_gradients, self._finished = True, current
        if call and gradient.shape == call.output.shape:
            call.gradient = Activation.of(gradient)
            if rows and not current.cross_entropy and current.fits < _MOST_FITS:
                current.fits += 1
                current.cross_entropy = fit_cross_entropy(rows, gradient)
        # ReLU, clamping and max pooling give a gradient of exactly zero on one side of their kink.
        if (gradient[spread(gradient.shape)] == 0).mean() > 0.01:
            active = (gradient != 0).ravel()
            # A mask leaves zeros too, but in long runs.
            if 20 * np.count_nonzero(active[1:] != active[:-1]) > np.count_nonzero(active):
                self._add_kink(name, active)

    def _add_kink(self, name: str, active: NumpyArray) -> None:
        if len(self._samples.kinks) < _MOST_KINKS:
            checksum = zlib.crc32(np.packbits(active).tobytes())
            kink = Kink(name, active.size, int(np.count_nonzero(active)), checksum)
            self._samples.kinks.append(kink)

    def add_loss(self, loss: Any) -> None:
        """A backward pass starts from this tensor, or from the first of these."""
        tensor = next(self._model.tensors_in(loss), None)
        if tensor is not None and self._model.backend.spec(tensor).shape in ((), (1,)):
            self._samples.losses.append(float(self._model.backend.borrow(tensor).reshape(())))

    def take(self) -> LayerSamples:
        """Return the samples of the step that has ended, and begin the next."""
        samples, finished = self._samples, self._finished
        samples.calls, samples.cross_entropy = finished.calls, finished.cross_entropy
        self._samples, self._pass, self._finished = LayerSamples(), _Pass(), _Pass()
        self._steps += 1
        return samples
