"""Compile kernels for this processor, once each."""

import functools
import itertools
import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.llvm.bands import print_bands, transposable
from polyopt.compiler.llvm.kernel import print_sweeps
from polyopt.compiler.llvm.reader import print_reader
from polyopt.compiler.llvm.runtime import print_runtime
from polyopt.compiler.llvm.transfers import print_counting, print_transfer
from polyopt.compiler.loops import Kernel
from polyopt.model.arrays import FLOAT_SIZES

_lock = threading.Lock()
_serial = itertools.count()
if hasattr(os, "register_at_fork"):
    # A child born in the middle of a compilation would wait for the lock for ever.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Runtime(NamedTuple):
    """The JIT, which owns all machine code, and the addresses of the two task loops."""

    jit: Any
    lead: int
    assist: int


def _add(jit: Any, source: str, names: Iterable[str]) -> tuple[int, ...]:
    module = llvm.parse_assembly(source)
    module.verify()
    jit.add_module(module)
    jit.finalize_object()
    return tuple(jit.get_function_address(name) for name in names)


def _processor() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _load_runtime() -> Runtime:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    machine = llvm.Target.from_triple(triple).create_target_machine(*_processor(), opt=2, jit=True)
    jit = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    return Runtime(jit, *_add(jit, print_runtime(triple), ["polyopt_lead", "polyopt_assist"]))


def runtime() -> Runtime:
    """Return the process's runtime."""
    with _lock:
        return _load_runtime()


@functools.cache
def compile_kernel(kernel: Kernel) -> tuple[int, ...]:
    """Return the address of each sweep's function."""
    jit = runtime().jit
    with _lock:
        # LLVM would call a helper that the process may lack, and abort.
        if any(each.dtype == "float16" for each in kernel.buffers) and "-f16c" in _processor()[1]:
            raise NotFusableError("this processor cannot convert float16")
        names = [f"sweep{next(_serial)}" for _ in kernel.sweeps]
        return _add(jit, print_sweeps(kernel, names), names)


@functools.cache
def compile_strided(kernel: Kernel) -> tuple[int, ...]:
    """Like `compile_kernel`, for tensors of which some may be transposed."""
    jit, functions = runtime().jit, list(compile_kernel(kernel))
    with _lock:
        for at, sweep in enumerate(kernel.sweeps):
            if transposable(kernel, sweep):
                name = f"bands{next(_serial)}"
                (functions[at],) = _add(
                    jit, print_bands(name, functions[at], kernel, sweep), [name]
                )
    return tuple(functions)


@functools.cache
def compile_reader() -> tuple[int, ...]:
    """Return the addresses of the functions that record tensors, and that compare them."""
    jit = runtime().jit
    with _lock:
        names = [f"reader{next(_serial)}" for _ in range(2)]
        return _add(jit, print_reader(*names), names)


@functools.cache
def compile_transfer(dtype: str) -> int:
    """Return the address of the function that stages a strided array of this type."""
    jit = runtime().jit
    with _lock:
        name = f"transfer{next(_serial)}"
        text = (
            print_counting(name) if dtype == "index" else print_transfer(name, FLOAT_SIZES[dtype])
        )
        return _add(jit, text, [name])[0]
