"""Find the parameter behind each of a torch optimizer's indices, from shapes and order alone."""

from collections.abc import Callable, Sequence

from polyopt.errors import CheckpointError

_WORK_A_TENSOR = 300  # A search that needs more has found too many ways for one to be certain.
_REMEDY = (
    "List the parameters by index with --names FILE, or narrow the choice with --frozen PATTERN "
    "and --members GROUP=PATTERN."
)
# Whether a group's member (group, position) can be the candidate of that number.
Fits = Callable[[int, int, int], bool]
# How many ways lead to a state, counted up to two; then the last choice, and what came before it.
_Trail = tuple[int, tuple[int, "_Trail"] | None]
_SKIPPED = -1


def _latest(group: int, size: int, candidates: int, fits: Fits) -> list[int]:
    """Return the last candidate that each member can be, if all after it are to find one."""
    latest, at = [candidates] * (size + 1), candidates - 1
    for member in reversed(range(size)):
        while at >= 0 and not fits(group, member, at):
            at -= 1
        latest[member], at = at, at - 1
    return latest


def align(sizes: Sequence[int], names: Sequence[str], fits: Fits) -> list[list[int]]:
    """Return the one way to deal out candidates, in their order, to groups of these sizes."""
    latest = [_latest(group, size, len(names), fits) for group, size in enumerate(sizes)]
    spare, work = len(names) - sum(sizes), _WORK_A_TENSOR * (len(names) + 1000)
    states: dict[tuple[int, ...], _Trail] = {(0,) * len(sizes): (1, None)}
    for at in range(len(names)):
        following: dict[tuple[int, ...], _Trail] = {}
        for filled, trail in states.items():
            choices = [(_SKIPPED, filled)] if at - sum(filled) < spare else []
            choices += [
                (group, (*filled[:group], count + 1, *filled[group + 1 :]))
                for group, count in enumerate(filled)
                if count < sizes[group] and fits(group, count, at)
            ]
            work -= len(sizes) * (1 + len(choices))
            for group, after in choices:
                if all(limits[count] > at for limits, count in zip(latest, after, strict=True)):
                    ways = trail[0] + (following[after][0] if after in following else 0)
                    following[after] = min(ways, 2), (group, trail)
        states = following
        if work < 0:
            break
    ways, last = states.get(tuple(sizes), (0, None)) if work >= 0 else (2, None)
    if ways == 0:
        raise CheckpointError(
            f"The optimizer's {sum(sizes)} parameters do not fit the model's {len(names)} tensors "
            "in the model's order. Check that both files are of one run, or list the parameters by "
            "index with --names FILE."
        )
    if ways > 1:
        raise CheckpointError(
            "The optimizer's state is stored by index, and the indices fit the model's names in "
            f"more than one way. {_REMEDY}"
        )
    members: list[list[int]] = [[] for _ in sizes]
    for at in reversed(range(len(names))):
        assert last is not None
        group, (_, last) = last
        if group != _SKIPPED:
            members[group].append(at)
    return [each[::-1] for each in members]
