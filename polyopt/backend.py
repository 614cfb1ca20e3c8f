"""The public path of the class that a framework's adapter implements."""

from polyopt.runtime.backend import Backend, View

__all__ = ["Backend", "View"]
