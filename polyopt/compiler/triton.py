"""Print each sweep as a Triton kernel, in which one program processes one tile of one tensor.

Every argument is an int64. Tensors are found through the descriptors that the other engines use,
and a reduction leaves each tile's result in a slab of its own, so there are no atomics.

A sweep over all axes is printed twice: for whole, aligned tiles, which Triton then moves 16 bytes
at a time, and with masks and walks for the others.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from polyopt.compiler.descriptors import DescriptorLayout
from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.loops import Axes, Instruction, Kernel
from polyopt.model.arrays import ELEMENT_SIZES, Shape
from polyopt.model.quantize import BLOCK, BLOCK_BYTES, CODES, IN_BLOCKS

TILE = 2048  # elements
THREADS = 256  # Each then has 16 bytes of a tile in half precision.
_PIECES = 4
ARGUMENTS = (
    "descriptors",  # the address of the tensors' descriptors
    "starts",  # ... of each tensor's first tile in this sweep
    "words",  # ... of each gradient's address, the word where its numbers begin, and those numbers
    "scale",  # ... of a float32 by which to divide the gradients
    "skip",  # ... and of one that cancels the step unless it is zero
    "tensors",  # how many there are
    "halvings",  # ... and how many steps a search among them takes
    "first",  # the tile of the first program
)

_FORMS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "negative": "{} * -1.0",  # Some versions subtract from 0, which loses the sign of a zero.
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "maximum": "tl.where(({0} != {0}) | ({0} > {1}), {0}, {1})",  # NaN wins.
    "minimum": "tl.where(({0} != {0}) | ({0} < {1}), {0}, {1})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, {0} + 0.0))",
    "broadcast": "{}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
    "bit_and": "{} & {}",
    "bit_xor": "{} ^ {}",
    "truncate": "({}.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)",
    "round_float16": "{}.to(tl.float16).to(tl.float32)",
    **{op: f"libdevice.{op}({{}}, {{}})" for op in ("pow", "atan2")},
    **{op: f"libdevice.{op}({{}})" for op in ("exp", "log", "tanh")},
}
# In float32, Triton's `/` and `sqrt` are approximate.
_EXACT = {
    ("divide", "float32"): "tl.div_rn({}, {})",
    ("divide", "float64"): "{} / {}",
    ("sqrt", "float32"): "tl.sqrt_rn({})",
    ("sqrt", "float64"): "tl.sqrt({})",
}
# Triton's own conversions to bfloat16 differ among its back ends, so that is handled as bits.
_IN_MEMORY = {"bfloat16": "int16", "bool": "int8", "uint8": "int8", "scale": "float32"}
_UPCAST = {
    "float16": "{}.to(tl.float32)",
    "bfloat16": "({}.to(tl.int32) << 16).to(tl.float32, bitcast=True)",
    "bool": "{} != 0",
    "int8": "{}.to(tl.int32)",
    "uint8": "{}.to(tl.int32) & 255",
}
_MERGE = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}
_IDENTITY = {"add": "0.0", "maximum": 'float("-inf")', "minimum": 'float("inf")'}


class Variant(NamedTuple):
    """All that a kernel's code knows of its tensors and its device."""

    sides: Shape  # a tile's length along each axis
    strided: bool  # whether any array has a walk
    widest: str  # the device's widest float


