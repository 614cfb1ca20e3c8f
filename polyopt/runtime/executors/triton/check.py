"""Run a kernel on scratch memory, beside the CPU's, before it first touches a model.

Triton has many back ends and versions, and each compiles every kernel in its own way.
"""

import math

import numpy as np

from polyopt.compiler.descriptors import number_count
from polyopt.compiler.ir import GRAD, INDEX, PARAM, PLACE, NotFusableError, Operand
from polyopt.compiler.loops import LoopNest
from polyopt.compiler.triton import Variant
from polyopt.model.arrays import NumpyArray, Shape, contiguous_strides, numpy_dtype
from polyopt.model.quantize import BLOCK, CODES, coded, decoded
from polyopt.model.state import ParamState
from polyopt.rule import Array
from polyopt.runtime.backend import HOST, Backend, View
from polyopt.runtime.executors.cpu.launcher import CpuLauncher
from polyopt.runtime.executors.triton.launcher import TritonLauncher
from polyopt.runtime.operands import Operands

# Of an array's norm. Sums have another order on the CPU, so a few elements may round the other way.
_TOLERANCES = {"float64": 1e-5, "float32": 1e-5}
_COARSE_TOLERANCE = 3e-3
verdicts: dict[object, str | None] = {}


class _Scratch:
    """Random operands in one array of bytes, for a tensor with whole and partial tiles."""

    def __init__(self, loops: LoopNest, variant: Variant) -> None:
        kernel, random = loops.kernel, np.random.default_rng(0)
        self.shape = tuple(side + 1 for side in variant.sides)
        if kernel.rank > 1:
            self.shape = (*self.shape[:-1], 2 * variant.sides[-1])
        self.numbers = random.uniform(0.25, 0.75, number_count(kernel)).tolist()
        # Each operand's view from the address 0, and its length in bytes.
        self.operands: dict[Operand, tuple[View, int]] = {}
        pieces: list[bytes] = []
        for at, operand in loops.arrays.items():
            dtype, axes = kernel.buffers[at].dtype, kernel.buffers[at].axes
            if dtype in ("index", "scale"):
                continue
            shape, start = tuple(self.shape[axis] for axis in axes), sum(map(len, pieces))
            apart = 1 + (variant.strided and operand == GRAD)
            values = random.uniform(0.5, 1.5, apart * math.prod(shape))
            array = coded(values, dtype) if dtype in CODES else values.astype(numpy_dtype(dtype))
            strides = tuple(apart * array.itemsize * n for n in contiguous_strides(shape))
            self.operands[operand] = View(shape, dtype, HOST, start, strides), array.nbytes
            pieces += [array.tobytes(), bytes(-array.nbytes % 64)]
        self.memory = np.frombuffer(b"".join(pieces), np.int32)

    def at(self, address: int, device: str) -> Operands:
        """Return the operands in a copy of the memory."""
        views = {
            operand: view._replace(device=device, address=address + view.address)
            for operand, (view, _) in self.operands.items()
        }
        for operand, view in list(views.items()):
            if view.dtype in CODES:
                scales = View(view.shape, "scale", device, view.address + BLOCK)
                views[Operand("scale", operand.key)] = scales
        views[INDEX] = View(self.shape, "index", device, 2**32, contiguous_strides(self.shape))
        views[PLACE] = views[INDEX]
        for operand in (PARAM, GRAD):  # A kernel that reads neither still needs the shape.
            views.setdefault(operand, views[INDEX]._replace(dtype="float32", address=address))
        return Operands(0, ParamState(), views)

    def values(self, memory: NumpyArray, operand: Operand) -> NumpyArray:
        view, length = self.operands[operand]
        array = memory.view(np.uint8)[view.address :][:length].view(numpy_dtype(view.dtype))
        return (decoded(array, view.shape) if view.dtype in CODES else array).astype(np.float64)


def _disagreement(loops: LoopNest, variant: Variant, backend: Backend, like: Array) -> str | None:
    scratch, device = _Scratch(loops, variant), backend.view(like).device
    loops = loops._replace(merged=tuple((axis,) for axis in range(loops.kernel.rank)))
    expected, tensor = scratch.memory.copy(), backend.upload(scratch.memory.copy(), like)
    on_host = scratch.at(expected.ctypes.data, HOST)
    on_device = scratch.at(backend.view(tensor).address, device)

    def sides(extents: object) -> Shape:
        return variant.sides

    launcher = CpuLauncher(loops, [on_host], False)
    launcher.prepare([on_host.views[GRAD].address], [scratch.numbers], None, 1, None)()
    ours = TritonLauncher(loops, [on_device], False, backend, tensor, sides)
    ours.prepare([on_device.views[GRAD].address], [scratch.numbers], None, None)()
    found = backend.read(tensor)
    for operand, (view, _) in scratch.operands.items():
        one, other = (scratch.values(each, operand) for each in (found, expected))
        finite = np.isfinite(other)
        gap, size = (np.linalg.norm(each) for each in (one[finite] - other[finite], other[finite]))
        alike = np.array_equal(one[~finite], other[~finite], equal_nan=True)
        if not (alike and gap <= _TOLERANCES.get(view.dtype, _COARSE_TOLERANCE) * size):
            return f"a trial of its Triton kernel on {device} gave other results than the CPU's"
    return None


def check_kernel(loops: LoopNest, variant: Variant, backend: Backend, like: Array) -> None:
    """Raise unless a kernel follows the CPU's. The first call for it waits for the device."""
    key = loops.kernel, variant, type(backend), backend.view(like).device
    if key not in verdicts:
        verdicts[key] = _disagreement(loops, variant, backend, like)
    if reason := verdicts[key]:
        raise NotFusableError(reason)
