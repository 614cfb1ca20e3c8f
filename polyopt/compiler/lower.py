"""The one load and store layer, between the tensors that hold operands and the rule's values.

`signature` says how each operand is stored. `Access` loads and stores accordingly: it upcasts,
transposes, decodes int8 state and rounds stochastically. The eager and foreach engines, graphs and
`polyopt.functional` use it on whole arrays. `with_rounding` traces it into a kernel's program.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from polyopt.compiler.ir import GRAD, HALF, INDEX, PARAM, Labels, Operand, Program, renumbered
from polyopt.compiler.stand_in import STAND_IN
from polyopt.compiler.tape import Tape, Traced
from polyopt.model.arrays import Shape, Spec, contiguous_strides, is_half, working_dtype
from polyopt.model.layout import state_layout
from polyopt.model.precision import FULL_PRECISION, Precision
from polyopt.model.quantize import (
    BLOCK,
    BLOCK_BYTES,
    CODES,
    NUMPY_BITS,
    Bits,
    decode,
    encode,
    noise_for,
    pack,
    random_bits,
    round_stochastically,
    step_bits,
    unpack,
    wrapped,
)
from polyopt.rule import Array, Namespace, Rule


class Storage(NamedTuple):
    """How one operand is stored, and how the rule sees it."""

    stored: Spec
    seen: Spec
    transposed: bool = False
    noise: int | None = None  # If it is rounded stochastically, this half of the bits does that.

    @property
    def is_coded(self) -> bool:
        return self.stored.dtype in CODES

    def for_one_element(self) -> "Storage":
        """Return what a kernel needs to know. Its strides take care of shapes."""
        return Storage(Spec((), self.stored.dtype), Spec((), self.seen.dtype), noise=self.noise)


Signature: TypeAlias = dict[Operand, Storage]


def signature(
    rule: Rule,
    param: Spec,
    grad_dtype: str,
    state: Mapping[str, Spec],
    *,
    master: Spec | None = None,
    transposed: bool = False,
    precision: Precision = FULL_PRECISION,
    whole: Shape | None = None,
) -> Signature:
    """Return the storage of a step's arrays, given the shapes and types of their tensors.

    With `master`, the rule updates the master weights, and the parameter is the operand `HALF`.
    If the parameter is a shard, the rule sees the shape `whole`.
    """
    weights = master or param
    shape = whole or (param.shape[::-1] if transposed else param.shape)
    seen = Spec(shape, working_dtype(weights.dtype))
    transposed = transposed and len(param.shape) == 2
    stochastic = precision.rounding == "stochastic" and is_half(weights.dtype)
    storages = {
        PARAM: Storage(weights, seen, transposed, 0 if stochastic else None),
        GRAD: Storage(Spec(param.shape, grad_dtype), seen, transposed),
    }
    for position, (key, wanted) in enumerate(state_layout(rule, seen).arrays.items()):
        stored = state[key]
        coded = stored.dtype in CODES  # Codes are laid out as the rule sees their values.
        compact = precision.is_compact and (coded or stored == (param.shape, "bfloat16"))
        like_param = wanted.shape == seen.shape and not coded
        noise = position % 2 if compact else None
        storages[Operand("state", key)] = Storage(stored, wanted, transposed and like_param, noise)
    if master:
        storages[HALF] = Storage(param, seen, transposed)
    return storages


class Access:
    """Loads and stores whole arrays with a library's own operations.

    With `stacked`, each array has a first axis that its storage does not know of.
    """

    def __init__(self, xp: Namespace, bits: Bits, stacked: bool = False) -> None:
        self._xp, self._bits, self._lead = xp, bits, int(stacked)

    def load(self, storage: Storage, x: Array) -> Array:
        """Return the value that the rule sees."""
        stored, seen = storage.stored, storage.seen
        if storage.is_coded:
            return self._cast(self._decode(storage, x), "float32", seen.dtype)
        x = self._cast(x, stored.dtype, seen.dtype)
        return self._arrange(x, stored.shape, seen.shape, storage.transposed)

    def store(self, storage: Storage, x: Array, random: Array = None) -> Array:
        """Return what to write, which converts any floats to the stored type exactly or to nearest.

        With `random`, an operand that has noise is rounded stochastically.
        """
        stored, seen = storage.stored, storage.seen
        if random is not None and storage.noise is not None:
            x = self._cast(x, seen.dtype, "float32")
            noise = noise_for(self._bits, random, storage.noise)
            if storage.is_coded:
                return self._encode(storage, x, noise)
            x = self._round(storage, x, noise)
        return self._arrange(x, seen.shape, stored.shape, storage.transposed)

    def random_bits(
        self, streams: Sequence[int], shape: Shape, step: Array, like: Array, strides: Shape = ()
    ) -> Array:
        """Return one step's bits for arrays of a shape, each of which has its own stream.

        `step` is a number, or an array with one for each. The bits are those that a kernel draws.
        A slice of a parameter has the `strides` of the whole.
        """
        xp, bits = self._xp, self._bits
        if isinstance(step, int | float):
            key = int(step_bits(NUMPY_BITS, np.array([step], np.int32))[0])
        else:
            key = step_bits(bits, bits.convert(xp.reshape(step, (-1, 1)), "int32"))
        length = -(-math.prod(shape) // BLOCK) * BLOCK
        places = xp.reshape(bits.count(length, like), (1, -1))
        for axis, stride in enumerate(contiguous_strides(shape)[: len(strides)]):
            if gap := strides[axis] - stride:  # Between two rows lie the other slices.
                along = bits.count(length, like) // stride % shape[axis]
                places = places + along * wrapped(gap)
        # A copy from the host would wait for the device, and could not be captured in a graph.
        index = bits.concat([places + wrapped(each) for each in streams])
        return random_bits(bits, xp.reshape(index, (len(streams), -1)), key)

    def _cast(self, x: Array, source: str, target: str) -> Array:
        return x if source == target else self._xp.astype(x, getattr(self._xp, target))

    def _reshape(self, x: Array, shape: Shape) -> Array:
        return self._xp.reshape(x, (*x.shape[: self._lead], *shape))

    def _arrange(self, x: Array, source: Shape, target: Shape, transposed: bool) -> Array:
        if transposed:
            return self._xp.matrix_transpose(x)
        # Some native classes keep one number in a tensor of their parameter's shape.
        if math.prod(source) > math.prod(target):
            return self._xp.max(x)
        if math.prod(source) < math.prod(target):
            return self._xp.broadcast_to(x, target)
        return x if source == target else self._reshape(x, target)

    def _decode(self, storage: Storage, blocks: Array) -> Array:
        xp, lead, shape = self._xp, tuple(blocks.shape[: self._lead]), storage.seen.shape
        values = unpack(self._bits, xp.reshape(blocks, (-1, BLOCK_BYTES)), storage.stored.dtype)
        values, size = xp.reshape(values, (*lead, -1)), math.prod(shape)
        return self._reshape(self._bits.cut(values, 0, size) if size % BLOCK else values, shape)

    def _encode(self, storage: Storage, x: Array, noise: Array) -> Array:
        xp, bits, size = self._xp, self._bits, math.prod(storage.seen.shape)
        flat = xp.reshape(x, (noise.shape[0], size))
        if padding := noise.shape[1] - size:
            flat = bits.concat([flat, xp.zeros_like(bits.cut(flat, 0, padding))])
        flat, noise = xp.reshape(flat, (-1, BLOCK)), xp.reshape(noise, (-1, BLOCK))
        blocks = pack(bits, flat, noise, storage.stored.dtype)
        return xp.reshape(blocks, (*x.shape[: self._lead], *storage.stored.shape))

    def _round(self, storage: Storage, x: Array, noise: Array) -> Array:
        xp, bits, size = self._xp, self._bits, math.prod(storage.seen.shape)
        flat = xp.reshape(x, (noise.shape[0], size))
        noise = bits.cut(noise, 0, size) if size % BLOCK else noise
        rounded = round_stochastically(bits, flat, noise, storage.stored.dtype)
        return xp.reshape(rounded, tuple(x.shape))


class _ElementAccess(Access):
    """The same for one element of a kernel, where a code comes as a pair with its block's scale."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(STAND_IN, TracedBits(tape))
        self._tape = tape

    def element_bits(self, index: Traced, step: Traced) -> Traced:
        """Return the random bits of the element at an index of its stream."""
        key = step_bits(self._bits, self._bits.convert(step, "int32"))
        bits: Traced = random_bits(self._bits, index, key)
        return bits

    def _cast(self, x: Traced, source: str, target: str) -> Traced:
        return self._tape.operand(x, target)

    def _decode(self, storage: Storage, blocks: tuple[Traced, Traced]) -> Array:
        return decode(self._bits, *blocks, storage.stored.dtype)

    def _encode(self, storage: Storage, x: Traced, noise: Traced) -> Array:
        return encode(self._bits, x, noise, storage.stored.dtype)

    def _round(self, storage: Storage, x: Traced, noise: Traced) -> Array:
        return round_stochastically(self._bits, x, noise, storage.stored.dtype)


