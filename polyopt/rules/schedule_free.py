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

        step_size = lr * min(1, t / warmup_steps)
        v = beta2 * v + (1 - beta2) * g^2
        z = z - step_size * (g / (sqrt(v / (1 - beta2^t)) + eps) + weight_decay * y)
        w = t^r * (largest step_size so far)^weight_lr_power,   c = w / (sum of every w so far)
        x = (1 - c) * x + c * z
        y = beta1 * x + (1 - beta1) * z

    All three start at the weights that the first step finds. The parameter holds y in training.
    Call the optimizer's `eval()` for x, the weights to evaluate and publish, and `train()` to
    go back. Batch normalization's running statistics must be recomputed at x.

    `r` and `weight_lr_power` weight the average towards later steps and higher learning rates. The
    paper advises a warm-up, which is off by default.

    The paper weights by the present learning rate. The largest so far comes from the authors'
    package, and is the same unless the learning rate falls. At a learning rate of zero the paper
    holds: w = 0 and nothing moves.

    The bias correction is that of the package's version 1.4. The paper puts sqrt(1 - beta2^t) in
    the learning rate instead, so there it also lowers the early steps' decay and w.

    Defazio et al., "The Road Less Scheduled", arXiv:2405.15682.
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
    """`ScheduleFreeAdamW` with a plain gradient step: z = z - step_size * (g + weight_decay * y).

    `momentum` stands for beta1. Call the optimizer's `eval()` for the weights to evaluate, and
    `train()` to go back. The defaults are those of the authors' package.

    Defazio et al., "The Road Less Scheduled", arXiv:2405.15682.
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
