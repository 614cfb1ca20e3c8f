"""Stack a layer's experts into one tensor, as transformers 5 has them, or take them apart.

Names are in the spelling of `architectures`. `ours` has the checkpoint's own name for each.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.reshape import Reshaping
from polyopt.errors import CheckpointError
from polyopt.formats.arrays import as_type, hollow
from polyopt.model.arrays import Shape, Spec, dtype_name

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


def members(shapes: Mapping[str, Shape]) -> dict[str, tuple[str, ...]]:
    """Return each stack among these tensors, with the names that its experts have when apart."""
    return {
        name: tuple(f"{found[1]}.{at}.{found[2]}.weight" for at in range(shape[0]))
        for name, shape in shapes.items()
        if len(shape) == 3 and shape[0] > 1 and (found := _STACK.fullmatch(name))
    }


def unstacking(
    checkpoint: Checkpoint, ours: Mapping[str, str], wanted: Collection[str]
) -> list[Reshaping]:
    stacks = members({key: checkpoint.weights[name].shape for key, name in ours.items()})
    return [
        Reshaping((ours[key],), names, stack=True)
        for key, names in stacks.items()
        if names[0].replace("gate_up_proj", "down_proj") in wanted
    ]


def stacking(
    checkpoint: Checkpoint, ours: Mapping[str, str], stacks: Mapping[str, Sequence[str]]
) -> list[Reshaping]:
    return [
        Reshaping(tuple(ours[each] for each in names), (key,), stack=True)
        for key, names in stacks.items()
        if all(each in ours for each in names)
        and len({checkpoint.weights[ours[each]].shape for each in names}) == 1
    ]


def in_step(
    checkpoint: Checkpoint, stacks: Sequence[Reshaping], approximate: bool, findings: Findings
) -> Checkpoint:
    """Give the experts of each stack one step count. Apart, one that gets no token may not step."""
    states, sentence = dict(checkpoint.state), ""
    for names in (each.sources for each in stacks):
        steps = {name: states[name].step if name in states else 0 for name in names}
        first = max(steps, key=steps.__getitem__)
        for name in (each for each in names if steps[each] < steps[first]):
            sentence = sentence or (
                f"The target stacks the experts, so they share a step count, but {name!r} has "
                f"taken {steps[name]} steps and {first!r} {steps[first]}."
            )
            ahead = states[first]
            zeros = {k: hollow(Spec(x.shape, dtype_name(x.dtype))) for k, x in ahead.arrays.items()}
            master = None if ahead.master is None else as_type(checkpoint.weights[name], "float32")
            own = states.get(name) or replace(ahead, arrays=zeros, master=master)
            states[name] = replace(own, step=ahead.step, scalars=ahead.scalars)
    if sentence and not approximate:
        raise CheckpointError(
            f"{sentence} Pass --approximate to give each the largest count, which changes the "
            "bias correction of the others."
        )
    if sentence:
        findings.inexact.append(f"{sentence} Each now has the largest count.")
    return replace(checkpoint, state=states) if sentence else checkpoint
