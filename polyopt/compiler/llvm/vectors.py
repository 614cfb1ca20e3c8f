"""Arithmetic and memory access on vectors of a fixed width.

No instruction carries a fast-math flag, so LLVM neither reorders nor contracts them. With the
width fixed too, results do not depend on the processor's own vector width.
"""

import functools
import struct
from collections.abc import Iterable

from polyopt.compiler.llvm.writer import Function

LANES = 16

_ELEMENT = {"bool": "i1", "int32": "i32", "float32": "float", "float64": "double"}
STORED = _ELEMENT | {"bool": "i8", "float16": "half", "bfloat16": "i16"}
STORED |= {"int8": "i8", "uint8": "i8", "scale": "float", "index": "i32"}
_ON_INTEGERS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "less": "icmp slt",
    "shift_left": "shl",
    "shift_right": "ashr",
    "bit_and": "and",
    "bit_xor": "xor",
}
_SUFFIX = {"i8": "i8", "i16": "i16", "i32": "i32", "half": "f16", "float": "f32", "double": "f64"}
_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negative": "fneg",
    "less": "fcmp olt",
    "less_equal": "fcmp ole",
    "equal": "fcmp oeq",
    "not_equal": "fcmp une",
    "and": "and",
    "or": "or",
}
_INTRINSICS = {
    "abs": "fabs",
    "floor": "floor",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "tanh": "tanh",
    "pow": "pow",
    "atan2": "atan2",
}


def vector(element: str) -> str:
    return f"<{LANES} x {element}>"


def type_of(dtype: str) -> str:
    return vector(_ELEMENT[dtype])


def _constant(element: str, value: object) -> str:
    return f"splat ({element} {value})"


def _lanes(order: Iterable[int]) -> str:
    return f"<{', '.join(f'i32 {lane}' for lane in order)}>"


def shuffled(f: Function, first: str, second: str, kind: str, order: Iterable[int]) -> str:
    """Pick lanes of two vectors, which are numbered through."""
    places = list(order)
    operands = f"{kind} {first}, {kind} {second}, <{len(places)} x i32> {_lanes(places)}"
    return f.let(f"shufflevector {operands}")


