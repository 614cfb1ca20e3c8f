"""Classes that replace the optimizers of `mindspore.nn`.

Each derives from its namesake, whose constructor checks the arguments and makes the parameters.
The signatures are written out because MindSpore's decorators hide them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from mindspore import Parameter, Tensor, nn
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from polyopt.adapter import Stepper
from polyopt.frameworks.mindspore.optimizers import NN
from polyopt_mindspore.backend import backend_for
from polyopt_mindspore.base import BaseOptimizer
from polyopt_mindspore.groups import NativeGroups
from polyopt_mindspore.state import Binding, parameters_by_key

Params: TypeAlias = Iterable[Parameter] | Iterable[Mapping[str, Any]]
LearningRate: TypeAlias = float | Tensor | Iterable[float] | LearningRateSchedule
Decay: TypeAlias = float | nn.Cell


class _DropIn(BaseOptimizer):
    def _build(self, name: str, arguments: dict[str, Any]) -> None:
        """Construct the native class from a constructor's `locals()`, and take over its step."""
        named = {key: value for key, value in arguments.items() if key not in ("self", "kwargs")}
        getattr(nn, name).__init__(self, **named, **arguments.get("kwargs", {}))
        groups = NativeGroups(self, NN[name], vars(self).get("_declared", ()))
        stepper = Stepper(backend_for("auto"), float32_scalars=True)
        self._attach(Binding(stepper, groups, NN[name], parameters_by_key(self)))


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
