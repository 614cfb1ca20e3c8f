"""Which of a checkpoint's layers is which of a model's, and how that is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from polyopt.checkpoint.checkpoint import Checkpoint
from polyopt.checkpoint.evidence import INDEX, Candidates, Layers, indices, kinds
from polyopt.checkpoint.findings import Findings
from polyopt.checkpoint.layer_names import (
    fits,
    layers_of,
    split_name,
    tensors_in,
    tensors_of_model,
    unmatched,
)
from polyopt.checkpoint.patterns import rules_for
from polyopt.checkpoint.reshape import Lineage, ancestors
from polyopt.checkpoint.weights import BATCH_COUNTER, Weight
from polyopt.errors import CheckpointError, listing

SAME_NAME, GUESS = "the same name", "a guess"


def rename_options(rules: Mapping[str, str]) -> str:
    return " ".join(f"--rename {f'{old}={new}'!r}" for old, new in rules.items())


def _parent(tensor: str) -> str:
    """Return the path to a tensor's layer, with its last dot."""
    return "".join(split_name(tensor)[0].rpartition(".")[:2])


@dataclass(frozen=True)
class Pairing:
    """`ours` are the checkpoint's layers once they are renamed, split and joined."""

    ours: Layers
    theirs: Layers
    partners: Mapping[str, str]  # from our layers to theirs
    evidence: Mapping[str, str]  # for each of our layers that has a partner
    origins: Mapping[str, Lineage]  # how each of our tensors is made from the checkpoint's own
    renamed: Mapping[str, str]  # what the user's renames made of the checkpoint's own names

    @property
    def guesses(self) -> list[str]:
        return [name for name, evidence in self.evidence.items() if evidence == GUESS]

    def fits(self, one: str, other: str) -> bool:
        return fits(self.ours[one], self.theirs[other])

    def doubted(self) -> list[str]:
        """Return our layers that are guessed, or that could take the partner of one that is."""
        partners = (self.partners[one] for one in self.guesses)
        guessed = {kinds(self.theirs[other]): other for other in partners}.values()
        return [one for one in self.partners if any(self.fits(one, other) for other in guessed)]

    def revised(self, partners: Mapping[str, str], evidence: str) -> "Pairing":
        """Return the pairing with these pairs, for which there is such evidence."""
        return replace(
            self,
            partners={**self.partners, **partners},
            evidence={**self.evidence, **dict.fromkeys(partners, evidence)},
        )

    def sources(self, layer: str) -> list[str]:
        """Return the checkpoint's own names for what one of our layers holds."""
        lineages = (self.origins[each.names[0]] for each in self.ours[layer].values())
        return [name for each in lineages for name in ancestors(each)]

    def names(self) -> dict[str, Sequence[str]]:
        """Return the model's names for the tensors that have got a partner."""
        names: dict[str, Sequence[str]] = {}
        for one, other in self.partners.items():
            if self.evidence[one] != SAME_NAME:
                wanted = self.theirs[other]
                names |= {x.names[0]: wanted[leaf].names for leaf, x in self.ours[one].items()}
                names[f"{one}.{BATCH_COUNTER}"] = [f"{other}.{BATCH_COUNTER}"]
        return {name: each for name, each in names.items() if name in self.origins}

    def destinations(self) -> dict[str, str]:
        """Return the name that each of the checkpoint's own tensors needs, to be paired so."""
        names, found = self.names(), dict(self.renamed)
        for name, lineage in self.origins.items():
            final = names.get(name, [name])[0]
            if isinstance(lineage, str):
                found[lineage] = final
                continue
            # Rules apply before a split or a join, so they put its sources where its result goes.
            old, new = _parent(name), _parent(final)
            for source in ancestors(lineage):
                own = self.renamed.get(source, source)
                found[source] = new + own.removeprefix(old) if own.startswith(old) else own
        return found

    def renames(self) -> dict[str, str]:
        """Return rules that state this pairing. They take the place of the user's own."""
        return rules_for(self.destinations())

    def _arrow(self, one: str) -> str:
        names = one, self.partners[one]
        is_repeated = indices(names[0]) == indices(names[1])
        return " -> ".join(INDEX.sub("*", name) if is_repeated else name for name in names)

    def refusal(self, advice: str) -> CheckpointError:
        """Return the error for a pairing that has guesses. `advice` says what else helps."""
        guesses, rules = self.guesses, self.renames()
        first = next((x for x in guesses if self.partners[x] != x), guesses[0])
        choices = [other for other in self.theirs if self.fits(first, other)]
        choices.sort(key=lambda other: other != self.partners[first])
        doubt = (
            f"The checkpoint's {first!r} could be the model's {listing(choices, 3)}, and neither "
            f"shapes nor names prove which layer it is. Order suggests "
            f"{listing(dict.fromkeys(map(self._arrow, guesses)))}, but that is a guess."
        )
        return CheckpointError(
            f"{doubt} {advice} To state the pairing, check this and pass it: "
            f"{rename_options(rules)}"
        )

    def report(self, findings: Findings) -> None:
        """List the layers whose names differ, and those that are guessed."""
        differing = [one for one, other in self.partners.items() if one != other]
        findings.paired += {f"{self._arrow(x)} ({self.evidence[x]})": None for x in differing}
        findings.guessed += [self.partners[one] for one in self.guesses]


def propose(
    checkpoint: Checkpoint,
    model: Sequence[Weight],
    origins: Mapping[str, Lineage],
    renamed: Mapping[str, str],
) -> Pairing:
    """Pair what shapes and names prove, and guess the rest."""
    tensors = tensors_in(checkpoint), tensors_of_model(model)
    lone = unmatched(*tensors)
    ours, theirs = (layers_of(each) | own for each, own in zip(tensors, lone, strict=True))
    evidence = {
        name: SAME_NAME
        for name in ours
        if name in theirs
        and not (name in lone[0] or name in lone[1])
        and fits(ours[name], theirs[name])
    }
    partners = {name: name for name in evidence}
    if all(lone):
        candidates = Candidates((ours, theirs), lone)
        for one, other, reason in candidates.proven():
            partners[one], evidence[one] = other, reason
        guessed = dict(candidates.guessed(partners))
        partners |= guessed
        if len(guessed) == 1:
            guessed |= candidates.shifted(partners, *guessed)
        partners |= guessed
        evidence |= dict.fromkeys(guessed, GUESS)
    # A layer without a partner keeps its name, so no other can take that.
    while blocked := [x for x, y in partners.items() if y in lone[0] and y not in partners]:
        for one in blocked:
            del partners[one], evidence[one]
    return Pairing(ours, theirs, partners, evidence, origins, renamed)
