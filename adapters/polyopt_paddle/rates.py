"""A scheduler for groups whose learning rates do not stay in proportion."""

from collections.abc import Sequence
from typing import Any

from paddle.optimizer.lr import LRScheduler

from polyopt.adapter import LearningRate


class GroupRates(LRScheduler):
    """It gives the largest of the groups' learning rates, and sets their multipliers of that."""

    def __init__(self, rates: Sequence[LearningRate]) -> None:
        self.rates, self._groups = list(rates), list[dict[str, Any]]()
        super().__init__(max(lr.base for lr in rates))

    def drive(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups
        self.step(self.last_epoch)

    def get_lr(self) -> float:
        now = [
            x.base * x.schedule(self.last_epoch) if x.schedule else x.current for x in self.rates
        ]
        for group, lr in zip(self._groups, now, strict=False):
            group["learning_rate"] = lr / max(now) if max(now) else 1.0
        return max(now)

    def set_state_dict(self, state_dict: Any) -> None:
        super().set_state_dict(state_dict)
        self.step(self.last_epoch)

    set_dict = set_state_dict
