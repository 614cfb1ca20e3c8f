"""The memory floor: read four arrays and write three, with next to no arithmetic.

The kernel shares no code with polyopt's engine, so a slow engine cannot lower the bar.
"""

import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np

_CHUNK = 1 << 18  # elements

# A row of the table is four addresses and a length in bytes.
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
  %g.at = getelementptr i8, ptr %a0, i64 %i
  %g = load <16 x float>, ptr %g.at, align 4
  %change = fmul <16 x float> %g, %scale
  UPDATE
  %i.next = add i64 %i, 64
  %more = icmp ult i64 %i.next, %a4
  br i1 %more, label %body, label %row.end
row.end:
  %r.next = add i64 %r, 1
  %again = icmp ult i64 %r.next, %rows
  br i1 %again, label %row, label %done
done:
  ret void
}
"""
_LOAD = """%at{0} = getelementptr [5 x i64], ptr %table, i64 %r, i64 {0}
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
    """Return a pass over float32 tensors. A row of `addresses` has one to read, three to update."""
    assert all(size % 16 == 0 for size in sizes)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), jit=True
    )
    loads = "".join(_LOAD.format(at, "i64" if at == 4 else "ptr") for at in range(5))
    source = _SOURCE.replace("LOAD_ROW", loads).replace(
        "UPDATE", "".join(map(_UPDATE.format, (1, 2, 3)))
    )
    jit = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_float)

    rows = np.array(
        [
            [*(address + 4 * start for address in four), 4 * min(_CHUNK, size - start)]
            for four, size in zip(addresses, sizes, strict=True)
            for start in range(0, size, _CHUNK)
        ]
    )
    work = np.cumsum(rows[:, 4])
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
