"""Run a sweep on transposed arrays, a band of rows at a time.

Blocks and sums follow the order of the indices, in which such an array's neighbours lie far apart.
So a run of tiles is transposed into memory of its own, where the ordinary sweep takes them as if
the array were contiguous. The first tile of a band does the work of all.
"""

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.llvm.tiles import Tiles
from polyopt.compiler.llvm.transfers import call_transfer, transposed_width
from polyopt.compiler.llvm.writer import Function, module
from polyopt.compiler.loops import Kernel, Sweep
from polyopt.model.arrays import FLOAT_SIZES

# Each column of a band may lie in a page of its own, and more rows spread the cost of reaching it.
_ROWS, _FEWEST_ROWS = 128, 16
_ELEMENTS = 2**19  # A band of long rows has fewer, so that it stays in cache.
_MOST_ELEMENTS = 2**22  # Beyond this, the sweep copies a segment at a time.
_LINE = 64  # bytes


def transposable(kernel: Kernel, sweep: Sweep) -> list[int]:
    """Return the buffers of a sweep that a band can hold."""
    loaded = [each.source for each in sweep.instructions if each.op == "load"]
    used = sorted({*loaded, *dict(sweep.writes)})
    return [at for at in used if kernel.is_full(at) and kernel.buffers[at].dtype in FLOAT_SIZES]


class _BandPrinter:
    def __init__(self, name: str, inner: int, kernel: Kernel, sweep: Sweep) -> None:
        self.function = f = Function(f"@{name}(ptr %descriptor, i64 %tile, ptr %numbers)")
        self._kernel, self._sweep, self._layout = kernel, sweep, DescriptorLayout.of(kernel)
        self._inner = f.let(f"inttoptr i64 {inner} to ptr")
        self._own = f.let(f"alloca [{self._layout.width} x i64]")  # the band's descriptor
        self._tiles = Tiles(f, kernel, sweep)
        self._sizes = {
            at: FLOAT_SIZES[kernel.buffers[at].dtype] for at in transposable(kernel, sweep)
        }
        self._walks = {
            at: f.field("%descriptor", self._layout.walks + at, "ptr") for at in self._sizes
        }
        self._widths = {
            at: transposed_width(f, self._walks[at], size) for at, size in self._sizes.items()
        }
        length = self._tiles_in_a_band()
        with f.when(f.integer("icmp eq", length, 0)):
            f.do(f"call void {self._inner}(ptr %descriptor, i64 %tile, ptr %numbers)")
        with f.when(f.integer("icmp ne", length, 0)):
            total = self._tiles.product(self._tiles.counts, self._tiles.axes)
            with f.when(f.integer("icmp eq", f.integer("urem", "%tile", length), 0)):
                self._print_band(f.smaller(f.integer("add", "%tile", length), total))

    def _tiles_in_a_band(self) -> str:
        """Return 0 for a tensor that has no bands."""
        f, tiles, axes = self.function, self._tiles, self._tiles.axes
        # The fewest tiles that leave no gaps span all axes after the first on which a tile is long.
        count, elements = "1", "1"
        for at, axis in reversed(list(enumerate(axes))):
            long, later = f.integer("icmp sgt", tiles.sizes[axis], 1), axes[at + 1 :]
            spanned = f.integer("mul", tiles.sizes[axis], tiles.product(tiles.extents, later))
            count = f.choose(long, tiles.product(tiles.counts, later), count)
            elements = f.choose(long, spanned, elements)
        width = "0"
        for each in self._widths.values():
            width = f.larger(width, each)
        wanted = f.smaller(f.integer("mul", width, _ROWS), _ELEMENTS)
        wanted = f.larger(wanted, f.integer("mul", width, _FEWEST_ROWS))
        runs = f.integer("udiv", f.integer("add", wanted, f.integer("sub", elements, 1)), elements)
        fits = f.integer("icmp sle", f.integer("mul", runs, elements), _MOST_ELEMENTS)
        return f.choose(fits, f.integer("mul", runs, count), 0)

    def _first_element(self, tile: str) -> str:
        tiles = self._tiles
        place = tiles.flat(tiles.corner(tile), tiles.extents, tiles.axes)
        return self.function.smaller(place, tiles.product(tiles.extents, tiles.axes))

    def _print_band(self, end: str) -> None:
        f, layout, start = self.function, self._layout, self._first_element("%tile")
        length = f.integer("sub", self._first_element(end), start)
        room = f.integer("and", f.integer("add", length, _LINE - 1), -_LINE)
        needed = f.integer("add", f.integer("mul", room, sum(self._sizes.values())), _LINE)
        memory = f.call("ptr", "malloc", ("i64", needed))
        address = f.let(f"ptrtoint ptr {memory} to i64")
        free = f.element(memory, f.integer("and", f.integer("sub", 0, address), _LINE - 1), "i8")
        f.copy(self._own, "%descriptor", 8 * layout.width)
        loaded = {each.source for each in self._sweep.instructions if each.op == "load"}
        written = []
        for at, size in self._sizes.items():
            held = f.integer("icmp ne", f.smaller(self._widths[at], address), 0)
            array = f.field("%descriptor", layout.addresses + at, "ptr")
            ends = array, self._walks[at], free, start, length
            with f.when(held):
                if at in loaded:
                    call_transfer(f, *ends, outward=False)
                origin = f.element(free, f.integer("mul", start, -size), "i8")
                f.do(f"store ptr {origin}, ptr {f.element(self._own, layout.addresses + at)}")
                f.do(f"store ptr null, ptr {f.element(self._own, layout.walks + at)}")
            if at in dict(self._sweep.writes):
                written.append((held, ends))
            free = f.element(free, f.integer("mul", room, size), "i8")
        with f.loop("%tile", end) as tile:
            f.do(f"call void {self._inner}(ptr {self._own}, i64 {tile.index}, ptr %numbers)")
        for held, ends in written:
            with f.when(held):
                call_transfer(f, *ends, outward=True)
        f.call("void", "free", ("ptr", memory))


def print_bands(name: str, inner: int, kernel: Kernel, sweep: Sweep) -> str:
    """Return a function that stands in for the sweep's own, whose address is `inner`."""
    return module([_BandPrinter(name, inner, kernel, sweep).function])
