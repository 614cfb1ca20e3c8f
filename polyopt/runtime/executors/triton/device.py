"""All that the engine asks of Triton, whose driver knows the current device and stream."""

import functools
import hashlib
import inspect
import linecache
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource
from triton.language.extra import libdevice
from triton.runtime import driver

from polyopt.compiler.ir import NotFusableError
from polyopt.compiler.triton import THREADS
from polyopt.runtime.backend import HOST

Function = Callable[[int], Callable[..., None]]  # Given the number of programs, it gives a launch.

# Triton settles this when it is imported, by the variable TRITON_INTERPRET.
INTERPRETS = not isinstance(tl.sum, triton.JITFunction)
# With these, each operation rounds as it does on the CPU. A back end ignores those that it lacks.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
_interpreter = threading.Lock()  # All threads share its place in the grid.


def obstacle(device: str) -> str | None:
    """Say why this process cannot launch kernels on a device, if it cannot."""
    if device == HOST and not INTERPRETS:
        return "on the CPU Triton only interprets, if TRITON_INTERPRET=1 is set before its import"
    if device != HOST and INTERPRETS:
        return f"Triton's interpreter, which TRITON_INTERPRET=1 asks for, cannot reach {device}"
    return None


def current_stream() -> int:
    if INTERPRETS:
        return 0
    return int(driver.active.get_current_stream(driver.active.get_current_device()))


def _define(source: str, library: object) -> Any:
    """Triton reads a function's source, so that goes where Python keeps the lines of files."""
    path = f"polyopt-{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    defined: dict[str, Any] = {}
    names = {"__name__": "polyopt", "tl": tl, "libdevice": library}
    exec(compile(source, path, "exec"), names, defined)
    return defined.popitem()[1]


def compiled(source: str, target: Any) -> Any:
    """Compile a function of int64 arguments. That needs no device."""
    function = _define(source, libdevice)
    signature = dict.fromkeys(inspect.signature(function).parameters, "i64")
    options = OPTIONS | {"num_warps": THREADS // max(target.warp_size, 32)}
    return triton.compile(ASTSource(triton.JITFunction(function), signature), target, options)


def _interpreted(source: str) -> Function:
    """The interpreter has no libdevice, and would choose each argument's type by its value."""
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle

    def apply(function: Any, *given: Any) -> Any:
        x, *others = tl.broadcast(*given) if given[1:] else given
        values = function(*(each.handle.data for each in (x, *others)))
        return tl.tensor(TensorHandle(values, x.dtype), x.type)

    functions = {
        "exp": np.exp,
        "log": np.log,
        "tanh": np.tanh,
        "pow": np.power,
        "atan2": np.arctan2,
    }
    library = SimpleNamespace(
        **{name: functools.partial(apply, x) for name, x in functions.items()}
    )
    kernel = InterpretedFunction(_define(source, library))

    def launch(programs: int, *arguments: int) -> None:
        handles = (TensorHandle(np.array([each], np.int64), tl.int64) for each in arguments)
        with _interpreter, np.errstate(all="ignore"):
            kernel[(programs,)](*(tl.tensor(each, tl.int64) for each in handles))

    return lambda programs: functools.partial(launch, programs)


@functools.cache
def load(source: str, device: str) -> Function:
    """Load a function on the current device. It is never unloaded, so a graph may keep it."""
    if INTERPRETS:
        return _interpreted(source)
    try:
        target = driver.active.get_current_target()
        if not device.startswith(target.backend):
            raise RuntimeError(f"this build of Triton drives {target.backend}")
        kernel = compiled(source, target)
        kernel[1, 1, 1]  # This loads it, which must not fail in the middle of a step.
    except Exception as error:  # Each back end, and each tool that it runs, has its own errors.
        lines = str(error).strip().splitlines() or [type(error).__name__]
        raise NotFusableError(
            f"Triton could not load a kernel on {device} ({lines[-1]})"
        ) from error
    return lambda programs: kernel[programs, 1, 1]
