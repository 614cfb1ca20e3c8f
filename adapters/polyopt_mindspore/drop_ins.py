"""Classes that replace the optimizers of `mindspore.nn`.

Each derives from its namesake, whose signature, defaults, checks and parameters it keeps.
"""

from typing import Any, TypeVar

from mindspore import nn

from polyopt.adapter.drop_in import finished_by
from polyopt.dialects.mindspore import NN
from polyopt.optimizer import Stepper
from polyopt_mindspore.backend import BACKEND
from polyopt_mindspore.base import Base, parameters_by_key
from polyopt_mindspore.binding import Binding
from polyopt_mindspore.native_groups import NativeGroups

D = TypeVar("D", bound=type[Base])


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
        self._attach(Binding(stepper, groups, dialect, parameters_by_key(self)))

    return finished_by(finish)(cls)


@_drop_in
class SGD(Base, nn.SGD):  # type: ignore[misc]
    """`mindspore.nn.SGD` on polyopt's engines."""


@_drop_in
class Momentum(Base, nn.Momentum):  # type: ignore[misc]
    """`mindspore.nn.Momentum` on polyopt's engines."""


@_drop_in
class Adagrad(Base, nn.Adagrad):  # type: ignore[misc]
    """`mindspore.nn.Adagrad` on polyopt's engines."""


@_drop_in
class Adadelta(Base, nn.Adadelta):  # type: ignore[misc]
    """`mindspore.nn.Adadelta` on polyopt's engines."""


@_drop_in
class Adam(Base, nn.Adam):  # type: ignore[misc]
    """`mindspore.nn.Adam` on polyopt's engines."""


@_drop_in
class LazyAdam(Base, nn.LazyAdam):  # type: ignore[misc]
    """`mindspore.nn.LazyAdam` on polyopt's engines."""


@_drop_in
class AdamWeightDecay(Base, nn.AdamWeightDecay):  # type: ignore[misc]
    """`mindspore.nn.AdamWeightDecay` on polyopt's engines."""


@_drop_in
class AdaMax(Base, nn.AdaMax):  # type: ignore[misc]
    """`mindspore.nn.AdaMax` on polyopt's engines."""


@_drop_in
class RMSProp(Base, nn.RMSProp):  # type: ignore[misc]
    """`mindspore.nn.RMSProp` on polyopt's engines."""


@_drop_in
class Lamb(Base, nn.Lamb):  # type: ignore[misc]
    """`mindspore.nn.Lamb` on polyopt's engines."""


@_drop_in
class AdaFactor(Base, nn.AdaFactor):  # type: ignore[misc]
    """`mindspore.nn.AdaFactor` on polyopt's engines."""


@_drop_in
class FTRL(Base, nn.FTRL):  # type: ignore[misc]
    """`mindspore.nn.FTRL` on polyopt's engines."""


@_drop_in
class ASGD(Base, nn.ASGD):  # type: ignore[misc]
    """`mindspore.nn.ASGD` on polyopt's engines."""


@_drop_in
class Rprop(Base, nn.Rprop):  # type: ignore[misc]
    """`mindspore.nn.Rprop` on polyopt's engines."""


@_drop_in
class ProximalAdagrad(Base, nn.ProximalAdagrad):  # type: ignore[misc]
    """`mindspore.nn.ProximalAdagrad` on polyopt's engines."""
