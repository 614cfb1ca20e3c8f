"""What `diff` finds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

Stage = Literal["start", "gradient", "update"]
SIDES = ("A", "B")


@dataclass
class Cause:
    """`tensors` have A's names. `effect` is the gap at that step, as a share of what was there."""

    kind: str
    step: int
    stage: Stage
    cause: str
    fix: str
    effect: float | None = None
    tensors: list[str] = field(default_factory=list)


class Causes:
    """Each cause is listed once, at its first step, with all the tensors that show it."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Cause] = {}
        self.notes: dict[str, None] = {}
        self.doubts: dict[str, None] = {}  # These forbid calling the runs equivalent.

    def add(self, cause: Cause, tensors: Iterable[str], detail: str = "") -> None:
        kept = self._found.setdefault((cause.kind, detail), cause)
        if kept.step == cause.step and cause.effect:
            kept.effect = max(kept.effect or 0.0, cause.effect)
        kept.tensors = list(dict.fromkeys([*kept.tensors, *tensors]))

    def demote(self, kind: str) -> None:
        """Turn causes into doubts, once they have served to excuse later gradients."""
        for key in [key for key in self._found if key[0] == kind]:
            cause = self._found.pop(key)
            self.doubts[f"{cause.cause} {cause.fix}"] = None

    def in_order(self) -> list[Cause]:
        stages = get_args(Stage)
        return sorted(
            self._found.values(), key=lambda x: (x.step, stages.index(x.stage), -(x.effect or 0))
        )
