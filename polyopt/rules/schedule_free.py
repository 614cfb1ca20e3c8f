"""Schedule-free AdamW and SGD."""

from dataclasses import dataclass
from typing import Annotated, Any

from polyopt import scalar
from polyopt.options import Beta, Count, NonNegative, Range
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient, moving_average

# x is not stored, and at beta1 = 0 it could not be recovered from y and z.
_Blend = Annotated[float, Range(0, 1, "(]")]


def _rate(rule: Any, step: int) -> Any:
    return rule.lr * scalar.minimum(step / rule.warmup_steps, 1.0) if rule.warmup_steps else rule.lr


def _averaged(
    rule: Any, param: Array, move: Array, state: State, step: int, blend: float
) -> tuple[Array, State]:
    """Return y, and z with the average's weights, after z has gone back by `move`."""
    step_size = _rate(rule, step)
    largest = scalar.maximum(state["largest_rate"], step_size)
    weight = scalar.where(step_size > 0, step**rule.r * largest**rule.weight_lr_power, 0.0)
    total = state["weight_sum"] + weight
    share = weight / scalar.where(total > 0, total, 1.0)
    # Weights may have been loaded between `init` and the first step.
    base = moving_average(state["base_iterate"], param, scalar.where(step == 1, 0.0, 1.0))
    param = param + share * (base - param) - (1 - blend * (1 - share)) * move
    return param, {"base_iterate": base - move, "largest_rate": largest, "weight_sum": total}


@dataclass(frozen=True, kw_only=True)
class ScheduleFreeAdamW(Rule):
    """AdamW in which averaging the iterates takes the place of a decaying learning rate.

    Choose it when you do not know how long you will train. Use a warm-up and no other schedule. The
    authors advise 1 to 10 times AdamW's learning rate. Call `optimizer.eval()` before you evaluate
    or publish the weights, and `optimizer.train()` before the next step.

        step_size = lr * min(1, t / warmup_steps)
        v = beta2 * v + (1 - beta2) * g^2
        z = z - step_size * (g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * y)
        w = t^r * (largest step_size so far)^weight_lr_power,   c = w / (sum of every w so far)
        x = (1 - c) * x + c * z
        y = beta1 * x + (1 - beta1) * z

    All three start at the weights that the first step finds. The parameter holds y in training, and
    x after `eval()`. Batch normalization's running statistics must be recomputed at x.

    The paper weights by the present learning rate. The largest so far comes from the authors'
    package, and is the same unless the learning rate falls. At a learning rate of zero the paper
    holds: w = 0 and nothing moves.

    The bias correction is that of the package's version 1.4. The paper puts sqrt(1 - beta2^t) in
    the learning rate instead, so there it also lowers the early steps' decay and w.

    Defazio et al., "The Road Less Scheduled", arXiv:2405.15682.

    Args:
        lr: The learning rate.
        betas: The first is the share of the average x in the training weights, and acts like
            momentum. The second is the decay rate of the second moment v.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Decoupled weight decay, computed at the training weights.
        warmup_steps: Over this many steps the learning rate rises linearly. 0 means no warm-up.
        r: A higher power weights the average towards later steps.
        weight_lr_power: A higher power weights the average towards higher learning rates.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> rule = polyopt.ScheduleFreeAdamW(lr=0.1)
        >>> optimizer = polyopt.Optimizer([weights := np.ones(1)], rule)
        >>> for _ in range(2):
        ...     optimizer.step([np.ones(1)])
        >>> optimizer.eval()
        >>> weights.round(3).tolist()  # the mean of 0.9 and 0.8
        [0.85]
    """

    lr: NonNegative = 2.5e-3
    betas: tuple[_Blend, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    warmup_steps: Count = 0
    r: NonNegative = 0.0
    weight_lr_power: NonNegative = 2.0

    def init(self, xp: Namespace, param: Array) -> State:
        return {
            "base_iterate": param,
            "second_moment": xp.zeros_like(param),
            "largest_rate": 0.0,
            "weight_sum": 0.0,
        }

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        (beta1, beta2), step_size = self.betas, _rate(self, step)
        second = moving_average(state["second_moment"], grad * grad, beta2)
        root_correction = scalar.sqrt(1 - beta2**step)
        move = (step_size * root_correction) * (
            grad / (xp.sqrt(second) + self.eps * root_correction)
        )
        if self.weight_decay:
            move = move + (step_size * self.weight_decay) * param
        param, state = _averaged(self, param, move, state, step, beta1)
        return param, state | {"second_moment": second}

    def to_eval(self, xp: Namespace, param: Array, state: State) -> Array:
        return param + (1 - 1 / self.betas[0]) * (state["base_iterate"] - param)

    def to_train(self, xp: Namespace, param: Array, state: State) -> Array:
        return param + (1 - self.betas[0]) * (state["base_iterate"] - param)


@dataclass(frozen=True, kw_only=True)
class ScheduleFreeSGD(Rule):
    """SGD in which averaging the iterates takes the place of a decaying learning rate.

    Choose it where you would use `SGD` and do not know how long you will train. The authors advise
    10 to 50 times SGD's learning rate. Call `optimizer.eval()` before you evaluate or publish the
    weights, and `optimizer.train()` before the next step.

        z = z - step_size * (g + weight_decay * y),  and the rest as in `ScheduleFreeAdamW`

    Defazio et al., "The Road Less Scheduled", arXiv:2405.15682. The defaults are those of the
    authors' package.

    Args:
        lr: The learning rate.
        momentum: The share of the average in the training weights. It stands for beta1.
        weight_decay: The L2 penalty, computed at the training weights.
        warmup_steps: Over this many steps the learning rate rises linearly. 0 means no warm-up.
        r: A higher power weights the average towards later steps.
        weight_lr_power: A higher power weights the average towards higher learning rates.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> optimizer = polyopt.Optimizer([weights := np.ones(1)], polyopt.ScheduleFreeSGD(lr=0.1))
        >>> for _ in range(2):
        ...     optimizer.step([np.ones(1)])
        >>> optimizer.eval()
        >>> weights.round(3).tolist()  # the mean of 0.9 and 0.8
        [0.85]
    """

    lr: NonNegative = 1.0
    momentum: _Blend = 0.9
    weight_decay: NonNegative = 0.0
    warmup_steps: Count = 0
    r: NonNegative = 0.0
    weight_lr_power: NonNegative = 2.0

    def init(self, xp: Namespace, param: Array) -> State:
        return {"base_iterate": param, "largest_rate": 0.0, "weight_sum": 0.0}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        move = _rate(self, step) * descent_gradient(param, grad, False, self.weight_decay)
        return _averaged(self, param, move, state, step, self.momentum)

    def to_eval(self, xp: Namespace, param: Array, state: State) -> Array:
        return param + (1 - 1 / self.momentum) * (state["base_iterate"] - param)

    def to_train(self, xp: Namespace, param: Array, state: State) -> Array:
        return param + (1 - self.momentum) * (state["base_iterate"] - param)