class ConstantTape(Tape):
    """Its numbers are part of the program. A "constant" has the bits of one as its detail."""

    def operand(self, value: Any, dtype: str) -> Traced:
        if type(value) is Traced:
            return super().operand(value, dtype)
        return self.record("constant", (), dtype, (), int(np.array(value, dtype).view(np.int32)))

    def broadcast(self, first: Labels, second: Labels) -> Labels:
        return first or second  # All of its arrays have the parameter's shape.


class TracedBits(Bits):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def view(self, x: Traced, dtype: str) -> Traced:
        return self._tape.record("bitcast", (x.node,), dtype, x.labels)

    def convert(self, x: Traced, dtype: str) -> Traced:
        return self._tape.operand(x, dtype)

    def shift(self, x: Traced, places: int) -> Traced:
        return self._tape.elementwise("shift_left" if places > 0 else "shift_right", x, abs(places))

    def mask(self, x: Traced, kept: int) -> Traced:
        return self._tape.elementwise("bit_and", x, kept)

    def xor(self, x: Traced, y: Traced) -> Traced:
        return self._tape.elementwise("bit_xor", x, y)

    def where(self, condition: Traced, x: Traced, y: Any) -> Traced:
        return self._tape.elementwise("where", x, y, condition=condition)

    def block_max(self, x: Traced) -> Traced:
        return self._tape.elementwise("block_max", x)

    def truncate(self, x: Traced) -> Traced:
        return self._tape.elementwise("truncate", x)


