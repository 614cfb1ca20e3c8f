"""Writes a pickle straight to a file. Python's pickler would keep a copy of every tensor."""

import pickle
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from polyopt.formats.arrays import Deferred
from polyopt.formats.blocks import Tensor
from polyopt.formats.pickle_parser import Call, Global, Persistent


@dataclass
class Payload:
    """Bytes that arrive in blocks. They need protocol 4."""

    length: int
    blocks: Iterable[memoryview]


class Pickler:
    """Pickles plain values and the parser's nodes. `express` turns a tensor into such nodes."""

    def __init__(self, file: IO[bytes], express: Callable[[Tensor], Call]) -> None:
        self._write = file.write
        self._express = express
        self._memo: dict[object, tuple[int, object]] = {}

    def dump(self, tree: Any, protocol: int) -> None:
        self._write(pickle.PROTO + bytes([protocol]))
        self._save(tree)
        self._write(pickle.STOP)

    def _save_all(self, before: bytes, values: Iterable[Any], after: bytes) -> None:
        self._write(before)
        for value in values:
            self._save(value)
        self._write(after)

    def _save_once(self, key: object, value: Any) -> None:
        if key in self._memo:
            self._write(pickle.LONG_BINGET + struct.pack("<I", self._memo[key][0]))
            return
        if isinstance(value, Global):
            module, _, name = value.name.rpartition(".")
            self._write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        else:
            self._save(self._express(value))
        self._write(pickle.LONG_BINPUT + struct.pack("<I", len(self._memo)))
        self._memo[key] = (len(self._memo), value)

    def _save(self, value: Any) -> None:
        write = self._write
        match value:
            case str():
                data = value.encode("utf-8", "surrogatepass")
                write(pickle.BINUNICODE + struct.pack("<I", len(data)) + data)
            case None:
                write(pickle.NONE)
            case bool():
                write(pickle.NEWTRUE if value else pickle.NEWFALSE)
            case int() if -(2**31) <= value < 2**31:
                write(pickle.BININT + struct.pack("<i", value))
            case int():
                data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
                write(pickle.LONG1 + bytes([len(data)]) + data)
            case float():
                write(pickle.BINFLOAT + struct.pack(">d", value))
            case tuple():
                self._save_all(pickle.MARK, value, pickle.TUPLE)
            case Global(name):
                self._save_once(name, value)
            case Call(name, args, state):
                self._save_all(b"", (Global(name), args), pickle.REDUCE)
                if state is not None:
                    self._save_all(b"", [state], pickle.BUILD)
            case np.ndarray() | Deferred():
                self._save_once(id(value), value)
            case list():
                self._save_all(pickle.EMPTY_LIST + pickle.MARK, value, pickle.APPENDS)
            case dict():
                flat = (part for pair in value.items() for part in pair)
                self._save_all(pickle.EMPTY_DICT + pickle.MARK, flat, pickle.SETITEMS)
            case Persistent(key):
                self._save_all(b"", [key], pickle.BINPERSID)
            case Payload(length, blocks):
                write(pickle.BINBYTES8 + struct.pack("<Q", length))
                for block in blocks:
                    write(block)
            case bytes():
                self._save(Call("_codecs.encode", (value.decode("latin1"), "latin1")))
            case np.generic():
                self._save(value.item())
            case _:
                raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}.")
