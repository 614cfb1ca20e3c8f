"""A model's parameters in groups for Muon."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from polyopt import Rule
from polyopt.adapter import divide_for_muon
from polyopt_torch.layers import model_tensors


def muon_groups(
    model: nn.Module,
    *,
    muon: Rule | None = None,
    adamw: Rule | None = None,
    exclude: Iterable[str] = (),
) -> list[dict[str, Any]]:
    """Return groups for `Optimizer`: Muon for hidden matrices and convolutions, AdamW for the rest.

    A stack of experts is seen as separate matrices. Stacks, and layers that store (in, out), get
    Muon groups of their own, with the options `stacked` and `inputs_first`.

    The rest is embeddings, heads, norms, biases and what the patterns in `exclude` match. A head is
    known by its name, or as the last matrix unless that lies in a repeated block. A rule that is
    not given is the optimizer's own if that is of its kind, and else `AdamW()` or
    `Muon(adjust_lr_fn="match_rms_adamw")`. Either way it follows the optimizer's rate.
    """
    layers = (x for x in model.modules() if isinstance(x, nn.Conv1d | nn.ConvTranspose1d))
    kernels = [each for layer in layers for each in layer.parameters()]
    return [
        group for _, group in divide_for_muon(model_tensors(model), kernels, muon, adamw, exclude)
    ]
