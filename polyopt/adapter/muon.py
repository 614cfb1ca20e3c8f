"""Divide a model's parameters, or a trainer's groups of them, between Muon and AdamW."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from polyopt.adapter.fused_layers import FusedLayers
from polyopt.checkpoint.patterns import select
from polyopt.checkpoint.weights import Weight
from polyopt.rule import Array, Rule, options_of
from polyopt.rules import AdamW, Muon, NorMuon, create
from polyopt.rules._matrices import split_options
from polyopt.runtime.controls import as_default

SplitBy: TypeAlias = Literal["layers", "heads"] | None
Group: TypeAlias = dict[str, Any]
_Options: TypeAlias = tuple[tuple[str, Any], ...]

_MUON, _ADAMW = as_default(Muon(adjust_lr_fn="match_rms_adamw")), as_default(AdamW())
_FOR_EACH_PARAMETER = ("params", "param_names", "transposed")  # the keys of a group's lists
# The options in a trainer's group that go to one of the two rules, as the keywords of that name do.
# Muon is left to refuse "maximize", or it would descend while AdamW ascends.
_ONLY_MUON = options_of(NorMuon()).keys() - {"lr", "weight_decay", "eps"}
_ONLY_ADAMW = options_of(_ADAMW).keys() - _ONLY_MUON - {"lr", "weight_decay", "maximize"}
_BLOCK = re.compile(r"(^|\.)\d+(?=\.[^.]+\.)")
_IN_BLOCK = re.compile(r"((?:.*\.)?\d+)\.([^.]+\..+)")  # the innermost block, and the rest
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_KERNEL = re.compile(r"(conv|kernel|filter)\w*(\.[^.]+)?$")
_HEAD = re.compile(r"(^|[._])(heads?|classifiers?|score)\.(\d+\.)?weight$")
# A table that is a plain parameter, or the first layer of a vision transformer.
_TABLE = re.compile(
    r"(^|[._])(pos|emb|bias|wpe|wte|token|queries)\w*$|embed\w*\.(proj\w*\.)?[^.]+$"
)


def _is_hidden(weight: Weight) -> bool:
    return (
        sum(size > 1 for size in weight.spec.shape) > 1
        and weight.layer not in ("embedding", "norm")
        and not any(_HEAD.search(name) or _TABLE.search(name) for name in weight.names)
    )


def _unnamed_head(weights: Sequence[Weight]) -> Weight | None:
    """Return the last matrix, unless it lies in a transformer block or in a repeated one."""
    matrices = [each for each in weights if len(each.spec.shape) > 1]
    # A pipeline stage may hold a single block, which is then known by its attention.
    numbered = [_IN_BLOCK.fullmatch(each.names[0]) for each in matrices]
    last = numbered[-1] if numbered else None
    if last and any(x and x[1] == last[1] and _ATTENTION.search(x[2]) for x in numbered):
        return None
    blocks = [(_BLOCK.sub(r"\1#", each.names[0]), each.spec.shape) for each in matrices]
    return matrices[-1] if matrices and Counter(blocks)[blocks[-1]] == 1 else None


def _is_stack(weight: Weight, convolutions: Container[int]) -> bool:
    """Whether a tensor holds several matrices, as those of a mixture of experts do."""
    is_kernel = id(weight.tensor) in convolutions or _KERNEL.search(weight.names[0])
    if len(weight.spec.shape) != 3 or is_kernel:
        return False
    # XLNet and others store one projection as (features, heads, features of a head).
    count, rows, columns = weight.spec.shape
    return count < rows * columns or "expert" in weight.names[0]


def _stacks_inputs_first(weight: Weight, by_name: Mapping[str, Weight], usually: bool) -> bool:
    """Libraries differ. Where gate and up are fused, their outputs are twice the down's inputs."""
    layer = weight.names[0].rpartition(".")[0]
    up, down = (by_name.get(f"{layer}.{name}") for name in ("gate_up_proj", "down_proj"))
    return up.spec.shape[-1] == 2 * down.spec.shape[-2] if up and down else usually


def _split_of(
    fused: FusedLayers, weight: Weight, is_in_out: bool, split: SplitBy
) -> dict[str, Any]:
    rows, columns = weight.spec.shape[-2:]
    outputs, inputs = (columns, rows) if is_in_out else (rows, columns)
    fusion = fused.fusion(weight, outputs, inputs)
    if split == "heads" and (heads := fused.heads(weight, outputs, fusion)):
        return split_options((1,) * heads) if heads > 1 else {}
    return split_options(fusion.sizes, fusion.blocks) if fusion else {}


