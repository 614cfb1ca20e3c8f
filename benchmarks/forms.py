"""The ways to store AdamW's weights and state."""

import functools
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

import torch

import polyopt
import polyopt_torch


class Form(NamedTuple):
    weights: str
    state: str
    rounding: str = "stochastic"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.weights)

    @property
    def label(self) -> str:
        """Two cells of a table."""
        weights = self.weights if self.weights == "float32" else f"{self.weights}, {self.rounding}"
        return f"{weights} | {self.state}{', nearest' * (self is NEAREST)}"

    def optimizer(self, params: list, lr: float = 1e-3, seed: int = 0) -> torch.optim.Optimizer:
        if self is NEAREST:
            return torch.optim.AdamW(params, lr)
        settings = {"state_dtype": self.state, "rounding": self.rounding, "seed": seed}
        return polyopt_torch.Optimizer(params, polyopt.AdamW(lr=lr), **settings)


BASELINE = Form("float32", "float32")
NEAREST = Form("bfloat16", "bfloat16", "nearest")  # torch's own AdamW on a bfloat16 model
FORMS = (
    BASELINE,
    Form("float32", "bfloat16"),
    Form("float32", "int8"),
    Form("bfloat16", "bfloat16"),
    Form("bfloat16", "int8"),
)
_PEERS = {
    Form("bfloat16", "bfloat16"): {"optimi.AdamW": {"kahan_sum": True}},
    Form("bfloat16", "int8"): {
        "torchao.optim.AdamW8bit": {"bf16_stochastic_round": True},
        "bitsandbytes.optim.AdamW8bit": {},
    },
}


def installed_peers(form: Form) -> dict[str, Callable[[list], torch.optim.Optimizer]]:
    """Return what builds the other packages' optimizers that are most like a form."""
    return {
        name: functools.partial(pkgutil.resolve_name(name), lr=1e-3, **arguments)
        for name, arguments in _PEERS.get(form, {}).items()
        if importlib.util.find_spec(name.partition(".")[0])
    }
