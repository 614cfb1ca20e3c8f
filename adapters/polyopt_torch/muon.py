"""Muon for a whole model, with torch's usual constructor."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch.optim.optimizer import ParamsT

from polyopt import AdamW
from polyopt.adapter import SplitBy, as_groups, check_has_rule, muon_beside_adamw
from polyopt_torch import unsafe
from polyopt_torch.groups import GivenGroups
from polyopt_torch.model import TorchModel
from polyopt_torch.optimizer import Optimizer


class MuonWithAdamW(Optimizer):
    """Muon for a model's hidden matrices, and AdamW for its embeddings, heads, norms and biases.

    Each group that it is given is divided as `muon_groups` divides a model, and its parts keep its
    learning rate, weight decay and other keys. So `param_groups` has more groups than were given.
    Muon has `adjust_lr_fn="match_rms_adamw"` by default, with which AdamW's learning rates suit it.

    Args:
        params: Parameters, named parameters or groups. A group's "betas" and "eps" are AdamW's. A
            group with a "rule" is not divided, and has that rule's learning rate.
        lr: The learning rate of both rules.
        weight_decay: The weight decay of both rules.
        betas: AdamW's decay rates.
        eps: AdamW's epsilon.
        rule: "muon" or "normuon".
        model: The module that holds the parameters. By default, the process is searched for the
            innermost module that holds all of them.
        exclude: Patterns of the names in `model` of more parameters to leave to AdamW.
        split: How fused matrices are divided, as for `muon_groups`.
        **keywords: Muon's other options, such as `momentum`, and the keywords of `Optimizer`, such
            as `state_dtype`.

    Raises:
        TypeError: `params` is a model, or an option's name is unknown.
        ValueError: The model is not found or lacks a parameter, no parameter is a hidden matrix,
            or a value is out of range.

    Examples:
        >>> import polyopt_torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9))
        >>> optimizer = polyopt_torch.MuonWithAdamW(model.parameters(), lr=1e-3)
        >>> [(group.rule.name, len(group.parameters)) for group in optimizer.groups]
        [('Muon', 1), ('AdamW', 4)]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        *,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        rule: Literal["muon", "normuon"] = "muon",
        model: torch.nn.Module | None = None,
        exclude: Iterable[str] = (),
        split: SplitBy = "layers",
        **keywords: Any,
    ) -> None:
        if isinstance(params, torch.nn.Module):
            raise TypeError(
                f"params must be parameters or groups, but is a {type(params).__name__}. Hugging "
                "Face's Trainer passes its keyword 'model' in their place. Leave that out, since "
                "the model is found without it."
            )
        self._parts.note_wrappers(unsafe.calling_optimizers(self))
        if self._parts.process_group is not None:
            raise ValueError(
                "ZeroRedundancyOptimizer needs the groups that it gave, but MuonWithAdamW divides "
                "them. Give it muon_groups(model), with optimizer_class=polyopt_torch.Optimizer "
                "and rule='muon'."
            )
        adamw = AdamW(betas=betas, eps=eps, weight_decay=weight_decay)
        given = [x if "rule" in x else {"lr": lr} | x for x in as_groups(params)]
        groups = TorchModel.divide_for_muon(given, model, adamw, exclude, split)
        super().__init__(groups, muon_beside_adamw(rule, weight_decay), lr=lr, **keywords)
        if isinstance(params, list | tuple) and isinstance(params[0], dict):
            self._follow_edits(params, given)

    def _follow_edits(self, originals: Sequence[Any], copies: list[dict[str, Any]]) -> None:
        """Have each part follow the script's own dictionary, as a group of torch's classes does."""
        pairs = zip(originals, copies, strict=True)
        sources = {id(param): original for original, copy in pairs for param in copy["params"]}
        self._given_groups = GivenGroups()
        for group in self.param_groups:
            self._given_groups.add(
                group, sources[id(group["params"][0])] if group["params"] else {}
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which is not divided.

        Args:
            param_group: Its "params", its "rule" and any options.

        Raises:
            ValueError: The group has no "rule".
        """
        check_has_rule(param_group)
        super().add_param_group(param_group)
