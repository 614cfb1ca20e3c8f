"""What the printers of flat and nested sweeps share: the arithmetic on one lane's pack."""

import abc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from polyopt.compiler.records import RecordLayout
from polyopt.compiler.sweeps import Instruction, Kernel
from polyopt.core.dtypes import FLOAT_SIZES

LANES = 32

_REDUCERS = {"sum": "Sum", "mean": "Sum", "max": "Max", "min": "Min"}
_NARROW = {"float16": "to_float16", "bfloat16": "to_bfloat16"}
_FORMS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "and": "{} && {}",
    "or": "{} || {}",
    "not": "!{}",
    "where": "{} ? {} : {}",
    "abs": "fabs({})",
    "broadcast": "{}",
    "convert": "{}",
    **{op: op + "({})" for op in ("sqrt", "exp", "log", "tanh", "sign", "floor")},
    **{op: op + "({}, {})" for op in ("pow", "maximum", "minimum")},
    **{f"round_{dtype}": f"widen({narrow}({{}}))" for dtype, narrow in _NARROW.items()},
}


def pack_length(kernel: Kernel) -> int:
    """Return how many neighbouring elements a lane takes at once.

    They are 16 bytes of the widest array, since two accesses a lane would each use half of every
    sector. But they are at least 8 bytes of the narrowest.
    """
    sizes = [FLOAT_SIZES[b.dtype] for b in kernel.buffers if b.role == "array" and b.axes] or [4]
    return max(16 // max(sizes), 8 // min(sizes))


def product(name: str, axes: Iterable[int]) -> str:
    return "(" + (" * ".join(f"{name}{axis}" for axis in axes) or "1") + ")"


class SweepPrinter(abc.ABC):
    """Prints what one warp does with one tile. `grad` is the gradient's buffer."""

    length: int  # of a pack

    def __init__(self, kernel: Kernel, number: int, grad: int | None) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.kernel, self.buffers, self.grad = kernel, kernel.buffers, grad
        self.layout = RecordLayout.of(kernel)
        self.sweep = sweep = kernel.sweeps[number]
        self.writes = dict(sweep.writes)
        self.loaded = [each.source for each in sweep.instructions if each.op == "load"]
        self.combined = [each.source for each in sweep.instructions if each.op == "combine"]
        self.reductions = [at for at in self.writes if self.buffers[at].role == "partial"]
        self.stored = [at for at in self.writes if at not in self.reductions]

    @abc.abstractmethod
    def is_packed(self, at: int) -> bool:
        """Whether each element of a pack has its own in a buffer."""

    @abc.abstractmethod
    def combination(self, at: int) -> str:
        """Return the expression for a reduction's result."""

    def say(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.say(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.say("}")

    def length_of(self, at: int) -> int:
        return self.length if self.is_packed(at) else 1

    def reducer(self, at: int) -> str:
        return _REDUCERS[self.buffers[at].reduction]

    def print_constants(self) -> None:
        say, layout = self.say, self.layout
        for at in sorted({*self.loaded, *self.combined, *self.writes}):
            base = f"record[{layout.addresses + at}]"
            if at == self.grad:
                base = "tile.grad"
            # Only arrays as large as the parameter can be strided.
            buffer = self.buffers[at]
            strided = buffer.role == "array" and len(buffer.axes) == self.kernel.rank
            walk = f"record[{layout.walks + at}]" if strided else 0
            say(f"const int64 base{at} = {base}, walk{at} = {walk};")
        for number, each in enumerate(self.sweep.instructions):
            if each.op == "load" and each.source == self.grad:
                say(f"const {each.dtype} unscale = inverse_scale(arguments);")
            if each.op == "number":
                value = f"__longlong_as_double(tile.numbers[{each.source}])"
                say(f"const {each.dtype} v{number} = {value};")

    def print_total(self, at: int) -> None:
        """Start a reduction, in the registers `total`."""
        dtype = self.sweep.instructions[self.writes[at]].dtype
        identity = f"identity<{self.reducer(at)}, {dtype}, {self.length_of(at)}>()"
        self.say(f"auto total{at} = {identity};")

    def print_arithmetic(self) -> None:
        """Compute the packs `new` from the packs `old`, and add `count` elements to the totals."""
        say = self.say
        for at in self.stored:
            say(f"Pack<{self.buffers[at].dtype}, {self.length}> new{at};")
        say("#pragma unroll")
        with self.block(f"for (int k = 0; k < {self.length}; ++k)"):
            for number, each in enumerate(self.sweep.instructions):
                if each.op != "number":
                    say(f"const {each.dtype} v{number} = {self._expression(each)};")
            for at in self.stored:
                narrow = _NARROW.get(self.buffers[at].dtype, "")
                say(f"new{at}.at[k] = {narrow}(v{self.writes[at]});")
            for at in self.reductions:
                total = self.element("total", at)
                merged = f"{self.reducer(at)}::of({total}, v{self.writes[at]})"
                say(f"if (k < count) {total} = {merged};")

    def element(self, pack: str, at: int) -> str:
        return f"{pack}{at}.at[{'k' if self.is_packed(at) else 0}]"

    def _expression(self, instruction: Instruction) -> str:
        at = instruction.source
        if instruction.op == "load":
            return f"widen({self.element('old', at)})" + " * unscale" * (at == self.grad)
        if instruction.op == "combine":
            return self.combination(at)
        return _FORMS[instruction.op].format(*(f"v{each}" for each in instruction.arguments))
