"""The causes that `diff` finds for a difference between two runs, A and B.

These are the kinds of cause at each stage, as `--json` prints them:

- start: weights, buffers, transposed, exchanged, tied, shape, tensors, state, count.
- forward: activation, norm_epsilon, batch_norm_momentum, mode, dropout, attention_mask,
  rotary_base, attention, residual, buffers, and model for the rest.
- loss: label_smoothing, ignore_index, labels, auxiliary_loss, and loss for the rest.
- gradient: batch, skipped_step, not_cleared, padding_idx, scale, penalty, clipping, frozen,
  no_gradient, not_finite, and model for the rest.
- update: any option under its own name, rule, lr, schedule, schedule_shift, schedule_unit,
  precision, clipping, outside, unknown.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

Stage = Literal["start", "forward", "loss", "gradient", "update"]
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
    layer: str | None = None  # the first that differs, under A's name


class Causes:
    """Collects causes. Each is listed once, at its first step, with all tensors that show it."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Cause] = {}
        # These are ordered sets of sentences.
        self.notes: dict[str, None] = {}
        self.doubts: dict[str, None] = {}
        self.qualifications: dict[str, None] = {}
        self.has_demoted = False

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

    def qualify(self, sentence: str) -> None:
        """Add a remark that the verdict "equivalent" must carry in its own line."""
        self.qualifications[sentence] = None

    def has(self, stage: Stage) -> bool:
        return any(cause.stage == stage for cause in self._found.values())

    def demote(self, kind: str) -> None:
        """Turn the causes of one kind into doubts, once they have explained later gradients."""
        for key in [key for key in self._found if key[0] == kind]:
            cause = self._found.pop(key)
            self.doubt(f"{cause.cause} {cause.fix}")
            self.has_demoted = True

    def in_order(self) -> list[Cause]:
        """Return the causes by step and stage, and then by their effect or their layers' order."""

        def place(cause: Cause) -> tuple[int, int, float]:
            effect = 0.0 if cause.stage == "forward" else cause.effect or 0.0
            return cause.step, get_args(Stage).index(cause.stage), -effect

        return sorted(self._found.values(), key=place)
