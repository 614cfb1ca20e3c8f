"""The tricks that reach below Python's documented interfaces, each for a promise that we make.

The lock keeps other threads and signal handlers away from an optimizer while it changes, so that a
step is all or nothing. Tensors are described by C functions, and NumPy's addresses are read from
its objects, so that a small step is quick.
"""

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers cost more than a small step.
import ctypes
import functools
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

_SIGNALS = sorted(_signal.valid_signals())
_SIGACTION = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *arguments: 0
_Action = ctypes.c_char * 256  # room for any system's struct sigaction

_TABLE_NAME, _DESCRIBE_WORD = b"dlpack_exchange_api", 5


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
        for number in itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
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


class ExchangeTable(NamedTuple):
    """How compiled code reads a framework's tensors."""

    describe: int  # the address of DLPack's `dltensor_from_py_object_no_sync`
    test: Callable[[Any], bool] | None = None  # Only a tensor that passes it may be described.
    # For what DLPack leaves out: a word of a tensor's object that points to a structure, and a
    # word of that structure which must not change.
    tag: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, tensor_class: type) -> "ExchangeTable | None":
        """Return None unless a class publishes version 1 of DLPack's C exchange table."""
        capsule = getattr(tensor_class, "__dlpack_c_exchange_api__", None)
        if type(capsule).__name__ != "PyCapsule":  # Early drafts had an integer.
            return None
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _TABLE_NAME)
        if ctypes.c_uint32.from_address(table).value != 1:
            return None
        describe = read_word(table, _DESCRIBE_WORD)
        return cls(describe) if describe else None


def read_word(address: int, index: int) -> int:
    """Return one of the 8-byte words that begin at an address."""
    return ctypes.c_uint64.from_address(address + 8 * index).value


@functools.cache
def python_interface() -> tuple[int, ...]:
    """Return what compiled code needs of Python, in the order of `compiler.llvm.reader.Field`."""
    names = "PyList_GetItem", "PyObject_CallFunctionObjArgs", "Py_DecRef", "PyErr_Clear"
    functions = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names]
    return *functions, id(None), id(True), object.__basicsize__ // 8 - 1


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
