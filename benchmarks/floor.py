"""The memory floor: read the gradient, and read and write the rest, with next to no arithmetic.

The kernel shares no code with polyopt's engine, so a slow engine cannot lower the bar.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

_CHUNK = 1 << 20  # bytes

# A row of the table is a length in bytes, and then the addresses.
_SOURCE = """
define void @floor(ptr %table, i64 %rows, float %zero) {
entry:
  %one = insertelement <16 x float> poison, float %zero, i32 0
  %scale = shufflevector <16 x float> %one, <16 x float> poison, <16 x i32> zeroinitializer
  br label %row
row:
  %r = phi i64 [0, %entry], [%r.next, %row.end]
  LOAD_ROW
  br label %body
body:
  %i = phi i64 [0, %row], [%i.next, %body]
  %g.at = getelementptr i8, ptr %a1, i64 %i
  %g = load <16 x float>, ptr %g.at, align 4
  %change = fmul <16 x float> %g, %scale
  UPDATE
  %i.next = add i64 %i, 64
  %more = icmp ult i64 %i.next, %a0
  br i1 %more, label %body, label %row.end
row.end:
  %r.next = add i64 %r, 1
  %again = icmp ult i64 %r.next, %rows
  br i1 %again, label %row, label %done
done:
  ret void
}
"""
_LOAD = """%at{0} = getelementptr [{2} x i64], ptr %table, i64 %r, i64 {0}
  %a{0} = load {1}, ptr %at{0}
  """
_UPDATE = """%p{0} = getelementptr i8, ptr %a{0}, i64 %i
  %old{0} = load <16 x float>, ptr %p{0}, align 4
  %new{0} = fadd <16 x float> %old{0}, %change
  store <16 x float> %new{0}, ptr %p{0}, align 4
  """


def make_floor(
    addresses: Sequence[Sequence[int]], sizes: Sequence[int], threads: int
) -> Callable[[], None]:
    """Return a pass over tensors of these sizes in bytes. Each row's first address is only read."""
    width = 1 + len(addresses[0])
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    loads = "".join(_LOAD.format(at, "ptr" if at else "i64", width) for at in range(width))
    updates = "".join(map(_UPDATE.format, range(2, width)))
    source = _SOURCE.replace("LOAD_ROW", loads).replace("UPDATE", updates)
    jit = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_float)

    rows = np.array(
        [
            [min(_CHUNK, size // 64 * 64 - start), *(address + start for address in row)]
            for row, size in zip(addresses, sizes, strict=True)
            for start in range(0, size // 64 * 64, _CHUNK)
        ]
    )
    work = np.cumsum(rows[:, 0])
    shares = np.split(rows, work.searchsorted(work[-1] * np.arange(1, threads) / threads))
    pool = ThreadPoolExecutor(threads)

    def sweep(share: np.ndarray) -> None:
        signature(jit.get_function_address("floor"))(share.ctypes.data, len(share), 0.0)

    def run() -> None:
        others = [pool.submit(sweep, share) for share in shares[1:]]
        sweep(shares[0])
        for other in others:
            other.result()

    return run
