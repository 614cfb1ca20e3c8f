"""The renames, splits and joins that fit a checkpoint to a target, kept so as to undo them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.match import retitled
from polyopt.checkpoint.reshape import Reshaping, reshaped
from polyopt.rule import Rule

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
        self._terms = classes, approximate, findings

    def rename(self, names: Mapping[str, Sequence[str]]) -> None:
        before, self.checkpoint = self.checkpoint, retitled(self.checkpoint, names)
        both = [
            [[name, *x.aliases] for name, x in each.tensors.items()]
            for each in (before, self.checkpoint)
        ]
        if changed := [[old, new] for old, new in zip(*both, strict=True) if old != new]:
            self.changes.append({"names": changed})

    def cut(self, cuts: Sequence[Reshaping]) -> None:
        """Rows are cut, so a matrix that is held as (in, out) is turned first."""
        tensors = self.checkpoint.tensors
        turned = [name for x in cuts for name in x.sources if tensors[name].layer == "in-out"]
        for step in ([Reshaping((name,), (name,), transpose=True) for name in turned], cuts):
            self.checkpoint = reshaped(self.checkpoint, step, *self._terms)
            self.changes += [{"cuts": [each.as_json() for each in step]}] if step else []

    def undo(self, changes: Sequence[Change]) -> None:
        """Take back what an earlier conversion did. Orientation is settled later, as ever."""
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
