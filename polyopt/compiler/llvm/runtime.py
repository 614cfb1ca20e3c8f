"""Print the code that all kernels share: the chunk loop and the strided copy.

A job is five int64: the next chunk, the number of finished chunks, the number of chunks, their
address, and the column in which a descriptor has the address of its numbers, or 0 to sit the step
out. A chunk is four: a sweep's function, the start and end of its (descriptor, tile) pairs, and how
many chunks must have finished before it begins.
Chunks are taken in order, so any number of threads may join at any time, and one is enough.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from polyopt.compiler.llvm.vectors import LANES, Vectors
from polyopt.compiler.llvm.writer import Function, module

_NEXT, _FINISHED, _COUNT, _TASKS, _NUMBERS = range(5)
_DEFAULT_MXCSR = 0x1F80
_TRANSFER = "(ptr %array, ptr %walk, ptr %stage, i64 %start, i64 %length, i64 %out)"


@contextmanager
def _default_float_mode(f: Function, triple: str) -> Iterator[None]:
    """Keep subnormals. Frameworks flush them in some threads and not in others."""
    if triple.startswith("x86_64"):
        saved, wanted = f.let("alloca i32"), f.let("alloca i32")
        f.do(f"store i32 {_DEFAULT_MXCSR}, ptr {wanted}")
        f.call("void", "llvm.x86.sse.stmxcsr", ("ptr", saved))
        f.call("void", "llvm.x86.sse.ldmxcsr", ("ptr", wanted))
        yield
        f.call("void", "llvm.x86.sse.ldmxcsr", ("ptr", saved))
    elif triple.startswith(("aarch64", "arm64")):
        saved = f.call("i64", "llvm.aarch64.get.fpcr")
        f.call("void", "llvm.aarch64.set.fpcr", ("i64", 0))
        yield
        f.call("void", "llvm.aarch64.set.fpcr", ("i64", saved))
    else:
        yield


def _await_finished(f: Function, count: str, triple: str) -> None:
    counter = f.element("%job", _FINISHED)
    with f.forever() as after:
        finished = f.let(f"load atomic i64, ptr {counter} acquire, align 8")
        f.leave_if(f.integer("icmp sge", finished, count), after)
        f.call("i32", "SwitchToThread" if "windows" in triple else "sched_yield")


def _worker(name: str, triple: str, to_the_end: bool) -> Function:
    f = Function(f"@{name}(ptr %job)")
    count = f.field("%job", _COUNT)
    chunks, column = f.field("%job", _TASKS, "ptr"), f.field("%job", _NUMBERS)
    with _default_float_mode(f, triple), f.forever() as after:
        number = f.let(f"atomicrmw add ptr {f.element('%job', _NEXT)}, i64 1 monotonic")
        f.leave_if(f.integer("icmp sge", number, count), after)
        chunk = f.element(chunks, f.integer("mul", number, 4))
        sweep = f.field(chunk, 0, "ptr")
        _await_finished(f, f.field(chunk, 3), triple)
        with f.loop(f.field(chunk, 1), f.field(chunk, 2), 16) as loop:
            pair = f.let(f"inttoptr i64 {loop.index} to ptr")
            descriptor, tile = f.field(pair, 0, "ptr"), f.field(pair, 1)
            numbers = f.field(descriptor, column, "ptr")
            with f.when(f.let(f"icmp ne ptr {numbers}, null")):
                f.do(f"call void {sweep}(ptr {descriptor}, i64 {tile}, ptr {numbers})")
        f.let(f"atomicrmw add ptr {f.element('%job', _FINISHED)}, i64 1 release")
    if to_the_end:
        _await_finished(f, count, triple)
    return f


@contextmanager
def _runs(f: Function, element: str) -> Iterator[tuple[str, str, str, str]]:
    """Visit each evenly spaced run: its place in the array, stride, stage and length."""
    rank, width, stride = (f.field("%walk", index) for index in (1, 2, 3))
    first_row = f.integer("udiv", "%start", width)
    stop = f.integer("add", "%start", "%length")
    last_row = f.integer("udiv", f.integer("sub", stop, 1), width)
    with f.loop(first_row, f.integer("add", last_row, 1)) as row:
        with f.loop(1, rank, carried=[("i64", row.index), ("i64", "0")]) as axis:
            rest, offset = axis.values
            entry = f.element("%walk", f.integer("mul", axis.index, 2))
            length = f.field(entry, 2)
            moved = f.integer("mul", f.integer("urem", rest, length), f.field(entry, 3))
            axis.following = [f.integer("udiv", rest, length), f.integer("add", offset, moved)]
        row_start = f.integer("mul", row.index, width)
        low = f.call("i64", "llvm.smax.i64", ("i64", row_start), ("i64", "%start"))
        count = f.integer("sub", f.smaller(f.integer("add", row_start, width), stop), low)
        skipped = f.integer("mul", f.integer("sub", low, row_start), stride)
        strided = f.element("%array", f.integer("add", axis.values[1], skipped), "i8")
        yield strided, stride, f.element("%stage", f.integer("sub", low, "%start"), element), count


def print_counting(name: str) -> str:
    """Like a transfer, but stage the addresses themselves. It may write a vector too many."""
    f = Function(f"@{name}{_TRANSFER}")
    vectors = Vectors(f)
    with _runs(f, "i32") as (place, stride, stage, count):
        address = f.let(f"ptrtoint ptr {place} to i64")
        with f.loop(0, count, LANES) as column:
            first = f.integer("add", address, f.integer("mul", column.index, stride))
            target = f.element(stage, column.index, "i32")
            vectors.store(target, vectors.counting(first, stride), "index", None)
    return module([f])


def print_transfer(name: str, size: int) -> str:
    """Copy `length` elements, from index `start` on, between an array and a dense stage.

    A walk is this function's address, the number of axes, then a length and a stride in bytes for
    each, innermost first.
    """
    f, element = Function(f"@{name}{_TRANSFER}"), f"i{8 * size}"
    outward = f.integer("icmp ne", "%out", 0)
    with _runs(f, element) as (place, stride, stage, count):
        strided, dense = (place, stride), (stage, str(size))
        ends = [
            (
                f.let(f"select i1 {outward}, ptr {one[0]}, ptr {other[0]}"),
                f.let(f"select i1 {outward}, i64 {one[1]}, i64 {other[1]}"),
            )
            for one, other in ((dense, strided), (strided, dense))
        ]
        with f.loop(0, count) as column:
            source, target = (
                f.element(base, f.integer("mul", column.index, step), "i8") for base, step in ends
            )
            value = f.let(f"load {element}, ptr {source}, align 1")
            f.do(f"store {element} {value}, ptr {target}, align 1")
    return module([f])


def print_runtime(triple: str) -> str:
    """Return the module. `polyopt_lead` returns when the job is done, `polyopt_assist` sooner."""
    workers = [_worker("polyopt_lead", triple, True), _worker("polyopt_assist", triple, False)]
    return module(workers)
