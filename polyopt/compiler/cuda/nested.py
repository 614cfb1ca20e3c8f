"""Print a sweep of a kernel that has several axes, for one order of them in memory.

The loops follow the parameter's memory. A warp's lanes form a grid with a side along each loop,
such as 3 by 3 by 3, so that short axes keep them busy. Lanes beyond the grid share the work of
combining slabs. The grid and the tile come from the tensor's descriptor.
"""

from typing import NamedTuple

from polyopt.compiler.cuda.sweep import SweepPrinter, flat, pack_length, product
from polyopt.compiler.descriptors import NestedLayout
from polyopt.compiler.loops import Axes, Kernel
from polyopt.model.quantize import BLOCK, IN_BLOCKS

_SPREAD_LENGTH = 4


class Loops(NamedTuple):
    """A parameter's loops, numbered from the outermost in memory.

    An axis of the kernel has several if it does not lie in one piece, as with channels last.
    """

    axes: Axes  # for each loop, the kernel's axis that it is part of
    by_index: Axes  # the loops in the order of the indices

    def over(self, axes: Axes) -> Axes:
        return tuple(loop for loop, axis in enumerate(self.axes) if axis in axes)

    def of_buffer(self, kernel: Kernel, at: int) -> Axes:
        """Return a buffer's loops, from the outermost in its own memory."""
        buffer = kernel.buffers[at]
        loops = self.over(buffer.axes)
        if buffer.role == "array" and len(buffer.axes) < kernel.rank:
            return tuple(loop for loop in self.by_index if loop in loops)
        return loops

    def fixed(self, kernel: Kernel, number: int) -> int | None:
        """Return the loop along which a sweep's tile is one grid long, if there is one.

        That is the innermost, if a reduction keeps it: its totals can then stay in registers.
        """
        sweep = kernel.sweeps[number]
        written = [kernel.buffers[at] for at, _ in sweep.writes]
        for last in self.over(sweep.axes)[-1:]:
            if any(each.role == "partial" and self.axes[last] in each.axes for each in written):
                return last
        return None


class Nest(NamedTuple):
    """All that a sweep's code knows of a tensor."""

    loops: Loops
    packed: int = -1  # the loop along which a lane takes several elements at once
    wide: bool = False  # whether they are neighbours, or a side of the grid apart

    def length(self, kernel: Kernel) -> int:
        if self.packed < 0:
            return 1
        return pack_length(kernel) if self.wide else _SPREAD_LENGTH


