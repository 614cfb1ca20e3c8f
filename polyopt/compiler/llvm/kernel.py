"""Print each sweep as a function that processes one tile of one tensor.

A function takes the tensor's record, the tile's number and the update's numbers. It walks the
tile in the order of the indices, whatever the strides, so equal arrays give equal sums. An array
that is not contiguous passes through a buffer on the stack, a segment at a time.

A reduction adds each tile into a float64 slab that no other tile on the reduced axes shares.
Whoever uses the result combines the slabs in order, so threads cannot change it.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack

from polyopt.compiler.llvm.vectors import LANES, STORED, Vectors, type_of
from polyopt.compiler.llvm.writer import Function, module
from polyopt.compiler.records import RecordLayout
from polyopt.compiler.sweeps import Axes, Buffer, Instruction, Kernel, Sweep

SEGMENT = 1024  # elements
_PREFETCH_BYTES = 2048
_SHORT = 1024  # elements

_COMBINE = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
_IDENTITY = {"add": "0.0", "maximum": "0xFFF0000000000000", "minimum": "0x7FF0000000000000"}


class _SweepPrinter:
    def __init__(self, name: str, kernel: Kernel, sweep: Sweep) -> None:
        self.function = f = Function(f"@{name}(ptr %record, i64 %tile, ptr %numbers)")
        self.vectors = Vectors(f)
        self.buffers, self.sweep = kernel.buffers, sweep
        self.inner = sweep.axes[-1] if sweep.axes else None
        self.writes = dict(sweep.writes)
        self.loaded = {each.source for each in sweep.instructions if each.op == "load"}
        combined = {each.source for each in sweep.instructions if each.op == "combine"}
        used = sorted(self.loaded | combined | self.writes.keys())

        layout = RecordLayout.of(kernel)
        self.extents = {
            axis: f.field("%record", layout.extents + axis) for axis in range(kernel.rank)
        }
        self.counts = {axis: f.field("%record", layout.tile_counts + axis) for axis in self.extents}
        self.sizes = {axis: f.field("%record", layout.tile_sizes + axis) for axis in sweep.axes}
        self.bases = {at: f.field("%record", layout.addresses + at, "ptr") for at in used}
        self.stages = {
            at: (
                f.field("%record", layout.walks + at, "ptr"),
                f.let(f"alloca [{SEGMENT} x {STORED[self.buffers[at].dtype]}], align 64"),
            )
            for at in used
            if self.buffers[at].role == "array" and len(self.buffers[at].axes) == kernel.rank > 0
        }
        # The processor's own prefetcher keeps too little in flight. What follows a short tensor,
        # such as one row of a table, is of no use.
        self.prefetched = sorted(self.loaded & self.stages.keys())
        short = f.integer("icmp sle", self._product(self.extents.values()), _SHORT)
        self.ahead = f.let(f"select i1 {short}, i64 0, i64 {_PREFETCH_BYTES}")
        self.numbers = {
            each: self.vectors.convert(
                self.vectors.load_one(f.element("%numbers", each.source), "float64"),
                "float64",
                each.dtype,
            )
            for each in sweep.instructions
            if each.op == "number"
        }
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

    def _print_segment(self, index: Mapping[int, str], length: str) -> None:
        f, vectors = self.function, self.vectors
        offsets = {at: self._flat(self.buffers[at].axes, index, self.extents) for at in self.bases}
        pointers = {
            at: f.element(base, offsets[at], STORED[self.buffers[at].dtype])
            for at, base in self.bases.items()
        }
        for at, (walk, stage) in self.stages.items():
            if at in self.loaded:
                self._transfer(at, offsets[at], length, outward=False)
            direct = f.let(f"icmp eq ptr {walk}, null")
            pointers[at] = f.let(f"select i1 {direct}, ptr {pointers[at]}, ptr {stage}")

        known = self.numbers | {
            each: vectors.load_one(pointers[each.source], self.buffers[each.source].dtype)
            for each in self.sweep.instructions
            if each.op == "load" and self.inner not in self.buffers[each.source].axes
        }
        folds = [self._fold_of(at) for at in self.folded]
        totals = [vectors.constant(_IDENTITY[op], dtype) for op, dtype in folds]
        kinds = [type_of(dtype) for _, dtype in folds]
        whole = f.integer("and", length, -LANES)
        if self.inner is not None:
            with f.loop(0, whole, LANES, list(zip(kinds, totals, strict=True))) as body:
                body.following = self._print_vector(pointers, known, body.index, None, body.values)
            totals = body.values
        with f.loop(whole, length, LANES, list(zip(kinds, totals, strict=True))) as tail:
            mask = vectors.first_lanes(f.integer("sub", length, whole))
            tail.following = self._print_vector(pointers, known, whole, mask, tail.values)

        for at, (op, dtype), total in zip(self.folded, folds, tail.values, strict=True):
            wide = vectors.convert(vectors.fold(op, dtype, total), dtype, "float64")
            merged = vectors.apply(op, "float64", vectors.load_one(pointers[at], "float64"), wide)
            vectors.store_one(pointers[at], merged, "float64")
        for at in self.stages:
            if at in self.writes:
                self._transfer(at, offsets[at], length, outward=True)

    def _fold_of(self, at: int) -> tuple[str, str]:
        """Return the operation and the type of the reduction that writes a buffer."""
        return _COMBINE[self.buffers[at].reduction], self.sweep.instructions[self.writes[at]].dtype

    def _print_vector(
        self,
        starts: Mapping[int, str],
        known: Mapping[Instruction, str],
        lane: str,
        mask: str | None,
        totals: list[str],
    ) -> list[str]:
        vectors, instructions = self.vectors, self.sweep.instructions
        pointers = {
            at: self.function.element(start, lane, STORED[self.buffers[at].dtype])
            for at, start in starts.items()
        }
        for at in self.prefetched if mask is None else ():
            ahead = self.function.element(pointers[at], self.ahead, "i8")
            hints = ("i32", 0), ("i32", 3), ("i32", 1)  # to read, into L1, as data
            self.function.call("void", "llvm.prefetch.p0", ("ptr", ahead), *hints)
        values: list[str] = []
        for each in instructions:
            if each in known:
                value = known[each]
            elif each.op == "load":
                value = vectors.load(pointers[each.source], self.buffers[each.source].dtype, mask)
            elif each.op == "combine":
                value = self._print_combine(each, pointers[each.source], mask)
            else:
                arguments = [values[argument] for argument in each.arguments]
                dtype = instructions[each.arguments[-1]].dtype
                if each.op == "convert":
                    value = vectors.convert(arguments[0], dtype, each.dtype)
                else:
                    value = vectors.apply(each.op, dtype, *arguments)
            values.append(value)

        running = dict(zip(self.folded, totals, strict=True))
        for at, source in self.writes.items():
            buffer, value = self.buffers[at], values[source]
            if at in running:
                op, dtype = self._fold_of(at)
                total = vectors.apply(op, dtype, running[at], value)
                running[at] = (
                    vectors.select(mask, total, running[at], type_of(dtype)) if mask else total
                )
                continue
            if buffer.role == "partial":
                op, dtype = self._fold_of(at)
                earlier = vectors.load(pointers[at], "float64", mask)
                value = vectors.apply(
                    op, "float64", earlier, vectors.convert(value, dtype, "float64")
                )
            vectors.store(pointers[at], value, buffer.dtype, mask)
        return list(running.values())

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
    pairs = zip(names, kernel.sweeps, strict=True)
    return module([_SweepPrinter(name, kernel, sweep).function for name, sweep in pairs])
