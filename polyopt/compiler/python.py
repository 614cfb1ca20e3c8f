"""Print a program's nodes as straight-line Python, for a framework's graph compiler."""

import math
from collections.abc import Sequence

import numpy as np

from polyopt.compiler.ir import REDUCTIONS, Program, shape_of

# What an adapter supplies. Operands are tensors of one dtype, never numbers, and broadcast.
OPERATIONS = (
    *("negative", "abs", "sign", "sqrt", "exp", "expm1", "log", "tanh", "logical_not"),  # (x)
    *("add", "subtract", "multiply", "divide", "remainder", "pow", "matmul"),  # (x, y)
    *("maximum", "minimum", "less", "less_equal", "equal", "not_equal"),
    *("atan2", "logical_and", "logical_or", "bitwise_and", "bitwise_xor", "bitwise_right_shift"),
    "where",  # (condition, x, y)
    *("reduce_sum", "reduce_mean", "reduce_max", "reduce_min"),  # (x, axes, keepdims)
    *("reshape", "broadcast_to", "permute_dims"),  # (x, tuple of integers)
    "slice",  # (x, the start on each axis, the result's shape)
    "concat",  # (tuple of tensors, axis)
    "triu",  # (x, diagonal)
    "svd",  # (x, full_matrices), which gives (U, S, Vh)
    "pick",  # (tuple, place)
    "full",  # ((), number, dtype=)
    "arange",  # (length, dtype=)
    "astype",  # (x, one of the following)
    *("boolean", "int32", "float16", "bfloat16", "float32", "float64"),
)
UNPRINTABLE = frozenset({"eye", "eigh", "qr", "solve", "argsort", "take"})
_RENAMED = {op: f"logical_{op}" for op in ("and", "or", "not")}
_RENAMED |= {
    "bit_and": "bitwise_and",
    "bit_xor": "bitwise_xor",
    "shift_right": "bitwise_right_shift",
}


def cast(expression: str, source: str, target: str) -> str:
    if source == target:
        return expression
    return f"astype({expression}, {target.replace('bool', 'boolean')})"


def expression(program: Program, node: int, extents: Sequence[int], dtype: str) -> str:
    """Return the value of a node other than an input. Node n is `vn`, and numbers are `dtype`."""
    op, arguments, own, labels, detail = program.operations[node]
    if op == "number":
        return cast(f"numbers[{detail}]", dtype, own)
    if op == "constant":
        return f"full((), {np.array(detail, np.int32).view(own).item()!r}, dtype={own})"
    shape = shape_of(labels, extents)
    if op == "arange":
        return f"reshape(arange({math.prod(shape)}, dtype={own}), {shape})"
    names, first = [f"v{each}" for each in arguments], program.operations[arguments[0]]
    x = names[0]
    if op in REDUCTIONS:
        return f"reduce_{op}({x}, {detail}, {len(labels) == len(first.labels)})"
    match op:
        case "convert":
            return cast(x, first.dtype, own)
        case "round_float16" | "round_bfloat16":
            return f"astype(astype({x}, {op.removeprefix('round_')}), {own})"
        case "view" | "reshape" | "broadcast":
            function = "broadcast_to" if op == "broadcast" else "reshape"
            return x if shape == shape_of(first.labels, extents) else f"{function}({x}, {shape})"
        case "permute":
            return x if list(detail) == sorted(detail) else f"permute_dims({x}, {detail})"
        case "slice":
            return f"slice({x}, {detail}, {shape})"
        case "concat":
            return f"concat(({', '.join(names)},), {detail})"
        case "floor":
            return f"subtract({x}, remainder({x}, astype(equal({x}, {x}), {own})))"
        case "floor_divide":
            return f"divide(subtract({x}, remainder({x}, {names[1]})), {names[1]})"
        case "triu" | "svd":
            return f"{op}({x}, {detail})"
        case "part":
            return f"pick({x}, {detail})"
    return f"{_RENAMED.get(op, op)}({', '.join(names)})"
