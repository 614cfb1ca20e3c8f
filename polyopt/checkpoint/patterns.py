"""The patterns by which users name tensors."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from polyopt.errors import CheckpointError, listing

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def _wildcard(pattern: str) -> str:
    """Return a regular expression in which each * is a group."""
    return "(.*)".join(map(re.escape, re.sub(r"\*+", "*", pattern).split("*")))


def _expression(pattern: str) -> re.Pattern[str]:
    """A pattern that matches a layer matches its tensors."""
    return re.compile(rf"{_wildcard(pattern)}(\..*)?", re.DOTALL)


def matches(patterns: str, name: str) -> bool:
    return any(_expression(each.strip()).fullmatch(name) for each in patterns.split(",") if each)


def select(patterns: str, spellings: Mapping[str, Collection[str]], option: str) -> list[str]:
    """Return the tensors that match. Patterns are separated by commas, and may name a layer."""
    chosen: set[str] = set()
    for pattern in map(str.strip, patterns.split(",")):
        expression = _expression(pattern)
        found = {name for name, each in spellings.items() if any(map(expression.fullmatch, each))}
        if not found:
            raise CheckpointError(
                f"The pattern {pattern!r} of {option} matches no tensor. Their names are like "
                f"{listing(spellings, 3)}; * stands for any text."
            )
        chosen |= found
    return [name for name in spellings if name in chosen]


def renamer(rules: Mapping[str, str], names: Collection[str], strict: bool) -> Callable[[str], str]:
    """The first rule that matches a name, or the layer that holds it, changes it.

    With `strict`, each rule must match one of `names`.
    """
    plain = {old: (at, new) for at, (old, new) in enumerate(rules.items()) if "*" not in old}
    wild = [
        (at, _expression(old), new.split("*"))
        for at, (old, new) in enumerate(rules.items())
        if "*" in old
    ]

    def outcomes(name: str) -> Iterator[tuple[int, str]]:
        for end in (each.start() for each in re.finditer(r"\.|\Z", name)):
            if rule := plain.get(name[:end]):
                yield rule[0], rule[1] + name[end:]
        for at, pattern, pieces in wild:
            if len(pieces) <= pattern.groups and (found := pattern.fullmatch(name)):
                *captured, rest = found.groups("")
                fills = [*captured[: len(pieces) - 1], rest]
                yield at, "".join(map(str.__add__, pieces, fills))

    used = {at for name in names for at, _ in outcomes(name)} if rules else set()
    for at, (old, new) in enumerate(rules.items()):
        if (strict and at not in used) or new.count("*") > old.count("*"):
            raise CheckpointError(
                f"To rename, {old!r} must match a tensor and have a * for each in {new!r}. The "
                f"names are like {listing(names, 3)}."
            )
    return lambda name: min(outcomes(name), default=(0, name))[1] if rules else name


def _of_layers(old: str, new: str) -> tuple[str, str]:
    (layer, _, leaf), (new_layer, _, new_leaf) = old.rpartition("."), new.rpartition(".")
    return (layer, new_layer) if layer and new_layer and leaf == new_leaf else (old, new)


def _of_all_blocks(old: str, new: str) -> tuple[str, str]:
    if _NUMBER.findall(old) != _NUMBER.findall(new):
        return old, new
    return _NUMBER.sub("*", old), _NUMBER.sub("*", new)


def rules_for(names: Mapping[str, str]) -> dict[str, str]:
    """Return few rules with which `renamer` gives each of these tensors its new name."""
    by_tensor = {old: new for old, new in names.items() if old != new}
    by_layer = dict(itertools.starmap(_of_layers, by_tensor.items()))
    patterns = {rule: _of_all_blocks(*rule) for rule in by_layer.items()}
    uses = Counter(patterns.values())
    by_block = dict(each if uses[each] > 1 else rule for rule, each in patterns.items())
    # A layer may have a tensor that stays, or a pattern match more than it was made from.
    for rules in (by_block, by_layer):
        change = renamer(rules, (), strict=False)
        if all(change(old) == new for old, new in names.items()):
            return rules
    return by_tensor
