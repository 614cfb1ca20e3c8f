"""Hugging Face's Adafactor, without importing `transformers`."""

from torch.optim.optimizer import ParamsT

from polyopt.frameworks.torch.optimizers import DIALECTS
from polyopt_torch.drop_ins import DropIn, drop_in

__all__ = ["Adafactor"]


@drop_in
class Adafactor(DropIn):
    """`transformers.Adafactor` on polyopt's engines. See `polyopt.Adafactor` for the equations."""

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
