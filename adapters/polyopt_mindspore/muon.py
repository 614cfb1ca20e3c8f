"""Muon for a whole model, with MindSpore's usual constructor."""

from collections.abc import Iterable
from typing import Any, Literal

from mindspore import nn

from polyopt import AdamW
from polyopt.adapter import SplitBy, as_groups, muon_beside_adamw
from polyopt_mindspore.drop_ins import LearningRate, Params
from polyopt_mindspore.model import MindSporeModel
from polyopt_mindspore.optimizer import Optimizer


class MuonWithAdamW(Optimizer):
    """Muon for a model's hidden matrices, and AdamW for its embeddings, heads, norms and biases.

    Each group that it is given is divided as `muon_groups` divides a model, and its parts keep its
    learning rate, weight decay and other keys. `parameters` keeps the order that was given. Muon
    has `adjust_lr_fn="match_rms_adamw"` by default, with which AdamW's learning rates suit it.

    Args:
        params: Parameters, or group dictionaries. A group with a "rule" is not divided.
        learning_rate: A number, a list, a tensor or a schedule cell, for both rules.
        weight_decay: The weight decay of both rules.
        betas: AdamW's decay rates.
        eps: AdamW's epsilon.
        rule: "muon" or "normuon".
        model: The cell that holds the parameters. By default, the process is searched for the
            innermost cell that holds all of them.
        exclude: Patterns of the names in `model` of more parameters to leave to AdamW.
        split: How fused matrices are divided, as for `muon_groups`.
        **keywords: Muon's other options, such as `momentum`, and the keywords of `Optimizer`, such
            as `state_dtype`.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: The model is not found or lacks a parameter, no parameter is a hidden matrix,
            or a value is out of range.

    Examples:
        >>> import polyopt_mindspore
        >>> from mindspore import nn
        >>> model = nn.SequentialCell(nn.Embedding(9, 8), nn.Dense(8, 8), nn.Dense(8, 9))
        >>> optimizer = polyopt_mindspore.MuonWithAdamW(model.trainable_params(), 1e-3)
        >>> sorted((group.rule.name, len(group.parameters)) for group in optimizer.groups)
        [('AdamW', 4), ('Muon', 1)]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: LearningRate,
        *,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        rule: Literal["muon", "normuon"] = "muon",
        model: nn.Cell | None = None,
        exclude: Iterable[str] = (),
        split: SplitBy = "layers",
        **keywords: Any,
    ) -> None:
        adamw, given = AdamW(betas=betas, eps=eps, weight_decay=weight_decay), as_groups(params)
        groups = MindSporeModel.divide_for_muon(given, model, adamw, exclude, split)
        if not any("order_params" in each for each in given):  # The gradients come in this order.
            groups.append({"order_params": [x for each in given for x in each["params"]]})
        muon = muon_beside_adamw(rule, weight_decay)
        super().__init__(groups, muon, learning_rate=learning_rate, **keywords)
