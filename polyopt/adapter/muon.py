"""Divide a model's parameters between Muon and AdamW."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from polyopt.checkpoint.patterns import select
from polyopt.checkpoint.weights import Weight
from polyopt.rule import Array, Rule
from polyopt.rules import AdamW, Muon
from polyopt.runtime.controls import as_default

_MUON, _ADAMW = as_default(Muon(adjust_lr_fn="match_rms_adamw")), as_default(AdamW())
_BLOCK = re.compile(r"(^|\.)\d+(?=\.[^.]+\.)")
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
    """Return the last matrix, unless it lies in one of several like blocks."""
    matrices = [each for each in weights if len(each.spec.shape) > 1]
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


def divide_for_muon(
    weights: Sequence[Weight],
    convolutions: Iterable[Array],
    muon: Rule | None,
    adamw: Rule | None,
    exclude: Iterable[str],
    follow_lr: Mapping[str, Any],
    inputs_first: bool,
) -> list[tuple[list[Weight], dict[str, Any]]]:
    """Return the weights and the settings of each group that is not empty.

    `convolutions` has the parameters of 1-d convolutions. `follow_lr` makes a group with a rule
    follow the optimizer's learning rate. `inputs_first` says that the framework stores (in, out).
    """
    patterns = exclude if isinstance(exclude, str) else ",".join(exclude)
    spellings = {each.keys[0]: each.keys for each in weights}
    excluded = set(select(patterns, spellings, "exclude=") if patterns else ())
    head = _unnamed_head([each for each in weights if each.role != "buffer"])
    kernels, by_name = set(map(id, convolutions)), {each.names[0]: each for each in weights}

    def layout(weight: Weight) -> tuple[str, ...]:
        """Name the options that Muon needs for a tensor."""
        if not isinstance(muon or _MUON, Muon):
            return ()
        if not _is_stack(weight, kernels):
            return ("inputs_first",) if weight.layer == "in-out" else ()
        is_in_out = _stacks_inputs_first(weight, by_name, inputs_first)
        return ("stacked", "inputs_first") if is_in_out else ("stacked",)

    hidden: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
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
    groups = [(hidden[key], for_muon | dict.fromkeys(key, True)) for key in sorted(hidden)]
    groups.append((others, for_adamw))
    return [(own, settings) for own, settings in groups if own]
