"""The optimizer for plain arrays."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from typing_extensions import Self

from polyopt.model.groups import ParamGroup
from polyopt.model.precision import Rounding, StateDtype
from polyopt.model.state import ParamState
from polyopt.old_pickles import upgrade_optimizer
from polyopt.rule import Array, Rule, State
from polyopt.runtime.arrays import plain_backend
from polyopt.runtime.controls import Controls, chosen_rule, group_rule, is_lazy
from polyopt.runtime.pickles import deep_copy_optimizer, pickle_run, unpickle_run
from polyopt.runtime.select import Engine
from polyopt.runtime.state import check_compaction
from polyopt.runtime.stepper import Stepper


class Optimizer(Controls):
    """Updates NumPy or CuPy arrays, or other mutable array API arrays, in place.

    Args:
        params: Arrays, or parameter groups. A group is a dictionary with its arrays under
            "params", and any of the rule's options or a "rule" of its own.
        rule: The algorithm and its options, such as `polyopt.AdamW(lr=1e-3)`, or a built-in
            rule's name, such as "adamw".
        max_grad_norm: Clips the gradients of all groups by one norm, without writing to them.
        state_dtype: "float32", "bfloat16" or "int8". A group may have its own.
        rounding: "stochastic" or "nearest", for half-precision weights. By default they are
            rounded stochastically, so that small steps are not lost.
        seed: Chooses the random bits with which weights and compact state are rounded.
        track_update_norm: Whether each step measures `update_norm`.
        engine: "auto", "fused", "triton", "foreach" or "eager".
        threads: Limits the threads of the fused engine, and never changes its results.
        **options: Options of the rule, such as `lr`.

    Raises:
        TypeError: `params` is not a list of writable arrays or of groups, or the rule has no option
            of some name.
        ValueError: `params` is empty or lists an array twice, no rule has that name, or a value is
            out of its range.

    Examples:
        >>> import numpy as np
        >>> import polyopt
        >>> weights = np.array([1.0, -2.0])
        >>> optimizer = polyopt.Optimizer([weights], polyopt.SGD(lr=0.25))
        >>> optimizer.step([2 * weights])  # the gradient of the sum of squares
        >>> weights.tolist()
        [0.5, -1.0]
    """

    __module__ = "polyopt"  # Pickles name the class by this.

    def __init__(
        self,
        params: Iterable[Array] | Iterable[Mapping[str, Any]],
        rule: Rule | str,
        *,
        max_grad_norm: float | None = None,
        state_dtype: StateDtype = "float32",
        rounding: Rounding | None = None,
        seed: int = 0,
        track_update_norm: bool = False,
        engine: Engine = "auto",
        threads: int | None = None,
        **options: Any,
    ) -> None:
        rule = chosen_rule(rule, options)
        if hasattr(params, "shape") or isinstance(params, Mapping):
            raise TypeError("params must be a list of arrays or of groups. Wrap it in a list.")
        items: list[Any] = list(params)
        groups = items if items and isinstance(items[0], Mapping) else [{"params": items}]
        self._states: list[ParamState] = []
        self._groups: list[ParamGroup] = []
        for group in groups:
            arrays = [group["params"]] if hasattr(group["params"], "shape") else group["params"]
            states = [
                ParamState(array, str(at)) for at, array in enumerate(arrays, len(self._states))
            ]
            self._groups.append(ParamGroup(group_rule(rule, group), states, lazy=is_lazy(group)))
            self._states += states
        _check_parameters(self._states)
        backend = plain_backend(self._states[0].param)
        self._stepper = Stepper(backend, engine, threads, max_grad_norm)
        self._stepper.ask_precision(state_dtype, rounding, seed)
        self._stepper.set_precision(zip(groups, (x.parameters for x in self._groups), strict=True))
        check_compaction(backend, self._groups)
        self.track_update_norm = track_update_norm

    def step(self, grads: Iterable[Array | None]) -> None:
        """Take one step, which updates the parameters in place.

        Args:
            grads: One gradient for each parameter, in their order. None skips a parameter.

        Raises:
            TypeError: A gradient is neither an array nor None.
            ValueError: The number of gradients or the shape of one is wrong, or the rule refuses a
                parameter's shape.
            RuntimeError: `eval` was called, and `train` has not been called since.
        """
        given = [np.asarray(each) if isinstance(each, np.generic) else each for each in grads]
        if len(given) != len(self._states):
            raise ValueError(
                f"Expected {len(self._states)} gradients, one for each parameter, but got "
                f"{len(given)}. Pass None for a parameter that has none."
            )
        for state, grad in zip(self._states, given, strict=True):
            if grad is not None and not hasattr(grad, "dtype"):
                raise TypeError(
                    f"The gradient of parameter {state.name!r} must be an array or None, not a "
                    f"{type(grad).__name__}."
                )
        remaining = iter(given)
        self._stepper.step(
            [(group, [next(remaining) for _ in group.parameters]) for group in self._groups]
        )

    @property
    def state(self) -> list[State]:
        """Each parameter's state under the rule's own names. The arrays are the live ones."""
        return [state.arrays | dict(state.scalars) for state in self._states]

    @property
    def steps(self) -> list[int]:
        """How often each parameter has been updated."""
        return [state.step for state in self._states]

    def _current_groups(self) -> list[ParamGroup]:
        return self._groups

    def _declared_rules(self) -> list[Rule]:
        return [group.rule for group in self._groups]

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        for at, rule in changes.items():
            self._groups[at] = replace(self._groups[at], rule=rule)

    def __getstate__(self) -> dict[str, Any]:
        with self._stepper.lock:
            run = pickle_run(self._stepper, self._states)
            run["groups"] = [
                {"rule": group.rule, "size": len(group.parameters), "lazy": group.lazy}
                for group in self._groups
            ]
        internal = ("_stepper", "_states", "_groups")
        attributes = {name: value for name, value in vars(self).items() if name not in internal}
        return attributes | {"polyopt": run}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_optimizer(state))
        run = vars(self).pop("polyopt")
        backend = plain_backend(run["parameters"][0]["param"])
        self._stepper, self._states = unpickle_run(run, backend)
        remaining = iter(self._states)
        self._groups = []
        for group in run["groups"]:
            states = list(itertools.islice(remaining, group["size"]))
            self._groups.append(ParamGroup(group["rule"], states, lazy=group["lazy"]))

    def __copy__(self) -> Self:
        """A shallow copy shares the run, step counts included."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return deep_copy_optimizer(self, self._stepper, memo)


def _check_parameters(states: Sequence[ParamState]) -> None:
    if not states:
        raise ValueError("params is empty. Pass at least one array.")
    seen = set()
    for state in states:
        param = state.param
        if (
            not hasattr(param, "__setitem__")
            or not hasattr(param, "dtype")
            or (isinstance(param, np.ndarray) and not param.flags.writeable)
        ):
            raise TypeError(
                f"Parameter {state.name!r} must be a writable array, but is a read-only or plain "
                f"{type(param).__name__}. Pass a copy made with np.array."
            )
        if id(param) in seen:
            raise ValueError(f"Parameter {state.name!r} is listed twice. List each array once.")
        seen.add(id(param))
