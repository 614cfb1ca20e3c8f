"""Find the weights, the optimizer and the schedule among files as people save them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from polyopt.adapter.conventions import PADDLE_MASTERS, PADDLE_SCHEDULER
from polyopt.adapter.record import KEY
from polyopt.checkpoint.formats.arrays import NAME_TABLE, Named
from polyopt.checkpoint.formats.reading import read
from polyopt.errors import CheckpointError, listing
from polyopt.migration.from_mindspore import is_extra, split_flat, unwrapped_file
from polyopt.migration.from_paddle import SLOT_KEY
from polyopt.migration.hints import Findings, Hints, follows_metric

REPORT = "report.json"
_SUFFIXES = {".pt", ".pth", ".bin", ".pdparams", ".pdopt", ".ckpt", ".safetensors"}
_BYSTANDERS = re.compile(
    r"rng_state.*|random_states.*|training_args\.bin|scaler\.pt|.*-\d+-of-\d+\..*"
)
_USUAL_WEIGHTS = re.compile(
    r"(model|net|network|module|weights|params)(_?state)?(_?dict)?|state_dict"
)
_COMPANIONS = (REPORT, "config.json", "trainer_state.json", "scaler.pt")
_COUNTERS = ("global_step", "step", "iteration", "iter", "epoch", "step_num", "epoch_num")
_DEEPEST = 4  # how far down a state dict is looked for
_LARGEST_JSON = 2**28


class Found(NamedTuple):
    """A state dict, and where it was."""

    file: Path
    key: str
    value: Any

    def __str__(self) -> str:
        return self.key or self.file.name


@dataclass
class Parts:
    """The pieces of one run."""

    framework: str
    files: dict[Path, str]  # each one's format
    weights: dict[str, Any] = field(default_factory=dict)
    generated: dict[str, str] = field(default_factory=dict)  # Paddle's names, by key
    ordered: bool = True  # whether the weights are in the model's order
    optimizer: Any = None
    position: int | None = None
    counted: int | None = None  # steps, as the training script counted them
    report: Any = None  # of the conversion that wrote these files


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError(f"it is larger than {_LARGEST_JSON >> 20} MiB")
        return json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        raise CheckpointError(
            f"{str(path)!r} cannot be read as JSON: {error}. Restore it, or name the other files."
        ) from None


def _expand(path: Path) -> list[Path]:
    if not path.is_dir() or (path / ".metadata").exists():
        return [path]
    files = [
        each
        for each in sorted(path.iterdir())
        if (
            each.suffix in _SUFFIXES
            or each.name.endswith(".index.json")
            or (each / ".metadata").exists()
        )
        and not (_BYSTANDERS.fullmatch(each.name) or each.name.startswith("."))
    ]
    if not files:
        inner = [each.name for each in sorted(path.iterdir()) if each.is_dir()]
        hint = f"Name one of its folders ({listing(inner)})" if inner else "Name the files"
        raise CheckpointError(f"{str(path)!r} holds no checkpoint files. {hint}.")
    return files


def _dictionaries(tree: Any, key: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping):
        yield key, tree
        if _is_torch_optimizer(tree) or "last_epoch" in tree or PADDLE_MASTERS in tree:
            return
    if (
        isinstance(tree, Mapping | list | tuple)
        and not isinstance(tree, Named)
        and depth < _DEEPEST
    ):
        for name, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            if isinstance(value, Mapping | list | tuple) and name != NAME_TABLE:
                yield from _dictionaries(value, f"{key}.{name}" if key else str(name), depth + 1)


def _is_torch_optimizer(tree: Mapping[Any, Any]) -> bool:
    return "param_groups" in tree


def _tensors(tree: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        k: v for k, v in tree.items() if isinstance(k, str) and isinstance(v, np.ndarray | Named)
    }


def _is_paddle_optimizer(found: Found) -> bool:
    tree = found.value
    if {PADDLE_SCHEDULER, PADDLE_MASTERS, KEY} & tree.keys():
        return True
    if tensors := _tensors(tree):
        return all(SLOT_KEY.fullmatch(key) for key in tensors)
    # SGD saves nothing at all.
    return tree.keys() <= {NAME_TABLE} and "opt" in str(found).lower()


def _choose(found: list[Found], wanted: str | None, what: str, option: str) -> Found | None:
    chosen = found if wanted is None else [each for each in found if str(each) == wanted]
    if wanted is None and what == "models":
        usual = [x for x in found if _USUAL_WEIGHTS.fullmatch(x.key.rpartition(".")[2].lower())]
        # A loss or a random state, saved beside a model, is not one.
        real = [
            x
            for x in found
            if any(
                isinstance(each, Named) or (each.ndim and each.dtype != np.uint8)
                for each in _tensors(x.value).values()
            )
        ]
        whole = [x for x in real if not x.key and len(_tensors(x.value)) >= len(x.value) - 1]
        chosen = usual + whole or real or found
    if len(chosen) > 1 or (wanted is not None and not chosen):
        places = [str(each) for each in found]
        remedy = (
            f"Choose one with {option}" if len(set(places)) == len(places) else "Name fewer files"
        )
        raise CheckpointError(f"The files hold these {what}: {listing(places, 9)}. {remedy}.")
    return chosen[0] if chosen else None


def _unused(found: list[Found], chosen: list[Found]) -> list[str]:
    """Name what is left out. Of a dictionary around a chosen one, that is its own tensors alone."""
    names = []
    for each in found:
        if any(each is other for other in chosen):
            continue
        prefix = each.key and f"{each.key}."
        if any(other.file == each.file and other.key.startswith(prefix) for other in chosen):
            names += [prefix + key for key in _tensors(each.value)]
        else:
            names.append(str(each))
    return names


def _framework(files: Mapping[Path, str], stated: str) -> str:
    kinds = {"torch" if kind == "distributed" else kind for kind in files.values()} - {
        "safetensors"
    }
    if len(kinds) > 1:
        raise CheckpointError(
            f"The files are of several frameworks ({listing(sorted(kinds))}). Name those of one "
            "run."
        )
    return kinds.pop() if kinds else stated if stated in ("paddle", "mindspore") else "torch"


def _check_same_step(weights: Found, optimizer: Found, trees: Mapping[Path, Any]) -> None:
    if weights.file == optimizer.file:
        return
    one, other = trees[weights.file], trees[optimizer.file]
    signs = [
        f"{key} is {one[key]} in one and {other[key]} in the other"
        for key in _COUNTERS
        if isinstance(one, Mapping)
        and isinstance(other, Mapping)
        and type(one.get(key)) is int
        and type(other.get(key)) is int
        and one[key] != other[key]
    ]
    for depth in (1, 2):
        paths = [each.file.resolve().with_suffix("").parts[-depth] for each in (weights, optimizer)]
        bare = [re.sub(r"model|weights|net|params|optimizer|optim|opt|state", "", x) for x in paths]
        numbers = [list(map(int, re.findall(r"\d{1,18}", each))) for each in bare]
        if len({re.sub(r"\d+", "#", each) for each in bare}) == 1 and numbers[0] != numbers[1]:
            signs.append(f"they are named {paths[0]!r} and {paths[1]!r}")
    if signs:
        raise different_steps(signs[0])


def different_steps(sign: str) -> CheckpointError:
    return CheckpointError(
        f"The weights and the optimizer's state seem to be from different steps: {sign}. Pass the "
        "files of one step, or --mixed-steps to go on regardless."
    )


def _merge_mindspore(
    parts: Parts, trees: Mapping[Path, Any], hints: Hints, findings: Findings
) -> None:
    """An optimizer's file repeats the weights, which shows whether two files belong together."""
    trees = {file: unwrapped_file(tree) for file, tree in trees.items()}
    keys = {key for tree in trees.values() for key in tree}
    halves = [split_flat(tree, keys, hints) for tree in trees.values()]
    if sum(any(key not in _COUNTERS for key in state) for _, state in halves) > 1:
        raise CheckpointError("Several of the files hold an optimizer. Name those of one step.")
    for weights, state in sorted(halves, key=lambda half: len(half[1])):
        if extras := [key for key, x in weights.items() if state and is_extra(key, x, keys)]:
            findings.dropped.append(f"Numbers that were saved beside the run: {listing(extras)}.")
        for key, array in weights.items():
            if key in extras:
                continue
            first = parts.weights.setdefault(key, array)
            if (
                first is not array
                and not hints.get("mixed_steps")
                and not (
                    first.shape == array.shape and np.array_equal(first, array, equal_nan=True)
                )
            ):
                raise different_steps(f"the files disagree about {key!r}")
        parts.optimizer = (parts.optimizer or {}) | state if state else parts.optimizer


