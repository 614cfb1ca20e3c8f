"""Arithmetic and memory access on vectors of a fixed width.

No instruction carries a fast-math flag, so LLVM neither reorders nor contracts them. With the
width fixed too, results do not depend on the processor's own vector width.
"""

from polyopt.compiler.llvm.writer import Function

LANES = 16

_ELEMENT = {"bool": "i1", "float32": "float", "float64": "double"}
STORED = _ELEMENT | {"bool": "i8", "float16": "half", "bfloat16": "i16"}
_SUFFIX = {"i8": "i8", "i16": "i16", "half": "f16", "float": "f32", "double": "f64"}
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
}


def vector(element: str) -> str:
    return f"<{LANES} x {element}>"


def type_of(dtype: str) -> str:
    return vector(_ELEMENT[dtype])


def _constant(element: str, value: object) -> str:
    return f"splat ({element} {value})"


class Vectors:
    """Writes vector operations into a function. Types are dtype names."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._let = function.let

    def splat(self, value: str, element: str) -> str:
        kind = vector(element)
        first = self._let(f"insertelement {kind} poison, {element} {value}, i32 0")
        return self._let(
            f"shufflevector {kind} {first}, {kind} poison, {vector('i32')} zeroinitializer"
        )

    def first_lanes(self, count: str) -> str:
        """Return the mask of the first `count` lanes."""
        limit = self.splat(self._let(f"trunc i64 {count} to i32"), "i32")
        lanes = ", ".join(f"i32 {lane}" for lane in range(LANES))
        return self._let(f"icmp ult {vector('i32')} <{lanes}>, {limit}")

    def constant(self, value: str, dtype: str) -> str:
        return _constant(_ELEMENT[dtype], value)

    def select(self, mask: str, chosen: str, other: str, kind: str) -> str:
        return self._let(f"select {vector('i1')} {mask}, {kind} {chosen}, {kind} {other}")

    def apply(self, op: str, dtype: str, *values: str) -> str:
        """Apply an elementwise operation to values of `dtype`."""
        kind = type_of(dtype)
        if op in _INSTRUCTIONS:
            return self._let(f"{_INSTRUCTIONS[op]} {kind} {', '.join(values)}")
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.v{LANES}{_SUFFIX[_ELEMENT[dtype]]}"
            return self._function.call(kind, name, *((kind, value) for value in values))
        match op, values:
            case "broadcast", (x,):
                return x
            case "round_float16" | "round_bfloat16", (x,):
                stored = op.removeprefix("round_")
                return self._widen(self._narrow(x, stored), stored)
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
            order = ", ".join(f"i32 {lane ^ distance}" for lane in range(LANES))
            other = self._let(
                f"shufflevector {kind} {value}, {kind} poison, {vector('i32')} <{order}>"
            )
            value, distance = self.apply(op, dtype, value, other), distance // 2
        return value

    def convert(self, value: str, source: str, target: str) -> str:
        if source == target:
            return value
        if target == "bool":
            return self.apply("not_equal", source, value, "zeroinitializer")
        cast = "uitofp" if source == "bool" else "fpext" if target == "float64" else "fptrunc"
        return self._cast(cast, value, _ELEMENT[source], _ELEMENT[target])

    def _cast(self, cast: str, value: str, source: str, target: str) -> str:
        return self._let(f"{cast} {vector(source)} {value} to {vector(target)}")

    def _bits(self, op: str, value: str, operand: int) -> str:
        return self._let(f"{op} {vector('i32')} {value}, {_constant('i32', operand)}")

    def _widen(self, value: str, stored: str) -> str:
        if stored == "bool":
            return self._cast("trunc", value, "i8", "i1")
        if stored == "float16":
            return self._cast("fpext", value, "half", "float")
        if stored == "bfloat16":
            bits = self._bits("shl", self._cast("zext", value, "i16", "i32"), 16)
            return self._cast("bitcast", bits, "i32", "float")
        return value

    def _narrow(self, value: str, stored: str) -> str:
        if stored == "bool":
            return self._cast("zext", value, "i1", "i8")
        if stored == "float16":
            return self._cast("fptrunc", value, "float", "half")
        if stored == "bfloat16":
            # Round to nearest, ties to even. The carry would turn some NaNs into numbers.
            bits = self._cast("bitcast", value, "float", "i32")
            odd = self._bits("icmp ne", self._bits("and", bits, 0x10000), 0)
            halves = _constant("i32", 0x8000), _constant("i32", 0x7FFF)
            bias = self.select(odd, *halves, vector("i32"))
            rounded = self._bits("lshr", self._let(f"add {vector('i32')} {bits}, {bias}"), 16)
            is_nan = self._let(f"fcmp uno {vector('float')} {value}, {value}")
            result = self.select(is_nan, _constant("i32", 0x7FC0), rounded, vector("i32"))
            return self._cast("trunc", result, "i32", "i16")
        return value

    def load_one(self, pointer: str, stored: str) -> str:
        """Load one element into every lane."""
        element = STORED[stored]
        value = self._let(f"load {element}, ptr {pointer}, align 1")
        return self._widen(self.splat(value, element), stored)

    def store_one(self, pointer: str, value: str, dtype: str) -> None:
        first = self._let(f"extractelement {type_of(dtype)} {value}, i32 0")
        self._function.do(f"store {_ELEMENT[dtype]} {first}, ptr {pointer}, align 1")

    def load(self, pointer: str, stored: str, mask: str | None) -> str:
        element = STORED[stored]
        kind = vector(element)
        if mask is None:
            return self._widen(self._let(f"load {kind}, ptr {pointer}, align 1"), stored)
        name = f"llvm.masked.load.v{LANES}{_SUFFIX[element]}.p0"
        arguments = ("ptr", pointer), ("i32", 1), (vector("i1"), mask), (kind, "zeroinitializer")
        return self._widen(self._function.call(kind, name, *arguments), stored)

    def store(self, pointer: str, value: str, stored: str, mask: str | None) -> None:
        element = STORED[stored]
        kind, value = vector(element), self._narrow(value, stored)
        if mask is None:
            self._function.do(f"store {kind} {value}, ptr {pointer}, align 1")
        else:
            name = f"llvm.masked.store.v{LANES}{_SUFFIX[element]}.p0"
            arguments = (kind, value), ("ptr", pointer), ("i32", 1), (vector("i1"), mask)
            self._function.call("void", name, *arguments)
