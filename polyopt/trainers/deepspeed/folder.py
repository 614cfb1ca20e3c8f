"""The files of one DeepSpeed checkpoint, and what its model file says."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec import Struct

from polyopt.errors import CheckpointError, listing
from polyopt.formats.mapped_files import map_file, shard_path
from polyopt.formats.refusals import blaming
from polyopt.formats.schema import Count, PositiveCount, StepCount, validated
from polyopt.frameworks.files import read_dict
from polyopt.trainers.inputs import Inputs, unknown_layout

TITLE = "DeepSpeed"
MODEL_FILE = "mp_rank_00_model_states.pt"
LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
UNIVERSAL = "zero"  # the folder of a Universal checkpoint's tensors
_OPTIMIZER_FILE = re.compile(r"(?:b?fp?16_)?zero_pp_rank_(\d{1,9})_mp_rank_00_optim_states\.pt")
_PARTITIONED_MODEL_FILE = re.compile(r"zero_pp_rank_(\d{1,9})_mp_rank_00_model_states\.pt")
_ANY_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt")
_LONGEST_TAG = 4096
# What other variants add to the folder.
_VARIANTS = {
    r"expp_rank_.*|.*expert_\d+_.*": "expert parallelism",
    r"layer_\d+-.*": "pipeline parallelism",
    r".*mp_rank_(?!00_)\d+_.*": "tensor or pipeline parallelism",
    r"offloaded_tensors": "offload to NVMe",
}
RESAVE = "Load the run in DeepSpeed, and save it under plain ZeRO"


class ModelFile(Struct):
    """The entries that are read here. A script's own stand beside them."""

    module: dict[str, Any] | None
    dp_world_size: PositiveCount
    global_steps: StepCount
    skipped_steps: StepCount = 0
    mp_world_size: PositiveCount = 1
    # Each flat partition's parameters, in their order.
    param_shapes: list[dict[str, tuple[Count, ...]]] | None = None
    buffer_names: list[str] | None = None
    shared_params: dict[str, str] | None = None
    frozen_param_shapes: dict[str, tuple[Count, ...]] | None = None
    frozen_param_fragments: dict[str, Any] | None = None
    optimizer: Any = None  # without ZeRO
    lr_scheduler: Any = None
    ds_config: Any = None
    ds_version: str = ""


def mismatch(path: Path, sign: str) -> CheckpointError:
    return CheckpointError(
        f"{str(path)!r} does not belong with the other files of its folder: {sign}. Copy the files "
        "that all ranks saved at one step of one run."
    )


def _is_tag(path: Path) -> bool:
    return path.is_dir() and any(_ANY_FILE.fullmatch(each.name) for each in path.iterdir())


def _named_by(latest: Path) -> Path:
    with blaming(latest):
        name = bytes(map_file(latest)[:_LONGEST_TAG]).decode().strip()
        if "\0" in name or not _is_tag(latest.parent / name):
            raise CheckpointError(
                f"{str(latest)!r} names {name!r:.120}, but no such folder of DeepSpeed's files "
                "lies beside it. Copy the whole checkpoint, or name the folder of one step."
            )
        return shard_path(latest.parent, name)


def find_tag(inputs: Inputs) -> Path | None:
    """Return the folder that holds the ranks' files, if the inputs are DeepSpeed's."""
    named = inputs.named
    if len(several := [x for x in inputs.paths if _is_tag(x) or (x / LATEST).is_file()]) > 1:
        raise CheckpointError(
            f"{listing(map(str, several))} are several checkpoints of DeepSpeed's. Name one."
        )
    own = [x for x in named.values() if _ANY_FILE.fullmatch(x.name)]
    # The model file alone is an ordinary file of torch's.
    if any(each.name != MODEL_FILE or each not in inputs.paths for each in own):
        return own[0].parent
    tags = [
        each for each in named.values() if each.name.startswith("global_step") and _is_tag(each)
    ]
    for latest in (named.get(name) for name in (LATEST, LATEST_UNIVERSAL)):
        if latest and latest.is_file() and (tags or any(map(_is_tag, latest.parent.iterdir()))):
            return _named_by(latest)
    if len(tags) > 1:
        raise CheckpointError(
            f"{str(tags[0].parent)!r} holds several steps ({listing(x.name for x in tags)}), and "
            f"no file {LATEST!r}. Name one of those folders."
        )
    return tags[0] if tags else None


def read_all(paths: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    """Read files on several threads, since their checksums take most of the time."""
    files = list(paths)
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(files, pool.map(read_dict, files), strict=True))


class Folder:
    """The folder of one tag. `tree` is the whole of its first model file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._names = sorted(each.name for each in path.iterdir())
        for pattern, variant in _VARIANTS.items():
            if found := [name for name in self._names if re.fullmatch(pattern, name)]:
                raise unknown_layout(TITLE, f"{found[0]!r} is a file of {variant}", RESAVE)
        partitioned = list(filter(_PARTITIONED_MODEL_FILE.fullmatch, self._names))
        self.is_stage_3, self.is_universal = bool(partitioned), UNIVERSAL in self._names
        if partitioned and MODEL_FILE in self._names:
            raise mismatch(path / MODEL_FILE, "the others are of stage 3, and it is not")
        self.model_path = path / (f"zero_pp_rank_0_{MODEL_FILE}" if partitioned else MODEL_FILE)
        if not self.model_path.exists():
            raise CheckpointError(
                f"{str(path)!r} lacks {self.model_path.name!r}. Copy the whole folder again."
            )
        self.tree = read_dict(self.model_path)
        self.model = _model_file(self.model_path, self.tree)
        if self.model.mp_world_size > 1 or self.model.module is None:
            sign = f"{self.model_path.name!r} is a file of tensor or pipeline parallelism"
            raise unknown_layout(TITLE, sign, RESAVE)

    def _by_rank(self, pattern: re.Pattern[str], what: str) -> list[Path]:
        count, found = self.model.dp_world_size, dict[int, Path]()
        for match in filter(None, map(pattern.fullmatch, self._names)):
            rank, path = int(match[1]), self.path / match[0]
            if rank >= count:
                raise mismatch(path, f"the run had {count} ranks")
            if found.setdefault(rank, path) != path:
                raise mismatch(path, f"{found[rank].name!r} is that rank's too")
        if len(found) < count:
            absent = next(rank for rank in range(count) if rank not in found)
            raise CheckpointError(
                f"{str(self.path)!r} has the {what} of {len(found)} of the run's {count} ranks, "
                f"and lacks that of rank {absent}. Each machine may have saved its own: copy them "
                "all into this folder."
            )
        return [found[rank] for rank in range(count)]

    def optimizer_files(self) -> dict[Path, dict[str, Any]]:
        """Return what each rank saved, in their order."""
        return read_all(self._by_rank(_OPTIMIZER_FILE, "optimizer files"))

    def model_files(self) -> dict[Path, ModelFile]:
        """Return each rank's model file, of which stage 3 alone has several."""
        first, *others = self._by_rank(_PARTITIONED_MODEL_FILE, "model files")
        found = {path: _model_file(path, tree) for path, tree in read_all(others).items()}
        for path, model in found.items():
            for key in ("global_steps", "dp_world_size", "param_shapes", "frozen_param_shapes"):
                if (own := getattr(model, key)) != (usual := getattr(self.model, key)):
                    raise mismatch(path, f"its {key} is {own!r:.80}, and rank 0's {usual!r:.80}")
        return {first: self.model, **found}


def _model_file(path: Path, tree: Mapping[str, Any]) -> ModelFile:
    with blaming(path):
        return validated(ModelFile, tree)
