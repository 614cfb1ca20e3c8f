"""One parameter's update as straight-line functions, for a framework's graph compiler.

    graph = print_update(rule, param_spec, state_specs)
    update = graph.function(operations)
    new_param, *new_state = update(param, grad, step, changing, numbers, state)

`step` (counting from 1), the items of the tuple `changing` and `numbers[i]` are 0-d tensors of
`graph.dtype`, which is float64 only for a float64 parameter. `state` is a tuple in the order of
the specs. Results have the shapes and types of the inputs. Nothing is written in place, but a
result may be one of the inputs, so assign them only after the call.

`update` is `apply(param, grad, prologue(step, changing, numbers), state)`. Parameters that share a
step and a `Graph` can share one call of `prologue`.

`graph.numbers` holds all that follows from the other options, worked out in float64. If a changed
rule prints the same `source`, a compiled graph needs only the new numbers.
"""

import atexit
import contextlib
import functools
import itertools
import os
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from polyopt import compiler, scalar
from polyopt.compiler.draws import with_draws
from polyopt.compiler.inline import symbolic_step
from polyopt.compiler.ir import (
    FACTOR,
    GRAD,
    HALF,
    PARAM,
    RANDOM,
    STEP_COUNT,
    NotFusableError,
    Operand,
    Program,
)
from polyopt.compiler.lower import Access, Storage, signature
from polyopt.compiler.prologue import NeedsNumbersError
from polyopt.compiler.python import OPERATIONS, UNPRINTABLE, cast, expression
from polyopt.compiler.stand_in import STAND_IN, recording
from polyopt.compiler.step import Update, clipping_factor, gradient_norm
from polyopt.compiler.tape import Tape
from polyopt.formats.output import scratch_folder
from polyopt.model.arrays import Shape, Spec, working_dtype
from polyopt.model.groups import NO_PREPROCESSING, Preprocessing
from polyopt.model.layout import state_layout
from polyopt.model.quantize import NUMPY_BITS
from polyopt.rule import Array, Namespace, Rule

__all__ = ["MASTER", "OPERATIONS", "Graph", "define", "print_clipping", "print_update"]

MASTER = "master weights"  # the key of the float32 copy among a parameter's state specs
_serial_numbers = itertools.count()
_UPDATE = """def update(param, grad, step, changing, numbers, state):
    return apply(param, grad, prologue(step, changing, numbers), state)
"""


class Graph(NamedTuple):
    """A printed update. Its source holds only names and integers of our own making."""

    source: str
    numbers: tuple[float, ...]
    dtype: str

    def function(
        self, operations: Mapping[str, Any], name: str = "update"
    ) -> Callable[..., tuple[Any, ...]]:
        """Return a function over `OPERATIONS`, whose source `inspect` can find."""
        used = {each: operations[each] for each in OPERATIONS if each in self.source}
        module = define(self.source, used)
        function: Callable[..., tuple[Any, ...]] = getattr(module, name)
        return function

    @property
    def prologue(self) -> str:
        """The source of that function alone."""
        return self.source.partition("def apply(")[0]

    @property
    def reads_step(self) -> bool:
        """If it does not, any value will do for the step."""
        return " = step\n" in self.prologue


def define(source: str, names: Mapping[str, Any]) -> types.ModuleType:
    """Run source as a module that sees these names, and whose lines `inspect` can find."""
    return _define(source, tuple(names.items()))


