"""Reach a framework's private names, and the objects that it hides, and check its version."""

import functools
import gc
import importlib
import inspect
import re
import traceback
from collections.abc import Container
from types import ModuleType
from typing import Any


def private_name(module: str, path: str) -> Any:
    """Import `module`, and return what the dotted `path` names in it."""
    framework = importlib.import_module(module.partition(".")[0])
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        name = framework.__name__
        raise ImportError(
            f"polyopt needs {module}.{path}, which {name} {framework.__version__} does not have. "
            f"Upgrade polyopt, or install a version of {name} that its README lists."
        ) from error


def private_attribute(framework: ModuleType, owner: object, name: str) -> Any:
    """Return an attribute of one of a framework's objects."""
    if not hasattr(owner, name):
        raise AttributeError(
            f"polyopt needs the attribute {name} of {type(owner).__name__}, which "
            f"{framework.__name__} {framework.__version__} does not give it. Upgrade polyopt, or "
            f"install a version of {framework.__name__} that its README lists."
        )
    return getattr(owner, name)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def require_version(framework: ModuleType, oldest: str) -> None:
    """Raise if a framework is older than `oldest`. A build from source may call itself 0.0.0."""
    found = str(framework.__version__)
    if (0, 0) < _release(found) < _release(oldest):
        raise ImportError(
            f"polyopt needs {framework.__name__} {oldest} or later, but {found} is installed. "
            "Install a newer build for your device."
        )


def calling_objects(modules: Container[str]) -> list[tuple[str, Any]]:
    """Return the objects whose methods in these modules are running, each with that module."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    named = ((frame.f_globals.get("__name__", ""), frame) for frame in frames)
    return [(name, frame.f_locals.get("self")) for name, frame in named if name in modules]


def instances_of(cls: type | None) -> list[Any]:
    """Return all objects of a class, or none for None. Each refers to its class. This is slow."""
    if cls is None:
        return []
    classes = [cls]
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if type(each) in classes]
