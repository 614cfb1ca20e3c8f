"""Reads a pickle without importing or calling anything.

Where Python's unpickler would import or call, this one notes a `Global` or a `Call`; `trees` then
gives a meaning to the few on its allow-list. Bytes stay in the file, as views. Python's own
unpickler with a `find_class` would copy every tensor, and can be made to hash for ever.
"""

import pickle
import re
import struct
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from polyopt.formats.refusals import (
    MAX_CLASSES,
    MAX_INSTRUCTIONS,
    RESAVE,
    RefusalError,
    check_limit,
    damaged,
    quoted,
)

# Nothing is ever run, listed or not. The list tells the user that a file should not be trusted.
_DANGEROUS = re.compile(
    r"(os|posix|nt)\.(?!(stat_result|terminal_size|PathLike)$).*"
    r"|(sys|subprocess|_posixsubprocess|commands|shutil|socket|_socket|pty|runpy|importlib|imp"
    r"|pkgutil|pydoc|code|codeop|pdb|bdb|timeit|cProfile|profile|trace|ctypes|_ctypes|marshal"
    r"|pickle|_pickle|cPickle|shelve|webbrowser|urllib\.request|http\.client|requests|pip"
    r"|cloudpickle|torch\.hub|numpy\.testing)\..*"
    r"|builtins\.(eval|exec|execfile|compile|open|file|__import__|breakpoint|input|apply"
    r"|globals|locals|vars|setattr|delattr)(\..*)?"
    r"|_?io\.(open|FileIO)|types\.(CodeType|FunctionType)|dill\._dill\._(create_code|eval_repr)"
    r"|_?operator\.methodcaller|numpy\.load|torch\.(serialization\.)?load"
    r"|torch\.storage\._load_from_bytes|pathlib\..*\.(write_text|write_bytes|touch|unlink)"
    r"|.*\.(__globals__|__builtins__|__subclasses__)(\..*)?",
    re.DOTALL,
)
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_LONG_TEXT = 4096
_MAX_KEY_PARTS = 64
_NEVER_MADE = "its pickle uses a value that it never made"


@dataclass(frozen=True)
class Global:
    """A class or function, by its dotted name."""

    name: str