@functools.cache
def _folder(process: int) -> Path:
    """It is removed when the process ends or, if that is killed, by the next."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch_folder())


@functools.cache
def _define(source: str, names: tuple[tuple[str, Any], ...]) -> types.ModuleType:
    name = f"polyopt_graph_{next(_serial_numbers)}"
    module = sys.modules[name] = types.ModuleType(name)
    # MindSpore's compiler opens the file, and logs an error for each line if there is none.
    file = module.__file__ = str(_folder(os.getpid()) / f"{name}.py")
    Path(file).write_text(source)
    vars(module).update(names)
    exec(compile(source, file, "exec"), vars(module))
    return module


class _Expression(NamedTuple):
    """The source of a value. `Access` prints loads and stores by treating these as arrays."""

    text: str
    shape: Shape
    dtype: str


class _Printer:
    """The few functions of an array namespace that `Access` needs for that."""

    float32, float64 = "float32", "float64"

    def astype(self, x: _Expression, dtype: str) -> _Expression:
        return x._replace(text=cast(x.text, x.dtype, dtype), dtype=dtype)

    def matrix_transpose(self, x: _Expression) -> _Expression:
        return x._replace(text=f"permute_dims({x.text}, (1, 0))", shape=x.shape[::-1])

    def reshape(self, x: _Expression, shape: Shape) -> _Expression:
        return x._replace(text=f"reshape({x.text}, {shape})", shape=shape)

    def broadcast_to(self, x: _Expression, shape: Shape) -> _Expression:
        return x._replace(text=f"broadcast_to({x.text}, {shape})", shape=shape)

    def max(self, x: _Expression) -> _Expression:
        axes = tuple(range(len(x.shape)))
        return x._replace(text=f"reduce_max({x.text}, {axes}, False)", shape=())


_ACCESS = Access(_Printer(), NUMPY_BITS)  # A graph rounds to nearest, so it uses no bits.


def _load(storage: Storage, name: str) -> str:
    loaded: _Expression = _ACCESS.load(storage, _Expression(name, *storage.stored))
    return loaded.text


def _store(storage: Storage, name: str) -> str:
    value = _ACCESS.store(storage, _Expression(name, *storage.seen))
    return cast(value.text, value.dtype, storage.stored.dtype)


def print_update(
    rule: Rule,
    param: Spec,
    state: Mapping[str, Spec],
    *,
    grad_dtype: str | None = None,
    preprocessing: Preprocessing = NO_PREPROCESSING,
    transposed: bool = False,
    clipped: bool = False,
    changing: Sequence[str] = ("lr",),
    nonzero: Collection[str] = (),
) -> Graph:
    """Print the update of a parameter and its state, given as they are stored.

    `state` has the rule's arrays, its scalar state (stored with any shape and float type; the
    largest element counts) and perhaps `MASTER`. `changing` names the options that arrive as
    tensors, and `nonzero` those on which the rule may branch, as for `trace`. With `clipped`,
    the factor for the gradient arrives after those options.
    """
    if rule.init_shared():
        raise _unprintable(rule, "its parameters share state")
    dtype = working_dtype(param.dtype)
    state_names = {key: f"state[{at}]" for at, key in enumerate(state)}
    returned = {name: name for name in ("param", *state_names.values())}
    if 0 in param.shape:
        return Graph(_source([], [], [], returned.values()), (), dtype)

    storages = signature(
        rule,
        param,
        grad_dtype or param.dtype,
        state,
        master=state.get(MASTER),
        transposed=transposed,
    )
    scalars = state_layout(rule, storages[PARAM].seen).scalars
    update = Update(rule, 1, dict.fromkeys(scalars, 0.0), preprocessing)
    try:
        program, numbers, extents, selects = symbolic_step(
            update, storages, clipped=clipped, changing=changing, nonzero=nonzero
        )
    except (NotFusableError, NeedsNumbersError) as reason:
        raise untraceable(reason) from None
    # Paddle's solve raises for a singular matrix, which would stop a graph among its writes.
    if program.uses(UNPRINTABLE):
        raise _unprintable(rule, "it uses eye, eigh, qr, solve, argsort or take")
    if selects and program.uses({"svd"}):
        raise _unprintable(
            rule,
            "a graph computes both branches of a cond, and so would take its svd at every step",
        )
    program = with_draws(program, in_kernel=False)

    # The prologue takes what all parameters have in common.
    options = [*(Operand("option", name) for name in changing), FACTOR]
    common = {STEP_COUNT: "step"} | {x: f"changing[{at}]" for at, x in enumerate(options)}
    single = Spec((), dtype)
    storages |= dict.fromkeys(common, Storage(single, single))
    storages |= {Operand("scalar", key): Storage(state[key], single) for key in scalars}
    names = common | {PARAM: state_names.get(MASTER, "param"), GRAD: "grad", HALF: "param"}
    names |= {x: state_names[x.key] for x in storages if x.role in ("state", "scalar")}

    for old, new in program.changes:
        operand = program.operand(old)
        returned[names[operand]] = _store(storages[operand], f"v{new}")
    loads = {x: _load(storage, names[x]) for x, storage in storages.items()}
    lines = _lines(program, loads, common, extents, dtype)
    return Graph(_source(*lines, returned.values()), numbers, dtype)


def print_function(function: Callable[..., Sequence[Array]], count: int, dtype: str) -> Graph:
    """Print `function(xp, *values)`, which takes `count` arrays of one element and gives a tuple.

    The graph's own function is called as `update(values, numbers)`, with two tuples.
    """
    tape = Tape(STAND_IN, (), dtype, dtype)
    values = [tape.record("input", (), dtype, (), (at, dtype)) for at in range(count)]
    with recording(tape):
        results = [tape.operand(each, dtype).node for each in function(STAND_IN, *values)]
    program = Program(tuple(tape.operations), (), 0)
    if any(each.op in RANDOM for each in program.operations):
        raise TypeError(
            "A rule's init cannot use xp.random where a graph divides the parameters, since it "
            "does not see their whole shapes there. Keep the parameters whole."
        )
    lines = [
        f"v{node} = {f'values[{node}]' if node < count else expression(program, node, (), dtype)}"
        for node in program.needed(results)
    ]
    source = _function("update(values, numbers)", lines, (f"v{node}" for node in results))
    return Graph(source, tuple(map(float, tape.numbers)), dtype)


def print_clipping(loss_scales: Sequence[float], dtype: str) -> Graph:
    """Print the norm of all gradients and the factor that clips them, as `print_function` does.

    The values are the limit on the norm, and then a sum of squares for each loss scale.
    """

    def clip(xp: Namespace, max_norm: Array, *squares: Array) -> tuple[Array, Array]:
        norm = gradient_norm(xp, zip(squares, loss_scales, strict=True))
        return norm, clipping_factor(xp, norm, max_norm)

    return print_function(clip, 1 + len(loss_scales), dtype)


def _lines(
    program: Program,
    loads: Mapping[Operand, str],
    common: Collection[Operand],
    extents: Sequence[int],
    dtype: str,
) -> tuple[list[str], list[int], list[str]]:
    """Return the prologue's lines, the nodes that it hands over, and the other lines."""
    early: dict[int, str] = {}
    late: dict[int, str] = {}
    results = [new for _, new in program.changes]
    for node in program.needed(results):
        op, arguments, _, labels, detail = program.operations[node]
        if op == "input":
            value, is_early = loads[detail[0]], detail[0] in common
        else:
            value = expression(program, node, extents, dtype)
            is_early = not labels and all(each in early for each in arguments)
        (early if is_early else late)[node] = f"v{node} = {value}"
    used = {*results, *(each for node in late for each in program.operations[node].arguments)}
    return list(early.values()), sorted(used & early.keys()), list(late.values())


