"""How an optimizer is pickled and copied.

Its pickle holds what that of torch's own classes does: `defaults`, `param_groups` and `state`.
Beside them, under "polyopt", are its other arguments and what `state` has no keys for, as plain
data. No constructor runs, and nothing is checked or copied until the state is next used.
"""

from typing import Any

import torch

from polyopt.adapter import (
    ParamGroup,
    deep_copy_optimizer,
    pickle_run,
    unpickle_run,
    upgrade_torch_optimizer,
)
from polyopt.frameworks.torch.optimizers import DIALECTS
from polyopt_torch.backend import BACKEND
from polyopt_torch.state import Pair
from polyopt_torch.watched_state import WatchedState


def _process_groups(optimizer: Any) -> dict[str, Any]:
    groups = {"process_group": optimizer.process_group, "replica_group": optimizer.replica_group}
    return {name: group for name, group in groups.items() if group is not None}


class Picklable(torch.optim.Optimizer):
    """The pickle and copy protocols of `Optimizer` and the drop-ins."""

    def __getstate__(self: Any) -> dict[str, Any]:
        with self._stepper.lock:
            native = super().__getstate__()
            states = self._groups.all_states()
            run = pickle_run(self._stepper, states)
            # Options may have changed since `state` was given its keys, so record whose they are.
            keyed = {
                state: (group.rule, group.dialect and group.dialect.name)
                for state, group in self._view.groups.items()
            }
            run["keyed_as"] = [keyed.get(state) for state in states]
            run |= _process_groups(self)  # They can be copied, but not pickled.
        return native | {"polyopt": run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too, with only `state` and `param_groups`."""
        super().__setstate__(upgrade_torch_optimizer(state))
        if "polyopt" in vars(self):
            self._restore(vars(self).pop("polyopt"))

    def _restore(self: Any, run: dict[str, Any]) -> None:
        if not isinstance(vars(self)["state"], WatchedState):
            vars(self)["state"] = WatchedState.of(vars(self)["state"])
        stepper, states = unpickle_run(run, BACKEND)
        entries: list[Pair] = []
        for state, keyed_as in zip(states, run["keyed_as"], strict=True):
            if keyed_as is not None:
                rule, native_class = keyed_as
                entries.append((ParamGroup(rule, [], dialect=DIALECTS.get(native_class)), state))
        self._attach(stepper, states, entries)
        self.process_group, self.replica_group = run.get("process_group"), run.get("replica_group")

    def __copy__(self: Any) -> Any:
        """A shallow copy shares the run: its groups, its state, its mode and its lock."""
        cls: Any = type(self)
        twin = cls.__new__(cls)
        twin.__setstate__(self.__getstate__())  # A subclass may give its state any form.
        if vars(twin).get("_stepper", self._stepper) is not self._stepper:
            published = [(group, state) for state, group in twin._view.groups.items()]
            twin._attach(self._stepper, twin._groups.all_states(), published)
        return twin

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        memo |= {id(group): group for group in _process_groups(self).values()}
        return deep_copy_optimizer(self, self._stepper, memo)
