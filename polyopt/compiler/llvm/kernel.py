"""Print each sweep as a function that processes one tile of one tensor.

A function takes the tensor's descriptor, the tile's number and the update's numbers. It walks the
tile in the order of the indices, whatever the strides, so equal arrays give equal sums. An array
that is not contiguous passes through a buffer on the stack, a segment at a time.

A reduction adds each tile into a float64 slab that no other tile on the reduced axes shares.
Whoever uses the result combines the slabs in order, so threads cannot change it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.llvm.phases import needed, phases
from polyopt.compiler.llvm.staging import stage_blocks, stage_broadcast, stage_index
from polyopt.compiler.llvm.tiles import Tiles
from polyopt.compiler.llvm.transfers import call_transfer
from polyopt.compiler.llvm.vectors import LANES, STORED, Vectors, type_of
from polyopt.compiler.llvm.writer import Function, module
from polyopt.compiler.loops import Buffer, Instruction, Kernel, Sweep
from polyopt.model.quantize import BLOCK, BLOCK_BYTES, IN_BLOCKS

SEGMENT = 1024  # elements
_PREFETCH_BYTES = 256  # On Zen 3, 2048 is slower than no prefetching at all.
_SHORT = 1024  # elements

_COMBINE = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
_IDENTITY = {"add": "0.0", "maximum": "0xFFF0000000000000", "minimum": "0x7FF0000000000000"}

# It prints one round of a loop, given its first element, its mask and the values that it carries.
_Body = Callable[[str, str | None, list[str]], list[str]]


def _interleaves(kernel: Kernel) -> bool:
    """Whether to spare bfloat16 its shuffles, which wider arrays would need instead."""
    wide = {each.dtype for each in kernel.buffers if each.axes}
    return kernel.is_elementwise and wide - {"index", *IN_BLOCKS} == {"bfloat16"}


class _SweepPrinter:
    def __init__(self, name: str, kernel: Kernel, sweep: Sweep) -> None:
        self.function = f = Function(f"@{name}(ptr %descriptor, i64 %tile, ptr %numbers)")
        self.vectors = Vectors(f, _interleaves(kernel))
        self.kernel, self.buffers, self.sweep = kernel, kernel.buffers, sweep
        self.inner = sweep.axes[-1] if sweep.axes else None
        self.is_flat = kernel.is_flat(sweep)
        # A row may begin within a block. Codes and scales then come by way of a stage.
        self.in_blocks = IN_BLOCKS if self.is_flat or kernel.rank < 2 else ()
        self.writes = dict(sweep.writes)
        self.loaded = {each.source for each in sweep.instructions if each.op == "load"}
        combined = {each.source for each in sweep.instructions if each.op == "combine"}
        used = sorted(self.loaded | combined | self.writes.keys())

        layout, self.tiles = DescriptorLayout.of(kernel), Tiles(f, kernel, sweep)
        self.bases = {at: f.field("%descriptor", layout.addresses + at, "ptr") for at in used}
        full = [at for at in used if kernel.is_full(at)]
        self.walks = {
            at: f.field("%descriptor", layout.walks + at, "ptr")
            for at in full
            if self.buffers[at].dtype not in IN_BLOCKS
        }
        self.stages = {
            at: self._on_stack(self.buffers[at].dtype)
            for at in (filter(self._varies, used) if self.is_flat else full)
            if self.buffers[at].dtype not in self.in_blocks
        }
        self.invariants = self._find_invariants()
        self.phases = phases(kernel, sweep, self.invariants)
        self.kept = {
            at: self._on_stack(sweep.instructions[at].dtype)
            for at in (*self.phases.by_element, *self.phases.by_block)
        }
        self.prefetched = [at for at in full if self.buffers[at].dtype not in ("index", "scale")]
        # What follows a short tensor, such as one row of a table, is of no use.
        short = f.integer("icmp sle", self._elements(range(kernel.rank)), _SHORT)
        self.ahead = f.choose(short, 0, _PREFETCH_BYTES)
        # Reductions along the innermost axis stay in registers until a segment ends.
        self.folded = [at for at in self.writes if self.inner in self.buffers[at].reduced]
        self._print_tile()

    def _on_stack(self, dtype: str) -> str:
        return self.function.let(f"alloca [{SEGMENT + 2 * BLOCK} x {STORED[dtype]}], align 64")

    def _varies(self, at: int) -> bool:
        """Whether the elements of a segment may have different elements of a buffer."""
        axes = self.buffers[at].axes
        return bool(axes) if self.is_flat else self.inner in axes

    def _find_invariants(self) -> list[int]:
        """Return the values that all elements of a segment share."""
        found: dict[int, None] = {}
        for at, (op, _, arguments, source) in enumerate(self.sweep.instructions):
            varies = op in ("combine", "block_max") or (op == "load" and self._varies(source))
            if not varies and all(each in found for each in arguments):
                found[at] = None
        return list(found)

    def _elements(self, axes: Iterable[int]) -> str:
        return self.tiles.product(self.tiles.extents, axes)

    def _slab(self, buffer: Buffer, base: str, number: str) -> str:
        f = self.function
        return f.element(base, f.integer("mul", number, self._elements(buffer.axes)))

    def _print_tile(self) -> None:
        f, tiles = self.function, self.tiles
        position, corner = tiles.index("%tile", tiles.counts, tiles.axes), tiles.corner("%tile")
        for at in self.writes:
            buffer = self.buffers[at]
            if buffer.role == "partial":
                slab = tiles.flat(position, tiles.counts, buffer.reduced)
                self.bases[at] = self._slab(buffer, self.bases[at], slab)

        # A sweep with no axes has one tile, numbered 0, of one element. LLVM 22 must not see
        # that: it turns a 16-bit store under a constant mask into one of 32 bits.
        index, length = {}, f.integer("add", "%tile", 1)
        with ExitStack() as loops:
            for axis, start in corner.items():
                stop = f.smaller(f.integer("add", start, tiles.sizes[axis]), tiles.extents[axis])
                step = SEGMENT if axis == tiles.axes[-1] else 1
                index[axis] = loops.enter_context(f.loop(start, stop, step)).index
                length = f.smaller(f.integer("sub", stop, index[axis]), step)
            self._print_segment(index, length)

    def _transfer(self, at: int, start: str, length: str, outward: bool) -> None:
        f, walk = self.function, self.walks[at]
        with f.when(f.let(f"icmp ne ptr {walk}, null")):
            call_transfer(f, self.bases[at], walk, self.stages[at], start, length, outward)

    def _element(self, at: int, start: str, index: str) -> str:
        """Return the place of an element. For what lies in blocks, `start` is that of a block."""
        f, dtype = self.function, self.buffers[at].dtype
        if dtype not in self.in_blocks:
            return f.element(start, index, STORED[dtype])
        blocks = f.integer("udiv", index, BLOCK)
        if dtype == "scale":
            return f.element(start, f.integer("mul", blocks, BLOCK_BYTES), "i8")
        scales = f.integer("mul", blocks, BLOCK_BYTES - BLOCK)
        return f.element(start, f.integer("add", index, scales), "i8")

    def _locate(self, at: int, index: Mapping[int, str], start: str, length: str) -> str:
        """Return where a segment finds a buffer, whose stage is filled if need be."""
        f, tiles, buffer, base = self.function, self.tiles, self.buffers[at], self.bases[at]
        if not self.kernel.is_full(at) and at not in self.stages:
            return self._element(at, base, tiles.flat(index, tiles.extents, buffer.axes))
        if buffer.dtype in self.in_blocks:
            return self._element(at, base, start)
        stage = self.stages[at]
        if buffer.dtype in IN_BLOCKS:
            return stage_blocks(self.vectors, buffer.dtype, base, stage, start, length)
        if at not in self.walks:
            ends = base, stage
            stage_broadcast(self.vectors, tiles, self.sweep.axes, buffer, ends, start, length)
            return stage
        if at in self.loaded:
            self._transfer(at, start, length, outward=False)
        direct = f.let(f"icmp eq ptr {self.walks[at]}, null")
        if buffer.dtype == "index":  # It has no memory, so it is always staged.
            stage_index(self.vectors, f.element(base, start, "i8"), stage, direct, length)
            return stage
        return f.choose(direct, self._element(at, base, start), stage, "ptr")

    def _print_invariants(self, pointers: Mapping[int, str]) -> dict[int, str]:
        f, vectors, known = self.function, self.vectors, dict[int, str]()
        for at in self.invariants:
            each = self.sweep.instructions[at]
            if each.op == "number":
                number = vectors.load_one(f.element("%numbers", each.source), "float64")
                known[at] = vectors.convert(number, "float64", each.dtype)
            elif each.op == "constant":
                known[at] = vectors.with_bits(each.source, each.dtype)
            elif each.op != "load":
                known[at] = self._print_operation(each, known)
            elif (dtype := self.buffers[each.source].dtype) == "index":
                known[at] = vectors.counting(f.let(f"ptrtoint ptr {pointers[each.source]} to i64"))
            else:
                known[at] = vectors.load_one(pointers[each.source], dtype)
        return known

    def _print_segment(self, index: Mapping[int, str], length: str) -> None:
        f, vectors = self.function, self.vectors
        start = self.tiles.flat(index, self.tiles.extents, self.tiles.axes)
        pointers = {at: self._locate(at, index, start, length) for at in self.bases}
        known = self._print_invariants(pointers)
        if self.phases.by_element:
            self._print_loop(functools.partial(self._print_early, pointers, known), length, [])
        if self.phases.by_block:
            self._print_maxima(known, length)

        folds = [self._fold_of(at) for at in self.folded]
        firsts = [(type_of(dtype), vectors.constant(_IDENTITY[op], dtype)) for op, dtype in folds]
        totals = self._print_loop(
            functools.partial(self._print_late, pointers, known), length, firsts
        )
        for at, (op, dtype), total in zip(self.folded, folds, totals, strict=True):
            wide = vectors.convert(vectors.fold(op, dtype, total), dtype, "float64")
            merged = vectors.apply(op, "float64", vectors.load_one(pointers[at], "float64"), wide)
            vectors.store_one(pointers[at], merged, "float64")
        for at, source in self.writes.items():
            if at in self.walks:
                self._transfer(at, start, length, outward=True)
            elif self.buffers[at].dtype == "scale":  # The old ones were needed until now.
                with f.loop(0, length, BLOCK) as block:
                    target = self._element(at, pointers[at], block.index)
                    vectors.store_one(target, self._take(source, block.index), "float32")

    def _fold_of(self, at: int) -> tuple[str, str]:
        """Return the operation and the type of the reduction that writes a buffer."""
        buffer, dtype = self.buffers[at], self.sweep.instructions[self.writes[at]].dtype
        # A rule that ignores axes may be given a matrix either way round. The order must not show.
        whole = _COMBINE[buffer.reduction] == "add" and not buffer.axes and self.kernel.rank == 1
        return _COMBINE[buffer.reduction], "float64" if whole else dtype

    def _print_loop(self, body: _Body, length: str, carried: list[tuple[str, str]]) -> list[str]:
        """Print a loop over a segment's whole vectors, and then the rest under a mask."""
        f, whole = self.function, self.function.integer("and", length, -LANES)
        if self.inner is not None:
            with f.loop(0, whole, LANES, carried) as loop:
                loop.following = body(loop.index, None, loop.values)
            carried = [(kind, x) for (kind, _), x in zip(carried, loop.values, strict=True)]
        with f.loop(whole, length, LANES, carried) as tail:
            mask = self.vectors.first_lanes(f.integer("sub", length, whole))
            tail.following = body(whole, mask, tail.values)
        return tail.values

    def _kept_at(self, at: int, element: str) -> str:
        f = self.function
        place = f.integer("udiv", element, BLOCK) if at in self.phases.by_block else element
        return f.element(self.kept[at], place, STORED[self.sweep.instructions[at].dtype])

    def _take(self, at: int, element: str) -> str:
        """Load what an earlier loop has kept."""
        pointer, dtype = self._kept_at(at, element), self.sweep.instructions[at].dtype
        if at in self.phases.by_block:
            return self.vectors.load_one(pointer, dtype)
        return self.function.let(f"load {type_of(dtype)}, ptr {pointer}")

    def _or_zero(self, value: str, mask: str | None) -> str:
        """A block's elements beyond the end of the tensor are zeros."""
        if mask is None:
            return value
        lanes = self.vectors.in_lanes(mask, "i1")
        return self.vectors.select(lanes, value, "zeroinitializer", type_of("int32"))

    def _print_early(
        self,
        starts: Mapping[int, str],
        known: Mapping[int, str],
        first: str,
        mask: str | None,
        totals: list[str],
    ) -> list[str]:
        values = dict(known)
        self._print_values(starts, values, self.phases.by_element, first, mask)
        for at in self.phases.by_element:
            dtype = self.sweep.instructions[at].dtype
            value = self._or_zero(values[at], mask) if dtype == "int32" else values[at]
            self.function.do(f"store {type_of(dtype)} {value}, ptr {self._kept_at(at, first)}")
        return totals

    def _print_maxima(self, known: Mapping[int, str], length: str) -> None:
        f, vectors, instructions = self.function, self.vectors, self.sweep.instructions
        sources = {at: x.arguments[0] for at, x in enumerate(instructions) if x.op == "block_max"}
        filled = f.integer("and", f.integer("add", length, LANES - 1), -LANES)
        with f.loop(
            filled, f.integer("and", f.integer("add", length, BLOCK - 1), -BLOCK), LANES
        ) as pad:
            for at in sources.values():
                f.do(
                    f"store {type_of('int32')} zeroinitializer, ptr {self._kept_at(at, pad.index)}"
                )
        larger = functools.partial(vectors.apply, "maximum", "int32")
        with f.loop(0, length, BLOCK) as block:
            firsts = [f.integer("add", block.index, lane) for lane in range(0, BLOCK, LANES)]
            values = dict(known)
            for at, source in sources.items():
                largest = functools.reduce(larger, [self._take(source, each) for each in firsts])
                values[at] = vectors.fold("maximum", "int32", largest)
            self._print_values({}, values, self.phases.by_block, block.index, None)
            for at in self.phases.by_block:
                vectors.store_one(
                    self._kept_at(at, block.index), values[at], instructions[at].dtype
                )

    def _print_late(
        self,
        starts: Mapping[int, str],
        known: Mapping[int, str],
        first: str,
        mask: str | None,
        totals: list[str],
    ) -> list[str]:
        vectors, running = self.vectors, dict(zip(self.folded, totals, strict=True))
        writes = {at: x for at, x in self.writes.items() if self.buffers[at].dtype != "scale"}
        values = {at: self._take(at, first) for at in self.kept} | dict(known)
        self._print_values(starts, values, writes.values(), first, mask)
        for at, source in writes.items():
            buffer, value = self.buffers[at], values[source]
            pointer = self._element(at, starts[at], first)
            if buffer.role == "partial":
                op, dtype = self._fold_of(at)
                value = vectors.convert(value, self.sweep.instructions[source].dtype, dtype)
            if at in running:
                total = vectors.apply(op, dtype, running[at], value)
                running[at] = (
                    vectors.select(mask, total, running[at], type_of(dtype)) if mask else total
                )
            elif buffer.role == "partial":
                earlier = vectors.load(pointer, "float64", mask)
                value = vectors.convert(value, dtype, "float64")
                vectors.store(
                    pointer, vectors.apply(op, "float64", earlier, value), "float64", mask
                )
            elif buffer.dtype in IN_BLOCKS:
                vectors.store(pointer, self._or_zero(value, mask), buffer.dtype, None)
            else:
                vectors.store(pointer, value, buffer.dtype, mask)
        return list(running.values())

    def _print_values(
        self,
        starts: Mapping[int, str],
        values: dict[int, str],
        wanted: Iterable[int],
        first: str,
        mask: str | None,
    ) -> None:
        """Add the `wanted` to the `values` of the vector that begins at the element `first`."""
        for at in needed(self.sweep, wanted, values):
            each = self.sweep.instructions[at]
            if at in values:
                continue
            if each.op in ("load", "combine"):
                pointer = self._element(each.source, starts[each.source], first)
                read = self._print_load if each.op == "load" else self._print_combine
                values[at] = read(each, pointer, mask)
            else:
                values[at] = self._print_operation(each, values)

    def _print_operation(self, instruction: Instruction, values: Mapping[int, str]) -> str:
        op, dtype, arguments, _ = instruction
        given = self.sweep.instructions[arguments[-1]].dtype
        if op == "convert":
            return self.vectors.convert(values[arguments[0]], given, dtype)
        return self.vectors.apply(op, given, *map(values.__getitem__, arguments))

    def _print_load(self, instruction: Instruction, pointer: str, mask: str | None) -> str:
        f, dtype = self.function, self.buffers[instruction.source].dtype
        if mask is None and instruction.source in self.prefetched:
            f.prefetch(f.element(pointer, self.ahead, "i8"))
        if dtype == "scale" and self.in_blocks:
            return self.vectors.load_one(pointer, dtype)
        is_padded = dtype in ("index", *IN_BLOCKS)
        return self.vectors.load(pointer, dtype, None if is_padded else mask)

    def _print_combine(self, instruction: Instruction, pointer: str, mask: str | None) -> str:
        f, vectors, buffer = self.function, self.vectors, self.buffers[instruction.source]
        op = _COMBINE[buffer.reduction]
        slabs = self.tiles.product(self.tiles.counts, buffer.reduced)
        first = [(type_of("float64"), vectors.constant(_IDENTITY[op], "float64"))]
        with f.loop(0, slabs, carried=first) as loop:
            part = vectors.load(self._slab(buffer, pointer, loop.index), "float64", mask)
            loop.following = [vectors.apply(op, "float64", loop.values[0], part)]
        total = loop.values[0]
        if buffer.reduction == "mean":
            count = self._elements(buffer.reduced)
            divisor = vectors.splat(f.let(f"sitofp i64 {count} to double"), "double")
            total = vectors.apply("divide", "float64", total, divisor)
        return vectors.convert(total, "float64", instruction.dtype)


def print_sweeps(kernel: Kernel, names: Iterable[str]) -> str:
    """Return a module with one function for each sweep."""
    pairs = zip(names, kernel.sweeps, strict=True)
    return module([_SweepPrinter(name, kernel, sweep).function for name, sweep in pairs])