class Vectors:
    """Writes vector operations into a function. Types are dtype names.

    If it is `interleaved`, the even elements take the first lanes and the odd ones the rest. A pair
    of bfloat16 then widens with no shuffle, but sums would be added in another order.
    """

    def __init__(self, function: Function, interleaved: bool = False) -> None:
        self.function, self._interleaved = function, interleaved
        self._let, self._shuffled = function.let, functools.partial(shuffled, function)
        self._order = [*range(0, LANES, 2), *range(1, LANES, 2)] if interleaved else range(LANES)
        self._truncated: dict[str, str] = {}  # the bits from which a value was cut

    def splat(self, value: str, element: str) -> str:
        kind = vector(element)
        first = self._let(f"insertelement {kind} poison, {element} {value}, i32 0")
        return self._let(
            f"shufflevector {kind} {first}, {kind} poison, {vector('i32')} zeroinitializer"
        )

    def first_lanes(self, count: str) -> str:
        """Return the mask of the first `count` elements in memory."""
        limit = self.splat(self._let(f"trunc i64 {count} to i32"), "i32")
        return self._let(f"icmp slt {vector('i32')} {_lanes(range(LANES))}, {limit}")

    def counting(self, first: str, step: str = "1") -> str:
        """Return the low bits of `first`, `first + step` and so on, in the order of the lanes."""
        first, step = (self.splat(self._let(f"trunc i64 {x} to i32"), "i32") for x in (first, step))
        steps = self.apply("multiply", "int32", _lanes(self._order), step)
        return self.apply("add", "int32", first, steps)

    def in_lanes(self, value: str, element: str) -> str:
        """Put elements from the order of memory into that of the lanes."""
        return self._shuffled(value, "poison", vector(element), self._order)

    def with_bits(self, bits: int, dtype: str) -> str:
        (number,) = struct.unpack("f", struct.pack("i", bits))
        exact = f"0x{struct.pack('>d', number).hex()}"
        return self.constant(str(bits) if dtype == "int32" else exact, dtype)

    def constant(self, value: str, dtype: str) -> str:
        return _constant(_ELEMENT[dtype], value)

    def select(self, mask: str, chosen: str, other: str, kind: str) -> str:
        return self._let(f"select {vector('i1')} {mask}, {kind} {chosen}, {kind} {other}")

    def apply(self, op: str, dtype: str, *values: str) -> str:
        """Apply an elementwise operation to values of `dtype`."""
        kind = type_of(dtype)
        if dtype == "int32" and op in _ON_INTEGERS:
            return self._let(f"{_ON_INTEGERS[op]} {kind} {', '.join(values)}")
        if (op, dtype) == ("maximum", "int32"):
            return self.function.call(kind, f"llvm.smax.v{LANES}i32", *((kind, x) for x in values))
        if op in _INSTRUCTIONS:
            return self._let(f"{_INSTRUCTIONS[op]} {kind} {', '.join(values)}")
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.v{LANES}{_SUFFIX[_ELEMENT[dtype]]}"
            return self.function.call(kind, name, *((kind, value) for value in values))
        match op, values:
            case "broadcast", (x,):
                return x
            case "round_float16" | "round_bfloat16", (x,):
                stored = op.removeprefix("round_")
                return self._widen(self._narrow(x, stored), stored)
            case "bitcast", (x,):
                return self._cast(op, x, _ELEMENT[dtype], "float" if dtype == "int32" else "i32")
            case "truncate", (x,):
                bits = self.apply("bitcast", dtype, x)
                result = self.apply("bitcast", "int32", self._bits("and", bits, -0x10000))
                self._truncated[result] = bits
                return result
            case "not", (x,):
                return self._let(f"xor {kind} {x}, {_constant('i1', 'true')}")
            case "where", (mask, x, y):
                return self.select(mask, x, y, kind)
            case "maximum" | "minimum", (x, y):
                wins = self._let(f"fcmp {'ogt' if op == 'maximum' else 'olt'} {kind} {x}, {y}")
                is_nan = self._let(f"fcmp uno {kind} {x}, {x}")
                return self.select(is_nan, x, self.select(wins, x, y, kind), kind)
            case "sign", (x,):
                result = self.apply("add", dtype, x, "zeroinitializer")  # NaN stays, -0 turns 0.
                for test, sign in (("ogt", "1.0"), ("olt", "-1.0")):
                    holds = self._let(f"fcmp {test} {kind} {x}, zeroinitializer")
                    result = self.select(holds, self.constant(sign, dtype), result, kind)
                return result
        raise NotImplementedError(f"no LLVM form for {op}")

    def fold(self, op: str, dtype: str, value: str) -> str:
        """Combine all lanes pairwise. Every lane of the result holds the total."""
        kind, distance = type_of(dtype), LANES // 2
        while distance:
            other = self._shuffled(value, "poison", kind, (x ^ distance for x in range(LANES)))
            value, distance = self.apply(op, dtype, value, other), distance // 2
        return value

    def convert(self, value: str, source: str, target: str) -> str:
        if source == target:
            return value
        if target == "bool":
            return self.apply("not_equal", source, value, "zeroinitializer")
        cast = "uitofp" if source == "bool" else "fpext" if target == "float64" else "fptrunc"
        cast = "sitofp" if source == "int32" else "fptosi" if target == "int32" else cast
        return self._cast(cast, value, _ELEMENT[source], _ELEMENT[target])

    def _cast(self, cast: str, value: str, source: str, target: str) -> str:
        return self._let(f"{cast} {vector(source)} {value} to {vector(target)}")

    def _bits(self, op: str, value: str, operand: int) -> str:
        return self._let(f"{op} {vector('i32')} {value}, {_constant('i32', operand)}")

    def _widen(self, value: str, stored: str) -> str:
        if stored == "bool":
            return self._cast("trunc", value, "i8", "i1")
        if stored in ("int8", "uint8"):
            return self._cast("sext" if stored == "int8" else "zext", value, "i8", "i32")
        if stored == "float16":
            return self._cast("fpext", value, "half", "float")
        if stored == "bfloat16":
            bits = self._bits("shl", self._cast("zext", value, "i16", "i32"), 16)
            return self._cast("bitcast", bits, "i32", "float")
        return value

    def _narrow(self, value: str, stored: str) -> str:
        if stored == "bool":
            return self._cast("zext", value, "i1", "i8")
        if stored in ("int8", "uint8"):
            return self._cast("trunc", value, "i32", "i8")
        if stored == "float16":
            return self._cast("fptrunc", value, "float", "half")
        if stored == "bfloat16":
            return self._cast("trunc", self._bits("lshr", self._rounded(value), 16), "i32", "i16")
        return value

    def _rounded(self, value: str) -> str:
        """Return bits whose high halves are the nearest bfloat16, with ties to even."""
        if value in self._truncated:
            return self._truncated[value]
        bits = self._cast("bitcast", value, "float", "i32")
        odd = self._bits("icmp ne", self._bits("and", bits, 0x10000), 0)
        bias = self.select(odd, _constant("i32", 0x8000), _constant("i32", 0x7FFF), vector("i32"))
        # The carry would turn some NaNs into numbers.
        is_nan = self._let(f"fcmp uno {vector('float')} {value}, {value}")
        rounded = self.apply("add", "int32", bits, bias)
        return self.select(is_nan, _constant("i32", 0x7FC00000), rounded, vector("i32"))

    def load_one(self, pointer: str, stored: str) -> str:
        """Load one element into every lane."""
        element = STORED[stored]
        value = self._let(f"load {element}, ptr {pointer}, align 1")
        return self._widen(self.splat(value, element), stored)

    def store_one(self, pointer: str, value: str, dtype: str) -> None:
        first = self._let(f"extractelement {type_of(dtype)} {value}, i32 0")
        self.function.do(f"store {_ELEMENT[dtype]} {first}, ptr {pointer}, align 1")

    def _widen_pairs(self, halves: str) -> str:
        kind = f"<{LANES // 2} x i32>"
        pairs = self._let(f"bitcast {vector('i16')} {halves} to {kind}")
        even = self._let(f"shl {kind} {pairs}, {_constant('i32', 16)}")
        odd = self._let(f"and {kind} {pairs}, {_constant('i32', -0x10000)}")
        return self.apply("bitcast", "int32", self._shuffled(even, odd, kind, range(LANES)))

    def _narrow_pairs(self, value: str) -> str:
        bits, kind = self._rounded(value), f"<{LANES // 2} x i32>"
        even, odd = (
            self._shuffled(bits, "poison", vector("i32"), range(first, first + LANES // 2))
            for first in (0, LANES // 2)
        )
        even = self._let(f"lshr {kind} {even}, {_constant('i32', 16)}")
        even, odd = (self._let(f"bitcast {kind} {x} to {vector('i16')}") for x in (even, odd))
        return self._shuffled(even, odd, vector("i16"), (x + LANES * (x % 2) for x in range(LANES)))

    def load(self, pointer: str, stored: str, mask: str | None) -> str:
        element = STORED[stored]
        kind = vector(element)
        if mask is None:
            value = self._let(f"load {kind}, ptr {pointer}, align 1")
        else:
            name = f"llvm.masked.load.v{LANES}{_SUFFIX[element]}.p0"
            given = ("ptr", pointer), ("i32", 1), (vector("i1"), mask), (kind, "zeroinitializer")
            value = self.function.call(kind, name, *given)
        if self._interleaved and stored == "bfloat16":
            return self._widen_pairs(value)
        return value if stored == "index" else self._widen(self.in_lanes(value, element), stored)

    def store(self, pointer: str, value: str, stored: str, mask: str | None) -> None:
        element = STORED[stored]
        kind = vector(element)
        if self._interleaved and stored == "bfloat16":
            value = self._narrow_pairs(value)
        else:
            places = map(self._order.index, range(LANES))
            value = self._shuffled(self._narrow(value, stored), "poison", kind, places)
        if mask is None:
            self.function.do(f"store {kind} {value}, ptr {pointer}, align 1")
        else:
            name = f"llvm.masked.store.v{LANES}{_SUFFIX[element]}.p0"
            arguments = (kind, value), ("ptr", pointer), ("i32", 1), (vector("i1"), mask)
            self.function.call("void", name, *arguments)
