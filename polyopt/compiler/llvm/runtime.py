"""Print the loop over a job's chunks, which all kernels share.

A job is five int64: the next chunk, the number of finished chunks, the number of chunks, their
address, and the column in which a descriptor has the address of its numbers, or 0 to sit the step
out. A chunk is four: a sweep's function, the start and end of its (descriptor, tile) pairs, and how
many chunks must have finished before it begins.
Chunks are taken in order, so any number of threads may join at any time, and one is enough.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from polyopt.compiler.llvm.writer import Function, module

_NEXT, _FINISHED, _COUNT, _TASKS, _NUMBERS = range(5)
_DEFAULT_MXCSR = 0x1F80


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


def print_runtime(triple: str) -> str:
    """Return the module. `polyopt_lead` returns when the job is done, `polyopt_assist` sooner."""
    workers = [_worker("polyopt_lead", triple, True), _worker("polyopt_assist", triple, False)]
    return module(workers)
