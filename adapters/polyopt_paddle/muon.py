"""Muon for a whole model, with Paddle's usual constructor."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import paddle
from paddle.optimizer.lr import LRScheduler

from polyopt import AdamW
from polyopt.adapter import SplitBy, as_groups, check_has_rule, muon_beside_adamw, selected
from polyopt_paddle import private
from polyopt_paddle.groups import CLIP_SCOPE, param_attrs
from polyopt_paddle.model import PaddleModel
from polyopt_paddle.optimizer import Optimizer


def _ready_to_divide(groups: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Write down what the parts of each group must keep: one norm, and their `ParamAttr`'s lr."""
    for number, group in enumerate(groups):
        group[CLIP_SCOPE] = number
        if "params" not in group or {"rule", "lr", "learning_rate"} & group.keys():
            yield group
            continue
        places = defaultdict(list)
        for at, (multiplier, *_) in enumerate(param_attrs(group["params"])):
            places[multiplier].append(at)
        yield from (selected(group, own) | {"learning_rate": x} for x, own in places.items())


class MuonWithAdamW(Optimizer):
    """Muon for a model's hidden matrices, and AdamW for its embeddings, heads, norms and biases.

    Each group that it is given is divided as `muon_groups` divides a model. Its parts keep its
    learning rate, weight decay and other keys, and `grad_clip` clips them together. Muon has
    `adjust_lr_fn="match_rms_adamw"` by default, with which AdamW's learning rates suit it.

    Args:
        learning_rate: A number or a scheduler, for both rules.
        parameters: Tensors, or groups of them. A group with a "rule" is not divided.
        weight_decay: The weight decay of both rules.
        betas: AdamW's decay rates.
        eps: AdamW's epsilon.
        rule: "muon" or "normuon".
        model: The layer that holds the parameters. By default, the process is searched for the
            innermost layer that holds all of them.
        exclude: Patterns of the names in `model` of more parameters to leave to AdamW.
        split: How fused matrices are divided, as for `muon_groups`.
        apply_decay_param_fun: It is given each parameter's name, and says whether that decays.
        multi_precision: Paddle's name for `master_weights`.
        **keywords: Muon's other options, such as `momentum`, and the keywords of `Optimizer`, such
            as `grad_clip` and `state_dtype`.

    Raises:
        TypeError: An option's name is unknown.
        ValueError: The model is not found or lacks a parameter, no parameter is a hidden matrix,
            or a value is out of range.

    Examples:
        >>> import polyopt_paddle
        >>> from paddle import nn
        >>> model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
        >>> optimizer = polyopt_paddle.MuonWithAdamW(1e-3, model.parameters())
        >>> [(group.rule.name, len(group.parameters)) for group in optimizer.groups]
        [('Muon', 1), ('AdamW', 4)]
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        parameters: Iterable[paddle.Tensor] | Iterable[Mapping[str, Any]],
        *,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        rule: Literal["muon", "normuon"] = "muon",
        model: paddle.nn.Layer | None = None,
        exclude: Iterable[str] = (),
        split: SplitBy = "layers",
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        multi_precision: bool = False,
        **keywords: Any,
    ) -> None:
        adamw = AdamW(betas=betas, eps=eps, weight_decay=weight_decay)
        given = list(_ready_to_divide(as_groups(parameters)))
        groups = PaddleModel.divide_for_muon(given, model, adamw, exclude, split)
        if multi_precision:
            keywords["master_weights"] = True
        private.decay_filter.set(self, apply_decay_param_fun)
        muon = muon_beside_adamw(rule, weight_decay)
        super().__init__(groups, muon, learning_rate=learning_rate, model=model, **keywords)

    def _add_param_group(self, param_group: dict[str, Any]) -> None:
        check_has_rule(param_group)
        super()._add_param_group(param_group)
