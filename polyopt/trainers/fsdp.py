"""The files of Accelerate's FSDP savers, which Hugging Face's Trainer calls too."""

import re
from pathlib import Path
from typing import Any

from polyopt.frameworks.raw import FileContents, RunContents
from polyopt.frameworks.torch.rank_files import joined_ranks, rank_paths, read_ranks
from polyopt.frameworks.torch.state_dict import saved_parts
from polyopt.trainers import accelerate
from polyopt.trainers.arguments import ARGUMENTS_JSON, ARGUMENTS_PICKLE, TRAINER_STATE
from polyopt.trainers.hugging_face import reader as hugging_face
from polyopt.trainers.inputs import Inputs, RawRun, unknown_layout
from polyopt.trainers.unsaved import omit_unsaved, take_stated_limit

_WEIGHTS = "pytorch_model_fsdp"
_RANK_FILE = re.compile(rf"((?:{_WEIGHTS}|optimizer)_\d+_rank)(\d{{1,9}})\.bin")
_PRETRAINED = re.compile(r"(adapter_|pytorch_)?model\.")
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")
_LOCAL_STATE_DICT = re.compile(rf"{_WEIGHTS}_rank\d+\.bin")


def _join_ranks(inputs: Inputs) -> None:
    """Put rank 0's file in the place of all ranks'. No name tells how many there were."""
    families: dict[tuple[Path, str], None] = {}
    files = []
    for path in inputs.checkpoint_files:
        if found := _RANK_FILE.fullmatch(path.name):
            families[path.parent, found[1]] = None
        else:
            files.append(path)
    for folder, stem in families:
        beside = filter(None, (_RANK_FILE.fullmatch(each.name) for each in folder.iterdir()))
        count = 1 + max((int(each[2]) for each in beside), default=0)
        if stem.startswith(_WEIGHTS) or not inputs.options.get("drop_optimizer"):
            paths = rank_paths(folder, f"{stem}{{}}.bin", count)
            tree = joined_ranks(paths, read_ranks(paths))
            inputs.joined[paths[0]] = FileContents("torch", tree, {})
    inputs.checkpoint_files = [*inputs.joined, *files]


def _choose_weights(inputs: Inputs) -> None:
    """A full save has the weights twice. Only peft's own file has an adapter's usual keys."""
    files = inputs.checkpoint_files
    own = [each for each in files if each.name.startswith(_WEIGHTS)]
    pretrained = [each for each in files if _PRETRAINED.match(each.name)]
    if own and pretrained:
        spare = own if pretrained[0].name.startswith("adapter_") else pretrained
        inputs.checkpoint_files = [each for each in files if each not in spare]


def _name_adapters(contents: RunContents) -> None:
    """The optimizer's names have the adapter's in them, which peft leaves out of the weights'."""

    def key_of(name: Any) -> Any:
        bare = _ADAPTER_NAME.sub("", str(name))
        return bare if bare in contents.weights and name not in contents.weights else name

    for tree in contents.optimizers:
        if all(isinstance(name, str) for name in saved_parts(tree)[1]):
            tree["state"] = {key_of(name): x for name, x in tree.get("state", {}).items()}
            for group in tree["param_groups"]:
                group["params"] = list(map(key_of, group["params"]))


def read(inputs: Inputs) -> RawRun | None:
    names = inputs.named.keys()
    if not any(each.startswith(_WEIGHTS) or _RANK_FILE.fullmatch(each) for each in names):
        return None
    if local := next(filter(_LOCAL_STATE_DICT.fullmatch, names), None):
        sign = f"{local!r} is a LOCAL_STATE_DICT, whose flat parameters have no names"
        raise unknown_layout("Accelerate", sign, "Save it as a FULL or SHARDED_STATE_DICT")
    _join_ranks(inputs)
    _choose_weights(inputs)
    # The Trainer saves its arguments only with a full state dict.
    lacks_arguments = TRAINER_STATE in names and not names & {ARGUMENTS_PICKLE, ARGUMENTS_JSON}
    limit = take_stated_limit(inputs) if lacks_arguments else None
    saved = accelerate.read(inputs) or hugging_face.read(inputs) or inputs.saved()
    _name_adapters(saved.contents)
    if lacks_arguments:
        findings = saved.context.findings
        findings.assumed = [each for each in findings.assumed if ARGUMENTS_PICKLE not in each]
        omit_unsaved(saved, "the Trainer's sharded folder", "max_grad_norm", limit)
    return saved
