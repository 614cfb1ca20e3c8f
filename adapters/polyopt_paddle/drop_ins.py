"""Classes that replace those of `paddle.optimizer`.

Each derives from its namesake, whose signature, defaults and checks it keeps. In a static graph it
leaves the work to that class, whose operators and variables Paddle's passes and savers know.
"""

from typing import TypeVar

import paddle

from polyopt.adapter import finished_by
from polyopt.frameworks.paddle.optimizers import DIALECTS
from polyopt_paddle import private
from polyopt_paddle.auto_parallel import DropIn
from polyopt_paddle.native_groups import NativeGroups, native_stepper
from polyopt_paddle.operator_choice import OperatorChoice

D = TypeVar("D", bound=type[DropIn])


def _drop_in(cls: D) -> D:
    dialect = DIALECTS[cls.__name__]

    def finish(self: DropIn) -> None:
        stepper, merged = native_stepper(self, dialect), private.use_multi_tensor.get(self)
        stepper.engine_choice.operator = OperatorChoice(dialect, bool(merged))
        self._attach(stepper, NativeGroups(self, dialect, is_drop_in=True))
        if not self._static:
            self._batches()  # A bad option raises here, and not at the first step.
            if any(slot.param.is_dist() for slot in self._groups.by_name.values()):
                self._hand_over()

    return finished_by(finish)(cls)


@_drop_in
class SGD(DropIn, paddle.optimizer.SGD):
    """`paddle.optimizer.SGD` on polyopt's engines."""


@_drop_in
class Momentum(DropIn, paddle.optimizer.Momentum):
    """`paddle.optimizer.Momentum` on polyopt's engines."""


@_drop_in
class Adagrad(DropIn, paddle.optimizer.Adagrad):
    """`paddle.optimizer.Adagrad` on polyopt's engines."""


@_drop_in
class Adadelta(DropIn, paddle.optimizer.Adadelta):
    """`paddle.optimizer.Adadelta` on polyopt's engines."""


@_drop_in
class Adam(DropIn, paddle.optimizer.Adam):
    """`paddle.optimizer.Adam` on polyopt's engines."""


@_drop_in
class AdamW(DropIn, paddle.optimizer.AdamW):
    """`paddle.optimizer.AdamW` on polyopt's engines."""


@_drop_in
class Adamax(DropIn, paddle.optimizer.Adamax):
    """`paddle.optimizer.Adamax` on polyopt's engines."""


@_drop_in
class RMSProp(DropIn, paddle.optimizer.RMSProp):
    """`paddle.optimizer.RMSProp` on polyopt's engines."""


@_drop_in
class Lamb(DropIn, paddle.optimizer.Lamb):
    """`paddle.optimizer.Lamb` on polyopt's engines."""


@_drop_in
class NAdam(DropIn, paddle.optimizer.NAdam):
    """`paddle.optimizer.NAdam` on polyopt's engines."""


@_drop_in
class RAdam(DropIn, paddle.optimizer.RAdam):
    """`paddle.optimizer.RAdam` on polyopt's engines."""


@_drop_in
class ASGD(DropIn, paddle.optimizer.ASGD):
    """`paddle.optimizer.ASGD` on polyopt's engines."""


@_drop_in
class Rprop(DropIn, paddle.optimizer.Rprop):
    """`paddle.optimizer.Rprop` on polyopt's engines."""
