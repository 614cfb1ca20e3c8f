"""Put the loads and stores of compact state and stochastic rounding around a program."""

import functools
from typing import Any, NamedTuple

import numpy as np

from polyopt.compiler.ir import PARAM, Labels, Program, renumbered
from polyopt.compiler.stand_in import STAND_IN
from polyopt.compiler.tape import Tape, Traced
from polyopt.model.quantize import (
    CODES,
    Bits,
    decode,
    encode,
    noise_for,
    random_bits,
    round_stochastically,
    step_bits,
)


class Rounded(NamedTuple):
    """An array of an update that is rounded stochastically, and the type of its tensor."""

    number: int
    dtype: str


class _ConstantTape(Tape):
    """Its numbers are part of the program. A "constant" has the bits of one as its detail."""

    def operand(self, value: Any, dtype: str) -> Traced:
        if type(value) is Traced:
            return super().operand(value, dtype)
        return self.record("constant", (), dtype, (), int(np.array(value, dtype).view(np.int32)))

    def broadcast(self, first: Labels, second: Labels) -> Labels:
        return first or second  # All of its arrays have the parameter's shape.


class _TracedBits(Bits):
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
    program: Program, rounded: tuple[Rounded, ...], step: int, counted: bool, stochastic: bool
) -> Program:
    """Return the program that kernels run. Its further arrays are the index, then the scales.

    `step` is the place of the step among the numbers or, if the device has `counted` it, its node.
    Unless it is `stochastic`, the program may change only weights, which round to nearest.
    """
    tape = _ConstantTape(STAND_IN, (), "float32")
    bits, full, dtypes = _TracedBits(tape), program.records[PARAM].labels, dict(rounded)
    values: dict[int, Traced] = {}
    for node, record in enumerate(program.records):  # These keep their places.
        if record.op == "input":
            number, stored = record.detail[0], dtypes.get(record.detail[0])
            if stored:
                loaded = "int32" if stored in CODES else "float32"
                record = record._replace(dtype=loaded, detail=(number, stored))
            values[node] = tape.record(*record)
    inputs, first = dict(values), program.array_count
    index = tape.record("input", (), "int32", full, (first, "index"))
    scales: dict[int, Traced] = {}
    for node, array in inputs.items():
        number = program.records[node].detail[0]
        if dtypes.get(number) in CODES:
            detail = first + 1 + len(scales), "scale"
            scales[node] = tape.record("input", (), "float32", full, detail)
            values[node] = decode(bits, array, scales[node], dtypes[number])
        if number in dtypes:
            values[node] = tape.operand(values[node], program.records[node].dtype)

    nodes = {node: value.node for node, value in values.items()}
    for node, record in enumerate(program.records):
        if record.op != "input":
            values[node] = tape.record(*renumbered(record, nodes))
            nodes[node] = values[node].node

    count = values[step] if counted else tape.record("number", (), "float64", (), step)
    # Spread over the parameter, its hash needs no sweep of its own.
    count = tape.record("broadcast", (count.node,), count.dtype, full)
    random = random_bits(bits, index, step_bits(bits, bits.convert(count, "int32")))
    results = []
    for old, new in program.changes:
        number, value = program.records[old].detail[0], values[new]
        if number in dtypes and stochastic:
            noise, value = noise_for(bits, random, number), tape.operand(value, "float32")
            if old in scales:
                value, scale = encode(bits, value, noise, dtypes[number])
                results.append((scales[old].node, scale.node))
            else:
                value = round_stochastically(bits, value, noise, dtypes[number])
        results.append((inputs[old].node, value.node))
    return Program(tuple(tape.records), tuple(results), program.rank)
