"""Watch calls without leaving anything in a copy or a pickle of the object that is called."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any


class Hook:
    """A layer's hook, which is silent in a compiled graph. Its copies and pickles do nothing."""

    def __init__(
        self, call: Callable[..., None] | None = None, is_eager: Callable[[], bool] = bool
    ) -> None:
        self._call, self._is_eager = call, is_eager

    def __call__(self, *arguments: Any) -> None:
        if self._is_eager() and self._call:
            self._call(*arguments)

    def __reduce__(self) -> Any:
        return Hook, ()


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Give a class or a module another attribute for a while."""
    own = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own)
        else:
            delattr(owner, name)


@contextlib.contextmanager
def intercepted(
    owners: Iterable[Any], names: Sequence[str], around: Callable[..., Any]
) -> Iterator[None]:
    """Have `around(owner, call, *arguments, **keywords)` take the outermost calls of methods.

    The classes are changed meanwhile, since Python looks for `__call__` there.
    """
    watched, inside = {id(each): each for each in owners}, threading.local()

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if id(self) not in watched or getattr(inside, str(id(self)), False):
                return method(self, *arguments, **keywords)
            setattr(inside, str(id(self)), True)
            try:
                return around(self, functools.partial(method, self), *arguments, **keywords)
            finally:
                setattr(inside, str(id(self)), False)

        return call

    with contextlib.ExitStack() as stack:
        for cls in dict.fromkeys(map(type, watched.values())):
            for name in names:
                stack.enter_context(replaced(cls, name, wrapped(getattr(cls, name))))
        yield
