"""Hugging Face's Adafactor, without importing `transformers`."""

from torch.optim.optimizer import ParamsT

from polyopt.frameworks.torch.optimizers import DIALECTS
from polyopt_torch.drop_ins import DropIn, drop_in

__all__ = ["Adafactor"]


@drop_in
class Adafactor(DropIn):
    """`transformers.Adafactor` on polyopt's engines. See `polyopt.Adafactor` for the equations.

    Keyword Args:
        lr: The learning rate. It must be None with `relative_step`, and given without it.
        eps: What is added to the squared gradient, and the least scale of a parameter.
        clip_threshold: The largest root mean square of an update.
        decay_rate: The power of the step count that sets the decay of the second moment.
        beta1: The decay of an average of the updates. With None, none is kept.
        weight_decay: Decoupled weight decay.
        scale_parameter: Whether the learning rate is scaled by the parameter's root mean square.
        relative_step: Whether the learning rate follows from the step count.
        warmup_init: Whether that learning rate warms up.
    """

    _dialect = DIALECTS["transformers.Adafactor"]
    _state_follows_param = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        if relative_step and lr is not None:
            raise ValueError(
                f"relative_step=True sets the learning rate, so lr must be None, not {lr!r}."
            )
        if not relative_step and lr is None:
            raise ValueError("relative_step=False needs a learning rate. Pass lr.")
        defaults = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, defaults)
