"""Spell out a program's random numbers as arithmetic, for kernels and graphs."""

from polyopt.compiler.ir import PLACE, RANDOM, Program, renumbered
from polyopt.compiler.lower import ConstantTape, TracedBits
from polyopt.compiler.stand_in import STAND_IN
from polyopt.compiler.tape import Traced
from polyopt.model.random_numbers import draw, keys_of


def with_draws(program: Program, in_kernel: bool) -> Program:
    """A kernel reads the elements' places from the operand `PLACE`, and a graph has "arange"."""
    if not program.uses(RANDOM):
        return program
    tape, needed = ConstantTape(STAND_IN, (), "float32"), set(program.needed())
    bits, values, nodes = TracedBits(tape), list[Traced](), list[int]()
    places = None
    for node, operation in enumerate(program.operations):
        op, arguments, _, labels, distribution = operation
        if op in RANDOM and node in needed:
            seed = [values[each] for each in arguments]
            if in_kernel:  # Spread over the parameter, the seed's hash needs no sweep of its own.
                seed = [tape.record("broadcast", (x.node,), x.dtype, labels) for x in seed]
            if not in_kernel:
                places = tape.record("arange", (), "int32", labels)
            elif places is None:
                places = tape.record("input", (), "int32", labels, (PLACE, "index"))
            keys = keys_of(bits, distribution, [bits.convert(each, "int32") for each in seed])
            values.append(draw(bits, distribution, places, keys))
        else:
            values.append(tape.record(*renumbered(operation, nodes)))
        nodes.append(values[-1].node)
    results = tuple((nodes[old], nodes[new]) for old, new in program.results)
    return Program(tuple(tape.operations), results, program.rank)