def _position(scheduler: Any) -> int | None:
    chained = scheduler.get("_schedulers")
    if "last_epoch" not in scheduler and isinstance(chained, list) and chained:
        scheduler = chained[0]
    epoch = scheduler.get("last_epoch") if isinstance(scheduler, Mapping) else None
    return int(epoch) if isinstance(epoch, int | float) and 0 <= epoch < 2**62 else None


def gather(paths: Sequence[Path], hints: Hints, findings: Findings, framework: str = "") -> Parts:
    """Read the files, and folders of them. `framework` settles what safetensors leaves open."""
    companions = {each.name: each for each in paths if each.name in _COMPANIONS}
    for folder in filter(Path.is_dir, paths):
        companions |= {name: folder / name for name in _COMPANIONS if (folder / name).exists()}
    contents = {
        file: read(file)
        for path in paths
        if path not in companions.values()
        for file in _expand(path)
    }
    files = {file: each.kind for file, each in contents.items()}
    trees = {file: each.tree for file, each in contents.items()}
    stated = framework or hints.get("optimizer", "").partition(".")[0].removeprefix("polyopt_")
    parts = Parts(_framework(files, stated), files)
    if REPORT in companions:
        parts.report = read_json(companions[REPORT])
    if parts.framework == "mindspore":
        _merge_mindspore(parts, trees, hints, findings)
        return parts

    found = [Found(file, *each) for file, tree in trees.items() for each in _dictionaries(tree)]
    is_paddle = parts.framework == "paddle"
    optimizers = [
        each
        for each in found
        if (_is_paddle_optimizer(each) if is_paddle else _is_torch_optimizer(each.value))
    ]
    taken = {id(each.value) for each in optimizers}
    models = [
        x
        for x in found
        if _tensors(x.value) and id(x.value) not in taken and "last_epoch" not in x.value
    ]
    model = _choose(models, hints.get("model_key"), "models", "--model-key")
    optimizer = None
    if not hints.get("drop_optimizer"):
        optimizer = _choose(optimizers, hints.get("optimizer_key"), "optimizers", "--optimizer-key")
    if unused := _unused(models + optimizers, [each for each in (model, optimizer) if each]):
        findings.dropped.append(f"Other tensors in the files: {listing(unused, 9)}.")
    if model:
        tensors, table = _tensors(model.value), model.value.get(NAME_TABLE)
        parts.weights = {k: v.array if isinstance(v, Named) else v for k, v in tensors.items()}
        names = dict(table) if isinstance(table, Mapping) else {}
        names |= {key: each.name for key, each in tensors.items() if isinstance(each, Named)}
        parts.generated = {key: name for key, name in names.items() if isinstance(name, str)}
        parts.ordered = files[model.file] in ("torch", "paddle")
        if others := [k for k in model.value if k not in tensors and k != NAME_TABLE and model.key]:
            findings.dropped.append(f"Entries of the model that are no tensors: {listing(others)}.")
    if optimizer:
        parts.optimizer = optimizer.value
        schedulers = [] if is_paddle else [each.value for each in found]
        positions = {_position(x) for x in schedulers if not follows_metric(x, findings)} - {None}
        if len(positions) == 1:
            parts.position = positions.pop()
        elif positions:
            findings.dropped.append("The schedule's position, since the files hold several.")
        top = trees[optimizer.file]
        counts = [top.get(key) for key in _COUNTERS[:4]] if isinstance(top, Mapping) else []
        parts.counted = next((each for each in counts if type(each) is int and each >= 0), None)
        if model and not hints.get("mixed_steps"):
            _check_same_step(model, optimizer, trees)
    if "trainer_state.json" in companions and optimizer and not hints.get("mixed_steps"):
        _check_trainer(
            parts, read_json(companions["trainer_state.json"]), "scaler.pt" in companions
        )
    return parts


def _check_trainer(parts: Parts, trainer: Any, may_skip: bool) -> None:
    total = trainer.get("global_step") if isinstance(trainer, dict) else None
    state = parts.optimizer.get("state")
    entries = state.values() if isinstance(state, Mapping) else ()
    steps = [
        np.asarray(each["step"]) for each in entries if isinstance(each, Mapping) and "step" in each
    ]
    taken = max((float(x.flat[0]) for x in steps if x.size and x.dtype.kind in "iuf"), default=None)
    if type(total) is not int or taken is None or taken >= 2**24:  # where float32 stops counting
        return
    if taken > total or (taken < total and not may_skip):
        raise different_steps(f"the Trainer is at step {total} and the optimizer at {taken:g}")
