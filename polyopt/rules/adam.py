"""Adam and AdamW."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, Fraction, NonNegative
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import adam_moments, caution, decay, moving_average


@dataclass(frozen=True, kw_only=True)
class Adam(Rule):
    """Adam: momentum, with each element's step divided by the size of its recent gradients.

    Choose it as a default that needs little tuning, and start from the paper's `lr=1e-3`. If you
    want weight decay, prefer `AdamW`. It keeps two arrays for each parameter.

        g = grad + weight_decay * p       (decoupled: g = grad, p = p * (1 - lr * weight_decay))
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * (m / c1) / (sqrt(v / c2) + eps),   c1 = 1 - beta1^t,  c2 = 1 - beta2^t

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv:1412.6980.
    Reddi et al., "On the Convergence of Adam and Beyond", arXiv:1904.09237.
    Liang et al., "Cautious Optimizers: Improving Training with One Line of Code", arXiv:2411.16085.

    Args:
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: The strength of the weight decay.
        amsgrad: Whether to divide by the running maximum of v, in place of v.
        maximize: Whether to maximize the objective.
        decoupled_weight_decay: Whether the decay shrinks the weights, as in `AdamW`. If not, it is
            added to the gradient.
        bias_correction: Whether to correct m and v for starting at zero. If not, c1 = c2 = 1.
        eps_before_correction: Whether the denominator is (sqrt(v) + eps) / sqrt(c2).
        nesterov: Whether the step uses beta1 * m + (1 - beta1) * g in place of m. This is not
            `NAdam`, which schedules beta1.
        post_decay: Each step ends by multiplying the weights by 1 - post_decay, whatever the
            learning rate.
        cautious: Whether the step leaves out the elements where m lacks the sign of g. The rest is
            divided by its share of the tensor, or by 0.001 if that is more. This is the authors'
            code and timm's; the paper divides by (count + 1) / size.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.Adam(lr=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.9, 1.1]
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
    """Adam with decoupled weight decay.

    Choose it first, above all for transformers: it is the baseline for every other rule. Common
    starting points are `lr=1e-3` for a small model, `lr=3e-4, betas=(0.9, 0.95), weight_decay=0.1`
    to pretrain a language model, and `lr=2e-5` to fine-tune one.

        p = p * (1 - lr * weight_decay),  and then the step of `Adam`

    The paper multiplies its decay by the schedule's factor alone, not by the learning rate: its
    lambda is `weight_decay` times the base learning rate. The default of 0.01 is torch's.

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization", arXiv:1711.05101.

    Args:
        lr: The learning rate.
        betas: The decay rates of the moving averages of the gradient and of its square.
        eps: Added to the denominator, to keep it above zero.
        weight_decay: Decoupled weight decay: the weights shrink by lr * weight_decay a step.
        amsgrad: Whether to divide by the running maximum of the second moment.
        maximize: Whether to maximize the objective.
        decoupled_weight_decay: With False, the decay is added to the gradient, as in `Adam`.
        bias_correction: Whether to correct the moments for starting at zero.
        eps_before_correction: Whether `eps` is added before the bias correction.
        nesterov: Whether to use Nesterov momentum.
        post_decay: Each step ends by multiplying the weights by 1 - post_decay.
        cautious: Whether to leave out the part of a step that opposes the gradient, as in `Adam`.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range.

    Examples:
        >>> import numpy as np, polyopt
        >>> weights, grad = np.ones(2), np.array([3.0, -0.5])
        >>> polyopt.Optimizer([weights], polyopt.AdamW(lr=0.1, weight_decay=0.1)).step([grad])
        >>> weights.round(3).tolist()
        [0.89, 1.09]
    """

    weight_decay: NonNegative = 1e-2
    decoupled_weight_decay: bool = True
