"""Print the functions that copy between a strided array and a dense stage.

Each copies `length` elements, from index `start` on. A walk is the function's address, the number
of axes, and then a length and a stride in bytes for each, innermost first.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from polyopt.compiler.llvm.vectors import LANES, Vectors, shuffled
from polyopt.compiler.llvm.writer import Function, module

_TRANSFER = "(ptr %array, ptr %walk, ptr %stage, i64 %start, i64 %length, i64 %out)"
_RANK, _WIDTH, _STRIDE, _HEIGHT, _ROW_STRIDE = range(1, 6)
_SIDE = 8  # of the squares that are transposed in registers
_STRIP = 16  # columns
_AHEAD = 16  # columns


def call_transfer(
    f: Function, array: str, walk: str, stage: str, start: str, length: str, outward: bool
) -> None:
    numbers = f"i64 {start}, i64 {length}, i64 {int(outward)}"
    f.do(f"call void {f.field(walk, 0, 'ptr')}(ptr {array}, ptr {walk}, ptr {stage}, {numbers})")


def transposed_width(f: Function, walk: str, size: int) -> str:
    """Return the length of an array's rows if its columns are contiguous, and else 0."""
    has_walk = f.let(f"zext i1 {f.let(f'icmp ne ptr {walk}, null')} to i64")
    with f.loop(0, has_walk, carried=[("i64", "0")]) as once:
        # A walk of one axis ends at its stride, which then is not the size of an element.
        last = f.choose(f.integer("icmp sgt", f.field(walk, _RANK), 1), _ROW_STRIDE, _STRIDE)
        dense = f.integer("icmp eq", f.field(walk, last), size)
        once.following = [f.choose(dense, f.field(walk, _WIDTH), 0)]
    return once.values[0]


@contextmanager
def _pieces(f: Function, rank: int, size: str) -> Iterator[tuple[str, str, str, str]]:
    """Visit each piece that spans the `rank` inner axes, and so has `size` elements.

    Yield its address, the place on the stage that its first element would have, and the range of
    its elements that is to be copied.
    """
    stop = f.integer("add", "%start", "%length")
    end = f.integer("udiv", f.integer("add", stop, f.integer("sub", size, 1)), size)
    with f.loop(f.integer("udiv", "%start", size), end) as piece:
        carried = [("i64", piece.index), ("i64", "0")]
        with f.loop(rank, f.field("%walk", _RANK), carried=carried) as axis:
            rest, offset = axis.values
            entry = f.element("%walk", f.integer("mul", axis.index, 2))
            length = f.field(entry, _WIDTH)
            moved = f.integer("mul", f.integer("urem", rest, length), f.field(entry, _STRIDE))
            axis.following = [f.integer("udiv", rest, length), f.integer("add", offset, moved)]
        first = f.integer("mul", piece.index, size)
        yield (
            f.element("%array", axis.values[1], "i8"),
            f.integer("sub", first, "%start"),
            f.larger(f.integer("sub", "%start", first), 0),
            f.smaller(f.integer("sub", stop, first), size),
        )


def print_counting(name: str) -> str:
    """Like a transfer, but stage the addresses themselves. It may write a vector too many."""
    f = Function(f"@{name}{_TRANSFER}")
    vectors, stride = Vectors(f), f.field("%walk", _STRIDE)
    with _pieces(f, 1, f.field("%walk", _WIDTH)) as (row, origin, low, high):
        address = f.let(f"ptrtoint ptr {row} to i64")
        with f.loop(low, high, LANES) as column:
            first = f.integer("add", address, f.integer("mul", column.index, stride))
            target = f.element("%stage", f.integer("add", origin, column.index), "i32")
            vectors.store(target, vectors.counting(first, stride), "index", None)
    return module([f])


