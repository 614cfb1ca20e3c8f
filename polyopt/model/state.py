"""One parameter and its optimizer state: in a live optimizer, a state dict or a checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, Generic, TypeAlias

from typing_extensions import Self, TypeVar

from polyopt.model.arrays import Shape, Spec
from polyopt.model.partition import Grid, Partition, Sharding
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.rule import Array

# Parameters that step together share one such dictionary, so it is replaced and never edited.
Scalars: TypeAlias = dict[str, float]

COUNT = ""  # the key of the step count among a parameter's counters

P = TypeVar("P", default=Any)


@dataclass(eq=False, slots=True)
class ParamState(Generic[P]):
    """A parameter's entry in `optimizer.state`, under the rule's own names.

    The arrays are a framework's tensors in a live optimizer, and NumPy arrays elsewhere, where
    `np.asarray` upcasts int8 state. State of the parameter's shape is stored the way the parameter
    is, transposed or not. Other state is stored as the rule sees it, give or take axes of length 1.
    """

    # The live tensor, or in a state dict its `Weight`. A checkpoint keeps its weights apart.
    param: P = None  # type: ignore[assignment]
    name: str = ""  # for messages
    transposed: bool = False  # The matrix is stored as (in, out), and the rule would notice.
    label: Any = None  # its key in a state dict

    started: bool = False  # Until then, any arrays hold nothing of value.
    step: int = 0
    arrays: dict[str, Array] = field(default_factory=dict)
    scalars: Scalars = field(default_factory=dict)
    master: Array = None  # the float32 weights behind a half-precision parameter
    # 0-d tensors on the device. Where there are any, `step` and `scalars` may be out of date.
    counters: dict[str, Array] = field(default_factory=dict)

    precision: Precision = FULL_PRECISION
    stream: int = 0  # where its random bits begin, or 0 if it has drawn none
    native_dtype: str | None = None  # of a state dict's arrays, if the rule computes in another

    # For a parameter that is divided among processes. Its tensors are then this process's pieces.
    partition: Partition | None = None
    # Those of state arrays that an adapter has placed. The runtime places the others.
    state_partitions: Mapping[str, Partition] = field(default_factory=dict)
    peers: Grid = ()  # the processes over which its share of a sum over the model is added
    sharding: Sharding | None = None  # set by the runtime, if kernels add up its reductions
    is_part: bool = False  # It holds some rows of a parameter, whose size decided the types.

    @classmethod
    def saved(
        cls,
        step: int,
        arrays: Mapping[str, Array] = {},
        scalars: Mapping[str, float] = {},
        master: Array = None,
        stream: int | None = None,
    ) -> "ParamState[Any]":
        """Return state that was read from somewhere, and is not yet tied to a parameter."""
        return cls(
            started=True,
            step=step,
            arrays=dict(arrays),
            scalars=dict(scalars),
            master=master,
            stream=stream or 0,
        )

    def take(self, other: "ParamState[Any] | None") -> None:
        """Take over the very arrays and the numbers of other state. None leaves no state."""
        other = other or ParamState()
        self.started, self.step, self.scalars = other.started, other.step, other.scalars
        self.arrays, self.master, self.counters = other.arrays, other.master, other.counters
        self.stream = other.stream

    def pop(self) -> "ParamState[Any] | None":
        """Remove the state, and return it if there was any."""
        state = self.copy() if self.started else None
        self.take(None)
        return state

    def reset(self) -> None:
        """Drop the state. The parameter keeps its random bits."""
        self.take(self.blank())

    def blank(self) -> Self:
        """Return an entry for the same parameter, without state."""
        return type(self)(
            self.param,
            self.name,
            self.transposed,
            self.label,
            precision=self.precision,
            stream=self.stream,
        )

    def copy(self) -> Self:
        """Return an entry with the same tensors, which can be changed in this one's place."""
        copy = type(self)(*_values(self))
        copy.arrays = dict(self.arrays)
        return copy

    def seen(self, stored: Spec) -> Spec:
        """Turn the parameter's stored shape into the one that the rule sees, or back."""
        return Spec(stored.shape[::-1], stored.dtype) if self.transposed else stored

    def laid_out(self, shape: Shape, change: Callable[[Any], Any]) -> "ParamState[Any]":
        """Return the state alone, with all that has its weight's `shape` changed as that is."""
        arrays = {key: change(x) if x.shape == shape else x for key, x in self.arrays.items()}
        master = None if self.master is None else change(self.master)
        return ParamState.saved(self.step, arrays, self.scalars, master, self.stream)


_values = attrgetter(*(each.name for each in fields(ParamState)))  # `replace` is slow.
