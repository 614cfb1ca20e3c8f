"""Print a sweep of a kernel that has one axis or none, as every elementwise rule has."""

from polyopt.compiler.cuda.sweep import SweepPrinter, pack_length, product
from polyopt.compiler.sweeps import Kernel


class FlatPrinter(SweepPrinter):
    """A tile is a run of elements, from which the lanes take neighbouring packs."""

    def __init__(self, kernel: Kernel, number: int, grad: int | None) -> None:
        super().__init__(kernel, number, grad)
        say, layout = self.say, self.layout
        self.length = pack_length(kernel) if self.sweep.axes else 1
        if kernel.rank:
            say(f"const int64 extent0 = record[{layout.extents}];")
            say(f"const int64 tiles0 = record[{layout.tile_counts}];")
        self.print_constants()
        for at in self.loaded:
            if not self.is_packed(at):
                dtype = self.buffers[at].dtype
                say(f"const Pack<{dtype}, 1> old{at} = {{*pointer<{dtype}>(base{at})}};")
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
        say, length, size = self.say, self.length, f"record[{self.layout.tile_sizes}]"
        say(f"const int64 start = tile.number * {size}, stop = smaller(start + {size}, extent0);")
        start = f"int64 index = start + lane * {length}"
        with self.block(f"for ({start}; index < stop; index += LANES * {length})"):
            say(f"const int count = smaller(stop - index, {length});")
            for at in filter(self.is_packed, self.loaded):
                load = f"load<{self.buffers[at].dtype}, {length}>"
                say(f"const auto old{at} = {load}(base{at}, walk{at}, index, count);")
            self.print_arithmetic()
            for at in self.stored:
                say(f"store(base{at}, walk{at}, index, count, new{at});")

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
