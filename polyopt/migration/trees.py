"""The state dicts that each framework's own loaders take."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from polyopt.adapter.conventions import (
    MINDSPORE_MASTER_PREFIX,
    PADDLE_MASTER_SUFFIX,
    PADDLE_MASTERS,
    PADDLE_SCHEDULER,
    TORCH_MASTER,
    TRANSPOSED,
    mindspore_record_size,
)
from polyopt.adapter.record import KEY, write_record
from polyopt.checkpoint.contents import Checkpoint
from polyopt.checkpoint.formats.arrays import NAME_TABLE, Named
from polyopt.dialects.entries import Scalar
from polyopt.dialects.mindspore import STEP
from polyopt.dialects.torch import IMPLEMENTATION_FLAGS
from polyopt.migration.outline import Group, Member, Outline, as_type, encode, layout_of
from polyopt.migration.placement import Placed
from polyopt.migration.recipe import leading_group, native_arguments, recipe_for
from polyopt.rule import Rule, options_of

FILES = {
    "torch": ("model.pt", "optimizer.pt"),
    "paddle": ("model.pdparams", "optimizer.pdopt"),
    "mindspore": ("model.ckpt", "optimizer.ckpt"),
}


def model_tree(framework: str, checkpoint: Checkpoint, placed: Sequence[Placed]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for each in placed:
        target = each.target
        array = target.array if each.name is None else checkpoint.weights[each.name]
        array = as_type(
            array.T if each.transposed and framework == "paddle" else array, target.spec.dtype
        )
        tree |= dict.fromkeys(target.keys, array)
    if framework == "paddle":
        tree[NAME_TABLE] = {key: x.target.generated for x in placed for key in x.target.keys}
    return tree


def _pairs(outline: Outline) -> Iterator[tuple[Group, Member]]:
    return ((group, member) for group in outline.groups for member in group.members)


def _row(
    label: str, group: Group, member: Member, offset: int = 0
) -> tuple[str, Rule, int, dict[str, float]]:
    step, scalars = (member.state.step, member.state.scalars) if member.state else (0, {})
    return (
        label,
        group.rule,
        step - offset,
        scalars | ({TRANSPOSED: 1.0} if member.transposed else {}),
    )


def _torch(outline: Outline) -> dict[str, Any]:
    groups, count = [], 0
    state: dict[int, dict[str, Any]] = {}
    for group in outline.groups:
        indices = list(range(count, count := count + len(group.members)))
        settings = (
            IMPLEMENTATION_FLAGS | native_arguments(group)
            if group.dialect
            else options_of(group.rule)
        )
        if outline.position is not None:
            settings["initial_lr"] = group.base_lr
        if outline.native is None:
            rows = [_row(str(at), group, member) for at, member in enumerate(group.members)]
            settings |= {KEY: write_record(rows, outline.evaluating), "lr": group.rule.lr}
            settings |= {"sparse": "lazy"} if group.lazy else {}
        groups.append(settings | {"params": indices, "param_names": [x.key for x in group.members]})
        for index, member in zip(indices, group.members, strict=True):
            if member.state is not None:
                # torch's classes keep state in the weight's type; Hugging Face's and ours do not.
                follows = outline.native and "." not in outline.native.dialect.name
                entries = encode(
                    "torch", group, member, member.weight.spec.dtype if follows else None
                )
                entries |= (
                    {} if member.state.master is None else {TORCH_MASTER: member.state.master}
                )
                state |= {index: entries} if entries else {}
    return {"state": state, "param_groups": groups}


def _paddle(outline: Outline) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    masters = {}
    for group, member in _pairs(outline):
        owner = name = member.weight.generated or member.key
        if member.state and member.state.master is not None:
            owner += PADDLE_MASTER_SUFFIX
            masters[name] = Named(owner, member.state.master)
        tree |= {f"{owner}_{slot}_0": x for slot, x in encode("paddle", group, member).items()}
    if outline.native is None:
        rows = [_row(x.weight.generated or x.key, group, x) for group, x in _pairs(outline)]
        tree[KEY] = np.frombuffer(write_record(rows, outline.evaluating).encode(), np.uint8)
    if masters:  # Paddle finds them by the names that its nested layout stores.
        tree = {key: Named(key, value) for key, value in tree.items()} | {PADDLE_MASTERS: masters}
    if outline.position is not None:
        tree[PADDLE_SCHEDULER] = {
            "last_epoch": outline.position,
            "last_lr": leading_group(outline).rule.lr,
        }
    return tree


def _mindspore(outline: Outline) -> dict[str, Any]:
    step, labels = max(outline.steps), []
    tree: dict[str, Any] = {}
    recipe = recipe_for(outline)
    rate = recipe.arguments.get("learning_rate")
    # Loading it would overwrite a schedule, and with groups of their own rates it has other keys.
    if (
        outline.native
        and rate
        and outline.position is None
        and all("lr" not in x for x in recipe.groups)
    ):
        tree["learning_rate"] = np.array(rate, np.float32)
    # The native classes index a schedule by their count. Ours can keep the two apart.
    position = step if outline.native or outline.position is None else outline.position
    for group, member in sorted(
        _pairs(outline), key=lambda pair: pair[1].state.step if pair[1].state else 0
    ):
        layout = layout_of("mindspore", group, member.weight.spec)
        labels.append((member.key, layout.state.scalars))
        entries = encode("mindspore", group, member)
        for entry in (each.entry for each in layout.fields):
            value = (
                as_type(entries[entry.key], "float32")
                if isinstance(entry, Scalar)
                else entries[entry.key]
            )
            tree[entry.key if getattr(entry, "shared", False) else entry.key + member.key] = value
        if member.state and member.state.master is not None:
            tree[MINDSPORE_MASTER_PREFIX + member.key] = member.state.master
    if outline.native is None or STEP.key in tree:
        tree[STEP.key] = np.array([position], np.int32)
    if outline.native is None:
        rows = [_row(member.key, group, member, position) for group, member in _pairs(outline)]
        text = write_record(rows, outline.evaluating).encode()
        tree[KEY] = np.frombuffer(text.ljust(mindspore_record_size(labels)), np.uint8)
    return tree


def optimizer_tree(outline: Outline, model: Mapping[str, Any]) -> dict[str, Any]:
    if outline.framework == "mindspore":
        # Without its weights, MindSpore's loader may take a moment for the weight of that name.
        return {each.key: model[each.key] for each in outline.members} | _mindspore(outline)
    return _torch(outline) if outline.framework == "torch" else _paddle(outline)
