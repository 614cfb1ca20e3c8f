"""Infer a saved MindSpore run's optimizer class, arguments and groups from its keys."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.checkpoint.findings import Setting
from polyopt.checkpoint.weights import Weight
from polyopt.errors import CheckpointError
from polyopt.frameworks.group_schedules import sampled
from polyopt.frameworks.infer_groups import Evidence, stated_groups
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import metadata_in
from polyopt.frameworks.mindspore.layers import (
    PREFIXES,
    owners_of,
)
from polyopt.frameworks.mindspore.optimizers import DIALECTS, FORMERS, NN, STEP, own_dialect
from polyopt.frameworks.mindspore.state_dict import (
    OWN_LR,
    recorded_progress,
    state_keys,
    step_offset,
    steps_counted,
)
from polyopt.frameworks.raw import RunContents
from polyopt.frameworks.run import (
    OptimizerState,
    StoredGroup,
    StoredParam,
    stored_param,
)
from polyopt.model.arrays import FLOAT_SIZES, intended
from polyopt.model.dialect import Dialect, NativeClass, could_write, native_for
from polyopt.model.entries import Scalar
from polyopt.rule import with_options


def candidates(tree: Mapping[str, Any], others: bool = False) -> list[NativeClass]:
    """Return the classes that could have written this state, beside `others` keys or not."""
    found = {next((x for x in PREFIXES if key.startswith(x)), key) for key in state_keys(tree)}

    def fits(dialect: Dialect) -> bool:
        # Some versions count only under a schedule, and some classes save no scalar state.
        unsaved = {
            x.key
            for x in dialect.entries
            if x.key == STEP.key or (isinstance(x, Scalar) and dialect.name not in NN)
        }
        return could_write(dialect, found - {STEP.key} | unsaved, others)

    known = (DIALECTS | FORMERS).values()
    return [NativeClass("mindspore", dialect) for dialect in known if fits(dialect)]


def _lr_at(value: Any, position: int) -> float | None:
    lrs = np.ravel(value)
    if not lrs.size or lrs.dtype.kind != "f":
        return None
    return intended(lrs[min(position, lrs.size - 1)])


def _check_group_lrs(tree: Mapping[str, Any], groups: Sequence[StoredGroup], position: int) -> None:
    stated = [group.rule.lr for group in groups]
    for key in tree:
        lr = _lr_at(tree[key], position) if key.startswith("learning_rate_group_") else None
        if lr is not None and not np.isclose(stated, lr, rtol=1e-6, atol=0).any():
            raise CheckpointError(
                f"The run had a group with the learning rate {lr!r} ({key!r}), and the file "
                f"does not say who was in it. Name them: --group 'PATTERN:lr={lr}'."
            )


def _is_undecayed(native: NativeClass, state: StoredParam) -> bool:
    """Without groups, most of the `nn` classes go by a parameter's name."""
    filters = native.dialect.name in NN.keys() - {"FTRL", "AdaFactor"}
    return filters and ("beta" in state.name or "gamma" in state.name)


def _dialect_of_ours(tree: Mapping[str, Any], groups: Sequence[StoredGroup]) -> Dialect | None:
    """Return the class whose keys our optimizer used. A drop-in's may not be `Optimizer`'s."""
    rules = [group.rule for group in groups]
    usual, fitting = own_dialect(rules), {x.dialect.name: x.dialect for x in candidates(tree)}
    if usual is None or usual.name in fitting:
        return usual
    return native_for(fitting, *rules) or usual


def describe(
    contents: RunContents, weights: Sequence[Weight], context: ReadContext
) -> OptimizerState:
    """Return the optimizer class and the groups of a saved run, still without their state."""
    tree, options, report = contents.optimizer, context.options, context.report
    metadata, keys = metadata_in(tree), state_keys(tree)
    known = context.stated or contents.trainer.native
    counted = steps_counted(tree, known)
    held = metadata.rules if metadata else {x for key in keys for x in owners_of(key, PREFIXES)}
    frozen = context.frozen(weights)
    chosen = [x for x in weights if x.keys[0] in held and x.names[0] not in frozen]
    chosen = [x for x in chosen if x.spec.dtype in FLOAT_SIZES]

    def arguments(native: NativeClass) -> dict[str, Any]:
        def has(prefix: str) -> bool:
            return any(key.startswith(prefix) for key in keys)

        found: dict[str, Any] = {"use_amsgrad": has("vhat.")}
        if native.dialect.library:
            found["amsgrad"] = has("max_exp_avg_sq.")
        if native.dialect.name in NN:
            found["centered"] = has("mean_grad.")
            if np.size(tree.get("momentum", [])) == 1:
                found["momentum"] = intended(tree["momentum"])
        if native.dialect.name == "AdaFactor" and not has("exp_avg."):
            found["beta1"] = None
        return {name: value for name, value in found.items() if name in native.dialect.arguments}

    # The fused AdamW reads its schedule at `global_step`, which is one behind.
    position = max((counted or 0) + step_offset(known and known.dialect), 0)
    lrs = [tree[key] for key in sorted(key for key in tree if key.startswith("learning_rate"))]
    lr = _lr_at(lrs[0], position) if lrs else None
    base = intended(np.max(lrs[0])) if lr is not None and np.ndim(lrs[0]) else None
    if base is not None:
        upcoming = [intended(each) for each in np.ravel(lrs[0])[position : position + 3]]
        context.findings.settings.append(Setting("next rates", upcoming, "read"))
    evidence = Evidence(
        functools.partial(candidates, tree),
        arguments,
        lr,
        base,
        metadata,
        contents=contents,
        position=position if counted is not None and (base is not None or not lrs) else None,
        lazy="use_lazy",
        may_be_lazy=("Adam",),
        loss_scale="loss_scale",
        undecayed=_is_undecayed,
    )
    native, groups = stated_groups([stored_param(x, x.keys[0]) for x in chosen], evidence, context)
    # A schedule object leaves no key, and a list is saved whole.
    scheduled = any(map(np.ndim, lrs)) if lrs else counted is not None
    if context.stated:
        scheduled &= bool(groups) and not getattr(groups[0].rule, "relative_step", False)
        if (
            scheduled
            and lr is None
            and not ("learning_rate" in options.get("set", {}) or contents.trainer.schedule)
        ):
            raise CheckpointError(
                "The run followed a schedule object, which leaves no learning rate in the file. "
                "Give the present one with --set learning_rate=VALUE, or the base one with that "
                "and the function with --schedule."
            )
    if not report or context.stated:
        _check_group_lrs(tree, groups, position)
    else:
        target = report["target"]
        saved_position = target["schedule_position"]
        scheduled = saved_position is not None
        if saved_position is not None and native:
            # A native class counts steps, which the schedule of the saved run may not have.
            position += saved_position - (target["step"] or 0)
    for group in groups:
        group.dialect = native.dialect if native else _dialect_of_ours(tree, groups)
        if options.get("group"):
            continue
        for state in group.parameters:
            recorded = recorded_progress(metadata, state.label, 0)
            if recorded and OWN_LR in recorded.scalars:
                group.rule = with_options(group.rule, {"lr": recorded.scalars[OWN_LR]})
    if scheduled and base is not None and len(lrs) == 1 and not report:
        table = sampled(np.ravel(lrs[0]).tolist(), base, 0)
        contents.trainer.schedule = contents.trainer.schedule or (lambda base: table)
    return OptimizerState("mindspore", native, groups, position if scheduled else None)
