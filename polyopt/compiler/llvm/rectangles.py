"""Step a transposed matrix that has int8 state, a rectangle at a time.

Blocks run along its rows, whose elements then lie far apart. Each rectangle is copied into staging
buffers, and the ordinary sweep takes its rows as if each were a tensor. The descriptor of such a
matrix has the length of a row, negated, for the size of a tile.
"""

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.llvm.vectors import STORED
from polyopt.compiler.llvm.writer import Function
from polyopt.compiler.loops import Kernel
from polyopt.model.quantize import BLOCK, BLOCK_BYTES, IN_BLOCKS

ROWS, COLUMNS = 32, 256
_PITCH = COLUMNS + 32  # The rows of a stage must not share a set of the cache.
_AHEAD = 8  # columns


def takes_rectangles(kernel: Kernel) -> bool:
    return kernel.has_blocks and kernel.is_elementwise and len(kernel.sweeps) == 1


class _Printer:
    def __init__(self, name: str, sweep: str, kernel: Kernel) -> None:
        self.function = f = Function(f"@{name}(ptr %descriptor, i64 %tile, ptr %numbers)")
        self._buffers, self._layout = kernel.buffers, DescriptorLayout.of(kernel)
        self._own = f.let(f"alloca [{self._layout.width} x i64]")  # the descriptor of one row
        self._stages = {
            at: f.let(f"alloca [{ROWS * _PITCH} x {STORED[each.dtype]}], align 64")
            for at, each in enumerate(kernel.buffers)
            if each.axes and each.dtype not in ("index", *IN_BLOCKS)
        }
        size = f.field("%descriptor", self._layout.tile_sizes)
        with f.when(f.integer("icmp sgt", size, 0)):
            f.do(f"call void @{sweep}(ptr %descriptor, i64 %tile, ptr %numbers)")
        with f.when(f.integer("icmp slt", size, 0)):
            self._locate(f.integer("sub", 0, size))
            for at in self._stages:
                self._copy(at, outward=False)
            with f.loop(0, self._rows) as row:
                self._describe(row.index)
                f.do(f"call void @{sweep}(ptr {self._own}, i64 0, ptr %numbers)")
            for at in self._stages.keys() & dict(kernel.sweeps[0].writes).keys():
                self._copy(at, outward=True)

    def _locate(self, length: str) -> None:
        f, self._length = self.function, length
        across = f.integer("udiv", f.integer("add", length, COLUMNS - 1), COLUMNS)
        self._top = f.integer("mul", f.integer("udiv", "%tile", across), ROWS)
        self._left = f.integer("mul", f.integer("urem", "%tile", across), COLUMNS)
        height = f.integer("udiv", f.field("%descriptor", self._layout.extents), length)
        self._rows = f.smaller(f.integer("sub", height, self._top), ROWS)
        self._columns = f.smaller(f.integer("sub", length, self._left), COLUMNS)

    def _walk(self, at: int) -> tuple[str, str]:
        """Return an array's walk, and whether it has one."""
        walk = self.function.field("%descriptor", self._layout.walks + at, "ptr")
        return walk, self.function.let(f"icmp ne ptr {walk}, null")

    def _copy(self, at: int, outward: bool) -> None:
        f, element = self.function, STORED[self._buffers[at].dtype]
        walk, strided = self._walk(at)
        base = f.field("%descriptor", self._layout.addresses + at, "ptr")
        with f.when(strided), f.loop(0, self._columns) as column:
            stride = f.field(walk, 3)
            offset = f.integer("mul", f.integer("add", self._left, column.index), stride)
            first = f.element(f.element(base, offset, "i8"), self._top, element)
            staged = f.element(self._stages[at], column.index, element)
            ahead = f.element(first, f.integer("mul", stride, _AHEAD), "i8")
            for row in (0, ROWS - 1):
                hints = ("i32", 0), ("i32", 3), ("i32", 1)
                f.call("void", "llvm.prefetch.p0", ("ptr", f.element(ahead, row, element)), *hints)

            def move(row: str | int) -> None:
                ends = (
                    f.element(first, row, element),
                    f.element(staged, f.integer("mul", row, _PITCH), element),
                )
                source, target = ends[:: -1 if outward else 1]
                f.do(f"store {element} {f.let(f'load {element}, ptr {source}')}, ptr {target}")

            with f.when(f.integer("icmp eq", self._rows, ROWS)):
                for row in range(ROWS):
                    move(row)
            with f.when(f.integer("icmp ne", self._rows, ROWS)), f.loop(0, self._rows) as each:
                move(each.index)

    def _describe(self, row: str) -> None:
        f, layout = self.function, self._layout

        def put(place: int, kind: str, value: str | int) -> None:
            f.do(f"store {kind} {value}, ptr {f.element(self._own, place)}")

        put(layout.extents, "i64", self._columns)
        put(layout.tile_sizes, "i64", self._columns)
        put(layout.tile_counts, "i64", 1)
        start = f.integer("mul", f.integer("add", self._top, row), self._length)
        start = f.integer("add", start, self._left)
        for at, (_, dtype, axes, *_) in enumerate(self._buffers):
            place = f.field("%descriptor", layout.addresses + at, "ptr")
            if dtype in IN_BLOCKS:
                place = f.element(
                    place, f.integer("mul", f.integer("udiv", start, BLOCK), BLOCK_BYTES), "i8"
                )
            elif axes:
                place = f.element(place, start, "i8" if dtype == "index" else STORED[dtype])
            if at in self._stages:
                staged = f.element(self._stages[at], f.integer("mul", row, _PITCH), STORED[dtype])
                place = f.let(f"select i1 {self._walk(at)[1]}, ptr {staged}, ptr {place}")
            put(layout.addresses + at, "ptr", place)
            put(layout.walks + at, "i64", 0)


def print_rectangles(name: str, sweep: str, kernel: Kernel) -> Function:
    """Return a function like `sweep`, which calls that."""
    return _Printer(name, sweep, kernel).function