def tile_sides(extents: Sequence[int]) -> Shape:
    """Return powers of two. There are few choices, since each is compiled separately."""
    sides: list[int] = []
    for extent in reversed(extents[1:]):
        side = next((each for each in (4, 16) if extent <= each), BLOCK)
        sides.insert(0, min(side, TILE // math.prod(sides)))
    return (TILE // math.prod(sides), *sides)[: len(extents)]


def _pointer(address: str, dtype: str = "int64") -> str:
    """The host leaves out an address's top bit, which repeats the one below it."""
    return f"({address} << 1 >> 1).to(tl.pointer_type(tl.{dtype}))"


def _product(factors: Iterable[str]) -> str:
    return f"({' * '.join(factors) or 1})"


def _arange(length: int, at: int, ndim: int) -> str:
    index = ", ".join(":" if each == at else "None" for each in range(ndim))
    return f"tl.arange(0, {length})" + (f"[{index}]" if ndim > 1 else "")


class _SweepPrinter:
    def __init__(self, kernel: Kernel, number: int, grad: int | None, variant: Variant) -> None:
        self.kernel, self.buffers, self.grad, self.variant = kernel, kernel.buffers, grad, variant
        self.sweep = sweep = kernel.sweeps[number]
        self.layout, self.writes = DescriptorLayout.of(kernel), dict(sweep.writes)
        read = {each.source for each in sweep.instructions if each.op in ("load", "combine")}
        self.used = sorted(read | self.writes.keys())
        self.full = [at for at in self.used if kernel.is_full(at)]
        self.lines, self.depth = [f"def sweep{number}({', '.join(ARGUMENTS)}):"], 1
        self._print_search()
        with self.block(f"if (place >= 0) & (tl.load({_pointer('skip', 'float32')}) == 0)"):
            self._print_tile()
            if self.full and variant.sides[-1] >= BLOCK:
                self._print_both_ways()
            else:
                self._print_body()

    def say(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.say(f"{head}:")
        self.depth += 1
        yield
        self.depth -= 1

    def let(self, expression: str) -> str:
        self.say(f"{(name := f't{len(self.lines)}')} = {expression}")
        return name

    def _type(self, dtype: str) -> str:
        return self.variant.widest if dtype == "float64" else dtype

    # Where the tile lies.

    def _print_search(self) -> None:
        say = self.say
        say("tile = first + tl.program_id(0)")
        say(f"firsts = {_pointer('starts')}")
        say(f"table = {_pointer('words')}")
        say("tensor = tensors * 0")
        say("beyond = tensors")
        with self.block("for halving in range(halvings)"):
            say("middle = (tensor + beyond) >> 1")
            say("reached = tl.load(firsts + middle) <= tile")
            say("tensor = tl.where(reached, middle, tensor)")
            say("beyond = tl.where(reached, beyond, middle)")
        say("place = tl.load(table + tensors + tensor)")

    def _print_tile(self) -> None:
        say, layout = self.say, self.layout
        say(f"descriptor = {_pointer('descriptors')} + tensor * {layout.width}")
        say(f"numbers = {_pointer('(words + 8 * place)', self.variant.widest)}")
        for axis in range(self.kernel.rank):
            say(f"extent{axis} = tl.load(descriptor + {layout.extents + axis})")
            say(f"tiles{axis} = tl.load(descriptor + {layout.tile_counts + axis})")
        rest = self.let("tile - tl.load(firsts + tensor)")
        for dim, axis in reversed(list(enumerate(self.sweep.axes))):
            side = self.variant.sides[axis]
            say(f"position{axis} = {rest} % tiles{axis}" if dim else f"position{axis} = {rest}")
            rest = self.let(f"{rest} // tiles{axis}") if dim else ""
            say(f"corner{axis} = position{axis} * {side}")
            say(f"span{axis} = tl.minimum(extent{axis} - corner{axis}, {side}).to(tl.int32)")
        for at in self.used:
            place = "table + tensor" if at == self.grad else f"descriptor + {layout.addresses + at}"
            say(f"base{at} = tl.load({place})")
            if self.variant.strided and at in self.full:
                say(f"walk{at} = tl.load(descriptor + {layout.walks + at})")

    def _print_both_ways(self) -> None:
        sides, (*outer, last) = self.variant.sides, self.sweep.axes
        zeros = [f"({sides[axis]} - span{axis})" for axis in self.sweep.axes]
        zeros += [f"(base{at} & 15)" for at in self.full if self.buffers[at].dtype != "index"]
        zeros += [f"walk{at}" for at in self.full if self.variant.strided]
        zeros += [f"(extent{last} & 7)"] if outer else []
        self.say(f"irregular = {' | '.join(zeros)}")
        with self.block("if irregular == 0"):
            self._print_body(is_whole=True)
        with self.block("if irregular != 0"):
            if any(self.buffers[at].role == "partial" for at in self.writes):
                self._print_body()
                return
            # All at once, this rare way would take twice the registers that the other needs.
            cut = next(axis for axis, side in enumerate(sides) if side >= _PIECES)
            with self.block(f"for piece in range(0, span{cut}, {sides[cut] // _PIECES})"):
                self._print_body(cut=cut)

    def _print_lanes(self, cut: int | None) -> None:
        """Number the elements of the tile or, if it is `cut` along an axis, of one piece."""
        say, axes, sides = self.say, self.sweep.axes, self.variant.sides
        self.shape = [sides[axis] // (_PIECES if axis == cut else 1) for axis in axes]
        for axis in axes:
            say(f"start{axis} = corner{axis}" + (" + piece" if axis == cut else ""))
            say(f"left{axis} = span{axis}" + (" - piece" if axis == cut else ""))
        for dim, axis in enumerate(axes):
            say(f"lane{axis} = {_arange(self.shape[dim], dim, len(axes))}")
        # With int8 state, the values of a flat sweep have a row for each block. Its masks stay
        # flat, since Ascend would otherwise write back the memory beyond a tensor's end.
        in_blocks = any(self.buffers[at].dtype in IN_BLOCKS for at in self.used)
        self.is_folded = in_blocks and len(axes) == 1
        if self.is_folded:
            self.shape = [self.shape[0] // BLOCK, BLOCK]

    def _folded(self, value: str) -> str:
        return f"tl.reshape({value}, {self.shape})" if self.is_folded else value

    def _extent(self, axis: int) -> str:
        """Triton must see that the rows of a whole tile are aligned."""
        aligned = self.is_whole and 0 < axis == self.kernel.rank - 1
        return f"(extent{axis} // 8 * 8)" if aligned else f"extent{axis}"

    def _offset(self, name: str, axes: Axes, unit: int = 1) -> str:
        """Return the offset, in a buffer on these axes, of the tile's "start" or of each "lane"."""
        terms = []
        for at, axis in enumerate(axes[:-1]):
            stride = _product(map(self._extent, axes[at + 1 :]))
            terms.append(f"{name}{axis} * {stride if unit == 1 else f'({stride} // {unit})'}")
        terms += [f"{name}{axis}" for axis in axes[-1:] if unit == 1]
        return f"({' + '.join(terms) or 0})"

    def _mask(self, axes: Axes) -> str | None:
        inside = [f"(lane{axis} < left{axis})" for axis in axes]
        return " & ".join(inside) if inside and not self.is_whole else None

    def _inside(self, value: str, other: str) -> str:
        """Return a value with the tile's shape, which is `other` beyond the end of the tensor."""
        if mask := self._mask(self.sweep.axes):
            if self.is_folded:
                mask = f"{self._folded('lane0')} < left0"
            return self.let(f"tl.where({mask}, {value}, {other})")
        return self.let(f"tl.broadcast_to({value}, {self.shape})") if self.shape else value

    # Memory.

    def _walked(self, at: int) -> str:
        """Return each element's offset. A walk has its axes, then their lengths and strides."""
        say, axes, size = self.say, self.buffers[at].axes, ELEMENT_SIZES[self.buffers[at].dtype]
        rest = self.let(f"{self._offset('start', axes)} + {self._offset('lane', axes)}")
        offset = self.let(f"{rest} * 0")
        with self.block(f"if walk{at} != 0"):
            route = self.let(_pointer(f"walk{at}"))
            with self.block(f"for run in range(tl.load({route}))"):
                length = self.let(f"tl.load({route} + 1 + 2 * run)")
                say(f"{offset} += {rest} % {length} * (tl.load({route} + 2 + 2 * run) // {size})")
                say(f"{rest} = {rest} // {length}")
        return f"({offset} + {rest})"

    def _place(self, at: int) -> tuple[str, str | None]:
        """Return the pointers of a tile's elements in a buffer, and their mask."""
        dtype, axes = self.buffers[at].dtype, self.buffers[at].axes
        start, lanes = self._offset("start", axes), self._offset("lane", axes)
        base = _pointer(f"base{at}", _IN_MEMORY.get(dtype) or self._type(dtype))
        if self.is_whole and at in self.full and dtype != "scale":
            base = f"tl.multiple_of({base}, 16)"
        if dtype not in IN_BLOCKS:
            walks = self.variant.strided and at in self.full and not self.is_whole
            offsets = self._walked(at) if walks else f"{start} + {lanes}"
            return self.let(f"{base} + {offsets}" if axes else base), self._mask(axes)
        rows, mask = self._offset("lane", axes, BLOCK), self._mask(axes[:-1])
        if len(axes) == 1:
            rows = _arange(self.shape[0], 0, 2)
            mask = None if self.is_whole else f"{rows} < (left0 + {BLOCK - 1}) // {BLOCK}"
        pitch = BLOCK_BYTES // ELEMENT_SIZES[dtype]
        heads = f"{base} + {start} // {BLOCK} * {pitch} + {rows} * {pitch}"
        columns = _arange(BLOCK, len(self.shape) - 1, len(self.shape))
        return self.let(heads if dtype == "scale" else f"{heads} + {columns}"), mask

    def _index(self, at: int) -> str:
        axes = self.buffers[at].axes
        if self.variant.strided and axes and not self.is_whole:
            return self._folded(f"(base{at} + {self._walked(at)}).to(tl.int32)")
        first = f"(base{at} + {self._offset('start', axes)}).to(tl.int32)"
        return (
            f"{first} + {self._folded(self._offset('lane', axes))}.to(tl.int32)" if axes else first
        )

    def _load(self, at: int, dtype: str) -> str:
        pointers, mask = self.places[at]
        loaded = f"tl.load({pointers}, {mask}, 0)" if mask else f"tl.load({pointers})"
        if self.buffers[at].axes and self.buffers[at].dtype not in IN_BLOCKS:
            loaded = self._folded(loaded)
        value = _UPCAST.get(self.buffers[at].dtype, "{}").format(loaded)
        if at != self.grad:
            return value
        scale = f"tl.load({_pointer('scale', 'float32')}).to(tl.{dtype})"
        return f"{value} * ({_EXACT['divide', dtype].format('1.0', scale)})"

    def _bfloat16_bits(self, value: str) -> str:
        """Round to nearest, ties to even. The carry would turn some NaNs into numbers."""
        bits = self.let(f"{value}.to(tl.int32, bitcast=True)")
        return f"tl.where({value} != {value}, 0x7FC0, ({bits} + 0x7FFF + ({bits} >> 16 & 1)) >> 16)"

    def _stored(self, at: int) -> str:
        """Return what to write. Not every device wraps around when it narrows an integer."""
        dtype, source = self.buffers[at].dtype, self.writes[at]
        value = f"v{source}"
        if self.is_folded and dtype not in IN_BLOCKS:
            spread = f"tl.broadcast_to({value}, {self.shape})"
            value = self.let(f"tl.reshape({spread}, [{math.prod(self.shape)}])")
        if dtype in CODES:
            value = f"({self._inside(value, '0')} << 24 >> 24)"
        elif dtype == "bfloat16" and self.sweep.instructions[source].op == "truncate":
            value = f"({value}.to(tl.int32, bitcast=True) >> 16)"
        elif dtype == "bfloat16":
            value = self._bfloat16_bits(value)
        return f"{value}.to(tl.{_IN_MEMORY.get(dtype) or self._type(dtype)})"

    # Reductions.

    def _reduce(self, merge: str, value: str, dims: Iterable[int], keep: bool) -> str:
        for dim in sorted(dims, reverse=True):
            along = f"{dim}, keep_dims={keep}"
            if merge == "add":
                value = self.let(f"tl.sum({value}, {along})")
                continue
            # Triton's own maximum and minimum pass over NaN.
            nans = self.let(f"tl.sum(tl.where({value} != {value}, {value}, 0.0), {along})")
            others = f"tl.where({value} != {value}, {_IDENTITY[merge]}, {value})"
            value = self.let(
                f"tl.where({nans} != {nans}, {nans}, tl.{merge[:3]}({others}, {along}))"
            )
        return value

    def _print_deposit(self, at: int) -> None:
        buffer, axes = self.buffers[at], self.sweep.axes
        merge, slab = _MERGE[buffer.reduction], "0"
        for axis in buffer.reduced:
            slab = f"({slab} * tiles{axis} + position{axis})"
        dims = map(axes.index, buffer.reduced) if buffer.axes else range(len(self.shape))
        value = self._inside(f"v{self.writes[at]}", _IDENTITY[merge])
        total = self._reduce(merge, value, dims, keep=bool(buffer.axes))
        pointers, mask = self.places[at]
        pointers += f" + {slab} * {_product(map(self._extent, buffer.axes))}"
        self.say(f"tl.store({pointers}, {total}.to(tl.{self.variant.widest}), {mask})")

    def _combine(self, at: int, dtype: str) -> str:
        """Return a reduction's result, from its slabs. They are read several at a time."""
        buffer, widest, (pointers, mask) = self.buffers[at], self.variant.widest, self.places[at]
        merge, count = _MERGE[buffer.reduction], TILE // math.prod(self.shape)
        total = self.let(f"tl.full({[count, *self.shape]}, {_IDENTITY[merge]}, tl.{widest})")
        slabs = _product(f"tiles{axis}" for axis in buffer.reduced)
        size = _product(map(self._extent, buffer.axes))
        with self.block(f"for slab in range(0, {slabs}, {count})"):
            numbers = self.let(f"slab + {_arange(count, 0, len(self.shape) + 1)}")
            inside = f"({numbers} < {slabs})" + (f" & {mask}" if mask else "")
            part = self.let(
                f"tl.load({pointers} + {numbers} * {size}, {inside}, {_IDENTITY[merge]})"
            )
            self.say(f"{total} = {_FORMS[merge].format(total, part)}")
        result = self._reduce(merge, total, [0], keep=False)
        if buffer.reduction == "mean" and buffer.reduced:
            length = _product(map(self._extent, buffer.reduced))
            result = f"({_EXACT['divide', widest].format(result, f'{length}.to(tl.{widest})')})"
        return f"{result}.to(tl.{dtype})"

    # Arithmetic.

    def _print_body(self, is_whole: bool = False, cut: int | None = None) -> None:
        self.is_whole = is_whole
        self._print_lanes(cut)
        self.places = {at: self._place(at) for at in self.used if self.buffers[at].dtype != "index"}
        for at, instruction in enumerate(self.sweep.instructions):
            self.say(f"v{at} = {self._expression(instruction)}")
        stored = [at for at in self.writes if self.buffers[at].role != "partial"]
        if any(self.buffers[at].role == "array" for at in stored):
            self.say("tl.debug_barrier()")  # Triton may have several threads load one element.
        for at in self.writes:
            if at in stored:
                pointers, mask = self.places[at]
                self.say(f"tl.store({pointers}, {self._stored(at)}, {mask})")
            else:
                self._print_deposit(at)

    def _expression(self, instruction: Instruction) -> str:
        op, dtype, at = instruction.op, self._type(instruction.dtype), instruction.source
        values = [f"v{each}" for each in instruction.arguments]
        # The step count, from which random bits are drawn, is a number that any float can hold.
        if dtype != instruction.dtype and op not in ("number", "broadcast"):
            raise NotFusableError("it computes in float64, which this device lacks")
        match op:
            case "number":
                apart = 8 // ELEMENT_SIZES[self.variant.widest]
                return f"tl.load(numbers + {at * apart}).to(tl.{dtype})"
            case "constant":
                return f"tl.full([], {at}, tl.int32).to(tl.{dtype}, bitcast=True)"
            case "load":
                return (
                    self._index(at) if self.buffers[at].dtype == "index" else self._load(at, dtype)
                )
            case "combine":
                return self._combine(at, dtype)
            case "convert":
                return f"{values[0]} != 0" if dtype == "bool" else f"{values[0]}.to(tl.{dtype})"
            case "bitcast":
                return f"{values[0]}.to(tl.{dtype}, bitcast=True)"
            case "round_bfloat16":
                return _UPCAST["bfloat16"].format(self._bfloat16_bits(values[0]))
            case "block_max":
                last = len(self.shape) - 1
                return f"tl.max({self._inside(values[0], '0')}, {last}, keep_dims=True)"
        return (_EXACT.get((op, dtype)) or _FORMS[op]).format(*values)


def print_sweep(kernel: Kernel, number: int, grad: int | None, variant: Variant) -> str:
    """Return a function that takes `ARGUMENTS`. `grad` is the gradient's buffer."""
    return "\n".join(_SweepPrinter(kernel, number, grad, variant).lines) + "\n"


def print_upload(width: int) -> str:
    """Return a function that writes the first `count` of its words to the address `target`."""
    words = ", ".join(f"word{at}" for at in range(width))
    lines = [f"def upload(target, count, {words}):", f"table = {_pointer('target')}"]
    for at in range(width):
        lines += [f"if count > {at}:", f"    tl.store(table + {at}, word{at})"]
    return "\n    ".join(lines) + "\n"