@dataclass(eq=False, repr=False)
class Call:
    """The result of a call that was not made, and what the pickle then put into it."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] | None = None
    elements: list[Any] | None = None


@dataclass(eq=False, repr=False)
class Persistent:
    """A reference to data outside the pickle."""

    key: Any


@dataclass(eq=False, repr=False)
class LongText:
    """UTF-8 left in the file: protocol 2 stores the bytes of an array as text."""

    data: memoryview


@dataclass
class Program:
    """What a pickle would do."""

    root: Any = None
    end: int = 0
    names: set[str] = field(default_factory=set)
    calls: list[Call] = field(default_factory=list)
    references: list[Persistent] = field(default_factory=list)


def code_bearing(name: str) -> RefusalError:
    return RefusalError(
        f"carries code: loading it would use {quoted(name)}",
        "Nothing was run. Only if you trust it, load it where it was made and save its state again",
    )


def is_key(key: Any) -> bool:
    """Whether it has a hash. Raise if that would take long, overflow the stack or collide."""
    if type(key) is str:
        return True
    parts = [key]
    for part in parts:
        if isinstance(part, tuple):
            check_limit(len(parts) + len(part), _MAX_KEY_PARTS, "parts in a dictionary key")
            parts.extend(part)
        elif isinstance(part, int):
            check_limit(part.bit_length(), 64, "bits in a dictionary key")
        elif isinstance(part, memoryview):
            check_limit(len(part), _LONG_TEXT, "bytes in a dictionary key")
    return all(isinstance(part, Hashable) for part in parts)


class _Machine:
    def __init__(self, data: memoryview, start: int, spared: frozenset[str]) -> None:
        self.data = data
        self.position = start
        self.spared = spared
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.program = Program()

    def run(self) -> Program:
        data, size, stop = self.data, len(self.data), pickle.STOP[0]
        for _ in range(MAX_INSTRUCTIONS):
            if self.position >= size:
                raise damaged("its pickle ends early")
            code = data[self.position]
            self.position += 1
            if code == stop:
                if len(self.stack) != 1 or self.marked:
                    raise damaged("its pickle stops halfway")
                self.program.root, self.program.end = self.stack[0], self.position
                return self.program
            if code not in _INSTRUCTIONS:
                raise damaged(f"byte {self.position - 1:,} of its pickle is no instruction")
            layout, action = _INSTRUCTIONS[code]
            if layout is None:
                action(self)
            elif self.position + layout.size > size:
                raise damaged("its pickle ends early")
            else:
                (argument,) = layout.unpack_from(data, self.position)
                self.position += layout.size
                action(self, argument)
        raise RefusalError(f"is past the limit of {MAX_INSTRUCTIONS:,} pickle instructions", RESAVE)

    def take(self, length: int) -> memoryview:
        start, self.position = self.position, self.position + length
        if self.position > len(self.data):
            raise damaged(f"it declares {length:,} bytes where {len(self.data) - start:,} remain")
        return self.data[start : self.position]

    def line(self) -> str:
        ahead = bytes(self.data[self.position : self.position + _LONG_TEXT])
        if b"\n" not in ahead:
            raise damaged("a name in its pickle has no end")
        return str(self.take(ahead.index(b"\n") + 1)[:-1], "utf-8")

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def text(self, length: int) -> None:
        data = self.take(length)
        long = length > _LONG_TEXT
        self.stack.append(LongText(data) if long else str(data, "utf-8", "surrogatepass"))

    def integer(self, length: int) -> None:
        check_limit(length, 1024, "bytes in an integer")
        self.push(int.from_bytes(self.take(length), "little", signed=True))

    def mark(self) -> None:
        self.marked.append(self.stack)
        self.stack = []

    def since_mark(self) -> list[Any]:
        if not self.marked:
            raise damaged("its pickle ends a container that it never began")
        values, self.stack = self.stack, self.marked.pop()
        return values

    def last(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise damaged(_NEVER_MADE)
        values = self.stack[-count:]
        del self.stack[-count:]
        return values

    def top(self) -> Any:
        if not self.stack:
            raise damaged(_NEVER_MADE)
        return self.stack[-1]

    def remember(self, index: int) -> None:
        self.memo[index] = self.top()

    def recall(self, index: int) -> None:
        if index not in self.memo:
            raise damaged(_NEVER_MADE)
        self.stack.append(self.memo[index])

    def extend(self, values: list[Any]) -> None:
        target = self.top()
        if isinstance(target, Call):
            target.elements = target.elements or []
            target = target.elements
        if not isinstance(target, list):
            raise damaged("its pickle appends to something that is no list")
        target.extend(values)

    def update(self, values: list[Any]) -> None:
        target, keys = self.top(), values[::2]
        if isinstance(target, Call):
            target.items = target.items or {}
            target = target.items
        if not isinstance(target, dict) or len(values) % 2 or not all(map(is_key, keys)):
            raise damaged("its pickle sets an item that cannot be set")
        target.update(zip(keys, values[1::2], strict=True))

    def named(self, module: Any, name: Any) -> None:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise damaged("a class in its pickle has no name")
        self.push(self.admitted(f"{_PYTHON_2_MODULES.get(module, module)}.{name}"))

    def admitted(self, name: str) -> Global:
        if name not in self.program.names:
            check_limit(len(name), _LONG_TEXT, "characters in a class name")
            if name not in self.spared and _DANGEROUS.fullmatch(name):
                raise code_bearing(name)
            self.program.names.add(name)
            check_limit(len(self.program.names), MAX_CLASSES, "classes and functions")
        return Global(name)

    def call(self, callee: Any, args: Any) -> None:
        if not isinstance(callee, Global | Call) or type(args) is not tuple:
            raise damaged("its pickle calls something that is no function")
        match callee, args:
            case Global("builtins.getattr"), (Global(owner), str(attribute)):
                # Protocol 2 spells nested classes this way.
                self.push(self.admitted(f"{owner}.{attribute}"))
            case _:
                self.program.calls.append(Call(callee.name, args))
                self.push(self.program.calls[-1])

    def build(self) -> None:
        (state,), target = self.last(1), self.top()
        if not isinstance(target, Call) or target.state is not None:
            raise damaged("its pickle sets a state that cannot be set")
        target.state = state

    def refer(self) -> None:
        match self.last(1)[0]:
            case ("module", Global() as layer, *_):  # torch's legacy files add a layer's source.
                self.push(layer)
            case key:
                self.program.references.append(Persistent(key))
                self.push(self.program.references[-1])


# Every instruction that protocols 2 to 5 write, with the layout of its argument. Sets are lists.
_ACTIONS: Iterable[tuple[dict[bytes, str], Callable[..., object]]] = [
    ({pickle.PROTO: "B", pickle.FRAME: "<Q"}, lambda m, unused: None),
    ({pickle.READONLY_BUFFER: ""}, lambda m: None),
    ({pickle.NONE: ""}, lambda m: m.push(None)),
    ({pickle.NEWTRUE: ""}, lambda m: m.push(True)),
    ({pickle.NEWFALSE: ""}, lambda m: m.push(False)),
    ({pickle.BININT: "<i", pickle.BININT1: "B", pickle.BININT2: "<H"}, _Machine.push),
    ({pickle.BINFLOAT: ">d"}, _Machine.push),
    ({pickle.LONG1: "B", pickle.LONG4: "<I"}, _Machine.integer),
    (
        {pickle.SHORT_BINUNICODE: "B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"},
        _Machine.text,
    ),
    (
        {pickle.SHORT_BINSTRING: "B", pickle.BINSTRING: "<I"},
        lambda m, length: m.push(str(m.take(length), "latin1")),
    ),
    (
        {
            pickle.SHORT_BINBYTES: "B",
            pickle.BINBYTES: "<I",
            pickle.BINBYTES8: "<Q",
            pickle.BYTEARRAY8: "<Q",
        },
        lambda m, length: m.push(m.take(length)),
    ),
    ({pickle.EMPTY_TUPLE: ""}, lambda m: m.push(())),
    ({pickle.EMPTY_LIST: "", pickle.EMPTY_SET: ""}, lambda m: m.push([])),
    ({pickle.EMPTY_DICT: ""}, lambda m: m.push({})),
    ({pickle.MARK: ""}, _Machine.mark),
    ({pickle.POP: ""}, lambda m: m.last(1)),
    ({pickle.POP_MARK: ""}, _Machine.since_mark),
    ({pickle.TUPLE: "", pickle.FROZENSET: ""}, lambda m: m.push(tuple(m.since_mark()))),
    ({pickle.TUPLE1: ""}, lambda m: m.push(tuple(m.last(1)))),
    ({pickle.TUPLE2: ""}, lambda m: m.push(tuple(m.last(2)))),
    ({pickle.TUPLE3: ""}, lambda m: m.push(tuple(m.last(3)))),
    ({pickle.APPEND: ""}, lambda m: m.extend(m.last(1))),
    ({pickle.APPENDS: "", pickle.ADDITEMS: ""}, lambda m: m.extend(m.since_mark())),
    ({pickle.SETITEM: ""}, lambda m: m.update(m.last(2))),
    ({pickle.SETITEMS: ""}, lambda m: m.update(m.since_mark())),
    ({pickle.BINPUT: "B", pickle.LONG_BINPUT: "<I"}, _Machine.remember),
    ({pickle.MEMOIZE: ""}, lambda m: m.remember(len(m.memo))),
    ({pickle.BINGET: "B", pickle.LONG_BINGET: "<I"}, _Machine.recall),
    ({pickle.GLOBAL: ""}, lambda m: m.named(m.line(), m.line())),
    ({pickle.STACK_GLOBAL: ""}, lambda m: m.named(*m.last(2))),
    ({pickle.REDUCE: "", pickle.NEWOBJ: ""}, lambda m: m.call(*m.last(2))),
    ({pickle.NEWOBJ_EX: ""}, lambda m: m.call(*m.last(3)[:2])),
    ({pickle.BUILD: ""}, _Machine.build),
    ({pickle.BINPERSID: ""}, _Machine.refer),
]
_INSTRUCTIONS = {
    code[0]: (struct.Struct(layout) if layout else None, action)
    for codes, action in _ACTIONS
    for code, layout in codes.items()
}


def parse(data: memoryview, start: int = 0, spared: frozenset[str] = frozenset()) -> Program:
    """Read the pickle at `start`. The caller answers for any dangerous name in `spared`."""
    return _Machine(data, start, spared).run()