def divide_for_muon(
    weights: Sequence[Weight],
    convolutions: Iterable[Array],
    muon: Rule | None,
    adamw: Rule | None,
    exclude: Iterable[str],
    follow_lr: Mapping[str, Any],
    inputs_first: bool,
    layers: Iterable[tuple[str, Any]] = (),
    split: SplitBy = None,
) -> list[tuple[list[Weight], dict[str, Any]]]:
    """Return the weights and the settings of each group that is not empty.

    `convolutions` has the parameters of 1-d convolutions. `follow_lr` makes a group with a rule
    follow the optimizer's learning rate. `inputs_first` says that the framework stores (in, out).
    `layers` has the model and its layers by name, from which `split` takes the sizes.
    """
    if split not in ("layers", "heads", None):
        raise ValueError(f"split must be 'layers', 'heads' or None, not {split!r}.")
    patterns = exclude if isinstance(exclude, str) else ",".join(exclude)
    spellings = {each.keys[0]: each.keys for each in weights}
    excluded = set(select(patterns, spellings, "exclude=") if patterns else ())
    head = _unnamed_head([each for each in weights if each.role != "buffer"])
    kernels, by_name = set(map(id, convolutions)), {each.names[0]: each for each in weights}
    fused = FusedLayers(weights, layers)

    def layout(weight: Weight) -> _Options:
        """Return the options that Muon needs for a tensor."""
        if not isinstance(muon or _MUON, Muon):
            return ()
        stacked, is_in_out = _is_stack(weight, kernels), weight.layer == "in-out"
        if stacked:
            is_in_out = _stacks_inputs_first(weight, by_name, inputs_first)
        options = {name: x for name, x in (("stacked", stacked), ("inputs_first", is_in_out)) if x}
        if split and (stacked or len(weight.spec.shape) == 2):
            options |= _split_of(fused, weight, is_in_out or weight.transposed, split)
        return tuple(options.items())

    hidden: dict[_Options, list[Weight]] = defaultdict(list)
    others = []
    for each in weights:
        if each.role != "parameter":
            continue
        if _is_hidden(each) and each is not head and each.keys[0] not in excluded:
            hidden[layout(each)].append(each)
        else:
            others.append(each)
    for_muon, for_adamw = (
        {"rule": given} if given else {"rule": usual, **follow_lr}
        for given, usual in ((muon, _MUON), (adamw, _ADAMW))
    )
    groups: list[tuple[list[Weight], dict[str, Any]]]
    by_names = sorted(hidden, key=lambda options: [name for name, _ in options])
    groups = [(hidden[key], for_muon | dict(key)) for key in by_names]
    groups.append((others, for_adamw))
    return [(own, settings) for own, settings in groups if own]


def muon_beside_adamw(name: str, weight_decay: float) -> Rule:
    """Return Muon or NorMuon at the scale with which it can share AdamW's learning rate."""
    if str(name).lower() not in ("muon", "normuon"):
        raise ValueError(f"rule must be 'muon' or 'normuon', not {name!r}.")
    return create(name, weight_decay=weight_decay, adjust_lr_fn="match_rms_adamw")


def check_has_rule(group: Group) -> None:
    """Raise for a group that is added to `MuonWithAdamW` later, and would all go to Muon."""
    if "rule" not in group:
        raise ValueError(
            "MuonWithAdamW divides only the parameters that it is built with, so a group that is "
            "added later must have a 'rule', but this one has none. Give it one, or list all "
            "parameters in the constructor, including those that are still frozen."
        )


def as_groups(params: Any) -> list[Group]:
    """Return a list of parameters, named parameters or groups as groups with plain lists."""

    def listed(items: Any) -> list[Any]:
        if isinstance(items, set):
            raise TypeError("Parameters must come in a fixed order. Pass a list, not a set.")
        return [items] if hasattr(items, "shape") else list(items)

    items = listed(params)
    groups = [dict(x) for x in items] if items and isinstance(items[0], Mapping) else None
    groups = groups or [{"params": items}]
    for group in (each for each in groups if "params" in each):
        group["params"] = own = listed(group["params"])
        if own and isinstance(own[0], tuple):
            group["param_names"], group["params"] = map(list, zip(*own, strict=True))
    return groups


def divide_groups(
    groups: Iterable[Group], parts: Sequence[Group], follow_lr: Mapping[str, Any]
) -> list[Group]:
    """Cut each of a trainer's groups along a model's `parts`, which are its `muon_groups`.

    The pieces keep the group's settings and its order. A group with a "rule" stays as it is.
    """
    places = {
        id(param): (number, at)
        for number, part in enumerate(parts)
        for at, param in enumerate(part["params"])
    }
    divided = []
    for group in groups:
        if "rule" in group or "params" not in group:
            divided.append(group)
            continue
        found = [places[id(param)] for param in group["params"]]
        for number, part in enumerate(parts):
            chosen = {own: at for own, (holder, at) in enumerate(found) if holder == number}
            if not chosen:
                continue
            foreign = _ONLY_ADAMW if isinstance(part["rule"], Muon) else _ONLY_MUON
            settings = {k: x for k, x in selected(group, chosen).items() if k not in foreign}
            following = {} if "lr" in group else follow_lr
            divided.append({**selected(part, chosen.values()), **following, **settings})
    return divided


def selected(group: Group, places: Collection[int]) -> Group:
    """Return a group with only some of its parameters."""
    lists = [key for key in _FOR_EACH_PARAMETER if isinstance(group.get(key), list | tuple)]
    return group | {key: [group[key][at] for at in places] for key in lists}
