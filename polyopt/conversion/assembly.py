"""From a model's tensors and its optimizer, live or in files, to a checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.compact import Coded
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.fit import EarlierConversion, SourceModel
from polyopt.checkpoint.info import Role, Scaler, TensorInfo, Training
from polyopt.checkpoint.parametrizations import magnitudes
from polyopt.checkpoint.weights import Naming, Weight, state_layers
from polyopt.compiler.traits import traits
from polyopt.errors import listing
from polyopt.formats.arrays import hollow
from polyopt.frameworks.catalogue import naming_of
from polyopt.frameworks.group_schedules import infer_units
from polyopt.frameworks.load_options import LoadOptions
from polyopt.frameworks.run import OptimizerState, StoredGroup, StoredParam, notices_orientation
from polyopt.model.arrays import FLOAT_SIZES, NumpyArray, Spec
from polyopt.model.dialect import NativeClass
from polyopt.model.groups import ParamGroup, SavedGroup
from polyopt.model.layout import state_layout, without_lr
from polyopt.rule import Rule, to_record


@dataclass
class Provenance:
    """How a checkpoint was read, for the report and for `verify`."""

    paths: list[Path]
    options: LoadOptions
    findings: Findings
    optimizer: OptimizerState | None = None
    weights: dict[str, Weight] = field(default_factory=dict)
    earlier: EarlierConversion = field(default_factory=EarlierConversion)


def provenance_of(checkpoint: Checkpoint) -> Provenance:
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError(
            f"Expected a checkpoint, as from polyopt.load(path), not a {type(checkpoint).__name__}."
        )
    provenance: Provenance = checkpoint.provenance or Provenance([], {}, Findings())
    for each in checkpoint.omissions:  # A saved or pickled checkpoint has no other findings.
        provenance.findings.omit(each.kind, each.what, each.remedy)
    return provenance


def source_of(checkpoint: Checkpoint) -> SourceModel:
    provenance = provenance_of(checkpoint)
    keys = {name: weight.keys[0] for name, weight in provenance.weights.items()}
    return SourceModel(naming_of(checkpoint.framework), keys, provenance.earlier)


def with_layers(checkpoint: Checkpoint, stated: Mapping[str, str]) -> Checkpoint:
    """Return a checkpoint with the kinds of layer that the user states. No array changes."""
    source, tensors = source_of(checkpoint), dict(checkpoint.tensors)
    weights = [
        Weight([source.keys.get(name, name)], [name, *info.aliases], checkpoint.weights[name])
        for name, info in tensors.items()
    ]
    state_layers(source.naming, weights, stated, "--layer")
    for weight in (each for each in weights if each.evidence):
        info = tensors[weight.names[0]]
        # Only a matrix that was known to be a Linear's has been transposed on its way in.
        as_stored = weight.transposed and info.layer != "linear"
        tensors[weight.names[0]] = replace(info, layer="in-out" if as_stored else weight.layer)
    return replace(checkpoint, tensors=tensors)


def _layout(
    weight: Weight,
    group: StoredGroup | None,
    param_state: StoredParam | None,
    direction: Weight | None,
) -> Callable[[Any], Any]:
    """Return what gives a stored array the checkpoint's layout: that in which the rule saw it.

    `direction` is given for a magnitude of weight_norm, which is transposed with it.
    """
    shape = weight.array.shape
    if weight.full_shape:
        full = weight.full_shape[::-1] if direction and direction.transposed else weight.full_shape
        if not (group and traits(group.rule, weight.spec._replace(shape=full)).oriented):
            return lambda array: array.reshape(full)
    padded = weight.layer == "conv1d" and len(shape) == 4 and shape[2] == 1
    if group and param_state and (padded or param_state.transposed or weight.transposed):
        padded &= not traits(group.rule, weight.spec).oriented
        oriented = len(shape) == 2 and notices_orientation(param_state, group.rule)
        if (oriented or param_state.transposed) and param_state.transposed != weight.transposed:
            weight.transposed = param_state.transposed
            weight.layer = "linear" if param_state.transposed else "in-out"
    if padded:
        return lambda array: array.reshape(*shape[:2], shape[3])
    return lambda array: array.T if weight.transposed else array


def _saved_groups(group: StoredGroup, native: NativeClass | None) -> Iterator[SavedGroup]:
    names, rules = defaultdict(list), dict[str, Rule]()
    for param_state in (x for x in group.parameters if x.param.spec.dtype in FLOAT_SIZES):
        if (dtype := param_state.param.spec.dtype) not in rules:
            rules[dtype] = native.dialect.for_dtype(group.rule, dtype) if native else group.rule
        names[rules[dtype], param_state.precision].append(param_state.param.names[0])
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


def _role(weight: Weight, is_held: bool, has_groups: bool) -> Role:
    """A file does not say what a tensor is for, but the optimizer that holds it shows that."""
    if weight.role:
        return weight.role
    if (is_held and weight.spec.dtype in FLOAT_SIZES) or (weight.may_train and not has_groups):
        return "parameter"
    return "frozen" if is_held or weight.may_train else "buffer"


def _had_sparse_gradients(weight: Weight, native: NativeClass | None) -> bool | None:
    return True if native and native.dialect.only_sparse else weight.sparse


def assemble(
    naming: Naming,
    weights: Sequence[Weight],
    provenance: Provenance,
    *,
    scaler: Scaler | None = None,
    training: Training | None = None,
) -> Checkpoint:
    """Return the checkpoint of a model and of `provenance`'s optimizer. It shares their arrays."""
    optimizer = provenance.optimizer or OptimizerState(naming.framework, None, [], None)
    places = {param_state.param: (group, param_state) for group, param_state in optimizer.pairs}
    natives = {id(group): each.native for each in optimizer.optimizers for group in each.groups}
    groups = [
        each for group in optimizer.groups for each in _saved_groups(group, natives[id(group)])
    ]
    training = training or Training()
    if optimizer.param_states and optimizer.counts_steps and training.step is None:
        training = replace(training, step=max(optimizer.steps))
    sparse = {
        state.param.names[0]: _had_sparse_gradients(state.param, natives[id(group)])
        for group, state in optimizer.pairs
        if group.lazy
    }
    known = {name: each for name, each in sparse.items() if each is not None}
    is_live = any(weight.role for weight in weights)
    checkpoint = Checkpoint(
        framework=naming.framework,
        weights={},
        tensors={},
        groups=groups,
        state={},
        schedule_position=optimizer.position,
        evaluating=optimizer.evaluating,
        scaler=scaler,
        training=training,
        omissions=tuple(provenance.findings.omissions),
        sparse_gradients=known if known or (sparse and is_live) else None,
        provenance=provenance,
    )
    # Beside layers that store (in, out), a matrix cannot be taken for the framework's usual one.
    irregular = naming.in_out or any(each.layer == "in-out" for each in weights)
    by_name = {each.names[0]: each for each in weights}
    directions = {name: by_name[each] for name, each in magnitudes(by_name).items()}
    unheld = []
    for weight in weights:
        name, (group, param_state) = weight.names[0], places.get(weight, (None, None))
        change = _layout(weight, group, param_state, directions.get(name))
        role = _role(weight, param_state is not None, bool(groups))
        if role == "frozen" and not (weight.role or param_state):
            unheld.append(name)
        layer = "unknown" if irregular and weight.layer == "unstated" else weight.layer
        checkpoint.tensors[name] = TensorInfo(role, layer, tuple(weight.names[1:]), weight.fusion)
        checkpoint.weights[name], provenance.weights[name] = change(weight.array), weight
        if weight.average is not None:
            checkpoint.average[name] = change(weight.average)
        if group and param_state and param_state.step:
            state = checkpoint.state[name] = param_state.laid_out(weight.array.shape, change)
            # Under a native class's keys, our own optimizer leaves out state that nothing reads.
            if group.dialect and natives[id(group)] is None:
                spec = Spec(checkpoint.weights[name].shape, weight.spec.dtype)
                for key, each in state_layout(without_lr(group.rule), spec).arrays.items():
                    state.arrays.setdefault(key, hollow(each))
    if unheld:
        provenance.findings.assumed.append(
            f"The optimizer does not hold {listing(unheld)}: frozen, unused or buffers."
        )
    infer_units(checkpoint)
    return checkpoint


def detach(checkpoint: Checkpoint, own: Callable[[Any], NumpyArray]) -> Checkpoint:
    """Give a checkpoint its `own` arrays, and have it let go of the files or live tensors."""
    provenance = provenance_of(checkpoint)
    provenance.optimizer = provenance.optimizer and replace(
        provenance.optimizer,
        groups=[],
        tree={},
        parts=[replace(x, groups=[], tree={}) for x in provenance.optimizer.parts],
    )
    for weight in provenance.weights.values():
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
