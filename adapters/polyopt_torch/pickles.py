"""How an optimizer is pickled and deep-copied."""

import copy
from typing import Any

import torch
from typing_extensions import Self

from polyopt.frameworks.torch.optimizers import DIALECTS
from polyopt_torch.shown import Shown
from polyopt_torch.watched_state import WatchedState


class Picklable(torch.optim.Optimizer):
    """The pickle and copy protocols of `Optimizer` and the drop-ins."""

    def __getstate__(self: Any) -> dict[str, Any]:
        with self._stepper.lock:
            state = super().__getstate__()
            slots = {slot: slot.copy() for slot in self._groups.all_slots()}
            terms = [
                (slots[slot], rule, dialect and dialect.name)
                for slot, rule, dialect, _ in self._sync.terms().values()
                if slot in slots
            ]
        ours = {"_copied_slots": list(slots.values()), "_copied_terms": terms}
        return state | ours | {"_stepper": self._stepper}

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_copied_slots" in state:
            if not isinstance(state["state"], WatchedState):
                vars(self)["state"] = WatchedState.of(state["state"])
            copied = vars(self).pop("_copied_terms", ())
            terms = [Shown(slot, rule, DIALECTS.get(name)) for slot, rule, name in copied]
            self._attach(self._stepper, vars(self).pop("_copied_slots"), terms)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        with self._stepper.lock:  # No step on another thread may come between two tensors.
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin
