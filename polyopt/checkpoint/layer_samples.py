"""What a record keeps of a step's passes: the loss, and each layer's settings and activations.

Steps 1 to 3 keep up to 8 calls of each layer, and a cross-entropy with up to 4,096 labels. The
tensor `activations` has the samples of all calls in order, in float32.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET, Struct, field, structs

from polyopt.checkpoint.file import take_array
from polyopt.checkpoint.samples import MOST_ELEMENTS, norm
from polyopt.formats.schema import Count, FieldError, NonNegative, PositiveCount
from polyopt.model.arrays import NumpyArray, Shape, last_digit

MODEL = ""  # the name of the model itself among its layers
_TENSOR = "activations"
_LARGEST = 2**48
Settings = dict[str, bool | int | float | str | None]


@functools.lru_cache(maxsize=1024)
def spread(shape: Shape, most: int = MOST_ELEMENTS) -> tuple[NumpyArray, ...]:
    """Return the indices of elements that lie all over a tensor, however it is reshaped.

    A weight's grid would see only even channels, and few of a sequence's positions.
    """
    size = math.prod(shape)
    stride = 1 if size <= most else int(size * 0.6180339887)
    while math.gcd(stride, size) != 1:
        stride += 1
    return np.unravel_index(np.arange(min(size, most)) * stride % size, shape or (1,))


class Activation(Struct):
    """A sample of a tensor in a pass. `eps` is the machine epsilon of the tensor's dtype."""

    shape: tuple[PositiveCount, ...]
    norm: float
    eps: NonNegative
    values: Any = UNSET

    @classmethod
    def of(cls, array: NumpyArray) -> "Activation":
        values = np.atleast_1d(array)[spread(array.shape)].astype(np.float32)
        return cls(array.shape, norm(array), last_digit(array), values)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class LayerCall(Struct):
    """One call of a layer: its first input, its first output, and that output's gradient."""

    layer: str
    given: Activation | None
    output: Activation
    gradient: Activation | None = None


class LayerInfo(Struct):
    """A layer's class name, and those of these settings that it has.

    - `momentum`: the weight of the new batch, as in torch.
    - `padding_idx`: the row that gets no gradient. MindSpore's `nn.Embedding` has none, whatever
      its argument.
    - `dropout`: the probability of a zero, or 0 in evaluation mode.
    - `batch_statistics`: whether a BatchNorm uses the batch's statistics.
    - `epsilon`, `activation`, `rotary_base`: a norm's epsilon, a GELU's variant, and the base to
      three digits.
    """

    kind: str
    settings: Settings


class Kink(NamedTuple):
    """Which of a layer's units lie on each side of a kink such as ReLU's, as a checksum."""

    layer: str
    size: Count
    active: Count
    checksum: Count


class CrossEntropy(Struct):
    """The cross-entropy that gives the logits' gradient. An ignored row has the label -1."""

    weight: float  # of each row: 1 in a sum, and 1/rows in a mean
    label_smoothing: float
    labels: list[int]
    rounding: float  # the relative error that this gradient may have


class LayerSamples(Struct):
    """All of one step. Only the first has `layers`, and only the first few have `calls`."""

    losses: list[float] = field(default_factory=list)  # one for each backward pass
    kinks: list[Kink] = field(default_factory=list)
    layers: dict[str, LayerInfo] = field(default_factory=dict)
    calls: list[LayerCall] = field(default_factory=list)  # of the last pass, as they ended
    cross_entropy: CrossEntropy | None = None

    def activations(self) -> Iterator[Activation]:
        for call in self.calls:
            yield from filter(None, (call.given, call.output, call.gradient))


def stored(samples: LayerSamples, arrays: dict[str, NumpyArray]) -> LayerSamples:
    """Return the samples without their values, which are added to `arrays` as one tensor."""

    def bare(each: Activation | None) -> Any:
        return each and structs.replace(each, values=UNSET)

    if samples.calls:
        arrays[_TENSOR] = np.concatenate([each.values for each in samples.activations()])
    calls = [LayerCall(x.layer, *map(bare, (x.given, x.output, x.gradient))) for x in samples.calls]
    return structs.replace(samples, calls=calls)


def fill(samples: LayerSamples, arrays: dict[str, NumpyArray]) -> None:
    """Undo `stored`, and take that tensor out of `arrays`."""
    if not samples.calls:
        return
    values, activations = take_array(arrays, _TENSOR), list(samples.activations())
    ends = np.cumsum([min(each.size, MOST_ELEMENTS) for each in activations])
    absurd = any(each.size > _LARGEST or len(each.shape) > 32 for each in activations)
    if absurd or values.shape != (ends[-1],) or values.dtype != np.float32:
        raise FieldError("its activations do not fit their shapes")
    for each, own in zip(activations, np.split(values, ends[:-1]), strict=True):
        each.values = own.astype(np.float64)
