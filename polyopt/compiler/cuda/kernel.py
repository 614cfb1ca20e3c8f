"""Print each sweep as a CUDA kernel in which one warp processes one tile of one tensor.

The warp visits the tile's rows in turn, and each lane takes a pack of neighbouring elements from
each. Which lane takes an element follows from its index, whatever the strides and the address, so
equal arrays give equal sums. As on the CPU, a reduction leaves each tile's result in a float64
slab of its own, and whoever uses the result combines the slabs in a fixed order.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.resources import files

from polyopt.compiler.records import RecordLayout
from polyopt.compiler.sweeps import Axes, Instruction, Kernel
from polyopt.dtypes import FLOAT_SIZES

LANES = 32
BLOCK = 128  # threads
# With these, each operation rounds as it does on the CPU.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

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
    """Return how many elements a lane takes at once: 16 bytes of the narrowest array."""
    sizes = [FLOAT_SIZES[each.dtype] for each in kernel.buffers if each.role == "array"]
    return 16 // min(sizes, default=4)


def number_count(kernel: Kernel) -> int:
    """Return how many of the update's numbers the kernel's argument has room for."""
    used = [each for sweep in kernel.sweeps for each in sweep.instructions if each.op == "number"]
    return 1 + max((each.source for each in used), default=0)


def _product(name: str, axes: Iterable[int]) -> str:
    return "(" + (" * ".join(f"{name}{axis}" for axis in axes) or "1") + ")"


def _flat(axes: Axes, index: str = "index", length: str = "extent") -> str:
    result = f"{index}{axes[0]}" if axes else "0"
    for axis in axes[1:]:
        result = f"({result} * {length}{axis} + {index}{axis})"
    return result


class _SweepPrinter:
    def __init__(self, kernel: Kernel, number: int, grad: int | None) -> None:
        self.lines: list[str] = []
        self.depth = 0
        self.kernel, self.buffers, self.grad = kernel, kernel.buffers, grad
        self.sweep = sweep = kernel.sweeps[number]
        self.outer, self.inner = sweep.axes[:-1], sweep.axes[-1] if sweep.axes else None
        # Sweeps over a single row or column are short, and packs would only slow compiling.
        self.length = pack_length(kernel) if len(sweep.axes) >= min(kernel.rank, 2) > 0 else 1
        self.writes = dict(sweep.writes)
        self.reductions = [at for at in self.writes if self.buffers[at].role == "partial"]
        self.stored = [at for at in self.writes if at not in self.reductions]

        head = f'extern "C" __global__ void __launch_bounds__({BLOCK}) sweep{number}'
        with self.block(f"{head}(const Arguments arguments)"):
            self.say(f"const Tile tile = find_tile(arguments.tables, {number});")
            self.say("if (tile.member < 0) return;")
            self._print_setup()
            self._print_rows(0)

    def say(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.say(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.say("}")

    @contextmanager
    def each_element(self) -> Iterator[None]:
        self.say("#pragma unroll")
        with self.block(f"for (int k = 0; k < {self.length}; ++k)"):
            yield

    def _print_setup(self) -> None:
        say, layout = self.say, RecordLayout.of(self.kernel)
        records = "pointer<int64>(arguments.tables.records)"
        say(f"const int64* record = {records} + tile.member * {layout.width};")
        say("const int lane = threadIdx.x % LANES;")
        for axis in range(self.kernel.rank):
            say(f"const int64 extent{axis} = record[{layout.extents + axis}];")
            say(f"const int64 tiles{axis} = record[{layout.tile_counts + axis}];")
        for place, axis in enumerate(self.sweep.axes):
            later = _product("tiles", self.sweep.axes[place + 1 :])
            size = f"record[{layout.tile_sizes + axis}]"
            position = f"unsigned(tile.number) / unsigned{later}"
            position += f" % unsigned(tiles{axis})" if place else ""
            say(f"const int64 position{axis} = {position};")
            say(f"const int64 start{axis} = position{axis} * {size};")
            say(f"const int64 stop{axis} = smaller(start{axis} + {size}, extent{axis});")

        read = {each.source for each in self.sweep.instructions if each.op in ("load", "combine")}
        for at in sorted(read | self.writes.keys()):
            base = f"record[{layout.addresses + at}]"
            if at == self.grad:
                base = "pointer<int64>(arguments.tables.grads)[tile.member]"
            say(f"const int64 base{at} = {base}, walk{at} = record[{layout.walks + at}];")
        for each in self.sweep.instructions:
            if each.op == "load" and each.source == self.grad:
                say(f"const {each.dtype} unscale = inverse_scale(arguments.tables);")
        for number, each in enumerate(self.sweep.instructions):
            if each.op == "number":
                own = f"pointer<double>(tile.numbers)[{each.source}]"
                shared = f"arguments.numbers[{each.source}]"
                say(f"const {each.dtype} v{number} = tile.numbers ? {own} : {shared};")

    def _print_rows(self, level: int) -> None:
        """Print the loops from this one inwards, and the totals that stay in registers for them."""
        begun = [at for at in self.reductions if self._level_of(at) == level]
        for at in begun:
            dtype = self.sweep.instructions[self.writes[at]].dtype
            length = self.length if self.inner in self.buffers[at].axes else 1
            first = ", ".join([f"{dtype}({self._reducer(at)}::identity())"] * length)
            self.say(f"{dtype} total{at}[] = {{{first}}};")
        if level < len(self.outer):
            axis = self.outer[level]
            index = f"index{axis}"
            with self.block(f"for (int64 {index} = start{axis}; {index} < stop{axis}; ++{index})"):
                self._print_rows(level + 1)
        else:
            self._print_row()
        for at in begun:
            self._print_deposit(at, level)

    def _level_of(self, at: int) -> int:
        """Return how many loops lie outside a reduction: those up to the last axis it keeps."""
        kept = [place for place, axis in enumerate(self.outer) if axis in self.buffers[at].axes]
        return 1 + max(kept, default=-1)

    def _reducer(self, at: int) -> str:
        return _REDUCERS[self.buffers[at].reduction]

    def _print_deposit(self, at: int, level: int) -> None:
        buffer, reducer, inner = self.buffers[at], self._reducer(at), self.inner
        slab = f"{_flat(buffer.reduced, 'position', 'tiles')} * {_product('extent', buffer.axes)}"
        revisited = [axis for axis in self.outer[:level] if axis in buffer.reduced]
        first = " && ".join(f"index{axis} == start{axis}" for axis in revisited) or "true"
        deposit = f"deposit<{reducer}>(base{at}, {slab} + {_flat(buffer.axes)}, {first}"
        if inner in buffer.reduced:
            self.say(f"total{at}[0] = fold<{reducer}>(total{at}[0]);")
            self.say(f"if (lane == 0) {deposit}, total{at}[0]);")
            return
        # With two axes or more, a tile is only one pack a lane long, so each total is one column's.
        with self.each_element():
            self.say(f"const int64 index{inner} = start{inner} + lane * {self.length} + k;")
            self.say(f"if (index{inner} < stop{inner}) {deposit}, total{at}[k]);")

    def _print_row(self) -> None:
        with ExitStack() as loop:
            if self.inner is None:
                self.say("const int count = lane == 0;")
            else:
                index, stop, length = f"index{self.inner}", f"stop{self.inner}", self.length
                start = f"int64 {index} = start{self.inner} + lane * {length}"
                head = f"for ({start}; {index} < {stop}; {index} += LANES * {length})"
                loop.enter_context(self.block(head))
                self.say(f"const int count = smaller({stop} - {index}, {length});")
            self._print_pack()

    def _place(self, at: int) -> str:
        return f"base{at}, walk{at}, {_flat(self.buffers[at].axes)}"

    def _print_pack(self) -> None:
        say, instructions = self.say, self.sweep.instructions
        for at in [each.source for each in instructions if each.op == "load"]:
            dtype = self.buffers[at].dtype
            if self._is_packed(at):
                say(f"const auto old{at} = load<{dtype}, {self.length}>({self._place(at)}, count);")
            else:
                say(f"const auto old{at} = {self._element(at)};")
        for at in self.stored:
            say(f"Pack<{self.buffers[at].dtype}, {self.length}> new{at};")
        with self.each_element():
            for number, each in enumerate(instructions):
                if each.op != "number":
                    say(f"const {each.dtype} v{number} = {self._expression(each)};")
            for at in self.stored:
                narrow = _NARROW.get(self.buffers[at].dtype, "")
                say(f"new{at}.at[k] = {narrow}(v{self.writes[at]});")
            for at in self.reductions:
                total = f"total{at}[{'k' if self.inner in self.buffers[at].axes else 0}]"
                merged = f"{self._reducer(at)}::of({total}, v{self.writes[at]})"
                say(f"if (k < count) {total} = {merged};")
        for at in self.stored:
            if self._is_packed(at):
                say(f"store({self._place(at)}, count, new{at});")
            else:
                say(f"if (count) {self._element(at)} = new{at}.at[0];")

    def _is_packed(self, at: int) -> bool:
        """Other buffers have fewer axes than the parameter, and so are never strided."""
        return self.length > 1 and self.inner in self.buffers[at].axes

    def _element(self, at: int) -> str:
        return f"pointer<{self.buffers[at].dtype}>(base{at})[{_flat(self.buffers[at].axes)}]"

    def _expression(self, instruction: Instruction) -> str:
        at = instruction.source
        if instruction.op == "load":
            value = f"old{at}.at[k]" if self._is_packed(at) else f"old{at}"
            return f"widen({value})" + " * unscale" * (at == self.grad)
        if instruction.op == "combine":
            return self._combination(at)
        return _FORMS[instruction.op].format(*(f"v{each}" for each in instruction.arguments))

    def _combination(self, at: int) -> str:
        buffer, reducer = self.buffers[at], self._reducer(at)
        size, slabs = _product("extent", buffer.axes), _product("tiles", buffer.reduced)
        if self.inner is None:  # The lanes have nothing else to do, so they share the slabs.
            total = f"fold<{reducer}>(combine<{reducer}>(base{at}, lane, {slabs}, LANES))"
        else:
            span = f"{_flat(buffer.axes)} + k, {slabs} * {size}, {size}"
            total = f"(k < count ? combine<{reducer}>(base{at}, {span}) : 0.0)"
        if buffer.reduction == "mean":
            return f"{total} / double{_product('extent', buffer.reduced)}"
        return total


def print_kernel(kernel: Kernel, grad: int | None) -> str:
    """Return a module with the kernels `sweep0`, `sweep1`... `grad` is the gradient's buffer."""
    lines = [
        (files(__package__) / "prelude.cuh").read_text(),
        f"struct Arguments {{ Tables tables; double numbers[{number_count(kernel)}]; }};",
    ]
    for number in range(len(kernel.sweeps)):
        lines += ["", *_SweepPrinter(kernel, number, grad).lines]
    return "\n".join(lines) + "\n"
