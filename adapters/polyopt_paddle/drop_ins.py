"""Classes that replace those of `paddle.optimizer`.

Each derives from its namesake, whose signature, defaults and checks it keeps.
"""

from typing import Any, TypeVar

import paddle

from polyopt.adapter.drop_in import finished_by
from polyopt.dialects.dialect import Dialect
from polyopt.dialects.paddle import DIALECTS
from polyopt.optimizer import Stepper
from polyopt_paddle.backend import BACKEND
from polyopt_paddle.base import Fused
from polyopt_paddle.groups import NativeGroups

D = TypeVar("D", bound=type[Fused])


def native_stepper(optimizer: Any, dialect: Dialect) -> Stepper:
    """Return a stepper that keeps state in the types that the native class does."""
    stepper = Stepper(BACKEND)
    widens = dialect.name in ("Adam", "AdamW", "Lamb")
    stepper.state_follows_param = not widens or getattr(
        optimizer, "_use_lowprecision_moment", False
    )
    stepper.float32_scalars = optimizer._dtype != paddle.float64
    stepper.master_weights = bool(optimizer._multi_precision)
    return stepper


def _drop_in(cls: D) -> D:
    dialect = DIALECTS[cls.__name__]

    def finish(self: Fused) -> None:
        if not paddle.in_dynamic_mode():
            self._refuse_graphs()
        self._attach(native_stepper(self, dialect), NativeGroups(self, dialect))

    return finished_by(finish)(cls)


@_drop_in
class SGD(Fused, paddle.optimizer.SGD):
    """`paddle.optimizer.SGD` on polyopt's engines."""


@_drop_in
class Momentum(Fused, paddle.optimizer.Momentum):
    """`paddle.optimizer.Momentum` on polyopt's engines."""


@_drop_in
class Adagrad(Fused, paddle.optimizer.Adagrad):
    """`paddle.optimizer.Adagrad` on polyopt's engines."""


@_drop_in
class Adadelta(Fused, paddle.optimizer.Adadelta):
    """`paddle.optimizer.Adadelta` on polyopt's engines."""


@_drop_in
class Adam(Fused, paddle.optimizer.Adam):
    """`paddle.optimizer.Adam` on polyopt's engines."""


@_drop_in
class AdamW(Fused, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW` on polyopt's engines."""


@_drop_in
class Adamax(Fused, paddle.optimizer.Adamax):
    """`paddle.optimizer.Adamax` on polyopt's engines."""


@_drop_in
class RMSProp(Fused, paddle.optimizer.RMSProp):
    """`paddle.optimizer.RMSProp` on polyopt's engines."""


@_drop_in
class Lamb(Fused, paddle.optimizer.Lamb):
    """`paddle.optimizer.Lamb` on polyopt's engines."""


@_drop_in
class NAdam(Fused, paddle.optimizer.NAdam):
    """`paddle.optimizer.NAdam` on polyopt's engines."""


@_drop_in
class RAdam(Fused, paddle.optimizer.RAdam):
    """`paddle.optimizer.RAdam` on polyopt's engines."""


@_drop_in
class ASGD(Fused, paddle.optimizer.ASGD):
    """`paddle.optimizer.ASGD` on polyopt's engines."""


@_drop_in
class Rprop(Fused, paddle.optimizer.Rprop):
    """`paddle.optimizer.Rprop` on polyopt's engines."""
