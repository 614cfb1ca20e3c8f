"""Recognize MindSpore's files, and separate their weights from their state."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from polyopt.checkpoint.info import Scaler, Training
from polyopt.checkpoint.patterns import matches
from polyopt.errors import CheckpointError, listing
from polyopt.formats.blocks import same_values
from polyopt.formats.refusals import RefusalError
from polyopt.formats.schema import validated
from polyopt.frameworks.load_options import ReadContext
from polyopt.frameworks.metadata import KEY, metadata_in
from polyopt.frameworks.mindspore import ckpt
from polyopt.frameworks.mindspore.layers import (
    ACCUMULATED_PREFIX,
    AVERAGE_PREFIX,
    MAIN_PREFIX,
    MASTER_PREFIX,
    PREFIXES,
    SETTINGS,
    SHARED,
    is_reserved,
    owners_of,
    state_prefixes,
)
from polyopt.frameworks.raw import (
    AVERAGE_FILE,
    COUNTERS,
    SCORE,
    FileContents,
    RunContents,
    different_steps,
)
from polyopt.model.arrays import NumpyArray
from polyopt.rule import from_record

write = ckpt.write


def read(path: Path, data: memoryview) -> FileContents | None:
    if re.match(rb"[\xd8-\xda]\x5e\x3a\x7f", data[:4]):
        raise RefusalError(
            "is encrypted by MindSpore",
            "Load it there with its dec_key, and save it without enc_key",
        )
    return FileContents("mindspore", ckpt.read(data), {}) if ckpt.recognizes(data) else None


def owns_safetensors(arrays: dict[str, NumpyArray], metadata: dict[str, str]) -> bool:
    if metadata.get("format") == "ms":
        ckpt.check_safetensors(arrays, metadata)
    return metadata.get("format") == "ms"


def _unwrapped(tree: Mapping[str, Any]) -> Mapping[str, Any]:
    """A cell around the network renames its weights, but not state that was made before."""
    owners = {owner for key in tree for owner in owners_of(key, PREFIXES)[:1]}
    if not owners or owners & tree.keys():
        return tree
    first = min(owners)
    wrappers = {key.removesuffix(first) for key in tree if key.endswith(f".{first}")}
    fitting = [x for x in wrappers - set(PREFIXES) if all(x + owner in tree for owner in owners)]
    if len(fitting) != 1:
        return tree
    bare = {key.removeprefix(fitting[0]): value for key, value in tree.items()}
    return bare if len(bare) == len(tree) else tree


def _unknown_state(
    weights: Mapping[str, Any], trained: Collection[str], own: set[str]
) -> list[str]:
    """Return the keys under a prefix that has nothing but tensors named like trained ones."""
    found = defaultdict(list)
    for key in own.difference(trained):
        prefix, _, rest = key.partition(".")
        found[prefix].append(
            key if rest in trained and weights[rest].shape == weights[key].shape else ""
        )
    return [key for keys in found.values() if all(keys) for key in keys]


def _appended(contents: FileContents) -> set[str]:
    """A network's own tensors come before its layers', and a script's `append_dict` after."""
    keys = list(contents.tree)
    last = max((at for at, key in enumerate(keys) if "." in key), default=len(keys))
    trailing = keys[last + 1 :] if contents.kind == "mindspore" else []
    return {*trailing, *COUNTERS, *filter(SCORE.fullmatch, keys)}


def _take_copies(
    tree: Mapping[str, Any], contents: RunContents, context: ReadContext
) -> dict[str, Any]:
    """Return a tree without the copies of its weights that training cells keep."""
    kept, accumulated = {}, []
    for key, array in tree.items():
        prefix, _, owner = key.partition(".")
        own = key in context.listed or matches(context.options.get("frozen", ""), key)
        if own or (owner not in tree and not _has_state(tree, owner)):
            kept[key] = array
        elif f"{prefix}." == ACCUMULATED_PREFIX:
            accumulated += [key] if np.any(array) else []
        elif f"{prefix}." == AVERAGE_PREFIX:
            contents.average[owner] = array
        else:
            kept[MASTER_PREFIX + owner if f"{prefix}." == MAIN_PREFIX else key] = array
    if accumulated:
        context.findings.omit(
            "pending_gradients",
            f"Gradients that were accumulated for a step not yet taken: {listing(accumulated)}.",
            "Use a checkpoint that was saved right after an update.",
        )
    return kept


