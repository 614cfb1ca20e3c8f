"""Classes that replace those of `paddle.optimizer`.

Each derives from its namesake, whose signature, defaults and checks it keeps. In a static graph it
leaves the work to that class, whose operators and variables Paddle's passes and savers know.
"""

from typing import TypeVar

import paddle

from polyopt.frameworks.paddle.classes import DIALECTS
from polyopt.live.drop_in import finished_by
from polyopt_paddle import private
from polyopt_paddle.base import Fused
from polyopt_paddle.native_groups import NativeGroups, native_stepper
from polyopt_paddle.operator_choice import OperatorChoice

D = TypeVar("D", bound=type[Fused])


def _drop_in(cls: D) -> D:
    dialect = DIALECTS[cls.__name__]

    def finish(self: Fused) -> None:
        stepper, merged = native_stepper(self, dialect), private.use_multi_tensor.get(self)
        stepper.dispatcher.operator = OperatorChoice(dialect, bool(merged))
        self._attach(stepper, NativeGroups(self, dialect))
        if not self._static:
            self._batches()  # A bad option raises here, and not at the first step.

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
