"""Adam and AdamW."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, Fraction, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, caution, decay, moving_average


@dataclass(frozen=True, kw_only=True)
class Adam(Rule):
    """Adam.

        g = grad + weight_decay * p       (decoupled: g = grad, p = p * (1 - lr * weight_decay))
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * (m / c1) / (sqrt(v / c2) + eps),   c1 = 1 - beta1^t,  c2 = 1 - beta2^t

    - `amsgrad`: the running maximum of v takes its place in the last line.
    - `bias_correction=False`: c1 = c2 = 1.
    - `eps_before_correction`: the divisor is (sqrt(v) + eps) / sqrt(c2).
    - `nesterov`: beta1 * m + (1 - beta1) * g takes the place of m in the last line. This is not
      `NAdam`, which schedules beta1.
    - `post_decay`: the result is multiplied by 1 - post_decay, whatever the learning rate.
    - `cautious`: in the last line, m is zero where it lacks the sign of g. The rest is divided by
      its share of the tensor, or by 0.001 if that is more. This is the authors' code and timm's;
      the paper divides by (count + 1) / size.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980.
    Reddi et al., "On the Convergence of Adam and Beyond", arXiv:1904.09237.
    Liang et al., "Cautious Optimizers: Improving Training with One Line of Code", arXiv:2411.16085.
    """

    lr: NonNegative = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    amsgrad: bool = False
    maximize: bool = False
    decoupled_weight_decay: bool = False
    bias_correction: bool = True
    eps_before_correction: bool = False
    nesterov: bool = False
    post_decay: Fraction = 0.0
    cautious: bool = False

    def init(self, xp: Namespace, param: Array) -> State:
        names = ["first_moment", "second_moment"] + ["max_second_moment"] * self.amsgrad
        return {name: xp.zeros_like(param) for name in names}

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        beta1, beta2 = self.betas
        param, grad = decay(self, param, grad)
        new_state = adam_moments(state, grad, self.betas)
        first, second = new_state.values()
        if self.amsgrad:
            second = new_state["max_second_moment"] = xp.maximum(state["max_second_moment"], second)
        if self.nesterov:
            first = moving_average(first, grad, beta1)
        if self.cautious:
            first = caution(xp, first, grad)

        # The corrections fold into two scalars, which leaves one division an element.
        step_size, eps = self.lr, self.eps
        if self.bias_correction:
            root_correction = scalar.sqrt(1 - beta2**step)
            step_size = step_size * root_correction / (1 - beta1**step)
            eps = eps if self.eps_before_correction else eps * root_correction
        param = param - step_size * (first / (xp.sqrt(second) + eps))
        return (param * (1 - self.post_decay) if self.post_decay else param), new_state

    def _inert_options(self) -> Iterator[str]:
        if not self.weight_decay:
            yield "decoupled_weight_decay"
        if not (self.bias_correction and self.eps):
            yield "eps_before_correction"


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`Adam` with decoupled weight decay: p = p * (1 - lr * weight_decay) comes first.

    The paper multiplies its decay by the schedule's factor alone, not by the learning rate: its
    lambda is `weight_decay` times the base learning rate. The default of 0.01 is torch's.

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", arXiv:1711.05101.
    """

    weight_decay: NonNegative = 1e-2
    decoupled_weight_decay: bool = True
