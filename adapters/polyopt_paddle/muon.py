"""A model's parameters in groups for Muon."""

from collections.abc import Iterable
from typing import Any

import paddle

from polyopt import Rule
from polyopt.adapter import divide_for_muon
from polyopt_paddle.layers import model_tensors


def muon_groups(
    model: paddle.nn.Layer,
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
    kinds = paddle.nn.Conv1D, paddle.nn.Conv1DTranspose
    layers = (x for x in model.sublayers(include_self=True) if isinstance(x, kinds))
    kernels = [each for layer in layers for each in layer.parameters()]
    weights, following = model_tensors(model), {"learning_rate": 1.0}
    groups = divide_for_muon(weights, kernels, muon, adamw, exclude, following, inputs_first=True)
    return [group | {"transposed": [x.transposed for x in own]} for own, group in groups]
