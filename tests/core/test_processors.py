"""The fused engine on processors other than this one, and when LLVM is loaded."""

import platform
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
from fused_runs import (
    DTYPES,
    Factored,
    run,
)

import polyopt
from polyopt.compiler.llvm.kernel import print_sweeps
from polyopt.compiler.llvm.runtime import print_runtime
from polyopt.compiler.llvm.transfers import print_transfer
from polyopt.compiler.loops import loop_nest
from polyopt.compiler.step import Update
from polyopt.compiler.trace import trace
from polyopt.model.arrays import Spec
from polyopt.model.layout import state_layout
from polyopt.runtime.executors.cpu import jit


@pytest.mark.parametrize(
    ("triple", "cpu", "root", "contracted"),
    [
        ("aarch64-unknown-linux-gnu", "generic", "fsqrt", "fmla"),
        ("x86_64-unknown-linux-gnu", "haswell", "vsqrtps", "vfmadd"),
    ],
)
def test_the_code_compiles_for_other_processors(triple, cpu, root, contracted):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=2)
    except RuntimeError:
        pytest.skip(f"this build of LLVM lacks {triple}")
    param, sources = Spec((3, 5), "float16"), [print_runtime(triple), print_transfer("copy", 2)]
    state = state_layout(Factored(), param).arrays
    kernel = loop_nest(trace(Update(Factored(), 1), param, "bfloat16", state).program).kernel
    sources.append(print_sweeps(kernel, [f"sweep{at}" for at in range(len(kernel.sweeps))]))
    assembly = "".join(machine.emit_assembly(llvm.parse_assembly(each)) for each in sources)
    assert root in assembly
    assert contracted not in assembly


@pytest.fixture
def use_processor(monkeypatch):
    """Compile for an older x86 processor, in a JIT of its own."""
    if platform.machine() != "x86_64" or "+avx2" not in jit._processor()[1]:
        pytest.skip("needs AVX2")

    def use(name, features):
        monkeypatch.setattr(jit, "_processor", lambda: (name, features))
        older = jit._load_runtime.__wrapped__()
        monkeypatch.setattr(jit, "runtime", lambda: older)
        for compiler in (jit.compile_kernel, jit.compile_transfer):
            monkeypatch.setattr(
                f"polyopt.runtime.executors.cpu.launcher.{compiler.__name__}", compiler.__wrapped__
            )

    return use


def test_another_processor_gives_the_same_compact_bits(use_processor):
    forms = [("float32", "int8"), ("bfloat16", "int8"), ("bfloat16", "bfloat16")]

    def outcomes():
        return [run(polyopt.AdamW(), [(67, 1031)], x, state_dtype=y) for x, y in forms]

    expected = outcomes()
    use_processor("haswell", "")
    assert outcomes() == expected


@pytest.mark.parametrize("processor", ["haswell", "x86-64"])
def test_narrower_vectors_give_the_same_bits(use_processor, processor):
    dtypes = DTYPES if processor == "haswell" else ["float32"]
    cases = [(rule, dtype) for rule in (polyopt.AdamW(), Factored()) for dtype in dtypes]
    expected = [run(rule, [(67, 1031)], dtype) for rule, dtype in cases]
    use_processor(processor, "")
    assert [run(rule, [(67, 1031)], dtype) for rule, dtype in cases] == expected


def test_float16_falls_back_on_a_processor_that_cannot_convert_it(use_processor):
    use_processor("x86-64", "-f16c")
    with pytest.warns(polyopt.FallbackWarning, match="cannot convert float16"):
        run(polyopt.SGD(), [(5,)], "float16", engine="auto")


def test_llvm_loads_with_the_first_kernel_and_strided_copies_with_the_first_stride():
    script = """
import sys, numpy as np, polyopt
param = np.ones((2, 3))
polyopt.Optimizer([param], polyopt.AdamW(), engine="eager").step([param + 1])
assert "llvmlite" not in sys.modules
polyopt.Optimizer([param], polyopt.AdamW(), engine="fused").step([param + 1])
assert sys.modules["polyopt.runtime.executors.cpu.jit"].compile_transfer.cache_info().misses == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
