"""Print each sweep as a CUDA kernel in which one warp processes one tile of one tensor.

Which lane takes an element follows from the parameter's shape and the order of its axes in
memory, whatever the addresses, so every run gives the same sums. As on the CPU, a reduction
leaves each tile's result in a float64 slab of its own, and whoever uses the result combines the
slabs in a fixed order.
"""

from importlib.resources import files
from typing import TypeAlias

from polyopt.compiler.cuda.flat import FlatPrinter
from polyopt.compiler.cuda.nested import Nest, NestedPrinter
from polyopt.compiler.descriptors import DescriptorLayout, NestedLayout
from polyopt.compiler.loops import Kernel

BLOCK = 128  # threads
# With these, each operation rounds as it does on the CPU.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
ARGUMENT_WORDS = 512  # of 8 bytes: the most that every driver lets a launch carry
HEAD_WORDS = 7  # the fields of `Arguments` that come before its words
UPLOAD_WORDS = ARGUMENT_WORDS - 2

# For each sweep of a kernel with several axes, the nests that its tensors need.
Nests: TypeAlias = tuple[tuple[Nest, ...], ...]

# Without `__grid_constant__`, a thread might copy the whole argument in order to index it.
_HEAD = (
    f'extern "C" __global__ void __launch_bounds__({BLOCK}) '
    "{}(const __grid_constant__ Arguments arguments)"
)

UPLOAD = f"""struct Arguments {{ long long *target, count, words[{UPLOAD_WORDS}]; }};
{_HEAD.format("upload")} {{
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < arguments.count) arguments.target[at] = arguments.words[at];
}}
"""


def nested_layout(kernel: Kernel, nests: Nests) -> NestedLayout:
    return NestedLayout.of(kernel, max(len(nest.loops.axes) for nest in nests[0]))


def _print_sweep(kernel: Kernel, number: int, grad: int | None, nests: Nests) -> list[str]:
    width = (nested_layout(kernel, nests) if nests else DescriptorLayout.of(kernel)).width
    lines = [
        _HEAD.format(f"sweep{number}") + " {",
        f"  const Tile tile = find_tile(arguments, {number});",
        "  if (tile.tensor < 0) return;",
        "  const int64* descriptors = pointer<int64>(arguments.descriptors);",
        f"  const int64* descriptor = descriptors + tile.tensor * {width};",
        "  const int lane = threadIdx.x % LANES;",
    ]
    if not nests:
        size = DescriptorLayout.of(kernel).tile_sizes
        return [*lines, *FlatPrinter(kernel, number, grad, size).lines, "}"]
    layout = nested_layout(kernel, nests)
    if kernel.is_flat(kernel.sweeps[number]):
        return [*lines, *FlatPrinter(kernel, number, grad, layout.grids(number) + 1).lines, "}"]
    lines.append(f"  switch (descriptor[{layout.nests + number}]) {{")
    for at, nest in enumerate(nests[number]):
        body = NestedPrinter(kernel, number, grad, nest, layout).lines
        lines += [f"  case {at}: {{", *body, "    return;", "  }"]
    return [*lines, "  }", "}"]


def print_kernel(kernel: Kernel, grad: int | None, nests: Nests, strided: bool) -> str:
    """Return a module with the kernels `sweep0`, `sweep1`... `grad` is the gradient's buffer."""
    lines = [
        f"constexpr bool STRIDED = {int(strided)};",
        (files(__package__) / "prelude.cuh").read_text(),
    ]
    for number in range(len(kernel.sweeps)):
        lines += ["", *_print_sweep(kernel, number, grad, nests)]
    return "\n".join(lines) + "\n"
