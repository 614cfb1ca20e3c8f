"""Adafactor."""

from collections.abc import Iterator
from dataclasses import dataclass

from polyopt import scalar
from polyopt.options import Beta, NonNegative, NonPositive, Positive
from polyopt.rule import Array, Namespace, Rule, State
from polyopt.rules._shared import descent_gradient, moving_average

_WARMUP_STEPS = 10_000


@dataclass(frozen=True, kw_only=True)
class Adafactor(Rule):
    """Adam-like steps from factored second moments, which take almost no memory.

    Choose it where even Adam's int8 state does not fit: for a matrix it keeps one row and one
    column. It can be less stable than `AdamW`. The default `lr=1e-2` is the paper's, and is
    relative to the size of the weights. For an absolute learning rate such as 1e-3, turn off
    `scale_parameter` and `relative_step`.

        g = grad / global_norm                                     (0 counts as 1)
        R, C = moving row and column means of g^2, with beta2 = 1 - t^beta2_decay
        V = R * C / mean(R),  or for a vector the moving average of g^2
        u = g / sqrt(V),   u = u / max(1, rms(u) / d)
        rho = min(lr, 1 / sqrt(t)) with `relative_step`, else lr
        alpha = rho * max(eps[1], rms(p)) with `scale_parameter`, else rho
        p = p * (1 - lr * weight_decay) - alpha * u

    The last two axes are factored, and any others are batch axes. The defaults are torch's. The
    paper adds 1e-30 to g^2 and has no weight decay: for that, set `eps=(1e-30, 1e-3)` and
    `eps_added_to_squares`.

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost",
    arXiv:1804.04235.

    Args:
        lr: The learning rate or, with `relative_step`, its upper limit.
        beta2_decay: The exponent with which the second moment's decay rate rises towards 1.
        eps: The first is a floor on mean(R) and on sqrt(V), where None means the dtype's epsilon.
            The second is a floor on rms(p), which lets a parameter that starts at zero move.
        d: Clips the root mean square of the update u.
        weight_decay: Decoupled weight decay: the weights shrink by lr * weight_decay a step.
        maximize: Whether to maximize the objective.
        beta1: Turns on momentum, which costs one array for each parameter: a moving average of
            alpha * u takes its place, without bias correction.
        scale_parameter: Whether the step is in proportion to the parameter's root mean square.
        relative_step: Whether the learning rate is held below 1 / sqrt(t).
        warmup_init: Whether lr * t / 10000 takes the place of lr in the relative step.
        eps_added_to_squares: Whether the first `eps` is added to g^2, and is no floor.
        scale_weight_decay: Whether alpha takes the place of lr in the decay.
        global_norm: Divides the gradient. Supply it before each step with `optimizer.set`.
        keep_rms: Whether to store rms(p) as the state "param_rms", which nothing reads.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: An option is out of its range, or `warmup_init` is set without `relative_step`.

    Examples:
        >>> import numpy as np, polyopt
        >>> optimizer = polyopt.Optimizer([np.ones((4, 3))], polyopt.Adafactor())
        >>> optimizer.step([np.ones((4, 3))])
        >>> {name: array.shape for name, array in optimizer.state[0].items()}
        {'row_squares': (4, 1), 'column_squares': (1, 3)}
    """

    lr: NonNegative = 1e-2
    beta2_decay: NonPositive = -0.8
    eps: tuple[NonNegative | None, NonNegative] = (None, 1e-3)
    d: Positive = 1.0
    weight_decay: NonNegative = 0.0
    maximize: bool = False
    beta1: Beta | None = None
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False
    eps_added_to_squares: bool = False
    scale_weight_decay: bool = False
    global_norm: NonNegative = 1.0
    keep_rms: bool = False

    def __post_init__(self) -> None:
        if self.warmup_init and not self.relative_step:
            raise ValueError("Adafactor: warmup_init=True needs relative_step=True.")

    def init(self, xp: Namespace, param: Array) -> State:
        def zeros(*shape: int) -> Array:
            return xp.zeros(shape, dtype=param.dtype, device=getattr(param, "device", None))

        if param.ndim > 1:
            *batch, rows, columns = param.shape
            state = {
                "row_squares": zeros(*batch, rows, 1),
                "column_squares": zeros(*batch, 1, columns),
            }
        else:
            state = {"square_average": xp.zeros_like(param)}
        if self.beta1 is not None:
            state["update_average"] = xp.zeros_like(param)
        return state | ({"param_rms": zeros()} if self.keep_rms else {})

    def update(
        self, xp: Namespace, param: Array, grad: Array, state: State, step: int
    ) -> tuple[Array, State]:
        divisor = scalar.where(self.global_norm > 0, self.global_norm, 1.0)
        grad = descent_gradient(param, grad, self.maximize) * (1 / divisor)
        change, new_state = self._normalize(xp, grad, state, 1 - step**self.beta2_decay)

        size = self.lr * step / _WARMUP_STEPS if self.warmup_init else self.lr
        if self.relative_step:
            size = scalar.minimum(size, 1 / scalar.sqrt(step))
        param_rms = xp.sqrt(xp.mean(param * param))
        if self.keep_rms:
            new_state["param_rms"] = param_rms
        if self.scale_parameter:
            size = size * xp.maximum(param_rms, self.eps[1])
        change = change * (size / xp.maximum(xp.sqrt(xp.mean(change * change)) / self.d, 1.0))

        if self.beta1 is not None:
            change = moving_average(state["update_average"], change, self.beta1)
            new_state["update_average"] = change
        if self.weight_decay and self.scale_weight_decay:
            # This share can be near 1e-6, and float32 would keep little of it in 1 - share.
            change = change + (size * self.weight_decay) * param
        elif self.weight_decay:
            param = param * (1 - self.lr * self.weight_decay)
        return param - change, new_state

    def _normalize(
        self, xp: Namespace, grad: Array, state: State, beta2: float
    ) -> tuple[Array, State]:
        """Return g / sqrt(V), and the new second-moment state."""
        limits = xp.finfo(grad.dtype)
        eps, tiny = (
            float(limits.eps if self.eps[0] is None else self.eps[0]),
            float(limits.smallest_normal),
        )
        added, floor = (eps, 0.0) if self.eps_added_to_squares else (0.0, eps)
        squares = grad * grad
        if "square_average" in state:
            variance = moving_average(state["square_average"], squares + added, beta2)
            root = xp.maximum(xp.sqrt(variance), max(floor, tiny))
            return grad / root, {"square_average": variance}

        rows = xp.mean(squares, axis=-1, keepdims=True) + added
        rows = moving_average(state["row_squares"], rows, beta2)
        columns = xp.mean(squares, axis=-2, keepdims=True) + added
        columns = moving_average(state["column_squares"], columns, beta2)
        mean = xp.maximum(xp.mean(rows, axis=-2, keepdims=True), max(floor, tiny))
        # Roots of the two factors cost next to nothing; a root of each element would not.
        scale = (
            1 / xp.sqrt(xp.maximum(rows / mean, tiny)) * (1 / xp.sqrt(xp.maximum(columns, tiny)))
        )
        if floor:
            scale = xp.minimum(scale, 1 / floor)
        return grad * scale, {"row_squares": rows, "column_squares": columns}

    def _inert_options(self) -> Iterator[str]:
        # The divisor belongs to one step, like the learning rate.
        yield from ("keep_rms", "global_norm")
        if not self.weight_decay or not (self.scale_parameter or self.relative_step):
            yield "scale_weight_decay"
