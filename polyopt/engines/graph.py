"""One parameter's update as a straight-line function, for a framework's graph compiler.

    graph = print_update(rule, param_spec, state_specs)
    update = graph.function(operations)
    new_param, *new_state = update(param, grad, step, changing, numbers, state)

`step` (counting from 1), the members of the tuple `changing` and `numbers[i]` are 0-d tensors of
`graph.dtype`, which is float64 only for a float64 parameter. `state` is a tuple in the order of
the specs. Results have the shapes and types of the inputs. Nothing is written in place, but a
result may be one of the inputs, so assign them only after the call.

`graph.numbers` holds all that follows from the other options, worked out in float64. If a changed
rule prints the same `source`, a compiled graph needs only the new numbers.
"""

import functools
import hashlib
import linecache
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from polyopt.compiler.python.namespace import new_script
from polyopt.compiler.python.symbols import Script, Symbol
from polyopt.dtypes import working_dtype
from polyopt.rule import Rule, options_of
from polyopt.state import Spec, state_layout
from polyopt.treatment import UNTREATED, Treatment
from polyopt.update import Update, current_weights

# What an adapter supplies. Operands are tensors of one dtype, never numbers, and broadcast.
OPERATIONS = (
    *("negative", "abs", "sign", "sqrt", "exp", "expm1", "log", "tanh", "logical_not"),  # (x)
    *("add", "subtract", "multiply", "divide", "remainder", "pow", "matmul"),  # (x, y)
    *("maximum", "minimum", "less", "less_equal", "equal", "not_equal"),
    *("logical_and", "logical_or"),
    "where",  # (condition, x, y)
    *("reduce_sum", "reduce_mean", "reduce_max", "reduce_min"),  # (x, axes, keepdims)
    *("reshape", "broadcast_to", "permute_dims"),  # (x, tuple of integers)
    "astype",  # (x, one of the following)
    *("boolean", "float16", "bfloat16", "float32", "float64"),
)
MASTER = "master weights"  # the key of the float32 copy among a parameter's state specs


class Graph(NamedTuple):
    """A printed update. Its source holds only names and integers of our own making."""

    source: str
    numbers: tuple[float, ...]
    dtype: str

    def function(self, operations: Mapping[str, Any]) -> Callable[..., tuple[Any, ...]]:
        """Return the update as a function over `OPERATIONS`, whose source `inspect` can find."""
        return _define(self.source, tuple(operations[name] for name in OPERATIONS))


@functools.cache
def _define(source: str, operations: tuple[Any, ...]) -> Callable[..., tuple[Any, ...]]:
    name = "polyopt_graph_" + hashlib.sha256(f"{source}{operations}".encode()).hexdigest()[:16]
    module = sys.modules[name] = types.ModuleType(name)
    # No such file is written, but MindSpore wants its folder to exist.
    file = module.__file__ = str(Path(__file__).with_name(f"{name}.py"))
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    vars(module).update(zip(OPERATIONS, operations, strict=True))
    exec(compile(source, file, "exec"), vars(module))
    update: Callable[..., tuple[Any, ...]] = module.update
    return update


def print_update(
    rule: Rule,
    param: Spec,
    state: Mapping[str, Spec],
    *,
    grad_dtype: str | None = None,
    treatment: Treatment = UNTREATED,
    transposed: bool = False,
    changing: Sequence[str] = ("lr",),
    nonzero: Collection[str] = (),
) -> Graph:
    """Print the update of a parameter and its state, given as they are stored.

    `state` has the rule's arrays, its scalar state (stored with any shape and float type; the
    largest element counts) and perhaps `MASTER`. `changing` names the options that arrive as
    tensors: "betas.0" is the first of a tuple. An `if` on one raises, unless `nonzero` vouches that
    the branch for values other than zero will do.
    """
    script = new_script(working_dtype(param.dtype))
    xp = script.xp
    stored = script.define("param", *param)
    kept = {
        key: script.define(f"state[{at}]", *spec) for at, (key, spec) in enumerate(state.items())
    }
    if 0 in param.shape:
        return _finish(script, [stored, *kept.values()])
    seen = Spec(param.shape[::-1] if transposed else param.shape, script.dtype)
    layout = state_layout(rule, seen)

    def as_seen(x: Symbol, wanted: Spec) -> Any:
        x = xp.astype(x, wanted.dtype)
        return x.mT if transposed and wanted.shape == seen.shape else xp.reshape(x, wanted.shape)

    def as_stored(x: Symbol, like: Symbol) -> Any:
        x = x.mT if transposed and x.shape == seen.shape else x
        x = xp.reshape(x, like.shape) if x.size == like.size else xp.broadcast_to(x, like.shape)
        return xp.astype(x, like.dtype)

    weights = stored
    if MASTER in kept:
        rounded = xp.astype(xp.astype(kept[MASTER], param.dtype), "float32")
        weights = current_weights(xp, kept[MASTER], rounded, xp.astype(stored, "float32"))
    grad = script.define("grad", param.shape, grad_dtype or param.dtype)
    inputs = {key: as_seen(kept[key], spec) for key, spec in layout.arrays.items()}
    inputs |= {key: xp.astype(xp.max(kept[key]), script.dtype) for key in layout.scalars}
    step: Any = script.define("step", (), script.dtype)
    update = Update(_with_symbols(rule, script, changing, nonzero), step, treatment=treatment)
    new_param, results, _ = update.apply(xp, as_seen(weights, seen), as_seen(grad, seen), inputs)

    results |= {key: xp.asarray(results[key]) for key in layout.scalars}
    specs = layout.arrays | dict.fromkeys(layout.scalars, Spec((), script.dtype))
    checks = [(f"state {key!r}", results[key], spec) for key, spec in specs.items()]
    for what, new, spec in [("the parameter", new_param, seen), *checks]:
        update.check_result(what, spec, Spec(new.shape, new.dtype) if type(new) is Symbol else None)
    results[MASTER] = new_param
    new_state = [
        as_stored(results[key], old) if key in results else old for key, old in kept.items()
    ]
    return _finish(script, [as_stored(new_param, stored), *new_state])


def _with_symbols(
    rule: Rule, script: Script, changing: Sequence[str], nonzero: Collection[str]
) -> Rule:
    options = options_of(rule)
    for at, target in enumerate(changing):
        symbol = script.define(f"changing[{at}]", (), script.dtype)
        symbol.known_nonzero = target in nonzero
        name, indexed, index = target.partition(".")
        old, position = options[name], int(index or 0)
        options[name] = (*old[:position], symbol, *old[position + 1 :]) if indexed else symbol
    copy = object.__new__(type(rule))
    for name, value in options.items():
        object.__setattr__(copy, name, value)
    # Whatever a rule holds besides its options may have been derived from one that changes.
    if getattr(rule, "__dict__", {}).keys() - options.keys() and hasattr(copy, "__post_init__"):
        copy.__post_init__()
    return copy


def _finish(script: Script, results: Sequence[Symbol]) -> Graph:
    lines = [f"    {line.name} = {line.expression}\n" for line in script.needed_for(results)]
    returned = f"    return ({''.join(f'{each.name}, ' for each in results)})\n"
    source = "".join(
        ["def update(param, grad, step, changing, numbers, state):\n", *lines, returned]
    )
    return Graph(source, tuple(script.numbers), script.dtype)
