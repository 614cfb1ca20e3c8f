"""One way to build and step any framework's optimizers, native or ours, from NumPy arrays."""

import abc
import importlib.util
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.adapter.live import LiveOptimizer
from polyopt.adapter.transfer import Transfer
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError, listing
from polyopt.frameworks.constructor import Constructor
from polyopt.model.arrays import NumpyArray
from polyopt.rule import Array, Rule
from polyopt.runtime.arrays import ArrayBackend
from polyopt.runtime.backend import Backend

_ENTRY_POINTS = "polyopt.drivers"


class NoKernelError(RuntimeError):
    """A native class cannot run on this device."""


class Driver(abc.ABC):
    """Builds and steps optimizers for `verify`, `compare`, `check_rule` and the conformance suite.

    An adapter registers a subclass in the entry-point group `polyopt.drivers`.

    Args:
        device: Where the parameters are made, in the framework's own spelling.
    """

    backend: Backend
    transfer: Transfer

    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    @abc.abstractmethod
    def parameter(self, name: str, array: NumpyArray) -> Array:
        """Return a trainable copy of an array."""

    @abc.abstractmethod
    def load(self, optimizer: Any, tree: Mapping[Any, Any]) -> None:
        """Give the optimizer a state dict of NumPy arrays, through the framework's own loader."""

    @abc.abstractmethod
    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        """Take one step. Raise `NoKernelError` if the framework lacks the kernel."""

    @abc.abstractmethod
    def lr_scaler(self, optimizer: Any) -> Callable[[float], None]:
        """Return a function that sets every learning rate to a multiple of what it is now."""

    @abc.abstractmethod
    def reload(self, optimizer: Any, fresh: Any, folder: Path) -> None:
        """Save one optimizer in the framework's own file, and load that into another."""

    def gradients(self, loss: Callable[[], Array], params: Sequence[Array]) -> list[Array | None]:
        """Compute a loss, and return its dense gradients. One that it lacks may be None."""
        raise NotImplementedError(f"{type(self).__name__} has no backward pass")

    def live_optimizer(self, optimizer: Any) -> LiveOptimizer:
        """Return the adapter's view of an optimizer, or raise `CheckpointError` if it has none."""
        return self.transfer.live_optimizer(optimizer)

    def choose_accelerator(self) -> None:  # noqa: B027
        """Make parameters on the accelerator that the framework would choose, if there is one."""

    def device_name(self) -> str:
        """Return the maker's name for the device, as far as the framework knows it."""
        return self.device

    def repeated_step(
        self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]
    ) -> Callable[[], object]:
        """Return what steps with these gradients, without copying them to the device each time."""
        self.step(optimizer, params, grads)
        step: Callable[[], object] = optimizer.step
        return step

    def in_graph(self, optimizer: Any) -> Any:
        """Return what `step` takes in place of the optimizer to step in a graph, or None."""
        return None

    def own(self, params: Sequence[Array], rule: Rule, **options: Any) -> Any:
        """Return the adapter's `Optimizer` for tensors that are stored as the rule sees them."""
        cls = pkgutil.resolve_name(f"{type(self).__module__.partition('.')[0]}.Optimizer")
        return self.construct(cls, [{"params": list(params)}], {"rule": rule, **options})

    def states(self, optimizer: Any, params: Sequence[Array]) -> list[dict[str, NumpyArray]]:
        """Return a copy of each parameter's state, under the rule's own names."""
        model = [
            Weight.live("", each, self.backend.spec(each), "parameter", "unknown")
            for each in params
        ]
        groups = self.live_optimizer(optimizer).read_state(model).groups
        found = {id(x.param.tensor): x for group in groups for x in group.parameters if x.step}
        return [
            {key: np.array(x) for key, x in (state.arrays | state.scalars).items()} if state else {}
            for state in (found.get(id(param)) for param in params)
        ]

    def construct(
        self, cls: Any, groups: list[dict[str, Any]], arguments: Mapping[str, Any]
    ) -> Any:
        """Call an optimizer class with its groups and its other arguments."""
        return cls(groups, **arguments)

    def build(self, constructor: Constructor, params: Mapping[str, Array]) -> Any:
        """Build the optimizer that a constructor describes, given the parameters by name."""
        groups = [
            each | {"params": [params[key] for key in each["params"]]}
            for each in constructor.groups
        ]
        return self.construct(
            pkgutil.resolve_name(constructor.constructor), groups, constructor.arguments
        )


class ArrayDriver(Driver):
    """NumPy, which has no optimizer but ours and no files of its own."""

    backend = ArrayBackend(np.empty(0))

    def parameter(self, name: str, array: NumpyArray) -> Array:
        return np.array(array)

    def load(self, optimizer: Any, tree: Mapping[Any, Any]) -> None:
        raise TypeError("polyopt.Optimizer has no state dict.")

    def reload(self, optimizer: Any, fresh: Any, folder: Path) -> None:
        self.load(fresh, {})

    def live_optimizer(self, optimizer: Any) -> LiveOptimizer:
        raise CheckpointError("polyopt.Optimizer has no model to export.")

    def step(self, optimizer: Any, params: Sequence[Array], grads: Sequence[NumpyArray]) -> None:
        optimizer.step(grads)

    def lr_scaler(self, optimizer: Any) -> Callable[[float], None]:
        lrs = [group.rule.lr for group in optimizer.groups]

        def scale(factor: float) -> None:
            for number, lr in enumerate(lrs):
                optimizer.set(group=number, lr=lr * factor)

        return scale

    def states(self, optimizer: Any, params: Sequence[Array]) -> list[dict[str, NumpyArray]]:
        return [{key: np.array(x) for key, x in state.items()} for state in optimizer.state]


def driver_names() -> list[str]:
    """Name the frameworks that have a driver, and are installed."""
    found = entry_points(group=_ENTRY_POINTS)
    return [each.name for each in found if importlib.util.find_spec(each.name)]


def driver_for(framework: str, device: str = "cpu") -> Driver:
    """Return the driver of an installed framework, or of "numpy"."""
    if framework == "numpy":
        return ArrayDriver()
    if framework not in driver_names():
        raise ModuleNotFoundError(
            f"{framework!r} is not installed here; {listing(driver_names())} can run. Install it, "
            f"as with pip install 'polyopt[{framework}]'."
        )
    driver: Driver = entry_points(group=_ENTRY_POINTS)[framework].load()(device)
    return driver