class NestedPrinter(SweepPrinter):
    def __init__(
        self, kernel: Kernel, number: int, grad: int | None, nest: Nest, layout: NestedLayout
    ) -> None:
        super().__init__(kernel, number, grad)
        self.nest, self.loops, self.length = nest, nest.loops, nest.length(kernel)
        self.own = self.loops.over(self.sweep.axes)
        self.fixed = self.loops.fixed(kernel, number)
        self.outer = [loop for loop in self.own if loop != self.fixed]
        self.depth += 1
        self._print_setup(layout, layout.grids(number))
        self.print_constants()
        if self.fixed is not None:
            self.say(f"const int64 first{self.fixed} = start{self.fixed};")
            self._print_index(self.fixed)
        self._print_loops(0)

    def _print_setup(self, layout: NestedLayout, grids: int) -> None:
        say = self.say
        for loop in range(len(self.loops.axes)):
            say(f"const int64 extent{loop} = descriptor[{layout.extents + loop}];")
        for at in self.combined:
            say(f"const int64 slabs{at} = descriptor[{layout.slabs + at}];")
        say("Side spare = {lane, LANES, 1};")
        say("unsigned rest = tile.number;")
        for loop in reversed(self.own):
            side, size, tiles = (f"descriptor[{grids + 3 * loop + at}]" for at in range(3))
            say(f"const Side side{loop} = take_side(spare, {side});")
            say(f"const unsigned tiles{loop} = {tiles};")
            position = "rest" if loop == self.own[0] else f"take_position(rest, tiles{loop})"
            say(f"const int64 position{loop} = {position};")
            say(f"const int64 start{loop} = position{loop} * {size};")
            say(f"const int64 stop{loop} = smaller(start{loop} + {size}, extent{loop});")
        if self.nest.packed >= 0:
            say(f"const int gap = {1 if self.nest.wide else f'side{self.nest.packed}.lanes'};")

    def _print_index(self, loop: int) -> None:
        apart = self.length if self.nest.wide and loop == self.nest.packed else 1
        self.say(f"const int64 index{loop} = first{loop} + side{loop}.place * {apart};")

    def _print_loops(self, level: int) -> None:
        """Print the loops from this one inwards. All lanes go round them together."""
        begun = [at for at in self.reductions if self._level_of(at) == level]
        for at in begun:
            self.print_total(at)
        if level < len(self.outer):
            loop = self.outer[level]
            first, taken = f"first{loop}", self.length if loop == self.nest.packed else 1
            step = f"{first} += side{loop}.lanes * {taken}"
            with self.block(f"for (int64 {first} = start{loop}; {first} < stop{loop}; {step})"):
                self._print_index(loop)
                self._print_loops(level + 1)
        else:
            self._print_pack()
        for at in begun:
            self._print_deposit(at, level)

    def _level_of(self, at: int) -> int:
        """Return how many loops lie outside a reduction: those up to the last one it keeps."""
        kept = self.loops.over(self.buffers[at].axes)
        return 1 + max((place for place, loop in enumerate(self.outer) if loop in kept), default=-1)

    def _count(self, loops: Axes, *conditions: str) -> str:
        """Return how many of a lane's elements lie within the tile along these loops."""
        packed, count = self.nest.packed, "1"
        if packed in loops:
            count = f"within<{self.length}>(stop{packed} - index{packed}, gap)"
        inside = [f"index{loop} < stop{loop}" for loop in loops if loop != packed]
        return f"({' && '.join([*conditions, *inside])} ? {count} : 0)"

    def _step(self, at: int) -> str:
        """Return how far apart a pack's elements lie in a buffer."""
        if not self.is_packed(at):
            return "0"
        loops = self.loops.of_buffer(self.kernel, at)
        return f"gap * {product('extent', loops[loops.index(self.nest.packed) + 1 :])}"

    def _access(self, verb: str, at: int) -> str:
        """Return a call of `load` or `store`, less its closing bracket."""
        loops = self.loops.of_buffer(self.kernel, at)
        form = f"<{self.buffers[at].dtype}, {self.length_of(at)}>"
        place = f"base{at}, walk{at}, {flat(loops)}"
        if self.buffers[at].dtype == "index":
            return f"indices<{self.length_of(at)}>({place}, {self._step(at)}"
        if (dtype := self.buffers[at].dtype) in IN_BLOCKS:  # They are only loaded here.
            form = f"<{BLOCK}, {self.type_of(at)}, {self.length_of(at)}, {int(dtype != 'scale')}>"
            return f"load_from_blocks{form}(base{at}, {flat(loops)}, {self._step(at)}, count"
        if self.nest.wide and loops[-1:] == (self.nest.packed,):
            return f"{verb}{form}({place}, count"
        return f"{verb}_spread{form}({place}, {self._step(at)}, count"

    def _print_pack(self) -> None:
        say = self.say
        say(f"const int count = {self._count(self.own, 'spare.place == 0')};")
        for at in self.loaded:
            say(f"const auto old{at} = {self._access('load', at)});")
        if self.combined:
            say(f"const int shared = {self._count(self.own, 'spare.place < spare.lanes')};")
        for at in self.combined:
            slabs = f"base{at}, slabs{at}, {product('extent', self.own)}"
            place = f"{flat(self.own)}, {self._step(at)}, shared"
            combine = f"combine_spread<{self.reducer(at)}, {self.length}>"
            say(f"const auto old{at} = {combine}({slabs}, {place}, spare);")
        self.print_arithmetic()
        for at in self.stored:
            say(f"{self._access('store', at)}, new{at});")

    def _print_deposit(self, at: int, level: int) -> None:
        buffer, reducer = self.buffers[at], self.reducer(at)
        kept, reduced = self.loops.over(buffer.axes), self.loops.over(buffer.reduced)
        for loop in reduced:
            self.say(f"fold_along<{reducer}>(total{at}, side{loop});")
        slab = f"{flat(reduced, 'position', 'tiles')} * {product('extent', kept)}"
        count = self._count(kept, "spare.place == 0", *(f"side{x}.place == 0" for x in reduced))
        revisited = [loop for loop in self.outer[:level] if loop in reduced]
        first = " && ".join(f"first{loop} == start{loop}" for loop in revisited) or "true"
        place = f"base{at}, {slab} + {flat(kept)}, {self._step(at)}, {count}"
        self.say(f"deposit<{reducer}>({place}, {first}, total{at});")

    def is_packed(self, at: int) -> bool:
        return self.nest.packed in self.loops.over(self.buffers[at].axes)

    def combination(self, at: int) -> str:
        buffer, total = self.buffers[at], self.element("old", at)
        if buffer.reduction == "mean":
            return f"{total} / double{product('extent', self.loops.over(buffer.reduced))}"
        return total