class _TransferPrinter:
    def __init__(self, name: str, size: int) -> None:
        self.function = f = Function(f"@{name}{_TRANSFER}")
        self._size, self._element = size, f"i{8 * size}"
        self._width, self._stride = f.field("%walk", _WIDTH), f.field("%walk", _STRIDE)
        self._outward = f.integer("icmp ne", "%out", 0)
        width = transposed_width(f, "%walk", size)
        by_squares = f.integer("icmp ult", f.integer("sub", width, 1), "%length")
        with f.when(by_squares):
            area = f.integer("mul", width, f.field("%walk", _HEIGHT))
            with _pieces(f, 2, area) as matrix:
                self._print_matrix(*matrix)
        with f.when(f.let(f"xor i1 {by_squares}, true")), _pieces(f, 1, self._width) as row:
            self._print_run(*row)

    def _ends(self, row: str, origin: str, column: str, pitches: tuple[str, str]) -> list[str]:
        """Return the source and its pitch in bytes, and then the target and its pitch."""
        f = self.function
        array = f.element(row, f.integer("mul", column, self._stride), "i8")
        stage = f.element("%stage", f.integer("add", origin, column), self._element)
        return [
            f.choose(self._outward, pair[end], pair[1 - end], kind)
            for end in (1, 0)
            for pair, kind in (((array, stage), "ptr"), (pitches, "i64"))
        ]

    def _print_run(self, row: str, origin: str, low: str, high: str) -> None:
        f, element = self.function, self._element
        source, reading, target, writing = self._ends(
            row, origin, low, (self._stride, str(self._size))
        )
        with f.loop(0, f.integer("sub", high, low)) as each:
            place = f.element(source, f.integer("mul", each.index, reading), "i8")
            value = f.let(f"load {element}, ptr {place}, align 1")
            place = f.element(target, f.integer("mul", each.index, writing), "i8")
            f.do(f"store {element} {value}, ptr {place}, align 1")

    def _print_matrix(self, matrix: str, origin: str, low: str, high: str) -> None:
        """Go by strips of columns, so that each page of the array is visited once."""
        f, width = self.function, self._width
        first, bottom = (f.integer("udiv", each, width) for each in (low, high))
        top, end = (
            f.integer("udiv", f.integer("add", each, f.integer("sub", width, 1)), width)
            for each in (low, high)
        )
        shortest = f.smaller(f.integer("sub", bottom, top), width)
        top = f.choose(f.integer("icmp sge", shortest, _SIDE), top, bottom)

        def row_at(index: str) -> tuple[str, str]:
            staged = f.integer("add", origin, f.integer("mul", index, width))
            return f.element(matrix, index, self._element), staged

        with f.loop(0, width, _STRIP) as strip:
            right = f.smaller(f.integer("add", strip.index, _STRIP), width)
            # The last square of a row or a column overlaps the one before it.
            with f.loop(top, bottom, _SIDE) as row:
                start = row_at(f.smaller(row.index, f.integer("sub", bottom, _SIDE)))
                with f.loop(strip.index, right, _SIDE) as column:
                    self._print_square(
                        *start, f.smaller(column.index, f.integer("sub", width, _SIDE))
                    )
            for rows in ((first, top), (bottom, end)):
                with f.loop(*rows) as row:
                    before = f.integer("mul", row.index, width)
                    left = f.larger(strip.index, f.integer("sub", low, before))
                    stop = f.smaller(right, f.integer("sub", high, before))
                    self._print_run(*row_at(row.index), left, stop)

    def _print_square(self, row: str, origin: str, column: str) -> None:
        f, kind = self.function, f"<{_SIDE} x {self._element}>"
        pitches = self._stride, f.integer("mul", self._width, self._size)
        source, reading, target, writing = self._ends(row, origin, column, pitches)
        lines = []
        for at in range(_SIDE):
            ahead = f.integer("mul", f.integer("add", column, _AHEAD + at), self._stride)
            f.prefetch(f.element(row, ahead, "i8"))
            place = f.element(source, f.integer("mul", reading, at), "i8")
            lines.append(f.let(f"load {kind}, ptr {place}, align 1"))
        # Each round exchanges one bit of an element's line with that bit of its lane.
        for bit in (1, 2, 4):
            lines = [
                shuffled(
                    f,
                    lines[at & ~bit],
                    lines[at | bit],
                    kind,
                    (_SIDE * bool(x & bit) + (x & ~bit | at & bit) for x in range(_SIDE)),
                )
                for at in range(_SIDE)
            ]
        for at, line in enumerate(lines):
            place = f.element(target, f.integer("mul", writing, at), "i8")
            f.do(f"store {kind} {line}, ptr {place}, align 1")


def print_transfer(name: str, size: int) -> str:
    """Return the function for elements of so many bytes."""
    return module([_TransferPrinter(name, size).function])
