"""Print each sweep as a function that processes one tile of one tensor.

A function takes the tensor's descriptor, the tile's number and the update's numbers. It walks the
tile in the order of the indices, whatever the strides, so equal arrays give equal sums. An array
that is not contiguous passes through a buffer on the stack, a segment at a time.

A reduction adds each tile into a float64 slab that no other tile on the reduced axes shares.
Whoever uses the result combines the slabs in order, so threads cannot change it.
"""

import functools
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.llvm.rectangles import print_rectangles, takes_rectangles
from polyopt.compiler.llvm.vectors import LANES, STORED, Vectors, type_of
from polyopt.compiler.llvm.writer import Function, module
from polyopt.compiler.loops import Axes, Buffer, Instruction, Kernel, Sweep
from polyopt.model.quantize import BLOCK, BLOCK_BYTES, IN_BLOCKS

SEGMENT = 1024  # elements
_PREFETCH_BYTES = 2048
_SHORT = 1024  # elements

_COMBINE = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
_IDENTITY = {"add": "0.0", "maximum": "0xFFF0000000000000", "minimum": "0x7FF0000000000000"}


class _Vector(NamedTuple):
    """Some neighbouring elements: their place in the segment, and the values known of them."""

    lane: str
    mask: str | None
    values: dict[int, str]


def _interleaves(kernel: Kernel) -> bool:
    """Whether to spare bfloat16 its shuffles. Stochastic rounding leaves no time for them."""
    wide = {each.dtype for each in kernel.buffers if each.axes}
    return kernel.is_elementwise and {"index", "bfloat16"} <= wide <= {
        "index",
        "bfloat16",
        *IN_BLOCKS,
    }


