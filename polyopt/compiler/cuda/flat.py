"""Print a sweep of a kernel that has one axis or none, as every elementwise rule has.

A sweep that writes int8 state is printed here whatever its axes, since a block may span rows.
"""

from polyopt.compiler.cuda.sweep import SweepPrinter, flat, pack_length, product
from polyopt.compiler.loops import Kernel
from polyopt.model.quantize import BLOCK, CODES


class FlatPrinter(SweepPrinter):
    """A tile is a run of elements, from which the lanes take neighbouring packs.

    The descriptor has its length in the column `size`.
    """

    def __init__(self, kernel: Kernel, number: int, grad: int | None, size: int) -> None:
        super().__init__(kernel, number, grad)
        say, layout = self.say, self.layout
        self.length = pack_length(kernel) if self.sweep.axes else 1
        for axis in range(kernel.rank):
            say(f"const int64 extent{axis} = descriptor[{layout.extents + axis}];")
            say(f"const int64 tiles{axis} = descriptor[{layout.tile_counts + axis}];")
        self.print_constants()
        for at in self.loaded:
            if not self.is_packed(at):
                dtype = self.buffers[at].dtype
                value = f"int32(base{at})" if dtype == "index" else f"*pointer<{dtype}>(base{at})"
                say(f"const Pack<{self.type_of(at)}, 1> old{at} = {{{value}}};")
        for at in self.reductions:
            self.print_total(at)
        if self.sweep.axes:
            self._print_run(f"descriptor[{size}]")
        else:
            say("const int count = lane == 0;")
            self.print_arithmetic()
            for at in self.stored:
                say(f"if (count) *pointer<{self.buffers[at].dtype}>(base{at}) = new{at}.at[0];")
        for at in self.reductions:
            say(f"total{at}.at[0] = fold<{self.reducer(at)}>(total{at}.at[0]);")
            say(f"if (lane == 0) pointer<double>(base{at})[tile.number] = total{at}.at[0];")

    def _print_run(self, size: str) -> None:
        say, length, axes = self.say, self.length, self.sweep.axes
        say(f"const int64 start = tile.number * {size};")
        say(f"const int64 stop = smaller(start + {size}, {product('extent', axes)});")
        start = f"int64 index = start + lane * {length}"
        # All lanes must meet to find a block's maximum, even those beyond the end.
        first = f"index - lane * {length}" if self.sweep.waiting else "index"
        with self.block(f"for ({start}; {first} < stop; index += LANES * {length})"):
            say(f"const int count = smaller(stop - index, {length});")
            packed = list(filter(self.is_packed, self.loaded))
            small = [at for at in packed if self.buffers[at].axes != axes]
            for at in packed:
                if at not in small:
                    say(f"const auto old{at} = {self._access('load', at)});")
            if small:
                self._print_broadcast(small)
            self.print_arithmetic()
            for at in self.stored:
                say(f"{self._access('store', at)}, new{at});")

    def _print_broadcast(self, buffers: list[int]) -> None:
        """Load packs from buffers that lack some axes. A pack may span rows."""
        say, (*outer, last) = self.say, self.sweep.axes
        for at in buffers:
            say(f"Pack<{self.type_of(at)}, {self.length}> old{at} = {{}};")
        say(f"int64 row = index / extent{last}, index{last} = index % extent{last};")
        with self.each_element():
            for axis in outer:
                rows = f"row / {product('extent', outer[axis + 1 :])}"
                say(f"const int64 index{axis} = {rows}{f' % extent{axis}' if axis else ''};")
            for at in buffers:
                source = f"pointer<{self.type_of(at)}>(base{at})[{flat(self.buffers[at].axes)}]"
                say(f"if (k < count) old{at}.at[k] = {source};")
            say(f"if (++index{last} == extent{last}) index{last} = 0, ++row;")

    def _access(self, verb: str, at: int) -> str:
        """Return a call that loads or stores a pack, less its closing bracket."""
        dtype, length = self.buffers[at].dtype, self.length
        if dtype == "index":
            return f"indices<{length}>(base{at}, walk{at}, index, 1"
        if dtype == "scale":
            return f"{verb}_scale<{BLOCK}, {length}>(base{at}, index, count"
        if dtype in CODES:
            return f"{verb}_codes<{BLOCK}, {dtype}, {length}>(base{at}, index, count"
        return f"{verb}<{dtype}, {length}>(base{at}, walk{at}, index, count"

    def is_packed(self, at: int) -> bool:
        return bool(self.buffers[at].axes)

    def combination(self, at: int) -> str:
        buffer, reducer = self.buffers[at], self.reducer(at)
        # The sweep has no axis, so the lanes have nothing to do but share the slabs.
        slabs = product("tiles", buffer.reduced)
        total = f"fold<{reducer}>(combine<{reducer}>(base{at}, lane, {slabs}, LANES))"
        return total + f" / double{product('extent', buffer.reduced)}" * (
            buffer.reduction == "mean"
        )