def _function(head: str, lines: list[str], values: Iterable[str]) -> str:
    returned = f"return ({''.join(f'{each}, ' for each in values)})"
    return "\n    ".join([f"def {head}:", *lines, returned]) + "\n"


def _source(early: list[str], handed: list[int], late: list[str], results: Iterable[str]) -> str:
    taken = [f"v{node} = shared[{at}]" for at, node in enumerate(handed)]
    prologue = _function("prologue(step, changing, numbers)", early, (f"v{n}" for n in handed))
    return (
        prologue + _function("apply(param, grad, shared, state)", taken + late, results) + _UPDATE
    )


def _unprintable(rule: Rule, because: str) -> TypeError:
    return TypeError(
        f"{rule.name} cannot run in a compiled graph, because {because}. Step outside the graph, "
        "in PyNative or dynamic mode; the model and its gradients can stay compiled."
    )


def untraceable(reason: Exception) -> TypeError:
    """Return the error that names the rule's line."""
    ours = (str(Path(compiler.__file__).parent), scalar.__file__)
    frames = traceback.extract_tb(reason.__traceback__)
    frame = next(each for each in reversed(frames) if not each.filename.startswith(ours))
    return TypeError(
        f"This rule cannot run in a compiled graph: in {frame.filename}, line {frame.lineno} "
        f"({frame.line!r}) {reason}. Use operators, xp, and polyopt.scalar's sqrt, minimum, "
        "maximum and where, or step outside the graph."
    )
