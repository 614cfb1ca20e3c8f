"""What the printers of flat and nested sweeps share: the arithmetic on one lane's pack."""

import abc
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.loops import NUMBERS, Axes, Instruction, Kernel
from polyopt.model.arrays import ELEMENT_SIZES
from polyopt.model.quantize import BLOCK, CODES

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
    "shift_right": "{} >> {}",
    "bit_and": "{} & {}",
    "bit_xor": "{} ^ {}",
    "bitcast": "bitcast({})",
    "truncate": "widen(cut_to_bfloat16({}))",
    **{op: op + "({})" for op in ("sqrt", "exp", "log", "tanh", "sign", "floor")},
    **{op: op + "({}, {})" for op in ("pow", "atan2", "maximum", "minimum")},
    **{f"round_{dtype}": f"widen({narrow}({{}}))" for dtype, narrow in _NARROW.items()},
}
# Signed integers must not overflow in C.
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}


def pack_length(kernel: Kernel) -> int:
    """Return how many neighbouring elements a lane takes at once.

    They are 16 bytes of the widest array, since two accesses a lane would each use half of every
    sector. But they are at least 8 bytes of the narrowest.
    """
    dtypes = {each.dtype for each in kernel.buffers if each.role == "array" and each.axes}
    sizes = [ELEMENT_SIZES[each] for each in dtypes - {"index", "scale"}] or [4]
    return max(16 // max(sizes), 8 // min(sizes))


def product(name: str, axes: Iterable[int]) -> str:
    return "(" + (" * ".join(f"{name}{axis}" for axis in axes) or "1") + ")"


def flat(loops: Axes, index: str = "index", length: str = "extent") -> str:
    result = f"{index}{loops[0]}" if loops else "0"
    for loop in loops[1:]:
        result = f"({result} * {length}{loop} + {index}{loop})"
    return result


class SweepPrinter(abc.ABC):
    """Prints what one warp does with one tile. `grad` is the gradient's buffer."""

    length: int  # of a pack

    def __init__(self, kernel: Kernel, number: int, grad: int | None) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.kernel, self.buffers, self.grad = kernel, kernel.buffers, grad
        self.layout = DescriptorLayout.of(kernel)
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
            base = f"descriptor[{layout.addresses + at}]"
            if at == self.grad:
                base = "tile.grad"
            walk = f"descriptor[{layout.walks + at}]" if self.kernel.is_full(at) else 0
            say(f"const int64 base{at} = {base}, walk{at} = {walk};")
        for number, each in enumerate(self.sweep.instructions):
            if each.op == "load" and each.source == self.grad:
                say(f"const {each.dtype} unscale = inverse_scale(arguments);")
            if each.op == "number":
                value = f"__longlong_as_double(tile.numbers[{each.source}])"
                say(f"const {each.dtype} v{number} = {value};")
            if each.op == "constant":
                bits = f"int32({each.source % 2**32}u)"
                say(
                    f"const auto v{number} = "
                    f"{bits if each.dtype == 'int32' else f'bitcast({bits})'};"
                )

    def print_total(self, at: int) -> None:
        """Start a reduction, in the registers `total`."""
        dtype = self.sweep.instructions[self.writes[at]].dtype
        identity = f"identity<{self.reducer(at)}, {dtype}, {self.length_of(at)}>()"
        self.say(f"auto total{at} = {identity};")

    def print_arithmetic(self) -> None:
        """Compute the packs `new` from the packs `old`, and add `count` elements to the totals."""
        say, instructions, waiting = self.say, self.sweep.instructions, self.sweep.waiting
        for at in self.stored:
            say(f"Pack<{self.type_of(at)}, {self.length}> new{at};")
        early = [
            at for at, x in enumerate(instructions) if x.op not in NUMBERS and at not in waiting
        ]
        kept = sorted({x for at in waiting for x in instructions[at].arguments}.intersection(early))
        maxima = [at for at in sorted(waiting) if instructions[at].op == "block_max"]
        for at in kept:
            say(f"Pack<{instructions[at].dtype}, {self.length}> kept{at};")
        with self.each_element():
            self._print_values(early, [at for at in self.stored if self.writes[at] not in waiting])
            for at in kept:
                say(f"kept{at}.at[k] = v{at};")
            for at in self.reductions:
                total = self.element("total", at)
                merged = f"{self.reducer(at)}::of({total}, v{self.writes[at]})"
                say(f"if (k < count) {total} = {merged};")
        if not waiting:
            return
        for at in maxima:
            say(
                f"const int32 v{at} = block_max<{BLOCK}>(kept{instructions[at].arguments[0]}, "
                "count);"
            )
        with self.each_element():
            for at in kept:
                say(f"const auto v{at} = kept{at}.at[k];")
            late = sorted(waiting.difference(maxima))
            self._print_values(late, [at for at in self.stored if self.writes[at] in waiting])

    def each_element(self) -> AbstractContextManager[None]:
        self.say("#pragma unroll")
        return self.block(f"for (int k = 0; k < {self.length}; ++k)")

    def _print_values(self, places: Iterable[int], stored: Iterable[int]) -> None:
        instructions = self.sweep.instructions
        for at in places:
            self.say(
                f"const {instructions[at].dtype} v{at} = {self._expression(instructions[at])};"
            )
        for at in stored:
            dtype, source = self.buffers[at].dtype, self.writes[at]
            narrow = _NARROW.get(dtype, "")
            if dtype == "bfloat16" and instructions[source].op == "truncate":
                narrow = "cut_to_bfloat16"
            value = f"{narrow}(v{source})"
            self.say(f"new{at}.at[k] = {f'k < count ? {value} : 0' if dtype in CODES else value};")

    def type_of(self, at: int) -> str:
        """Return the type of a buffer's elements in C."""
        dtype = self.buffers[at].dtype
        return {"scale": "float32", "index": "int32"}.get(dtype, dtype)

    def element(self, pack: str, at: int) -> str:
        return f"{pack}{at}.at[{'k' if self.is_packed(at) else 0}]"

    def _expression(self, instruction: Instruction) -> str:
        at = instruction.source
        if instruction.op == "load":
            return f"widen({self.element('old', at)})" + " * unscale" * (at == self.grad)
        if instruction.op == "combine":
            return self.combination(at)
        values = [f"v{each}" for each in instruction.arguments]
        if instruction.dtype == "int32" and instruction.op in _WRAPPING:
            return f"unsigned({values[0]}) {_WRAPPING[instruction.op]} unsigned({values[1]})"
        return _FORMS[instruction.op].format(*values)