def _has_state(tree: Mapping[str, Any], owner: str) -> bool:
    return any(prefix + owner in tree for prefix in PREFIXES)


def _take_counters(added: dict[str, Any], contents: RunContents) -> None:
    """Read what `ModelCheckpoint` and the cells that scale the loss add to a file."""

    def take(*keys: str) -> Any:
        found = [
            np.asarray(added.pop(key)).item() for key in keys if np.size(added.get(key, ())) == 1
        ]
        return next(iter(found), None)

    contents.training = validated(Training, {"epoch": take("epoch_num")})
    now, last = take("current_iterator_step"), take("last_overflow_iterator_step")
    if (scale := take("scale_sense", "loss_scale")) not in (None, 1):
        good = None if None in (now, last) else max(now - last - 1, 0)
        contents.scaler = validated(Scaler, {"scale": scale, "good": good})


def find_run(files: Mapping[Path, FileContents], context: ReadContext) -> RunContents:
    """An optimizer's file repeats the weights, which shows whether two files belong together."""
    contents, averaged = (
        RunContents(),
        [x for x in files if x.stem == AVERAGE_FILE and len(files) > 1],
    )
    contents.average = {key: x for file in averaged for key, x in files[file].tree.items()}
    files = {file: each for file, each in files.items() if file not in averaged}
    trees = [_take_copies(_unwrapped(each.tree), contents, context) for each in files.values()]
    keys, options = {key for tree in trees for key in tree}, context.options
    others = [tree for tree in trees if tree.keys() != context.listed]
    records = [x for tree in others if (x := metadata_in(tree)) is not None]
    written = {id(each): each for record in records for each in record.rules.values()}.values()
    prefixes = state_prefixes(from_record(each, context.classes) for each in written)
    owner_of = {key: x for key in keys for x in owners_of(key, prefixes) if x in keys}
    holders = [tree for tree in others if not owner_of.keys().isdisjoint(tree)]
    holders = holders or [tree for tree in others if KEY in tree or not SHARED.isdisjoint(tree)]
    if len(holders) > 1:
        raise CheckpointError("Several of the files hold an optimizer. Name those of one step.")
    apart = {key for tree in trees if not (holders and tree is holders[0]) for key in tree}
    added: dict[str, Any] = {}
    for tree in sorted(trees, key=lambda tree: bool(holders) and tree is holders[0]):
        holds = bool(holders) and tree is holders[0]
        if holds:
            contents.optimizers = [{}]
        for key, array in tree.items():
            if holds and (key in owner_of or key in SHARED or SETTINGS.fullmatch(key)):
                contents.optimizer[key] = array
            elif isinstance(array, str) or (
                is_reserved(key) and key not in SHARED and key not in context.listed
            ):
                first = added.setdefault(key, array)
                if key in COUNTERS and np.any(first != array) and not options.get("mixed_steps"):
                    raise different_steps(f"{key} is {first} in one and {array} in the other")
            elif (first := contents.weights.setdefault(key, array)) is not array and not (
                options.get("mixed_steps") or same_values(first, array)
            ):
                raise different_steps(f"the files disagree about {key!r}")
    _take_counters(added, contents)
    if added:
        context.findings.dropped.append(f"Other entries of the files: {listing(added, 9)}.")
    own = contents.weights.keys() - apart
    appended = {key for each in files.values() for key in _appended(each)}
    contents.loose = {
        key
        for key, x in contents.weights.items()
        if "." not in key and x.size == 1 and (key in appended or (key in own and not x.ndim))
    } - context.listed
    if holders and not options.get("drop_optimizer"):
        trained = {
            owner_of[key] for key in contents.optimizer if key in owner_of
        } & contents.weights.keys()
        frozen = options.get("frozen", "")
        unknown = [
            x for x in _unknown_state(contents.weights, trained, own) if not matches(frozen, x)
        ]
        context.reject_unknown(
            "state", unknown, " If it is part of the model, name it with --frozen."
        )
        for key in unknown:
            del contents.weights[key]
    return contents
