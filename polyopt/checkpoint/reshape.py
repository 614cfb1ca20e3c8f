"""Split, join, reshape or transpose a checkpoint's tensors, together with their state.

A `History` keeps those changes and the renames, so that a conversion back can undo them.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.info import Fusion, TensorInfo
from polyopt.checkpoint.match import retitled
from polyopt.checkpoint.muon_splits import WHOLE, rearranged
from polyopt.compiler.traits import traits
from polyopt.errors import CheckpointError, listing
from polyopt.formats.arrays import Deferred, Stacked, unstacked
from polyopt.formats.schema import validated
from polyopt.model.arrays import NumpyArray, Shape, Spec
from polyopt.model.groups import SavedGroup
from polyopt.model.layout import state_layout
from polyopt.model.state import ParamState
from polyopt.rule import Rule, from_record
from polyopt.rules import Adafactor, Muon

_ROWS, _COLUMNS = "row_squares", "column_squares"


def _join(arrays: Sequence[Any], blocks: int) -> Deferred:
    shape = (sum(each.shape[0] for each in arrays), *arrays[0].shape[1:])

    def compute() -> NumpyArray:
        shares = [np.asarray(each).reshape(blocks, each.size // blocks) for each in arrays]
        return np.concatenate(shares, axis=1).reshape(shape)

    return Deferred(shape, arrays[0].dtype, compute)


def _split(array: Any, fusion: Fusion) -> list[Any]:
    sizes, blocks, rest = fusion.sizes, fusion.blocks, array.shape[1:]
    if blocks == 1 and isinstance(array, np.ndarray):
        return np.split(array, np.cumsum(sizes[:-1]))

    def part(at: int) -> NumpyArray:
        start, stop = sum(sizes[:at]) // blocks, sum(sizes[: at + 1]) // blocks
        whole = np.asarray(array).reshape(blocks, sum(sizes) // blocks, *rest)
        return whole[:, start:stop].reshape(sizes[at], *rest)

    return [Deferred((n, *rest), array.dtype, partial(part, at)) for at, n in enumerate(sizes)]


class Reshaping(NamedTuple):
    """Sources are joined along their first axis, or one is cut along it: evenly or by `fusion`."""

    sources: tuple[str, ...]
    results: tuple[str, ...]
    shape: Shape | None = None  # of a lone result that has another number of axes
    transpose: bool = False
    fusion: Fusion | None = None
    stack: bool = False  # That axis is a new one, or goes.

    def apply(self, arrays: Sequence[Any]) -> list[Any]:
        if self.stack:
            return [Stacked(arrays)] if len(arrays) > 1 else unstacked(arrays[0])
        if len(arrays) > 1:
            return [_join(arrays, self.fusion.blocks if self.fusion else 1)]
        if (count := len(self.results)) > 1:
            return _split(arrays[0], self.fusion or Fusion((arrays[0].shape[0] // count,) * count))
        if self.shape is not None:
            return [arrays[0].reshape(self.shape)]
        return [arrays[0].T if self.transpose else arrays[0]]

    def undone(self) -> "Reshaping":
        return self._replace(sources=self.results, results=self.sources)

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"fusion": self.fusion and asdict(self.fusion)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Reshaping":
        fusion = validated(Fusion | None, saved["fusion"], "fusion")
        sources, results = tuple(saved["sources"]), tuple(saved["results"])
        return cls(sources, results, None, saved["transpose"], fusion, saved.get("stack", False))

    def describe(self) -> str:
        if len(self.sources) != len(self.results):
            return "joined" if len(self.sources) > 1 else "split"
        return "transposed" if self.transpose else f"reshaped to {self.shape}"


def attention_reshapings(checkpoint: Checkpoint, wanted: Collection[str]) -> list[Reshaping]:
    """Return what turns packed attention projections into separate ones, or the reverse."""
    prefixes = {
        name.removesuffix("out_proj.weight"): None
        for name in checkpoint.weights
        if name.endswith("out_proj.weight")
    }
    reshapings = []
    for prefix in prefixes:
        forms = [
            ((f"{prefix}in_proj_{part}",), tuple(f"{prefix}{x}_proj.{part}" for x in "qkv"))
            for part in ("weight", "bias")
        ]
        # Keys and values of another width keep a matrix each.
        forms += [((f"{prefix}{x}_proj_weight",), (f"{prefix}{x}_proj.weight",)) for x in "qkv"]
        for sources, results in (*forms, *(form[::-1] for form in forms)):
            shapes = {checkpoint.weights[x].shape for x in sources if x in checkpoint.weights}
            if (
                all(name in checkpoint.weights and name not in wanted for name in sources)
                and all(name in wanted and name not in checkpoint.weights for name in results)
                and len(shapes) == 1
                and (shape := shapes.pop())
                and shape[0] % len(results) == 0
            ):
                reshapings.append(Reshaping(sources, results))
    unsure = [
        name
        for each in reshapings
        for name in each.sources
        if checkpoint.weights[name].ndim == 2 and checkpoint.tensors[name].layer == "unknown"
    ]
    if unsure:
        pattern = "*" + ("_proj.weight" if unsure[0].endswith(".weight") else "_proj_weight")
        raise CheckpointError(
            f"{listing(unsure)} must be cut as another attention layer's matrices are, but is not "
            f"known to be a Linear's. If it is, state that: --layer {pattern!r}=linear."
        )
    return reshapings


def _is_exact(change: Reshaping, rule: Rule, spec: Spec) -> bool:
    found = traits(rule, spec)
    if len(change.sources) != len(change.results):
        return found.elementwise
    if change.transpose and type(rule) is Muon:
        return spec.shape[0] == spec.shape[1] or rule.adjust_lr_fn == "match_rms_adamw"
    if change.transpose:
        return type(rule) is Adafactor or not found.oriented
    return change.shape is None or not (
        found.oriented or traits(rule, spec._replace(shape=change.shape)).oriented
    )


def _muon_options(
    change: Reshaping, groups: Sequence[SavedGroup | None], shapes: Sequence[Shape]
) -> list[dict[str, Any]] | None:
    """Return the options with which Muon goes on exactly for each result, if it takes new ones."""
    rules = [from_record(x.rule, [Muon]) for x in groups if x and x.rule["name"] == Muon.__name__]
    if len(rules) < len(groups):
        return None
    first: Any = rules[0]
    if change.stack:
        follows = len(shapes[0]) == 2 if len(shapes) > 1 else len(shapes[0]) == 3 and first.stacked
        alike = all(each is groups[0] for each in groups)
        return [{"stacked": len(shapes) > 1}] * len(change.results) if follows and alike else None
    if change.transpose and (first.inputs_first or first.split.divides):
        return [{"inputs_first": not first.inputs_first}]
    unsplit = [replace(_with_options(x, WHOLE), parameters=()) for x in groups if x]
    moves_rows = len(shapes[0]) == 2 and len(change.sources) != len(change.results)
    if not moves_rows or unsplit.count(unsplit[0]) < len(unsplit):
        return None
    return rearranged(cast(list[Muon], rules), [shape[0] for shape in shapes], change.apply)


def _with_options(group: SavedGroup, options: Mapping[str, Any]) -> SavedGroup:
    return replace(group, rule={**group.rule, "options": {**group.rule["options"], **options}})


def _divided(group: SavedGroup, options: Mapping[str, Mapping[str, Any]]) -> list[SavedGroup]:
    """Return a group for each set of new options among its parameters."""
    parts = dict[str, tuple[SavedGroup, list[str]]]()
    for name in group.parameters:
        part = _with_options(group, options[name]) if name in options else group
        parts.setdefault(repr(part.rule), (part, []))[1].append(name)
    return [replace(part, parameters=tuple(names)) for part, names in parts.values()]


def _unfactored(state: ParamState) -> NumpyArray:
    rows, columns = (state.arrays[key].astype(np.float64) for key in (_ROWS, _COLUMNS))
    mean = np.maximum(rows.mean(axis=-2, keepdims=True), np.finfo(np.float64).tiny)
    estimate: NumpyArray = rows / mean * columns
    return estimate


def _cannot_follow(change: Reshaping, rule: Rule, key: str) -> CheckpointError:
    return CheckpointError(
        f"{listing(change.sources)} must be {change.describe()}, and {rule.name}'s state {key!r} "
        "cannot follow. Use a layer that stores it as the saved run's did."
    )


def _states(
    change: Reshaping, rule: Rule, spec: Spec, old: Sequence[ParamState]
) -> list[ParamState]:
    new = [ParamState.saved(old[0].step, {}, dict(old[0].scalars)) for _ in change.results]

    only_renamed = len(new) == len(old) and change.shape is None and not change.transpose
    for state, source in zip(new, old, strict=False) if len(new) == len(old) else ():
        state.stream = source.stream

    def put(key: str, arrays: Iterable[Any]) -> None:
        for state, array in zip(new, arrays, strict=True):
            state.arrays[key] = array

    layout = state_layout(rule, spec).arrays
    if change.shape is not None:
        reshaped = spec._replace(shape=change.shape)
        other = state_layout(rule._for_trial_on(change.shape), reshaped).arrays
        if differing := sorted(layout.keys() ^ other.keys()):
            raise _cannot_follow(change, rule, differing[0])
    for key, kept in layout.items():
        arrays = [state.arrays[key] for state in old]
        if kept.shape == () or only_renamed:
            put(key, arrays[:1] * len(new))
        elif key in (_ROWS, _COLUMNS) and change.transpose:
            put(_COLUMNS if key == _ROWS else _ROWS, [arrays[0].T])
        elif key in (_ROWS, _COLUMNS):
            wholes = map(np.asarray, change.apply(list(map(_unfactored, old))))
            axis = -1 if key == _ROWS else -2
            put(key, [each.mean(axis, keepdims=True).astype(kept.dtype) for each in wholes])
        elif kept.shape == spec.shape:
            put(key, change.apply(arrays))
        else:
            raise _cannot_follow(change, rule, key)
    if old[0].master is not None:
        for state, master in zip(new, change.apply([x.master for x in old]), strict=True):
            state.master = master
    return new


def reshaped(
    checkpoint: Checkpoint,
    reshapings: Sequence[Reshaping],
    classes: Collection[type[Rule]],
    approximate: bool,
    findings: Findings,
) -> Checkpoint:
    """Return the changed checkpoint. A change that is not exact needs `approximate`."""
    if not reshapings:
        return checkpoint
    weights, tensors = dict(checkpoint.weights), dict(checkpoint.tensors)
    states, average, inexact = dict(checkpoint.state), dict(checkpoint.average), findings.inexact
    group_of = {name: group for group in checkpoint.groups for name in group.parameters}
    options = dict[str, dict[str, Any]]()  # of the results whose rule changes
    for change in reshapings:
        first, old = change.sources[0], [states.pop(name, None) for name in change.sources]
        progress = [each and (each.step, each.scalars, each.master is None) for each in old]
        group, spec = group_of.get(first), Spec(weights[first].shape, weights[first].dtype.name)
        own = [group_of.get(name) for name in change.sources]
        exact = _muon_options(change, own, [weights[name].shape for name in change.sources])
        if progress.count(progress[0]) < len(old) or not (exact or all(x is group for x in own)):
            raise CheckpointError(
                f"{listing(change.sources)} must be joined, but differ in their groups or step "
                "counts. Use an attention layer that keeps them apart."
            )
        rule = group and from_record(group.rule, classes)
        if rule and old[0]:  # If the state cannot follow, --approximate is no remedy.
            new = _states(change, rule, spec, [each for each in old if each])
            states |= zip(change.results, new, strict=True)
        if exact:
            options |= zip(change.results, exact, strict=True)
        elif rule and not _is_exact(change, rule, spec):
            options |= dict.fromkeys(change.results if type(rule) is Muon else (), WHOLE)
            inexact.append(
                f"{listing(change.sources)} must be {change.describe()}, which changes what "
                f"{rule.name} computes from the axes of {first!r}."
            )
            if not approximate:
                raise CheckpointError(
                    f"{inexact[-1]} Use a layer that stores it as the saved run's did, or accept "
                    "that with --approximate."
                )
        if not average.keys().isdisjoint(change.sources):
            arrays = change.apply([average.pop(name, weights[name]) for name in change.sources])
            average |= zip(change.results, arrays, strict=True)
        arrays = change.apply([weights.pop(name) for name in change.sources])
        weights |= zip(change.results, arrays, strict=True)
        info = [tensors.pop(name) for name in change.sources][0]  # noqa: RUF015
        if change.results != change.sources:
            fusion = change.fusion if len(change.sources) > 1 else None
            info = TensorInfo(info.role, "linear" if arrays[0].ndim == 2 else "plain", (), fusion)
        tensors |= dict.fromkeys(change.results, info)

    successors = {name: change.results for change in reshapings for name in change.sources}

    def followed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple({new: None for name in names for new in successors.get(name, (name,))})

    # A joined tensor stays in the group of its first part.
    moved = {
        x
        for change in reshapings
        for x in change.sources
        if group_of.get(x) is not group_of.get(change.sources[0])
    }
    kept = [
        replace(x, parameters=followed(name for name in x.parameters if name not in moved))
        for x in checkpoint.groups
    ]
    return replace(
        checkpoint,
        weights=weights,
        tensors={name: tensors[name] for name in followed(checkpoint.tensors)},
        groups=[part for each in kept for part in _divided(each, options)],
        state=states,
        average=average,
    )


# As JSON. Either "names" has each renamed tensor's old names and new ones, or "cuts" has
# reshapings that are independent of each other.
Change = Mapping[str, Any]
# A tensor's first name, or a reshaping with its inputs under "of", and which "part" of it.
Lineage = str | Mapping[str, Any]


class History:
    """`checkpoint` is the result of the `changes` so far."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        classes: Collection[type[Rule]],
        approximate: bool,
        findings: Findings,
    ) -> None:
        self.checkpoint, self.changes = checkpoint, list[Change]()
        self._classes, self._approximate, self._findings = classes, approximate, findings

    def rename(self, names: Mapping[str, Sequence[str]]) -> None:
        before, self.checkpoint = self.checkpoint, retitled(self.checkpoint, names)
        both = [
            [[name, *x.aliases] for name, x in each.tensors.items()]
            for each in (before, self.checkpoint)
        ]
        if changed := [[old, new] for old, new in zip(*both, strict=True) if old != new]:
            self.changes.append({"names": changed})

    def cut(self, cuts: Sequence[Reshaping]) -> None:
        """Rows are cut, so a matrix that is held as (in, out) is transposed first."""
        tensors = self.checkpoint.tensors
        transposed = [name for x in cuts for name in x.sources if tensors[name].layer == "in-out"]
        for step in ([Reshaping((name,), (name,), transpose=True) for name in transposed], cuts):
            self.checkpoint = reshaped(
                self.checkpoint, step, self._classes, self._approximate, self._findings
            )
            if step:
                self.changes.append({"cuts": [each.as_json() for each in step]})

    def undo(self, changes: Sequence[Change]) -> None:
        """Take back what an earlier conversion did. Orientation is decided later, as ever."""
        for change in reversed(changes):
            self.rename({name: old for old, new in change.get("names", ()) for name in new})
            cuts = [Reshaping.from_json(each).undone() for each in change.get("cuts", ())]
            present = self.checkpoint.tensors.keys()
            self.cut([x for x in cuts if not x.transpose and present >= set(x.sources)])


def lineages(changes: Iterable[Change], names: Iterable[str]) -> dict[str, Lineage]:
    """Return how the changes make each tensor from those that had these names."""
    found: dict[str, Lineage] = {name: name for name in names}
    for change in changes:
        new = {old[0]: each[0] for old, each in change.get("names", ())}
        found = {new.get(name, name): each for name, each in found.items()}
        for cut in change.get("cuts", ()):
            inputs = [found.pop(name) for name in cut["sources"]]
            found |= {x: cut | {"of": inputs, "part": at} for at, x in enumerate(cut["results"])}
    return found


def ancestors(lineage: Lineage) -> tuple[str, ...]:
    if isinstance(lineage, str):
        return (lineage,)
    return tuple({name: None for each in lineage["of"] for name in ancestors(each)})


def made_from(lineage: Lineage, arrays: Mapping[str, Any]) -> Any:
    """Return the tensor, given arrays that are named and laid out as the weights were."""
    if isinstance(lineage, str):
        return arrays[lineage]
    inputs = [made_from(each, arrays) for each in lineage["of"]]
    return Reshaping.from_json(lineage).apply(inputs)[lineage["part"]]
