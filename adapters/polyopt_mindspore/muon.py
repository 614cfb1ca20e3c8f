"""A model's parameters in groups for Muon."""

from collections.abc import Iterable
from typing import Any

from mindspore import nn

from polyopt import Rule
from polyopt.adapter import divide_for_muon
from polyopt_mindspore.layers import model_tensors


def muon_groups(
    model: nn.Cell,
    *,
    muon: Rule | None = None,
    adamw: Rule | None = None,
    exclude: Iterable[str] = (),
) -> list[dict[str, Any]]:
    """Return groups for `Optimizer`: Muon for hidden matrices and convolutions, AdamW for the rest.

    A stack of experts is seen as separate matrices, in a Muon group with the option `stacked`.

    The rest is embeddings, heads, norms, biases and what the patterns in `exclude` match. A head is
    known by its name, or as the last matrix unless that lies in a repeated block. A rule that is
    not given is the optimizer's own if that is of its kind, and else `AdamW()` or
    `Muon(adjust_lr_fn="match_rms_adamw")`. Either way it follows the optimizer's rate.
    """
    layers = (x for _, x in model.cells_and_names() if "Conv1d" in type(x).__name__)
    kernels = [each for layer in layers for each in layer.get_parameters()]
    groups = divide_for_muon(model_tensors(model), kernels, muon, adamw, exclude, {"lr": None})
    return [group for _, group in groups]
