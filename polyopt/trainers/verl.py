"""The folder in which verl's FSDP workers save three files for each rank."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from polyopt.checkpoint.findings import Findings
from polyopt.errors import CheckpointError, listing
from polyopt.formats.refusals import blaming
from polyopt.formats.schema import validated
from polyopt.frameworks.raw import FileContents, tensors_of
from polyopt.frameworks.torch import flat_params
from polyopt.frameworks.torch.rank_files import joined_ranks, rank_paths, read_ranks
from polyopt.frameworks.torch.shards import Share
from polyopt.trainers.hugging_face import reader as hugging_face
from polyopt.trainers.inputs import CONFIG, Inputs, RawRun
from polyopt.trainers.unsaved import omit_unsaved, take_stated_limit

NAME = "verl"
_FILE = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d{0,8})_rank_\d+\.pt")
_ROLES = ("actor", "critic")


def _refuse_step_folder(inputs: Inputs) -> None:
    folders = [inputs.named[x] for x in _ROLES if x in inputs.named and inputs.named[x].is_dir()]
    if roles := [str(x) for x in folders if any(_FILE.fullmatch(y.name) for y in x.iterdir())]:
        raise CheckpointError(
            f"verl saves each model in its own folder. Name one: {listing(roles)}."
        )


def _families(inputs: Inputs) -> dict[str, list[Path]]:
    """Return all ranks' files of each kind. Naming one rank's file names the others'."""
    places: dict[str, set[tuple[Path, int]]] = {}
    given = (x for each in inputs.paths for x in (each.iterdir() if each.is_dir() else [each]))
    for path in given:
        if found := _FILE.fullmatch(path.name):
            places.setdefault(found[1], set()).add((path.parent, int(found[2])))
    saves = set[tuple[Path, int]]().union(*places.values())
    if len(saves) > 1:
        which = sorted(f"{count} ranks in {folder}" for folder, count in saves)
        raise CheckpointError(
            f"The files are of several of verl's saves ({listing(which)}). Name those of one."
        )
    if inputs.options.get("drop_optimizer"):
        places = {kind: each for kind, each in places.items() if kind == "model"}
    return {
        kind: rank_paths(folder, f"{kind}_world_size_{count}_rank_{{}}.pt", count)
        for kind, ((folder, count),) in sorted(places.items())
    }


def _dictionaries(paths: list[Path]) -> list[dict[Any, Any]]:
    trees = read_ranks(paths)
    for path, tree in zip(paths, trees, strict=True):
        with blaming(path):
            validated(dict[Any, Any], tree)
    return trees


def _trees(families: dict[str, list[Path]], findings: Findings) -> dict[str, Any]:
    """Return the joined tree of each kind of file."""
    ranks = {kind: _dictionaries(paths) for kind, paths in families.items()}
    if "extra_state" in ranks:  # The random state is each rank's own.
        ranks["extra_state"] = [each | {"rng": None} for each in ranks["extra_state"]]
    flat = ranks.pop("optim") if any(map(flat_params.is_flat, ranks.get("optim", ()))) else None
    trees = {kind: joined_ranks(families[kind], each) for kind, each in ranks.items()}
    if flat:
        if "model" not in trees:
            raise CheckpointError("verl's files hold no weights. Pass the model's files too.")
        weights = tensors_of(trees["model"])
        # Buffers are not sharded, but on one rank nothing is.
        params = {k: x for k, x in weights.items() if isinstance(ranks["model"][0][k], Share)}
        trees["optim"], tied = flat_params.by_parameter(
            families["optim"], flat, params or weights, findings
        )
        trees["model"] |= {name: weights[first] for name, first in tied.items()}
    return trees


def read(inputs: Inputs) -> RawRun | None:
    if not any(map(_FILE.fullmatch, inputs.named)):
        _refuse_step_folder(inputs)
        return None
    if not (families := _families(inputs)):
        raise CheckpointError("verl's files hold no weights. Pass the model's files too.")
    limit, findings = take_stated_limit(inputs), Findings()
    inputs.joined = {
        families[kind][0]: FileContents("torch", tree, {})
        for kind, tree in _trees(families, findings).items()
    }
    inputs.checkpoint_files = list(inputs.joined)
    config = inputs.checkpoint_files[0].parent / "huggingface" / CONFIG
    if config.exists():
        inputs.named.setdefault(CONFIG, config)
    saved = hugging_face.read(inputs) or inputs.saved()
    saved.context.findings.assumed += findings.assumed
    saved.contents.training = replace(saved.contents.training, trainer=NAME)
    omit_unsaved(saved, "verl's folder", "optim.clip_grad", limit)
    return saved
