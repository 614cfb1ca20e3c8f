"""Which class wrote a Paddle optimizer's state dict, with what groups and schedule."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from polyopt.checkpoint.weights import Weight
from polyopt.frameworks.group_schedules import PLATEAU_LOST
from polyopt.frameworks.infer_groups import Evidence, stated_groups
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import (
    KEY,
    metadata_in,
)
from polyopt.frameworks.paddle.layers import BUFFER
from polyopt.frameworks.paddle.optimizers import DIALECTS, own_dialect
from polyopt.frameworks.paddle.schedulers import remembering
from polyopt.frameworks.paddle.state_dict import (
    KINDS,
    MASTERS,
    SCHEDULER,
    STATE_KEY,
    entries_by_owner,
    nested,
)
from polyopt.frameworks.raw import RunContents, tensors_of
from polyopt.frameworks.run import OptimizerState, stored_param
from polyopt.model.arrays import FLOAT_SIZES
from polyopt.model.dialect import NativeClass, could_write
from polyopt.schedules import Plateau


def candidates(tree: Mapping[Any, Any], others: bool = False) -> list[NativeClass]:
    """Return the classes that could have written this state dict, beside `others` keys or not."""
    keys = tensors_of(tree).keys() - {KEY}
    kinds = {found[2] if (found := STATE_KEY.fullmatch(key)) else key for key in keys}
    return [
        NativeClass("paddle", dialect)
        for dialect in DIALECTS.values()
        if (not kinds and others) or could_write(dialect, kinds, others)
    ]


def _schedule(contents: RunContents, context: ReadContext) -> tuple[int | None, float | None]:
    """Return the position and the learning rate, and give a plateau schedule its memory."""
    saved = dict(nested(contents.optimizer, SCHEDULER) or next(iter(contents.schedulers), {}))
    saved |= {key: x.item() for key, x in tensors_of(saved).items() if x.size == 1}
    position, lr = saved.get("last_epoch"), saved.get("last_lr")
    if "num_bad_epochs" in saved:
        position = None
        plateau = next(filter(None, [context.told_schedule(), *context.reported_schedules]), None)
        if isinstance(plateau, Plateau):
            contents.trainer.schedule = lambda base: remembering(plateau, saved)
        else:
            context.findings.omit("schedule", PLATEAU_LOST, "--schedule 'Plateau(...)' keeps them.")
    counts = type(position) is int and position >= 0
    return position if counts else None, lr if type(lr) in (int, float) else None


def describe(
    contents: RunContents, weights: Sequence[Weight], context: ReadContext
) -> OptimizerState:
    tree, metadata = contents.optimizer, metadata_in(tensors_of(contents.optimizer))
    owners = {each.generated: None for each in weights if each.generated is not None}
    stated = context.stated.dialect.entries if context.stated else ()
    kinds = [entry.key for entry in stated] or KINDS
    entries = {} if metadata and not stated else entries_by_owner(tree, kinds, owners)[0]
    if held := metadata.rules if metadata else {*entries, *nested(tree, MASTERS)}:
        # Our entry also lists a norm's statistics, which Paddle counts among the parameters.
        moved = {name for name, x in metadata.progress.items() if x.step} if metadata else held
        chosen = [x for x in weights if x.generated in (held if x.may_train else moved)]
        chosen = [x for x in chosen if x.spec.dtype in FLOAT_SIZES]
    else:
        frozen = context.frozen(weights)
        chosen = [x for x in weights if x.may_train and x.names[0] not in frozen]
        chosen = [
            x
            for x in chosen
            if not BUFFER.fullmatch(x.generated or "") and x.keys[0] not in contents.loose
        ]
        context.findings.assumed.append(
            "Every parameter is trained: the state does not tell. --frozen names others."
        )

    def arguments(native: NativeClass) -> dict[str, Any]:
        first, tensors = next(iter(entries.values()), {}), tensors_of(tree)
        inferred: dict[str, Any] = {"amsgrad": "moment2_max" in first}
        inferred |= {"batch_num": len(tensors[first["y"]])} if "y" in first else {}
        return {name: value for name, value in inferred.items() if name in native.dialect.arguments}

    position, lr = _schedule(contents, context)
    evidence = Evidence(
        functools.partial(candidates, tree),
        arguments,
        lr,
        base=None if position is None else lr,
        metadata=metadata,
        contents=contents,
        position=position,
        multiplies=True,
        lazy="lazy_mode",
        may_be_lazy=("Adam", "AdamW"),
    )
    native, groups = stated_groups(
        [stored_param(x, x.generated) for x in chosen], evidence, context
    )
    for group in groups:
        group.dialect = native.dialect if native else own_dialect([x.rule for x in groups])
    return OptimizerState("paddle", native, groups, position)
