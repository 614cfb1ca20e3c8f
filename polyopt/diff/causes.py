"""The causes that `diff` finds for a difference between two runs, A and B."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

Stage = Literal["start", "gradient", "update"]
SIDES = ("A", "B")


@dataclass
class Cause:
    """One reason why the runs differ, and how to fix it. These fields are what `--json` prints."""

    kind: str
    step: int  # counted from 1
    stage: Stage
    cause: str
    fix: str
    effect: float | None = None  # the relative difference that it makes at that step
    tensors: list[str] = field(default_factory=list)  # under A's names


class Causes:
    """Collects causes. Each is listed once, at its first step, with all tensors that show it."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Cause] = {}
        # These are ordered sets of sentences.
        self.notes: dict[str, None] = {}
        self.doubts: dict[str, None] = {}

    def add(self, cause: Cause, tensors: Iterable[str], detail: str = "") -> None:
        """Add a cause, or merge it into an earlier one with the same kind and `detail`."""
        kept = self._found.setdefault((cause.kind, detail), cause)
        if kept.step == cause.step and cause.effect:
            kept.effect = max(kept.effect or 0.0, cause.effect)
        kept.tensors = list(dict.fromkeys([*kept.tensors, *tensors]))

    def note(self, sentence: str) -> None:
        """Add a remark that does not change the verdict."""
        self.notes[sentence] = None

    def doubt(self, sentence: str) -> None:
        """Add a remark that turns the verdict "equivalent" into "inconclusive"."""
        self.doubts[sentence] = None

    def demote(self, kind: str) -> None:
        """Turn the causes of one kind into doubts, once they have explained later gradients."""
        for key in [key for key in self._found if key[0] == kind]:
            cause = self._found.pop(key)
            self.doubt(f"{cause.cause} {cause.fix}")

    def in_order(self) -> list[Cause]:
        """Return the causes by step, then by stage, then with the largest effect first."""
        stages = get_args(Stage)
        return sorted(
            self._found.values(), key=lambda x: (x.step, stages.index(x.stage), -(x.effect or 0))
        )