@functools.lru_cache(maxsize=1024)
def with_rounding(
    program: Program,
    rounded: tuple[tuple[Operand, Storage], ...],
    step: int,
    counted: bool,
    stochastic: bool,
) -> Program:
    """Return the program that kernels run, which also has the operand `INDEX` and any scales.

    Args:
        program: It sees the `rounded` operands in the type in which the rule computes.
        rounded: The operands that have noise, each with its storage for one element.
        step: The place of the step among the numbers or, if the device has `counted` it, its node.
        counted: Whether the device keeps the count.
        stochastic: If false, the program may change only weights, which round to nearest.
    """
    tape = ConstantTape(STAND_IN, (), "float32")
    access, storages, full = _ElementAccess(tape), dict(rounded), program.param_labels
    inputs: dict[int, Traced] = {}
    for node, operation in enumerate(program.operations):  # The inputs keep their places.
        if operation.op == "input":
            if storage := storages.get(operand := program.operand(node)):
                dtype = "int32" if storage.is_coded else "float32"
                operation = operation._replace(dtype=dtype, detail=(operand, storage.stored.dtype))
            inputs[node] = tape.record(*operation)
    index = tape.record("input", (), "int32", full, (INDEX, "index"))

    values, scales = dict(inputs), {}
    for node, array in inputs.items():
        storage = storages.get(operand := program.operand(node))
        if storage and storage.is_coded:
            detail = Operand("scale", operand.key), "scale"
            scales[node] = tape.record("input", (), "float32", full, detail)
            values[node] = access.load(storage, (array, scales[node]))
        elif storage:
            values[node] = access.load(storage, array)
    nodes = {node: value.node for node, value in values.items()}
    for node, operation in enumerate(program.operations):
        if operation.op != "input":
            values[node] = tape.record(*renumbered(operation, nodes))
            nodes[node] = values[node].node

    count = values[step] if counted else tape.record("number", (), "float64", (), step)
    # Spread over the parameter, its hash needs no sweep of its own.
    random = access.element_bits(index, tape.record("broadcast", (count.node,), count.dtype, full))
    results = []
    for old, new in program.changes:
        storage, value = storages.get(program.operand(old)), values[new]
        if storage and stochastic and storage.is_coded:
            value, scale = access.store(storage, value, random)
            results.append((scales[old].node, scale.node))
        elif storage and stochastic:
            value = access.store(storage, value, random)
        results.append((inputs[old].node, value.node))
    return Program(tuple(tape.operations), tuple(results), program.rank)
