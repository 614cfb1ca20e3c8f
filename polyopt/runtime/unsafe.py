"""The tricks that reach below Python's documented interfaces, each for a promise that we make.

The lock keeps other threads and signal handlers away from an optimizer while it changes, so that a
step is all or nothing. NumPy's addresses are read from its objects, so that a small step is quick.
"""

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers cost more than a small step.
import ctypes
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

_SIGNALS = sorted(_signal.valid_signals())
_SIGACTION = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_char * 256  # room for any system's struct sigaction


def _set_handler(number: int, handler: Callable[..., Any]) -> None:
    """Change Python's handler alone. The system's may be another's, such as faulthandler's."""
    if number == _signal.SIGINT:  # MindSpore's would end the process in the middle of a step.
        _signal.signal(number, handler)
        return
    action = _Action()
    _SIGACTION(number, None, action)
    _signal.signal(number, handler)
    _SIGACTION(number, action, None)


class _HeldSignals:
    """Stands in for Python's signal handlers, and calls them afterwards.

    A signal mask would not do: any other thread could take the signal, and Python would still run
    its handler in the main one.
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._arrived: dict[int, Any] = {}
        self.holding = False

    def __call__(self, number: int, frame: Any) -> None:
        if self.holding:
            self._arrived[number] = frame
        else:  # It came while the handlers were being exchanged.
            self._handlers[number](number, frame)

    def hold(self) -> None:
        for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True):
            if callable(handler):
                if type(handler) is _HeldSignals and not handler.holding:  # A signal left it here.
                    handler = handler._handlers[number]
                self._handlers[number] = handler
                _set_handler(number, self)
        self.holding = True

    def release(self) -> None:
        try:
            self.holding = False
            for number, handler in self._handlers.items():
                if _signal.getsignal(number) is self:
                    _set_handler(number, handler)
        finally:
            if self._arrived:
                with ExitStack() as calls:  # Each handler runs, even if an earlier one raises.
                    for number, frame in reversed(self._arrived.items()):
                        calls.callback(self._handlers[number], number, frame)


def numpy_addresses(arrays: Sequence[Any]) -> list[int]:
    """Return the address of each NumPy array's data, and 0 for anything else.

    NumPy's C interface fixes the pointer just after the object's header. Asking for `ctypes.data`
    instead would take most of a step on small tensors.
    """
    read, header = ctypes.c_size_t.from_address, object.__basicsize__
    return [read(id(x) + header).value if issubclass(type(x), np.ndarray) else 0 for x in arrays]


class StepLock:
    """A reentrant lock, inside which no signal handler runs. Ctrl-C takes effect on leaving it."""

    def __init__(self) -> None:
        # By process: a forked child lacks the thread that may have held its parent's lock.
        self._locks: dict[int, Any] = defaultdict(threading.RLock)
        self._entries: dict[int, list[tuple[Any, _HeldSignals | None]]] = {}  # by thread

    def __enter__(self) -> None:
        thread, signals = threading.get_ident(), None
        entries = self._entries.setdefault(thread, [])
        if not entries and thread == threading.main_thread().ident:
            signals = _HeldSignals()
            signals.hold()
        lock = self._locks[os.getpid()]
        lock.acquire()
        entries.append((lock, signals))

    def __exit__(self, *exception: object) -> None:
        lock, signals = self._entries[threading.get_ident()].pop()
        lock.release()
        if signals:
            signals.release()
