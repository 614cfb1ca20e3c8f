"""Classes that replace the optimizers of `mindspore.nn`.

Each derives from its namesake, whose constructor checks the arguments and makes the parameters.
The signatures are written out because MindSpore's decorators hide them.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from mindspore import Parameter, Tensor, nn
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from polyopt.adapter import Dialect, DropInKeywords, drop_in_class, trainable_spec
from polyopt.frameworks.mindspore.optimizers import NN, STEP
from polyopt.frameworks.mindspore.state_dict import fields_by_key, layout_of
from polyopt_mindspore import private
from polyopt_mindspore.backend import BACKEND, backend_for
from polyopt_mindspore.base import BaseOptimizer
from polyopt_mindspore.groups import NativeGroups
from polyopt_mindspore.optimizer import new_binding
from polyopt_mindspore.state import Binding, parameters_by_key, rules_by_state

Params: TypeAlias = Iterable[Parameter] | Iterable[Mapping[str, Any]]
LearningRate: TypeAlias = float | Tensor | Iterable[float] | LearningRateSchedule
Decay: TypeAlias = float | nn.Cell
D = TypeVar("D", bound="type[_DropIn]")


_DOC = """{summary}

It takes the native class's arguments, with their defaults, and these keywords.

Args:
    params: Parameters, or group dictionaries.{keywords}

Raises:
    ValueError: A value is out of range, or the update cannot keep its state as `state_dtype`.

Examples:
    >>> import polyopt_mindspore
    >>> from mindspore import nn, ops
    >>> params = nn.Dense(4, 2).trainable_params()
    >>> optimizer = polyopt_mindspore.{name}(paramsREQUIRED)
    >>> optimizer(tuple(ops.ones_like(param) for param in params))
    True
"""


class _DropIn(BaseOptimizer):
    def _build(self, name: str, arguments: dict[str, Any]) -> None:
        """Run the native class's constructor with the `locals()` of ours."""
        named = {key: value for key, value in arguments.items() if key not in ("self", "kwargs")}
        getattr(nn, name).__init__(self, **named, **arguments.get("kwargs", {}))


def _drop_in(cls: D) -> D:
    dialect = NN[cls.__name__]

    def construct(self: _DropIn, keywords: DropInKeywords, run_native: Callable[[], None]) -> None:
        stepper = keywords.stepper(backend_for("auto"), float32_scalars=True)
        run_native()
        groups = NativeGroups(self, dialect, vars(self).get("_declared", ()))
        if stepper.has_own_precision:
            _remove_native_state(groups, dialect)
            stepper.set_precision([({}, groups.states)], attrgetter("requires_grad"))
            self._attach(new_binding(stepper, groups, dialect))
        else:
            self._attach(Binding(stepper, groups, dialect, parameters_by_key(self)))

    parameters = inspect.signature(cls.__init__).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty][2:]
    example = "".join(f", {name}=0.5" for name in required if name != "kwargs")
    return drop_in_class(construct, _DOC.replace("REQUIRED", example))(cls)


def _remove_native_state(groups: NativeGroups, dialect: Dialect) -> None:
    """Make room for state of other types. The native class's has not been given memory yet."""
    keys: set[str] = set()
    for state, rule in rules_by_state(groups.current()).items():
        keys |= {
            *fields_by_key(state.name, layout_of(rule, dialect, trainable_spec(BACKEND, state)))
        }
    keys -= {STEP.key, *groups.option_keys}
    parameters = parameters_by_key(groups.optimizer)
    private.remove_parameters(groups.optimizer, (parameters[key] for key in keys))


@_drop_in
class SGD(_DropIn, nn.SGD):  # type: ignore[misc]
    """`mindspore.nn.SGD` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        self._build("SGD", locals())


@_drop_in
class Momentum(_DropIn, nn.Momentum):  # type: ignore[misc]
    """`mindspore.nn.Momentum` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate,
        momentum: float,
        weight_decay: Decay = 0.0,
        loss_scale: float = 1.0,
        use_nesterov: bool = False,
    ) -> None:
        self._build("Momentum", locals())