class _SweepPrinter:
    def __init__(self, name: str, kernel: Kernel, sweep: Sweep) -> None:
        self.function = f = Function(f"@{name}(ptr %descriptor, i64 %tile, ptr %numbers)")
        self.vectors = Vectors(f, _interleaves(kernel))
        self.buffers, self.sweep = kernel.buffers, sweep
        self.inner = sweep.axes[-1] if sweep.axes else None
        self.writes = dict(sweep.writes)
        self.loaded = {each.source for each in sweep.instructions if each.op == "load"}
        combined = {each.source for each in sweep.instructions if each.op == "combine"}
        used = sorted(self.loaded | combined | self.writes.keys())

        layout = DescriptorLayout.of(kernel)
        self.extents = {
            axis: f.field("%descriptor", layout.extents + axis) for axis in range(kernel.rank)
        }
        self.counts = {
            axis: f.field("%descriptor", layout.tile_counts + axis) for axis in self.extents
        }
        self.sizes = {axis: f.field("%descriptor", layout.tile_sizes + axis) for axis in sweep.axes}
        self.bases = {at: f.field("%descriptor", layout.addresses + at, "ptr") for at in used}
        full = [
            at
            for at in used
            if self.buffers[at].role == "array" and len(self.buffers[at].axes) == kernel.rank > 0
        ]
        self.stages = {
            at: (
                f.field("%descriptor", layout.walks + at, "ptr"),
                f.let(f"alloca [{SEGMENT + LANES} x {STORED[self.buffers[at].dtype]}], align 64"),
            )
            for at in full
            if self.buffers[at].dtype not in IN_BLOCKS
        }
        self.width = BLOCK if kernel.has_blocks and full else LANES  # of one round of the loop
        # The processor's own prefetcher keeps too little in flight. What follows a short tensor,
        # such as one row of a table, is of no use.
        self.prefetched = [
            at
            for at in full
            if at in self.loaded and self.buffers[at].dtype not in ("index", "scale")
        ]
        short = f.integer("icmp sle", self._product(self.extents.values()), _SHORT)
        self.ahead = f.let(f"select i1 {short}, i64 0, i64 {_PREFETCH_BYTES}")
        # Reductions along the innermost axis stay in registers until a segment ends.
        self.folded = [at for at in self.writes if self.inner in self.buffers[at].reduced]
        self._print_tile()

    def _product(self, factors: Iterable[str]) -> str:
        result = "1"
        for factor in factors:
            result = self.function.integer("mul", result, factor)
        return result

    def _flat(self, axes: Axes, index: Mapping[int, str], lengths: Mapping[int, str]) -> str:
        f, result = self.function, "0"
        for axis in axes:
            result = f.integer("add", f.integer("mul", result, lengths[axis]), index[axis])
        return result

    def _slab(self, buffer: Buffer, base: str, number: str) -> str:
        size = self._product(self.extents[axis] for axis in buffer.axes)
        return self.function.element(base, self.function.integer("mul", number, size))

    def _print_tile(self) -> None:
        f, rest, position = self.function, "%tile", {}
        for axis in reversed(self.sweep.axes):
            position[axis] = f.integer("urem", rest, self.counts[axis])
            rest = f.integer("udiv", rest, self.counts[axis])
        for at in self.writes:
            buffer = self.buffers[at]
            if buffer.role == "partial":
                slab = self._flat(buffer.reduced, position, self.counts)
                self.bases[at] = self._slab(buffer, self.bases[at], slab)

        # A sweep with no axes has one tile, numbered 0, of one element. LLVM 22 must not see
        # that: it turns a 16-bit store under a constant mask into one of 32 bits.
        index, length = {}, f.integer("add", "%tile", 1)
        with ExitStack() as loops:
            for axis in self.sweep.axes:
                start = f.integer("mul", position[axis], self.sizes[axis])
                stop = f.smaller(f.integer("add", start, self.sizes[axis]), self.extents[axis])
                step = SEGMENT if axis == self.inner else 1
                index[axis] = loops.enter_context(f.loop(start, stop, step)).index
                if axis == self.inner:
                    length = f.smaller(f.integer("sub", stop, index[axis]), SEGMENT)
            self._print_segment(index, length)

    def _transfer(self, at: int, offset: str, length: str, outward: bool) -> None:
        f, (walk, stage) = self.function, self.stages[at]
        with f.when(f.let(f"icmp ne ptr {walk}, null")):
            pointers = f"ptr {self.bases[at]}, ptr {walk}, ptr {stage}"
            numbers = f"i64 {offset}, i64 {length}, i64 {int(outward)}"
            f.do(f"call void {f.field(walk, 0, 'ptr')}({pointers}, {numbers})")

    def _element(self, at: int, start: str, index: str) -> str:
        """Return the place of an element. For codes and scales, `start` is that of a block."""
        f, dtype = self.function, self.buffers[at].dtype
        if dtype not in IN_BLOCKS:
            return f.element(start, index, "i8" if dtype == "index" else STORED[dtype])
        block = f.integer("mul", f.integer("udiv", index, BLOCK), BLOCK_BYTES)
        return f.element(start, block, "i8")

    def _print_invariants(self, pointers: Mapping[int, str]) -> dict[int, str]:
        """Return the values that all elements of a segment share."""
        f, vectors, known = self.function, self.vectors, dict[int, str]()
        for at, each in enumerate(self.sweep.instructions):
            if each.op == "number":
                number = vectors.load_one(f.element("%numbers", each.source), "float64")
                known[at] = vectors.convert(number, "float64", each.dtype)
            elif each.op == "constant":
                known[at] = vectors.with_bits(each.source, each.dtype)
            elif each.op == "load" and self.inner not in self.buffers[each.source].axes:
                pointer, dtype = pointers[each.source], self.buffers[each.source].dtype
                known[at] = (
                    self._index(pointer) if dtype == "index" else vectors.load_one(pointer, dtype)
                )
            elif each.arguments and all(argument in known for argument in each.arguments):
                known[at] = self._print_operation(each, known)
        return known

    def _index(self, pointer: str) -> str:
        return self.vectors.counting(self.function.let(f"ptrtoint ptr {pointer} to i64"))

    def _stage_index(self, pointer: str, stage: str, direct: str, length: str) -> None:
        """Leave the index in the order of the lanes. Unless it is `direct`, it is on the stage."""
        f, kind = self.function, type_of("int32")
        with f.when(direct), f.loop(0, length, LANES) as run:
            places = self._index(f.element(pointer, run.index, "i8"))
            f.do(f"store {kind} {places}, ptr {f.element(stage, run.index, 'i32')}")
        with f.when(f.let(f"xor i1 {direct}, true")), f.loop(0, length, LANES) as run:
            target = f.element(stage, run.index, "i32")
            places = self.vectors.in_lanes(f.let(f"load {kind}, ptr {target}"), "i32")
            f.do(f"store {kind} {places}, ptr {target}")

    def _print_segment(self, index: Mapping[int, str], length: str) -> None:
        f, vectors = self.function, self.vectors
        offsets = {at: self._flat(self.buffers[at].axes, index, self.extents) for at in self.bases}
        pointers = {at: self._element(at, base, offsets[at]) for at, base in self.bases.items()}
        for at, (walk, stage) in self.stages.items():
            if at in self.loaded:
                self._transfer(at, offsets[at], length, outward=False)
            direct = f.let(f"icmp eq ptr {walk}, null")
            if self.buffers[at].dtype == "index":  # It has no memory, so it is always staged.
                self._stage_index(pointers[at], stage, direct, length)
                direct = "false"
            pointers[at] = f.let(f"select i1 {direct}, ptr {pointers[at]}, ptr {stage}")

        known = self._print_invariants(pointers)
        folds = [self._fold_of(at) for at in self.folded]
        totals = [vectors.constant(_IDENTITY[op], dtype) for op, dtype in folds]
        kinds, width = [type_of(dtype) for _, dtype in folds], self.width
        whole = f.integer("and", length, -width)
        if self.inner is not None:
            with f.loop(0, whole, width, list(zip(kinds, totals, strict=True))) as body:
                body.following = self._print_round(pointers, known, body.index, None, body.values)
            totals = body.values
        with f.loop(whole, length, width, list(zip(kinds, totals, strict=True))) as tail:
            tail.following = self._print_round(pointers, known, whole, length, tail.values)

        for at, (op, dtype), total in zip(self.folded, folds, tail.values, strict=True):
            wide = vectors.convert(vectors.fold(op, dtype, total), dtype, "float64")
            merged = vectors.apply(op, "float64", vectors.load_one(pointers[at], "float64"), wide)
            vectors.store_one(pointers[at], merged, "float64")
        for at in self.stages:
            if at in self.writes:
                self._transfer(at, offsets[at], length, outward=True)

    def _fold_of(self, at: int) -> tuple[str, str]:
        """Return the operation and the type of the reduction that writes a buffer."""
        buffer, dtype = self.buffers[at], self.sweep.instructions[self.writes[at]].dtype
        # A rule that ignores axes may be given a matrix either way round. The order must not show.
        whole = _COMBINE[buffer.reduction] == "add" and not buffer.axes and len(self.extents) == 1
        return _COMBINE[buffer.reduction], "float64" if whole else dtype

    def _print_round(
        self,
        starts: Mapping[int, str],
        known: Mapping[int, str],
        first: str,
        stop: str | None,
        totals: list[str],
    ) -> list[str]:
        """Print a vector, or a block of them. With `stop`, the elements may end sooner."""
        f, vectors, instructions = self.function, self.vectors, self.sweep.instructions
        pointers = {
            at: f.element(start, first, "i32")
            if self.buffers[at].dtype == "index"
            else self._element(at, start, first)
            for at, start in starts.items()
        }
        running, waiting = dict(zip(self.folded, totals, strict=True)), self.sweep.waiting
        shared, parts = dict(known), []
        for at, each in enumerate(instructions):
            if each.op == "load" and self.buffers[each.source].dtype == "scale":
                shared[at] = vectors.load_one(pointers[each.source], "scale")
        for lane in range(0, self.width, LANES):
            left = stop and f.integer("sub", stop, f.integer("add", first, lane))
            parts.append(_Vector(str(lane), left and vectors.first_lanes(left), dict(shared)))
            early = [at for at in range(len(instructions)) if at not in waiting]
            self._print_vector(pointers, parts[-1], early, running)
        for at in sorted(waiting):
            if (each := instructions[at]).op == "block_max":
                values = [self._or_zero(part, each.arguments[0]) for part in parts]
                larger = functools.partial(vectors.apply, "maximum", "int32")
                shared[at] = vectors.fold("maximum", "int32", functools.reduce(larger, values))
            elif all(argument in shared for argument in each.arguments):
                shared[at] = self._print_operation(each, shared)
        for part in parts if waiting else ():
            part.values.update(shared)
            self._print_vector(pointers, part, sorted(waiting), running)
        for at, source in self.writes.items():
            if self.buffers[at].dtype == "scale":
                vectors.store_one(pointers[at], shared[source], "float32")
        return list(running.values())

    def _or_zero(self, part: _Vector, at: int) -> str:
        """A block's elements beyond the end of the tensor are zeros."""
        if part.mask is None:
            return part.values[at]
        mask = self.vectors.in_lanes(part.mask, "i1")
        return self.vectors.select(mask, part.values[at], "zeroinitializer", type_of("int32"))

    def _print_operation(self, instruction: Instruction, values: Mapping[int, str]) -> str:
        op, dtype, arguments, _ = instruction
        given = self.sweep.instructions[arguments[-1]].dtype
        if op == "convert":
            return self.vectors.convert(values[arguments[0]], given, dtype)
        return self.vectors.apply(op, given, *map(values.__getitem__, arguments))

    def _print_vector(
        self, starts: Mapping[int, str], part: _Vector, places: list[int], running: dict[int, str]
    ) -> None:
        """Print these instructions, and write what they give."""
        f, vectors, (lane, mask, values) = self.function, self.vectors, part
        pointers = {
            at: f.element(start, lane, STORED[self.buffers[at].dtype])
            for at, start in starts.items()
        }
        padded = ("index", *IN_BLOCKS)
        masks = {at: None if self.buffers[at].dtype in padded else mask for at in starts}
        for at in places:
            each = self.sweep.instructions[at]
            if at in values:
                continue
            if each.op == "load":
                pointer = pointers[each.source]
                if mask is None and each.source in self.prefetched:
                    hints = ("i32", 0), ("i32", 3), ("i32", 1)  # to read, into L1, as data
                    ahead = f.element(pointer, self.ahead, "i8")
                    f.call("void", "llvm.prefetch.p0", ("ptr", ahead), *hints)
                dtype = self.buffers[each.source].dtype
                values[at] = vectors.load(pointer, dtype, masks[each.source])
            elif each.op == "combine":
                values[at] = self._print_combine(each, pointers[each.source], mask)
            else:
                values[at] = self._print_operation(each, values)

        for at, source in self.writes.items():
            buffer = self.buffers[at]
            if source not in places or buffer.dtype == "scale":
                continue
            value = self._or_zero(part, source) if buffer.dtype in IN_BLOCKS else values[source]
            if buffer.role == "partial":
                op, dtype = self._fold_of(at)
                value = vectors.convert(value, self.sweep.instructions[source].dtype, dtype)
            if at in running:
                total = vectors.apply(op, dtype, running[at], value)
                running[at] = (
                    vectors.select(mask, total, running[at], type_of(dtype)) if mask else total
                )
                continue
            if buffer.role == "partial":
                earlier = vectors.load(pointers[at], "float64", mask)
                value = vectors.apply(
                    op, "float64", earlier, vectors.convert(value, dtype, "float64")
                )
            vectors.store(pointers[at], value, buffer.dtype, masks[at])

    def _print_combine(self, instruction: Instruction, pointer: str, mask: str | None) -> str:
        f, vectors, buffer = self.function, self.vectors, self.buffers[instruction.source]
        op = _COMBINE[buffer.reduction]
        slabs = self._product(self.counts[axis] for axis in buffer.reduced)
        first = [(type_of("float64"), vectors.constant(_IDENTITY[op], "float64"))]
        with f.loop(0, slabs, carried=first) as loop:
            part = vectors.load(self._slab(buffer, pointer, loop.index), "float64", mask)
            loop.following = [vectors.apply(op, "float64", loop.values[0], part)]
        total = loop.values[0]
        if buffer.reduction == "mean":
            count = self._product(self.extents[axis] for axis in buffer.reduced)
            divisor = vectors.splat(f.let(f"sitofp i64 {count} to double"), "double")
            total = vectors.apply("divide", "float64", total, divisor)
        return vectors.convert(total, "float64", instruction.dtype)


def print_sweeps(kernel: Kernel, names: Iterable[str]) -> str:
    """Return a module with one function for each sweep."""
    if takes_rectangles(kernel):
        (name,), (sweep,) = names, kernel.sweeps
        inner = _SweepPrinter(f"{name}_run", kernel, sweep).function
        return module([inner, print_rectangles(name, f"{name}_run", kernel)])
    pairs = zip(names, kernel.sweeps, strict=True)
    return module([_SweepPrinter(name, kernel, sweep).function for name, sweep in pairs])
