"""Print a program's nodes as straight-line Python, for a framework's graph compiler."""

from collections.abc import Sequence

from polyopt.compiler.ir import REDUCTIONS, Program, shape_of

# What an adapter supplies. Operands are tensors of one dtype, never numbers, and broadcast.
OPERATIONS = (
    *("negative", "abs", "sign", "sqrt", "exp", "expm1", "log", "tanh", "logical_not"),  # (x)
    *("add", "subtract", "multiply", "divide", "remainder", "pow", "matmul"),  # (x, y)
    *("maximum", "minimum", "less", "less_equal", "equal", "not_equal"),
    *("logical_and", "logical_or"),
    "where",  # (condition, x, y)
    *("reduce_sum", "reduce_mean", "reduce_max", "reduce_min"),  # (x, axes, keepdims)
    *("reshape", "broadcast_to", "permute_dims"),  # (x, tuple of integers)
    "slice",  # (x, the start on each axis, the result's shape)
    "concat",  # (tuple of tensors, axis)
    "astype",  # (x, one of the following)
    *("boolean", "float16", "bfloat16", "float32", "float64"),
)


def cast(expression: str, source: str, target: str) -> str:
    if source == target:
        return expression
    return f"astype({expression}, {target.replace('bool', 'boolean')})"


def expression(program: Program, node: int, extents: Sequence[int], dtype: str) -> str:
    """Return the value of a node other than an input. Node n is `vn`, and numbers are `dtype`."""
    op, arguments, own, labels, detail = program.operations[node]
    if op == "number":
        return cast(f"numbers[{detail}]", dtype, own)
    names, first = [f"v{each}" for each in arguments], program.operations[arguments[0]]
    x, shape = names[0], shape_of(labels, extents)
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
        case "and" | "or" | "not":
            op = f"logical_{op}"
    return f"{op}({', '.join(names)})"
