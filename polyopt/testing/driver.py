"""One way to build and step any framework's optimizers, native or ours, from NumPy arrays."""

import abc
import importlib.util
import pkgutil
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from polyopt.backend import Backend
from polyopt.dtypes import NumpyArray
from polyopt.errors import listing
from polyopt.migration.recipe import Recipe
from polyopt.rule import Array

_ENTRY_POINTS = "polyopt.drivers"


class NoKernelError(RuntimeError):
    """A native class cannot run on this device."""


class Driver(abc.ABC):
    """An adapter registers a subclass in the entry-point group `polyopt.drivers`."""

    backend: Backend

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

    def construct(
        self, cls: Any, groups: list[dict[str, Any]], arguments: Mapping[str, Any]
    ) -> Any:
        return cls(groups, **arguments)

    def build(self, recipe: Recipe, params: Mapping[str, Array]) -> Any:
        groups = [
            each | {"params": [params[key] for key in each["params"]]} for each in recipe.groups
        ]
        return self.construct(pkgutil.resolve_name(recipe.constructor), groups, recipe.arguments)


def driver_names() -> list[str]:
    """Name the frameworks that have a driver, and are installed."""
    found = entry_points(group=_ENTRY_POINTS)
    return [each.name for each in found if importlib.util.find_spec(each.name)]


def driver_for(framework: str, device: str = "cpu") -> Driver:
    if framework not in driver_names():
        raise ModuleNotFoundError(
            f"{framework!r} is not installed here; {listing(driver_names())} can run. Install it, "
            f"as with pip install 'polyopt[{framework}]'."
        )
    driver: Driver = entry_points(group=_ENTRY_POINTS)[framework].load()(device)
    return driver
