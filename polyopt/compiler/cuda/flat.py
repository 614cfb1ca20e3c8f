"""Print a sweep of a kernel that has one axis or none, as every elementwise rule has."""

from polyopt.compiler.cuda.sweep import SweepPrinter, pack_length, product
from polyopt.compiler.loops import Kernel
from polyopt.model.quantize import BLOCK, CODES


class FlatPrinter(SweepPrinter):
    """A tile is a run of elements, from which the lanes take neighbouring packs."""

    def __init__(self, kernel: Kernel, number: int, grad: int | None) -> None:
        super().__init__(kernel, number, grad)
        say, layout = self.say, self.layout
        self.length = pack_length(kernel) if self.sweep.axes else 1
        if kernel.rank:
            say(f"const int64 extent0 = descriptor[{layout.extents}];")
            say(f"const int64 tiles0 = descriptor[{layout.tile_counts}];")
        self.print_constants()
        for at in self.loaded:
            if not self.is_packed(at):
                dtype = self.buffers[at].dtype
                value = f"int32(base{at})" if dtype == "index" else f"*pointer<{dtype}>(base{at})"
                say(f"const Pack<{self.type_of(at)}, 1> old{at} = {{{value}}};")
        for at in self.reductions:
            self.print_total(at)
        if self.sweep.axes:
            self._print_run()
        else:
            say("const int count = lane == 0;")
            self.print_arithmetic()
            for at in self.stored:
                say(f"if (count) *pointer<{self.buffers[at].dtype}>(base{at}) = new{at}.at[0];")
        for at in self.reductions:
            say(f"total{at}.at[0] = fold<{self.reducer(at)}>(total{at}.at[0]);")
            say(f"if (lane == 0) pointer<double>(base{at})[tile.number] = total{at}.at[0];")

    def _print_run(self) -> None:
        say, length, size = self.say, self.length, f"descriptor[{self.layout.tile_sizes}]"
        say(f"const int64 start = tile.number * {size}, stop = smaller(start + {size}, extent0);")
        start = f"int64 index = start + lane * {length}"
        # All lanes must meet to find a block's maximum, even those beyond the end.
        first = f"index - lane * {length}" if self.sweep.waiting else "index"
        with self.block(f"for ({start}; {first} < stop; index += LANES * {length})"):
            say(f"const int count = smaller(stop - index, {length});")
            for at in filter(self.is_packed, self.loaded):
                say(f"const auto old{at} = {self._access('load', at)});")
            self.print_arithmetic()
            for at in self.stored:
                say(f"{self._access('store', at)}, new{at});")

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
