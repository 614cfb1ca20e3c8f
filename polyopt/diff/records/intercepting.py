"""Record a run in a framework whose optimizers have no hooks."""

import abc
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from polyopt.diff.records.recorder import Recorder


@contextlib.contextmanager
def _intercepted(owner: Any, names: Sequence[str], around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(call, *arguments, **keywords)` take the outermost calls of an object's methods.

    The class is changed meanwhile, since Python looks for `__call__` there, and since a copy or a
    pickle of the object must not take anything along.
    """
    cls, inside = type(owner), threading.local()

    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if self is not owner or getattr(inside, "is_set", False):
                return method(self, *arguments, **keywords)
            inside.is_set = True
            try:
                return around(functools.partial(method, self), *arguments, **keywords)
            finally:
                inside.is_set = False

        return call

    with contextlib.ExitStack() as stack:
        for name in names:
            own, replacement = vars(cls).get(name), wrapped(getattr(cls, name))
            setattr(cls, name, replacement)
            stack.callback(*(setattr, cls, name, own) if own else (delattr, cls, name))
        yield


class InterceptingRecorder(Recorder):
    """It stands in front of the model's call, and of the optimizer's `step_methods`."""

    step_methods: Sequence[str]

    def attach(self, hooks: contextlib.ExitStack) -> None:
        if not self.optimizers:
            raise ValueError("Pass the optimizer. Have a trainer create its own first.")
        hooks.enter_context(_intercepted(self.model, ["__call__"], self.around_pass))
        for each in self.optimizers:
            step = functools.partial(self.around_step, each)
            hooks.enter_context(_intercepted(each, self.step_methods, step))

    def around_pass(self, call: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        self.passing(arguments, keywords)
        return call(*arguments, **keywords)

    @abc.abstractmethod
    def around_step(
        self, optimizer: Any, call: Callable[..., Any], /, *given: Any, **more: Any
    ) -> Any:
        """Make the call, between `before` and `after`."""
