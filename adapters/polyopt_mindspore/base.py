"""What `Optimizer` and the drop-ins share: their methods, beside those of `nn.Optimizer`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn

from polyopt import CheckpointError, Rule
from polyopt.adapter import (
    CODES,
    FLOAT_SIZES,
    KEY,
    Array,
    Controls,
    ParamGroup,
    Shape,
    as_numpy,
    as_stored,
    from_stored,
    listing,
    to_stored,
)
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.binding import Binding
from polyopt_mindspore.precision import room_for_masters
from polyopt_mindspore.routes import Routes

# Settings that one class keeps as parameters and another does not, and AdaFactor's placeholder.
_OPTIONAL_KEYS = ("learning_rate", "Parameter$")
_PRECISION_FLAGS = {"fp16", "bf16", "fp32"}


def parameters_by_key(optimizer: Any) -> dict[str, Parameter]:
    """Return an optimizer's parameters by their present names and by those they first had."""
    lists = [value for value in vars(optimizer).values() if isinstance(value, list)]
    lists += private.parameter_lists(optimizer)
    loose = [each for values in lists for each in values if isinstance(each, Parameter)]
    named = {each.name: each for each in (*optimizer.get_parameters(), *loose)}
    own = private.own_parameters(optimizer)
    return named | {key: each for key, each in own.items() if each is not None}


class Base(Controls, private.RemembersGroups, nn.Optimizer):  # type: ignore[misc]
    """Steps with polyopt's engines. Its state is MindSpore parameters, under the native names."""

    _routes: Routes

    def _attach(self, binding: Binding) -> None:
        # Through `__dict__`, so that the cell takes neither for a part of its own.
        self.__dict__.update(_stepper=binding.stepper, _routes=Routes(binding))

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to replace what was read when the optimizer was built: no step would notice."""
        routes = vars(self).get("_routes")
        if routes is not None and hasattr(self, name):
            old = getattr(self, name)
            held = {*map(id, old if isinstance(old, tuple) else [old])}
            state = map(id, routes.binding.parameters.values())
            read = name in routes.groups.attributes_read() or not held.isdisjoint(state)
            if read and not _is_harmless(old, value):
                raise ValueError(
                    f"The optimizer read {name!r} when it was built, and would not follow this "
                    "change. Change an option with set(...) and a parameter with ops.assign, or "
                    "build a new optimizer. In place of nn.LARS, use the rule polyopt.LARS."
                )
        super().__setattr__(name, value)

    def add_flags(self, **flags: Any) -> Any:
        """Stay out of `to_float` on an enclosing cell, which would round the state."""
        if flags.keys() & _PRECISION_FLAGS:
            self.mixed_precision_type = private.NO_PRECISION
        return super().add_flags(**{k: v for k, v in flags.items() if k not in _PRECISION_FLAGS})

    def construct(self, gradients: Sequence[Array]) -> Any:
        """Take one step. `gradients` follows the order of `parameters`."""
        return self._routes(gradients)

    def _batches(self) -> list[ParamGroup]:
        return self._routes.catch_up().batches()

    def _declared_rules(self) -> list[Rule]:
        return self._routes.catch_up().declared_rules()

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        self._routes.change(changes, names)

    def _set_max_grad_norm(self, value: float | None) -> None:
        self._routes.clip_at(value)

    @property
    def grad_norm(self) -> float | None:
        """The last step's norm before clipping, or None. Reading it may wait for the device."""
        with self._stepper.lock:
            return self._routes.binding.grad_norm()

    def set(self, *, group: int | None = None, **options: Any) -> None:
        with self._stepper.lock:
            super().set(group=group, **options)

    def eval(self) -> None:
        with self._stepper.lock:
            super().eval()
            self._routes.publish()

    def train(self) -> None:
        with self._stepper.lock:
            super().train()
            self._routes.publish()

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the live parameters, as MindSpore does, once any step in another thread ends."""
        with self._stepper.lock:
            return super().state_dict(*arguments, **keywords)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load our state or the native class's. If anything does not fit, nothing is changed.

        It takes what `state_dict`, `parameters_dict` or `load_checkpoint` returns. As in MindSpore,
        that includes the weights. With `strict=False` they may be missing, and other keys may be
        present.
        """
        with self._stepper.lock, room_for_masters(self._routes.binding, state_dict):
            return self._load_if_it_fits(state_dict, strict)

    def _load_if_it_fits(self, state_dict: Mapping[str, Any], strict: bool) -> Any:
        known = {k: each for k, each in self.state_dict().items() if isinstance(each, Parameter)}
        known |= parameters_by_key(self)
        slots = self._routes.groups.slots
        shapes = {id(x): slot.param.shape for slot in slots for x in slot.arrays.values()}
        values = {
            id(known[key]): (
                known[key],
                _fitted(key, value, known[key], shapes.get(id(known[key]))),
            )
            for key, value in state_dict.items()
            if key in known
        }
        unexpected = [key for key in state_dict if key not in known]
        missing = [slot.name for slot in slots if id(slot.param) not in values and slot.param.size]
        strangers = [key for key in unexpected if key != KEY and not key.startswith(_OPTIONAL_KEYS)]
        if strict and (missing or strangers):
            raise CheckpointError(
                f"The state dict does not fit. Weights that it lacks: {listing(missing)}. Keys "
                f"that have no place here: {listing(strangers)}. Build the optimizer of the saved "
                "run, or pass strict=False."
            )
        self._routes.load(list(values.values()))
        return private.IncompatibleKeys(missing, unexpected)


def _is_harmless(old: Any, new: Any) -> bool:
    """Whether an assignment changes nothing, or writes into the parameter that is there."""
    if old is new:
        return True
    if isinstance(old, Parameter):
        return not isinstance(new, Parameter | nn.Cell)
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(
            one is other or (not isinstance(one, Parameter) and _is_harmless(one, other))
            for one, other in zip(old, new, strict=True)
        )
    numeric = int | float | Tensor
    if isinstance(new, Parameter) or not (isinstance(old, numeric) and isinstance(new, numeric)):
        return False
    before, after = (as_numpy(BACKEND, each, Tensor).astype(np.float32) for each in (old, new))
    return np.array_equal(before.ravel(), after.ravel())


def _fitted(key: str, value: Any, target: Parameter, weights: Shape | None) -> Any:
    """For state, `weights` is the shape of its parameter. Either side may have it as int8."""
    array, (shape, dtype) = as_numpy(BACKEND, value, Tensor), BACKEND.spec(target)
    if weights is not None and {dtype, array.dtype.name} & CODES.keys():
        array = from_stored(array, weights)
        if array.shape == weights and array.dtype.name in FLOAT_SIZES:
            array = to_stored(as_stored(array, dtype, False))
    same_shape = array.shape == shape or (array.size == 1 and shape in ((), (1,)))
    if not same_shape or not (array.dtype.kind in "iu" or array.dtype.name in FLOAT_SIZES):
        raise CheckpointError(
            f"The saved {key!r} must be {dtype} of shape {shape}, but is {array.dtype} of shape "
            f"{array.shape}. Check that the model, the groups and the list of rates are those of "
            "the saved run."
        )
    return array.reshape(shape)
