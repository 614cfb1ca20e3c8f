"""From a model's tensors and its optimizer's outline, live or in files, to a checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.compact import Coded
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import Earlier, Source
from polyopt.checkpoint.info import Role, TensorInfo
from polyopt.checkpoint.weights import Naming, Weight
from polyopt.compiler.traits import traits
from polyopt.errors import listing
from polyopt.formats.arrays import hollow
from polyopt.frameworks.catalogue import naming_of
from polyopt.frameworks.group_schedules import infer_units
from polyopt.frameworks.load_options import LoadOptions
from polyopt.frameworks.raw import Parts
from polyopt.frameworks.run import OptimizerState, StoredGroup, StoredParam, notices_orientation
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Spec
from polyopt.model.dialect import NativeClass
from polyopt.model.groups import ParamGroup, SavedGroup
from polyopt.model.layout import state_layout, without_lr
from polyopt.rule import Rule, to_record


@dataclass
class Origin:
    """How a checkpoint was read, for the report and for `verify`."""

    paths: list[Path]
    hints: LoadOptions
    findings: Findings
    outline: OptimizerState | None = None
    weights: dict[str, Weight] = field(default_factory=dict)
    earlier: Earlier = field(default_factory=Earlier)


@dataclass(repr=False)
class Loaded(Checkpoint):
    """A checkpoint that knows how it was read."""

    origin: Origin | None = field(default=None, compare=False)


def origin_of(checkpoint: Checkpoint) -> Origin:
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(
            f"Expected a checkpoint, as from polyopt.load(path), not a {type(checkpoint).__name__}."
        )
    origin = getattr(checkpoint, "origin", None) or Origin([], {}, Findings())
    for each in checkpoint.omissions:  # A saved or pickled checkpoint has no other findings.
        origin.findings.omit(each.kind, each.what, each.remedy)
    return origin


def source_of(checkpoint: Checkpoint) -> Source:
    origin = origin_of(checkpoint)
    keys = {name: weight.keys[0] for name, weight in origin.weights.items()}
    return Source(naming_of(checkpoint.framework), keys, origin.earlier)


def _layout(
    weight: Weight, group: StoredGroup | None, member: StoredParam | None
) -> Callable[[Any], Any]:
    """Return what gives a stored array the checkpoint's layout: that in which the rule saw it."""
    shape = weight.array.shape
    padded = weight.layer == "conv1d" and len(shape) == 4 and shape[2] == 1
    if group and member and (padded or member.transposed or weight.transposed):
        padded &= not traits(group.rule, weight.spec).oriented
        oriented = len(shape) == 2 and notices_orientation(member, group.rule)
        if (oriented or member.transposed) and member.transposed != weight.transposed:
            weight.transposed, weight.layer = (
                member.transposed,
                "linear" if member.transposed else "in-out",
            )
    return lambda x: x.reshape(*shape[:2], shape[3]) if padded else x.T if weight.transposed else x


def _saved_groups(group: StoredGroup, native: NativeClass | None) -> Iterator[SavedGroup]:
    names, rules = defaultdict(list), dict[str, Rule]()
    for member in (x for x in group.parameters if x.param.spec.dtype in FLOAT_SIZES):
        if (dtype := member.param.spec.dtype) not in rules:
            rules[dtype] = native.dialect.for_dtype(group.rule, dtype) if native else group.rule
        names[rules[dtype], member.precision].append(member.param.names[0])
    for (rule, precision), each in names.items():
        yield ParamGroup(
            to_record(rule),
            tuple(each),
            group.preprocessing,
            group.lazy,
            precision=precision,
            base_lr=group.base_lr,
            schedule=group.schedule,
            clipping=group.clipping,
        )


def assemble(naming: Naming, weights: Sequence[Weight], origin: Origin, parts: Parts) -> Loaded:
    """The checkpoint shares the arrays that it is made of. `parts` has what surrounds the run."""
    outline = origin.outline or OptimizerState(naming.framework, None, [], None)
    places = {member.param: (group, member) for group, member in outline.pairs}
    natives = {id(group): each.native for each in outline.optimizers for group in each.groups}
    groups = [each for group in outline.groups for each in _saved_groups(group, natives[id(group)])]
    checkpoint = Loaded(
        naming.framework, {}, {}, groups, {}, outline.position, outline.evaluating, origin
    )
    checkpoint.scaler, checkpoint.config, checkpoint.lora = parts.scaler, parts.config, parts.lora
    checkpoint.training, checkpoint.omissions = parts.training, tuple(origin.findings.omissions)
    if outline.members and outline.counts_steps and parts.training.step is None:
        checkpoint.training = replace(parts.training, step=max(outline.steps))
    # Beside layers that store (in, out), a matrix cannot be taken for the framework's usual one.
    irregular = naming.in_out or any(each.layer == "in-out" for each in weights)
    unheld = []
    for weight in weights:
        name, (group, member) = weight.names[0], places.get(weight, (None, None))
        change, trains = _layout(weight, group, member), member and weight.spec.dtype in FLOAT_SIZES
        role: Role = "frozen" if member or weight.may_train else "buffer"
        role = "parameter" if trains or (weight.may_train and not groups) else role
        unheld += [name] if role == "frozen" and not (weight.role or member) else []
        layer = "unknown" if irregular and weight.layer == "unstated" else weight.layer
        checkpoint.tensors[name] = TensorInfo(
            weight.role or role, layer, tuple(weight.names[1:]), weight.fusion
        )
        checkpoint.average |= {} if weight.average is None else {name: change(weight.average)}
        checkpoint.weights[name], origin.weights[name] = change(weight.array), weight
        if group and member and member.step:
            state = checkpoint.state[name] = member.laid_out(weight.array.shape, change)
            if (
                group.dialect and natives[id(group)] is None
            ):  # It may lack state that nothing reads.
                spec = Spec(checkpoint.weights[name].shape, weight.spec.dtype)
                for key, each in state_layout(without_lr(group.rule), spec).arrays.items():
                    state.arrays.setdefault(key, hollow(each))
    if unheld:
        origin.findings.assumed.append(
            f"The optimizer does not hold {listing(unheld)}: frozen, unused or buffers."
        )
    infer_units(checkpoint)
    return checkpoint


def detach(checkpoint: Loaded, own: Callable[[Any], NumpyArray]) -> Loaded:
    """Give a checkpoint its `own` arrays, and have it let go of the files or live tensors."""
    origin = origin_of(checkpoint)
    origin.outline = origin.outline and replace(
        origin.outline,
        groups=[],
        tree={},
        parts=[replace(x, groups=[], tree={}) for x in origin.outline.parts],
    )
    for weight in origin.weights.values():
        weight.array, weight.tensor, weight.average = hollow(weight.spec), None, None
    for arrays in (
        checkpoint.weights,
        checkpoint.average,
        *(each.arrays for each in checkpoint.state.values()),
    ):
        for key, array in arrays.items():
            arrays[key] = (
                Coded(own(array.blocks), array.shape) if isinstance(array, Coded) else own(array)
            )
    for state in checkpoint.state.values():
        state.master = None if state.master is None else own(state.master)
    return checkpoint