@_drop_in
class Adagrad(_DropIn, nn.Adagrad):  # type: ignore[misc]
    """`mindspore.nn.Adagrad` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        accum: float = 0.1,
        learning_rate: LearningRate = 0.001,
        update_slots: bool = True,
        loss_scale: float = 1.0,
        weight_decay: Decay = 0.0,
    ) -> None:
        if update_slots is False:
            raise ValueError(
                "update_slots=False cannot be honoured, and MindSpore's own kernel ignores it. "
                "Leave it True; with a fixed accumulator, Adagrad is SGD."
            )
        self._build("Adagrad", locals())


@_drop_in
class Adadelta(_DropIn, nn.Adadelta):  # type: ignore[misc]
    """`mindspore.nn.Adadelta` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 1.0,
        rho: float = 0.9,
        epsilon: float = 1e-6,
        loss_scale: float = 1.0,
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("Adadelta", locals())


@_drop_in
class Adam(_DropIn, nn.Adam):  # type: ignore[misc]
    """`mindspore.nn.Adam` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: Decay = 0.0,
        loss_scale: float = 1.0,
        use_amsgrad: bool = False,
        **kwargs: bool,
    ) -> None:
        self._build("Adam", locals())


@_drop_in
class LazyAdam(_DropIn, nn.LazyAdam):  # type: ignore[misc]
    """`mindspore.nn.LazyAdam` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        self._build("LazyAdam", locals())


@_drop_in
class AdamWeightDecay(_DropIn, nn.AdamWeightDecay):  # type: ignore[misc]
    """`mindspore.nn.AdamWeightDecay` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("AdamWeightDecay", locals())


@_drop_in
class AdaMax(_DropIn, nn.AdaMax):  # type: ignore[misc]
    """`mindspore.nn.AdaMax` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: Decay = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        self._build("AdaMax", locals())


@_drop_in
class RMSProp(_DropIn, nn.RMSProp):  # type: ignore[misc]
    """`mindspore.nn.RMSProp` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.1,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        loss_scale: float = 1.0,
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("RMSProp", locals())


@_drop_in
class Lamb(_DropIn, nn.Lamb):  # type: ignore[misc]
    """`mindspore.nn.Lamb` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-6,
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("Lamb", locals())


@_drop_in
class AdaFactor(_DropIn, nn.AdaFactor):  # type: ignore[misc]
    """`mindspore.nn.AdaFactor` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate | None = None,
        eps: Sequence[float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = 0.8,
        beta1: float | None = 0.9,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        self._build("AdaFactor", locals())
        if relative_step and self.is_group_lr:
            raise ValueError(
                "A group has an 'lr', but relative_step=True computes the learning rate from the "
                "step. Remove it, or pass relative_step=False and a learning_rate."
            )


@_drop_in
class FTRL(_DropIn, nn.FTRL):  # type: ignore[misc]
    """`mindspore.nn.FTRL` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        initial_accum: float = 0.1,
        learning_rate: float = 0.001,
        lr_power: float = -0.5,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("FTRL", locals())


@_drop_in
class ASGD(_DropIn, nn.ASGD):  # type: ignore[misc]
    """`mindspore.nn.ASGD` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.1,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("ASGD", locals())


@_drop_in
class Rprop(_DropIn, nn.Rprop):  # type: ignore[misc]
    """`mindspore.nn.Rprop` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate = 0.1,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("Rprop", locals())


@_drop_in
class ProximalAdagrad(_DropIn, nn.ProximalAdagrad):  # type: ignore[misc]
    """`mindspore.nn.ProximalAdagrad` on polyopt's engines, with its arguments and checkpoint."""

    def __init__(
        self,
        params: Params,
        accum: float = 0.1,
        learning_rate: LearningRate = 0.001,
        l1: float = 0.0,
        l2: float = 0.0,
        use_locking: bool = False,
        loss_scale: float = 1.0,
        weight_decay: Decay = 0.0,
    ) -> None:
        self._build("ProximalAdagrad", locals())
