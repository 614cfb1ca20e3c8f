"""Triton compiles our kernels for real GPUs, which needs none. Its interpreter must be off here."""

import re
import subprocess

import pytest

from polyopt.compiler.triton import print_upload
from triton_sources import GPU_STEPS, sources

triton = pytest.importorskip("triton")
TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# Contraction, approximate roots and quotients, flushed subnormals and atomics.
INEXACT = r"\b(?:fma|mad)\.\S*f\d\d|\b(?:div|sqrt|rcp)\.(?:approx|full)|\.ftz\b|\b(?:atom|red)\."


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


def compiled(source, target):
    from triton.backends.compiler import GPUTarget

    from polyopt.runtime.executors.triton import device

    return device.compiled(source, GPUTarget(*TARGETS[target]))


def spills(kernel, folder):
    """Return how much of a thread's work lies in memory for want of registers."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"])[1])
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("step", "loads", "stores"), [("AdamW", 8, 6), ("bfloat16", 4, 3)])
def test_adamw_moves_16_bytes_at_a_time_and_spills_nothing(
    monkeypatch, tmp_path, target, step, loads, stores
):
    """A thread has eight elements of each array. It loads four arrays, and stores three."""
    (source,) = sources(monkeypatch, **GPU_STEPS[step])
    kernel = compiled(source, target)
    if target == "gfx942":
        text, wide = kernel.asm["amdgcn"], (r"buffer_load_dwordx4", r"buffer_store_dwordx4")
    else:
        text, wide = kernel.asm["ptx"], (r"ld\.global\.v4\.b32", r"st\.global\.v4\.b32")
    found = [len(re.findall(each, text)) for each in wide]
    assert found[0] >= loads
    assert found[1] == stores
    assert spills(kernel, tmp_path) == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("step", GPU_STEPS)
@pytest.mark.slow(keep=7)
def test_each_form_compiles_without_atomics_or_inexact_instructions(monkeypatch, step, target):
    for source in sources(monkeypatch, **GPU_STEPS[step]):
        assembly = compiled(source, target).asm
        assert not re.findall(r"\batomicrmw\b|\bllvm\.fmuladd", assembly["llir"])
        if step != "counted and clipped":  # Its powers are the device's own.
            assert not re.findall(INEXACT, assembly.get("ptx", ""))


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernel_that_fills_the_tables_compiles(target):
    assert compiled(print_upload(16), target).name == "upload"
