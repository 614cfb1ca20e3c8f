"""Classes that replace the optimizers of `mindspore.nn`.

Each derives from its namesake, whose signature, defaults, checks and parameters it keeps.
"""

from typing import Any, TypeVar

from mindspore import nn

from polyopt.adapter.drop_in import finished_by
from polyopt.dialects.mindspore import NN
from polyopt.optimizer import Stepper
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.base import Fused, parameters_by_key
from polyopt_mindspore.binding import Binding
from polyopt_mindspore.groups import NativeGroups

D = TypeVar("D", bound=type[Fused])


def _drop_in(cls: D) -> D:
    dialect = NN[cls.__name__]

    def finish(self: Any) -> None:
        groups = NativeGroups(self, dialect, vars(self).get("_declared", ()))
        if not groups.given.get("update_slots", True):
            raise ValueError(
                "update_slots=False cannot be honoured, and MindSpore's own kernel ignores it. "
                "Leave it True; with a fixed accumulator, Adagrad is SGD."
            )
        stepper = Stepper(BACKEND)
        stepper.float32_scalars = True
        self._attach(groups, Binding(stepper, groups, dialect, parameters_by_key(self)))

    return finished_by(finish)(cls)


@_drop_in
class SGD(Fused, nn.SGD):  # type: ignore[misc]
    """`mindspore.nn.SGD` on polyopt's engines."""


@_drop_in
class Momentum(Fused, nn.Momentum):  # type: ignore[misc]
    """`mindspore.nn.Momentum` on polyopt's engines."""


@_drop_in
class Adagrad(Fused, nn.Adagrad):  # type: ignore[misc]
    """`mindspore.nn.Adagrad` on polyopt's engines."""


@_drop_in
class Adadelta(Fused, nn.Adadelta):  # type: ignore[misc]
    """`mindspore.nn.Adadelta` on polyopt's engines."""


@_drop_in
class Adam(Fused, nn.Adam):  # type: ignore[misc]
    """`mindspore.nn.Adam` on polyopt's engines."""


@_drop_in
class LazyAdam(Fused, nn.LazyAdam):  # type: ignore[misc]
    """`mindspore.nn.LazyAdam` on polyopt's engines."""


@_drop_in
class AdamWeightDecay(Fused, nn.AdamWeightDecay):  # type: ignore[misc]
    """`mindspore.nn.AdamWeightDecay` on polyopt's engines."""


@_drop_in
class AdaMax(Fused, nn.AdaMax):  # type: ignore[misc]
    """`mindspore.nn.AdaMax` on polyopt's engines."""


@_drop_in
class RMSProp(Fused, nn.RMSProp):  # type: ignore[misc]
    """`mindspore.nn.RMSProp` on polyopt's engines."""


@_drop_in
class Lamb(Fused, nn.Lamb):  # type: ignore[misc]
    """`mindspore.nn.Lamb` on polyopt's engines."""


@_drop_in
class AdaFactor(Fused, nn.AdaFactor):  # type: ignore[misc]
    """`mindspore.nn.AdaFactor` on polyopt's engines."""


@_drop_in
class FTRL(Fused, nn.FTRL):  # type: ignore[misc]
    """`mindspore.nn.FTRL` on polyopt's engines."""


@_drop_in
class ASGD(Fused, nn.ASGD):  # type: ignore[misc]
    """`mindspore.nn.ASGD` on polyopt's engines."""


@_drop_in
class Rprop(Fused, nn.Rprop):  # type: ignore[misc]
    """`mindspore.nn.Rprop` on polyopt's engines."""


@_drop_in
class ProximalAdagrad(Fused, nn.ProximalAdagrad):  # type: ignore[misc]
    """`mindspore.nn.ProximalAdagrad` on polyopt's engines."""
