"""`torch.optim.Muon`, or a constructor like it under a torch before 2.9, which lacks it."""

from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import ParamsT


class MuonArguments(torch.optim.Optimizer):
    """Takes the arguments of the later class. The rule checks their values."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)
        for param in (param for group in self.param_groups for param in group["params"]):
            if param.ndim != 2:
                raise ValueError(
                    f"Muon takes matrices only, but a parameter has shape {tuple(param.shape)}. "
                    "Give the others to AdamW."
                )


if TYPE_CHECKING:
    NativeMuon = torch.optim.Muon
else:
    NativeMuon = getattr(torch.optim, "Muon", MuonArguments)
