"""What `Optimizer` and the drop-ins share: stepping and loading."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn
from mindspore.nn.cell import _IncompatibleKeys

from polyopt.adapter.record import KEY
from polyopt.adapter.storage import as_numpy
from polyopt.errors import CheckpointError, listing
from polyopt.optimizer import Batch, Controls
from polyopt.rule import Array, Rule
from polyopt_mindspore.backend import BACKEND, absorb_first_error
from polyopt_mindspore.binding import Binding
from polyopt_mindspore.groups import Groups


def parameters_by_key(optimizer: Any) -> dict[str, Parameter]:
    """Return an optimizer's parameters by the names that they had when it was built."""
    lists = [value for value in vars(optimizer).values() if isinstance(value, list)]
    lists += optimizer._params_list.values()
    loose = [each for values in lists for each in values if isinstance(each, Parameter)]
    held = {key: each for key, each in optimizer._params.items() if each is not None}
    return held | {each.name: each for each in (*held.values(), *loose)}


class Fused(Controls, nn.Optimizer):  # type: ignore[misc]
    """Steps with polyopt's engines. Its state is MindSpore parameters, under the native names."""

    _groups: Groups
    _binding: Binding
    _skips_missing_gradients = False

    def _init_group_params(self, parameters: Any, *others: Any) -> None:
        super()._init_group_params(parameters, *others)
        # The base class forgets which group a parameter came from.
        vars(self)["_declared"] = [
            list(group["params"]) for group in parameters if "params" in group
        ]

    def _attach(self, groups: Groups, binding: Binding) -> None:
        absorb_first_error()
        order = {slot: index for index, slot in enumerate(groups.slots)}
        positions = [[order[slot] for slot in slots] for slots in groups.parts.values()]
        # Through `vars`, so that the cell does not take the parameters in them for its own.
        vars(self).update(
            _stepper=binding.stepper, _groups=groups, _binding=binding, _positions=positions
        )

    def _batches(self) -> list[Batch]:
        self._binding.notice_loads()
        return self._groups.batches()

    def _declared_rules(self) -> list[Rule]:
        self._binding.notice_loads()
        return self._groups.declared_rules()

    def _set_options(self, changes: Mapping[int, Rule], names: Iterable[str]) -> None:
        before = self._groups.declared_rules()
        self._groups.change(changes, names)
        try:
            self._binding.follow(self._groups.batches())
        except ValueError:
            self._groups.change({number: before[number] for number in changes}, names)
            raise
        self._binding.publish(record=set(names) != {"lr"})

    def eval(self) -> None:
        super().eval()
        self._binding.publish(record=True)

    def train(self) -> None:
        super().train()
        self._binding.publish(record=True)

    def __call__(self, gradients: Sequence[Array]) -> bool:
        """Take one step. `gradients` follows the order of `parameters`."""
        groups, binding = self._groups, self._binding
        if not isinstance(gradients, tuple | list) or len(gradients) != len(groups.slots):
            found = (
                len(gradients) if isinstance(gradients, tuple | list) else type(gradients).__name__
            )
            raise ValueError(
                f"Expected a tuple of {len(groups.slots)} gradients, one for each of "
                f"optimizer.parameters, but got {found}."
            )
        missing = [
            slot.name for slot, grad in zip(groups.slots, gradients, strict=True) if grad is None
        ]
        if missing and not self._skips_missing_gradients:
            raise ValueError(
                f"{listing(missing)} has no gradient, but {type(self).__name__} keeps one step "
                "count for all parameters. Pass zeros, or use polyopt_mindspore.Optimizer."
            )
        binding.notice_loads()
        batches = groups.batches(stepping=True)
        binding.follow(batches)
        work = zip(batches, self._positions, strict=True)
        self._stepper.step([(batch, [gradients[at] for at in places]) for batch, places in work])
        groups.position += 1
        binding.publish(
            bool(missing), {slot: batch.rule for batch in batches for slot in batch.slots}
        )
        return True

    def construct(self, gradients: Sequence[Array]) -> bool:
        """Only the graph compiler calls this. Inherited, it would run the native kernel."""
        raise RuntimeError(
            "polyopt's MindSpore optimizers step in PyNative mode only. Call the optimizer outside "
            "graph mode and jit."
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load our state or the native class's. If anything does not fit, nothing is changed.

        As in MindSpore, the state dict includes the weights. With `strict=False` they may be
        missing, and other keys may be present.
        """
        known = {
            key: each for key, each in self.state_dict().items() if isinstance(each, Parameter)
        }
        known |= parameters_by_key(self)
        values, unexpected = {}, []
        for key, value in state_dict.items():
            if key not in known:
                unexpected.append(key)
                continue
            array, shape = as_numpy(BACKEND, value, Tensor), known[key].shape
            if array.shape != shape and not (array.size == 1 and shape in ((), (1,))):
                raise CheckpointError(
                    f"The saved {key!r} must have shape {shape}, but has {array.shape}. Check that "
                    "the model, the groups and the list of rates are those of the saved run."
                )
            values[id(known[key])] = known[key], array.reshape(shape)
        missing = [slot.name for slot in self._groups.slots if id(slot.param) not in values]
        # Hyperparameters that one class keeps as parameters, another does not.
        strangers = [
            key
            for key in unexpected
            if key != KEY and not key.startswith(("learning_rate", "Parameter$"))
        ]
        if strict and (missing or strangers):
            raise CheckpointError(
                f"The state dict lacks {listing(missing)}, and has {listing(strangers)} besides. "
                "Build the optimizer of the saved run, or pass strict=False."
            )
        self._binding.load(list(values.values()))
        return _IncompatibleKeys(missing, unexpected)
